"""A nest as a program. A task is one turn of the outer parallel axes; the small inner ones stay whole."""

import math
from collections.abc import Iterable

from kernelgen.config.steps import Nest
from kernelgen.hardware.targets import Target
from kernelgen.ir.formulas import Apply, ArrayAccess, Number, Reduction, Term
from kernelgen.lang import Int, Value, View, ceil_div, minimum, round_up
from kernelgen.maths import functions
from kernelgen.ops.evaluator import Point
from kernelgen.ops.nest.evaluation import Evaluation, width
from kernelgen.ops.nest.rows import kept_terms
from kernelgen.ops.program import Arguments, CallPlan, CpuOp, consecutive_tasks
from kernelgen.schedules.nest import NestSchedule

MEMORY_COST = 6  # of a load or a store of a vector, in instructions: most come from L2 or beyond


def count(args: Arguments, nest: Nest, axes: Iterable[int]) -> Int:
    """The turns of these loops together."""
    return math.prod(args.evaluate(nest.extents[axis]) for axis in axes)


def _cost(term: Term) -> int:
    match term:
        case Number():
            return 0
        case ArrayAccess():
            return MEMORY_COST
        case Apply(function):
            return functions.cost(function)
    return 1


def cycles(args: Arguments, nest: Nest, lanes: int) -> Int:
    costs: dict[frozenset[int], int] = {}  # by the axes along which the work is repeated
    for term in nest.formula.terms:
        axes = term.axes.union(term.over) if isinstance(term, Reduction) else term.axes
        costs[axes] = costs.get(axes, 0) + _cost(term)
    total: Int = 0
    for axes, cost in costs.items():
        total += count(args, nest, sorted(axes)) * cost // (2 * lanes if nest.vector in axes else 2)
    return total


def row_bytes(args: Arguments, nest: Nest, lanes: int) -> Int:
    """The bytes of a row of the widest type, in whole vectors."""
    return round_up(count(args, nest, nest.row), max(lanes, 8)) * 8


def row_views(args: Arguments, nest: Nest, lanes: int, terms: Iterable[Term], scratch: Value) -> dict[Term, View]:
    """A row of scratch for each of these terms."""
    pitch = row_bytes(args, nest, lanes)
    return {term: View(scratch + i * pitch, functions.working_type(term.dtype)) for i, term in enumerate(terms)}


class NestProgram(CpuOp[Nest, NestSchedule]):
    def __init__(self, config: Nest, target: Target, schedule: NestSchedule) -> None:
        config = config.model_copy(update={"vector": schedule.vector})
        super().__init__(config, target, schedule)
        self.width = width(config, target, schedule.registers)
        self.kept = kept_terms(config, config.formula.root)
        reduced = {axis for term in config.formula.of_kind(Reduction) for axis in term.over} | set(config.row)
        self.divided = list(config.parallel)  # the axes that number the tasks
        while len(self.divided) > 1:
            inner = [config.extents[axis] for axis in (*config.parallel[len(self.divided) - 1 :], *reduced)]
            fixed = [extent for extent in inner if isinstance(extent, int)]
            if len(fixed) < len(inner) or math.prod(fixed) > schedule.whole:
                break
            self.divided.pop()
        self.units = [self.width if axis == config.vector else 1 for axis in self.divided]

    def _counts(self, args: Arguments) -> list[Int]:
        extents = (args.evaluate(self.config.extents[axis]) for axis in self.divided)
        return [ceil_div(extent, unit) for extent, unit in zip(extents, self.units, strict=True)]

    def plan(self, args: Arguments) -> CallPlan:
        scratch = len(self.kept) * row_bytes(args, self.config, self.width)
        return CallPlan(cycles(args, self.config, self.target.lanes), thread_bytes=scratch)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        has_row = minimum(count(args, self.config, self.config.row), 1)  # an empty row makes no tasks
        return math.prod([has_row, *self._counts(args)])

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        nest = self.config
        for index, length in consecutive_tasks(begin, end, self._counts(args) or [1]):
            evaluation = Evaluation(args, nest, self.width, row_views(args, nest, self.width, self.kept, local))
            point = Point()
            ranges = {}
            for axis, first, unit in zip(self.divided, index, self.units, strict=False):
                if axis == self.divided[-1] or axis == nest.vector:
                    stop = (first + (length if axis == self.divided[-1] else 1)) * unit
                    ranges[axis] = first * unit, minimum(stop, evaluation.extent(axis))
                else:
                    point = point.at(axis, first)
            looped = [axis for axis in nest.parallel if axis not in point.counters]
            for inner in evaluation.loops(point, looped, nest.formula.root, ranges):
                evaluation.store_row(inner)
