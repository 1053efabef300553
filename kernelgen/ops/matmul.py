"""Matmul: dst[b, i, j] = epilogue(Σₖ src[b, i, k] × weights[b, k, j]).

The rows of the whole batch are cut into *slabs* that fit a last-level cache. Each has a phase that stages src, if that
is needed, and one that multiplies. A task of that is one tile of rows by one block of columns, and neighbouring tasks
share their weights. With const weights, a *stripe* of rows that fits L2 passes all the blocks before the next one does.
Weights that are rounded in the call have one more phase, first, which finds their balance.

A single row by few blocks would leave threads idle. Its tasks are *strips*, the narrowest columns that a tile can take,
and a thread runs those that make up whole blocks as blocks.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from kernelgen.config import Matmul
from kernelgen.hardware.dtypes import F32, S64
from kernelgen.hardware.targets import Target
from kernelgen.lang import Bool, Int, Value, View, ceil_div, equal, known, maximum, minimum, select
from kernelgen.lang.tiles import borrowed
from kernelgen.ops.gemm import Gemm
from kernelgen.ops.product import Matrix, Region, find_balance
from kernelgen.ops.program import Arguments, CallPlan
from kernelgen.runtime.job import threads_repaid
from kernelgen.schedules.gemm import GemmSchedule
from kernelgen.schedules.product import PANEL_COLUMNS

SLAB_BYTES = 8 << 20
SLAB_ROWS = 1024  # the fewest in a slab that is not staged, since weights that are not const are packed for each slab
STRIPE_ROWS = 96  # the fewest that repay reading all the weights again
ONE_TASK_CYCLES = 12_000  # below this, a call is not worth sharing
BALANCED_ROWS = 64  # of the weights, in a task that finds their balance
ENOUGH_BLOCKS = 128  # with so many, a single row needs no strips


class Multiplication(Gemm[Matmul]):
    def __init__(
        self, config: Matmul, target: Target, schedule: GemmSchedule, row_range: tuple[int, int] | None = None
    ) -> None:
        super().__init__(config, target, schedule, row_range)
        self.slab_phases = 1 + self.stages_src + self.finds_balance
        p = self.problem
        # Const weights of a few columns are the rows of the transposed product, so they are kept as staged rows.
        self.keeps_rows = p.src.const
        if self.keeps_rows:
            self.packed_format = "f32 rows"
        row_bytes = self.staging.row_bytes(p.k or 1)
        assert isinstance(row_bytes, int)
        rows = max(target.l2 * 2 // 5 // max(row_bytes, 1), STRIPE_ROWS)
        repays = p.weights.const and not self.product.format.decodes and rows * row_bytes <= target.l2 * 3 // 5
        self.stripe = ceil_div(rows, schedule.rows) if repays and p.row_range[1] > rows else 0  # in tiles
        # A src that only one block of columns reads arrives from beyond L2 at the full rate.
        in_place = not (self.stages_src or p.src.strided or p.src.transposed)
        self.streams = in_place and p.typical["n"] <= schedule.block_n and target.exceeds_l2(p.typical["m"] * row_bytes)

    @cached_property
    def _strip(self) -> int:
        """The columns of a strip, or 0 where strips would bring in no more threads."""
        p, schedule = self.problem, self.schedule
        if not (p.weights.const and p.n and p.k) or p.row_range[0] > 1 or p.src.transposed or self.config.batched:
            return 0
        cycles = self.cycles(1, schedule.block_n, p.k)
        assert isinstance(cycles, int)
        if threads_repaid(cycles) < 2 or p.n >= ENOUGH_BLOCKS * schedule.block_n:
            return 0
        width = schedule.vectors * self.product.factors.arithmetic.columns
        strip = width if self.product.on_amx else math.gcd(schedule.block_n, PANEL_COLUMNS)
        return strip if strip < schedule.block_n else 0

    def _has_strips(self, args: Arguments) -> Bool:
        return self._strip > 0 and equal(self.operands.sizes(args)[0], 1)

    def packed_size(self, args: Arguments) -> Int:
        m, k = self.problem.m or 0, self.problem.k or 0
        size = m * self.staging.row_bytes(k) if self.keeps_rows else self.matrix_bytes
        return self.constants.bytes + size if self.config.weights.const else 0

    def pack(self, args: Arguments, packed: Value) -> None:
        self.constants.pack(args, packed)
        if self.keeps_rows:
            m, k = self.problem.m or 0, self.problem.k or 0
            self.staging.stage(self.operands.src(args, 0), self._kept_rows(packed), m, k, None)
        elif self.config.weights.const:
            self.pack_entry(args, packed, 0)

    def _kept_rows(self, packed: Value) -> View:
        return self.staging.rows(packed + self.constants.bytes, self.problem.k or 0)

    def _tiles(self, args: Arguments) -> tuple[Int, Int, Int]:
        """The tiles of rows in one entry of the batch, in the whole batch, and in a slab."""
        m, _, k = self.operands.sizes(args)
        rows = self.schedule.rows
        each = ceil_div(m, rows)
        fewest = 1 if self.stages_src else SLAB_ROWS // rows
        total = each * self.operands.batch(args)
        slabs = ceil_div(total, maximum(SLAB_BYTES // (rows * self.staging.row_bytes(k)), fewest))
        return each, total, maximum(ceil_div(total, maximum(slabs, 1)), 1)

    def _slab(self, args: Arguments, phase: Value) -> tuple[Int, Int]:
        """The first tile of a phase's slab, and how many it has."""
        _, total, most = self._tiles(args)
        if isinstance(total, int) and isinstance(most, int) and total <= most:
            return 0, total
        first = phase // self.slab_phases * most
        return first, minimum(total - first, most)

    def _cycles(self, args: Arguments) -> tuple[Int, Int]:
        """The cycles of all the staging, and of all the multiplying."""
        m, n, k = self.operands.sizes(args)
        batch = self.operands.batch(args)
        staging = batch * self.staging.cycles(m, k) if self.stages_src else 0
        return staging, batch * self.cycles(m, n, k)

    def _is_one_task(self, args: Arguments) -> bool:
        m, n, _ = self.operands.sizes(args)
        _, work = self._cycles(args)
        batch = self.operands.batch(args)
        if not (isinstance(work, int) and isinstance(m, int) and isinstance(n, int) and known(batch, 1)):
            return False
        fits = n <= self.schedule.block_n and m <= self.most_tiles * self.schedule.rows
        return fits and m * n > 0 and work < ONE_TASK_CYCLES and not self.stages_src

    def _staged_bytes(self, args: Arguments) -> Int:
        """The size of a slab's staged rows, which the balances of its entries follow."""
        _, _, most = self._tiles(args)
        return (
            most * self.schedule.rows * self.staging.row_bytes(self.operands.sizes(args)[2]) if self.stages_src else 0
        )

    def _entries(self, args: Arguments, phase: Value) -> tuple[Int, Int]:
        """The first entry that has rows in a phase's slab, and how many do."""
        each = maximum(self._tiles(args)[0], 1)
        first, count = self._slab(args, phase)
        return first // each, ceil_div(first + count, each) - first // each

    def _balance(self, args: Arguments, phase: Value, shared: Value, entry: Int) -> View | None:
        if not self.finds_balance:
            return self.kept_balance(args.packed, 0)
        size = self.balance_bytes(self.operands.sizes(args)[2])
        return View(shared + self._staged_bytes(args) + (entry - self._entries(args, phase)[0]) * size, F32)

    def plan(self, args: Arguments) -> CallPlan:
        each, total, most = self._tiles(args)
        staged = self._staged_bytes(args)
        if self.finds_balance:
            staged += (most // maximum(each, 1) + 2) * self.balance_bytes(self.operands.sizes(args)[2])
        own = self.weights_bytes + self.destination.scratch_bytes(self.most_tiles * self.schedule.rows)
        return CallPlan(sum(self._cycles(args)), self.slab_phases * ceil_div(total, most), staged, own)

    def work(self, args: Arguments, phase: Value) -> Int:
        _, total, most = self._tiles(args)
        _, n, k = self.operands.sizes(args)
        cycles = select(self._is_staging(phase), *self._cycles(args)) // maximum(ceil_div(total, most), 1)
        if not self.finds_balance:
            return cycles
        return select(self._is_balancing(phase), self._entries(args, phase)[1] * self.staging.cycles(n, k), cycles)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        if self._is_one_task(args):
            return 1
        columns = select(self._has_strips(args), self._strip, self.schedule.block_n)
        across = ceil_div(self.operands.sizes(args)[1], columns)
        tasks = select(self._is_staging(phase), 1, across) * self._slab(args, phase)[1]
        if not self.finds_balance:
            return tasks
        chunks = ceil_div(self.operands.sizes(args)[2], BALANCED_ROWS)
        return select(self._is_balancing(phase), self._entries(args, phase)[1] * chunks, tasks)

    def _is_balancing(self, phase: Value) -> Bool:
        return self.finds_balance and equal(phase % self.slab_phases, 0)

    def _is_staging(self, phase: Value) -> Bool:
        return self.stages_src and equal(phase % self.slab_phases, self.slab_phases - 2)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        if self._is_one_task(args):
            m, n, _ = self.operands.sizes(args)
            with borrowed(args.f, self.product.on_amx):
                self._multiply(args, 0, Region(0, m, 0, n), 0, shared, local)
            return
        for _ in args.f.when(self._is_balancing(phase)):
            args.call(self._find_balances, phase, begin, end, shared)
            args.f.ret()
        for is_staging in args.f.branch(self._is_staging(phase)):
            if is_staging:
                args.call(self._stage, phase, begin, end, shared)
                continue
            most = self.most_tiles if self.destination.holds_region else S64.high
            with borrowed(args.f, self.product.on_amx):
                first, stop = self._run_strips(args, begin, end, shared, local) if self._strip else (begin, end)
                for entry, region, offset in self._joined(args, phase, first, stop, most, multiplies=True):
                    balance = self._balance(args, phase, shared, entry)
                    self._multiply(args, entry, region, offset, shared, local, balance)

    def _run_strips(
        self, args: Arguments, begin: Value, end: Value, shared: Value, local: Value
    ) -> tuple[Value, Value]:
        """Runs the strips at both ends of a range that make up no whole block. Returns the range of blocks between."""
        f = args.f
        n = self.problem.n or 0
        each = select(self._has_strips(args), self.schedule.block_n // self._strip, 1)
        first = f.value(ceil_div(begin, each))
        stop = maximum(select(end.eq(ceil_div(n, self._strip)), ceil_div(end, each), end // each), first)
        for strip in f.loop(begin, select(self._has_strips(args), end, begin)):
            for _ in f.when((strip < first * each) | (strip >= stop * each)):
                args.call(self._multiply_strip, strip * self._strip, shared, local)
        return first, stop

    def _multiply_strip(self, args: Arguments, left: Value, shared: Value, local: Value) -> None:
        """It takes the same blocks of k as a wider tile, and so gives the same bits."""
        vectors = self._strip // self.product.factors.arithmetic.columns
        rows = self.schedule.rows if self.product.on_amx else 1
        schedule = replace(self.schedule, rows=rows, vectors=vectors, block_n=self._strip)
        region = Region(0, 1, left, minimum(left + self._strip, self.problem.n or 0))
        Multiplication(self.config, self.target, schedule, (1, 1))._multiply(args, 0, region, 0, shared, local)

    def _joined(
        self, args: Arguments, phase: Value, begin: Value, end: Value, most: int, multiplies: bool
    ) -> Iterator[tuple[Int, Region, Int]]:
        """Joins the tasks into regions of at most `most` tiles. They are numbered by stripe, block and tile.

        Yields the entry, the region, and what to add to a row's index to find it among the slab's staged rows.
        """
        m, n, _ = self.operands.sizes(args)
        rows, columns = self.schedule.rows, self.schedule.block_n
        each = maximum(self._tiles(args)[0], 1)
        first, count = self._slab(args, phase)
        count = maximum(count, 1)
        task = args.f.var(begin)
        blocks = maximum(ceil_div(n, columns), 1)
        is_striped = self.stripe > 0 and multiplies
        stripe = ceil_div(count, ceil_div(count, self.stripe)) if is_striped else count
        for _ in args.f.repeat(lambda: task.value < end):
            top = task.value // (stripe * blocks) * stripe if is_striped else 0  # the stripe's first tile in the slab
            tiles = minimum(stripe, count - top)
            rest = task.value - top * blocks
            left = rest // tiles * columns
            within = top + rest % tiles
            entry: Int = 0
            tile = first + within
            if self.config.batched:
                entry, tile = tile // each, tile % each
            taken = minimum(minimum(end - task.value, top + tiles - within), minimum(each - tile, most))
            task.value += taken
            across = (0, n) if isinstance(n, int) and n <= columns else (left, minimum(left + columns, n))
            down = (0, m) if isinstance(m, int) and m <= rows else (tile * rows, minimum((tile + taken) * rows, m))
            yield entry, Region(*down, *across), (within - tile) * rows

    def _find_balances(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value) -> None:
        _, n, k = self.operands.sizes(args)
        chunks = maximum(ceil_div(k, BALANCED_ROWS), 1)
        for task in args.f.loop(begin, end):
            entry = self._entries(args, phase)[0] + task // chunks
            first = task % chunks * BALANCED_ROWS
            weights = self.operands.weights(args, entry).at(first)
            balance = self._balance(args, phase, shared, entry)
            assert balance
            find_balance(weights, minimum(k - first, BALANCED_ROWS), n, balance.at(first), self.target.lanes)

    def _stage(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value) -> None:
        _, _, k = self.operands.sizes(args)
        zero_point = self.constants.zero_point(args, "src")
        for entry, region, offset in self._joined(args, phase, begin, end, S64.high, multiplies=False):
            src = self.operands.src(args, entry)
            staged = self.staging.rows(shared, k).at(offset)
            rows = region.bottom - region.top
            balance = self._balance(args, phase, shared, entry)
            self.staging.stage(src.at(region.top), staged.at(region.top), rows, k, zero_point, balance)

    def _multiply(
        self,
        args: Arguments,
        entry: Int,
        region: Region,
        offset: Int,
        shared: Value,
        local: Value,
        balance: View | None = None,
    ) -> None:
        _, _, k = self.operands.sizes(args)
        if self.stages_src:
            src = self.staging.rows(shared, k).at(offset)
        else:
            src = self._kept_rows(args.packed) if self.keeps_rows else self.operands.src(args, entry)
        rows = Matrix(src, self.product.cut(self.problem.m), self.staging.notes(k).offset, self.streams)
        with self.destination.sink(args, entry, region, local + self.weights_bytes) as sink:
            weights = self.weights(args, local, entry, balance)
            zero_point = self.constants.zero_point(args, "src")
            self.product.multiply(
                rows, weights, region, sink, k, src_zero_point=zero_point, scratch=self.expansions(local)
            )
