"""Attention becomes two products again where tuning wants that. One that skips padding or reads s8 cannot."""

from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Cleared
from kernelgen.ir.products import PLAIN, Attention, MatMul, Scores
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.verifying import within_attention
from kernelgen.passes.masks import row_function
from kernelgen.passes.options import PassOptions


def unfuse_attention(graph: Graph, options: PassOptions) -> Graph:
    rules: dict[Tensor, Rule] = {}
    for body in graph.with_bodies() if options.unfused else ():
        inside = within_attention(body.tensors)
        for x in body.tensors:
            if isinstance(x, Attention) and x.node in options.unfused and not x.key_stretches:
                scores = row_function(x, inside)[0]
                if all(operand.dtype != "s8" for operand in (*scores.operands, x.values)):
                    rules |= {scores: _scores, x: _mixing}
    return rewrite_chosen(graph, rules)


def _scores(x: Scores) -> Tensor:
    return x.builder.add(MatMul(x.queries, x.keys, PLAIN, precision=x.precision, shape=x.shape, dtype=x.dtype))


def _mixing(x: Attention) -> Tensor:
    values = x.values
    if x.live_values:
        values = x.builder.add(Cleared(values, x.live_values, shape=values.shape, dtype=values.dtype))
    return x.builder.add(MatMul(x.weights, values, PLAIN, precision=x.precision, shape=x.shape, dtype=x.dtype))
