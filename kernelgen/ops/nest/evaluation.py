"""A formula's code. Each term is computed in the outermost loop in which its axes have counters."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kernelgen.config.steps import CONVERSIONS, Extent, Nest, Term, identity
from kernelgen.hardware.dtypes import BOOL, DTYPES, F32, F64, U8
from kernelgen.hardware.targets import Target
from kernelgen.lang import (
    CACHE_LINE,
    Bool,
    Int,
    Value,
    View,
    ceil_div,
    concatenate,
    equal,
    first_lanes,
    known,
    minimum,
    narrow_exactly,
    prefetch,
    reduce,
    select,
    widen,
)
from kernelgen.maths import functions
from kernelgen.ops.nest.rows import axes_needed
from kernelgen.ops.nest.totals import BLOCK, LongSum, Total
from kernelgen.ops.program import Arguments

UNROLLED = 9  # a loop or a window of so few turns is written out
FAR, AHEAD = 512, 8  # a loop whose steps have so many bytes escapes the hardware's prefetcher; the turns to look ahead
Ranges = Mapping[int, tuple[Int, Int]]
Hook = Callable[[], None] | None
_WHOLE: Ranges = {}


@dataclass(frozen=True)
class Point:
    """A place in the loops. Along the vector axis it has `lanes` elements, of which `count` exist."""

    counters: Mapping[int, Int] = field(default_factory=dict)
    values: dict[int, Value] = field(default_factory=dict)  # of the terms that have been computed on the way here
    lanes: int = 1
    count: Int = 1

    def at(self, axis: int, counter: Int) -> "Point":
        return replace(self, counters={**self.counters, axis: counter}, values=dict(self.values))


def width(nest: Nest, target: Target, registers: int) -> int:
    """The lanes of a value: so many registers, or one where elements are moved one by one."""
    needs = axes_needed(nest.terms)
    for term in nest.terms:
        gathers = term.op in ("load", "store") and any(nest.vector in needs[x] for x in _offsets(term))
        if gathers or (term.strides and nest.vector is not None and term.strides[nest.vector] not in (0, 1)):
            return target.lanes
    return target.lanes * registers


def _offsets(term: Term) -> tuple[int, ...]:
    return term.operands[term.op == "store" :]


class Evaluation:
    def __init__(
        self, args: Arguments, nest: Nest, lanes: int, rows: Mapping[int, View], result: View | None = None
    ) -> None:
        """`rows` says where the terms that are kept between passes wait, and `result` is the row of that term."""
        self.args, self.f, self.nest, self.terms = args, args.f, nest, nest.terms
        self.needs, self.width = axes_needed(nest.terms), lanes
        self._rows, self._result = rows, result
        self._written: set[int] = set()  # the kept terms whose pass is over
        self._sizes = {name: args.size(name) for name in nest.runtime_sizes}
        self._arrays = {name: args.pointer(name) for name in nest.arrays}

    def size(self, size: Extent) -> Int:
        return self._sizes[size] if isinstance(size, str) else size

    def extent(self, axis: int) -> Int:
        return self.size(self.nest.extents[axis])

    def loops(
        self, point: Point, axes: Sequence[int], wanted: int, ranges: Ranges = _WHOLE, end_block: Hook = None
    ) -> Iterator[Point]:
        """Over all of each axis, or over its range. What `wanted` needs is computed as far out as possible.

        The code of `end_block` runs after every BLOCK turns of the first loop.
        """
        if not axes:
            yield point
            return
        self._hoist(wanted, point, set())
        axis, *inner = axes
        start, stop = ranges.get(axis, (0, self.extent(axis)))
        if axis == self.nest.vector:
            pieces = self._pieces(start, stop, end_block)
            steps = (replace(point.at(axis, i), lanes=n, count=count) for i, n, count in pieces)
        elif end_block:
            steps = (point.at(axis, i) for i in self._turns(start, stop, 1, end_block))
        else:
            turns = 1
            for each in axes:
                turns *= size if isinstance(size := self.nest.extents[each], int) else UNROLLED + 1
            unroll = turns if turns <= UNROLLED and len(self.terms) < 40 and axis not in ranges else 1
            steps = (point.at(axis, i) for i in self.f.loop(start, stop, unroll=unroll))
        for step in steps:
            yield from self.loops(step, inner, wanted, ranges)

    def _turns(self, start: Int, stop: Int, step: int, end_block: Hook) -> Iterator[Int]:
        if not end_block:
            yield from self.f.loop(start, stop, step)
            return
        for first in self.f.loop(start, stop, BLOCK * step):
            for _ in self.f.when(first > start):
                end_block()
            yield from self.f.loop(first, minimum(first + BLOCK * step, stop), step)

    def _pieces(self, start: Int, stop: Int, end_block: Hook) -> Iterator[tuple[Int, int, Int]]:
        lanes, whole = self.f.target.lanes, stop - (stop - start) % self.width
        for first in self._turns(start, whole, self.width, end_block):
            yield first, self.width, self.width
        if isinstance(stop, int) and isinstance(whole, int):
            yield from [(whole, 1 << (stop - whole - 1).bit_length(), stop - whole)] if whole < stop else ()
        else:
            yield from ((first, lanes, stop - first) for first in self.f.loop(whole, stop, lanes))

    def _hoist(self, index: int, point: Point, seen: set[int]) -> None:
        term = self.terms[index]
        if index in seen or index in point.values or index in self._written:
            return
        seen.add(index)
        if self.needs[index] <= point.counters.keys() and term.op not in ("store", "scan"):
            self.value(index, point)
        elif term.op != "reduce" or self._has_elements(term) is True:
            for operand in term.operands:
                self._hoist(operand, point, seen)

    def _has_elements(self, term: Term) -> Bool:
        """Nothing may be loaded for a reduction over no elements. The callers skip an empty row."""
        result: Bool = True
        for axis in () if term.axes == self.nest.row else term.axes:
            result = (self.extent(axis) > 0) & result
        return result

    def value(self, index: int, point: Point) -> Value:
        if index not in point.values:
            row = self._rows[index].at(point.counters[self.nest.row[0]]) if index in self._rows else None
            if row and index in self._written:
                point.values[index] = row.load(point.lanes)
            else:
                point.values[index] = self._compute(index, point)
                if row:
                    row.store(point.values[index])
        return point.values[index]

    def _compute(self, index: int, point: Point) -> Value:
        f, term = self.f, self.terms[index]
        dtype = functions.working_type(term.dtype)
        if term.op == "reduce":
            return self._reduce(index, point)
        operands = [self.value(operand, point) for operand in term.operands]
        match term.op:
            case "number":
                return f.const(float(term.text) if dtype.is_float else int(term.text), dtype)
            case "size":
                return f.value(self._sizes[term.text])
            case "index":
                counter = f.value(point.counters[term.axes[0]])
                return counter + f.const(range(point.lanes)) if term.axes[0] == self.nest.vector else counter
            case "result":
                assert self._result
                return self._result.at(point.counters[self.nest.row[0]]).load(point.lanes, point.count)
            case "load":
                x = self._load(term, point, operands)
                return x.to(BOOL) if dtype == BOOL else x if x.dtype == dtype else widen(x)
            case "inside":
                return functions.compute("larger", [minimum(operands[0], operands[1] - 1), f.const(0)])
            case op if op in CONVERSIONS:
                return functions.convert(op, operands[0], self.terms[term.operands[0]].dtype, term.dtype)
        return functions.compute(term.op, operands, term.alpha, term.beta)

    def _existing(self, point: Point, x: Value, otherwise: float | Value) -> Value:
        """With another value in the lanes beyond the axis's end."""
        if x.lanes == 1 or known(point.count, point.lanes):
            return x
        return select(first_lanes(self.f, point.lanes, point.count), x, otherwise)

    def _view(self, term: Term, point: Point, offsets: Sequence[Value]) -> View:
        """Its one stride is that of the vector axis."""
        dtype, vector = U8 if term.dtype == "bool" else DTYPES[term.dtype], self.nest.vector
        view = View(self._arrays[term.text], dtype, tuple(map(self.size, term.strides)))
        view = view.at(*(point.counters[axis] if stride else 0 for axis, stride in enumerate(term.strides)))
        start = View(view.pointer, dtype).at(sum(x for x in offsets if x.lanes == 1)).pointer
        if vector in self.nest.parallel and term.strides[vector] == 1 and not offsets:
            self._prefetch(term, start, dtype.bytes, point.lanes)
        return View(start, dtype, (0 if vector is None else view.strides[vector],))

    def _prefetch(self, term: Term, start: Value, item_bytes: int, lanes: int) -> None:
        """For a vector that a long inner loop moves in large steps, as down the pixels of a channels-last image."""
        axis = max(axis for axis, stride in enumerate(term.strides) if stride != 0)
        stride, extent = term.strides[axis], self.nest.extents[axis]
        is_long = axis not in self.nest.parallel and (isinstance(extent, str) or extent > 4 * AHEAD)
        if is_long and isinstance(stride, int) and abs(stride) * item_bytes >= FAR:
            for line in range(0, lanes * item_bytes, CACHE_LINE):
                prefetch(start + (AHEAD * stride * item_bytes + line), 2)

    def _lane_by_lane(self, view: View, point: Point, offset: Value) -> list[View]:
        """Lanes that do not exist get the first one's address."""
        offset = self._existing(point, offset + self.f.const(range(point.lanes)) * view.strides[0], offset.lane(0))
        return [View(view.pointer, view.dtype).at(offset.lane(lane)) for lane in range(point.lanes)]

    def _load(self, term: Term, point: Point, offsets: Sequence[Value]) -> Value:
        view = self._view(term, point, offsets)
        if offsets and offsets[0].lanes > 1:
            return concatenate([lane.get() for lane in self._lane_by_lane(view, point, offsets[0])])
        if known(stride := view.strides[0], 0) or point.lanes == 1:
            return view.get()
        result = self.f.var(self.f.const(0, view.dtype, point.lanes))
        for is_dense in self.f.branch(equal(stride, 1)):
            result.value = replace(view, strides=(1 if is_dense else stride,)).load(point.lanes, point.count)
        return result.value

    def store(self, term: Term, point: Point, x: Value) -> None:
        offsets = [self.value(operand, point) for operand in _offsets(term)]
        view, x = self._view(term, point, offsets), x.splat(point.lanes)
        x = narrow_exactly(x, view.dtype) if term.dtype in ("f16", "bf16") else x.to(view.dtype)
        if offsets and offsets[0].lanes > 1:
            for lane, place in enumerate(self._lane_by_lane(view, point, offsets[0])):
                for _ in self.f.when(lane < point.count):
                    place.set(0, x.lane(lane))
            return
        for is_dense in self.f.branch(point.lanes == 1 or equal(view.strides[0], 1)):
            replace(view, strides=(1,) if is_dense else view.strides).store(x, point.count)

    def _reduce(self, index: int, point: Point) -> Value:
        """Across the vector axis each width of vector has a total of its own, and the lanes are combined at last."""
        f, term = self.f, self.terms[index]
        start = f.const(identity(term.text, term.dtype), functions.working_type(term.dtype))
        combine, vector = partial(_combine, term.text), self.nest.vector
        across, own = vector in term.axes, point.lanes if vector in self.needs[index] else 1
        widths = self._widths() if across else set()
        starts = {lanes: start.splat(lanes) for lanes in widths or {own}}
        point, totals = replace(point, values=dict(point.values)), dict[int, Total]()
        if self._is_long_sum(term):
            sums = {lanes: LongSum(zero) for lanes, zero in starts.items()}
            totals.update(sums)
            places = self._in_blocks(point, term, sums.values())
        else:
            totals.update({lanes: Total(term.text, first) for lanes, first in starts.items()})
            places = self.loops(point, term.axes, term.operands[0])
        for _ in f.when(self._has_elements(term)):
            for inner in places:
                x = self.value(term.operands[0], inner)
                x = self._existing(inner, x.splat(inner.lanes), start) if across else x.splat(own)
                totals[x.lanes].include(x)
                written = inner.values.keys() & self._rows.keys()
            self._written |= written if term.axes == self.nest.row else set()
        if not across:
            return totals[own].value
        total, *others = (totals[lanes].value for lanes in sorted(totals, reverse=True))
        for other in others:
            while total.lanes > other.lanes:
                half = total.lanes // 2
                total = combine(total.shuffle(range(half)), total.shuffle(range(half, total.lanes)))
            total = combine(total, other)
        return reduce(total, combine)

    def _is_long_sum(self, term: Term) -> bool:
        """A sum of floats drifts, unless it has few terms for each lane or is made in a wider type than theirs."""
        is_wider = term.dtype == "f64" and self.terms[term.operands[0]].op == "cast"
        if term.text != "add" or not functions.working_type(term.dtype).is_float or is_wider:
            return False
        turns = 1
        for axis in term.axes:
            if isinstance(extent := self.nest.extents[axis], str):
                return True
            turns *= ceil_div(extent, self.width) if axis == self.nest.vector else extent
        return turns > BLOCK

    def _in_blocks(self, point: Point, term: Term, sums: Collection[LongSum]) -> Iterator[Point]:
        """A long sum's loops. A block is one run of the innermost loop, or BLOCK of its turns."""

        def end_block() -> None:
            for each in sums:
                each.end_block()

        *outer_axes, axis = term.axes
        for outer in self.loops(point, outer_axes, term.operands[0]):
            if outer_axes:
                end_block()
            yield from self.loops(outer, [axis], term.operands[0], end_block=end_block)

    def _widths(self) -> set[int]:
        """Of the vectors in a loop over all of the vector axis."""
        extent = self.nest.extents[self.nest.vector or 0] if self.nest.extents else 0
        if isinstance(extent, str):
            return {self.width, self.f.target.lanes}
        whole, rest = divmod(extent, self.width)
        return {self.width} - {0 if whole else self.width} | ({1 << (rest - 1).bit_length()} if rest else set())

    def store_row(self, point: Point) -> None:
        """The formula's last term, for all of the row."""
        last, self._written = len(self.terms) - 1, set()
        store = self.terms[last]
        if (scan := self.terms[store.operands[0]]).op != "scan":
            for inner in self.loops(point, self.nest.row, last):
                self.store(store, inner, self.value(store.operands[0], inner))
            return
        dtype = functions.working_type(scan.dtype)
        wide = F64 if (scan.text, dtype) == ("add", F32) else dtype  # so that a long running sum does not drift
        total = Total(scan.text, self.f.const(identity(scan.text, scan.dtype), wide, point.lanes))
        for inner in self.loops(point, self.nest.row, last):
            total.include(self.value(scan.operands[0], inner).to(wide))
            self.store(store, inner, total.value.to(dtype))


def _combine(function: str, a: Value, b: Value) -> Value:
    return functions.compute(function, [a, b])
