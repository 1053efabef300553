"""Chooses the fastest of a kernel's candidate schedules on this CPU."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ServiceError
from kernelgen_client.kernel import Kernel
from kernelgen_client.timing import medians, take_turns, time_call
from kernelgen_client.tuning.budget import TimeBudget
from kernelgen_client.tuning.workload import Sizes, agree, random_arguments, size_sets

MIN_GAIN = 1.03  # a smaller win keeps the default, however steady it is
MAX_LOSS = 0.98  # and so does a win that is slower than this at any one size
_BURST_SECONDS = 0.001
_MIN_ROUNDS = 3
_MIN_FINAL_ROUNDS = 9
_PACKED_BYTES = 2 << 30  # each candidate holds its own copy of the const arguments

Schedule = dict[str, Any]
Round = Sequence[float]  # seconds a call, for each set of sizes


@dataclass(frozen=True)
class Tuning:
    """The result of `Client.tune`."""

    key: str
    target: str
    cpu: str
    schedule: Schedule  # the winner's, which is the default's unless `improved`
    improved: bool
    speedup: float  # over the default: the geometric mean over `sizes`
    sizes: list[dict[str, int]]
    tried: int
    candidates: int
    rejected: list[tuple[Schedule, str]]  # those that could not be built, or gave another result than the default


@dataclass(eq=False)
class Entrant:
    schedule: Schedule
    key: str
    calls: list[Callable[[], object]]
    rounds: list[Round] = field(default_factory=list)

    def time_round(self) -> Round:
        return [time_call(call, _BURST_SECONDS) for call in self.calls]

    def score(self) -> float:
        return statistics.geometric_mean(medians(self.rounds))


def speedups_by_round(default: Sequence[Round], challenger: Sequence[Round]) -> list[list[float]]:
    """Return the challenger's speedup in each round and at each size."""
    return [[a / b for a, b in zip(*pair, strict=True)] for pair in zip(default, challenger, strict=True)]


def speedup_beyond_noise(default: Sequence[Round], challenger: Sequence[Round]) -> float | None:
    """Return the challenger's speedup if it is large and steady enough, and no size is slower for it."""
    speedups = speedups_by_round(default, challenger)
    lower_quartile, median, _ = statistics.quantiles(map(statistics.geometric_mean, speedups), n=4)
    if median >= MIN_GAIN and lower_quartile > 1 and min(medians(speedups)) >= MAX_LOSS:
        return median
    return None


class Contest:
    """Finds the fastest schedule within a budget of seconds.

    Up to half of the budget goes to building candidates. Each heat then times them and drops the slower half, and in
    the final the last one left is timed against the default.
    """

    def __init__(self, fetch: Callable[[Schedule], Kernel], budget: float, progress: bool) -> None:
        self._fetch = fetch
        self._seconds = budget
        self._progress = progress

    def run(self, schedules: list[Schedule], sizes: Sizes, cpu: str) -> Tuning:
        """The first schedule is the default. The second is tried whatever the budget."""
        with TimeBudget(self._seconds, self._progress) as self._budget:
            first = self._fetch(schedules[0])
            sets = size_sets(first.manifest, sizes)
            self._roles = {argument["name"]: argument["role"] for argument in first.manifest["arguments"]}
            self._workloads = [random_arguments(first.manifest, each) for each in sets]
            self._scratch = [self._outputs(workload) for workload in self._workloads]
            default, expected = self._enter(schedules[0], first)
            rivals, rejected = self._recruit(schedules[1:], expected)
            winner, speedup = self._final(default, self._heats(rivals)) if rivals else (default, 1.0)
        return Tuning(
            key=winner.key,
            target=first.target,
            cpu=cpu,
            schedule=winner.schedule,
            improved=winner is not default,
            speedup=speedup,
            sizes=sets,
            tried=1 + len(rivals) + len(rejected),
            candidates=len(schedules),
            rejected=rejected,
        )

    def _enter(self, schedule: Schedule, kernel: Kernel) -> tuple[Entrant, list[Array]]:
        """Bind the kernel to each workload, and run it once for its results."""
        entrant = Entrant(schedule, kernel.key, [])
        results: list[Array] = []
        packed: dict[object, Kernel] = {}
        for workload, scratch in zip(self._workloads, self._scratch, strict=True):
            consts = self._having(workload, "const")
            inputs = self._having(workload, "input")
            shapes = tuple(array.shape for array in consts.values())
            if shapes not in packed:
                packed[shapes] = kernel.bind(**consts)
            outputs = self._outputs(workload)
            packed[shapes](**inputs, **outputs)
            results += outputs.values()
            entrant.calls.append(packed[shapes].bind(**inputs, **scratch))
        return entrant, results

    def _outputs(self, workload: Mapping[str, Any]) -> dict[str, Array]:
        """Copy the outputs, since every kernel that adds to its output must find the same values there."""
        return {name: array.copy() for name, array in self._having(workload, "output", "inout").items()}

    def _having(self, workload: Mapping[str, Any], *roles: str) -> dict[str, Any]:
        return {name: value for name, value in workload.items() if self._roles[name] in roles}

    def _recruit(
        self, schedules: list[Schedule], expected: list[Array]
    ) -> tuple[list[Entrant], list[tuple[Schedule, str]]]:
        """Build candidates while time and memory last. Return those that agree with the default, and the others."""
        rivals = []
        rejected = []
        packed_bytes = sum(array.nbytes for array in self._having(self._workloads[-1], "const").values())
        for index, schedule in enumerate(schedules):
            self._budget.show(f"building {index + 1} of {len(schedules)}")
            is_late = self._budget.spent() > self._seconds / 2
            if index > 0 and (is_late or (index + 2) * packed_bytes > _PACKED_BYTES):
                break
            try:
                entrant, results = self._enter(schedule, self._fetch(schedule))
            except ServiceError as error:
                rejected.append((schedule, str(error)))
                continue
            if all(map(agree, expected, results)):
                rivals.append(entrant)
            else:
                rejected.append((schedule, "its result differs from the default's"))
        return rivals, rejected

    def _heats(self, rivals: list[Entrant]) -> Entrant:
        while len(rivals) > 1:
            stages = math.ceil(math.log2(len(rivals))) + 2  # a share of the time for each heat, two for the final
            self._time(rivals, self._budget.left() / stages, _MIN_ROUNDS)
            rivals = sorted(rivals, key=Entrant.score)[: (len(rivals) + 1) // 2]
        return rivals[0]

    def _final(self, default: Entrant, challenger: Entrant) -> tuple[Entrant, float]:
        """Return the winner and its speedup."""
        challenger.rounds.clear()  # it won the heats on these timings, so they are biased in its favour
        self._time([default, challenger], self._budget.left(), _MIN_FINAL_ROUNDS)
        speedup = speedup_beyond_noise(default.rounds, challenger.rounds)
        return (challenger, speedup) if speedup else (default, 1.0)

    def _time(self, entrants: list[Entrant], seconds: float, least: int) -> None:
        """Add rounds for this long, and until each entrant has `least`."""
        self._budget.show(f"timing {len(entrants)}")
        measures = [entrant.time_round for entrant in entrants]
        results = take_turns(measures, self._budget.allow(seconds), least - len(entrants[0].rounds))
        for entrant, rounds in zip(entrants, results, strict=True):
            entrant.rounds += rounds
