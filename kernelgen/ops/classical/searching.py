"""Binary search in a sorted table. A task is one key."""

from typing import Any

from kernelgen.config.steps import Find
from kernelgen.lang import Int, Value, select
from kernelgen.ops.program import Arguments, CallPlan, CpuOp


class Finding(CpuOp[Find, Any]):
    def plan(self, args: Arguments) -> CallPlan:
        return CallPlan(args.size("count") * 30)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return args.size("count")

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        """The steps do not depend on the key, so no branch is mispredicted, and the searches of neighbours overlap."""
        f = args.f
        keys, table, dst = map(args.view, ("keys", "table", "dst"))
        length = args.size("n")
        for index in f.loop(begin, end):
            key = keys.get(index)
            place = f.var(0)
            span = f.var(length)
            for _ in f.repeat(lambda: span.value > 1):  # noqa: B023
                half = span.value >> 1
                place.value += half & -(table.get(place.value + half) <= key).to(half.dtype)
                span.value -= half
            dst.set(index, select(table.get(place.value).eq(key), place.value, length))
