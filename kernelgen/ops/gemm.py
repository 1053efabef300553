"""What matmul and brgemm share: their product, its weights, and the parts of a thread's scratch."""

import math
from abc import ABC
from dataclasses import replace
from typing import TypeVar

from kernelgen.config import Brgemm, Matmul
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Int, Value, View, ceil_div, round_up
from kernelgen.ops.constants import Constants
from kernelgen.ops.operands import Operands
from kernelgen.ops.output import Output
from kernelgen.ops.product import (
    Destination,
    InPlace,
    Original,
    Panels,
    Product,
    Staging,
    Unpacked,
    Weights,
    find_balance,
    pack_matrix,
    temper_balance,
)
from kernelgen.ops.program import Arguments, CpuOp
from kernelgen.schedules.gemm import GemmSchedule, Problem

C = TypeVar("C", bound=Matmul | Brgemm)
K = TypeVar("K", int, Int)
SUMS_BYTES = 1 << 19  # of a region whose sums wait in scratch


class Gemm(CpuOp[C, GemmSchedule], ABC):
    def __init__(
        self, config: C, target: Target, schedule: GemmSchedule, row_range: tuple[int, int] | None = None
    ) -> None:
        super().__init__(config, target, schedule)
        p = self.problem = Problem.of(config, schedule.swapped)
        factors = p.factors(target, schedule.method)
        blocking = schedule.blocking
        self.constants = Constants(config)
        self.product = Product(factors, blocking, p.typical["m"], row_range or p.row_range)
        self.operands = Operands(config, schedule.swapped, self.constants, self.product.on_amx)
        self.packed_format = self.product.format.name if config.weights.const else None
        self.multiplies = "s8" if factors.src.quantize != p.src.quantize else factors.arithmetic.rounded_type

        self.staging = Staging(factors)
        # A transposed src takes a cache line for each k, which is worth avoiding if several tiles will pass.
        wide = p.n is None or p.n > 8 * blocking.vectors * target.lanes
        scattered = p.src.transposed and schedule.method != "dots" and (self.staging.dtype != F32 or wide)
        self.stages_src = self.staging.needed or scattered

        # With few rows, it is quicker to scatter them into a transposed dst than to transpose mostly empty squares.
        transposed = config.dst.transposed != schedule.swapped and p.row_range[1] > target.lanes // 2
        self.output = Output(
            self.operands.epilogue, self.operands.fetcher, factors.arithmetic.lanes, p.n, p.n, transposed,
            tile=blocking.vectors * factors.arithmetic.columns, in_memory=self.product.on_amx,
        )  # fmt: skip
        several_passes = blocking.block_k < (2**31 if p.k is None else p.k)
        # A runtime m that is typically small is not always, and beside a long sum the prefetches cost nothing.
        dst_bytes = p.typical["m"] * p.typical["n"] * self.output.epilogue.dtype.bytes
        large = target.exceeds_l2(dst_bytes) or (p.m is None and p.typical["k"] >= 256 and p.row_range[1] > 256)
        self.destination = Destination(self.output, factors, blocking, several_passes, p.m is not None, large)

        most_tiles = SUMS_BYTES // (4 * blocking.block_n * blocking.rows)
        self.most_tiles = max(1, min(most_tiles, ceil_div(p.row_range[1], blocking.rows)))  # in such a region
        packs = not (p.weights.const or schedule.in_place)
        self._packed_bytes = self.product.format.size(blocking.block_k, blocking.block_n) if packs else 0
        self.weights_bytes = self._packed_bytes + self.product.scratch_bytes  # at the start of a thread's scratch

    @property
    def matrix_bytes(self) -> int:
        """The size of one entry's packed const weights: their panels, and then any balance."""
        return self._panels_bytes + self.balance_bytes(self.problem.k or 0)

    @property
    def _panels_bytes(self) -> int:
        return self.product.format.size(self.problem.k or 0, self.problem.n or 0)

    def balance_bytes(self, k: K) -> K:
        return round_up(4 * k, CACHE_LINE) if self.product.factors.balances else 0

    def kept_balance(self, packed: Value, entry: Int) -> View | None:
        """The balance of an entry's const weights, if they have one."""
        if not self.product.factors.balances:
            return None
        return View(self._panels(packed, None).of_entry(entry).pointer + self._panels_bytes, F32)

    @property
    def finds_balance(self) -> bool:
        """Whether each call has to find the balance of its weights."""
        return self.product.factors.balances and not self.problem.weights.const

    def cycles(self, m: Int, n: Int, k: Int) -> Int:
        return self.product.cycles(m, n, k) + self.output.cycles(m, n)

    def pack_entry(self, args: Arguments, packed: Value, entry: Int) -> None:
        zero_point = Constants().zero_point(args, "weights")
        panels = self._panels(packed, zero_point).of_entry(entry)
        k, n = self.problem.k or 0, self.problem.n or 0
        original = replace(self._original(args, entry), balance=self.kept_balance(packed, entry))
        if original.balance:  # the panels' place is still free
            find_balance(original.view, k, n, original.balance, self.target.lanes, View(panels.pointer, F32))
            temper_balance(original.balance, k, args.view("src_gains") if "src_gains" in args.signature.slots else None)
        pack_matrix(panels, n, 0, k, original)

    def weights(self, args: Arguments, local: Value, entry: Int | None = None, balance: View | None = None) -> Weights:
        """The weights of one entry or, if they need no packing in the call, of all."""
        schedule = self.schedule
        zero_point = self.constants.zero_point(args, "weights")
        if schedule.in_place:
            return InPlace(
                lambda each: self.operands.weights(args, each if entry is None else entry), self.target.lanes
            )
        if self.problem.weights.const:
            return self._panels(args.packed, zero_point).of_entry(0 if entry is None else entry)
        assert entry is not None
        original = replace(self._original(args, entry), balance=balance)
        return Unpacked(original, Panels(self.product.format, local, schedule.block_k, zero_point))

    def expansions(self, local: Value) -> Value:
        """The product's own scratch."""
        return local + self._packed_bytes

    def _panels(self, packed: Value, zero_point: Value | None) -> Panels:
        panels = Panels(self.product.format, packed + self.constants.bytes, self.problem.k or 0, zero_point)
        return replace(panels, entry_bytes=self.matrix_bytes) if isinstance(self.config, Brgemm) else panels

    def _original(self, args: Arguments, entry: Int) -> Original:
        weights = self.problem.weights

        def header(field: str, row: Int) -> View:
            values = args.view(f"weights_{field}")
            return values[row // weights.group] if weights.group and len(values.strides) == 2 else values

        unit = 1 if self.problem.k is None else math.gcd(self.problem.k, self.schedule.block_k)
        return Original(self.operands.weights(args, entry), weights.transposed, header, unit)
