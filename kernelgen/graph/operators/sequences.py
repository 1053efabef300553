"""Sequences of tensors.

One whose length is known while compiling is a list. Otherwise it is a `Stack` if its tensors have one shape, and else
`Ragged`. Inside a loop that appends to it, it is `Appended`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgen.graph.operators.call import OPERATORS, Call, Item, operator
from kernelgen.graph.operators.shapes import from_end, natural, shape_from, split
from kernelgen.graph.primitives import concat, full, iota, pad, reduce, scan, scatter, take_along, where
from kernelgen.graph.values import TRAVELLING_ELEMENTS, as_sizes, read, require_all, require_within
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand, move_axis, narrow, normal_axis, pick, replaced, reshape, squeeze, unsqueeze
from kernelgen.runtime.instructions import LARGEST_READ

MOST_PIECES = 4096
Common = tuple[Size | None, ...]  # for each axis, the size that all tensors of a sequence are known to have


@dataclass(frozen=True)
class Stack:
    tensor: Tensor  # the first axis counts the elements


@dataclass(frozen=True)
class Appended:
    before: Item
    tensors: tuple[Tensor, ...] = ()


class Ragged:
    """`flat` holds the tensors' elements, one tensor after another, and `shapes` has a row for each tensor."""

    def __init__(self, flat: Tensor, shapes: Tensor, common: Common) -> None:
        self.flat = flat
        self.shapes = shapes
        self.common = common
        self._offsets = _offsets(squeeze(reduce("mul", shapes, [1]), 1))

    def part(self, start: Size, count: Size) -> "Ragged":
        """Slices the sequence. The caller has checked the range."""
        first, last = (_size_at(self._offsets, place) for place in (start, start + count))
        flat = _stretch(self.flat, first, algebra.larger(last - first, 0))
        return Ragged(flat, narrow(self.shapes, 0, start, count), self.common)

    def at(self, position: Size) -> Tensor:
        sizes = pick(self.shapes, 0, position)
        shape = [_size_at(sizes, axis) if size is None else size for axis, size in enumerate(self.common)]
        return reshape(_stretch(self.flat, _size_at(self._offsets, position), algebra.product(shape)), shape)

    def shared_size(self, axis: int) -> Size:
        """Ends the call unless all tensors have one size along that axis."""
        size = self.common[axis]
        if size is None:
            sizes = pick(self.shapes, 1, axis)
            size = _size_at(reduce("max", sizes, [0]), 0)
            require_all(sizes.eq(size), f"the tensors to join differ along axis {axis}")
        return size

    def concatenated(self, axis: int) -> Tensor:
        lengths = pick(self.shapes, 1, axis)
        total = _size_at(_offsets(lengths), lengths.count)
        shape = [total if each == axis else self.shared_size(each) for each in range(len(self.common))]
        outer, inner = algebra.product(shape[:axis]), algebra.product(shape[axis + 1 :])
        rows = reshape(self.flat, (outer * total, inner))
        return reshape(rows if outer == 1 else take_along(rows, 0, _rows_of_pieces(lengths, outer, total)), shape)


def _offsets(lengths: Tensor) -> Tensor:
    """Where each piece begins, and then where the last one ends."""
    return scan("add", pad(lengths, [1], [0]), 0)


def _size_at(sizes: Tensor, index: Size) -> Size:
    element = narrow(sizes, 0, index, 1)
    return read(element, 0, (0, LARGEST_READ)) if element.value is None else as_sizes(element, "a size")[0]


def _stretch(x: Tensor, start: Size, count: Size) -> Tensor:
    x.builder.require_natural(x.count - start - count, "a sequence has fewer elements than its shapes say")
    return narrow(x, 0, start, count)


def _rows_of_pieces(lengths: Tensor, outer: Size, total: Size) -> Tensor:
    """For each place of `[outer, total]`, its row once the second axis is cut into pieces that each lie together."""
    builder = lengths.builder
    offsets = _offsets(lengths)
    ones = full(builder, offsets.shape, 1, "s64")
    beginning = scatter(full(builder, [total + 1], 0, "s64"), [offsets], ones, "add")
    piece = scan("add", narrow(beginning, 0, 0, total), 0) - 1
    start = take_along(offsets, 0, piece)
    length = take_along(pad(lengths, [0], [1]), 0, piece)
    return start * outer + iota(builder, outer, 0, 2) * length + iota(builder, total) - start


def _pieces(x: Tensor, axis: int, lengths: Tensor) -> Ragged:
    require_within(lengths, 0, x.shape[axis], "the length")
    total = x.shape[axis]
    x.builder.require_equal(_size_at(_offsets(lengths), lengths.count), total, "the parts do not add up to the axis")
    outer, inner = algebra.product(x.shape[:axis]), algebra.product(x.shape[axis + 1 :])
    rows = reshape(x, (outer * total, inner))
    if outer != 1:
        places = reshape(_rows_of_pieces(lengths, outer, total), (outer * total, 1))
        rows = scatter(rows, [places, 1], rows)
    shapes = where(iota(x.builder, x.rank).eq(axis), unsqueeze(lengths, 1), x.builder.sizes(x.shape))
    common = tuple(None if each == axis else size for each, size in enumerate(x.shape))
    return Ragged(reshape(rows, (x.count,)), shapes, common)


def common_sizes(shapes: Sequence[Common]) -> Common:
    if len(set(map(len, shapes))) > 1:
        raise Refused("a sequence whose length or position depends on the call must hold tensors of one rank")
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def _as_ragged(items: Stack | Ragged) -> Ragged:
    if isinstance(items, Ragged):
        return items
    x = items.tensor
    return Ragged(reshape(x, (x.count,)), expand(x.builder.sizes(x.shape[1:]), (x.shape[0], x.rank - 1)), x.shape[1:])


def joined(*sequences: Item) -> Stack | Ragged:
    """Concatenates sequences, as tensors that a call can index."""
    parts = list[Stack | Ragged]()
    for items in map(_readable, sequences):
        parts += [Stack(unsqueeze(x, 0)) for x in items] if isinstance(items, list) else [items]
    if len(parts) == 1:
        return parts[0]
    stacks = [part.tensor for part in parts if isinstance(part, Stack)]
    if len(stacks) == len(parts) and len({x.shape[1:] for x in stacks}) == 1:
        return Stack(concat(stacks, 0))
    all_ragged = list(map(_as_ragged, parts))
    common = common_sizes([x.common for x in all_ragged])
    return Ragged(concat([x.flat for x in all_ragged], 0), concat([x.shapes for x in all_ragged], 0), common)


def _readable(items: Item) -> list[Tensor] | Stack | Ragged:
    if not isinstance(items, list | Stack | Ragged):
        raise Refused("a loop may only append to a sequence that it carries")
    return items


def _length(items: Item) -> Size:
    items = _readable(items)
    if isinstance(items, list):
        return len(items)
    return (items.tensor if isinstance(items, Stack) else items.shapes).shape[0]


def _part(items: Item, start: Size, count: Size) -> Item:
    if isinstance(items, list) and isinstance(start, int) and isinstance(count, int):
        return items[start : start + count]
    whole = joined(items)
    return Stack(narrow(whole.tensor, 0, start, count)) if isinstance(whole, Stack) else whole.part(start, count)


def _position(n: Call, given: Tensor | None, length: Size, last: Size) -> Size:
    (position,) = as_sizes(given, "the position") if given else (last,)
    place = from_end(n.builder, position, length)
    for room in (place, last - place):
        n.builder.require_natural(room, "a sequence of ", length, " has no position ", position)
    return place


def _spliced(*parts: Item) -> Item:
    return [x for part in parts for x in part] if all(isinstance(part, list) for part in parts) else joined(*parts)


OPERATORS.update(
    SequenceEmpty=lambda n: [],
    SequenceConstruct=lambda n, *tensors: list(tensors),
    SequenceLength=lambda n, items: n.builder.scalar(_length(items), "s64"),
)


@operator("SequenceInsert")
def _insert(n: Call, items: Item, x: Tensor, position: Tensor | None = None) -> Item:
    if isinstance(items, Appended) and not position:
        return Appended(items.before, (*items.tensors, x))
    length = _length(items)
    place = _position(n, position, length, length)
    if place == length or length == 0:
        return _spliced(items, [x])
    return _spliced(_part(items, 0, place), [x], _part(items, place, length - place))


@operator("SequenceErase")
def _erase(n: Call, items: Item, position: Tensor | None = None) -> Item:
    length = _length(items)
    place = _position(n, position, length, length - 1)
    return _spliced(_part(items, 0, place), _part(items, place + 1, length - place - 1))


@operator("SequenceAt")
def _at(n: Call, items: Item, position: Tensor) -> Tensor:
    length = _length(items)
    place = _position(n, position, length, length - 1)
    if isinstance(items, list) and isinstance(place, int):
        return list[Tensor](items)[place]
    whole = joined(items)
    return pick(whole.tensor, 0, place) if isinstance(whole, Stack) else whole.at(place)


@operator("SplitToSequence")
def _split_to_sequence(n: Call, x: Tensor, given: Tensor | None = None) -> Item:
    axis = normal_axis(n["axis"], x.rank)
    keeps = given or n["keepdims"]
    size = x.shape[axis]
    if given and given.rank:
        if isinstance(given.count, int) and given.count <= TRAVELLING_ELEMENTS:
            return list(split(x, axis, shape_from(given, "split")))
        if given.number is None:
            return _pieces(x, axis, reshape(given.to("s64"), (given.count,)))
        count = given.count
        length = natural(n.builder, int(given.number), "a part's length")
        n.builder.require_equal(count * length, size, "the parts do not add up to the axis")
    else:
        (length,) = shape_from(given, "split") if given else [1]
        n.builder.require_natural(length - 1, "a part's length is 0")
        count = algebra.ceil_div(size, length)
        if isinstance(count, int) and count <= MOST_PIECES:
            pieces = split(x, axis, [algebra.smaller(length, size - i * length) for i in range(count)])
            return [piece if keeps else squeeze(piece, axis) for piece in pieces]
        if count * length != size:  # the last piece may be shorter
            return _pieces(x, axis, (size - iota(n.builder, count) * length).apply("min", length))
    shape = replaced(x.shape, axis, count, length) if keeps else replaced(x.shape, axis, count)
    return Stack(move_axis(reshape(x, shape), axis, 0))


@operator("ConcatFromSequence")
def _concat_from_sequence(n: Call, items: Item) -> Tensor:
    items = _readable(items)
    if isinstance(items, list):
        return concat([unsqueeze(x, n["axis"]) if n["new_axis"] else x for x in items], n["axis"])
    if isinstance(items, Ragged) and not n["new_axis"]:
        return items.concatenated(normal_axis(n["axis"], len(items.common)))
    if isinstance(items, Ragged):
        items = Stack(reshape(items.flat, (_length(items), *map(items.shared_size, range(len(items.common))))))
    axis = normal_axis(n["axis"], items.tensor.rank if n["new_axis"] else items.tensor.rank - 1)
    x = move_axis(items.tensor, 0, axis)
    if n["new_axis"]:
        return x
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
