"""Makes convolutions over any number of axes.

The primitive has two. What its kernel cannot take, such as weights of a free shape, is a gather of the windows and a
matrix product.
"""

import functools
from collections.abc import Sequence

from kernelgen.config.conv2d import MAX_WINDOW
from kernelgen.graph.halves import as_factor
from kernelgen.graph.primitives import iota, is_zero, pad, reduce, take
from kernelgen.graph.products import matmul
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.nodes import Concat
from kernelgen.ir.products import PLAIN, PRODUCT_TYPES, Conv, Window
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import fixed, move_axis, narrow, pick, replaced, reshape, resized, squeeze, unsqueeze

FEW_OUTPUTS = 4  # for so few output channels in a group, gathered windows are multiplied without being stored


def output_size(x: Tensor, size: Size, reach: Size, stride: int, *, ceil: bool = False) -> Size:
    """How many places a window has along an axis that is so long with its padding."""
    room = size - reach + (stride - 1 if ceil else 0)
    x.builder.require_natural(room, "a window of ", reach, " does not fit into ", size, " elements with their padding")
    count = room // stride + 1
    x.builder.natural[count] = None
    return count


def fitted(x: Tensor, weights: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Checks an input against its weights. Both get the number of input channels that either has fixed."""
    builder = x.builder
    if x.rank < 3 or weights.rank != x.rank or groups < 1:
        raise Refused(f"the weights {weights!r} in {groups} groups do not fit the input {x!r}")
    if x.dtype != weights.dtype or not (x.is_float or x.dtype == "s32"):
        raise Refused(f"a convolution of {x.dtype} with {weights.dtype} is not supported")
    columns = weights.shape[0]
    builder.require_natural(-(columns % groups), f"{groups} groups do not divide the ", columns, " output channels")
    builder.require_equal(x.shape[1], weights.shape[1] * groups, "the input's channels do not fit the weights")
    depth = x.shape[1] // groups if isinstance(x.shape[1], int) else weights.shape[1]
    return resized(x, replaced(x.shape, 1, depth * groups)), resized(weights, replaced(weights.shape, 1, depth))


def _without_padding(x: Tensor, before: list[Size], after: list[Size]) -> Tensor:
    """Zeros that were joined to the image become the convolution's own padding."""
    while isinstance(x, Concat) and x.axis >= 2:
        images = [place for place, part in enumerate(x.parts) if not is_zero(part)]
        if len(images) != 1:
            break
        lengths = [part.shape[x.axis] for part in x.parts]
        margins = sum(lengths[: images[0]]), sum(lengths[images[0] + 1 :])
        if fixed(margins) is None or not algebra.at_least(MAX_WINDOW // 2, sum(margins)):
            break
        before[x.axis - 2] += margins[0]
        after[x.axis - 2] += margins[1]
        x = x.parts[images[0]]
    return x


def _padded_along(x: Tensor, count: int, before: list[Size], after: list[Size]) -> Tensor:
    """Joins their zeros to the first `count` axes of the image, whose margins are then 0."""
    zeros: list[Size] = [0] * len(before)
    x = pad(x, [0, 0, *before[:count], *zeros[count:]], [0, 0, *after[:count], *zeros[count:]])
    before[:count] = after[:count] = zeros[:count]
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
    if fixed(before + after) is None:
        x = _padded_along(x, rank, before, after)
    elif rank > 2:
        x = _padded_along(x, rank - 2, before, after)
    outputs = [
        output_size(x, size + start + end, (taps - 1) * dilation + 1, stride)
        for size, start, end, taps, dilation, stride in zip(
            x.shape[2:], before, after, weights.shape[2:], dilations, strides, strict=True
        )
    ]
    window = Window(tuple(strides), tuple(dilations), fixed(before) or (), fixed(after) or (), groups)
    if not _fits_kernel(weights, window):
        return by_windows(x, weights, outputs, window)
    if rank == 1:
        x, weights = unsqueeze(x, 2), unsqueeze(weights, 2)
        return squeeze(convolve(x, weights, [1, *strides], [1, *dilations], [0, *before, 0, *after], groups), 2)
    if rank == 2 and _is_column(x, weights, window):
        row = convolve(squeeze(x, 3), squeeze(weights, 3), strides[:1], dilations[:1], [before[0], after[0]], groups)
        return unsqueeze(row, 3)
    if rank > 2:
        return _by_planes(x, weights, outputs, window)
    shape = (x.shape[0], weights.shape[0], *outputs)
    return x.builder.add(Conv(x, weights, PLAIN, window, shape=shape, dtype=x.dtype))


def _is_column(x: Tensor, weights: Tensor, window: Window) -> bool:
    """True for a 1-D convolution down an image of one column. As a row it lies the same, and has faster kernels."""
    height, width = weights.shape[2:]
    is_padded = window.before[1] > 0 or window.after[1] > 0
    return x.shape[3] == 1 and width == 1 and height != 1 and not is_padded


def _fits_kernel(weights: Tensor, window: Window) -> bool:
    """For s32 that is a hope, until the pass `multiply_bytes` has looked for the bytes."""
    shape = fixed(weights.shape)
    if shape is None or 0 in shape or weights.dtype not in (*PRODUCT_TYPES, "s32"):
        return False
    return max(*window.before, *window.after, *window.strides, *window.dilations, *shape[2:]) <= MAX_WINDOW


def widened(x: Tensor) -> Tensor:
    """Halves as f32, so that partial sums are neither rounded to them nor overflow."""
    return x.to("f32") if x.dtype in ("f16", "bf16") else x


def _by_planes(x: Tensor, weights: Tensor, outputs: Sequence[Size], window: Window) -> Tensor:
    """The first axis joins the batch, and each of its taps is a convolution over the other axes."""
    strides, dilations, before, after, groups = window
    taps = weights.shape[2]
    assert isinstance(taps, int)
    parts = []
    for tap in range(taps):
        planes = move_axis(narrow(widened(x), 2, tap * dilations[0], outputs[0], strides[0]), 2, 1)
        images = reshape(planes, (x.shape[0] * outputs[0], *planes.shape[2:]))
        own = pick(widened(weights), 2, tap)
        parts.append(convolve(images, own, strides[1:], dilations[1:], [*before[1:], *after[1:]], groups))
    total = functools.reduce(lambda total, part: part + total, parts).to(x.dtype)
    return move_axis(reshape(total, (x.shape[0], outputs[0], *total.shape[1:])), 1, 2)


def by_windows(x: Tensor, weights: Tensor, outputs: Sequence[Size], window: Window) -> Tensor:
    """Gathers every window of the image, and multiplies them by the weights."""
    builder, batch, groups = x.builder, x.shape[0], window.groups
    columns, depth, *kernel = weights.shape
    each = columns // groups
    x = pad(x, [0, 0, *window.before], [0, 0, *window.after])
    shape = (batch, groups, 1, depth, *kernel, *outputs)
    places = []
    for axis, (taps, count) in enumerate(zip(kernel, outputs, strict=True)):
        tap = iota(builder, taps, 4 + axis, len(shape))
        output = iota(builder, count, axis - len(kernel), len(shape))
        places.append(tap * window.dilations[axis] + output * window.strides[axis])
    windows = take(reshape(x, (batch, groups, depth, *x.shape[2:])), [0, 1, 3, *places], shape)
    if algebra.at_least(FEW_OUTPUTS, each):
        factors = reshape(weights, (groups, each, depth, *kernel, *[1] * len(outputs)))
        sums = reduce("add", widened(windows) * widened(factors), range(3, 4 + len(kernel))).to(x.dtype)
    else:
        k = algebra.product(weights.shape[1:])
        rows = reshape(weights, (groups, each, k))
        sums = matmul(rows, reshape(windows, (batch, groups, k, algebra.product(outputs))))
    return reshape(sums, (batch, columns, *outputs))
