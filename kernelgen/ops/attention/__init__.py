"""Attention. Its kernel holds up to three programs, and a call's numbers of queries and keys choose among them.

| program | for | its products |
|---|---|---|
| `Attend`, or a decoder's `AttendInSegments` | any call | pack the keys, and run in f32 |
| `AttendFew` | a decoder's few queries | read the cache as it is, and give the same bits |
| `AttendRounded` | long entries at a lower `precision` | round both operands |
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.targets import Target
from kernelgen.lang import Bool, Int, Value, equal, maximum, minimum, select
from kernelgen.ops.attention.few import AttendFew
from kernelgen.ops.attention.floats import Attend
from kernelgen.ops.attention.rounded import AttendRounded
from kernelgen.ops.attention.segments import AttendInSegments
from kernelgen.ops.program import Arguments, CallPlan, CpuOp, Either
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.attention import FEW_ROWS, AttentionSchedule, decodes, fewest_rounded, rounded_arithmetic


def attention(config: AttentionConfig, target: Target, schedule: AttentionSchedule) -> CpuOp[Any, AttentionSchedule]:
    arithmetic = rounded_arithmetic(config, target)
    floats = AttendInSegments if decodes(config, target) else Attend
    usual = ByLength(config, target, schedule, arithmetic, floats) if arithmetic else floats(config, target, schedule)
    if floats is Attend:
        return usual
    most_queries = fewest_rounded(config, arithmetic) - 1 if arithmetic else FEW_ROWS
    return ByQueries(AttendFew(config, target, schedule, most_queries), usual)


class ByQueries(Either[AttentionConfig, AttentionSchedule]):
    def __init__(self, few: AttendFew, usual: CpuOp[AttentionConfig, AttentionSchedule]) -> None:
        super().__init__(few.config, few.target, few.schedule)
        self._few = few
        self._usual = usual
        self.multiplies = usual.multiplies

    def chosen(self, args: Arguments) -> Iterator[CpuOp[AttentionConfig, AttentionSchedule]]:
        for is_few in args.f.branch(self._few.takes_call(args)):
            yield self._few if is_few else self._usual

    def plan(self, args: Arguments) -> CallPlan:
        numbers = {field.name: args.f.var(0) for field in fields(CallPlan)}
        for program in self.chosen(args):
            plan = program.plan(args)
            for name, number in numbers.items():
                number.value = getattr(plan, name)
        return CallPlan(**{name: number.value for name, number in numbers.items()})

    def work(self, args: Arguments, phase: Value) -> Int:
        return self.of_chosen(args, lambda program: program.work(args, phase))


class ByLength(CpuOp[AttentionConfig, AttentionSchedule]):
    """An entry's own numbers of queries and keys decide, so that its bits depend on no other entry.

    Where entries differ in length, a first phase takes the short ones, and a second the long ones.
    """

    def __init__(
        self,
        config: AttentionConfig,
        target: Target,
        schedule: AttentionSchedule,
        arithmetic: Arithmetic,
        floats: type[Attend],
    ) -> None:
        super().__init__(config, target, schedule)
        self._fewest = fewest_rounded(config, arithmetic)
        self._short = floats(config, target, schedule, lambda lengths: equal(self._is_long(lengths), False))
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
