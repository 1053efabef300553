"""Where a product's sums go."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from kernelgen.lang import Function, Int, Value, View, known
from kernelgen.ops.output import Output
from kernelgen.ops.product.accumulators import Tile
from kernelgen.ops.product.rows import RowTile
from kernelgen.ops.product.weights import Columns, Region
from kernelgen.ops.program import Arguments
from kernelgen.schedules.product import Blocking, Factors
from kernelgen.schedules.tile import PER_CYCLE

MEMORY_CYCLES = 1000  # how long before its use a line is asked for
INLINE_INSTRUCTIONS = 280  # an epilogue within this, for a whole tile, runs on the registers

Flush = Callable[[Int, Int, Int, Int, View], None]  # takes a first row, rows, a first column, columns, and their sums


@dataclass(frozen=True)
class Sink:
    """Each sum has a *cell* in memory, where it waits between blocks of k. Cells are written in whole vectors."""

    cells: View  # by row and column of the result

    @property
    def f(self) -> Function:
        return self.cells.pointer.f

    @property
    def flush(self) -> Flush | None:
        """The function that takes finished sums from anywhere in memory. None if they must end in their cells."""
        return None

    def cell(self, rows: RowTile, i: Int, column: Int) -> View:
        return self.cells[rows.row(i)].at(column)

    def keep(self, rows: RowTile, columns: Columns, sums: Tile) -> None:
        for i, row in enumerate(sums):
            cell = self.cell(rows, i, columns.first)
            for v, x in enumerate(row):
                cell.at(v * x.lanes).store(x)

    def expect(self, rows: RowTile, columns: Columns) -> None:
        """Is called when a tile begins its last block of k, so that the sink can prefetch."""

    def from_registers(self, rows: RowTile, columns: Columns, sums: Tile) -> None:
        """Takes a tile's finished sums."""
        self.keep(rows, columns, sums)
        self.from_cells(rows, columns)

    def from_cells(self, rows: RowTile, columns: Columns) -> None:
        """Takes a tile's finished sums from their cells."""


@dataclass(frozen=True)
class Scratch(Sink):
    """The cells are the result."""

    finish: Callable[[Int, Value], Value] | None = None  # maps a finished vector, given its first column

    def from_registers(self, rows: RowTile, columns: Columns, sums: Tile) -> None:
        if finish := self.finish:
            sums = [[finish(columns.first + v * x.lanes, x) for v, x in enumerate(row)] for row in sums]
        self.keep(rows, columns, sums)

    def from_cells(self, rows: RowTile, columns: Columns) -> None:
        if not self.finish:
            return
        lanes = self.f.target.lanes
        for i in self.f.loop(rows.height):
            for v in self.f.loop(columns.vectors):
                cell = self.cell(rows, i, columns.first + v * lanes)
                cell.store(self.finish(columns.first + v * lanes, cell.load(lanes)))


@dataclass(frozen=True)
class Destination:
    """Takes the sums of regions through an `Output`: tile by tile where it can, and else once a region is done."""

    output: Output
    factors: Factors
    blocking: Blocking
    several_passes: bool  # whether sums wait for a later block of k
    fixed_heights: bool  # whether tiles have few heights, so that each is worth its own copy of the epilogue
    prefetches: bool = False  # whether dst, and the arguments of its shape, are too large to be in L2

    @property
    def _waits(self) -> bool:
        return not self.output.takes_tiles or self.factors.arithmetic.instruction == "along_k"

    @property
    def holds_region(self) -> bool:
        """Whether each row of a region has cells of its own. Otherwise all tiles use the same ones."""
        return self.several_passes or self._waits

    def scratch_bytes(self, rows: Int) -> Int:
        """The size of the cells for regions of at most so many rows, which are whole tiles."""
        return self.output.sums_bytes(rows if self.holds_region else self.blocking.rows, self.blocking.block_n)

    @contextmanager
    def sink(self, args: Arguments, entry: Int, region: Region, scratch: Value, shift: Int = 0) -> Iterator[Sink]:
        """`shift` is the column of dst that the product's first one goes to."""
        sums = View(scratch, self.factors.total, (self.blocking.block_n, 1))
        cells = sums.at(-region.top if self.holds_region else 0, -region.left)
        yield Scratch(cells) if self._waits else _Stored(cells, self, args, entry, shift)
        if self._waits:
            rows = region.bottom - region.top
            columns = region.right - region.left
            self.output.flush(args, entry, region.top, rows, shift + region.left, columns, sums)


@dataclass(frozen=True)
class _Stored(Sink):
    to: Destination
    args: Arguments
    entry: Int
    shift: Int

    @property
    def flush(self) -> Flush:
        def flush(top: Int, rows: Int, left: Int, columns: Int, sums: View) -> None:
            self.to.output.flush(self.args, self.entry, top, rows, self.shift + left, columns, sums)

        return flush

    def cell(self, rows: RowTile, i: Int, column: Int) -> View:
        return self.cells[rows.row(i) if self.to.holds_region else i].at(column)

    def expect(self, rows: RowTile, columns: Columns) -> None:
        """Prefetches dst. A tile that is over before a line could arrive asks for those of a later tile."""
        to = self.to
        if not (to.prefetches and isinstance(columns.count, int)):
            return
        if to.output.in_memory:  # its sums leave a tile later, so it asks for its own lines
            if to.output.epilogue.dtype.bits != 32:  # it would ask for each line many times
                return
            for i in self.f.loop(rows.height):
                to.output.prefetch(self.args, self.entry, [rows.row(i)], self.shift + columns.first, columns.count)
        elif known(rows.height, to.blocking.rows):
            words = min(to.blocking.block_k, to.factors.k or 2**31) // to.factors.arithmetic.depth
            row_cycles = max(words * to.blocking.block_n // to.factors.arithmetic.lanes // PER_CYCLE, 8)
            ahead = MEMORY_CYCLES // (row_cycles * to.blocking.rows) * to.blocking.rows
            places = [rows.row(i) + ahead for i in range(to.blocking.rows)]
            to.output.prefetch(self.args, self.entry, places, self.shift + columns.first, columns.count)

    def from_registers(self, rows: RowTile, columns: Columns, sums: Tile) -> None:
        """A light epilogue is repeated for the common tiles. All others share one copy, which reads the cells."""
        to = self.to
        instructions = to.output.epilogue.cost * len(sums) * columns.vectors
        light = instructions <= INLINE_INSTRUCTIONS and not to.output.joins_rows
        if light and isinstance(columns.count, int) and (to.fixed_heights or known(rows.height, to.blocking.rows)):
            places = [(rows.row(i), True) for i in range(len(sums))]
            to.output.store(self.args, self.entry, places, self.shift + columns.first, columns.count, sums)
        else:
            super().from_registers(rows, columns, sums)

    def from_cells(self, rows: RowTile, columns: Columns) -> None:
        together = rows.height if rows.consecutive else 1
        for i in self.f.loop(1 if rows.consecutive else rows.height):
            sums = replace(self.cells, pointer=self.cell(rows, i, columns.first).pointer)
            self.flush(rows.row(i), together, columns.first, columns.count, sums)
