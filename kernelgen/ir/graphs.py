"""Graphs, and the primitives that hold one: branches and loops."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from kernelgen.ir.algebra import Atom, Shape, Size
from kernelgen.ir.checks import Check
from kernelgen.ir.tensors import GraphBuilder, Leaf, Tensor, primitive

Statement = Tensor | Check


class Graph:
    """A model, or the body of a branch or a loop. No tensor may be computed ahead of a check that precedes it."""

    def __init__(
        self,
        builder: GraphBuilder,
        inputs: Iterable[Tensor],
        statements: Sequence[Statement],
        results: Iterable[Tensor],
    ) -> None:
        """Drops the tensors that nothing needs."""
        self.builder = builder
        self.inputs = tuple(inputs)
        self.results = tuple(results)
        needed = dict.fromkeys(self.results)
        kept: list[Statement] = []
        for statement in reversed(statements):
            if isinstance(statement, Check):
                kept.append(statement)
            elif statement in needed or statement.has_effect:
                kept.append(statement)
                needed.pop(statement, None)
                for operand in statement.operands:
                    needed[operand] = None
        self.statements = kept[::-1]
        self.tensors = [statement for statement in self.statements if isinstance(statement, Tensor)]
        self.captured = tuple(needed)  # what it uses from the graphs around it

    def users(self) -> Counter[Tensor]:
        """How often each tensor is an operand or a result."""
        return Counter([*self.results, *(operand for x in self.tensors for operand in x.operands)])

    def with_bodies(self) -> Iterator["Graph"]:
        """This graph and all inside it."""
        yield self
        for x in self.tensors:
            if isinstance(x, Control):
                for body in x.bodies:
                    yield from body.with_bodies()

    def all_tensors(self) -> Iterator[Tensor]:
        """Those of the bodies too."""
        return (x for graph in self.with_bodies() for x in graph.tensors)


@primitive
class Control(Tensor):
    """It has no elements: each of its results is a `ResultOf`. Its operands include all that its bodies capture."""

    varies = True
    has_effect = True

    @property
    def bodies(self) -> list[Graph]:
        return [value for value in self.field_values if isinstance(value, Graph)]

    def captured(self) -> Sequence[Tensor]:
        return [x for body in self.bodies for x in body.captured]


@primitive
class Branch(Control):
    condition: Size
    yes: Graph
    no: Graph
    shapes: tuple[Shape, ...]  # of the results. Where the two sides differ, a size is one of the variables
    variables: tuple[Atom, ...]

    def is_consistent(self) -> bool:
        return all([x.rank for x in body.results] == list(map(len, self.shapes)) for body in self.bodies)


@primitive
class Loop(Control):
    """The body takes the state. It gives the next state, and then the values that are stacked over all turns."""

    initial: tuple[Tensor, ...]
    body: Graph
    first: Size  # whether there is a first turn
    again: Size  # whether another follows the current one
    counter: Atom
    running: Atom
    stacked: tuple[Shape, ...]  # the shape of one turn's share of each stacked result
    lengths: tuple[Atom | None, ...]  # for each of those that is joined rather than stacked, its length so far
    variables: tuple[Atom, ...]  # the sizes that change from turn to turn

    def is_consistent(self) -> bool:
        return len(self.body.inputs) == len(self.initial) == len(self.body.results) - len(self.stacked)


@primitive
class LoopState(Leaf):
    """A loop's state inside its body."""

    serial: int

    varies = True
    has_effect = True


@primitive
class ResultOf(Tensor):
    """One result of a branch or a loop."""

    whole: Tensor
    index: int
