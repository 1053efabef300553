"""A nest's loops, loads, stores and reductions. Each term is computed in the outermost loop that its axes allow."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgen.config.steps import Nest
from kernelgen.hardware.dtypes import BOOL, DTYPES, F32, F64, U8
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size, evaluate, product
from kernelgen.ir.formulas import (
    Apply,
    ArrayAccess,
    Counter,
    Cumulative,
    Load,
    Reduction,
    SizeValue,
    Store,
    Term,
    identity,
)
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
    narrow,
    narrow_exactly,
    prefetch,
    select,
    widen,
)
from kernelgen.maths import functions
from kernelgen.ops.evaluator import Evaluator, Point
from kernelgen.ops.nest.totals import BLOCK, LongSum, Total, across_lanes
from kernelgen.ops.program import Arguments

UNROLLED = 9  # a loop or a window of so few turns is written out
UNROLLED_TERMS = 40  # unless the formula has so many terms
FAR = 512  # a loop whose steps have so many bytes escapes the hardware's prefetcher
AHEAD = 8  # the turns by which such a loop prefetches
Ranges = Mapping[int, tuple[Int, Int]]
Hook = Callable[[], None] | None
_WHOLE: Ranges = {}


def width(nest: Nest, target: Target, registers: int) -> int:
    """The lanes of a value: so many registers, or one where elements are moved one by one."""
    for access in nest.formula.of_kind(ArrayAccess):
        if access.is_indexed_along(nest.vector) or access.stride(nest.vector) not in (0, 1):
            return target.lanes
    return target.lanes * registers


class Evaluation(Evaluator):
    def __init__(self, args: Arguments, nest: Nest, lanes: int, rows: Mapping[Term, View]) -> None:
        """`rows` says where the terms that are kept between passes wait."""
        super().__init__(args.f)
        self.nest = nest
        self.width = lanes
        self._rows = rows
        self._written: set[Term] = set()  # the kept terms whose pass is over
        self._sizes = {name: args.size(name) for name in nest.runtime_sizes}
        self._arrays = {name: args.pointer(name) for name in nest.arrays}

    def size(self, size: Size) -> Int:
        return evaluate(size, self._sizes.__getitem__)

    def extent(self, axis: int) -> Int:
        return self.size(self.nest.extents[axis])

    def loops(
        self, point: Point, axes: Sequence[int], wanted: Term, ranges: Ranges = _WHOLE, end_block: Hook = None
    ) -> Iterator[Point]:
        """Loop over all of each axis, or over its range. What `wanted` needs is computed as far out as possible.

        The code of `end_block` runs after every BLOCK turns of the first loop.
        """
        if not axes:
            yield point
            return
        self.hoist(wanted, point, set())
        axis, *inner = axes
        start, stop = ranges.get(axis, (0, self.extent(axis)))
        if axis == self.nest.vector:
            pieces = self._pieces(start, stop, end_block)
            steps = (replace(point.at(axis, i), lanes=n, count=count) for i, n, count in pieces)
        elif end_block:
            steps = (point.at(axis, i) for i in self._turns(start, stop, 1, end_block))
        else:
            unroll = 1 if axis in ranges else self._unrolling(axes)
            steps = (point.at(axis, i) for i in self.f.loop(start, stop, unroll=unroll))
        for step in steps:
            yield from self.loops(step, inner, wanted, ranges)

    def _unrolling(self, axes: Sequence[int]) -> int:
        """The turns of these loops together, if they are few enough to be written out, and otherwise 1."""
        turns = product(self.nest.extents[axis] for axis in axes)
        if isinstance(turns, int) and 0 < turns <= UNROLLED and len(self.nest.formula.terms) < UNROLLED_TERMS:
            return turns
        return 1

    def _turns(self, start: Int, stop: Int, step: int, end_block: Hook) -> Iterator[Int]:
        if not end_block:
            yield from self.f.loop(start, stop, step)
            return
        for first in self.f.loop(start, stop, BLOCK * step):
            for _ in self.f.when(first > start):
                end_block()
            yield from self.f.loop(first, minimum(first + BLOCK * step, stop), step)

    def _pieces(self, start: Int, stop: Int, end_block: Hook) -> Iterator[tuple[Int, int, Int]]:
        """Loop along the vector axis: each vector's first index, its lanes, and how many of those exist."""
        whole = stop - (stop - start) % self.width
        for first in self._turns(start, whole, self.width, end_block):
            yield first, self.width, self.width
        if not (isinstance(stop, int) and isinstance(whole, int)):
            lanes = self.f.target.lanes
            for first in self.f.loop(whole, stop, lanes):
                yield first, lanes, stop - first
        elif whole < stop:
            yield whole, _lanes_for(stop - whole), stop - whole

    def hoist(self, term: Term, point: Point, seen: set[Term]) -> None:
        """Compute the parts of a term that need no further counter."""
        if term in seen or term in point.values or term in self._written:
            return
        seen.add(term)
        if term.axes <= point.counters.keys() and not isinstance(term, Store | Cumulative):
            self.value(term, point)
        elif not isinstance(term, Reduction) or self._has_elements(term) is True:
            for each in term.inputs:
                self.hoist(each, point, seen)

    def _has_elements(self, term: Reduction) -> Bool:
        """Nothing may be loaded for a reduction over no elements. The callers skip an empty row."""
        result: Bool = True
        if term.over != self.nest.row:
            for axis in term.over:
                result = (self.extent(axis) > 0) & result
        return result

    def compute(self, term: Term, point: Point) -> Value:
        """A kept term is stored in its first pass over the row, and loaded in the later ones."""
        if term not in self._rows:
            return super().compute(term, point)
        place = self._rows[term].at(point.counters[self.nest.row[0]])
        if term in self._written:
            return place.load(point.lanes)
        x = super().compute(term, point)
        place.store(x)
        return x

    def fetch(self, term: Term, point: Point) -> Value:
        match term:
            case SizeValue(size):
                return self.f.value(self.size(size))
            case Counter(axis):
                counter = self.f.value(point.counters[axis])
                return counter + self.f.const(range(point.lanes)) if axis == self.nest.vector else counter
            case Load():
                x = self._load(term, point)
                if term.dtype == "bool":
                    return x.to(BOOL)
                return widen(x) if term.dtype in ("f16", "bf16") else x
            case Reduction():
                return self._reduce(term, point)
        raise AssertionError(f"a {type(term).__name__} has no value in a nest")

    def existing(self, point: Point, x: Value, otherwise: float | Value) -> Value:
        """`x`, with another value in the lanes beyond the axis's end."""
        if x.lanes == 1 or known(point.count, point.lanes):
            return x
        return select(first_lanes(self.f, point.lanes, point.count), x, otherwise)

    def _view(self, term: ArrayAccess, point: Point, offset: Value | None) -> View:
        """The elements along the vector axis. An offset that differs by lane is left to `_lane_by_lane`."""
        dtype = U8 if term.dtype == "bool" else DTYPES[term.dtype]
        view = View(self._arrays[term.array], dtype, tuple(map(self.size, term.strides)))
        index = [point.counters[axis] if stride != 0 else 0 for axis, stride in enumerate(term.strides)]
        start = view.at(*index).pointer
        if offset is not None and offset.lanes == 1:
            start = View(start, dtype).at(offset).pointer
        stride = term.stride(self.nest.vector)
        if self.nest.vector in self.nest.parallel and stride == 1 and offset is None:
            self._prefetch(term, start, dtype.bytes, point.lanes)
        return View(start, dtype, (self.size(stride),))

    def _prefetch(self, term: ArrayAccess, start: Value, item_bytes: int, lanes: int) -> None:
        """Prefetch a vector that a long inner loop moves in large steps, as down a channels-last image."""
        axis = term.strided_axes[-1]
        stride = term.strides[axis]
        extent = self.nest.extents[axis]
        is_long = axis not in self.nest.parallel and (not isinstance(extent, int) or extent > 4 * AHEAD)
        if is_long and isinstance(stride, int) and abs(stride) * item_bytes >= FAR:
            for line in range(0, lanes * item_bytes, CACHE_LINE):
                prefetch(start + (AHEAD * stride * item_bytes + line), 2)

    def _lane_by_lane(self, view: View, point: Point, offset: Value) -> list[View]:
        """Each lane's place in a gather or a scatter. Lanes that do not exist get the first one's."""
        offset = self.existing(point, offset + self.f.const(range(point.lanes)) * view.strides[0], offset.lane(0))
        return [View(view.pointer, view.dtype).at(offset.lane(lane)) for lane in range(point.lanes)]

    def _load(self, term: Load, point: Point) -> Value:
        offset = self.value(term.offset, point) if term.offset else None
        view = self._view(term, point, offset)
        if offset is not None and offset.lanes > 1:
            return concatenate([lane.get() for lane in self._lane_by_lane(view, point, offset)])
        (stride,) = view.strides
        if known(stride, 0) or point.lanes == 1:
            return view.get()
        result = self.f.var(self.f.const(0, view.dtype, point.lanes))
        for is_dense in self.f.branch(equal(stride, 1)):
            result.value = replace(view, strides=(1 if is_dense else stride,)).load(point.lanes, point.count)
        return result.value

    def _store(self, term: Store, point: Point, x: Value) -> None:
        offset = self.value(term.offset, point) if term.offset else None
        view = self._view(term, point, offset)
        x = x.splat(point.lanes)
        match term.operand:
            case Apply("saturate", (unrounded,), "bf16"):
                x = narrow(self.value(unrounded, point).splat(point.lanes), view.dtype)
            case _:
                x = narrow_exactly(x, view.dtype) if term.dtype in ("f16", "bf16") else x.to(view.dtype)
        if offset is not None and offset.lanes > 1:
            for lane, place in enumerate(self._lane_by_lane(view, point, offset)):
                for _ in self.f.when(lane < point.count):
                    place.set(0, x.lane(lane))
            return
        for is_dense in self.f.branch(point.lanes == 1 or equal(view.strides[0], 1)):
            replace(view, strides=(1,) if is_dense else view.strides).store(x, point.count)

    def _reduce(self, term: Reduction, point: Point) -> Value:
        """Across the vector axis each width of vector has a total of its own, and the lanes are combined at last."""
        start = self.f.const(identity(term.function, term.dtype), functions.working_type(term.dtype))
        is_across = self.nest.vector in term.over
        own_lanes = point.lanes if self.nest.vector in term.axes else 1
        widths = self._widths() if is_across else []
        starts = {lanes: start.splat(lanes) for lanes in widths or [own_lanes]}
        point = replace(point, values=dict(point.values))  # what is computed under the condition is unknown after it
        totals: Mapping[int, Total]
        if self.is_long_sum(term):
            totals = sums = {lanes: LongSum(zero) for lanes, zero in starts.items()}
            places = self._in_blocks(point, term, sums.values())
        else:
            totals = {lanes: Total(term.function, first) for lanes, first in starts.items()}
            places = self.loops(point, term.over, term.operand)
        written: set[Term] = set()
        for _ in self.f.when(self._has_elements(term)):
            for inner in places:
                x = self.value(term.operand, inner)
                x = self.existing(inner, x.splat(inner.lanes), start) if is_across else x.splat(own_lanes)
                totals[x.lanes].include(x)
                written = inner.values.keys() & self._rows.keys()
        if term.over == self.nest.row:
            self._written |= written
        return across_lanes(term.function, totals.values()) if is_across else totals[own_lanes].value

    def is_long_sum(self, term: Reduction) -> bool:
        """A sum of floats drifts, unless it has few terms for each lane or is made in a wider type than theirs."""
        is_wider = term.dtype == "f64" and isinstance(term.operand, Apply) and term.operand.function == "cast"
        if term.function != "add" or not functions.working_type(term.dtype).is_float or is_wider:
            return False
        turns = 1
        for axis in term.over:
            extent = self.nest.extents[axis]
            if not isinstance(extent, int):
                return True
            turns *= ceil_div(extent, self.width) if axis == self.nest.vector else extent
        return turns > BLOCK

    def _in_blocks(self, point: Point, term: Reduction, sums: Collection[LongSum]) -> Iterator[Point]:
        """Loop over a long sum's axes. A block is one run of the innermost loop, or BLOCK of its turns."""

        def end_block() -> None:
            for each in sums:
                each.end_block()

        *outer_axes, axis = term.over
        for outer in self.loops(point, outer_axes, term.operand):
            if outer_axes:
                end_block()
            yield from self.loops(outer, [axis], term.operand, end_block=end_block)

    def _widths(self) -> list[int]:
        """The lanes of the vectors in a loop over all of the vector axis, widest first."""
        assert self.nest.vector is not None
        extent = self.nest.extents[self.nest.vector]
        if not isinstance(extent, int):
            return sorted({self.width, self.f.target.lanes}, reverse=True)
        whole, rest = divmod(extent, self.width)
        widths = {self.width} if whole else set()
        if rest:
            widths.add(_lanes_for(rest))
        return sorted(widths, reverse=True)

    def store_row(self, point: Point) -> None:
        """Run the formula's store for all of the row."""
        store = self.nest.formula.root
        assert isinstance(store, Store)
        self._written = set()
        if not isinstance(store.operand, Cumulative):
            for inner in self.loops(point, self.nest.row, store):
                self._store(store, inner, self.value(store.operand, inner))
            return
        scan = store.operand
        dtype = functions.working_type(scan.dtype)
        wide = F64 if (scan.function, dtype) == ("add", F32) else dtype  # so that a long running sum does not drift
        total = Total(scan.function, self.f.const(identity(scan.function, scan.dtype), wide, point.lanes))
        for inner in self.loops(point, self.nest.row, store):
            total.include(self.value(scan.operand, inner).to(wide))
            self._store(store, inner, total.value.to(dtype))


def _lanes_for(count: int) -> int:
    """The narrowest vector that holds so many elements."""
    return 1 << (count - 1).bit_length()
