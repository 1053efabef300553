"""A tile of up to 32 rows by 32 columns on AMX, whose sums are in four tile registers.

A tile of rows stays in L1 while the weights stream past it from L2. The vector units would be idle meanwhile, so they
take the last tile's sums through the epilogue, a few rows at each step. Sums of rounded floats are scaled on that way
too, after each span.

16-bit integers are split into bytes. Their low and high halves take the places of the two halves of the rows and of
the columns, so the four registers hold four parts of 16 by 16 sums.
"""

from dataclasses import dataclass, replace

from kernelgen.hardware.dtypes import F32, POINTER, S8, S32, S64, U8
from kernelgen.lang import Function, Int, Value, View, fma, maximum, minimum, round_up
from kernelgen.lang.tiles import Tiles
from kernelgen.ops.product.formats import Panels
from kernelgen.ops.product.rows import RowTile, Run
from kernelgen.ops.product.sinks import Flush
from kernelgen.ops.product.tiles import TileJob
from kernelgen.ops.product.weights import Columns
from kernelgen.schedules.arithmetic import TILE_ROWS, Arithmetic
from kernelgen.schedules.product import Factors

SUMS, SRC, WEIGHTS = 0, 4, 6  # the first tile register of each
SIDE = 2 * TILE_ROWS
ROWS_A_STEP = 4  # of the backlog. A step hides about 64 float instructions


def registers(f: Function, height: Int, arithmetic: Arithmetic) -> Tiles:
    """Configures the registers for a tile of so many rows, so that none beyond it is read or written."""
    upper = minimum(height, TILE_ROWS)
    lower = upper if arithmetic.splits else maximum(height - TILE_ROWS, 1)
    return Tiles(f, [upper, upper, lower, lower, upper, lower, TILE_ROWS, TILE_ROWS])


class Backlog:
    """The finished sums of one tile, on their way to the sink."""

    def __init__(self, f: Function, factors: Factors, flush: Flush | None) -> None:
        self._f = f
        self._flush = flush
        self.sums = View(f.stack(4 * SIDE * SIDE), factors.total, (SIDE, 1))
        self._top, self._height, self._done, self._left, self._width = (f.var(0) for _ in range(5))

    @staticmethod
    def of(f: Function, factors: Factors, flush: Flush | None) -> "Backlog | None":
        """None if the tile registers can go straight to the cells, which are the result."""
        if factors.folds:
            return SpanBacklog(f, factors, flush)
        return Backlog(f, factors, flush) if flush else None

    def hold(self, rows: RowTile, columns: Columns) -> None:
        self._top.value = rows.row(0)
        self._height.value = rows.height
        self._done.value = 0
        self._left.value = columns.first
        self._width.value = columns.count

    def work_off(self, most: int = SIDE) -> None:
        done = self._done.value
        count = minimum(self._height.value - done, most)
        for _ in self._f.when(count > 0):
            self._pass_on(done, count)
            self._done.value = done + count

    def _pass_on(self, first: Value, count: Value) -> None:
        assert self._flush
        self._flush(self._top.value + first, count, self._left.value, self._width.value, self.sums.at(first))


class _KeptMatrix:
    """A view of rows that outlives the loop in which it was made."""

    def __init__(self, f: Function) -> None:
        self._pointer = f.var(f.const(0, POINTER))
        self._stride = f.var(0)

    def keep(self, view: View) -> None:
        self._pointer.value = view.pointer
        self._stride.value = view.strides[0]

    @property
    def view(self) -> View:
        return View(self._pointer.value, F32, (self._stride.value, 1))


class SpanBacklog(Backlog):
    """The integer sums of one span. They are scaled and added to their cells, or after the last span to the sink."""

    def __init__(self, f: Function, factors: Factors, flush: Flush | None) -> None:
        super().__init__(f, factors, flush)
        self._splits = factors.arithmetic.splits
        self._column_scales = View(f.stack(4 * SIDE), F32)
        self._row_scales = _KeptMatrix(f)
        self._cells = _KeptMatrix(f)
        self._resumes = f.var(False)
        self._finishes = f.var(False)

    def hold_span(self, job: TileJob, span: Run, cells: View) -> None:
        self.hold(job.rows, job.columns)
        for v, scales in enumerate(job.column_scales(span.k)):
            self._column_scales.at(v * TILE_ROWS).store(self._f.value(scales))
        self._row_scales.keep(_rows_from(*(job.notes.scale(row, span.start) for row in span.rows)))
        self._cells.keep(cells)
        block = job.block
        self._resumes.value = job.resumes | (span.k > block.first)
        self._finishes.value = job.is_last & (span.k + span.length >= block.first + block.length)

    def _pass_on(self, first: Value, count: Value) -> None:
        for finishes in self._f.branch(self._flush is not None and self._finishes.value):
            self._scale(first, count, self.sums if finishes else self._cells.view)
            if finishes:
                super()._pass_on(first, count)

    def _sum(self, place: View) -> Value:
        def part(i: int, j: int) -> Value:
            return place.at(i * TILE_ROWS, j * TILE_ROWS).load(TILE_ROWS).bitcast(S32)

        if not self._splits:
            return part(0, 0).to(F32)
        return fma(fma(part(1, 1).to(F32), 256, (part(0, 1) + part(1, 0)).to(F32)), 256, part(0, 0).to(F32))

    def _scale(self, first: Value, count: Value, into: View) -> None:
        f = self._f
        for j in f.loop(0, self._width.value, TILE_ROWS):
            scales = self._column_scales.at(j).load(TILE_ROWS)
            for resumes in f.branch(self._resumes.value):
                for i in f.loop(first, first + count):
                    x = self._sum(self.sums.at(i, j)) * scales
                    step = self._row_scales.view.get(i)
                    total = fma(x, step, self._cells.view.at(i, j).load(TILE_ROWS)) if resumes else x * step
                    into.at(i, j).store(total)


@dataclass(frozen=True)
class AmxJob:
    job: TileJob
    tiles: Tiles
    backlog: Backlog | None

    def run(self) -> None:
        job = self.job
        f = job.f
        backlog = self.backlog
        cells = _rows_from(job.cell(0), job.cell(1))
        for _ in f.when(job.is_last):
            job.sink.expect(job.rows, job.columns)
        splits = job.factors.arithmetic.splits
        vectors = 2 if splits else job.columns.vectors
        for both in f.branch(splits or job.rows.height > TILE_ROWS):
            halves = (0, 1) if both else (0,)
            places = {SUMS + 2 * i + v: (i, v) for i in halves for v in range(vectors)}
            if isinstance(backlog, SpanBacklog):
                self._span_by_span(places, cells, backlog)
                continue
            self._begin(places, cells)
            for run in job.runs([0, 1]):
                self._multiply(places, run)
            if backlog:
                backlog.work_off()
            for last in f.branch(backlog is not None and job.is_last):
                self._store(places, backlog.sums if backlog and last else cells)
                if backlog and last:
                    backlog.hold(job.rows, job.columns)

    def _span_by_span(self, places: dict[int, tuple[int, int]], cells: View, backlog: SpanBacklog) -> None:
        """The runs must leave out no part of the block, since a span's place there says if it is the first or last."""
        job = self.job
        for _ in job.f.when(job.factors.k is None and job.block.length < 1):  # an empty sum has no span
            for i in job.f.loop(job.rows.height):
                cells[i].store(job.f.const(0, F32, job.columns.vectors * TILE_ROWS))
            job.sink.from_cells(job.rows, job.columns)
        for span in job.spans([0, 1]):
            for register in places:
                self.tiles.clear(register)
            self._multiply(places, span)
            backlog.work_off()
            self._store(places, backlog.sums)
            backlog.hold_span(job, span, cells)

    def _store(self, places: dict[int, tuple[int, int]], sums: View) -> None:
        for register, (i, v) in places.items():
            self.tiles.store(register, sums.at(i * TILE_ROWS, v * TILE_ROWS))

    def _begin(self, places: dict[int, tuple[int, int]], cells: View) -> None:
        """Sums begin at 0 or at their cells' values, plus the zero points' share."""
        job = self.job
        f = job.f
        factors = job.factors
        shares = job.column_shares(job.runs([0])) if factors.row_sums or factors.column_sums else None
        for resumed in f.branch(job.resumes):
            sums: View | None = cells if resumed else None
            if shares and (resumed or factors.row_sums):
                sums = View(f.stack(4 * SIDE * SIDE), S32, (SIDE, 1))
                zero_points = job.weights_zero_points()
                for i in f.loop(job.rows.height):
                    total = job.row_totals(job.runs([i]), 1)[0] if factors.row_sums else 0
                    for v, (x, z) in enumerate(zip(shares, zero_points, strict=True)):
                        if resumed:
                            x += cells.at(i, v * x.lanes).load(x.lanes)
                        sums.at(i, v * x.lanes).store(z * total + x if factors.row_sums else x)
            elif shares:
                sums = View(f.stack(4 * SIDE), S32, (0, 1))
                for v, x in enumerate(shares):
                    sums.at(0, v * x.lanes).store(x)
            for register, (i, v) in places.items():
                if sums:
                    self.tiles.load(register, sums.at(i * TILE_ROWS, v * TILE_ROWS))
                else:
                    self.tiles.clear(register)

    def _multiply(self, places: dict[int, tuple[int, int]], run: Run) -> None:
        job = self.job
        tiles = self.tiles
        step = job.factors.step
        assert isinstance(job.elements, Panels)
        arithmetic = job.factors.arithmetic
        is_long = (job.factors.k or 2**31) > step
        src = _rows_from(*run.rows).at(0, run.start)
        weights = job.elements.of_entry(run.entry)
        for k in job.f.loop(0, round_up(run.length, step), step):
            for register, (i, v) in places.items():
                if arithmetic.splits:
                    rows = src.at(0, k + i * step // 2)
                    words = weights.row(job.columns, run.k + k + v * step // 2, 0)
                    types = (U8, S8)[i], (U8, S8)[v]
                else:
                    rows = src.at(i * TILE_ROWS, k)
                    words = weights.row(job.columns, run.k + k, v)
                    types = arithmetic.a, arithmetic.b
                if v == 0:
                    tiles.load(SRC + i, rows)
                if i == 0:
                    tiles.load(WEIGHTS + v, View(words, S32, (weights.format.width, 1)), once=True)
                tiles.multiply(register, SRC + i, WEIGHTS + v, *types)
            if callable(job.prefetcher):
                job.prefetcher((run.k + k - job.block.first) // step)
            if self.backlog and is_long:
                self.backlog.work_off(ROWS_A_STEP)


def _rows_from(first: View, second: View) -> View:
    """The matrix that has these first two rows."""
    stride = (second.pointer.to(S64) - first.pointer.to(S64)) // first.dtype.bytes
    return replace(first, strides=(stride, 1))
