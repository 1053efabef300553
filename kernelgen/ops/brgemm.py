"""Brgemm: dst[i, j] = epilogue(Σₑ Σₖ src[e, i, k] × weights[e, k, j]).

A task is a tile of rows by a block of columns.
"""

from collections.abc import Iterator
from dataclasses import replace

from kernelgen.config import Brgemm
from kernelgen.hardware.dtypes import F32, S64
from kernelgen.hardware.targets import Target
from kernelgen.lang import Bool, Int, Value, View, ceil_div, maximum, minimum
from kernelgen.lang.tiles import borrowed
from kernelgen.ops.gemm import Gemm
from kernelgen.ops.product import Matrices, Matrix, Region, Scratch, find_balance
from kernelgen.ops.program import Arguments, CallPlan
from kernelgen.schedules.gemm import GemmSchedule

STAGED_BYTES = 1 << 20  # of src, for each thread


class BatchReduce(Gemm[Brgemm]):
    def __init__(self, config: Brgemm, target: Target, schedule: GemmSchedule) -> None:
        super().__init__(config, target, schedule, (0, config.m) if config.virtual_padding else None)
        self.m, self.n, self.k = (config.n, config.m, config.k) if schedule.swapped else (config.m, config.n, config.k)
        self.tiles = ceil_div(self.m, schedule.rows)
        tile_bytes = schedule.rows * self.staging.row_bytes(self.k) if self.stages_src else 0
        assert isinstance(tile_bytes, int)
        self.most_tiles = max(1, min(self.most_tiles, STAGED_BYTES // max(tile_bytes, 1)))
        self.balance_at = self.weights_bytes + self.most_tiles * tile_bytes
        self.sums_at = self.balance_at + (self.balance_bytes(self.k) if self.finds_balance else 0)

        # Where nothing needs preparing, a tile keeps its sums in registers through all the entries.
        self.in_registers = not (self.sums_at or config.virtual_padding)
        if self.in_registers:
            width = schedule.vectors * self.product.factors.arithmetic.lanes  # so that its weights stay in L1
            blocking = replace(schedule.blocking, block_k=max(self.k, 1), block_n=width, prefetch=False)
            self.product = replace(self.product, blocking=blocking)
        self.destination = replace(
            self.destination, blocking=self.product.blocking, several_passes=not self.in_registers
        )

    def packed_size(self, args: Arguments) -> Int:
        return self.constants.bytes + args.size("count") * self.matrix_bytes if self.config.weights.const else 0

    def pack(self, args: Arguments, packed: Value) -> None:
        self.constants.pack(args, packed)
        if self.config.weights.const:
            for entry in args.f.loop(args.size("count")):
                self.pack_entry(args, packed, entry)

    def _live_rows(self, args: Arguments, entry: Int) -> tuple[Int, Int]:
        if not self.config.virtual_padding:
            return 0, self.config.m
        top, bottom = (args.view(name).get(entry).to(S64) for name in ("pad_top", "pad_bottom"))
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
                if n > 0:
                    yield "weights_offsets", (weights < 0) | (weights > args.size("weights_size") - k * n)

    def plan(self, args: Arguments) -> CallPlan:
        sums = self.destination.scratch_bytes(self.most_tiles * self.schedule.rows)
        return CallPlan(self.cycles(self.m, self.n, self.k * args.size("count")), thread_bytes=self.sums_at + sums)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.tiles * ceil_div(self.n, self.schedule.block_n)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, rows, columns, tiles = args.f, self.schedule.rows, self.schedule.block_n, max(self.tiles, 1)
        task = f.var(begin)
        with borrowed(f, self.product.on_amx):
            for _ in f.repeat(lambda: task.value < end):
                left, tile = task.value // tiles * columns, task.value % tiles
                taken = minimum(minimum(end - task.value, tiles - tile), self.most_tiles)
                task.value += taken
                across = (0, self.n) if self.n <= columns else (left, minimum(left + columns, self.n))
                region = Region(tile * rows, minimum((tile + taken) * rows, self.m), *across)
                if self.in_registers:
                    self._all_at_once(args, region, local)
                else:
                    self._entry_by_entry(args, region, local)

    def _all_at_once(self, args: Arguments, region: Region, local: Value) -> None:
        rows = Matrices(lambda entry: self.operands.src(args, entry), args.size("count"), self.product.cut(self.m))
        zero_point = self.constants.zero_point(args, "src")
        weights = self.weights(args, local)
        width = self.product.blocking.block_n
        for left in args.f.loop(region.left, region.right, width):
            part = replace(region, left=left, right=minimum(left + width, self.n) if self.n % width else left + width)
            with self.destination.sink(args, 0, part, local + self.sums_at) as sink:
                self.product.multiply(rows, weights, part, sink, self.k, src_zero_point=zero_point)

    def _balance(self, args: Arguments, entry: Int, region: Region, local: Value) -> View | None:
        """Weights that are not const are balanced for each block of columns by itself."""
        if not self.finds_balance:
            return self.kept_balance(args.packed, entry)
        balance = View(local + self.balance_at, F32)
        weights = self.operands.weights(args, entry).at(0, region.left)
        find_balance(weights, self.k, region.right - region.left, balance, self.target.lanes)
        return balance

    def _entry_by_entry(self, args: Arguments, region: Region, local: Value) -> None:
        """Each entry is prepared, and adds its live rows to sums in scratch."""
        f = args.f
        factors = self.product.factors
        padded = self.config.virtual_padding
        height, width = region.bottom - region.top, region.right - region.left
        sums = View(local + self.sums_at, factors.total, (self.schedule.block_n, 1))
        for row in f.loop(height):
            for column in f.loop(0, width, factors.arithmetic.lanes):
                sums.at(row, column).store(f.const(0, sums.dtype, factors.arithmetic.lanes))
        sink = Scratch(sums.at(-region.top, -region.left))
        zero_point = self.constants.zero_point(args, "src")
        for entry in f.loop(args.size("count")):
            top, bottom = self._live_rows(args, entry) if padded else (region.top, region.bottom)
            live = replace(region, top=maximum(top, region.top), bottom=minimum(bottom, region.bottom))
            for _ in f.when(live.top < live.bottom):
                src = self.operands.src(args, entry)
                balance = self._balance(args, entry, region, local)
                if self.stages_src:
                    staged = self.staging.rows(local + self.weights_bytes, self.k).at(-region.top)
                    self.staging.stage(
                        src.at(live.top), staged.at(live.top), live.bottom - live.top, self.k, zero_point, balance
                    )
                    src = staged
                rows = Matrix(src, self.product.cut(None if padded else self.m), self.staging.notes(self.k).offset)
                self.product.multiply(
                    rows, self.weights(args, local, entry, balance), live, sink, self.k,
                    resumes=True, src_zero_point=zero_point, scratch=self.expansions(local),
                )  # fmt: skip
        self.output.flush(args, 0, region.top, height, region.left, width, sums)
