"""Byte products whose length the call decides: matmul with a runtime k, and brgemm over any number of entries.

Up to `LONGEST_EXACT` terms they take the target's quickest instructions. A longer sum could overflow s32, so it takes
the method that adds blocks of k in f32.
"""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from kernelgen.config import Brgemm, Matmul
from kernelgen.config.product import LONGEST_EXACT
from kernelgen.hardware.targets import Target
from kernelgen.lang import Bool, Int, Value
from kernelgen.ops.brgemm import BatchReduce
from kernelgen.ops.matmul import Multiplication
from kernelgen.ops.program import Arguments, CallPlan, CpuOp, Either
from kernelgen.schedules.gemm import GemmSchedule, for_long_sums
from kernelgen.schedules.product import outgrows_s32


def gemm(config: Matmul | Brgemm, target: Target, schedule: GemmSchedule) -> CpuOp[Any, GemmSchedule]:
    """The program of a matmul or a brgemm."""
    most_terms = 2**63 if isinstance(config, Brgemm) else config.k
    if most_terms is None:
        most_terms = config.bounds("k")[1]
    if schedule.method != "long" and outgrows_s32(config, most_terms):
        return ShortOrLong(config, target, schedule)
    return _program(config, target, schedule)


def _program(config: Matmul | Brgemm, target: Target, schedule: GemmSchedule) -> CpuOp[Any, GemmSchedule]:
    if isinstance(config, Brgemm):
        return BatchReduce(config, target, schedule)
    return Multiplication(config, target, schedule)


class ShortOrLong(Either[Matmul | Brgemm, GemmSchedule]):
    def __init__(self, config: Matmul | Brgemm, target: Target, schedule: GemmSchedule) -> None:
        super().__init__(config, target, schedule)
        self._short = _program(config, target, schedule)
        self._long = _program(config, target, for_long_sums(config, target))
        self.packed_format = self._short.packed_format

    def chosen(self, args: Arguments) -> Iterator[CpuOp[Any, GemmSchedule]]:
        """Const weights fix the number of terms, so packing makes the same choice as every call."""
        terms = args.size("k", self.config.k)
        if isinstance(self.config, Brgemm):
            terms = terms * args.size("count")
        for is_short in args.f.branch(terms <= LONGEST_EXACT):
            yield self._short if is_short else self._long

    def packed_size(self, args: Arguments) -> Int:
        return self.of_chosen(args, lambda program: program.packed_size(args))

    def pack(self, args: Arguments, packed: Value) -> None:
        for program in self.chosen(args):
            program.pack(args, packed)

    def faults(self, args: Arguments) -> Iterator[tuple[str, Bool]]:
        return self._short.faults(args)

    def plan(self, args: Arguments) -> CallPlan:
        numbers = {field.name: args.f.var(0) for field in fields(CallPlan)}
        for program in self.chosen(args):
            plan = program.plan(args)
            for name, number in numbers.items():
                number.value = getattr(plan, name)
        return CallPlan(**{name: number.value for name, number in numbers.items()})

    def work(self, args: Arguments, phase: Value) -> Int:
        return self.of_chosen(args, lambda program: program.work(args, phase))
