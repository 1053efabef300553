"""Reading an image between its pixels: resizing, grids and regions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.reductions import precise
from kernelgen.graph.operators.shapes import of_length, shape_from, tiled
from kernelgen.graph.primitives import clip, iota, reduce, take, where
from kernelgen.graph.values import elements, require_all, require_within
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.folding import NUMPY_TYPES
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, expand, normal_axes, pick, replaced, reshape, squeeze, unsqueeze

FINEST_EXACT_SCALE = 16  # a multiple of its reciprocal gives a product that f32 holds exactly, up to a size of 2**20
NEAR_HALF = 1e-6  # a place that is so near the middle of two elements is taken to be on it, as in ONNX Runtime


class Tap(NamedTuple):
    place: Tensor
    weight: Tensor | None  # None for 1


def floor(x: Tensor) -> Tensor:
    return x.apply("floor")


def _linear(distance: Tensor) -> Tensor:
    return (1 - abs(distance)).apply("max", 0)


def _cubic(a: float, distance: Tensor) -> Tensor:
    t = abs(distance)
    return where(t <= 1, (t * (a + 2) - (a + 3)) * t * t + 1, where(t < 2, (((t - 5) * t + 8) * t - 4) * a, 0))


def neighbours(place: Tensor, kernel: Callable[[Tensor], Tensor], radius: int) -> list[Tap]:
    left = floor(place)
    return [Tap((left + i).to("s64"), kernel(left + i - place)) for i in range(1 - radius, radius + 1)]


def zero_outside(taps: Sequence[Tap], size: Size, dtype: str) -> list[Tap]:
    return [Tap(i, where((i >= 0) & (i < size), weight or i.builder.scalar(1, dtype), 0)) for i, weight in taps]


def interpolate(x: Tensor, axes: Sequence[Sequence[Tap] | Tensor | int], shape: Shape) -> Tensor:
    """Sums weighted elements of x. Each of its axes has a list of taps, or else an index as `take` has it."""
    for axis, taps in enumerate(axes):
        if isinstance(taps, Sequence):
            parts = [(interpolate(x, [*axes[:axis], i, *axes[axis + 1 :]], shape), weight) for i, weight in taps]
            return functools.reduce(Tensor.__add__, (y * weight.to(y.dtype) if weight else y for y, weight in parts))
    taken = take(x, [index for index in axes if not isinstance(index, Sequence)], shape)
    return precise(taken) if x.is_float else taken


class _Axis(NamedTuple):
    size: Size
    length: Size  # of the result
    scale: Tensor
    crop: Sequence[Tensor]
    stretches: bool  # the scale is the ratio of the two sizes, in f64. Any other is f32, and so are the places

    def unscaled(self, x: Tensor) -> Tensor:
        """Divides by the scale with one rounding, so that a place on the edge between two elements is found exactly.

        In f32 that rounding also absorbs the scale's own: 1 / float32(⅓) is 3.
        """
        return x * self.size / self.length if self.stretches else x / self.scale


def _axes(n: Call, x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None) -> dict[int, _Axis]:
    builder = n.builder
    chosen = normal_axes(n["axes"] or range(x.rank), x.rank)
    old = [x.shape[axis] for axis in chosen]
    stretches = False
    has_scales = scales and isinstance(scales.count, int) and scales.count > 0
    if sizes and sizes.count != 0 and (isinstance(sizes.count, int) or not has_scales):
        sizes = of_length(sizes, len(chosen), "sizes")
        policies = {"stretch": "", "not_larger": "min", "not_smaller": "max"}
        new = shape_from(sizes, "sizes")
        function = n.choice("keep_aspect_ratio_policy", policies, "stretch")
        stretches = not function
        dtype = "f64" if stretches else "f32"
        factors = [
            builder.scalar(1, dtype) if a == b else builder.scalar(a, dtype) / b for a, b in zip(new, old, strict=True)
        ]
        if function:
            factors = [functools.reduce(lambda a, b: a.apply(function, b), factors)] * len(old)
            new = [shape_from(floor((factors[0] * size).to("f64") + 0.5).to("s64"))[0] for size in old]
    elif scales or n["scales"]:
        scales = of_length(scales, len(chosen), "scales") if scales else builder.literal(n["scales"], "f32")
        factors = [each.to("f32") for each in elements(scales, "scales")]
        new = [_scaled(size, factor) for size, factor in zip(old, factors, strict=True)]
    else:
        raise Refused("it needs either scales or sizes")
    crops = n["coordinate_transformation_mode"] == "tf_crop_and_resize"
    given = elements(of_length(roi, 2 * len(chosen), "roi"), "roi") if roi and crops else []
    ends = [each.to(factors[0].dtype) for each in given]
    return {axis: _Axis(old[i], new[i], factors[i], ends[i :: len(chosen)], stretches) for i, axis in enumerate(chosen)}


def _scaled(size: Size, factor: Tensor) -> Size:
    """The floor of the product in f32, in which 10 × float32(0.7) is 7 and not 6.99999988.

    For a known factor this is a formula in the size: half a unit of the product's last place is added before the floor.
    """
    require_all(factor > 0, "its scales must be positive")
    if factor.number is None:
        return shape_from(floor(factor * size).to("s64"), "the result")[0]
    numerator, denominator = float(factor.number).as_integer_ratio()
    exact: Size = size * numerator
    half_unit: Size = 0
    if denominator > FINEST_EXACT_SCALE:
        for bit in range(min(denominator.bit_length() - 2, 31)):  # half a unit is 2**bit from 2**(bit + 24) on
            half_unit += algebra.less(2 ** (bit + 24) - 1, exact) * 2 ** max(bit - 1, 0)
    return (exact + half_unit) // denominator


def _source(mode: str, axis: _Axis, i: Tensor) -> Tensor:
    """Where the result's elements lie in the input."""
    centred = axis.unscaled(i + 0.5) - 0.5
    steps = algebra.larger(axis.length - 1, 1)
    several = i.builder.scalar(algebra.less(1, axis.length), "s64").to("bool")
    match mode:
        case "asymmetric":
            return axis.unscaled(i)
        case "half_pixel":
            return centred
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "pytorch_half_pixel":
            return where(several, centred, 0)
        case "half_pixel_symmetric":
            return centred + (axis.size - axis.length / axis.scale) * 0.5
        case "align_corners":
            return i * (axis.size - 1) / steps
        case "tf_crop_and_resize":
            start, end = axis.crop
            last = axis.size - 1
            return where(several, i * (end - start) * last / steps, (end - start) * last * 0.5) + start * last
    raise Refused(f"there is no coordinate_transformation_mode {mode!a}")


_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: (x.to("f64") - (0.5 + NEAR_HALF)).apply("ceil"),
    "round_prefer_ceil": lambda x: floor(x.to("f64") + (0.5 + NEAR_HALF)),
    "floor": floor,
    "ceil": lambda x: x.apply("ceil"),
}
_REPEATING = {  # the kinds of nearest neighbour for which a whole scale repeats each element
    ("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor"),
    *((mode, f"round_prefer_{side}") for mode in ("half_pixel", "pytorch_half_pixel") for side in ("floor", "ceil")),
}  # fmt: skip


def _nearest(n: Call, axis: _Axis, place: Tensor) -> Tensor:
    if n.opset < 11:  # there is no attribute yet, and shrinking rounds up
        return where(axis.scale < 1, place.apply("ceil"), floor(place))
    return _ROUNDINGS[n.choice("nearest_mode", list(_ROUNDINGS))](place)


def _filtered(x: Tensor, number: int, axis: _Axis, place: Tensor, kernel: Any, radius: int, inside: bool) -> Tensor:
    """Against aliasing, the kernel is stretched over all that an element of the result covers."""
    scale = axis.scale.apply("min", 1)
    (half,) = shape_from((radius / scale).apply("ceil").to("s64"))
    index = unsqueeze(floor(place), -1) + (iota(x.builder, 2 * half, -1, x.rank + 1) + 1 - half).to(place.dtype)
    weights = kernel((index - unsqueeze(place, -1)) * scale)
    if inside:
        weights = where((index >= 0) & (index < axis.size), weights, 0)
    taps = Tap(index.to("s64"), weights / reduce("add", weights, [-1]))
    shape = (*replaced(x.shape, number, axis.length), 2 * half)
    parts = interpolate(x, [[taps] if each == number else each for each in range(x.rank)], shape)
    return squeeze(reduce("add", parts, [-1]), -1)


def _repeats(n: Call, axis: _Axis, mode: str) -> int | None:
    """If nearest-neighbour upsampling only repeats each element, gives how many times."""
    times = algebra.divide_exactly(axis.length, axis.size)
    is_exact = axis.stretches if axis.scale.number is None else axis.scale.number == times
    repeats = is_exact and (mode, n.get("nearest_mode", "floor")) in _REPEATING
    return times if repeats and isinstance(times, int) else None


@operator("Resize", "Upsample")
def _resize(
    n: Call, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    """Resizes one axis at a time, the last first, so that the largest pass of an upsampling reads whole rows."""
    if n.opset < 11:  # the scales are the second input
        roi, scales = None, roi
    mode = n.get("coordinate_transformation_mode", "asymmetric")
    cubic = functools.partial(_cubic, n.get("cubic_coeff_a", -0.75))
    kernel, radius = n.choice(
        "mode", {"nearest": (None, 0), "linear": (_linear, 1), "bilinear": (_linear, 1), "cubic": (cubic, 2)}
    )
    is_rounded = kernel and not x.is_float
    y = x
    if is_rounded:
        y = x.to("f32" if x.dtype in ("u8", "s8", "u16", "s16") else "f64")
    outside = []
    for number, axis in sorted(_axes(n, x, roi, scales, sizes).items(), reverse=True):
        if axis.scale.number == 1 and not axis.crop and mode != "tf_half_pixel_for_nn":
            continue
        if not kernel and (times := _repeats(n, axis, mode)):
            y = tiled(y, replaced((1,) * x.rank, number, times), each=True)
            continue
        place = _source(mode, axis, iota(n.builder, axis.length, number, x.rank).to(axis.scale.dtype))
        if axis.crop:
            outside.append((place < 0) | (place > axis.size - 1))
        if kernel and n["antialias"]:
            y = _filtered(y, number, axis, place, kernel, radius, n["exclude_outside"])
            continue
        taps = neighbours(place, kernel, radius) if kernel else [Tap(_nearest(n, axis, place).to("s64"), None)]
        if kernel and n["exclude_outside"]:
            taps = zero_outside(taps, axis.size, place.dtype)
            total = functools.reduce(Tensor.__add__, (weight for _, weight in taps if weight))
            taps = [Tap(i, weight / total) for i, weight in taps if weight]
        indices = [taps if each == number else each for each in range(x.rank)]
        y = interpolate(y, indices, replaced(y.shape, number, axis.length))
    if outside:
        filler = n.builder.scalar(n["extrapolation_value"], "f32").to(y.dtype)
        y = where(functools.reduce(Tensor.__or__, outside), filler, y)
    if is_rounded:  # a cubic overshoots its elements
        limits = np.iinfo(NUMPY_TYPES[x.dtype])
        y = clip(y.apply("round"), float(limits.min), float(limits.max))
    return y.to(x.dtype)


def _reflected(x: Tensor, low: Any, span: Any) -> Tensor:
    folded: Tensor = abs(x - low) % (span * 2)
    return where(x.builder.like(span, x) > 0, folded.apply("min", span * 2 - folded), 0).apply("add", low)


@operator("GridSample")
def _grid_sample(n: Call, x: Tensor, grid: Tensor) -> Tensor:
    kinds = {"nearest": (None, 0), "linear": (_linear, 1), "cubic": (functools.partial(_cubic, -0.75), 2)}
    kernel, radius = n.choice("mode", kinds | {f"bi{name}": kind for name, kind in kinds.items()})
    padding = n.choice("padding_mode", ("zeros", "border", "reflection"))
    corners = 1 if n["align_corners"] else 0
    rule = "the grid's last axis must have one coordinate for each of the image's"
    n.builder.require_equal(grid.shape[-1], x.rank - 2, rule)
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        given = unsqueeze(precise(pick(grid, -1, x.rank - 3 - axis)), 1)
        place = ((given + 1) * (size - corners) - (1 - corners)) * 0.5
        mirror = functools.partial(_reflected, low=0.5 * (corners - 1), span=size - corners)
        if padding != "zeros" and radius < 2:
            place = clip(mirror(place) if padding == "reflection" else place, 0, size - 1)
        taps = neighbours(place, kernel, radius) if kernel else [Tap(place.apply("round").to("s64"), None)]
        if padding == "reflection":
            taps = [Tap(mirror(i.to(place.dtype)).to("s64"), weight) for i, weight in taps]
        axes.append(zero_outside(taps, size, place.dtype) if padding == "zeros" else taps)
    return interpolate(x, [0, 1, *axes], (grid.shape[0], x.shape[1], *grid.shape[1:-1])).to(x.dtype)


@operator("AffineGrid")
def _affine_grid(n: Call, theta: Tensor, size: Tensor) -> Tensor:
    """ONNX's function body fails for a batch of 1, and divides by 0 for an aligned axis of one element."""
    batch, _, *sizes = shape_from(size, "size")
    rank = len(sizes)
    corners = 1 if n["align_corners"] else 0
    matrices = reshape(precise(theta), (batch, *[1] * rank, rank, rank + 1))
    grid = pick(matrices, -1, rank)
    for axis, length in enumerate(sizes):
        steps = iota(n.builder, length, 1 + axis, rank + 2).to(grid.dtype)
        span = algebra.larger(length - corners, 1)  # a lone aligned element lies at 1, as in ONNX Runtime
        place = (steps * 2 + (span + 1 + corners - 2 * length)) / span
        grid += pick(matrices, -1, rank - 1 - axis) * place
    return expand(grid, (batch, *sizes, rank)).to(theta.dtype)


@operator("RoiAlign")
def _roi_align(n: Call, x: Tensor, rois: Tensor, images: Tensor) -> Tensor:
    """Every region gets as many samples as the largest needs, and those beyond its own count for nothing."""
    half = n.choice("coordinate_transformation_mode", {"half_pixel": 0.5, "output_half_pixel": 0}, "output_half_pixel")
    require_within(images, 0, x.shape[0] - 1, "the batch index")
    corners = precise(reshape(rois, (images.count, 4))) * n["spatial_scale"] - half
    bins = n["output_height"], n["output_width"]
    axes, grids, counts, unused = [], [], [], []
    for axis, size in enumerate(x.shape[2:]):
        start, end = (along(pick(corners, 1, side + 1 - axis), 0, 6) for side in (0, 2))
        step = (end - start if half else (end - start).apply("max", 1)) / bins[axis]
        count = n.builder.like(n["sampling_ratio"], step) if n["sampling_ratio"] > 0 else step.apply("ceil")
        (most,) = shape_from(reduce("max", count, range(count.rank)).apply("max", 1).to("s64"))
        sample = iota(n.builder, most, 4 + axis, 6).to(step.dtype)
        place = start + (iota(n.builder, bins[axis], 2 + axis, 6).to(step.dtype) + (sample + 0.5) / count) * step
        valid = (place >= -1) & (place <= size) & (sample < count)
        axes.append([Tap(i, where(valid, weight, 0)) for i, weight in neighbours(clip(place, 0, size - 1), _linear, 1)])
        grids.append(most)
        counts.append(count)
        unused.append(sample >= count)
    shape = (images.count, x.shape[1], *bins, *grids)
    image = along(images, 0, 6)
    if n.choice("mode", ("avg", "max")) == "avg":
        total = reduce("add", interpolate(x, [image, 1, *axes], shape), [4, 5])
        total /= (counts[0] * counts[1]).apply("max", 1)
    else:
        parts = (interpolate(x, [image, 1, [down], [across]], shape) for down in axes[0] for across in axes[1])
        largest = functools.reduce(lambda a, b: a.apply("max", b), parts)
        total = reduce("max", where(unused[0] | unused[1], float("-inf"), largest), [4, 5])
    return squeeze(total, 4, 5).to(x.dtype)
