"""Constant weights that are widened from f16 or bf16 stay in 16 bits, and the product's kernel widens them."""

from kernelgen.graph.halves import before_widening
from kernelgen.ir.graphs import Graph
from kernelgen.ir.products import Contraction, MatMul
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.passes.options import PassOptions


def multiply_halves(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Contraction: _narrower})


def _narrower(x: Contraction) -> Tensor | None:
    weights = before_widening(x.weights) if x.weights.constant else None
    if not weights:
        return None
    src = before_widening(x.src)
    if isinstance(x, MatMul) and src and src.dtype == weights.dtype == "f16":
        return x.with_factors(src, weights)
    return x.with_factors(x.src, weights)
