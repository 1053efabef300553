"""Branches and loops. A `branch` or `loop` tensor has no value: its operands are all that its bodies use from outside,
its `data` describes them, and each result is a `part` of it. A loop's state enters its body as a `parameter`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kernelgen.graph.cases import Cases
from kernelgen.graph.primitives import as_sizes, resized
from kernelgen.graph.tensors import Graph, Scope, Tensor, in_order
from kernelgen.graph.views import reshape
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Shape, Size
from kernelgen.ir.errors import Refused
from kernelgen.runtime.instructions import LARGEST_READ


@dataclass(frozen=True)
class Joined:
    """A vector whose length may change from turn to turn. Those of all turns are joined, and not stacked."""

    vector: Tensor


Turn = tuple[Size, Sequence[Tensor], Sequence[Tensor | Joined]]  # whether to go on, the next state, and what to stack


@dataclass(eq=False)
class Body:
    scope: Scope
    results: Sequence[Tensor]

    def tensors(self) -> list[Tensor]:
        """Those made inside, and those that they use from outside."""
        own = self.scope.first
        return in_order([*self.results, *self.scope.reads], lambda x: x.operands if x.serial > own else ())


@dataclass(eq=False)
class Branching:
    condition: Size
    bodies: Sequence[Body]  # for a condition that holds, and for one that does not
    shapes: Sequence[Shape]  # of the results. Where the bodies differ, a size is one of the variables
    variables: Sequence[Atom]


@dataclass(eq=False)
class Looping:
    first: Size  # whether there is a first turn
    again: Size  # and, after a turn, another
    counter: Atom
    running: Atom
    initial: Sequence[Tensor]
    parameters: Sequence[Tensor]
    stacked: Sequence[Shape]  # the shape of one turn's part of each further result
    lengths: Mapping[int, Atom]  # so far, of each of those results that is joined
    body: Body
    variables: Sequence[Atom]


@contextmanager
def _scope(graph: Graph) -> Iterator[Scope]:
    """What is made or learnt inside holds only there."""
    outer = graph.scope, graph.made, graph.natural
    graph.scope, graph.made, graph.natural = (
        Scope(first=graph.serial()),
        graph.made.new_child(),
        graph.natural.new_child(),
    )
    try:
        yield graph.scope
    finally:
        graph.scope, graph.made, graph.natural = outer


def _variable(graph: Graph, usual: Size, high: int = LARGEST_READ) -> Atom:
    return Atom("read", (), (0, high), usual, f"{graph.serial()}[variable]")


def is_local(size: Size, first: int) -> bool:
    """Whether it depends on a number that was read from that serial on."""
    return any(atom.op == "read" and int(atom.name.partition("[")[0]) >= first for atom in algebra.unknowns(size))


def truth(x: Tensor) -> Size:
    x.graph.require_equal(x.count, 1, "a condition must have one element")
    return algebra.clamp(as_sizes(resized(x.to("bool"), (1,) * x.rank), "a condition")[0], 0, 1)


def _ranked_like(x: Tensor, other: Tensor) -> Tensor:
    """Exporters mix up a scalar and a vector of one element. Where two meet in a loop, the higher rank holds."""
    return reshape(x, other.shape) if x.count == other.count == 1 and x.rank < other.rank else x


def _parts(
    graph: Graph,
    op: str,
    data: Branching | Looping,
    bodies: Sequence[Body],
    more: Sequence[Tensor],
    results: Sequence[tuple[Shape, str]],
) -> list[Tensor]:
    outside = dict.fromkeys([*more, *(x for body in bodies for x in body.tensors() if x.serial < body.scope.first)])
    whole = graph.make(op, list(outside), data, (), "bool")
    graph.scope.reads[whole] = {}
    return [graph.make("part", [whole], index, *result) for index, result in enumerate(results)]


def branch(
    graph: Graph, condition: Size, translate: Callable[[bool], Sequence[Tensor]], cases: Cases | None = None
) -> Sequence[Tensor]:
    """A side that cannot be built for these shapes is an error only in a call that takes it.

    With `cases`, the sides' results may differ in rank, and then get a program each.
    """
    bodies, errors = {}, {}
    for side in (True, False):
        try:
            with _scope(graph) as scope:
                bodies[side] = Body(scope, translate(side))
        except Refused as error:
            errors[side] = error
            for check in scope.checks.values():  # a wrong guess at a rank may be the cause
                if cases and check.other_case and not is_local(check.size, scope.first):
                    cases.check_only_if(condition if side else 1 - condition, check)
    if errors and not bodies:
        raise errors[True]
    for side, problem in errors.items():
        graph.require_natural(-condition if side else condition - 1, f"the branch that it takes cannot run: {problem}")
        return translate(not side)
    yes, no = bodies.values()
    if graph.is_in_loop and len(yes.results) == len(no.results):
        for body, other in ((yes, no), (no, yes)):  # the side may change with each turn, so no program has exact ranks
            body.results = list(map(_ranked_like, body.results, other.results))
    if [x.dtype for x in yes.results] != [x.dtype for x in no.results]:
        raise Refused(f"its branches' results differ in type: {yes.results[:4]} and {no.results[:4]}")
    if [x.rank for x in yes.results] != [x.rank for x in no.results]:
        assert cases
        return translate(cases.decide(condition, True, "its branches' results differ in rank"))
    variables: list[Atom] = []

    def merged(a: Size, b: Size) -> Size:
        if a == b:
            return a
        variables.append(_variable(graph, algebra.larger(a, b)))
        return variables[-1].size

    shapes = [tuple(map(merged, a.shape, b.shape)) for a, b in zip(yes.results, no.results, strict=True)]
    results = [(shape, x.dtype) for shape, x in zip(shapes, yes.results, strict=True)]
    return _parts(graph, "branch", Branching(condition, (yes, no), shapes, variables), (yes, no), (), results)


def loop(
    graph: Graph, count: Size | None, first: Size, initial: Sequence[Tensor], turn: Callable[[Size, list[Tensor]], Turn]
) -> list[Tensor]:
    """At most `count` turns. The results are the last state, and then the stacked values."""
    begins, counter = graph.serial(), _variable(graph, 16)
    initial, shapes, variables = list(initial), [list(x.shape) for x in initial], list[Atom]()
    while True:  # until the state has the same ranks after a turn, and each size is the same or a variable
        with _scope(graph) as scope:
            parameters = [
                graph.make("parameter", (), (scope.first, i), shapes[i], x.dtype) for i, x in enumerate(initial)
            ]
            graph.counters.append(counter.size)
            try:
                again, state, given = turn(counter.size, parameters)
            finally:
                graph.counters.pop()
            state = [_ranked_like(x, old) for x, old in zip(state, parameters, strict=True)]
            raised = [i for i, x in enumerate(parameters) if x.count == 1 and x.rank < state[i].rank]
            if not raised and not _generalise(graph, parameters, state, shapes, variables):
                shapes_given = (() if isinstance(x, Joined) else x.shape for x in given)
                parts = [tuple(_same_each_turn(graph, x, begins, counter, variables) for x in y) for y in shapes_given]
                break
        for i in raised:  # an exporter passes a scalar for a value that the first turn makes
            shapes[i] = [1] * state[i].rank
            initial[i] = reshape(initial[i], shapes[i])
    if kept := {i: initial[i] for i, x in enumerate(parameters) if state[i] is x}:
        return _loop_without(kept, graph, count, first, initial, turn)
    turns = counter.size
    if count is not None:
        turns = algebra.larger(count, 0) if first == again == 1 else turns
        first = algebra.smaller(first, algebra.less(0, count))
        again = algebra.smaller(again, algebra.less(counter.size + 1, count))
    stacked = [x.vector if isinstance(x, Joined) else x for x in given]
    lengths = {i: _variable(graph, x.vector.count * counter.size) for i, x in enumerate(given) if isinstance(x, Joined)}
    body = Body(scope, [*state, *stacked])
    data = Looping(first, again, counter, _variable(graph, 1, 1), initial, parameters, parts, lengths, body, variables)
    results = [(x.shape, x.dtype) for x in parameters]
    results += [((lengths[i].size,) if i in lengths else (turns, *parts[i]), x.dtype) for i, x in enumerate(stacked)]
    return _parts(graph, "loop", data, [body], initial, results)


def _loop_without(
    kept: Mapping[int, Tensor],
    graph: Graph,
    count: Size | None,
    first: Size,
    initial: list[Tensor],
    turn: Callable[[Size, list[Tensor]], Turn],
) -> list[Tensor]:
    """The state at these places never changes, so it need not be carried. Some exporters pass weights that way."""

    def with_kept(others: Sequence[Tensor]) -> list[Tensor]:
        rest = iter(others)
        return [kept[i] if i in kept else next(rest) for i in range(len(others) + len(kept))]

    def without_kept(state: Sequence[Tensor]) -> list[Tensor]:
        return [x for i, x in enumerate(state) if i not in kept]

    def shorter_turn(number: Size, state: list[Tensor]) -> Turn:
        again, following, stacked = turn(number, with_kept(state))
        return again, without_kept(following), stacked

    return with_kept(loop(graph, count, first, without_kept(initial), shorter_turn))


def _generalise(
    graph: Graph, before: Sequence[Tensor], after: Sequence[Tensor], shapes: list[list[Size]], variables: list[Atom]
) -> bool:
    """Makes a variable of each size in `shapes` that a turn changes, and tells whether there was any."""
    for old, new in zip(before, after, strict=True):
        if (old.rank, old.dtype) != (new.rank, new.dtype):
            raise Refused(f"a value that is carried from turn to turn changes its rank or type: {old!r} to {new!r}")
    known = len(variables)
    for shape, x in zip(shapes, after, strict=True):
        for axis, size in enumerate(x.shape):
            if size != shape[axis] and algebra.as_atom(shape[axis]) not in variables:
                variables.append(_variable(graph, algebra.larger(shape[axis], 16)))
                shape[axis] = variables[-1].size
    return len(variables) > known


def _same_each_turn(graph: Graph, size: Size, begins: int, counter: Atom, variables: list[Atom]) -> Size:
    if not is_local(size, begins):
        return size
    variables.append(before := _variable(graph, size))
    changes = algebra.smaller(algebra.differs(size, before.size), counter.size)
    graph.require_natural(-changes, "a value to stack has the size ", size, " after one of ", before.size)
    return before.size
