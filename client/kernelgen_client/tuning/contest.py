"""Choosing the fastest of a kernel's candidate schedules on this CPU."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from tqdm import tqdm

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ServiceError
from kernelgen_client.kernel import Kernel
from kernelgen_client.tuning.workload import Sizes, agree, random_arguments, size_sets

MIN_GAIN = 1.03  # a smaller win keeps the default, however steady it is
MAX_LOSS = 0.98  # and so does a win that is slower than this at any one size
_SAMPLE_SECONDS = 0.002
_MIN_ROUNDS = 3
_MIN_FINAL_ROUNDS = 9
_MAX_ROUNDS = 200
_PACKED_BYTES = 2 << 30  # each candidate holds its own copy of the const arguments

Schedule = dict[str, Any]
Round = Sequence[float]  # seconds a call, for each set of sizes


@dataclass(frozen=True)
class Tuning:
    """What `Client.tune` found."""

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

    def score(self) -> float:
        return statistics.geometric_mean(map(statistics.median, zip(*self.rounds, strict=True)))


def time_calls(call: Callable[[], object], count: int) -> float:
    call()  # brings its own data back into the caches
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


def speedup_beyond_noise(default: Sequence[Round], challenger: Sequence[Round]) -> float | None:
    """The challenger's speedup from rounds timed in turns, if it is large and steady enough and costs no size."""
    ratios = [[a / b for a, b in zip(*pair, strict=True)] for pair in zip(default, challenger, strict=True)]
    overall = [statistics.geometric_mean(row) for row in ratios]
    lower_quartile, median, _ = statistics.quantiles(overall, n=4)
    worst_size = min(map(statistics.median, zip(*ratios, strict=True)))
    return median if median >= MIN_GAIN and lower_quartile > 1 and worst_size >= MAX_LOSS else None


class Contest:
    """Finds the fastest schedule within a budget of seconds.

    Up to half of the budget goes to building candidates. Each heat then times them and drops the slower half, and in
    the final the last one left is timed against the default.
    """

    def __init__(self, fetch: Callable[[Schedule], Kernel], budget: float, progress: bool) -> None:
        self._fetch = fetch
        self._budget = budget
        self._progress = progress

    def run(self, schedules: list[Schedule], sizes: Sizes, cpu: str) -> Tuning:
        """The first schedule is the default. The second is tried whatever the budget."""
        self._start = time.monotonic()
        first = self._fetch(schedules[0])
        sets = size_sets(first.manifest, sizes)
        self._roles = {argument["name"]: argument["role"] for argument in first.manifest["arguments"]}
        self._workloads = [random_arguments(first.manifest, each) for each in sets]
        self._scratch = [self._outputs(workload) for workload in self._workloads]
        default, expected = self._enter(schedules[0], first)
        self._counts = [math.ceil(_SAMPLE_SECONDS / max(time_calls(call, 1), 1e-7)) for call in default.calls]

        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
        with tqdm(total=self._budget, bar_format=shape, disable=not self._progress, leave=False) as self._bar:
            rivals, rejected = self._recruit(schedules[1:], expected)
            tried = 1 + len(rivals) + len(rejected)
            winner, speedup = default, None
            if rivals:
                challenger = self._heats(rivals)
                challenger.rounds.clear()  # it won the heats on these timings, so they are biased in its favour
                self._time([default, challenger], self._budget, _MIN_FINAL_ROUNDS)
                if speedup := speedup_beyond_noise(default.rounds, challenger.rounds):
                    winner = challenger
        return Tuning(
            key=winner.key,
            target=first.target,
            cpu=cpu,
            schedule=winner.schedule,
            improved=winner is not default,
            speedup=speedup or 1.0,
            sizes=sets,
            tried=tried,
            candidates=len(schedules),
            rejected=rejected,
        )

    def _enter(self, schedule: Schedule, kernel: Kernel) -> tuple[Entrant, list[Array]]:
        """The kernel bound to each workload, and its results."""
        entrant = Entrant(schedule, kernel.key, [])
        results: list[Array] = []
        packed: dict[object, Kernel] = {}
        for workload, scratch in zip(self._workloads, self._scratch, strict=True):
            consts, inputs = self._having(workload, "const"), self._having(workload, "input")
            shapes = tuple(array.shape for array in consts.values())
            if shapes not in packed:
                packed[shapes] = kernel.bind(**consts)
            outputs = self._outputs(workload)
            packed[shapes](**inputs, **outputs)
            results += outputs.values()
            entrant.calls.append(packed[shapes].bind(**inputs, **scratch))
        return entrant, results

    def _outputs(self, workload: Mapping[str, Any]) -> dict[str, Array]:
        """Copies, since a kernel that adds to its output must find the same values there as every other."""
        return {name: array.copy() for name, array in self._having(workload, "output", "inout").items()}

    def _having(self, workload: Mapping[str, Any], *roles: str) -> dict[str, Any]:
        return {name: value for name, value in workload.items() if self._roles[name] in roles}

    def _recruit(
        self, schedules: list[Schedule], expected: list[Array]
    ) -> tuple[list[Entrant], list[tuple[Schedule, str]]]:
        rivals, rejected = [], []
        packed_bytes = sum(array.nbytes for array in self._having(self._workloads[-1], "const").values())
        for index, schedule in enumerate(schedules):
            spent = self._show(f"building {index + 1} of {len(schedules)}")
            if index and (spent > self._budget / 2 or (index + 2) * packed_bytes > _PACKED_BYTES):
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
            spent = self._show(f"timing {len(rivals)}")
            self._time(rivals, spent + (self._budget - spent) / stages, _MIN_ROUNDS)
            rivals = sorted(rivals, key=Entrant.score)[: (len(rivals) + 1) // 2]
        return rivals[0]

    def _time(self, entrants: list[Entrant], until: float, least: int) -> None:
        """In turns, and in alternating order, so that a noisy neighbour slows all alike."""
        for number in range(_MAX_ROUNDS):
            if self._show(f"timing {len(entrants)}") > until and len(entrants[0].rounds) >= least:
                break
            for entrant in entrants[:: -1 if number % 2 else 1]:
                entrant.rounds.append(list(map(time_calls, entrant.calls, self._counts)))

    def _show(self, activity: str) -> float:
        """Update the progress bar, and return the seconds spent so far."""
        spent = time.monotonic() - self._start
        self._bar.set_description_str(activity, refresh=False)
        self._bar.update(min(spent, self._budget) - self._bar.n)
        return spent
