"""A block of the result: the loops over k, rows and panels round the register tile."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelgen.config import Brgemm, Matmul
from kernelgen.lang import CACHE_LINE, Bool, Function, Int, Value, View, ceil_div, known, maximum, minimum, select
from kernelgen.ops.gemm.amx import multiply_tiles
from kernelgen.ops.gemm.operands import Operands
from kernelgen.ops.gemm.packing import pack_panel
from kernelgen.ops.gemm.panels import Format
from kernelgen.ops.gemm.product import Panel, Product
from kernelgen.ops.gemm.staging import Staging
from kernelgen.ops.program import Arguments
from kernelgen.ops.tile import Accumulator, Tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.gemm import GemmSchedule, Problem
from kernelgen.schedules.tile import LATENCY, PER_CYCLE
from kernelgen.targets import Target

EXPAND_FROM_TILES = 3  # with so many tiles of rows, weights are decoded once into scratch and not by each tile
DECODING_ROWS = 4  # of a tile that decodes for itself, which takes registers
INLINE_INSTRUCTIONS = 280  # an epilogue within this, for a whole tile, runs on the registers
STREAM_BYTES = 4096  # how far ahead a lone tile prefetches its weights
SUMS_BYTES = 1 << 19  # of partial sums that wait for the next block of k


@dataclass(frozen=True)
class Region:
    """Rows and columns of one entry of the batch. Both begin at a whole tile."""

    entry: Int
    top: Int
    bottom: Int
    left: Int
    right: Int


@dataclass(frozen=True)
class _Pass:
    """One block of k over a region."""

    args: Arguments
    local: Value
    region: Region
    live: Region  # the rows that take part, and whose weights
    first: Int
    length: Int
    resumes: Bool  # there are sums from an earlier pass
    is_last: Bool


class Block:
    def __init__(self, config: Matmul | Brgemm, target: Target, schedule: GemmSchedule) -> None:
        p = self.problem = Problem.of(config, schedule.swapped)
        self.schedule = schedule
        self.arithmetic = Arithmetic.of(p.src, p.weights, target, tiles=schedule.method == "tiles")
        self.form = Format(p, self.arithmetic, schedule)
        self.staging, self.operands = Staging(self.form), Operands(config, schedule.swapped, self.arithmetic.lanes)
        self.on_tiles = self.arithmetic.instruction == "tiles"
        self._any_rows = p.m is None or (isinstance(config, Brgemm) and config.virtual_padding)
        self._packs = not (p.weights.const or schedule.in_place)
        self._expands = self.form.decodes and (self.on_tiles or p.m is None or p.m >= EXPAND_FROM_TILES * schedule.rows)

        self.keeps_sums = isinstance(config, Brgemm) or p.k is None or p.k > schedule.block_k
        tile_bytes, panels = 4 * schedule.block_n * schedule.rows, schedule.block_n // self.form.width
        self.most_tiles = max(1, SUMS_BYTES // tile_bytes)
        if p.m is not None:
            self.most_tiles = min(self.most_tiles, max(1, ceil_div(p.m, schedule.rows)))
        # A thread's scratch holds the sums, then a block of packed weights, then one of expanded weights.
        self._packed_bytes = self.form.bytes(schedule.block_k)
        self._expanded_bytes = schedule.block_k * self.form.width * self.arithmetic.b.bytes
        self._packed_at = tile_bytes * (self.most_tiles if self.keeps_sums else 1)
        self._expanded_at = self._packed_at + (panels * self._packed_bytes if self._packs else 0)
        self.scratch_bytes = self._expanded_at + (panels * self._expanded_bytes if self._expands else 0)

    def work(self, m: Int, n: Int, k: Int) -> Int:
        """Cycles: two vector products in each, and fetching the weights costs about as much as three more rows."""
        vectors = ceil_div(n, self.arithmetic.lanes)
        products = (m + 3) * vectors * ceil_div(k, self.arithmetic.depth) // (16 if self.on_tiles else 2)
        return products + m * vectors * self.operands.epilogue.cost // 2

    def pack_all(self, args: Arguments, entry: Int, to: Value) -> None:
        """A whole const matrix."""
        _, n, k = self.operands.sizes(args)
        weights = self.operands.weights(args, entry)
        for column, count, vectors in self.form.panels(args.f, 0, n):
            panel = to + column // self.form.width * self.form.bytes(k)
            pack_panel(args, self.form, weights, column, count, vectors, 0, k, panel)

    def product(self, args: Arguments) -> Product:
        view = self.operands.view
        src = view(args, "src_zero_point").get() if "sum" in self.form.fields else None
        weights = view(args, "weights_zero_point").get() if self.problem.weights.zero_point == "tensor" else None
        return Product(self.form, self.staging, self.operands.sizes(args)[2], self.schedule.unroll, src, weights)

    def sums(self, local: Value, region: Region, row: Int, column: Int) -> View:
        sums = View(local, self.form.total, (self.schedule.block_n, 1))
        return sums.at(row - region.top if self.keeps_sums else 0, column - region.left)

    def tiles(self, f: Function, top: Int, bottom: Int, rows: int) -> Iterator[tuple[Int, Int]]:
        """The first row and the rows of each tile, for tiles of at most `rows`."""
        if self.on_tiles:
            return ((row, minimum(bottom - row, rows)) for row in f.loop(top, bottom, rows))
        whole, m = self.schedule.rows, self.problem.m or 0
        rests = {(tiles * whole + last) % rows for tiles in range(rows) for last in (0, m % whole)}
        return f.pieces(top, bottom, rows, range(rows) if self._any_rows else sorted(rests))

    def resident(self, args: Arguments, entry: Int, column: Int, count: Int, vectors: int, first: Int) -> Panel:
        """A panel from row `first` on, of weights that need no packing in this call."""
        if self.schedule.in_place:
            return Panel(vectors, in_place=self.operands.weights(args, entry).at(first, column), count=count)
        form, k, n = self.form, self.problem.k or 0, self.problem.n or 0
        matrix = entry * form.size(k, n) if isinstance(self.operands.config, Brgemm) else 0
        offset = self.operands.kept_bytes + matrix + column // form.width * form.bytes(k) + form.bytes(first, vectors)
        return Panel(vectors, args.packed + offset)

    def finish(self, args: Arguments, entry: Int, row: Int, column: Int, count: Int, tile: Tile, sums: View) -> None:
        """From registers to dst. A light epilogue is repeated for the common tiles, and all others share one."""
        light = self.operands.epilogue.cost * len(tile) * len(tile[0]) <= INLINE_INSTRUCTIONS
        common = isinstance(count, int) and (not self._any_rows or len(tile) == self.schedule.rows)
        if light and common and self.operands.config.dst.transposed == self.schedule.swapped:
            self.operands.store(args, entry, row, column, count, tile)
        else:
            _spill(tile, sums)
            self.operands.store_sums(args, entry, row, column, len(tile), count, sums)

    def multiply(self, args: Arguments, region: Region, src: View, local: Value, part: Region | None = None) -> None:
        """All of k. Given a `part`, one of brgemm's blocks with its live rows, this only adds that to the sums."""
        f, product, depth, rows = args.f, self.product(args), self.schedule.block_k, self.schedule.rows
        live = part or region
        for first in f.loop(0, maximum(product.k, 1), depth):
            length = depth if self.problem.k and self.problem.k % depth == 0 else minimum(product.k - first, depth)
            resumes, is_last = part is not None or first > 0, part is None and first + length >= product.k
            now = _Pass(args, local, region, live, first, length, resumes, is_last)
            expand = self._expands and (self.on_tiles or live.bottom - live.top >= EXPAND_FROM_TILES * rows)
            self._prepare(now, product, expand)
            if self.on_tiles or not self._expands:
                for row, count in self.tiles(f, live.top, live.bottom, rows):
                    self._row_of_tiles(now, product, src, row, count, expanded=self._expands)
                continue
            boundary = select(expand, live.bottom - (live.bottom - live.top) % rows, live.top)
            for row in f.loop(live.top, boundary, rows):
                self._row_of_tiles(now, product, src, row, rows, expanded=True)
            for row, count in self.tiles(f, boundary, live.bottom, min(rows, DECODING_ROWS)):
                self._row_of_tiles(now, product, src, row, count, expanded=False)

    def _panel(self, now: _Pass, column: Int, count: Int, vectors: int, expanded: bool) -> Panel:
        index = (column - now.region.left) // self.form.width
        if self._packs:
            panel = Panel(vectors, now.local + (self._packed_at + index * self._packed_bytes))
        else:
            panel = self.resident(now.args, now.live.entry, column, count, vectors, now.first)
        copy = now.local + (self._expanded_at + index * self._expanded_bytes)
        return replace(panel, expanded=copy) if expanded else panel

    def _prepare(self, now: _Pass, product: Product, expand: Bool) -> None:
        if not (self._packs or self._expands):
            return
        for column, count, vectors in self.form.panels(now.args.f, now.region.left, now.region.right):
            panel = self._panel(now, column, count, vectors, self._expands)
            if self._packs and panel.packed is not None:
                weights = self.operands.weights(now.args, now.live.entry)
                pack_panel(now.args, self.form, weights, column, count, vectors, now.first, now.length, panel.packed)
            for _ in now.args.f.when(expand):
                product.expand(panel, now.length)

    def _panels_for(self, now: _Pass, rows: Int, expanded: bool) -> Iterator[tuple[Int, Int, Panel]]:
        """Each tile's first column, columns and weights. One of few rows is widened, or its sums would stall it."""
        f, form, left, right = now.args.f, self.form, now.region.left, now.region.right
        if self.problem.weights.const and not expanded and isinstance(rows, int):
            sums = LATENCY if form.scales or form.centres else LATENCY * PER_CYCLE  # decoding takes half the slots
            panels = min(sums // (rows * form.vectors), self.schedule.block_n // form.width)
            if panels > 1:
                width = panels * form.width
                left = right - (right - left) % width
                for column in f.loop(now.region.left, left, width):
                    yield column, width, replace(self._panel(now, column, width, form.vectors, False), panels=panels)
                if self.schedule.block_n % width == 0 and (self.problem.n or 0) % width == 0:
                    return
        for column, count, vectors in form.panels(f, left, right):
            yield column, count, self._panel(now, column, count, vectors, expanded)

    def _row_of_tiles(self, now: _Pass, product: Product, src: View, row: Int, rows: Int, expanded: bool) -> None:
        args, region = now.args, now.region
        for column, count, panel in self._panels_for(now, rows, expanded):
            panel = self._prefetching(now, panel, row, rows)
            sums = self.sums(now.local, region, row, column)
            tile = self._tile(now, product, src.at(row), rows, panel, sums)
            if tile and not self.keeps_sums:
                self.finish(args, region.entry, row, column, count, tile, sums)
                continue
            _spill(tile, sums)
            for _ in args.f.when(now.is_last):
                self.operands.store_sums(args, region.entry, row, column, rows, count, sums)

    def _prefetching(self, now: _Pass, panel: Panel, row: Int, rows: Int) -> Panel:
        """Whole tiles share out the next block of weights among them. A lone tile just reads ahead."""
        form, schedule, m, k = self.form, self.schedule, self.problem.m, self.problem.k or 0
        if not schedule.prefetch or panel.packed is None:
            return panel
        lone = (m is not None and m < 2 * schedule.rows) or (form.decodes and panel.expanded is None)
        if lone or not known(rows, schedule.rows):
            return replace(panel, stream=STREAM_BYTES)
        next_columns = schedule.block_n // form.width * form.bytes(k) - form.bytes(now.first)
        following = panel.packed + select(now.first + now.length >= k, next_columns, form.bytes(now.length))
        steps = ceil_div(schedule.block_k, form.arithmetic.words * form.arithmetic.depth)
        tiles = maximum((now.live.bottom - now.live.top) // schedule.rows, 1)
        stride = minimum(ceil_div(ceil_div(self._packed_bytes, steps), tiles), CACHE_LINE)
        return replace(panel, ahead=(following + (row - now.live.top) // schedule.rows * steps * stride, stride))

    def _tile(self, now: _Pass, product: Product, src: View, rows: Int, panel: Panel, sums: View) -> Tile:
        """The sums in registers, or none if they are in `sums`."""
        f, lanes = now.args.f, self.arithmetic.lanes
        if self.on_tiles or not isinstance(rows, int):
            multiply_tiles(product, src, rows, panel, now.first, now.length, sums, now.resumes)
            return []
        if self.form.folds:
            product.fold([src[i] for i in range(rows)], panel, now.first, now.length, sums, now.resumes)
            return []
        acc = Accumulator(f, self.arithmetic, rows, panel.all_vectors)
        for _ in f.when(now.resumes):
            acc.write([[sums.at(i, v * lanes).load(lanes) for v in range(panel.all_vectors)] for i in range(rows)])
        product.accumulate(acc, [src[i] for i in range(rows)], panel, now.first, now.length)
        return acc.read()


def _spill(tile: Tile, sums: View) -> None:
    for i, row in enumerate(tile):
        for v, x in enumerate(row):
            sums.at(i, v * x.lanes).store(x)
