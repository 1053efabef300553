"""Makes branches and loops."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen.graph.cases import Cases
from kernelgen.graph.values import as_sizes
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Shape, Size
from kernelgen.ir.checks import Check
from kernelgen.ir.errors import Refused
from kernelgen.ir.graphs import Branch, Control, Graph, Loop, LoopState, ResultOf, Statement
from kernelgen.ir.tensors import GraphBuilder, Tensor
from kernelgen.ir.views import reshape, resized
from kernelgen.runtime.instructions import LARGEST_READ

_USUAL_TURNS = 16


@dataclass(frozen=True)
class Joined:
    """A vector whose length may change from turn to turn. Those of all turns are joined, and not stacked."""

    vector: Tensor


class Turn(NamedTuple):
    again: Size  # 1 if another turn follows
    state: Sequence[Tensor]
    stacked: Sequence[Tensor | Joined]


TakeTurn = Callable[[Size, list[Tensor]], Turn]  # from the turn's number and the state


def _variable(builder: GraphBuilder, usual: Size, high: int = LARGEST_READ) -> Atom:
    serial = builder.serial()
    return Atom("read", (), (0, high), usual, str(serial), serial)


def is_local(size: Size, serial: int) -> bool:
    """Whether it depends on an unknown that was made after `GraphBuilder.serial` gave this number."""
    return any(atom.op == "read" and atom.of > serial for atom in algebra.unknowns(size))


def truth(x: Tensor) -> Size:
    x.builder.require_equal(x.count, 1, "a condition must have one element")
    return algebra.clamp(as_sizes(resized(x.to("bool"), (1,) * x.rank), "a condition")[0], 0, 1)


def _ranked_like(x: Tensor, other: Tensor) -> Tensor:
    """Exporters mix up a scalar and a vector of one element. Where two meet in a loop, the higher rank holds."""
    return reshape(x, other.shape) if x.count == other.count == 1 and x.rank < other.rank else x


def _parts(builder: GraphBuilder, control: Control, results: Iterable[tuple[Shape, str]]) -> list[Tensor]:
    whole = builder.add(control)
    return [builder.add(ResultOf(whole, i, shape=shape, dtype=dtype)) for i, (shape, dtype) in enumerate(results)]


def branch(
    builder: GraphBuilder, condition: Size, translate: Callable[[bool], Sequence[Tensor]], cases: Cases | None = None
) -> Sequence[Tensor]:
    """A side that cannot be built for these shapes is an error only in a call that takes it.

    With `cases`, the sides' results may differ in rank, and then get a program each.
    """
    begins = builder.serial()
    statements: dict[bool, list[Statement]] = {True: [], False: []}
    results: dict[bool, Sequence[Tensor]] = {}
    errors: dict[bool, Refused] = {}
    for side, is_taken in ((True, condition), (False, 1 - condition)):
        try:
            with builder.scope(statements[side]):
                results[side] = translate(side)
        except Refused as error:
            errors[side] = error
            for check in statements[side]:  # a wrong guess at a rank may be the cause
                if cases and isinstance(check, Check) and check.other_case and not is_local(check.size, begins):
                    cases.check_only_if(is_taken, check)
    if not results:
        raise errors[True]
    for side, problem in errors.items():
        message = f"the branch that it takes cannot run: {problem}"
        builder.require_natural(-condition if side else condition - 1, message)
        return translate(not side)
    if builder.is_in_loop and len(results[True]) == len(results[False]):
        for side in (True, False):  # the side may change with each turn, so no program has exact ranks
            with builder.scope(statements[side]):
                results[side] = list(map(_ranked_like, results[side], results[not side]))
    yes, no = (Graph(builder, (), statements[side], results[side]) for side in (True, False))
    if [x.dtype for x in yes.results] != [x.dtype for x in no.results]:
        raise Refused(f"its branches' results differ in type: {list(yes.results[:4])} and {list(no.results[:4])}")
    if [x.rank for x in yes.results] != [x.rank for x in no.results]:
        assert cases
        return translate(cases.decide(condition, True, "its branches' results differ in rank"))
    variables: list[Atom] = []

    def merged(a: Size, b: Size) -> Size:
        if builder.joined(a) == builder.joined(b):
            return a
        variables.append(_variable(builder, algebra.larger(a, b)))
        return variables[-1].size

    shapes = tuple(tuple(map(merged, a.shape, b.shape)) for a, b in zip(yes.results, no.results, strict=True))
    whole = Branch(condition, yes, no, shapes, tuple(variables), shape=(), dtype="bool")
    return _parts(builder, whole, zip(shapes, (x.dtype for x in yes.results), strict=True))


class _State:
    """What a loop carries. Its shapes become more general until they hold after a turn too."""

    def __init__(self, builder: GraphBuilder, initial: Sequence[Tensor]) -> None:
        self._builder = builder
        self.initial = list(initial)
        self.shapes = [list(x.shape) for x in initial]
        self.variables: list[Atom] = []

    def parameters(self) -> list[Tensor]:
        pairs = zip(self.shapes, self.initial, strict=True)
        return [self._builder.add(LoopState(self._builder.serial(), shape=tuple(s), dtype=x.dtype)) for s, x in pairs]

    def raise_ranks(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> bool:
        """An exporter passes a scalar for a value that the first turn makes. Tells whether there was any."""
        raised = [i for i, x in enumerate(before) if x.count == 1 and x.rank < after[i].rank]
        for i in raised:
            self.shapes[i] = [1] * after[i].rank
            self.initial[i] = reshape(self.initial[i], self.shapes[i])
        return bool(raised)

    def free_sizes(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> bool:
        """Makes a variable of each size that a turn changes. Tells whether there was any."""
        for old, new in zip(before, after, strict=True):
            if (old.rank, old.dtype) != (new.rank, new.dtype):
                raise Refused(f"a value that is carried from turn to turn changes its rank or type: {old!r} to {new!r}")
        joined, known = self._builder.joined, len(self.variables)
        for shape, x in zip(self.shapes, after, strict=True):
            for axis, size in enumerate(x.shape):
                if joined(size) != joined(shape[axis]) and algebra.as_atom(shape[axis]) not in self.variables:
                    self.variables.append(_variable(self._builder, algebra.larger(shape[axis], _USUAL_TURNS)))
                    shape[axis] = self.variables[-1].size
        return len(self.variables) > known


def loop(
    builder: GraphBuilder, count: Size | None, first: Size, initial: Sequence[Tensor], take_turn: TakeTurn
) -> list[Tensor]:
    """At most `count` turns, and none if `first` is 0. The results are the last state, and then the stacked values."""
    begins = builder.serial()
    counter = _variable(builder, _USUAL_TURNS)
    state = _State(builder, initial)
    while True:
        statements: list[Statement] = []
        with builder.scope(statements):
            parameters = state.parameters()
            with builder.counting(counter.size):
                again, following, given = take_turn(counter.size, parameters)
            following = [_ranked_like(x, old) for x, old in zip(following, parameters, strict=True)]
        if not state.raise_ranks(parameters, following) and not state.free_sizes(parameters, following):
            break
    if unchanged := {i: state.initial[i] for i, x in enumerate(parameters) if following[i] is x}:
        return _loop_without(unchanged, builder, count, first, state.initial, take_turn)

    def same_each_turn(size: Size) -> Size:
        if not is_local(size, begins):
            return size
        before = _variable(builder, size)
        state.variables.append(before)
        changes = algebra.smaller(algebra.differs(size, before.size), counter.size)
        builder.require_natural(-changes, "a value to stack has the size ", size, " after one of ", before.size)
        return before.size

    turns = counter.size
    if count is not None:
        turns = algebra.larger(count, 0) if first == again == 1 else turns
        first = algebra.smaller(first, algebra.less(0, count))
        again = algebra.smaller(again, algebra.less(counter.size + 1, count))
    with builder.scope(statements):
        shares = tuple(() if isinstance(x, Joined) else tuple(map(same_each_turn, x.shape)) for x in given)
    stacked = [x.vector if isinstance(x, Joined) else x for x in given]
    lengths = [_variable(builder, x.vector.count * counter.size) if isinstance(x, Joined) else None for x in given]
    whole = Loop(
        initial=tuple(state.initial),
        body=Graph(builder, parameters, statements, [*following, *stacked]),
        first=first,
        again=again,
        counter=counter,
        running=_variable(builder, 1, 1),
        stacked=shares,
        lengths=tuple(lengths),
        variables=tuple(state.variables),
        shape=(),
        dtype="bool",
    )
    results = [(x.shape, x.dtype) for x in parameters]
    for x, share, length in zip(stacked, shares, lengths, strict=True):
        results.append(((length.size,) if length else (turns, *share), x.dtype))
    return _parts(builder, whole, results)


def _loop_without(
    unchanged: Mapping[int, Tensor],
    builder: GraphBuilder,
    count: Size | None,
    first: Size,
    initial: list[Tensor],
    take_turn: TakeTurn,
) -> list[Tensor]:
    """The state at these places never changes, so it need not be carried. Some exporters pass weights that way."""

    def with_unchanged(others: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(others)
        return [unchanged[i] if i in unchanged else next(rest) for i in range(len(others) + len(unchanged))]

    def without_unchanged(state: Sequence[Tensor]) -> list[Tensor]:
        return [x for i, x in enumerate(state) if i not in unchanged]

    def shorter_turn(number: Size, state: list[Tensor]) -> Turn:
        turn = take_turn(number, with_unchanged(state))
        return turn._replace(state=without_unchanged(turn.state))

    return with_unchanged(loop(builder, count, first, without_unchanged(initial), shorter_turn))
