"""Makes a *probe*: a model in f32, but for the one layer that an input names, which runs at the config's `precision`.

So one build serves to measure each layer's share of the error. A layer is a product, or attention's two, and goes by
the highest number among its nodes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kernelgen.graph.control import branch
from kernelgen.graph.values import read
from kernelgen.ir import algebra
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Input
from kernelgen.ir.products import Attention, Product, Scores
from kernelgen.ir.rewriting import Rewriter
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import fixed
from kernelgen.passes.delicate import delicate_products
from kernelgen.passes.digits import with_operands
from kernelgen.passes.find_attention import attention_chains
from kernelgen.passes.options import PassOptions


def probe_layers(graph: Graph, options: PassOptions) -> Graph:
    if not options.probe:
        return graph
    name, level = options.probe
    selector = next(x for x in graph.inputs if isinstance(x, Input) and x.name == name)
    delicate = delicate_products(graph, options.classical)
    chains = {chain[-1]: chain for chain in attention_chains(graph)}
    scores = {chain[0] for chain in chains.values()}
    rewriter = Rewriter()

    def probed(exact: Tensor, chain: Sequence[Tensor]) -> Tensor:
        number = max(chain[0].node, chain[-1].node)
        chosen = read(selector, 0)
        is_chosen = algebra.less(chosen, number + 1) * algebra.less(number - 1, chosen)
        tensors = [*map(rewriter.new, chain[:-1]), exact]
        return branch(graph.builder, is_chosen, lambda side: [_at_level(tensors, level) if side else exact])[0]

    for x in graph.all_tensors():
        if isinstance(x, Product) and x.is_float and not x.constant and x not in scores:
            chain = chains.get(x, [x])
            # Attention rounds only long entries, so short samples would hide its error if its lengths are free.
            has_free_lengths = x in chains and fixed(chain[0].shape[-2:]) is None
            if delicate.keys().isdisjoint(chain) and not has_free_lengths:
                rewriter.rules[x] = partial(probed, chain=chain)
    return rewriter.graph(graph)


def _at_level(chain: Sequence[Tensor], level: str) -> Tensor:
    """Computes the tensors again, with their products at that level, and gives the last."""
    builder = chain[0].builder
    new: dict[Tensor, Tensor] = {}
    for x in chain:
        builder.node = x.node
        copy = with_operands(x, {operand: new.get(operand, operand) for operand in x.operands}, x.shape)
        new[x] = builder.add(replace(copy, precision=level)) if isinstance(copy, Product) else copy
    return new[chain[-1]]


def probed_layers(graph: Graph) -> list[list[int]]:
    """The nodes of each layer of a probe, after all passes."""
    layers = set()
    for body in graph.with_bodies():
        products = (x for x in body.tensors if isinstance(x, Product | Scores | Attention))
        layers.add(frozenset(x.node for x in products if x.precision != "highest"))
    return sorted(sorted(nodes) for nodes in layers if nodes)
