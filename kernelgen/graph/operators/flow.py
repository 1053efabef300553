"""Control flow, optionals and sequences.

A sequence is a list of tensors where its length is known while compiling. Otherwise it is a `Stack` of tensors of one
shape; inside a loop that only appends to it, it is the `Appended` part.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgen.graph import algebra
from kernelgen.graph.algebra import Size
from kernelgen.graph.control import Turn, branch, loop, truth
from kernelgen.graph.errors import Refused
from kernelgen.graph.operators.call import OPERATORS, Call, Item, operator
from kernelgen.graph.operators.indexing import gather
from kernelgen.graph.operators.shapes import shape_from, split
from kernelgen.graph.primitives import as_sizes, concat, known_if_constant, known_integers
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import flip, move_axis, normal_axis, pick, replaced, reshape, squeeze, unsqueeze

MOST_PIECES = 4096


@dataclass(frozen=True)
class Stack:
    tensor: Tensor  # the first axis counts the elements


@dataclass(frozen=True)
class Appended:
    before: "list[Tensor] | Stack"
    tensors: tuple[Tensor, ...] = ()


def _tensors(items: Sequence[Item]) -> list[Tensor]:
    if not all(isinstance(item, Tensor) for item in items):
        raise Refused("a sequence or an optional can leave a body only where the way through it is known in advance")
    return list(items)


@operator("If")
def _if(n: Call, condition: Tensor) -> tuple[Item, ...]:
    bodies, holds = {True: n["then_branch"], False: n["else_branch"]}, truth(condition)
    if isinstance(holds, int):
        return tuple(n.run(bodies[bool(holds)], []))
    return tuple(branch(n.graph, holds, lambda side: _tensors(n.run(bodies[side], [])), n.cases))


def _stacked(items: "Sequence[Tensor] | Stack") -> Tensor:
    return items.tensor if isinstance(items, Stack) else concat([unsqueeze(x, 0) for x in items], 0)


@operator("Loop")
def _loop(n: Call, count: Tensor | None = None, condition: Tensor | None = None, *initial: Item) -> tuple[Item, ...]:
    carried = [i for i, item in enumerate(initial) if isinstance(item, Tensor)]
    appended: dict[int, int] = {}  # how many tensors a turn adds to each sequence

    def turn(number: Size, state: list[Tensor]) -> Turn:
        items = [state[carried.index(i)] if i in carried else Appended(item) for i, item in enumerate(initial)]
        again, *results = n.run(n["body"], [n.graph.scalar(number, "s64"), n.graph.scalar(1, "bool"), *items])
        added: list[Tensor] = []
        for i, item in ((i, item) for i, item in enumerate(results[: len(initial)]) if i not in carried):
            if not isinstance(item, Appended) or item.before is not initial[i]:
                raise Refused("a loop may only append to a sequence that it carries")
            appended[i] = len(item.tensors)
            added += [_stacked(item.tensors)] if item.tensors else []
        state = _tensors([results[i] for i in carried])
        return truth(again) if condition else 1, state, [*added, *_tensors(results[len(initial) :])]

    most = as_sizes(reshape(count, ()), "the number of turns")[0] if count else None
    results = loop(n.graph, most, truth(condition) if condition else 1, [initial[i] for i in carried], turn)
    final = dict(enumerate(initial)) | {i: results.pop(0) for i in carried}
    for i in (i for i, each in appended.items() if each):
        x = results.pop(0)
        x = reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
        final[i] = Stack(concat([_stacked(initial[i]), x], 0) if initial[i] else x)
    return *final.values(), *results


@operator("Scan")
def _scan(n: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
    if n.opset < 9:
        raise Refused("it is supported from opset 9 on")
    carried = len(inputs) - n["num_scan_inputs"]
    axes, backwards = (n[name] or [0] * n["num_scan_inputs"] for name in ("scan_input_axes", "scan_input_directions"))
    scanned = [move_axis(x, normal_axis(axis, x.rank), 0) for x, axis in zip(inputs[carried:], axes, strict=True)]
    scanned, length = (
        [flip(x, 0) if back else x for x, back in zip(scanned, backwards, strict=True)],
        scanned[0].shape[0],
    )
    for x in scanned:
        n.graph.require_equal(x.shape[0], length, "the scanned axes differ")

    def turn(number: Size, state: list[Tensor]) -> Turn:
        results = _tensors(n.run(n["body"], [*state, *(pick(x, 0, number) for x in scanned)]))
        return 1, results[:carried], results[carried:]

    results = loop(n.graph, length, 1, inputs[:carried], turn)
    axes, backwards = (
        n[name] or [0] * len(results[carried:]) for name in ("scan_output_axes", "scan_output_directions")
    )
    stacks = zip(results[carried:], axes, backwards, strict=True)
    return *results[:carried], *(
        move_axis(flip(x, 0) if back else x, 0, normal_axis(axis, x.rank)) for x, axis, back in stacks
    )


OPERATORS.update(
    Optional=lambda n, x=None: x,
    OptionalHasElement=lambda n, x=None: n.graph.scalar(int(x is not None), "bool"),
    OptionalGetElement=lambda n, x: x,
    SequenceEmpty=lambda n: [],
    SequenceConstruct=lambda n, *tensors: list(tensors),
    SequenceLength=lambda n, x: n.graph.scalar(x.tensor.shape[0] if isinstance(x, Stack) else len(x), "s64"),
)


def _position(given: Tensor | None, length: int, last: int) -> int:
    (position,) = known_integers(given, "the position") if given else (last,)
    if not -length <= position <= last:
        raise Refused(f"a sequence of {length} has no position {position}")
    return position + length * (position < 0)


@operator("SequenceInsert")
def _insert(n: Call, items: Item, x: Tensor, position: Tensor | None = None) -> Item:
    if isinstance(items, list):
        place = _position(position, len(items), len(items))
        return [*items[:place], x, *items[place:]]
    if position:
        raise Refused("a sequence whose length depends on the call can only be appended to")
    if isinstance(items, Appended):
        return Appended(items.before, (*items.tensors, x))
    return Stack(concat([items.tensor, unsqueeze(x, 0)], 0))


@operator("SequenceErase")
def _erase(n: Call, items: list[Tensor], position: Tensor | None = None) -> Item:
    place = _position(position, len(items), len(items) - 1)
    return [*items[:place], *items[place + 1 :]]


@operator("SequenceAt")
def _at(n: Call, items: Item, position: Tensor) -> Tensor:
    if isinstance(items, list) and known_if_constant(position) is not None:
        return _tensors(items)[_position(position, len(items), len(items) - 1)]
    return gather(_stacked(items), 0, reshape(position, ()))


@operator("SplitToSequence")
def _split_to_sequence(n: Call, x: Tensor, given: Tensor | None = None) -> Item:
    axis = normal_axis(n["axis"], x.rank)
    size, lengths, keeps = x.shape[axis], shape_from(given, "split") if given else [1], bool(given or n["keepdims"])
    if given and given.rank:
        return list(split(x, axis, lengths))
    count = algebra.ceil_div(size, lengths[0])
    if isinstance(count, int) and count <= MOST_PIECES:
        pieces = split(x, axis, [algebra.smaller(lengths[0], size - i * lengths[0]) for i in range(count)])
        return [piece if keeps else squeeze(piece, axis) for piece in pieces]
    return Stack(move_axis(reshape(x, replaced(x.shape, axis, count, *lengths * keeps)), axis, 0))


@operator("ConcatFromSequence")
def _concat_from_sequence(n: Call, items: Item) -> Tensor:
    if isinstance(items, list):
        return concat([unsqueeze(x, n["axis"]) if n["new_axis"] else x for x in items], n["axis"])
    axis = normal_axis(n["axis"], items.tensor.rank - (not n["new_axis"]))
    x = move_axis(items.tensor, 0, axis)
    return (
        x if n["new_axis"] else reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
    )
