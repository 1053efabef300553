"""The scales and the bias between a matrix product and its softmax become one multiply-add.

The product's own rounding error is as large as the difference.
"""

from dataclasses import replace

from kernelgen.graph.primitives import where
from kernelgen.graph.simplifying import is_moderate
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Permute, Reshape, Softmax
from kernelgen.ir.patterns import Add, Div, Mul, Where
from kernelgen.ir.products import MatMul
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import viewed
from kernelgen.passes.options import PassOptions
from kernelgen.passes.use_reciprocals import by_reciprocal

DEEPEST = 6  # of the masks, biases and views between a product and its softmax


def fold_logits(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Softmax: lambda x: x.builder.add(replace(x, source=_folded(x.source, DEEPEST)))})


def _folded(x: Tensor, depth: int) -> Tensor:
    if depth == 0:
        return x
    match x:
        case Reshape(source) | Permute(source):
            return viewed(x, _folded(source, depth - 1))
        case Where(condition, yes, no):
            return where(condition, _folded(yes, depth - 1), _folded(no, depth - 1))
        case Add(left, right):
            return _sum(_folded(left, depth - 1), _folded(right, depth - 1))
    if not _is_scaled_product(x):
        return x
    match by_reciprocal(x):
        case Mul(Mul(product, inner), outer) if is_moderate(inner) and is_moderate(outer):
            return product * (inner * outer)
        case scaled:
            return scaled


def _sum(left: Tensor, right: Tensor) -> Tensor:
    for scaled, bias in ((left, right), (right, left)):
        match scaled:
            case Mul(product, scale) if _is_scaled_product(product):
                return product.apply("fma", scale, bias)
    return left + right


def _is_scaled_product(x: Tensor) -> bool:
    while isinstance(x, Mul | Div):
        x = x.first
    return isinstance(x.base, MatMul)
