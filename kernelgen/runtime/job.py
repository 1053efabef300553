"""A planned call that may use several threads, and the choice of threads for each of its phases."""

from typing import NamedTuple, TypeVar

from kernelgen.hardware.dtypes import S64
from kernelgen.lang import Int, Value, maximum, minimum
from kernelgen.runtime.layout import KernelEntries, PlanRecord, State
from kernelgen.runtime.structs import Struct

# The least work, in cycles, that a phase must have for each thread: about twice the cost of a fork and join.
WORK_A_THREAD = 4000

# These rules take plain numbers too, for the prediction of `kernelgen explain`.
N = TypeVar("N", int, Value)


def threads_repaid(work: N) -> N:
    return maximum(work, WORK_A_THREAD) // WORK_A_THREAD


def share_start(tasks: N, index: N, threads: N) -> N:
    """The first task of a thread's share. It rounds up, since the caller starts first and should have no less to do."""
    return (tasks * index + threads - 1) // threads


def own_piece(tasks: N) -> N:
    """How many tasks of its share a thread runs at once. Long pieces run best, but it leaves a quarter for others."""
    return tasks - tasks // 4


class Phase(NamedTuple):
    number: Value
    tasks: Value
    threads: Value  # at most `tasks`, so 0 for an empty phase


class Job(Struct):
    """It lies on the caller's stack, and no thread writes it while others take part."""

    fields = ("state", "kernel", "block", "plan", "shared")  # the caller's own scratch follows the shared one

    @property
    def state(self) -> State:
        return State(self.pointer("state"))

    @property
    def kernel(self) -> KernelEntries:
        return KernelEntries(self.pointer("kernel"))

    @property
    def plan(self) -> PlanRecord:
        return PlanRecord(self.pointer("plan"))

    @property
    def callers_scratch(self) -> Value:
        return self.pointer("shared") + self.plan["shared_bytes"]

    def phase(self, number: Int, limit: Value) -> Phase:
        """A phase with as many threads as its work repays, up to `limit`. Every thread that asks gets one answer."""
        f = self.f
        block = self.pointer("block")
        tasks = f.call_pointer(self.kernel.pointer("tasks"), S64, block, number)
        threads = f.var(minimum(tasks, limit))
        # The limit reflects the whole call's work already. The short steps of a small RNN have one task each.
        for _ in f.when((threads.value > 1) & (self.plan["phases"] > 1)):
            work = f.call_pointer(self.kernel.pointer("work"), S64, block, number)
            threads.value = minimum(threads.value, threads_repaid(work))
        return Phase(f.value(number), tasks, threads.value)

    def run_alone(self, phase: Phase) -> None:
        """Runs all of the phase on the calling thread."""
        self._run(phase, 0, phase.tasks, self.callers_scratch)

    def run_share(self, phase: Phase, index: Value, scratch: Value) -> None:
        """Runs one of the phase's equal shares. It is the same at every call, so its weights stay in a core's cache."""
        begin = share_start(phase.tasks, index, phase.threads)
        end = share_start(phase.tasks, index + 1, phase.threads)
        self._run(phase, begin, end, scratch)

    def _run(self, phase: Phase, begin: Int, end: Int, scratch: Value) -> None:
        arguments = self.pointer("block"), phase.number, begin, end, self.pointer("shared"), scratch
        self.f.call_pointer(self.kernel.pointer("run"), None, *arguments)
