"""Constants, shapes, and the operators that only move elements by their place."""

import itertools
from collections.abc import Sequence

from kernelgen.graph.operators.call import OPERATORS, Call, literal, operator
from kernelgen.graph.primitives import concat, iota, take_along, where
from kernelgen.graph.values import as_sizes, known_integers, require_all
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size, choose, less
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import GraphBuilder, Tensor
from kernelgen.ir.views import (
    broadcast_shape,
    expand,
    narrow,
    normal_axes,
    normal_axis,
    permute,
    replaced,
    reshape,
    resized,
    squeeze,
    unsqueeze,
)
from kernelgen.runtime.instructions import LARGEST_READ

OPERATORS.update(
    Shape=lambda n, x: n.builder.sizes(x.shape[n["start"] : n["end"]]),
    Size=lambda n, x: n.builder.scalar(x.count, "s64"),
    Concat=lambda n, *parts: concat(parts, n["axis"]),
    Transpose=lambda n, x: permute(x, n.get("perm", range(x.rank)[::-1])),
    Unsqueeze=lambda n, x, axes=None: unsqueeze(x, *n.integers("axes", axes)),
    EyeLike=lambda n, x: _diagonals(x).eq(n["k"]).to(n.dtype("dtype", x.dtype)),
)


def natural(builder: GraphBuilder, size: Size, what: str) -> Size:
    """Checks that a size is not negative, and gives it with bounds that say so."""
    if builder.is_natural(size):
        return size
    builder.require_natural(size, f"{what} is ", size, ", and cannot be negative")
    return algebra.larger(size, 0)


def shape_from(x: Tensor, what: str = "the shape") -> list[Size]:
    return [natural(x.builder, size, f"a size in {what}") for size in as_sizes(x, what)]


def of_length(x: Tensor, length: int, what: str) -> Tensor:
    """A list whose length only the call shows is checked to have the one that its operator needs."""
    if isinstance(x.count, int):
        return x
    x.builder.require_equal(x.count, length, f"the length of {what} does not fit the axes")
    return resized(reshape(x, (x.count,)), (length,))


def of_shape(x: Tensor, shape: Sequence[Size], what: str) -> Tensor:
    """Checks that the tensor has this shape, and gives it with these sizes."""
    if x.rank != len(shape):
        raise Refused(f"{what} must have the shape {list(shape)}, and not {list(x.shape)}")
    for axis, (own, size) in enumerate(zip(x.shape, shape, strict=True)):
        x.builder.require_equal(own, size, f"axis {axis} of {what} does not fit")
    return resized(x, tuple(shape))


def from_end(builder: GraphBuilder, index: Size, size: Size) -> Size:
    """A negative index counts from the end."""
    return index if builder.is_natural(index) else index + less(index, 0) * size


@operator("Constant")
def _constant(n: Call) -> Tensor:
    ((name, value),) = n.attributes.items()
    if name.removesuffix("s") not in ("value", "value_int", "value_float"):
        raise Refused(f"its {name} is not supported")
    return literal(n.builder, value) if name == "value" else n.builder.literal(value, "s64" if "int" in name else "f32")


@operator("ConstantOfShape")
def _constant_of_shape(n: Call, shape: Tensor) -> Tensor:
    value = literal(n.builder, n["value"]) if n["value"] else n.builder.scalar(0, "f32")
    return expand(reshape(value, ()), shape_from(shape))


def _float_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """Computes in f64, with huge values halved so that neither the distance nor a multiple of the step overflows."""
    share: Tensor | int = 1
    if start.dtype == "f64":
        share = where(abs(start).apply("max", abs(limit)) > 1e300, start.builder.like(0.5, start), 1)
    first, last, step = (x.to("f64") * share for x in (start, limit, delta))
    (count,) = as_sizes(((last - first) / step).apply("ceil").apply("max", 0).to("s64"), "the length")
    return ((iota(start.builder, algebra.larger(count, 0)).to("f64") * step + first) / share).to(start.dtype)


def _integer_count(start: Tensor, limit: Tensor, delta: Tensor) -> Size:
    """A size that is read from a tensor is clamped, so the ends are taken as sizes only where that cannot matter."""
    first, last, step = (x.to("s64") for x in (start, limit, delta))
    is_near = first.value is not None and max(map(abs, algebra.bounds(as_sizes(first, "start")[0]))) < 2**50
    if step.number and ((is_near and abs(step.number) < 2**16) or (first.value is not None and last.value is not None)):
        distance = as_sizes(last, "limit")[0] - as_sizes(first, "start")[0]
        return algebra.ceil_div(distance if step.number > 0 else -distance, abs(step.number))
    low, high = where(step > 0, first, last), where(step > 0, last, first)
    count = ((high - low - 1).to("u64") / abs(step).to("u64")).apply("min", LARGEST_READ).to("s64") + 1
    return as_sizes(where(low < high, count, 0), "the length")[0]


@operator("Range")
def _range(n: Call, *inputs: Tensor) -> Tensor:
    start, limit, delta = (reshape(x, ()) for x in inputs)
    require_all(~delta.eq(0), "its delta is 0")
    if start.is_float:
        return _float_range(start, limit, delta)
    count = _integer_count(start, limit, delta)
    length = count if n.builder.is_natural(count) else algebra.larger(count, 0)
    return iota(n.builder, length).to(start.dtype) * delta + start


@operator("Reshape")
def _reshape(n: Call, x: Tensor, shape: Tensor) -> Tensor:
    builder = n.builder
    sizes = as_sizes(shape, "the shape")
    for axis, size in enumerate(sizes):
        # A size of another tensor is taken as it is, also where it turns out to be 0.
        may_be_zero = "read" in algebra.kinds(size) and size not in builder.natural and axis < x.rank
        if not n["allowzero"] and (size == 0 or may_be_zero):
            sizes[axis] = size + (1 - algebra.differs(size, 0)) * x.shape[axis]
    if sizes.count(-1) > 1:
        raise Refused("more than one size is -1")
    signs = [0 if builder.is_natural(size) else less(size, 0) for size in sizes]
    given = [size if sign == 0 else algebra.larger(size, sign) for size, sign in zip(sizes, signs, strict=True)]
    if any(sign != 0 for sign in signs):
        left = x.count // algebra.product(given)
        for axis in (axis for axis, sign in enumerate(signs) if sign != 0):
            builder.require_natural(sizes[axis] + 1, "a size in the shape is ", sizes[axis])
            given[axis] = left if signs[axis] == 1 else algebra.larger(choose(signs[axis], left, given[axis]), 0)
    return reshape(x, given)


@operator("Flatten")
def _flatten(n: Call, x: Tensor) -> Tensor:
    axis = x.rank if n["axis"] == x.rank else normal_axis(n["axis"], x.rank)
    return reshape(x, map(algebra.product, (x.shape[:axis], x.shape[axis:])))


def _is_one(n: Call, x: Tensor, axis: int) -> bool:
    """The first program of a model is for a batch of 1, and for other free sizes that are not 1."""
    size = x.shape[axis]
    is_batch = axis == 0 and "read" not in algebra.kinds(size)
    return n.cases.decide(1 - algebra.differs(size, 1), is_batch, "with no axes given, it meets a size of ", size)


@operator("Squeeze")
def _squeeze(n: Call, x: Tensor, axes: Tensor | None = None) -> Tensor:
    """An empty list of axes is as good as none, as in ONNX Runtime."""
    chosen = n.integers("axes", axes) or [axis for axis in range(x.rank) if _is_one(n, x, axis)]
    return squeeze(x, *chosen)


@operator("Expand")
def _expand(n: Call, x: Tensor, shape: Tensor) -> Tensor:
    return expand(x, broadcast_shape([x.shape, tuple(shape_from(shape))], x))


def tiled(x: Tensor, counts: Sequence[Size], *, each: bool = False) -> Tensor:
    """Repeats each axis as a whole, as np.tile does, or with `each` its elements, as np.repeat does."""
    for axis, count in enumerate(counts):
        new = axis + 1 if each else axis
        spread = unsqueeze(x, new)
        spread = expand(spread, replaced(spread.shape, new, count))
        x = reshape(spread, replaced(x.shape, axis, x.shape[axis] * count))
    return x


@operator("Tile")
def _tile(n: Call, x: Tensor, repeats: Tensor) -> Tensor:
    counts = shape_from(of_length(repeats, x.rank, "repeats"), "repeats")
    return tiled(x, [count for count, _ in zip(counts, x.shape, strict=True)])


def _end(builder: GraphBuilder, index: Size, size: Size, low: int, high: Size) -> Size:
    if isinstance(index, int) and abs(index) >= LARGEST_READ:
        return high if index > 0 else algebra.smaller(low, high)
    index = from_end(builder, index, size)
    return algebra.smaller(index if builder.is_natural(index) else algebra.larger(index, low), high)


@operator("Slice")
def _slice(
    n: Call,
    x: Tensor,
    first: Tensor | None = None,
    last: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    given = n.integers("axes", axes)
    count = len(given) if given else 1  # of a list whose length is free, such as a slice of offsets
    starts = as_sizes(of_length(first, count, "starts"), "starts") if first else n["starts"]
    ends = as_sizes(of_length(last, count, "ends"), "ends") if last else n["ends"]
    chosen = normal_axes(given or range(len(starts)), x.rank)
    strides = known_integers(steps, "steps") if steps else [1] * len(starts)
    for axis, start, end, step in zip(chosen, starts, ends, strides, strict=True):
        if step == 0:
            raise Refused("a step is 0")
        size = x.shape[axis]
        backwards = step < 0
        highest = size - 1 if backwards else size
        start = _end(n.builder, start, size, 0, highest)
        end = _end(n.builder, end, size, -1 if backwards else 0, highest)
        step = max(min(step, 2**31), -(2**31))
        length = algebra.ceil_div(start - end if backwards else end - start, abs(step))
        x = narrow(x, axis, start, length if n.builder.is_natural(length) else algebra.larger(length, 0), step)
    return x


def split(x: Tensor, axis: int, lengths: Sequence[Size]) -> tuple[Tensor, ...]:
    x.builder.require_equal(sum(lengths), x.shape[axis], "the parts do not add up to the axis")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False))


@operator("Split")
def _split(n: Call, x: Tensor, given: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = normal_axis(n["axis"], x.rank)
    count = len(n.node.outputs)
    each = algebra.ceil_div(x.shape[axis], count)
    even = [each] * (count - 1) + [x.shape[axis] - each * (count - 1) if n.opset >= 18 else each]
    lengths = as_sizes(given, "split") if given and given.count != 0 else n["split"] or even
    return split(x, axis, [natural(n.builder, length, "a part's length") for length in lengths])


def _folded(index: Tensor, size: Size, mode: str) -> Tensor:
    """Maps an index in the padding to the element that it copies."""
    if mode == "edge":  # a gather clamps its indices
        return index
    if mode == "wrap":
        return index % size
    period = algebra.larger(2 * size - 2, 1)
    folded = abs(index) % period
    return folded.apply("min", period - folded)


def _cropped(x: Tensor, axis: int, head: Size, tail: Size) -> tuple[Tensor, Size, Size]:
    """Crops what negative margins take away. Also gives the margins that are then left to add."""
    if x.builder.is_natural(head) and x.builder.is_natural(tail):
        return x, head, tail
    whole = x.shape[axis]
    length = natural(x.builder, whole + head + tail, "a size of the result")
    start, before = algebra.clamp(-head, 0, whole), algebra.clamp(head, 0, length)
    size = algebra.larger(whole + algebra.smaller(head, 0) + algebra.smaller(tail, 0), 0)
    return narrow(x, axis, start, size), before, length - before - size


@operator("Pad")
def _pad(
    n: Call, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    chosen = n.integers("axes", axes) or range(x.rank)
    margins = as_sizes(of_length(pads, 2 * len(chosen), "pads"), "pads") if pads else n["pads"]
    pairs = zip(margins[: len(chosen)], margins[len(chosen) :], strict=True)
    ends = dict(zip(normal_axes(chosen, x.rank), pairs, strict=True))
    mode = n.choice("mode", ("constant", "edge", "reflect", "wrap"))
    filler = n.builder.like(reshape(value, ()) if value and value.count != 0 else n.get("value", 0), x)
    for axis, (head, tail) in reversed(ends.items()):
        x, before, after = _cropped(x, axis, head, tail)
        size = x.shape[axis]
        if (before, after) == (0, 0):
            continue
        if mode == "constant":
            first, last = (expand(filler, replaced(x.shape, axis, margin)) for margin in (before, after))
        else:
            places = iota(n.builder, before) - before, iota(n.builder, after) + size
            first, last = (take_along(x, axis, _folded(index, size, mode)) for index in places)
        x = concat([first, x, last], axis)
    return x


@operator("DepthToSpace")
def _depth_to_space(n: Call, x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    block = n["blocksize"]
    depth = channels // block**2
    if n.choice("mode", ("DCR", "CRD"), "DCR") == "DCR":
        blocks = permute(reshape(x, (batch, block, block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = permute(reshape(x, (batch, depth, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    return reshape(blocks, (batch, depth, height * block, width * block))


@operator("SpaceToDepth")
def _space_to_depth(n: Call, x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    block = n["blocksize"]
    blocks = reshape(x, (batch, channels, height // block, block, width // block, block))
    order = n.choice("mode", {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, "DCR")
    return reshape(permute(blocks, order), (batch, channels * block**2, height // block, width // block))


def _diagonals(x: Tensor) -> Tensor:
    """The column minus the row, over the last two axes."""
    rows, columns = x.shape[-2:]
    return iota(x.builder, columns, -1, 2) - iota(x.builder, rows, -2, 2)


@operator("Trilu")
def _triangle(n: Call, x: Tensor, k: Tensor | None = None) -> Tensor:
    diagonals = _diagonals(x)
    limit = reshape(k, ()) if k else 0
    return where(diagonals >= limit if n["upper"] else diagonals <= limit, x, 0)
