"""One tile's sums over one block of k: the innermost loop, in its three kinds of vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from kernelgen.hardware.dtypes import F32, S32
from kernelgen.lang import (
    Bool,
    Function,
    Int,
    Value,
    View,
    ceil_div,
    equal,
    fma,
    forget_memory,
    minimum,
    prefetch,
    reduce,
    round_up,
    widen,
)
from kernelgen.ops.product.accumulators import Accumulator, Tile
from kernelgen.ops.product.formats import Panels
from kernelgen.ops.product.prefetching import ByCompany, ReadAhead
from kernelgen.ops.product.rows import RowTile, Run, stretches
from kernelgen.ops.product.sinks import Sink
from kernelgen.ops.product.staging import Notes
from kernelgen.ops.product.weights import Block, Columns, InPlace, Prefetcher, Weights
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.product import Factors

# Beyond so many terms, a float sum grows by whole blocks. Added one by one, equal terms would all round the same way.
LONG_SUM = 4096
FEW_STEPS = 4  # a run of so few is not worth a loop
LOW_ROWS = 2  # a tile of so few has such short steps that a test in each would slow it by up to a tenth


@dataclass(frozen=True)
class TileJob:
    f: Function
    factors: Factors
    rows: RowTile
    columns: Columns
    block: Block
    weights: Weights  # with the headers, if there are any
    elements: Weights  # the same, or their expanded copy
    sink: Sink
    resumes: Bool  # whether the sink's cells hold sums to go on from
    is_late: Bool  # whether the block begins beyond `LONG_SUM`, so that it is summed from 0 and then added to the cells
    is_last: Bool
    notes: Notes
    src_zero_point: Value | None
    words: int  # in a step
    unroll: int
    prefetcher: Prefetcher | ByCompany | None

    def run(self) -> None:
        if self.factors.arithmetic.instruction == "along_k":
            self._along_k()
        elif self.factors.folds:
            self._folded()
        else:
            self._in_registers()

    @property
    def _height(self) -> int:
        assert isinstance(self.rows.height, int)
        return self.rows.height

    @property
    def _panels(self) -> Panels:
        assert isinstance(self.weights, Panels)
        return self.weights

    def runs(self, rows: Sequence[Int] | None = None) -> Iterator[Run]:
        return self.rows.runs(rows or range(self._height), self.block.first, self.block.length)

    def spans(self, rows: Sequence[Int] | None = None) -> Iterator[Run]:
        for run in self.runs(rows):
            for offset, length in stretches(self.f, run.length, self.factors.span, self.factors.has_whole_spans):
                yield run.part(offset, length)

    def _cells(self) -> list[list[View]]:
        lanes = self.factors.arithmetic.lanes
        rows = (self.cell(i) for i in range(self._height))
        return [[row.at(vector * lanes) for vector in range(self.columns.vectors)] for row in rows]

    def _waiting_sums(self) -> Tile:
        return [[cell.load(self.factors.arithmetic.lanes) for cell in row] for row in self._cells()]

    def cell(self, i: Int) -> View:
        return self.sink.cell(self.rows, i, self.columns.first)

    def _finish_in_memory(self) -> None:
        for _ in self.f.when(self.is_last):
            self.sink.from_cells(self.rows, self.columns)

    def _multiply(self, acc: Accumulator, run: Run) -> None:
        """The innermost loop, over a run that lies within one section."""
        step = self.words * self.factors.arithmetic.depth
        read = self.elements.reader(self.columns, run.k, run.entry)
        rows = [row.at(run.start) for row in run.rows]
        done = (run.k - self.block.first) // step
        if self.prefetcher and self.factors.section and self.elements is self.weights:
            self._panels.prefetch_headers(self.columns, self.block, run.k)
        steps = ceil_div(round_up(run.length, self.factors.step), step)
        for i, prefetcher in self._steps(done, steps):
            if prefetcher:
                prefetcher(done + i)
            if run.following:  # the hardware loses track of rows that are read in turns
                prefetch(run.following.at((run.start + i * step) * len(rows)).pointer)
            acc.multiply([row.at(i * step) for row in rows], partial(read, i * step), self.words)

    def _steps(self, done: Int, steps: Int) -> Iterator[tuple[Int, Prefetcher | None]]:
        """The loop over a run's steps, which follow `done` others in the block. Yields each with its prefetcher."""
        is_low = self._height <= LOW_ROWS
        if isinstance(self.prefetcher, ByCompany):
            for has_company in self.f.branch(self.prefetcher.has_company):
                chosen = self.prefetcher.together if has_company else self.prefetcher.alone
                yield from replace(self, prefetcher=chosen)._steps(done, steps)
        elif isinstance(steps, int) and steps <= FEW_STEPS and not self.factors.span:
            yield from ((i, self.prefetcher) for i in range(steps))
        elif is_low and isinstance(self.prefetcher, ReadAhead):
            for begin, end, prefetcher in self.prefetcher.split(done, steps):
                yield from ((i, prefetcher) for i in self.f.loop(begin, end))
        else:
            yield from ((i, self.prefetcher) for i in self.f.loop(steps, unroll=1 if is_low else self.unroll))

    def _in_registers(self) -> None:
        factors = self.factors
        acc = Accumulator.of(self.f, factors.arithmetic, self._height, self.columns.vectors)
        for _ in self.f.when(self.resumes):
            for _ in self.f.when(equal(self.is_late, False)):
                acc.write(self._waiting_sums())
        if (factors.row_sums or factors.column_sums) and not factors.span:
            acc.add(self._corrections())
        for _ in self.f.when(self.is_last):
            self.sink.expect(self.rows, self.columns)
        by_span = factors.row_sums or self.elements is self.weights
        for run in self.spans() if by_span else self.runs():
            if factors.row_sums and factors.span:
                acc.add(self._span_corrections(run))
            self._multiply(acc, run)
        for _ in self.f.when(self.is_late):
            acc.add(self._waiting_sums())
        self._hand_over(acc.read())

    def _hand_over(self, sums: Tile) -> None:
        for last in self.f.branch(self.is_last):
            if last:
                self.sink.from_registers(self.rows, self.columns, sums)
            else:
                self.sink.keep(self.rows, self.columns, sums)

    def _folded(self) -> None:
        """Each span is summed in integer registers, then scaled and added to f32 totals in the cells."""
        f = self.f
        lanes = self.factors.arithmetic.lanes
        length = self.block.length
        is_one_span = isinstance(length, int) and length <= (self.factors.span or 0)
        if self.factors.scales_spans and is_one_span and self.resumes is False:
            self._one_span()
            return
        cells = self._cells()
        for resumed in f.branch(self.resumes):
            if not resumed:
                for cell in chain(*cells):
                    cell.store(f.const(0, F32, lanes))
        for _ in f.when(self.is_last if self.factors.scales_spans else False):
            self.sink.expect(self.rows, self.columns)
        for span in self.spans():
            for (x, factor), cell in zip(self._span_sums(span), chain(*cells), strict=True):
                cell.store(fma(x, factor, cell.load(lanes)))
        self._finish_in_memory()

    def _one_span(self) -> None:
        """A sum that begins with a block of one span needs no totals in memory."""
        vectors = self.columns.vectors
        totals = Accumulator(self.f, Arithmetic(self.factors.arithmetic.lanes), self._height, vectors)
        for _ in self.f.when(self.is_last):
            self.sink.expect(self.rows, self.columns)
        for run in self.runs():
            sums = [x * factor for x, factor in self._span_sums(run)]
            totals.write([sums[i : i + vectors] for i in range(0, len(sums), vectors)])
        self._hand_over(totals.read())

    def _span_sums(self, span: Run) -> Iterator[tuple[Value, Value]]:
        """Multiplies a span. Yields each vector of sums as f32, row by row, with the factor that it still lacks."""
        factors = self.factors
        acc = Accumulator.of(self.f, factors.arithmetic, self._height, self.columns.vectors)
        if factors.row_sums:
            acc.write(self._span_corrections(span))
        self._multiply(acc, span)
        forget_memory(self.f)
        scales = self.column_scales(span.k)
        for row, sums in zip(span.rows, acc.read(), strict=True):
            step = self.notes.scale(row, span.start).get() if factors.rounds_rows else self.f.value(1.0)
            for x, scale in zip(sums, scales, strict=True):  # the two scales of rounded floats could underflow together
                yield (x.to(F32) * scale, step) if factors.scales_spans else (x.to(F32), step * scale)

    def column_scales(self, k: Int) -> Sequence[Value | float]:
        """The scales of each vector of columns, in the section that holds row `k`."""
        if self.factors.scales_spans or self.factors.weights.scale == "group":
            return [widen(x) for x in self._panels.header("scale", self.columns, k)]
        return [1.0] * self.columns.vectors

    # Byte instructions have no room to subtract zero points, so the sums are corrected instead:
    # Σ(a − za)(b − zb) = Σab − zb Σa − za Σ(b − zb). Staged rows note −Σa, and headers hold Σ(b − zb).

    def _span_corrections(self, span: Run) -> Tile:
        zero_points = self._panels.zero_points(self.columns, span.k)
        sums = [self.notes.negated_sum(row, span.start).get() for row in span.rows]
        return [[zero_point * total for zero_point in zero_points] for total in sums]

    def _corrections(self) -> Tile:
        """The share of zero points that hold for all of k. A row's or a section's sum counts in its first run."""
        shares = self.column_shares(self.runs([0]))
        if not self.factors.row_sums:
            return [shares] * self._height
        pairs = list(zip(self.weights_zero_points(), shares, strict=True))
        return [[z * total + x for z, x in pairs] for total in self.row_totals(self.runs(), self._height)]

    def weights_zero_points(self) -> list[Value]:
        return self._panels.zero_points(self.columns, self._panels.first)

    def row_totals(self, runs: Iterator[Run], height: int) -> list[Value]:
        """−Σa for each row, counted in the run that starts it."""
        totals = [self.f.var(self.f.const(0, S32)) for _ in range(height)]
        for run in runs:
            for _ in self.f.when(equal(run.start, 0)):
                for total, row in zip(totals, run.rows, strict=True):
                    total.value += self.notes.negated_sum(row, 0).get()
        return [total.value for total in totals]

    def column_shares(self, runs: Iterator[Run]) -> list[Value]:
        """−za Σ(b − zb) for each vector, over the sections that begin in these runs."""
        zero = self.f.const(0, S32, self.factors.arithmetic.lanes)
        totals = [self.f.var(zero) for _ in range(self.columns.vectors)]
        if self.factors.column_sums:
            for run in runs:
                for k in self._sections_opened(run):
                    sums = self._panels.of_entry(run.entry).header("sum", self.columns, k)
                    for total, x in zip(totals, sums, strict=True):
                        total.value += x
        return [x.value if self.src_zero_point is None else x.value * -self.src_zero_point for x in totals]

    def _sections_opened(self, run: Run) -> Iterator[Int]:
        panels = self._panels
        section = panels.format.section
        if section is None:
            return (run.k for _ in self.f.when(equal(run.k, panels.first)))
        return self.f.loop(panels.first + round_up(run.k - panels.first, section), run.k + run.length, section)

    def _along_k(self) -> None:
        """Dot products with weights that are contiguous along k. Each sum fills a vector, and is reduced at the end."""
        zeros = partial(Accumulator, self.f, self.factors.arithmetic, self._height, self.columns.vectors)
        totals = zeros()
        for run in self.runs():
            if (self.factors.k or 2**31) <= LONG_SUM:
                totals.write(self._dots(run, totals.read()))
                continue
            for offset, length in stretches(self.f, run.length, LONG_SUM):
                totals.add(self._dots(run.part(offset, length), zeros().read()))
        for i, row in enumerate(totals.read()):
            for j, total in enumerate(row):
                self.cell(i).set(j, reduce(total))
        self._finish_in_memory()

    def _dots(self, run: Run, start: Tile) -> Tile:
        """Adds a run's products, lane by lane, to these vectors."""
        lanes = self.factors.arithmetic.lanes
        assert isinstance(self.weights, InPlace)
        totals = [[self.f.var(x) for x in row] for row in start]
        matrix = self.weights.matrix(run.entry).at(run.k, self.columns.first).T
        rows = [row.at(run.start) for row in run.rows]
        columns = [matrix[minimum(j, self.columns.count - 1)] for j in range(self.columns.vectors)]
        for k, count in self.f.pieces(0, run.length, lanes):
            # Where the other axis has one element, a transposed array is contiguous along k too.
            a = [widen(replace(x, strides=(1,)).at(k).load(lanes, count)) for x in rows]
            b = [widen(replace(x, strides=(1,)).at(k).load(lanes, count)) for x in columns]
            for x, row in zip(a, totals, strict=True):
                for y, total in zip(b, row, strict=True):
                    total.value = fma(x, y, total.value)
        return [[total.value for total in row] for row in totals]
