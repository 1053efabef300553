"""A quotient becomes a product with the reciprocal, where the error of a neighbouring operation is larger anyway.

That is on the way into erf or tanh, as in GELU, and after a convolution, as in hard swish. Elsewhere it would be wrong:
41 × (1 / 41) is less than 1, which a floor makes 0.
"""

import numpy as np

from kernelgen.graph.simplifying import is_moderate
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Map, Permute, Reshape
from kernelgen.ir.patterns import Div, Sqrt
from kernelgen.ir.products import Conv
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Expand, Tensor
from kernelgen.passes.options import PassOptions


def use_reciprocals(graph: Graph, options: PassOptions) -> Graph:
    rules: dict[Tensor, Rule] = {}
    inexact: set[Tensor] = set()  # elementwise functions of a convolution whose last bits do not matter
    for x in graph.all_tensors():
        match x:
            case Conv(is_exact=False):
                inexact.add(x)
            case Map() | Reshape() | Permute() if not inexact.isdisjoint(x.operands):
                inexact.add(x)
        match x:
            case Map("erf" | "tanh", (Div(),)):
                rules[x] = _function_of_product
            case Div(_, divisor) if x in inexact and _has_close_reciprocal(divisor):
                rules[x] = by_reciprocal
    return rewrite_chosen(graph, rules)


def by_reciprocal(x: Tensor) -> Tensor:
    """A quotient by a moderate number or a broadcast square root, as a product. Any other tensor stays as it is."""
    match x:
        case Div(dividend, Expand(divisor)) if is_moderate(divisor) or isinstance(divisor, Sqrt):
            return dividend * (1 / divisor)
    return x


def _function_of_product(x: Map) -> Tensor:
    return by_reciprocal(x.first).apply(x.function)


def _has_close_reciprocal(x: Tensor) -> bool:
    """True for a number such as 6, whose reciprocal f32 holds so closely that exact quotients stay exact."""
    return is_moderate(x) and abs(float(np.float32(1 / x.number)) * x.number - 1) <= 2**-25
