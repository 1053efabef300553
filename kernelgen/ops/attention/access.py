"""How attention's products meet memory: their panels, the prefetching of a KV cache, and the way to dst."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelgen.hardware.dtypes import F32
from kernelgen.lang import (
    CACHE_LINE,
    Int,
    Value,
    View,
    ceil_div,
    prefetch,
    round_up,
)
from kernelgen.ops.product import (
    Columns,
    InPlace,
    Panels,
    Product,
    RowTile,
    Sink,
)
from kernelgen.ops.product.accumulators import Tile
from kernelgen.ops.product.sinks import Flush
from kernelgen.ops.product.weights import Block, Prefetcher, column_tiles

PAGE_BYTES = 4096
PAGES = 4  # a KV cache is prefetched from so many pages at once


def padded(product: Product, columns: Int) -> Int:
    """Rounds a number of columns up to whole register tiles."""
    return round_up(columns, product.blocking.vectors * product.factors.arithmetic.lanes)


def read_ahead(start: Value, offset: Int, size: int) -> None:
    """Prefetches for a reader that is at these bytes of a long array. Memory is quickest on several pages at once."""
    group = PAGES * PAGE_BYTES // CACHE_LINE
    for line in (offset // CACHE_LINE + i for i in range(ceil_div(size, CACHE_LINE))):
        lines = (line // group + 1) * group + line % group // PAGES
        prefetch(start + (lines * CACHE_LINE + line % PAGES * PAGE_BYTES), 2)


def panel_columns(panels: Panels, left: Int, right: Int, product: Product) -> Iterator[Columns]:
    lanes = panels.format.arithmetic.lanes
    return column_tiles(panels.pointer.f, left, right, product.factors.n, panels.format.width // lanes, lanes)


def clear_last_tile(panels: Panels, count: Int, product: Product) -> None:
    """The last tile reads whole panels beyond `count` columns. Scratch may hold subnormals there, which are slow."""
    f, lanes = panels.pointer.f, panels.format.arithmetic.lanes
    end = panels.format.size(panels.k, padded(product, count))
    for offset in f.loop(panels.format.size(panels.k, count), end, 4 * lanes):
        View(panels.pointer + offset, F32).store(f.const(0, F32, lanes))


class Streamed(InPlace):
    """Dense weights that come from beyond the caches, for a tile of few rows that is their only reader."""

    def just_ahead(self, columns: Columns, block: Block, step: int) -> Prefetcher:
        matrix = self.matrix(0)

        def fetch(row: Int) -> None:
            offset = 4 * ((block.first + row) * matrix.strides[0] + columns.first)
            read_ahead(matrix.pointer, offset, 4 * columns.vectors * self.lanes)

        return fetch


@dataclass(frozen=True)
class ScaledRows(Sink):
    """Writes each row's sums to dst, times the row's factor."""

    factors: View
    dst: View

    def from_registers(self, rows: RowTile, columns: Columns, sums: Tile) -> None:
        for i, row in enumerate(sums):
            factor = self.factors.get(rows.row(i))
            for v, x in enumerate(row):
                self.dst.at(rows.row(i), columns.first + v * x.lanes).store(x * factor, columns.count - v * x.lanes)

    def from_cells(self, rows: RowTile, columns: Columns) -> None:
        self.flush(rows.row(0), rows.height, columns.first, columns.count, self.cells.at(rows.row(0), columns.first))

    @property
    def flush(self) -> Flush:
        def flush(top: Int, rows: Int, left: Int, columns: Int, sums: View) -> None:
            lanes = self.f.target.lanes
            for j, count in self.f.pieces(0, columns, lanes):
                for i in self.f.loop(rows):
                    self.dst.at(top + i, left + j).store(sums.at(i, j).load(lanes) * self.factors.get(top + i), count)

        return flush
