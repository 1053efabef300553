"""Convolutions and pooling: the operators that slide a window."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.graph.convolution import convolve, fitted, output_size
from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.elementwise import power
from kernelgen.graph.operators.reductions import norm, precise
from kernelgen.graph.operators.shapes import natural, of_shape, shape_from
from kernelgen.graph.primitives import clip, full, iota, reduce, scatter, take, where
from kernelgen.graph.transposed import Axis, convolve_transposed
from kernelgen.graph.values import known_integers, require_within
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.formulas import identity
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, expand_to, move_axis, narrow, permute, pick, reshape, squeeze, unsqueeze


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> Size:
        return (self.taps - 1) * self.dilation + 1


def slides(n: Call, sizes: Sequence[Size], kernel: Sequence[Size]) -> list[Slide]:
    rank = len(sizes)
    mode = n.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""), "NOTSET")
    pads = n["pads"] if n["pads"] and mode in ("NOTSET", "") else (0,) * 2 * rank
    steps = (n[name] or (1,) * rank for name in ("strides", "dilations"))
    found = [Slide(*each) for each in zip(kernel, *steps, pads[:rank], pads[rank:], strict=True)]
    rule = "its window's sizes, strides and dilations must be positive, and its padding not negative"
    if min(min(slide.stride, slide.dilation) for slide in found) < 1 or min(pads) < 0:
        raise Refused(rule)
    for taps in kernel:
        n.builder.require_natural(taps - 1, rule)
    if not mode.startswith("SAME"):
        return found
    for axis, (slide, size) in enumerate(zip(found, sizes, strict=True)):
        total = algebra.larger((algebra.ceil_div(size, slide.stride) - 1) * slide.stride + slide.reach - size, 0)
        found[axis] = _with_padding(slide, total, mode == "SAME_UPPER")
    return found


def _with_padding(slide: Slide, total: Size, upper: bool) -> Slide:
    before = total // 2 if upper else total - total // 2
    return slide._replace(before=before, after=total - before)


def with_kernel_shape(n: Call, weights: Tensor) -> Tensor:
    """The weights, with the sizes of their window fixed by the attribute `kernel_shape` if the node has it."""
    kernel = n["kernel_shape"]
    if not kernel:
        return weights
    return of_shape(weights, (*weights.shape[:2], *kernel), f"the weights for the kernel_shape {list(kernel)}")


def convolution(n: Call, x: Tensor, weights: Tensor) -> Tensor:
    weights = with_kernel_shape(n, weights)
    _, strides, dilations, before, after = zip(*slides(n, x.shape[2:], weights.shape[2:]), strict=True)
    return convolve(x, weights, strides, dilations, before + after, n.get("group", 1))


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x + expand_to(along(bias, 1, x.rank), x.shape) if bias else x


@operator("Conv")
def _conv(n: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return biased(convolution(n, x, weights), bias)


@operator("ConvTranspose")
def _conv_transpose(n: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    weights = with_kernel_shape(n, weights)
    rank = x.rank - 2
    window = slides(n, x.shape[2:], weights.shape[2:])
    extras = n["output_padding"] or (0,) * rank
    axes = []
    wanted = (n["output_shape"] or ())[-rank:]
    for axis, (slide, size, extra) in enumerate(zip(window, x.shape[2:], extras, strict=True)):
        whole = (size - 1) * slide.stride + slide.reach + extra
        if wanted or n["auto_pad"].startswith("SAME"):
            total = whole - (wanted[axis] if wanted else size * slide.stride)
            slide = _with_padding(slide, algebra.larger(total, 0), n["auto_pad"] == "SAME_UPPER")
            slide = slide._replace(after=total - slide.before)
        length = natural(n.builder, whole - slide.before - slide.after, "a size of the result")
        axes.append(Axis(slide.stride, slide.dilation, slide.before, length))
    return biased(convolve_transposed(x, weights, axes, n["group"]), bias)


def _neighbours(tap: Tensor, offset: Tensor, size: Size) -> list[tuple[Tensor, Tensor]]:
    """The two pixels around `tap + offset` along an axis of this size, each with its weight."""
    place = clip(tap.to(offset.dtype) + offset, -2, size + 1)
    left = place.apply("floor")
    return [(left.to("s64"), 1 - (place - left)), (left.to("s64") + 1, place - left)]


def _sampled(image: Tensor, axes: Sequence[Sequence[tuple[Tensor, Tensor]]], shape: Shape) -> Tensor:
    """Interpolates `[n, *pixels, group, channel]` linearly. A pixel outside is 0, whatever the nearest one holds."""
    parts = list[Tensor]()
    for corner in itertools.product(*axes):
        places, weights = zip(*corner, strict=True)
        inside = ((place >= 0) & (place < size) for place, size in zip(places, image.shape[1:], strict=False))
        pixel = precise(take(image, [0, *places, len(shape) - 2, len(shape) - 1], shape))
        pixel = where(functools.reduce(Tensor.__and__, inside), pixel, 0)
        parts.append(pixel * functools.reduce(Tensor.__mul__, weights))
    return functools.reduce(Tensor.__add__, parts)


@operator("DeformConv")
def _deform_conv(
    n: Call, x: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    """Each tap is read at an offset of its own. The samples are `[n, *outputs, *taps, offset group, channel]`."""
    x, weights = fitted(x, with_kernel_shape(n, weights), n["group"])
    batch, channels, *sizes = x.shape
    kernel = weights.shape[2:]
    sets = n["offset_group"]
    if sets < 1:
        raise Refused("its offset_group must be positive")
    n.builder.require_natural(-(channels % sets), f"{sets} offset groups do not divide the ", channels, " channels")
    rank = len(sizes)
    taps = algebra.product(kernel)
    window = slides(n, sizes, kernel)
    outputs = [
        output_size(x, size + s.before + s.after, s.reach, s.stride) for size, s in zip(sizes, window, strict=True)
    ]
    shape = (batch, *outputs, *kernel, sets, channels // sets)

    def like_samples(values: Tensor) -> Tensor:
        """Transposes `[n, offset group, *taps, *outputs]` to the samples' order."""
        return unsqueeze(permute(values, [0, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank), 1]), -1)

    offsets = precise(of_shape(offsets, (batch, sets * taps * rank, *outputs), "offset"))
    offsets = reshape(offsets, (batch, sets, *kernel, rank, *outputs))
    axes = []
    for axis, slide in enumerate(window):
        start = iota(n.builder, outputs[axis], 1 + axis, len(shape)) * slide.stride - slide.before
        tap = start + iota(n.builder, slide.taps, 1 + rank + axis, len(shape)) * slide.dilation
        axes.append(_neighbours(tap, like_samples(pick(offsets, 2 + rank, axis)), sizes[axis]))
    samples = _sampled(reshape(move_axis(x, 1, -1), (batch, *sizes, *shape[-2:])), axes, shape)
    if mask:
        mask = precise(of_shape(mask, (batch, sets * taps, *outputs), "mask"))
        samples = samples * like_samples(reshape(mask, (batch, sets, *kernel, *outputs)))
    # Each output pixel has a row of its taps, which one window of the weights covers.
    rows = move_axis(reshape(samples, (batch, algebra.product(outputs), taps, channels)), -1, 1)
    weights = reshape(precise(weights), (*weights.shape[:2], 1, taps))
    y = reshape(convolve(rows, weights, [1, 1], [1, 1], [0] * 4, n["group"]), (batch, weights.shape[0], *outputs))
    return biased(y, precise(bias) if bias else None).to(x.dtype)


class PoolWindows:
    """Indexes a pooling's windows. Its tensors have the result's axes, and then one for each axis of the window."""

    def __init__(self, n: Call, x: Tensor) -> None:
        self.x = x
        self.slides = slides(n, x.shape[2:], n["kernel_shape"])
        self.axes = range(x.rank, 2 * x.rank - 2)
        ceil = bool(n["ceil_mode"]) and n["auto_pad"] in ("NOTSET", "")
        self.counts: list[Size] = []
        self.places: list[Tensor] = []
        for axis, (slide, size) in enumerate(zip(self.slides, x.shape[2:], strict=True)):
            count = output_size(x, size + slide.before + slide.after, slide.reach, slide.stride, ceil=ceil)
            if ceil:  # no window begins in the padding at the end
                count = algebra.smaller(count, (size + slide.before - 1) // slide.stride + 1)
            output = iota(n.builder, count, 2 + axis, self.axes.stop)
            tap = iota(n.builder, slide.taps, self.axes[axis], self.axes.stop)
            self.counts.append(count)
            self.places.append(output * slide.stride + tap * slide.dilation - slide.before)
        self.overhangs = ceil or any((slide.before, slide.after) != (0, 0) for slide in self.slides)

    def inside(self) -> list[Tensor]:
        return [(i >= 0) & (i < size) for i, size in zip(self.places, self.x.shape[2:], strict=True)]

    def inside_padding(self) -> list[Tensor]:
        return [i < size + s.after for i, size, s in zip(self.places, self.x.shape[2:], self.slides, strict=True)]

    def elements(self, outside: float | None) -> Tensor:
        """Gathers the windows, with `outside` beyond the image's edges. None repeats the edge."""
        shape = (*self.x.shape[:2], *self.counts, *(slide.taps for slide in self.slides))
        taken = take(self.x, [0, 1, *self.places], shape)
        if outside is None or not self.overhangs:
            return taken
        return where(functools.reduce(Tensor.__and__, self.inside()), taken, outside)

    def reduce(self, function: str, x: Tensor) -> Tensor:
        return squeeze(reduce(function, x, self.axes), *self.axes)


@operator("MaxPool")
def max_pool(n: Call, x: Tensor, function: str = "larger") -> tuple[Tensor, ...]:
    windows = PoolWindows(n, x)
    repeats_edge = all(
        s.dilation == 1 and algebra.at_least(s.taps - 1, algebra.larger(s.before, s.after)) for s in windows.slides
    )
    elements = windows.elements(None if repeats_edge else identity("max", x.dtype))
    result = windows.reduce(function, elements)
    if not n.wants(1):
        return (result,)
    rank = windows.axes.stop
    axes = list(zip(windows.places, x.shape[2:], strict=True))
    index = iota(n.builder, x.shape[0], 0, rank) * x.shape[1] + iota(n.builder, x.shape[1], 1, rank)
    for place, size in reversed(axes) if n["storage_order"] else axes:
        index = index * size + place
    hit = functools.reduce(Tensor.__and__, windows.inside(), elements.eq(unsqueeze(result, *windows.axes)))
    return result, windows.reduce("min", where(hit, index, x.count))


@operator("AveragePool")
def _average_pool(n: Call, x: Tensor) -> Tensor:
    windows = PoolWindows(n, x)
    total = windows.reduce("add", precise(windows.elements(0)))
    # What `ceil_mode` adds is no part of `pads`. Only for dilated windows does one of ONNX's node tests count it.
    counts_all = not n["ceil_mode"] or any(slide.dilation > 1 for slide in windows.slides)
    if not windows.overhangs or (n["count_include_pad"] and counts_all):
        return (total / algebra.product(slide.taps for slide in windows.slides)).to(x.dtype)
    counted = windows.inside_padding() if n["count_include_pad"] else windows.inside()
    counts = (windows.reduce("add", each.to(total.dtype)) for each in counted)
    return (total / functools.reduce(Tensor.__mul__, counts)).to(x.dtype)


@operator("LpPool")
def _lp_pool(n: Call, x: Tensor) -> Tensor:
    windows = PoolWindows(n, x)
    return norm(n, windows.elements(0), functools.partial(windows.reduce, "add")).to(x.dtype)


@operator("MaxUnpool")
def _max_unpool(n: Call, x: Tensor, index: Tensor, given: Tensor | None = None) -> Tensor:
    axes = zip(x.shape[2:], slides(n, x.shape[2:], n["kernel_shape"]), strict=True)
    sizes = [natural(n.builder, (size - 1) * s.stride + s.taps - s.before - s.after, "a size") for size, s in axes]
    shape = shape_from(given) if given else [*x.shape[:2], *sizes]
    y = full(n.builder, [algebra.product(shape)], 0, x.dtype)
    require_within(index, 0, y.count - 1)
    return reshape(scatter(y, [index], x), shape)


@operator("LRN")
def _local_response_norm(n: Call, x: Tensor) -> Tensor:
    size = n["size"]
    y = precise(x)
    rank = x.rank + 1
    index = iota(n.builder, x.shape[1], 1, rank) + iota(n.builder, size, -1, rank) - (size - 1) // 2
    near = take(y, [0, index, *range(2, x.rank)], (*x.shape, size))
    total = squeeze(reduce("add", where((index >= 0) & (index < x.shape[1]), near * near, 0), [-1]), -1)
    return (y * power(n, total * (n["alpha"] / size) + n["bias"], n.builder.like(-n["beta"], y))).to(x.dtype)


@operator("Col2Im")
def _col2im(n: Call, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    sizes = shape_from(image)
    kernel = known_integers(block, "block_shape")
    axes = slides(n, sizes, kernel)
    rank = 2 + 2 * len(kernel)
    padded = [size + s.before + s.after for size, s in zip(sizes, axes, strict=True)]
    counts = [output_size(x, size, s.reach, s.stride) for size, s in zip(padded, axes, strict=True)]
    columns = reshape(x, (x.shape[0], x.shape[1] // algebra.product(kernel), *kernel, *counts))
    places = [
        iota(n.builder, s.taps, 2 + axis, rank) * s.dilation
        + iota(n.builder, counts[axis], 2 + len(kernel) + axis, rank) * s.stride
        for axis, s in enumerate(axes)
    ]
    y = scatter(full(n.builder, (*columns.shape[:2], *padded), 0, x.dtype), [0, 1, *places], columns, "add")
    for axis, (slide, size) in enumerate(zip(axes, sizes, strict=True), 2):
        y = narrow(y, axis, slide.before, size)
    return y
