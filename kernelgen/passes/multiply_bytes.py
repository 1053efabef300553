"""Products of dequantised tensors read the bytes, and their scales apply to the sums.

That needs the weights' zero point and scale to vary only by column. If src is bytes too, with one zero point and scale,
the sums are s32. A product of s32 that is not of bytes has no kernel, and becomes a reduction.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from kernelgen.graph.convolution import by_windows
from kernelgen.graph.primitives import full, is_zero
from kernelgen.graph.products import as_reduction
from kernelgen.hardware.dtypes import S32
from kernelgen.ir import algebra
from kernelgen.ir.graphs import Graph
from kernelgen.ir.products import PLAIN, Coding, Contraction, Conv, MatMul
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, narrow, replaced, reshape, reshape_unchecked
from kernelgen.passes.codes import Dequantised, dequantised
from kernelgen.passes.options import PassOptions


def multiply_bytes(graph: Graph, options: PassOptions) -> Graph:
    graph = rewrite(graph, {Conv: _convolution})  # which may make matrix products
    return rewrite(graph, {MatMul: _matmul})


class _OnBytes(NamedTuple):
    """A product as its kernel can compute it."""

    sums: Contraction  # not yet in the graph
    scale: Tensor  # a number, or a vector along the columns
    most_terms: int | None  # if the model defines the sums in floats: how many terms are sure to fit in s32


def _matmul(x: MatMul) -> Tensor:
    found = _on_bytes(x, columns=-1)
    if not found:
        return as_reduction(x.src, x.weights) if x.dtype == "s32" else x
    k = x.src.shape[-1]
    if found.most_terms is None or algebra.at_least(found.most_terms, k):
        return x.builder.add(found.sums).to(x.dtype) * found.scale

    def part(first: int, count: int) -> Tensor:
        return _matmul(x.with_factors(narrow(x.src, -1, first, count), narrow(x.weights, -2, first, count)))

    assert isinstance(k, int)  # the weights are constant
    return _sum_of_parts(k, found.most_terms, part)


def _convolution(x: Conv) -> Tensor:
    found = _on_bytes(x, columns=0)
    if not found:
        return by_windows(x.src, x.weights, x.shape[2:], x.window) if x.dtype == "s32" else x
    depth, taps, groups = x.weights.shape[1], algebra.product(x.weights.shape[2:]), x.window.groups
    assert isinstance(depth, int) and isinstance(taps, int)
    if found.most_terms is None or depth * taps <= found.most_terms:
        return x.builder.add(found.sums).to(x.dtype) * along(found.scale, 1, 4)
    if taps > found.most_terms:  # even one channel's window could overflow s32
        return x

    def part(first: int, count: int) -> Tensor:
        channels = narrow(reshape(x.src, replaced(x.src.shape, 1, groups, depth)), 2, first, count)
        image = reshape(channels, replaced(x.src.shape, 1, groups * count))
        return _convolution(x.with_factors(image, narrow(x.weights, 1, first, count)))

    return _sum_of_parts(depth, found.most_terms // taps, part)


def _sum_of_parts(length: int, most: int, part: Callable[[int, int], Tensor]) -> Tensor:
    """Cuts a range into equal parts of at most that size, and adds up `part(start, size)` for each."""
    size = algebra.evenly(length, most)
    parts = (part(start, min(size, length - start)) for start in range(0, length, size))
    return functools.reduce(Tensor.__add__, parts)


def _on_bytes(x: Contraction, columns: int) -> _OnBytes | None:
    """`columns` is that axis of the weights."""
    if x.coding != PLAIN or not (x.weights.constant or x.dtype == "s32"):
        return None
    weights = _as_bytes(x.weights)
    if not weights or not weights.varies_only_along(columns):
        return None
    coding = Coding(weights_zero_point=_zero_point(weights))
    scale = reshape_unchecked(weights.scale.core, (weights.scale.core.count,))
    src = _as_bytes(x.src)
    if not src or not src.is_uniform:
        return None if x.dtype == "s32" else _OnBytes(replace(x, weights=weights.codes, coding=coding), scale, None)
    coding = coding._replace(src_zero_point=_zero_point(src))
    sums = replace(x, src=src.codes, weights=weights.codes, coding=coding, dtype="s32")
    most_terms = int(S32.high) // (src.reach * weights.reach) if x.is_float else None
    return _OnBytes(sums, scale * reshape_unchecked(src.scale.core, ()), most_terms)


def _as_bytes(x: Tensor) -> Dequantised | None:
    """It also recognises equal bytes, whose cast and zero point were folded into one s32 number."""
    if x.dtype != "s32" or x.number is None or abs(x.number) > 255:
        return dequantised(x)
    codes = full(x.builder, x.shape, max(x.number, 0), "u8")
    zero = full(x.builder, x.shape, max(-x.number, 0), "s32")
    return Dequantised(codes, zero, full(x.builder, x.shape, 1, "s32"))


def _zero_point(x: Dequantised) -> Tensor | None:
    if is_zero(x.zero):
        return None
    zero = x.zero.core.to("s32")
    return reshape_unchecked(zero, () if zero.count == 1 else (zero.count,))
