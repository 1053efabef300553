"""Matmul with a few rows, as dot products along k. A product with a few columns is computed transposed."""

from dataclasses import replace

from kernelgen.config import Matmul
from kernelgen.dtypes import DTYPES, F32
from kernelgen.lang import Int, Value, View, ceil_div, fma, maximum, minimum, reduce, widen
from kernelgen.ops.gemm.operands import Operands
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.schedules.gemm import GemmSchedule
from kernelgen.targets import Target


class Dots(Program[Matmul, GemmSchedule]):
    """A task is a block of columns. `schedule.vectors` of them are summed at once."""

    def __init__(self, config: Matmul, target: Target, schedule: GemmSchedule) -> None:
        super().__init__(config, target, schedule)
        self.operands = Operands(config, schedule.swapped, target.lanes)

    def _packed(self, packed: Value) -> View:
        """Const weights, by column and k."""
        return View(packed + self.operands.kept_bytes, DTYPES[self.config.weights.dtype], (self.config.k or 0, 1))

    def packed_size(self, args: Arguments) -> Int:
        config = self.config
        size = (config.n or 0) * (config.k or 0) * DTYPES[config.weights.dtype].bytes
        return self.operands.kept_bytes + size if config.weights.const else 0

    def pack(self, args: Arguments, packed: Value) -> None:
        if self.config.weights.const:
            self.operands.keep(args, packed)
            weights = self.operands.factor(args, "weights", 0)
            for column in args.f.loop(self.config.n or 0):
                for k in args.f.loop(self.config.k or 0):
                    self._packed(packed).set((column, k), weights.get(k, column))

    def plan(self, args: Arguments) -> Plan:
        m, n, k = self.operands.sizes(args)
        return Plan(self.operands.batch(args) * n * (m + 2) * (k // self.target.lanes + 8) // 2)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.operands.batch(args) * ceil_div(self.operands.sizes(args)[1], self.schedule.block_n)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, (_, n, k), schedule = args.f, self.operands.sizes(args), self.schedule
        blocks = maximum(ceil_div(n, schedule.block_n), 1)
        sums = View(f.stack(4 * schedule.rows * schedule.block_n), F32, (schedule.block_n, 1))
        for task in f.loop(begin, end):
            entry, left = task // blocks, task % blocks * schedule.block_n
            count = minimum(n - left, schedule.block_n)
            src = self._packed(args.packed) if self.config.weights.const else self.operands.src(args, entry)
            weights = self.operands.weights(args, entry).T
            for j in f.loop(0, count, schedule.vectors):
                columns = [weights[minimum(left + j + v, n - 1)] for v in range(schedule.vectors)]
                self._dots([src[i] for i in range(schedule.rows)], columns, k, sums.at(0, j))
            self.operands.store_sums(args, entry, 0, left, schedule.rows, count, sums)

    def _dots(self, rows: list[View], columns: list[View], k: Int, sums: View) -> None:
        f, lanes = sums.pointer.f, self.target.lanes
        totals = [[f.var(f.const(0, F32, lanes)) for _ in columns] for _ in rows]
        for start, count in f.pieces(0, k, lanes):
            # Where the other axis has one element, a transposed array is contiguous along k too.
            a, b = (
                [widen(replace(x, strides=(1,)).at(start).load(lanes, count)) for x in side] for side in (rows, columns)
            )
            for x, row in zip(a, totals, strict=True):
                for y, total in zip(b, row, strict=True):
                    total.value = fma(x, y, total.value)
        for i, row in enumerate(totals):
            for j, total in enumerate(row):
                sums.set((i, j), reduce(total.value))
