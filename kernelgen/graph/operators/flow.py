"""Control flow and optionals."""

from collections.abc import Sequence

from kernelgen.graph.control import Joined, Turn, branch, is_local, loop, truth
from kernelgen.graph.operators.call import OPERATORS, Call, Item, operator
from kernelgen.graph.operators.sequences import Appended, Common, Ragged, Stack, common_sizes, joined
from kernelgen.graph.primitives import concat
from kernelgen.graph.values import as_sizes
from kernelgen.ir.algebra import Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import flip, move_axis, normal_axis, pick, reshape, unsqueeze


def _tensors(items: Sequence[Item]) -> list[Tensor]:
    if not all(isinstance(item, Tensor) for item in items):
        raise Refused("a sequence or an optional can leave a body only where the way through it is known in advance")
    return list(items)


@operator("If")
def _if(n: Call, condition: Tensor) -> tuple[Item, ...]:
    bodies = {True: n["then_branch"], False: n["else_branch"]}
    holds = truth(condition)
    if isinstance(holds, int):
        return tuple(n.run(bodies[bool(holds)], []))
    return tuple(branch(n.builder, holds, lambda side: _tensors(n.run(bodies[side], [])), n.cases))


def _for_stacking(tensors: Sequence[Tensor], common: Common) -> list[Tensor | Joined]:
    """What a turn appends to a sequence: the tensors or, if their shapes may differ, their elements and shapes."""
    if None not in common:
        return [concat([unsqueeze(x, 0) for x in tensors], 0)]
    elements = concat([reshape(x, (x.count,)) for x in tensors], 0)
    return [Joined(elements), concat([unsqueeze(x.builder.sizes(x.shape), 0) for x in tensors], 0)]


def _rows_of_turns(x: Tensor) -> Tensor:
    return reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


@operator("Loop")
def _loop(n: Call, count: Tensor | None = None, condition: Tensor | None = None, *initial: Item) -> tuple[Item, ...]:
    """The body's condition ends the loop also where there is none to begin with, as in ONNX Runtime."""
    most = as_sizes(reshape(count, ()), "the number of turns")[0] if count else None
    first = truth(condition) if condition else 1
    carried = [i for i, item in enumerate(initial) if isinstance(item, Tensor)]
    begins = n.builder.serial()
    appended: dict[int, Common] = {}  # for each sequence that grows, the sizes that are the same in all turns

    def turn(number: Size, state: list[Tensor]) -> Turn:
        items = [state[carried.index(i)] if i in carried else Appended(item) for i, item in enumerate(initial)]
        again, *results = n.run(n["body"], [n.builder.scalar(number, "s64"), n.builder.scalar(1, "bool"), *items])
        added: list[Tensor | Joined] = []
        for i, item in enumerate(results[: len(initial)]):
            if i in carried:
                continue
            if not isinstance(item, Appended) or item.before is not initial[i]:
                raise Refused("a loop may only append to a sequence that it carries")
            if item.tensors:
                shapes = [tuple(None if is_local(size, begins) else size for size in x.shape) for x in item.tensors]
                appended[i] = common_sizes(shapes)
                added += _for_stacking(item.tensors, appended[i])
        again, *state = _tensors([again, *(results[i] for i in carried)])
        return Turn(truth(again), state, [*added, *_tensors(results[len(initial) :])])

    results = loop(n.builder, most, first, [initial[i] for i in carried], turn)
    final = dict(enumerate(initial)) | {i: results.pop(0) for i in carried}
    for i, common in appended.items():
        x = results.pop(0)
        added = Ragged(x, _rows_of_turns(results.pop(0)), common) if None in common else Stack(_rows_of_turns(x))
        final[i] = joined(initial[i], added)
    return *final.values(), *results


def _directions(n: Call, side: str, count: int) -> list[tuple[int, int]]:
    """Gives the axis of each of `Scan`'s inputs or outputs, and whether it runs backwards."""
    zeros = [0] * count
    return list(zip(n[f"scan_{side}_axes"] or zeros, n[f"scan_{side}_directions"] or zeros, strict=True))


@operator("Scan")
def _scan(n: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
    if n.opset < 9:
        raise Refused("it is supported from opset 9 on")
    carried = len(inputs) - n["num_scan_inputs"]
    scanned = []
    for x, (axis, is_backwards) in zip(inputs[carried:], _directions(n, "input", n["num_scan_inputs"]), strict=True):
        x = move_axis(x, normal_axis(axis, x.rank), 0)
        scanned.append(flip(x, 0) if is_backwards else x)
    length = scanned[0].shape[0]
    for x in scanned:
        n.builder.require_equal(x.shape[0], length, "the scanned axes differ")

    def turn(number: Size, state: list[Tensor]) -> Turn:
        results = _tensors(n.run(n["body"], [*state, *(pick(x, 0, number) for x in scanned)]))
        return Turn(1, results[:carried], results[carried:])

    results = loop(n.builder, length, 1, inputs[:carried], turn)
    state, stacks = results[:carried], results[carried:]
    outputs = []
    for x, (axis, is_backwards) in zip(stacks, _directions(n, "output", len(stacks)), strict=True):
        outputs.append(move_axis(flip(x, 0) if is_backwards else x, 0, normal_axis(axis, x.rank)))
    return *state, *outputs


@operator("OptionalGetElement")
def _get_element(n: Call, x: Item) -> Item:
    if x is None:
        raise Refused("its optional is empty")
    return x


OPERATORS.update(
    Optional=lambda n, x=None: x,
    OptionalHasElement=lambda n, x=None: n.builder.scalar(int(x is not None), "bool"),
)
