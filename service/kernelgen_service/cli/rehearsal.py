"""Runs a model as so many threads would, on one: it takes the runtime's place, and times each thread's share in turn.

So a share's time includes what the thread must repeat, such as the transform of an input that several threads need.
"""

import ctypes
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p
from typing import NamedTuple

from kernelgen.runtime.job import own_piece, share_start, threads_repaid
from kernelgen.runtime.layout import KernelEntries, PlanRecord
from kernelgen.runtime.phases import NO_MEMORY
from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.loading.memory import aligned_buffer
from kernelgen_client.models.program import Program

_Execute = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
_Plan = CFUNCTYPE(c_int32, c_void_p, c_void_p)
_Count = CFUNCTYPE(c_int64, c_void_p, c_int64)
_Run = CFUNCTYPE(None, c_void_p, c_int64, c_int64, c_int64, c_void_p, c_void_p)


class TimedPhase(NamedTuple):
    tasks: int
    shares: list[float]  # the seconds of each thread


class TimedCall(NamedTuple):
    steps: Mapping[int, list[TimedPhase]]  # by their numbers, with the phases of all turns
    outside: float  # the seconds before the first step and after the last


class Rehearsal:
    def __init__(self, program: Program, feeds: Mapping[str, Array]) -> None:
        self._program = program
        self._scratch = aligned_buffer(0)
        self._callback = _Execute(self._execute)
        self._frame = program.new_frame()
        self._frame.words[self._frame.host["execute"]] = ctypes.cast(self._callback, c_void_p).value or 0
        inputs = program.model["inputs"]
        self._arrays = program.set_addresses(self._frame, inputs, program.with_stored_pasts(feeds))
        program.set_sizes(self._frame, inputs, [array.shape for array in self._arrays], {})
        program.resize(self._frame)
        self._error: BaseException | None = None
        self.call(1)  # which touches the workspace

    def call(self, threads: int) -> TimedCall:
        self._threads = threads
        self._steps = defaultdict[int, list[TimedPhase]](list)
        self._moments: list[float] = []  # at which steps began and ended
        start = time.perf_counter()
        try:
            self._program.finish(self._frame, self._program.model["outputs"], None)
        except MemoryError as error:
            raise self._error or error from None
        took = time.perf_counter() - start
        in_steps = self._moments[-1] - self._moments[0] if self._moments else 0
        return TimedCall(self._steps, took - in_steps)

    def _execute(self, _: int, kernel: int, block: int) -> int:
        """An exception cannot pass through the walker, so it ends the call with a status and is raised afterwards."""
        try:
            self._moments.append(time.perf_counter())
            status = self._step(_read(KernelEntries.fields, kernel), block)
            self._moments.append(time.perf_counter())
        except BaseException as error:
            self._error = error
            return NO_MEMORY
        return status

    def _step(self, kernel: Mapping[str, int], block: int) -> int:
        record = (c_int64 * len(PlanRecord.fields))()
        if status := int(_Plan(kernel["plan"])(block, record)):
            return status
        plan = _read(PlanRecord.fields, ctypes.addressof(record))
        if self._scratch.size < plan["shared_bytes"] + plan["thread_bytes"]:
            self._scratch = aligned_buffer(plan["shared_bytes"] + plan["thread_bytes"])
        shared = address_of(self._scratch)
        local = shared + plan["shared_bytes"]
        run = _Run(kernel["run"])

        def seconds(phase: int, begin: int, end: int) -> float:
            start = time.perf_counter()
            run(block, phase, begin, end, shared, local)
            return time.perf_counter() - start

        overhead = min(seconds(0, 0, 0) for _ in range(3))
        phases = self._steps[self._frame.words[self._frame.host["detail"]]]
        for phase in range(plan["phases"]):
            tasks = _Count(kernel["tasks"])(block, phase)
            work = min(plan["work"], _Count(kernel["work"])(block, phase))
            threads = min(tasks, self._threads, threads_repaid(work))
            shares = [
                sum(max(seconds(phase, *piece) - overhead, 0) for piece in _pieces(tasks, index, threads))
                for index in range(threads)
            ]
            if tasks:
                phases.append(TimedPhase(tasks, shares))
        return 0


def _read(fields: tuple[str, ...], address: int) -> dict[str, int]:
    return dict(zip(fields, (c_int64 * len(fields)).from_address(address), strict=True))


def _pieces(tasks: int, index: int, threads: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of tasks in which a thread runs its share, if no other thread takes any of it."""
    begin = share_start(tasks, index, threads)
    end = share_start(tasks, index + 1, threads)
    while begin < end:
        cut = begin + own_piece(end - begin) if threads > 1 else end
        yield begin, cut
        begin = cut
