"""A block of the result: the loops over k, rows and panels round the register tile."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelgen.config import Brgemm, Matmul
from kernelgen.lang import CACHE_LINE, Bool, Function, Int, Value, View, ceil_div, maximum, minimum, round_up, select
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
from kernelgen.targets import Target

EXPAND_FROM_TILES = 3  # with so many tiles of rows, weights are decoded once into scratch and not by each tile
INLINE_INSTRUCTIONS = 240  # an epilogue within this, for a whole tile, runs on the registers
STREAM_BYTES = 2048  # how far ahead a single tile prefetches its weights
SUMS_BYTES = 1 << 19  # of partial sums that wait for the next block of k


@dataclass(frozen=True)
class Region:
    """Rows and columns of one entry of the batch. Both begin at a whole tile."""

    entry: Int
    top: Int
    bottom: Int
    left: Int
    right: Int


class Block:
    def __init__(self, config: Matmul | Brgemm, target: Target, schedule: GemmSchedule) -> None:
        self.schedule, self.problem = schedule, Problem.of(config, schedule.swapped)
        p = self.problem
        self.arithmetic = Arithmetic.of(p.src, p.weights, target, tiles=schedule.method == "tiles")
        self.form = Format(p, self.arithmetic, schedule)
        self.staging, self.operands = Staging(self.form), Operands(config, schedule.swapped, self.arithmetic.lanes)
        self.on_tiles = self.arithmetic.instruction == "tiles"
        self.any_rows = p.m is None or (isinstance(config, Brgemm) and config.virtual_padding)
        self.expands = self.form.decodes and (self.on_tiles or p.m is None or p.m >= EXPAND_FROM_TILES * schedule.rows)

        # The thread's scratch: sums, then packed weights, then expanded ones.
        self.keeps_sums = isinstance(config, Brgemm) or p.k is None or p.k > schedule.block_k
        self.most_tiles = max(1, SUMS_BYTES // (4 * schedule.block_n * schedule.rows))
        if p.m is not None:
            self.most_tiles = min(self.most_tiles, max(1, ceil_div(p.m, schedule.rows)))
        self._sums_bytes = 4 * schedule.block_n * schedule.rows * (self.most_tiles if self.keeps_sums else 1)
        self._panel_bytes = self.form.bytes(schedule.block_k)
        packs = not (p.weights.const or schedule.in_place)
        self._expanded_at = self._sums_bytes + packs * (schedule.block_n // self.form.width) * self._panel_bytes
        expanded_bytes = self.expands * schedule.block_k * schedule.block_n * self.arithmetic.b.bytes
        self.scratch_bytes = round_up(self._expanded_at + expanded_bytes, CACHE_LINE)

    def work(self, m: Int, n: Int, k: Int) -> Int:
        """Cycles: two vector products in each, or as many bytes of weights as L2 gives."""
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
        p, view = self.problem, self.operands.view
        src = view(args, "src_zero_point").get() if "sum" in self.form.fields else None
        weights = view(args, "weights_zero_point").get() if p.weights.zero_point == "tensor" else None
        return Product(self.form, self.staging, self.operands.sizes(args)[2], self.schedule.unroll, src, weights)

    def sums(self, local: Value, region: Region, row: Int, column: Int) -> View:
        sums = View(local, self.form.total, (self.schedule.block_n, 1))
        return sums.at(row - region.top if self.keeps_sums else 0, column - region.left)

    def tiles(self, f: Function, top: Int, bottom: Int) -> Iterator[tuple[Int, Int]]:
        """The first row and the rows of each tile."""
        rows = self.schedule.rows
        if self.on_tiles:
            return ((row, minimum(bottom - row, rows)) for row in f.loop(top, bottom, rows))
        return f.pieces(top, bottom, rows, range(rows) if self.any_rows else [(self.problem.m or 0) % rows])

    def resident(self, args: Arguments, entry: Int, column: Int, count: Int, vectors: int, first: Int) -> Panel:
        """A panel from row `first` on, of weights that need no packing in this call."""
        if self.schedule.in_place:
            return Panel(vectors, in_place=self.operands.weights(args, entry).at(first, column), count=count)
        form, (_, n, k) = self.form, self.operands.sizes(args)
        assert isinstance(k, int) and isinstance(n, int)
        matrix = entry * form.size(k, n) if isinstance(self.operands.config, Brgemm) else 0
        offset = self.operands.kept_bytes + matrix + column // form.width * form.bytes(k) + form.bytes(first, vectors)
        return Panel(vectors, args.packed + offset)

    def finish(
        self, args: Arguments, region: Region, row: Int, column: Int, count: Int, tile: Tile, sums: View
    ) -> None:
        """From registers to dst. A light epilogue is repeated for the common tiles, and all others share one."""
        light = self.operands.epilogue.cost * len(tile) * len(tile[0]) <= INLINE_INSTRUCTIONS
        common = isinstance(count, int) and (not self.any_rows or len(tile) == self.schedule.rows)
        if light and common and self.operands.config.dst.transposed == self.schedule.swapped:
            self.operands.store(args, region.entry, row, column, count, tile)
        else:
            _spill(tile, sums)
            self.operands.store_sums(args, region.entry, row, column, len(tile), count, sums)

    def multiply(
        self, args: Arguments, region: Region, src: View, local: Value, part: tuple[Int, Int, Int] | None = None
    ) -> None:
        """All of k. With brgemm's `part`, a block's index and its live rows, this only adds to the sums."""
        f, schedule, form = args.f, self.schedule, self.form
        product, (entry, top, bottom) = self.product(args), part or (region.entry, region.top, region.bottom)
        for first in f.loop(0, maximum(product.k, 1), schedule.block_k):
            whole = self.problem.k and self.problem.k % schedule.block_k == 0
            length = schedule.block_k if whole else minimum(product.k - first, schedule.block_k)
            resume, last = part is not None or first > 0, part is None and first + length >= product.k

            def panel_at(column: Int, count: Int, vectors: int, expanded: bool, first: Int = first) -> Panel:
                index = (column - region.left) // form.width
                if self.problem.weights.const or schedule.in_place:
                    panel = self.resident(args, entry, column, count, vectors, first)
                else:
                    panel = Panel(vectors, local + (self._sums_bytes + index * self._panel_bytes))
                offset = self._expanded_at + index * (schedule.block_k * form.width * self.arithmetic.b.bytes)
                return replace(panel, expanded=local + offset) if expanded else panel

            expand = self.expands and (self.on_tiles or bottom - top >= EXPAND_FROM_TILES * schedule.rows)
            packs = not (self.problem.weights.const or schedule.in_place)
            for column, count, vectors in form.panels(f, region.left, region.right) if packs or self.expands else ():
                panel = panel_at(column, count, vectors, self.expands)
                if packs and panel.packed is not None:
                    weights = self.operands.weights(args, entry)
                    pack_panel(args, form, weights, column, count, vectors, first, length, panel.packed)
                for _ in f.when(expand):
                    product.expand(panel, length)
            for row, rows in self.tiles(f, top, bottom):
                full = self.on_tiles or (isinstance(rows, int) and rows == schedule.rows)
                for expanded in f.branch(expand if full else False):
                    for column, count, vectors in form.panels(f, region.left, region.right):
                        panel = panel_at(column, count, vectors, expanded)
                        if schedule.prefetch and not self.on_tiles:
                            panel = self._prefetching(panel, first, length, row - top, bottom - top, full)
                        sums = self.sums(local, region, row, column)
                        tile = self._tile(product, src.at(row), rows, panel, first, length, sums, resume)
                        if tile and not self.keeps_sums:
                            self.finish(args, region, row, column, count, tile, sums)
                            continue
                        _spill(tile, sums)
                        for _ in f.when(last):
                            self.operands.store_sums(args, region.entry, row, column, rows, count, sums)

    def _prefetching(self, panel: Panel, first: Int, length: Int, row: Int, rows: Int, full: bool) -> Panel:
        """Whole tiles share out the next block of weights among them. One alone just reads ahead."""
        form, schedule, k = self.form, self.schedule, self.problem.k or 0
        if (
            panel.packed is None
            or not full
            or (self.problem.m or math.inf) < 2 * schedule.rows
            or (form.decodes and panel.expanded is None)
        ):
            return replace(panel, stream=STREAM_BYTES)
        next_columns = schedule.block_n // form.width * form.bytes(k) - form.bytes(first)
        following = panel.packed + select(first + length >= k, next_columns, form.bytes(length))
        step = form.arithmetic.words * form.arithmetic.depth
        steps = ceil_div(schedule.block_k, step)
        stride = minimum(ceil_div(ceil_div(self._panel_bytes, steps), maximum(rows // schedule.rows, 1)), CACHE_LINE)
        return replace(panel, ahead=(following + row // schedule.rows * steps * stride, stride))

    def _tile(
        self, product: Product, src: View, rows: Int, panel: Panel, first: Int, length: Int, sums: View, resume: Bool
    ) -> Tile:
        """The sums in registers, or none if they are in `sums`."""
        f, lanes = sums.pointer.f, self.arithmetic.lanes
        if self.on_tiles or not isinstance(rows, int):
            multiply_tiles(product, src, rows, panel, first, length, sums, resume)
            return []
        if self.form.folds:
            product.fold([src[i] for i in range(rows)], panel, first, length, sums, resume)
            return []
        acc = Accumulator(f, self.arithmetic, rows, panel.vectors)
        for _ in f.when(resume):
            acc.write([[sums.at(i, v * lanes).load(lanes) for v in range(panel.vectors)] for i in range(rows)])
        product.accumulate(acc, [src[i] for i in range(rows)], panel, first, length)
        return acc.read()


def _spill(tile: Tile, sums: View) -> None:
    for i, row in enumerate(tile):
        for v, x in enumerate(row):
            sums.at(i, v * x.lanes).store(x)
