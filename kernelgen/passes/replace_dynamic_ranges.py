"""At the level `low`, the products of a dynamically quantised file read the floats that the file would round.

`DynamicQuantizeLinear` takes one range over a whole tensor, so each result depends on the rest of the batch and on the
padding. A kernel at `low` rounds each row or pixel by itself. The file multiplies the sums by the range's scale, so the
rewrite is `f(codes − zero point) × scale = f(x)`, for any linear f. The weights keep their codes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from kernelgen.graph.operators.quantised import dynamically_quantised
from kernelgen.graph.primitives import concat, full, is_zero
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Concat, Map, Reduce, Take
from kernelgen.ir.patterns import Add, Cast, Mul, Sub, Where
from kernelgen.ir.products import PLAIN, Contraction
from kernelgen.ir.rewriting import rewrite_chosen
from kernelgen.ir.tensors import Tensor, TensorView, in_order
from kernelgen.ir.views import viewed
from kernelgen.passes.options import PassOptions

DEEPEST = 8  # exporters join two or three factors, and a long chain must not exhaust the stack
_LINEAR = (Cast, TensorView, Take, Concat, Add, Mul, Contraction)


class _Range(NamedTuple):
    """The input and the outputs of a `DynamicQuantizeLinear`."""

    source: Tensor
    codes: Tensor
    scale: Tensor
    zero: Tensor


def replace_dynamic_ranges(graph: Graph, options: PassOptions) -> Graph:
    if options.precision != "low":
        return graph
    return rewrite_chosen(graph, {x: _unrounded for x in graph.all_tensors() if isinstance(x, Mul) and x.is_float})


def _unrounded(x: Mul) -> Tensor | None:
    for given, factor in (x.arguments, x.arguments[::-1]):
        sums = given
        for each in list(_ranges(factor)):  # there are two if both operands are activations
            if scaled := _scaled(sums, each):
                sums, factor = scaled, _without(factor, each)
        if sums is not given:
            return (sums * factor.to("f32")).to(x.dtype)
    return None


def _ranges(factor: Tensor, depth: int = DEEPEST) -> Iterator[_Range]:
    """Yields the ranges whose scales are among the factors of this tensor."""
    match factor.base:
        case Mul(_, _) | Cast(_) as product if depth and product.is_float:
            for operand in product.arguments:
                yield from _ranges(operand, depth - 1)
        case Where(Map("equal", (Map("max", (highest, _)), _))) as scale if isinstance(highest.base, Reduce):
            # Equal tensors are made once, so the operator's own definition is the pattern.
            source = highest.base.operands[0]
            found = _Range(source, *dynamically_quantised(source))
            if found.scale is scale:
                yield found


def _without(factor: Tensor, found: _Range) -> Tensor:
    """Drops the range's scale from the factors of this tensor, once."""
    match factor:
        case TensorView(source):
            return viewed(factor, _without(source, found))
        case Cast(source):
            return _without(source, found).to(factor.dtype)
        case Mul(left, right) if any(each.scale is found.scale for each in _ranges(left)):
            return _without(left, found) * right
        case Mul(left, right):
            return left * _without(right, found)
    return full(factor.builder, (), 1, factor.dtype)


def _scaled(sums: Tensor, found: _Range) -> Tensor | None:
    """Gives the sums times the range's scale, in f32 and without the rounding, if they are linear in its codes."""
    scaled: dict[Tensor, Tensor] = {}
    for x in in_order([sums], lambda x: x.operands if isinstance(x, _LINEAR) and not x.constant else ()):
        if result := _from_operands(x, scaled, found):
            scaled[x] = result
    return scaled.get(sums)


def _from_operands(x: Tensor, scaled: Mapping[Tensor, Tensor], found: _Range) -> Tensor | None:
    match x:
        case Sub(Cast(codes), zero) if codes.base is found.codes and _is_cast_of(zero, found.zero):
            return _like(codes, found.source).to("f32")
        case Cast(source) if x.is_float:
            return scaled.get(source)
        case TensorView(source) if source in scaled:
            return viewed(x, scaled[source])
        case Take(source) if source in scaled:
            return x.builder.add(replace(x, source=scaled[source], dtype="f32"))
        case Concat(parts=parts, axis=axis) if all(part in scaled or is_zero(part) for part in parts):
            return concat([scaled.get(part) or part.to("f32") for part in parts], axis)
        case Add(left, right) if left in scaled and right in scaled:
            return scaled[left] + scaled[right]
        case Mul(left, right) if left in scaled:
            return scaled[left] * right.to("f32")
        case Mul(left, right) if right in scaled:
            return left.to("f32") * scaled[right]
        case Contraction(src, weights, coding) if coding == PLAIN and src in scaled:
            return _in_floats(x, scaled[src], _as_floats(weights))
        case Contraction(src, weights, coding) if coding == PLAIN and weights in scaled:
            return _in_floats(x, _as_floats(src), scaled[weights])
    return None


def _is_cast_of(x: Tensor, source: Tensor) -> bool:
    return isinstance(x.base, Cast) and x.base.first.base is source


def _like(view: Tensor, x: Tensor) -> Tensor:
    """Applies a chain of views to another tensor of its base's shape."""
    return viewed(view, _like(view.source, x)) if isinstance(view, TensorView) else x


def _as_floats(x: Tensor) -> Tensor:
    """Converts centred codes to f32, in the form that `multiply_bytes` reads as bytes."""
    match x.base:
        case Sub(codes, zero) if x.dtype == "s32":
            return _like(x, _as_floats(codes) - _as_floats(zero))
        case Cast(codes) if x.dtype == "s32" and not codes.is_float:
            return _like(x, codes.to("f32"))
    return x.to("f32")


def _in_floats(x: Contraction, src: Tensor, weights: Tensor) -> Tensor:
    """The product stays its node's, so that `mix` and `explain` name it."""
    builder = x.builder
    scaling = builder.node
    builder.node = x.node
    product = builder.add(replace(x, src=src, weights=weights, dtype="f32"))
    builder.node = scaling
    return product
