"""One tile's sums over one block of k: the innermost loop, in its four kinds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kernelgen.dtypes import F32, S32, S64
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
from kernelgen.lang.tiles import Tiles
from kernelgen.ops.product.accumulators import Accumulator, Tile
from kernelgen.ops.product.formats import Panels
from kernelgen.ops.product.rows import RowTile, Run
from kernelgen.ops.product.sinks import Sink
from kernelgen.ops.product.staging import Notes
from kernelgen.ops.product.weights import Block, Columns, InPlace, Prefetcher, Weights
from kernelgen.schedules.arithmetic import TILE_ROWS
from kernelgen.schedules.product import Factors

AMX_SUMS, AMX_SRC, AMX_WEIGHTS = 0, 4, 6  # the first tile register of each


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
    is_last: Bool
    notes: Notes
    src_zero_point: Value | None
    words: int  # in a step
    unroll: int
    prefetcher: Prefetcher | None

    def run(self) -> None:
        kinds = {"tiles": self._on_amx, "along_k": self._along_k}
        kinds.get(self.factors.arithmetic.instruction, self._folded if self.factors.folds else self._in_registers)()

    @property
    def _height(self) -> int:
        assert isinstance(self.rows.height, int)
        return self.rows.height

    @property
    def _panels(self) -> Panels:
        assert isinstance(self.weights, Panels)
        return self.weights

    def _runs(self, rows: Sequence[Int] | None = None) -> Iterator[Run]:
        return self.rows.runs(rows or range(self._height), self.block.first, self.block.length)

    def _stretches(self, run: Run, size: int | None) -> Iterator[Run]:
        """A run in parts of that size, whose length is known at build time if all are whole."""
        if size is None:
            yield run
            return
        whole = self.factors.k is not None and self.factors.k % size == 0
        for offset in self.f.loop(0, run.length, size):
            yield run.part(offset, size if whole else minimum(run.length - offset, size))

    def _cells(self) -> list[list[View]]:
        lanes, rows = self.factors.arithmetic.lanes, (self._cell(i) for i in range(self._height))
        return [[row.at(vector * lanes) for vector in range(self.columns.vectors)] for row in rows]

    def _cell(self, i: Int) -> View:
        return self.sink.cell(self.rows, i, self.columns.first)

    def _finish_in_memory(self) -> None:
        for _ in self.f.when(self.is_last):
            self.sink.from_cells(self.rows, self.columns)

    def _multiply(self, acc: Accumulator, run: Run) -> None:
        """The innermost loop, over a run that lies within one section."""
        step = self.words * self.factors.arithmetic.depth
        read, rows = self.elements.reader(self.columns, run.k, run.entry), [row.at(run.start) for row in run.rows]
        done = (run.k - self.block.first) // step
        if self.prefetcher and self.factors.section and self.elements is self.weights:
            self._panels.prefetch_headers(self.columns, self.block, run.k)
        few = isinstance(run.length, int) and 0 < run.length <= 4 * step  # not worth a loop
        steps = ceil_div(round_up(run.length, self.factors.step), step)
        for i in self.f.loop(steps, unroll=4 if few and not self.factors.span else self.unroll):
            if self.prefetcher:
                self.prefetcher(done + i)
            if run.following:  # the hardware loses track of rows that are read in turns
                prefetch(run.following.at((run.start + i * step) * len(rows)).pointer)
            acc.multiply([row.at(i * step) for row in rows], lambda word, k=i * step: read(k, word), self.words)  # type: ignore[misc]

    def _in_registers(self) -> None:
        factors, lanes = self.factors, self.factors.arithmetic.lanes
        acc = Accumulator.of(self.f, factors.arithmetic, self._height, self.columns.vectors)
        for _ in self.f.when(self.resumes):
            acc.write([[cell.load(lanes) for cell in row] for row in self._cells()])
        if (factors.row_sums or factors.column_sums) and not factors.span:
            acc.add(self._corrections(self._runs(), self._height))
        for _ in self.f.when(self.is_last):
            self.sink.expect(self.rows, self.columns)
        by_span = factors.row_sums or self.elements is self.weights
        for run in self._runs():
            for span in self._stretches(run, factors.span if by_span else None):
                if factors.row_sums and factors.span:
                    acc.add(self._span_corrections(span))
                self._multiply(acc, span)
        for last in self.f.branch(self.is_last):
            (self.sink.from_registers if last else self.sink.keep)(self.rows, self.columns, acc.read())

    def _folded(self) -> None:
        """Each span is summed in integer registers, then scaled and added to f32 totals in the cells."""
        f, factors, lanes, cells = self.f, self.factors, self.factors.arithmetic.lanes, self._cells()
        for resumed in f.branch(self.resumes):
            for cell in () if resumed else (cell for row in cells for cell in row):
                cell.store(f.const(0, F32, lanes))
        for span in (span for run in self._runs() for span in self._stretches(run, factors.span)):
            acc = Accumulator.of(f, factors.arithmetic, self._height, self.columns.vectors)
            if factors.row_sums:
                acc.write(self._span_corrections(span))
            self._multiply(acc, span)
            forget_memory(f)
            grouped = factors.weights.scale == "group"
            scales = [widen(x) for x in self._panels.header("scale", self.columns, span.k)] if grouped else None
            for row, sums, row_cells in zip(span.rows, acc.read(), cells, strict=True):
                step = self.notes.scale(row, span.start).get() if factors.src.quantize else f.value(1.0)
                for v, (x, cell) in enumerate(zip(sums, row_cells, strict=True)):
                    cell.store(fma(x.to(F32), step * scales[v] if scales else step, cell.load(lanes)))
        self._finish_in_memory()

    # Byte instructions have no room to subtract zero points, so the sums are corrected instead:
    # Σ(a − za)(b − zb) = Σab − zb Σa − za Σ(b − zb). Staged rows note −Σa, and headers hold Σ(b − zb).

    def _span_corrections(self, span: Run) -> Tile:
        zero_points = self._panels.zero_points(self.columns, span.k)
        sums = [self.notes.negated_sum(row, span.start).get() for row in span.rows]
        return [[zero_point * total for zero_point in zero_points] for total in sums]

    def _corrections(self, runs: Iterator[Run], height: int) -> Tile:
        """Where the zero points hold for all of k. A row's or a section's whole sum counts in the run that opens it."""
        f, factors, panels = self.f, self.factors, self._panels
        by_row = [f.var(f.const(0, S32)) for _ in range(height)]
        by_column = [f.var(f.const(0, S32, factors.arithmetic.lanes)) for _ in range(self.columns.vectors)]
        for run in runs:
            for _ in f.when(factors.row_sums and equal(run.start, 0)):
                for total, row in zip(by_row, run.rows, strict=True):
                    total.value += self.notes.negated_sum(row, 0).get()
            for k in self._sections_opened(run) if factors.column_sums else ():
                for total, x in zip(by_column, panels.of_entry(run.entry).header("sum", self.columns, k), strict=True):
                    total.value += x
        columns = [x.value if self.src_zero_point is None else x.value * -self.src_zero_point for x in by_column]
        if not factors.row_sums:
            return [columns] * height
        zero_points = panels.zero_points(self.columns, panels.first)
        return [[z * total.value + x for z, x in zip(zero_points, columns, strict=True)] for total in by_row]

    def _sections_opened(self, run: Run) -> Iterator[Int]:
        panels, section = self._panels, self._panels.format.section
        if section is None:
            return (run.k for _ in self.f.when(equal(run.k, panels.first)))
        return self.f.loop(panels.first + round_up(run.k - panels.first, section), run.k + run.length, section)

    def _on_amx(self) -> None:
        """Up to 32 rows by 32 columns, in four tile registers. The cells and the staged rows have room for all 32."""
        f, factors, arithmetic, elements = self.f, self.factors, self.factors.arithmetic, self.elements
        lanes, vectors, tiles = arithmetic.lanes, range(self.columns.vectors), Tiles(f)
        assert isinstance(elements, Panels)
        for i in f.loop(self.rows.height):
            row = [self._cell(i).at(v * lanes) for v in vectors]
            for resumed in f.branch(self.resumes):
                for cell in () if resumed else row:
                    cell.store(f.const(0, factors.total, lanes))
            if factors.row_sums or factors.column_sums:
                for cell, correction in zip(row, self._corrections(self._runs([i]), 1)[0], strict=True):
                    cell.store(cell.load(lanes) + correction)

        def sixteen(first: View, second: View) -> View:
            stride = (second.pointer.to(S64) - first.pointer.to(S64)) // first.dtype.bytes
            return replace(first, strides=(stride, 1))

        sums = sixteen(self._cell(0), self._cell(1))
        for both in f.branch(self.rows.height > TILE_ROWS):
            cells = {(i, v): sums.at(i * TILE_ROWS, v * lanes) for i in range(1 + both) for v in vectors}
            for (i, v), cell in cells.items():
                tiles.load(AMX_SUMS + 2 * i + v, cell)
            for run in self._runs([0, 1]):
                src = sixteen(*run.rows).at(0, run.start)
                for k in f.loop(0, round_up(run.length, factors.step), factors.step):
                    for v in vectors:
                        words = View(elements.row(self.columns, run.k + k, v), S32, (elements.format.width, 1))
                        tiles.load(AMX_WEIGHTS + v, words)
                    for i, v in cells:
                        if v == 0:
                            tiles.load(AMX_SRC + i, src.at(i * TILE_ROWS, k))
                        tiles.multiply(AMX_SUMS + 2 * i + v, AMX_SRC + i, AMX_WEIGHTS + v, arithmetic.a, arithmetic.b)
            for (i, v), cell in cells.items():
                tiles.store(AMX_SUMS + 2 * i + v, cell)
        self._finish_in_memory()

    def _along_k(self) -> None:
        """For a few rows by weights that are contiguous along k: each sum fills a vector, which is reduced at last."""
        f, lanes, columns = self.f, self.factors.arithmetic.lanes, self.columns
        assert isinstance(self.weights, InPlace)
        totals = [[f.var(f.const(0, F32, lanes)) for _ in range(columns.vectors)] for _ in range(self._height)]
        for run in self._runs():
            matrix = self.weights.matrix(run.entry).at(run.k, columns.first).T
            sides = (
                [row.at(run.start) for row in run.rows],
                [matrix[minimum(j, columns.count - 1)] for j in range(columns.vectors)],
            )
            for k, count in f.pieces(0, run.length, lanes):
                # Where the other axis has one element, a transposed array is contiguous along k too.
                a, b = ([widen(replace(x, strides=(1,)).at(k).load(lanes, count)) for x in side] for side in sides)
                for x, row in zip(a, totals, strict=True):
                    for y, total in zip(b, row, strict=True):
                        total.value = fma(x, y, total.value)
        for i, row in enumerate(totals):
            for j, total in enumerate(row):
                self._cell(i).set(j, reduce(total.value))
        self._finish_in_memory()
