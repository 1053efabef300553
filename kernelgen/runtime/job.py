"""A planned call that may use several threads, and the choice of threads for each of its phases."""

from typing import NamedTuple

from kernelgen.hardware.dtypes import S64
from kernelgen.lang import Int, Value, maximum, minimum
from kernelgen.runtime.layout import Kernel, Plan, Record, State, is_null

# The least work, in cycles, that a phase must have for each thread: about twice the cost of a fork and join.
WORK_A_THREAD = 4000


class Phase(NamedTuple):
    number: Value
    tasks: Value
    threads: Value  # at most `tasks`, so 0 for an empty phase


class Job(Record):
    """It lies on the caller's stack, and no thread writes it while others take part."""

    fields = (
        "state",
        "kernel",
        "block",
        "plan",
        "shared",  # the call's shared scratch, which the caller's own scratch follows
        "phase_work",  # the kernel's `work` entry, or null to take `average_work` for every phase
        "average_work",
    )

    @property
    def state(self) -> State:
        return State(self.pointer("state"))

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.pointer("kernel"))

    @property
    def plan(self) -> Plan:
        return Plan(self.pointer("plan"))

    @property
    def callers_scratch(self) -> Value:
        return self.pointer("shared") + self.plan["shared_bytes"]

    def phase(self, number: Int, limit: Value) -> Phase:
        """A phase with as many threads as its work repays, up to `limit`. Every thread that asks gets one answer."""
        f, block = self.f, self.pointer("block")
        tasks = f.call_pointer(self.kernel.pointer("tasks"), S64, block, number)
        threads = f.var(minimum(tasks, limit))
        for _ in f.when(threads.value > 1):  # so the short steps of a small RNN, of one task each, skip the question
            work = f.var(self["average_work"])
            for _ in f.when(~is_null(self.pointer("phase_work"))):
                work.value = f.call_pointer(self.pointer("phase_work"), S64, block, number)
            threads.value = minimum(threads.value, maximum(work.value, WORK_A_THREAD) // WORK_A_THREAD)
        return Phase(f.value(number), tasks, threads.value)

    def run(self, phase: Phase, begin: Int, end: Int, scratch: Value) -> None:
        """Those tasks of the phase, on this thread."""
        arguments = self.pointer("block"), phase.number, begin, end, self.pointer("shared"), scratch
        self.f.call_pointer(self.kernel.pointer("run"), None, *arguments)
