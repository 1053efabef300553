"""A quotient becomes a product with the reciprocal, where the error of a neighbouring operation is larger anyway.

That is on the way into erf or tanh, as in GELU, and after a convolution, as in hard swish. Elsewhere it would be wrong:
41 × (1 / 41) is less than 1, which a floor makes 0.
"""

import numpy as np

from kernelgen.graph.primitives import where
from kernelgen.graph.simplifying import is_moderate
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Map, Permute, Reshape
from kernelgen.ir.patterns import Div, Mul, Sqrt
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
            case Div(Mul(_, gate), divisor, dtype="f32") if x in inexact and _is_clip(gate) and _is_one_weight(divisor):
                rules[x] = _by_unknown_reciprocal
    return rewrite_chosen(graph, rules)


def by_reciprocal(x: Tensor) -> Tensor:
    """A quotient by a moderate number or a broadcast square root, as a product. Any other tensor stays as it is."""
    match x:
        case Div(dividend, Expand(divisor)) if is_moderate(divisor) or isinstance(divisor, Sqrt):
            return dividend * (1 / divisor)
    return x


def _is_clip(x: Tensor) -> bool:
    return isinstance(x, Map) and x.function in ("min", "smaller")


def _is_one_weight(x: Tensor) -> bool:
    return x.core.constant and x.core.count == 1 and x.number is None


def _by_unknown_reciprocal(x: Map) -> Tensor:
    """A tiny divisor is scaled up first, as its own reciprocal may overflow. Two products still beat a quotient."""
    divisor = x.second.core
    scale = where(abs(divisor) < 2.0**-64, x.builder.scalar(2.0**64, "f32"), 1.0)
    return x.first * (1 / (divisor * scale)) * scale


def _function_of_product(x: Map) -> Tensor:
    return by_reciprocal(x.first).apply(x.function)


def _has_close_reciprocal(x: Tensor) -> bool:
    """True for a number such as 6, whose reciprocal f32 holds so closely that exact quotients stay exact."""
    return is_moderate(x) and abs(float(np.float32(1 / x.number)) * x.number - 1) <= 2**-25
