"""Sorting and selecting: the operators whose results' sizes or order depend on the data."""

from kernelgen.graph.control import Turn, loop
from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.indexing import along_axis
from kernelgen.graph.operators.reductions import precise
from kernelgen.graph.operators.shapes import shape_from
from kernelgen.graph.primitives import concat, full, iota, pad, reduce, scan, scatter, take, take_along, where
from kernelgen.graph.values import read, require_within
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.nodes import OwnKernel
from kernelgen.ir.tensors import Tensor, primitive
from kernelgen.ir.views import move_axis, narrow, normal_axis, pick, reshape, squeeze, unsqueeze

_HIGHEST = 2**63 - 1


@primitive
class Lowest(OwnKernel):
    """The places of the lowest s64 keys along the last axis, in rising order."""

    keys: Tensor

    kernel = "sort"

    def sizes(self) -> Shape:
        return algebra.product(self.shape[:-1]), self.keys.shape[-1], self.shape[-1]


@primitive
class Survivors(OwnKernel):
    """Which boxes of each row overlap no earlier survivor by more than the limit, up to `most` of them."""

    boxes: Tensor
    counts: Tensor
    limit: Tensor
    most: Tensor

    kernel = "suppress"

    def sizes(self) -> Shape:
        return algebra.product(self.shape[:-1]), self.shape[-1]


def order_keys(x: Tensor) -> Tensor:
    """Maps values to s64 keys of the same order. Both zeros are equal, and NaN is above all."""
    if not x.is_float:
        return x.to("s64").apply("xor", -(2**63)) if x.dtype == "u64" else x.to("s64")
    bits = where(x.eq(0), 0, x.to("f64")).apply("bitcast", dtype="s64")
    return where(x.eq(x), where(bits < 0, bits.apply("xor", _HIGHEST), bits), _HIGHEST)


def lowest(keys: Tensor, count: Size) -> Tensor:
    """Gives the indices of the `count` lowest keys along the last axis, in a stable order."""
    keys.builder.require_natural(keys.shape[-1] - count, "it takes ", count, " elements of ", keys.shape[-1])
    return keys.builder.add(Lowest(keys, shape=(*keys.shape[:-1], count), dtype="s64"))


def _count(x: Tensor, most: Size) -> Size:
    """Reads the one element of x as a size, which is known not to exceed `most`."""
    return read(reshape(x, (1,)), 0, (0, algebra.bounds(most)[1]), algebra.larger(most // 4, 1))


def true_places(mask: Tensor) -> Tensor:
    """Lists the flat indices of the true elements. Each is scattered to its rank, and the rest to a spare slot."""
    flat = reshape(mask, (mask.count,))
    count = _count(reduce("add", flat.to("s64"), [0]), mask.count)
    ranks = where(flat, scan("add", flat.to("s64"), 0) - 1, count)
    places = scatter(full(mask.builder, [count + 1], 0, "s64"), [ranks], iota(mask.builder, mask.count))
    return narrow(places, 0, 0, count)


def _coordinates(places: Tensor, shape: algebra.Shape) -> list[Tensor]:
    return [
        places / algebra.larger(algebra.product(shape[axis + 1 :]), 1) % algebra.larger(size, 1)
        for axis, size in enumerate(shape)
    ]


@operator("NonZero")
def _non_zero(n: Call, x: Tensor) -> Tensor:
    places = true_places(x.to("bool"))
    rows = [unsqueeze(each, 0) for each in _coordinates(places, x.shape)]
    return concat(rows, 0) if rows else full(n.builder, (0, places.count), 0, "s64")


def _flat_or_along_axis(n: Call, x: Tensor) -> tuple[Tensor, int]:
    """A node with no axis works on the flattened tensor."""
    if n["axis"] is None:
        return reshape(x, (x.count,)), 0
    return x, normal_axis(n["axis"], x.rank)


@operator("Compress")
def _compress(n: Call, x: Tensor, condition: Tensor) -> Tensor:
    x, axis = _flat_or_along_axis(n, x)
    places = true_places(condition)
    require_within(places, 0, x.shape[axis] - 1)
    return take_along(x, axis, places)


@operator("TopK")
def _top_k(n: Call, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, Tensor]:
    axis = normal_axis(n["axis"], x.rank)
    (count,) = shape_from(k or n.builder.sizes([n["k"]]), "K")
    keys = order_keys(move_axis(x, axis, -1))
    index = move_axis(lowest(~keys if n.get("largest", 1) else keys, count), -1, axis)
    return take(x, along_axis(x, axis, index), index.shape), index


def _sorted_rows(rows: Tensor) -> Tensor:
    """The order of a matrix's rows: a stable sort by each column, from the last."""
    count, width = rows.shape

    def by_column(turn: Size, state: list[Tensor]) -> Turn:
        keys = take_along(pick(rows, 1, width - 1 - turn), 0, state[0])
        return Turn(1, [take_along(state[0], 0, lowest(keys, count))], [])

    if width == 1:
        return lowest(pick(rows, 1, 0), count)
    return loop(rows.builder, width, 1, [iota(rows.builder, count)], by_column)[0]


@operator("Unique")
def _unique(n: Call, x: Tensor) -> tuple[Tensor, ...]:
    x, axis = _flat_or_along_axis(n, x)
    count = x.shape[axis]
    step = iota(n.builder, count)
    rows = order_keys(reshape(move_axis(x, axis, 0), (count, algebra.product(x.shape[:axis] + x.shape[axis + 1 :]))))
    order = _sorted_rows(rows)
    differs = ~take_along(rows, 0, order).eq(take_along(rows, 0, take_along(order, 0, step - 1)))
    begins = squeeze(reduce("max", differs, [1]), 1) | step.eq(0)
    starts = true_places(begins)
    first = take_along(order, 0, starts)
    counts = narrow(pad(starts, [0], [1], count), 0, 1, starts.count) - starts
    inverse = scatter(step, [order], scan("add", begins.to("s64"), 0) - 1)
    if not n["sorted"]:
        again = lowest(first, first.count)
        groups = iota(n.builder, first.count)
        first, counts = take_along(first, 0, again), take_along(counts, 0, again)
        inverse = take_along(scatter(groups, [again], groups), 0, inverse)
    return take_along(x, axis, first), first, inverse, counts


@operator("NonMaxSuppression")
def _suppress(
    n: Call,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    limit: Tensor | None = None,
    threshold: Tensor | None = None,
) -> Tensor:
    most = reshape(most, ()) if most else n.builder.scalar(0, "s64")
    limit = reshape(limit, ()) if limit else n.builder.scalar(0, "f32")
    threshold = reshape(threshold, ()) if threshold else n.builder.scalar(float("-inf"), "f32")
    batch, classes, count = scores.shape
    scores = precise(scores)
    pairs = reshape(boxes.to("f32"), (batch, count, 2, 2))
    a, b = pick(pairs, 2, 0), pick(pairs, 2, 1)
    edges = concat([a - b * 0.5, a + b * 0.5] if n["center_point_box"] else [a.apply("min", b), a.apply("max", b)], 2)
    counts = reduce("add", (scores > threshold).to("s64"), [2])
    longest = _count(reduce("max", counts, [0, 1]).apply("max", 0), count)
    order = lowest(where(scores > threshold, ~order_keys(scores), _HIGHEST), longest)
    ranked = take(edges, [0, unsqueeze(order, 3), 3], (batch, classes, longest, 4))
    is_kept = Survivors(ranked, counts, limit.to("f32"), most.to("s64"), shape=order.shape, dtype="bool")
    kept = true_places(n.builder.add(is_kept))
    box = take_along(reshape(order, (order.count,)), 0, kept)
    return concat([unsqueeze(each, 1) for each in (*_coordinates(kept, order.shape)[:2], box)], 1)
