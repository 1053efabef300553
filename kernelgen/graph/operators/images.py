"""Convolutions and pooling: the operators that slide a window."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from kernelgen.config.steps import identity
from kernelgen.graph import algebra
from kernelgen.graph.algebra import Size
from kernelgen.graph.errors import Refused
from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.elementwise import power
from kernelgen.graph.operators.reductions import norm, precise
from kernelgen.graph.operators.shapes import natural, shape_from
from kernelgen.graph.primitives import full, iota, known_integers, pad, reduce, scatter, take, where
from kernelgen.graph.products import convolve, output_size
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import along, expand_to, fixed, flip, narrow, permute, replaced, reshape, squeeze, unsqueeze


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def slides(n: Call, sizes: Sequence[Size], kernel: Sequence[Size]) -> list[Slide]:
    rank, mode = len(sizes), n.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""), "NOTSET")
    pads = n["pads"] if n["pads"] and mode in ("NOTSET", "") else (0,) * 2 * rank
    steps = (n[name] or (1,) * rank for name in ("strides", "dilations"))
    found = [Slide(*each) for each in zip(fixed(kernel) or (), *steps, pads[:rank], pads[rank:], strict=True)]
    if min(min(slide[:3]) for slide in found) < 1 or min(pads) < 0:
        raise Refused("its window's sizes, strides and dilations must be positive, and its padding not negative")
    for axis, (slide, size) in enumerate(zip(found, sizes, strict=True)) if mode.startswith("SAME") else ():
        total = algebra.larger((algebra.ceil_div(size, slide.stride) - 1) * slide.stride + slide.reach - size, 0)
        found[axis] = _shared(slide, total, mode == "SAME_UPPER")
    return found


def _shared(slide: Slide, total: Size, upper: bool) -> Slide:
    before = total // 2 if upper else total - total // 2
    return slide._replace(before=before, after=total - before)


def convolution(n: Call, x: Tensor, weights: Tensor) -> Tensor:
    _, strides, dilations, before, after = zip(*slides(n, x.shape[2:], weights.shape[2:]), strict=True)
    return convolve(x, weights, strides, dilations, before + after, n.get("group", 1))


def biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x + expand_to(along(bias, 1, x.rank), x.shape) if bias else x


@operator("Conv")
def _conv(n: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return biased(convolution(n, x, weights), bias)


def _spread(x: Tensor, axis: int, step: int, length: int) -> Tensor:
    """With zeros between the elements of an axis, and after them up to that length."""
    x = unsqueeze(x, axis + 1)
    x = pad(x, [0] * x.rank, replaced((0,) * x.rank, axis + 1, step - 1))
    x = reshape(x, (*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 2 :]))
    x = pad(x, [0] * x.rank, replaced((0,) * x.rank, axis, algebra.larger(length - x.shape[axis], 0)))
    return narrow(x, axis, 0, length)


@operator("ConvTranspose")
def _conv_transpose(n: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    """One convolution makes all the phases of the stride as channels, and those are then interleaved."""
    rank, groups, (inputs, each) = x.rank - 2, n["group"], weights.shape[:2]
    axes, extras = slides(n, x.shape[2:], weights.shape[2:]), n["output_padding"] or (0,) * rank
    wanted, phases, pads, crops = (n["output_shape"] or ())[-rank:], list[int](), list[Size](), []
    for axis, (slide, size, extra) in enumerate(zip(axes, x.shape[2:], extras, strict=True)):
        whole = (size - 1) * slide.stride + slide.reach + extra
        if wanted or n["auto_pad"].startswith("SAME"):
            total = whole - (wanted[axis] if wanted else size * slide.stride)
            slide = _shared(slide, algebra.larger(total, 0), n["auto_pad"] == "SAME_UPPER")
            slide = slide._replace(after=total - slide.before)
        length = natural(n.graph, whole - slide.before - slide.after, "a size of the result")
        dilation, taps = (slide.dilation, slide.taps) if slide.stride == 1 else (1, -(-slide.reach // slide.stride))
        weights = _spread(weights, 2 + axis, slide.dilation // dilation, taps * slide.stride)
        skipped = algebra.smaller(slide.before // slide.stride, (taps - 1) * dilation)
        beyond = (slide.before + length - 1) // slide.stride - (size - 1)
        pads += [(taps - 1) * dilation - skipped, algebra.larger(beyond, 0), dilation]
        phases += [taps, slide.stride]
        crops.append((slide.before - skipped * slide.stride, length))
    weights = reshape(weights, (groups, inputs // groups, each, *phases))
    weights = functools.reduce(flip, range(3, weights.rank, 2), weights)
    weights = permute(weights, [0, *range(4, weights.rank, 2), 2, 1, *range(3, weights.rank, 2)])
    weights = reshape(weights, (groups * algebra.product(phases[1::2]) * each, inputs // groups, *phases[::2]))
    y = convolve(x, weights, [1] * rank, fixed(pads[2::3]) or (), pads[::3] + pads[1::3], groups)
    sizes = [size * stride for size, stride in zip(y.shape[2:], phases[1::2], strict=True)]
    y = reshape(y, (y.shape[0], groups, *phases[1::2], each, *y.shape[2:]))
    y = permute(y, [0, 1, 2 + rank, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i))])
    y = reshape(y, (y.shape[0], groups * each, *sizes))
    for axis, (start, length) in enumerate(crops, 2):
        y = narrow(y, axis, start, length)
    return biased(y, bias)


class Windows:
    """Of a pooling. Its tensors have the result's axes, and then one for each of the window's."""

    def __init__(self, n: Call, x: Tensor) -> None:
        self.x, self.slides = x, slides(n, x.shape[2:], n["kernel_shape"])
        self.axes = range(x.rank, 2 * x.rank - 2)
        ceil = bool(n["ceil_mode"]) and n["auto_pad"] in ("NOTSET", "")
        self.counts, self.places = list[Size](), list[Tensor]()
        for axis, (slide, size) in enumerate(zip(self.slides, x.shape[2:], strict=True)):
            count = output_size(x, size + slide.before + slide.after, slide.reach, slide.stride, ceil=ceil)
            if ceil:  # no window begins in the padding at the end
                count = algebra.smaller(count, (size + slide.before - 1) // slide.stride + 1)
            output, tap = (
                iota(n.graph, count, 2 + axis, self.axes.stop),
                iota(n.graph, slide.taps, self.axes[axis], self.axes.stop),
            )
            self.counts.append(count)
            self.places.append(output * slide.stride + tap * slide.dilation - slide.before)
        self.overhangs = ceil or any((slide.before, slide.after) != (0, 0) for slide in self.slides)

    def inside(self) -> list[Tensor]:
        return [(i >= 0) & (i < size) for i, size in zip(self.places, self.x.shape[2:], strict=True)]

    def inside_padding(self) -> list[Tensor]:
        return [i < size + s.after for i, size, s in zip(self.places, self.x.shape[2:], self.slides, strict=True)]

    def elements(self, outside: float | None) -> Tensor:
        """None leaves the nearest element in the place of one that is outside."""
        shape = (*self.x.shape[:2], *self.counts, *(slide.taps for slide in self.slides))
        taken = take(self.x, [0, 1, *self.places], shape)
        return (
            taken
            if outside is None or not self.overhangs
            else where(functools.reduce(Tensor.__and__, self.inside()), taken, outside)
        )

    def reduce(self, function: str, x: Tensor) -> Tensor:
        return squeeze(reduce(function, x, self.axes), *self.axes)


@operator("MaxPool")
def max_pool(n: Call, x: Tensor, function: str = "larger") -> tuple[Tensor, ...]:
    windows = Windows(n, x)
    repeats_edge = all(
        s.dilation == 1 and algebra.at_least(s.taps - 1, algebra.larger(s.before, s.after)) for s in windows.slides
    )
    elements = windows.elements(None if repeats_edge else identity("max", x.dtype))
    result = windows.reduce(function, elements)
    if not n.wants(1):
        return (result,)
    rank, steps = windows.axes.stop, x.shape[2:][::-1] if n["storage_order"] else x.shape[2:]
    index = iota(n.graph, x.shape[0], 0, rank) * x.shape[1] + iota(n.graph, x.shape[1], 1, rank)
    for place, size in zip(windows.places[::-1] if n["storage_order"] else windows.places, steps, strict=True):
        index = index * size + place
    hit = functools.reduce(Tensor.__and__, windows.inside(), elements.eq(unsqueeze(result, *windows.axes)))
    return result, windows.reduce("min", where(hit, index, x.count))


@operator("AveragePool")
def _average_pool(n: Call, x: Tensor) -> Tensor:
    windows = Windows(n, x)
    total, taps = windows.reduce("add", precise(windows.elements(0))), [slide.taps for slide in windows.slides]
    # What `ceil_mode` adds is no part of `pads`. Only for dilated windows does one of ONNX's node tests count it.
    counts_all = not n["ceil_mode"] or any(slide.dilation > 1 for slide in windows.slides)
    if not windows.overhangs or (n["count_include_pad"] and counts_all):
        return (total / algebra.product(taps)).to(x.dtype)
    counted = windows.inside_padding() if n["count_include_pad"] else windows.inside()
    counts = (windows.reduce("add", each.to(total.dtype)) for each in counted)
    return (total / functools.reduce(Tensor.__mul__, counts)).to(x.dtype)


@operator("LpPool")
def _lp_pool(n: Call, x: Tensor) -> Tensor:
    windows = Windows(n, x)
    return norm(n, windows.elements(0), functools.partial(windows.reduce, "add")).to(x.dtype)


@operator("MaxUnpool")
def _max_unpool(n: Call, x: Tensor, index: Tensor, given: Tensor | None = None) -> Tensor:
    axes = zip(x.shape[2:], slides(n, x.shape[2:], n["kernel_shape"]), strict=True)
    sizes = [natural(n.graph, (size - 1) * s.stride + s.taps - s.before - s.after, "a size") for size, s in axes]
    shape = shape_from(given) if given else [*x.shape[:2], *sizes]
    return reshape(scatter(full(n.graph, [algebra.product(shape)], 0, x.dtype), [index], x), shape)


@operator("LRN")
def _local_response_norm(n: Call, x: Tensor) -> Tensor:
    size, y, rank = n["size"], precise(x), x.rank + 1
    index = iota(n.graph, x.shape[1], 1, rank) + iota(n.graph, size, -1, rank) - (size - 1) // 2
    near = take(y, [0, index, *range(2, x.rank)], (*x.shape, size))
    total = squeeze(reduce("add", where((index >= 0) & (index < x.shape[1]), near * near, 0), [-1]), -1)
    return (y * power(n, total * (n["alpha"] / size) + n["bias"], n.graph.like(-n["beta"], y))).to(x.dtype)


@operator("Col2Im")
def _col2im(n: Call, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    sizes, kernel = shape_from(image), known_integers(block, "block_shape")
    axes, rank = slides(n, sizes, kernel), 2 + 2 * len(kernel)
    padded = [size + s.before + s.after for size, s in zip(sizes, axes, strict=True)]
    counts = [output_size(x, size, s.reach, s.stride) for size, s in zip(padded, axes, strict=True)]
    columns = reshape(x, (x.shape[0], x.shape[1] // algebra.product(kernel), *kernel, *counts))
    places = [
        iota(n.graph, s.taps, 2 + axis, rank) * s.dilation
        + iota(n.graph, counts[axis], 2 + len(kernel) + axis, rank) * s.stride
        for axis, s in enumerate(axes)
    ]
    y = scatter(full(n.graph, (*columns.shape[:2], *padded), 0, x.dtype), [0, 1, *places], columns, "add")
    for axis, (slide, size) in enumerate(zip(axes, sizes, strict=True), 2):
        y = narrow(y, axis, slide.before, size)
    return y
