"""The constant scales and shifts between a product's integer sums and `QuantizeLinear` become one multiply-add.

That is how `QLinearConv` computes, into which ONNX Runtime fuses such a graph.
"""

import math
from typing import NamedTuple

from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Requantize
from kernelgen.ir.patterns import Add, Cast, Div, Mul, Round, Saturate
from kernelgen.ir.products import Contraction
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Expand, Tensor
from kernelgen.passes.codes import BYTES
from kernelgen.passes.options import PassOptions


def fold_requantisation(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Saturate: _requantised})


class _Affine(NamedTuple):
    """sums × scale + shift."""

    sums: Tensor
    scale: Tensor
    shift: Tensor | None

    def computed(self) -> Tensor:
        return self.sums.apply("fma", self.scale, self.shift) if self.shift else self.sums * self.scale


def _requantised(x: Saturate) -> Tensor | None:
    zero: Tensor | None
    match x.first:
        case Add(Round(unrounded), zero):
            steps = _in_steps(unrounded)
        case unrounded:
            steps, zero = _in_steps(unrounded), None
    if not steps:
        return None
    zero_point = zero.number if zero else 0
    if x.dtype in BYTES and zero_point is not None and zero_point % 1 == 0:
        return x.builder.add(Requantize(steps, int(zero_point), shape=x.shape, dtype=x.dtype))
    return (steps.apply("round") + zero if zero else steps).apply("saturate", dtype=x.dtype)


def _in_steps(x: Tensor) -> Tensor | None:
    """The value to round, if it is integer sums that are scaled and shifted by constants."""
    match x:
        case Div(dividend, step) if step.core.constant and (affine := _affine(dividend)):
            shift = affine.shift / step.core if affine.shift else None
            return _Affine(affine.sums, affine.scale / step.core, shift).computed()
        case Mul(_, factor) if factor.number and math.frexp(factor.number)[0] == 0.5 and (affine := _affine(x)):
            return affine.computed()  # lowering has made this of a division by a power of two
    return x if _affine(x) else None


def _affine(x: Tensor) -> _Affine | None:
    chain: list[tuple[Tensor, Tensor]] = []  # each sum or product with its constant, the last one first
    while not x.constant:
        match x:
            case Add(Expand(constant), other) | Mul(Expand(constant), other) if constant.constant:
                chain.append((x, constant))
            case Add(other, Expand(constant)) | Mul(other, Expand(constant)) if constant.constant:
                chain.append((x, constant))
            case _:
                break
        x = other
    match x:
        case Cast(Contraction(dtype="s32")):
            affine = _Affine(x, x.builder.scalar(1, x.dtype), None)
        case _:
            return None
    for operation, constant in reversed(chain):
        sums, scale, shift = affine
        if isinstance(operation, Mul):
            affine = _Affine(sums, scale * constant, shift * constant if shift else None)
        else:
            affine = _Affine(sums, scale, shift + constant if shift else constant)
    return affine
