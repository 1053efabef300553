"""Matmul on the register tile.

The rows of the whole batch are cut into *slabs* that fit a last-level cache. Each has a phase that stages src, if that
is needed, and one that multiplies. A task of that is one tile of rows by one block of columns, and neighbouring tasks
share their weights.
"""

from collections.abc import Iterator

from kernelgen.config import Matmul
from kernelgen.dtypes import S64
from kernelgen.lang import Int, Value, ceil_div, equal, known, maximum, minimum
from kernelgen.lang.tiles import configured
from kernelgen.ops.gemm.block import Block, Region
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.schedules.gemm import GemmSchedule
from kernelgen.targets import Target

SLAB_BYTES = 8 << 20
SLAB_ROWS = 1024  # at least, where a slab takes no scratch: each packs the weights anew
ONE_TASK_CYCLES = 12_000  # below this, a call is not worth sharing


class Blocked(Program[Matmul, GemmSchedule]):
    def __init__(self, config: Matmul, target: Target, schedule: GemmSchedule) -> None:
        super().__init__(config, target, schedule)
        self.block = Block(config, target, schedule)
        self.operands, self.staging = self.block.operands, self.block.staging
        self.stages = 2 if self.staging.needed else 1

    def packed_size(self, args: Arguments) -> Int:
        if not self.config.weights.const:
            return 0
        return self.operands.kept_bytes + self.block.form.size(self.config.k or 0, self.config.n or 0)

    def pack(self, args: Arguments, packed: Value) -> None:
        if self.config.weights.const:
            self.operands.keep(args, packed)
            self.block.pack_all(args, 0, packed + self.operands.kept_bytes)

    def _tiles(self, args: Arguments) -> tuple[Int, Int, Int]:
        """The tiles of rows in one entry of the batch, in the whole batch, and in a slab."""
        (m, _, k), rows = self.operands.sizes(args), self.schedule.rows
        each, fewest = ceil_div(m, rows), 1 if self.staging.needed else SLAB_ROWS // rows
        total = each * self.operands.batch(args)
        slabs = ceil_div(total, maximum(SLAB_BYTES // (rows * self.staging.row_bytes(k)), fewest))
        return each, total, maximum(ceil_div(total, maximum(slabs, 1)), 1)

    def _slab(self, args: Arguments, phase: Value) -> tuple[Int, Int]:
        """Its first tile, and how many it has."""
        _, total, most = self._tiles(args)
        if isinstance(total, int) and isinstance(most, int) and total <= most:
            return 0, total
        first = phase // self.stages * most
        return first, minimum(total - first, most)

    def _work(self, args: Arguments) -> Int:
        return self.operands.batch(args) * self.block.work(*self.operands.sizes(args))

    def _is_one_task(self, args: Arguments) -> bool:
        (m, n, _), work = self.operands.sizes(args), self._work(args)
        if not (isinstance(work, int) and isinstance(m, int) and isinstance(n, int)) or not known(
            self.operands.batch(args), 1
        ):
            return False
        fits = n <= self.schedule.block_n and m <= self.block.most_tiles * self.schedule.rows
        return fits and m * n > 0 and work < ONE_TASK_CYCLES and not self.staging.needed

    def plan(self, args: Arguments) -> Plan:
        _, total, most = self._tiles(args)
        staged = most * self.schedule.rows * self.staging.row_bytes(self.operands.sizes(args)[2])
        phases = self.stages * ceil_div(total, most)
        return Plan(self._work(args), phases, staged if self.staging.needed else 0, self.block.scratch_bytes)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        if self._is_one_task(args):
            return 1
        blocks = args.f.var(ceil_div(self.operands.sizes(args)[1], self.schedule.block_n))
        for _ in args.f.when(self._stages_src(phase)):
            blocks.value = 1
        return blocks.value * self._slab(args, phase)[1]

    def _stages_src(self, phase: Value) -> bool | Value:
        return self.staging.needed and equal(phase % 2, 0)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        if self._is_one_task(args):
            m, n, _ = self.operands.sizes(args)
            self.block.multiply(args, Region(0, 0, m, 0, n), self.operands.src(args, 0), local)
            return
        for stages_src in args.f.branch(self._stages_src(phase)):
            if stages_src:
                args.call("stage", self._stage, phase, begin, end, shared)
                continue
            with configured(args.f, self.block.on_tiles):
                self._multiply(args, phase, begin, end, shared, local)

    def _runs(self, args: Arguments, phase: Value, begin: Value, end: Value, most: int) -> Iterator[tuple[Region, Int]]:
        """The tasks as regions of at most `most` tiles, each with the staged row that row 0 of its entry would have."""
        (m, n, _), rows, columns = self.operands.sizes(args), self.schedule.rows, self.schedule.block_n
        each, (first, count) = maximum(self._tiles(args)[0], 1), self._slab(args, phase)
        count, task = maximum(count, 1), args.f.var(begin)
        for _ in args.f.repeat(lambda: task.value < end):
            left, within = task.value // count * columns, task.value % count
            entry: Int = 0
            tile = first + within
            if self.config.batched:
                entry, tile = tile // each, tile % each
            taken = minimum(minimum(end - task.value, count - within), minimum(each - tile, most))
            task.value += taken
            span = (0, n) if isinstance(n, int) and n <= columns else (left, minimum(left + columns, n))
            yield Region(entry, tile * rows, minimum((tile + taken) * rows, m), *span), (within - tile) * rows

    def _stage(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value) -> None:
        k = self.operands.sizes(args)[2]
        for region, origin in self._runs(args, phase, begin, end, S64.high):
            src, staged = self.operands.src(args, region.entry), self.staging.rows(shared, k).at(origin)
            self.staging.stage(args, src.at(region.top), staged.at(region.top), region.bottom - region.top, k)

    def _multiply(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        most = self.block.most_tiles if self.block.keeps_sums else S64.high
        for region, origin in self._runs(args, phase, begin, end, most):
            if self.staging.needed:
                src = self.staging.rows(shared, self.operands.sizes(args)[2]).at(origin)
            else:
                src = self.operands.src(args, region.entry)
            self.block.multiply(args, region, src, local)
