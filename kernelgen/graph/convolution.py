"""Convolution over any number of axes.

The primitive `conv` is of `[n, c, h, w]` and `[out, c / groups, kh, kw]`, and its `data` is a `Window`. What that
kernel cannot take, such as weights of a free shape, is a gather of the windows and a product.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.config.conv2d import MAX_WINDOW
from kernelgen.graph.halves import as_factor
from kernelgen.graph.primitives import iota, is_zero, pad, reduce, resized, take
from kernelgen.graph.products import PRODUCT_TYPES, Coding, Factors, factors_of, matmul, sum_of_parts
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import along, fixed, move_axis, narrow, pick, replaced, reshape, squeeze, unsqueeze
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused

FEW_OUTPUTS = 4  # for so few output channels in a group, gathered windows are multiplied without being stored


class Window(NamedTuple):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int
    coding: Coding


def output_size(x: Tensor, size: Size, reach: Size, stride: int, *, ceil: bool = False) -> Size:
    """How many places a window has along an axis that is so long with its padding."""
    room = size - reach + (stride - 1 if ceil else 0)
    x.graph.require_natural(room, "a window of ", reach, " does not fit into ", size, " elements with their padding")
    count = room // stride + 1
    x.graph.natural[count] = None
    return count


def fitted(x: Tensor, weights: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Checks an input against its weights. Both get the number of input channels that either has fixed."""
    graph = x.graph
    if x.rank < 3 or weights.rank != x.rank or groups < 1:
        raise Refused(f"the weights {weights!r} in {groups} groups do not fit the input {x!r}")
    if x.dtype != weights.dtype or not (x.is_float or x.dtype == "s32"):
        raise Refused(f"a convolution of {x.dtype} with {weights.dtype} is not supported")
    columns = weights.shape[0]
    graph.require_natural(-(columns % groups), f"{groups} groups do not divide the ", columns, " output channels")
    graph.require_equal(x.shape[1], weights.shape[1] * groups, "the input's channels do not fit the weights")
    depth = x.shape[1] // groups if isinstance(x.shape[1], int) else weights.shape[1]
    return resized(x, replaced(x.shape, 1, depth * groups)), resized(weights, replaced(weights.shape, 1, depth))


def _without_padding(x: Tensor, before: list[Size], after: list[Size]) -> Tensor:
    """Zeros that were joined to the image become the convolution's own padding."""
    while x.op == "concat" and x.data >= 2:
        inner = [part for part in x.operands if not is_zero(part)]
        if len(inner) != 1:
            break
        place = x.operands.index(inner[0])
        margins = [sum(part.shape[x.data] for part in side) for side in (x.operands[:place], x.operands[place + 1 :])]
        if fixed(margins) is None or not algebra.at_least(MAX_WINDOW // 2, sum(margins)):
            break
        before[x.data - 2] += margins[0]
        after[x.data - 2] += margins[1]
        x = inner[0]
    return x


def convolve(
    x: Tensor, weights: Tensor, strides: Sequence[int], dilations: Sequence[int], pads: Sequence[Size], groups: int
) -> Tensor:
    """`pads` has the margins before each axis, then those after. None is negative."""
    x, weights = fitted(x, weights, groups)
    if x.dtype == "f16":
        return convolve(as_factor(x), as_factor(weights), strides, dilations, pads, groups).to(x.dtype)
    rank = x.rank - 2
    before, after = list(pads[:rank]), list(pads[rank:])
    x = _without_padding(x, before, after)
    if fixed(before + after) is None or rank > 2:
        outer = slice(None if fixed(before + after) is None else rank - 2)
        zeros: list[Size] = [0] * rank
        x = pad(x, [0, 0, *before[outer], *zeros][: x.rank], [0, 0, *after[outer], *zeros][: x.rank])
        before[outer], after[outer] = zeros[outer], zeros[outer]
    outputs = [
        output_size(x, size + start + end, (taps - 1) * dilation + 1, stride)
        for size, start, end, taps, dilation, stride in zip(
            x.shape[2:], before, after, weights.shape[2:], dilations, strides, strict=True
        )
    ]
    kernel, margins, factors = fixed(weights.shape), fixed(before + after) or (), factors_of(x, weights, 0)
    fits_kernel = kernel and min(kernel) > 0 and max(*margins, *strides, *dilations, *kernel[2:]) <= MAX_WINDOW
    if not (kernel and fits_kernel and (factors.scale or x.dtype in PRODUCT_TYPES)):
        padded = pad(x, [0, 0, *before], [0, 0, *after])
        return _by_windows(padded, weights, outputs, strides, dilations, groups)
    if rank == 1:
        x, weights = unsqueeze(x, 2), unsqueeze(weights, 2)
        return squeeze(convolve(x, weights, [1, *strides], [1, *dilations], [0, *before, 0, *after], groups), 2)
    if rank > 2:
        return _by_planes(x, weights, outputs, strides, dilations, [*before[1:], *after[1:]], groups)
    most_channels = factors.most_terms // (kernel[2] * kernel[3]) if factors.most_terms else kernel[1]
    if most_channels == 0:  # even one channel's window could overflow s32
        factors = Factors([x, weights], Coding(), x.dtype)
    elif most_channels < kernel[1]:

        def part(first: int, count: int) -> Tensor:
            image = narrow(reshape(x, replaced(x.shape, 1, groups, kernel[1])), 2, first, count)
            image = reshape(image, replaced(x.shape, 1, groups * count))
            return convolve(image, narrow(weights, 1, first, count), strides, dilations, margins, groups)

        return sum_of_parts(kernel[1], most_channels, part)
    window = Window(tuple(strides), tuple(dilations), margins[:2], margins[2:], groups, factors.coding)
    sums = x.graph.make("conv", factors.operands, window, (x.shape[0], kernel[0], *outputs), factors.dtype)
    return sums.to(x.dtype) * along(factors.scale, 1, 4) if factors.scale else sums


def widened(x: Tensor) -> Tensor:
    """Halves as f32, so that partial sums are neither rounded to them nor overflow."""
    return x.to("f32") if x.dtype in ("f16", "bf16") else x


def _by_planes(
    x: Tensor,
    weights: Tensor,
    outputs: list[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: list[Size],
    groups: int,
) -> Tensor:
    """The first axis joins the batch, and each of its taps is a convolution over the other axes."""
    taps, parts = weights.shape[2], []
    assert isinstance(taps, int)
    for tap in range(taps):
        planes = move_axis(narrow(widened(x), 2, tap * dilations[0], outputs[0], strides[0]), 2, 1)
        images = reshape(planes, (x.shape[0] * outputs[0], *planes.shape[2:]))
        parts.append(convolve(images, pick(widened(weights), 2, tap), strides[1:], dilations[1:], pads, groups))
    total = functools.reduce(lambda total, part: part + total, parts).to(x.dtype)
    return move_axis(reshape(total, (x.shape[0], outputs[0], *total.shape[1:])), 1, 2)


def _by_windows(
    x: Tensor, weights: Tensor, outputs: list[Size], strides: Sequence[int], dilations: Sequence[int], groups: int
) -> Tensor:
    """Gathers every window of an input that has its padding already, and multiplies them by the weights."""
    graph, batch, (columns, depth, *kernel) = x.graph, x.shape[0], weights.shape
    shape, each = (batch, groups, 1, depth, *kernel, *outputs), columns // groups
    places = [
        iota(graph, taps, 4 + axis, len(shape)) * dilation + iota(graph, count, axis - len(kernel), len(shape)) * stride
        for axis, (taps, count, dilation, stride) in enumerate(zip(kernel, outputs, dilations, strides, strict=True))
    ]
    windows = take(reshape(x, (batch, groups, depth, *x.shape[2:])), [0, 1, 3, *places], shape)
    if algebra.at_least(FEW_OUTPUTS, each):
        factors = reshape(weights, (groups, each, depth, *kernel, *[1] * len(outputs)))
        sums = reduce("add", widened(windows) * widened(factors), range(3, 4 + len(kernel))).to(x.dtype)
    else:
        k = algebra.product(weights.shape[1:])
        sums = matmul(
            reshape(weights, (groups, each, k)), reshape(windows, (batch, groups, k, algebra.product(outputs)))
        )
    return reshape(sums, (batch, columns, *outputs))
