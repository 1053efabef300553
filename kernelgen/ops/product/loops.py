"""The loop nest: blocks of k, then tiles of rows, then tiles of columns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from kernelgen.lang import Bool, Function, Int, Value, ceil_div, known, maximum, minimum, select
from kernelgen.ops.product import amx
from kernelgen.ops.product.formats import Format, Panels
from kernelgen.ops.product.packing import expand
from kernelgen.ops.product.prefetching import ByCompany
from kernelgen.ops.product.rows import Cut, Rows, RowTile, Share, any_tiles, even_tiles, whole_tiles
from kernelgen.ops.product.sinks import Sink
from kernelgen.ops.product.staging import Notes
from kernelgen.ops.product.tiles import LONG_SUM, LOW_ROWS, TileJob
from kernelgen.ops.product.weights import Block, Columns, Prefetcher, Region, Weights, column_tiles
from kernelgen.schedules.product import Blocking, Factors
from kernelgen.schedules.tile import LATENCY, PER_CYCLE, most_rows

EXPAND_FROM_TILES = 3  # with so many tiles of rows, weights are decoded once into scratch and not by each tile
DECODING_ROWS = 4  # of a tile that decodes for itself, which takes registers


@dataclass(frozen=True)
class Product:
    factors: Factors
    blocking: Blocking
    typical_rows: int  # of a region
    row_range: tuple[int, int]  # the fewest and the most rows that a region can have

    @cached_property
    def format(self) -> Format:
        return Format.of(self.factors)

    @property
    def on_amx(self) -> bool:
        return self.factors.arithmetic.instruction == "tiles"

    @property
    def _expand_from(self) -> int:
        return 0 if self.on_amx else EXPAND_FROM_TILES * self.blocking.rows

    @property
    def _may_expand(self) -> bool:
        multiplies_vectors = self.factors.arithmetic.instruction != "along_k"
        return multiplies_vectors and self.format.decodes and self.row_range[1] >= self._expand_from

    @property
    def scratch_bytes(self) -> int:
        """The size of a block of expanded weights, if any is needed."""
        return self.format.expanded.size(self.blocking.block_k, self.blocking.block_n) if self._may_expand else 0

    def cycles(self, m: Int, n: Int, k: Int) -> Int:
        """Estimates the time: two vector products a cycle, and fetching the weights costs about three more rows."""
        arithmetic = self.factors.arithmetic
        if arithmetic.instruction == "along_k":
            return (m + 2) * n * (k // arithmetic.lanes + 8) // PER_CYCLE
        vectors = ceil_div(n, arithmetic.lanes)
        words = ceil_div(k, arithmetic.depth)
        if self.on_amx:  # a line of weights takes three cycles to fetch, and three more for each tile of rows
            return 3 * (ceil_div(m, self.blocking.rows) + 1) * vectors * words
        return (m + 3) * vectors * words // PER_CYCLE

    def cut(self, m: int | None, unit: int = 1) -> Cut:
        """The cut for a matrix whose regions begin at whole tiles.

        It has `m` rows, or else any multiple of `unit` in `row_range`. Only the heights that can occur get code.
        """
        if self.on_amx:
            return any_tiles
        rows = self.blocking.rows
        if m is None:
            most = self.row_range[1]
            if most < rows:
                return whole_tiles(range(most + 1))
            counts = range(0, rows * rows + 1, math.gcd(unit, rows))
            # Tiles of even height spread the prefetches of the next block over all the time that this one takes.
            return even_tiles(counts) if self.blocking.prefetch and not self.format.decodes else whole_tiles(counts)
        return whole_tiles({tiles * rows + last for tiles in range(min(m // rows, rows) + 1) for last in (0, m % rows)})

    def multiply(
        self,
        rows: Rows,
        weights: Weights,
        region: Region,
        sink: Sink,
        length: Int,
        *,
        first: Int = 0,
        resumes: Bool = False,
        src_zero_point: Value | None = None,
        scratch: Value | None = None,
    ) -> None:
        """Sums over `length` of k from `first`, which begins a span.

        If it `resumes`, the sink's cells hold sums to add to. `scratch` has `scratch_bytes`.
        """
        f = sink.f
        size = self.blocking.block_k
        backlog = amx.Backlog.of(f, self.factors, sink.flush) if self.on_amx else None
        is_short = isinstance(length, int) and (length - 1) // size * size < LONG_SUM
        can_be_late = self.factors.total.is_float and not is_short
        whole = isinstance(length, int) and length > 0 and length % size == 0
        for offset in f.loop(0, maximum(length, 1), size):  # an empty sum is still written
            block = Block(first + offset, size if whole else minimum(length - offset, size), region.left, region.right)
            ready = weights.prepare(block, lambda: self._column_tiles(f, region.left, region.right))
            for tile, elements in self._row_tiles(f, rows, ready, block, region, scratch):
                words = self.factors.words if elements is ready else self.factors.arithmetic.words
                registers = amx.registers(f, tile.height, self.factors.arithmetic) if self.on_amx else None
                for columns in self._columns_for(f, tile, region, widens=elements is weights and not self.on_amx):
                    job = TileJob(
                        f, self.factors, tile, columns, block, ready, elements, sink,
                        resumes=True if resumes is True else resumes | (offset > 0),
                        is_late=can_be_late and offset >= LONG_SUM,
                        is_last=offset + size >= length,
                        notes=Notes(rows.notes, self.factors.span),
                        src_zero_point=src_zero_point,
                        words=words,
                        unroll=self.blocking.unroll if known(tile.height, self.blocking.rows) else 1,
                        prefetcher=self._prefetcher(weights, elements is ready, tile, columns, block, words),
                    )  # fmt: skip
                    if registers:
                        amx.AmxJob(job, registers, backlog).run()
                    else:
                        job.run()
        if backlog:
            backlog.work_off()

    def _column_tiles(self, f: Function, left: Int, right: Int) -> Iterator[Columns]:
        return column_tiles(f, left, right, self.factors.n, self.blocking.vectors, self.factors.arithmetic.columns)

    def _row_tiles(
        self, f: Function, rows: Rows, weights: Weights, block: Block, region: Region, scratch: Value | None
    ) -> Iterator[tuple[RowTile, Weights]]:
        """Yields each tile with its weights. Many rows share a decoded copy, and a few decode for themselves."""
        height = self.blocking.rows
        count = region.bottom - region.top
        if not self._may_expand:
            yield from ((tile, weights) for tile in rows.tiles(f, region.top, count, height))
            return
        assert isinstance(weights, Panels) and scratch is not None
        copy = Panels(self.format.expanded, scratch, self.blocking.block_k, first=block.first, left=block.left)
        always = self.row_range[0] >= self._expand_from
        worth_it = always or count >= self._expand_from
        for _ in f.when(worth_it):
            for columns in self._column_tiles(f, block.left, block.right):
                expand(weights, copy, columns, block.first, block.length)
        if always:
            yield from ((tile, copy) for tile in rows.tiles(f, region.top, count, height))
            return
        whole = select(worth_it, count // height, 0)
        for index in f.loop(whole):
            for tile in rows.tiles(f, region.top + index * height, height, height):
                yield replace(tile, share=Share(index, whole)), copy
        rest = rows.tiles(f, region.top + whole * height, count - whole * height, min(height, DECODING_ROWS))
        yield from ((tile, weights) for tile in rest)

    def _fits(self, f: Function, rows: int, vectors: int) -> bool:
        """Whether a tile stays in registers. A single row uses each vector of weights once, and need not hold it."""
        if rows == 1:
            return vectors <= f.target.registers - 4
        return rows <= most_rows(self.factors.arithmetic, f.target, vectors)

    def _widening(self, f: Function, height: int) -> int:
        """How many usual tiles one of few rows spans, to have enough independent sums to hide the FMA's latency."""
        fmt = self.format
        vectors = self.blocking.vectors
        sums = LATENCY if fmt.scales or fmt.centres else LATENCY * PER_CYCLE  # decoding takes half the slots
        tiles = self.blocking.block_n // (vectors * fmt.arithmetic.lanes)
        fewest = min(sums // (height * vectors), tiles)
        for times in range(fewest, 2 * fewest):
            if tiles % times == 0 and self._fits(f, height, times * vectors):  # no narrow tile is left over
                return times
        return fewest

    def _columns_for(self, f: Function, tile: RowTile, region: Region, widens: bool) -> Iterator[Columns]:
        """Loops over widened tiles where there are any, and then over usual ones."""
        left = region.left
        times = 1
        if widens and self.factors.weights.const and isinstance(tile.height, int):
            times = self._widening(f, tile.height)
        if times > 1:
            usual = self.blocking.vectors * self.factors.arithmetic.lanes
            width = times * usual
            left = region.right - (region.right - region.left) % width
            for first in f.loop(region.left, left, width):
                yield Columns(first, width, times * self.blocking.vectors, usual)
            if self.blocking.block_n % width == 0 and self.factors.n is not None and self.factors.n % width == 0:
                return
        yield from self._column_tiles(f, left, region.right)

    def _prefetcher(
        self, weights: Weights, as_packed: bool, tile: RowTile, columns: Columns, block: Block, words: int
    ) -> Prefetcher | ByCompany | None:
        """The tiles of a region share out the next block. One that may be the only one reads ahead for itself."""
        if not self.blocking.prefetch:
            return None
        height = self.blocking.rows
        step = words * self.factors.arithmetic.depth
        next_block = weights.next_block(columns, block, step, tile.share, max(self.typical_rows // height, 1))
        if self.on_amx:
            return next_block
        just_ahead = weights.just_ahead(columns, block, step)
        if (as_packed and self.format.decodes) or self.row_range[1] < 2 * height:
            return just_ahead
        if known(tile.height, height) or self.row_range[0] >= height:
            return next_block
        if next_block is None or tile.height <= LOW_ROWS:
            return just_ahead
        return ByCompany(tile.share.count > 1, next_block, just_ahead)
