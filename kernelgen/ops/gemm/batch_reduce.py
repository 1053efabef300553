"""Brgemm: one sum over many small products. A task is a tile of rows by a block of columns."""

from collections.abc import Iterator
from dataclasses import replace

from kernelgen.config import Brgemm
from kernelgen.dtypes import S64
from kernelgen.lang import Bool, Int, Value, ceil_div, maximum, minimum
from kernelgen.lang.tiles import configured
from kernelgen.ops.gemm.block import Block, Region
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.ops.tile import Accumulator
from kernelgen.schedules.gemm import GemmSchedule
from kernelgen.targets import Target

STAGED_BYTES = 1 << 20  # of src, for each thread


class BatchReduce(Program[Brgemm, GemmSchedule]):
    def __init__(self, config: Brgemm, target: Target, schedule: GemmSchedule) -> None:
        super().__init__(config, target, schedule)
        self.block = block = Block(config, target, schedule)
        self.operands, self.staging = block.operands, block.staging
        self.m, self.n, self.k = (config.n, config.m, config.k) if schedule.swapped else (config.m, config.n, config.k)
        self.tiles = ceil_div(self.m, schedule.rows)
        tile_bytes = schedule.rows * self.staging.row_bytes(self.k) if self.staging.needed else 0
        assert isinstance(tile_bytes, int)
        self.most_tiles = max(1, min(block.most_tiles, STAGED_BYTES // max(tile_bytes, 1)))
        self.staged_bytes = self.most_tiles * tile_bytes
        resident = schedule.in_place or config.weights.const
        self.in_registers = resident and not (self.staging.needed or config.virtual_padding)

    def _matrix_bytes(self) -> Int:
        return self.block.form.size(self.k, self.n)

    def packed_size(self, args: Arguments) -> Int:
        return self.operands.kept_bytes + args.size("count") * self._matrix_bytes() if self.config.weights.const else 0

    def pack(self, args: Arguments, packed: Value) -> None:
        if self.config.weights.const:
            self.operands.keep(args, packed)
            for i in args.f.loop(args.size("count")):
                self.block.pack_all(args, i, packed + (self.operands.kept_bytes + i * self._matrix_bytes()))

    def _live_rows(self, args: Arguments, i: Int) -> tuple[Int, Int]:
        if not self.config.virtual_padding:
            return 0, self.config.m
        top, bottom = (args.view(name).get(i).to(S64) for name in ("pad_top", "pad_bottom"))
        return top, self.config.m - bottom

    def faults(self, args: Arguments) -> Iterator[tuple[str, Bool]]:
        config = self.config
        if not (config.virtual_padding or config.addressing == "offset"):
            return
        m, n, k = config.m, config.n, config.k
        for i in args.f.loop(args.size("count")):
            top, bottom = self._live_rows(args, i)
            yield "pad_top", (top < 0) | (top > m)
            yield "pad_bottom", (bottom < 0) | (bottom > m)
            if config.addressing == "offset" and k:
                src, weights = (args.view(f"{name}_offsets").get(i) for name in ("src", "weights"))
                row, element = (1, m) if config.src.transposed else (k, 1)
                highest = args.size("src_size") - 1 - (bottom - 1) * row - (k - 1) * element
                yield "src_offsets", ((src < -top * row) | (src > highest)) & (top < bottom)
                yield "weights_offsets", n > 0 and (weights < 0) | (weights > args.size("weights_size") - k * n)

    def plan(self, args: Arguments) -> Plan:
        work = self.block.work(self.m, self.n, self.k * args.size("count"))
        return Plan(work, thread_bytes=self.block.scratch_bytes + self.staged_bytes)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.tiles * ceil_div(self.n, self.schedule.block_n)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, rows, columns, tiles = args.f, self.schedule.rows, self.schedule.block_n, max(self.tiles, 1)
        task = f.var(begin)
        with configured(f, self.block.on_tiles):
            for _ in f.repeat(lambda: task.value < end):
                left, tile = task.value // tiles * columns, task.value % tiles
                taken = minimum(minimum(end - task.value, tiles - tile), self.most_tiles)
                task.value += taken
                span = (0, self.n) if self.n <= columns else (left, minimum(left + columns, self.n))
                region = Region(0, tile * rows, minimum((tile + taken) * rows, self.m), *span)
                (self._in_registers if self.in_registers else self._in_memory)(args, region, local)

    def _in_registers(self, args: Arguments, region: Region, local: Value) -> None:
        """Nothing needs preparing, so each tile runs through all blocks."""
        f, block = args.f, self.block
        product = block.product(args)
        for column, count, vectors in block.form.panels(f, region.left, region.right):
            for row, rows in block.tiles(f, region.top, region.bottom, self.schedule.rows):
                assert isinstance(rows, int)
                acc = Accumulator(f, block.arithmetic, rows, vectors)
                for i in f.loop(args.size("count")):
                    src, panel = self.operands.src(args, i).at(row), block.resident(args, i, column, count, vectors, 0)
                    product.accumulate(acc, [src[r] for r in range(rows)], panel, 0, self.k)
                block.finish(args, 0, row, column, count, acc.read(), block.sums(local, region, row, column))

    def _in_memory(self, args: Arguments, region: Region, local: Value) -> None:
        """Each block is prepared, and adds its live rows to sums in scratch."""
        f, block, lanes = args.f, self.block, self.block.arithmetic.lanes
        rows, columns = region.bottom - region.top, region.right - region.left
        sums = block.sums(local, region, region.top, region.left)
        for row in f.loop(rows):
            for column in f.loop(0, columns, lanes):
                sums.at(row, column).store(f.const(0, sums.dtype, lanes))
        for i in f.loop(args.size("count")):
            top, bottom = self._live_rows(args, i) if self.config.virtual_padding else (region.top, region.bottom)
            top, bottom, src = maximum(top, region.top), minimum(bottom, region.bottom), self.operands.src(args, i)
            for _ in f.when(top < bottom):
                if self.staging.needed:
                    staged = self.staging.rows(local + block.scratch_bytes, self.k).at(-region.top)
                    self.staging.stage(args, src.at(top), staged.at(top), bottom - top, self.k)
                    src = staged
                block.multiply(args, region, src, local, replace(region, entry=i, top=top, bottom=bottom))
        self.operands.store_sums(args, 0, region.top, region.left, rows, columns, sums)
