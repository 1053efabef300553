"""Attention, in f32 or, for entries that are long enough, with both products rounded to the config's `precision`."""

from collections.abc import Iterator, Sequence
from typing import Any

from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.targets import Target
from kernelgen.lang import Bool, Int, Value, equal, maximum, minimum, select
from kernelgen.ops.attention.floats import Attend
from kernelgen.ops.attention.rounded import AttendRounded
from kernelgen.ops.program import Arguments, CallPlan, CpuOp
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.attention import AttentionSchedule, fewest_rounded, rounded_arithmetic


def attention(config: AttentionConfig, target: Target, schedule: AttentionSchedule) -> CpuOp[Any, AttentionSchedule]:
    arithmetic = rounded_arithmetic(config, target)
    return ByLength(config, target, schedule, arithmetic) if arithmetic else Attend(config, target, schedule)


class ByLength(CpuOp[AttentionConfig, AttentionSchedule]):
    """An entry's own numbers of queries and keys decide, so that its bits depend on no other entry.

    Where entries differ in length, a first phase takes the short ones, and a second the long ones.
    """

    def __init__(
        self, config: AttentionConfig, target: Target, schedule: AttentionSchedule, arithmetic: Arithmetic
    ) -> None:
        super().__init__(config, target, schedule)
        self._fewest = fewest_rounded(config, arithmetic)
        self._short = Attend(config, target, schedule, lambda lengths: equal(self._is_long(lengths), False))
        self._long = AttendRounded(config, target, schedule, self._is_long, arithmetic)
        self.multiplies = arithmetic.rounded_type

    def _is_long(self, lengths: Sequence[Int]) -> Bool:
        *_, queries, keys = lengths
        return minimum(queries, keys) >= self._fewest

    def _has_long(self, args: Arguments) -> Bool:
        return self._is_long(self._short.extents(args))

    def _chosen(self, args: Arguments, phase: Value) -> Iterator[Attend]:
        for is_long in args.f.branch(phase > 0 if self._short.is_ragged else self._has_long(args)):
            yield self._long if is_long else self._short

    def plan(self, args: Arguments) -> CallPlan:
        short, long = self._short.plan(args), self._long.plan(args)
        has_long = self._has_long(args)
        phases = select(has_long, 2, 1) if self._short.is_ragged else 1
        scratch = maximum(short.thread_bytes, select(has_long, long.thread_bytes, 0))
        return CallPlan(select(has_long, long.work, short.work), phases, thread_bytes=scratch)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        count = args.f.var(0)
        for program in self._chosen(args, phase):
            count.value = program.tasks(args, phase)
        return count.value

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        for program in self._chosen(args, phase):
            program.run(args, phase, begin, end, shared, local)
