"""A row program on several rows at once, each term for all of them before the next.

An exponential, or a reduction across lanes, is one long chain of dependent instructions. Rows are independent, so their
chains overlap however short the rows are, and what they have in common, such as a mask, is computed once. Element i of
a row always goes to lane i % lanes of one total, so trailing zeros do not change the bits of a sum.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgen.hardware.dtypes import F32
from kernelgen.ir.formulas import Apply, Reduction, Result, Term, identity
from kernelgen.lang import Int, Value, View, concatenate, maximum, split
from kernelgen.maths import functions
from kernelgen.ops.evaluator import Point
from kernelgen.ops.nest.evaluation import Evaluation
from kernelgen.ops.nest.totals import BLOCK, LongSum, Total, across_lanes
from kernelgen.ops.product.rows import stretches


class Lockstep:
    def __init__(
        self,
        evaluation: Evaluation,
        points: Sequence[Point],
        length: Int,
        places: Mapping[Term, Sequence[View]],
        first: Int = 0,
    ) -> None:
        """The `points` differ along the last parallel axis, and may repeat. Each row has `length` elements, not 0.

        `places` has each row's whole vectors of the `Result`, and room for the terms that wait between passes.
        Elements before `first`, which begins a vector, are left out. If they are zeros, that changes no bit of a sum.
        """
        self._evaluation = evaluation
        self._points = points
        self._length = length
        self._first = first
        self._places = places
        self._stored: set[Term] = {term for term in places if isinstance(term, Result)}
        (self._along,) = evaluation.nest.row
        self._across = evaluation.nest.parallel[-1]

    def reduce(self, term: Reduction) -> None:
        """Makes a pass for a reduction over the row, whose result later terms can then use."""
        f, lanes = self._evaluation.f, self._evaluation.width
        start = f.const(identity(term.function, term.dtype), functions.working_type(term.dtype), lanes)
        is_long = self._evaluation.is_long_sum(term)
        sums = [LongSum(start) for _ in self._points if is_long]
        totals: Sequence[Total] = sums or [Total(term.function, start) for _ in self._points]
        for points in self._pass(term.operand, sums):
            for total, point, x in zip(totals, points, self._values(term.operand, points), strict=True):
                total.include(self._evaluation.existing(point, x.splat(lanes), start))
        for total, point in zip(totals, self._points, strict=True):
            point.values[term] = across_lanes(term.function, [total])

    def store(self, term: Term, rows: Sequence[View]) -> None:
        """Makes a pass that writes the term to these rows, in whole vectors."""
        for points in self._pass(term, []):
            self._write(rows, points, self._values(term, points))

    def _write(self, rows: Sequence[View], points: Sequence[Point], values: Sequence[Value]) -> None:
        for row, point, x in zip(rows, points, values, strict=True):
            row.at(point.counters[self._along]).store(x.splat(point.lanes))

    def _pass(self, wanted: Term, sums: Sequence[LongSum]) -> Iterator[list[Point]]:
        """Loops over the rows' vectors. Terms are stored last, since one may take the place of the `Result`."""
        f, lanes = self._evaluation.f, self._evaluation.width
        for point in self._points:
            self._evaluation.hoist(wanted, point, set())
        new: list[Term] = []
        skipped = self._first - self._first % (BLOCK * lanes)
        for offset, length in stretches(f, self._length - skipped, BLOCK * lanes if sums else None):
            start = skipped + offset
            for first, count in f.pieces(maximum(start, self._first), start + length, lanes):
                points = [replace(each.at(self._along, first), lanes=lanes, count=count) for each in self._points]
                yield points
                new = [term for term in self._places if term in points[0].values and term not in self._stored]
                for term in new:
                    self._write(self._places[term], points, self._values(term, points))
            for _ in f.when(bool(sums) and self._length > BLOCK * lanes):
                for each in sums:
                    each.end_block()
        self._stored.update(new)

    def _values(self, term: Term, points: Sequence[Point]) -> list[Value]:
        if term not in points[0].values:
            for point, x in zip(points, self._computed(term, points), strict=True):
                point.values[term] = x
        return [point.values[term] for point in points]

    def _computed(self, term: Term, points: Sequence[Point]) -> list[Value]:
        lanes = self._evaluation.width
        if term in self._stored:
            return [place.at(points[0].counters[self._along]).load(lanes) for place in self._places[term]]
        operands = [] if isinstance(term, Reduction) else [self._values(x, points) for x in term.inputs]
        if self._across not in term.axes:
            return [self._evaluation.compute(term, points[0])] * len(points)
        if not (isinstance(term, Apply) and _is_long(term, operands)):
            return [self._evaluation.compute(term, point) for point in points]
        joined = [concatenate([x.splat(lanes) for x in operand]) for operand in operands]
        return split(self._evaluation.compute(term, Point(values=dict(zip(term.inputs, joined, strict=True)))), lanes)


def _is_long(term: Apply, operands: Sequence[Sequence[Value]]) -> bool:
    """True if the function is best applied to the rows' vectors joined into one."""
    return functions.is_long(term.function) and all(rows[0].dtype == F32 for rows in operands)
