"""Chooses a schedule for each of a model's kernels, by its steps' times inside whole calls.

One build of the model tries a candidate for many kernels at once, since each step is timed on its own.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import KernelgenError
from kernelgen_client.timing import medians, take_turns
from kernelgen_client.tuning.budget import TimeBudget
from kernelgen_client.tuning.contest import MIN_GAIN, Round, Schedule, speedup_beyond_noise, speedups_by_round
from kernelgen_client.tuning.workload import outputs_agree

MIN_MODEL_GAIN = 1.01
MAX_MODEL_LOSS = 0.99  # at any one size
CHANCE = 0.05  # that a model which is no faster wins as many of the final's rounds as a winner must
SMALLEST_SHARE = 0.003  # of a call; a kernel with less is left alone
UNFUSED = {"fused": False}
_HEATS_SHARE = 0.65  # of the budget
_PLAYOFF_SHARE = 0.15
_FINAL_SHARE = 0.2
_HEAT_SECONDS = 0.5
_HEAT_GAIN = (1 + MIN_GAIN) / 2  # a candidate needs this speedup in a heat to reach the playoff
_HEAT_ROUNDS = 3
_PLAYOFF_ROUNDS = 5
_FINAL_ROUNDS = 3  # in each load
_FINAL_LOADS = 3
_BUILD_SECONDS = 1.0  # the first guess for one kernel
_TICK = 1e-7  # what a kernel counts for in a call that does not reach it

Choice = dict[str, Schedule]  # by the kernel's name


class ModelStep(NamedTuple):
    """One step of a model."""

    kernel: str
    kind: str
    nodes: Sequence[int]


class Build(Protocol):
    """A model with one schedule, loaded. Each list has an item for each feed."""

    key: str
    steps: Sequence[ModelStep]
    outputs: Sequence[Sequence[Array]]  # of its first calls, so that random operators agree too

    def time_calls(self) -> Round: ...

    def time_steps(self) -> Sequence[Sequence[float]]: ...


@dataclass(frozen=True)
class KernelTuning:
    """A kernel of a model for which another schedule won."""

    name: str
    kind: str
    steps: int
    share: float  # of a call with the default schedules
    speedup: float  # of those steps
    default: Schedule
    schedule: Schedule


class Outcome(NamedTuple):
    key: str
    speedups: list[float]  # for each feed
    winners: list[KernelTuning]
    tried: int
    rejected: list[tuple[Schedule, str]]


def _median_speedup(default: Sequence[Round], challenger: Sequence[Round]) -> float:
    return statistics.median(map(statistics.geometric_mean, speedups_by_round(default, challenger)))


def model_wins(default: Sequence[Round], challenger: Sequence[Round]) -> list[float] | None:
    """Return each size's speedup, if the challenger wins more rounds than chance explains and loses at no size."""
    by_round = speedups_by_round(default, challenger)
    speedups = medians(by_round)
    rounds = len(by_round)
    won = sum(1 for row in by_round if math.prod(row) > 1)
    is_steady = sum(math.comb(rounds, count) for count in range(won, rounds + 1)) <= CHANCE * 2**rounds
    is_enough = statistics.geometric_mean(speedups) >= MIN_MODEL_GAIN and min(speedups) >= MAX_MODEL_LOSS
    return speedups if is_steady and is_enough else None


class Search:
    """Heats try candidates for the kernels that cost most. A playoff times each kernel's best one afresh, and in the
    final whole calls with those that remain are timed against the default."""

    def __init__(self, build: Callable[[Choice], Build], budget: float, progress: bool) -> None:
        self._build = build
        self._seconds = budget
        self._progress = progress
        self._rejected: list[tuple[Schedule, str]] = []

    def run(self, offered: Mapping[str, Sequence[Schedule]], current: Choice) -> Outcome:
        """Each kernel's default comes first in `offered`. The `current` winners are tried whatever the budget."""
        self._default = self._build({})
        with TimeBudget(self._seconds, self._progress) as self._budget:
            shares = self._shares()
            waiting = {name: list(offered[name][1:]) for name in shares}
            current = {name: each for name, each in current.items() if each in waiting.get(name, ())}
            best, tried = self._heats(waiting, shares, current)
            choice, gains = self._playoff(best)
            key, speedups = self._final(choice)
        if speedups is None:
            return Outcome(key, [1.0] * len(self._default.outputs), [], tried, self._rejected)
        kinds = {step.kernel: step.kind for step in self._default.steps}
        counts = Counter(step.kernel for step in self._default.steps)
        winners = [
            KernelTuning(name, kinds[name], counts[name], shares[name], gains[name], offered[name][0], schedule)
            for name, schedule in choice.items()
        ]
        winners.sort(key=lambda winner: winner.share * (1 - 1 / winner.speedup), reverse=True)
        return Outcome(key, speedups, winners, tried, self._rejected)

    def _shares(self) -> dict[str, float]:
        """Return each kernel's share of a call, at the size where that is largest."""
        rounds = [self._by_kernel(self._default, {}) for _ in range(_HEAT_ROUNDS)]
        times = {name: list(map(min, zip(*(each[name] for each in rounds), strict=True))) for name in rounds[0]}
        totals = list(map(sum, zip(*times.values(), strict=True)))
        return {name: max(a / b for a, b in zip(own, totals, strict=True)) for name, own in times.items()}

    def _heats(
        self, waiting: dict[str, list[Schedule]], shares: Mapping[str, float], choice: Choice
    ) -> tuple[Choice, int]:
        """Return the fastest candidate of each kernel that has a promising one, and how many were tried.

        The first heat tries `choice`, unless that is empty.
        """
        best: Choice = {}
        gains = dict.fromkeys(waiting, _HEAT_GAIN)
        tries = dict.fromkeys(waiting, 0)
        build_seconds = _BUILD_SECONDS
        while True:
            self._budget.show("trying candidates")
            left = _HEATS_SHARE * self._seconds - self._budget.spent()
            if left <= 0 and any(tries.values()):
                break
            # A kernel's later candidates promise less. A heat leaves time for more, for the costliest kernels' sake.
            promise = {x: shares[x] / (1 + tries[x]) for x in waiting if waiting[x] and shares[x] >= SMALLEST_SHARE}
            ranked = sorted(promise, key=lambda name: -promise[name])[: max(1, int(left / 3 / build_seconds))]
            choice = choice or {x: waiting[x][0] for x in ranked if promise[x] >= promise[ranked[0]] / 4}
            if not choice:
                break
            for name, schedule in choice.items():
                waiting[name].remove(schedule)
                tries[name] += 1
            start = self._budget.spent()
            choice, build = self._admit(choice, checks=False)
            build_seconds = max((self._budget.spent() - start) / max(len(choice), 1), 1e-3)
            self._budget.show("timing")
            compared = self._compare(build, choice, min(_HEAT_SECONDS, self._seconds / 20), _HEAT_ROUNDS)
            for name, rounds in compared.items():
                speedup = _median_speedup(*rounds)
                if speedup > gains[name]:
                    gains[name] = speedup
                    best[name] = choice[name]
            choice = {}
            del build  # and its weights, before the next one has its own
        return best, sum(tries.values())

    def _playoff(self, choice: Choice) -> tuple[Choice, dict[str, float]]:
        """Time the heats' winners afresh, since the timings that they won on are biased in their favour."""
        choice, build = self._admit(choice, checks=True)
        self._budget.show("timing the best")
        compared = self._compare(build, choice, _PLAYOFF_SHARE * self._seconds, _PLAYOFF_ROUNDS)
        gains = {name: gain for name, pair in compared.items() if (gain := speedup_beyond_noise(*pair))}
        return {name: choice[name] for name in gains}, gains

    def _final(self, choice: Choice) -> tuple[str, list[float] | None]:
        """Return the winning build's key, and its speedups unless it is the default.

        Where a build's memory happens to lie changes its speed too, so the choice must lead in several loads.
        """
        if not choice:
            return self._default.key, None
        self._budget.show("timing whole calls")
        default: list[Round] = []
        chosen: list[Round] = []
        for _ in range(_FINAL_LOADS):
            self._default = self._build({})
            build = self._build(choice)
            has_time = self._budget.allow(_FINAL_SHARE * self._seconds / _FINAL_LOADS)
            before, after = take_turns([self._default.time_calls, build.time_calls], has_time, _FINAL_ROUNDS)
            if _median_speedup(before, after) <= 1 or not self._agrees(build):
                return self._default.key, None
            default += before
            chosen += after
            key = build.key
            del build
        speedups = model_wins(default, chosen)
        return (key, speedups) if speedups else (self._default.key, None)

    def _admit(self, choice: Choice, *, checks: bool, accepted: Choice | None = None) -> tuple[Choice, Build | None]:
        """Bisect for the part of `choice` that builds and, with `checks`, gives the default's results. Build that."""
        accepted = accepted or {}
        if not choice:
            return accepted, None
        try:
            build = self._build(accepted | choice)
            if not checks or self._agrees(build):
                return accepted | choice, build
            cause = "the model's results differ from the default's"
            del build
        except KernelgenError as error:
            cause = str(error)
        if len(choice) == 1:
            self._rejected.append(({"kernels": choice}, cause))
            return accepted, self._build(accepted) if accepted else None
        items = list(choice.items())
        accepted = self._admit(dict(items[: len(items) // 2]), checks=checks, accepted=accepted)[0]
        return self._admit(dict(items[len(items) // 2 :]), checks=checks, accepted=accepted)

    def _agrees(self, build: Build) -> bool:
        return all(map(outputs_agree, self._default.outputs, build.outputs))

    def _compare(
        self, build: Build | None, choice: Choice, seconds: float, least: int
    ) -> dict[str, tuple[list[Round], list[Round]]]:
        """Time each chosen kernel in the default build and in this one, unless unfusing another has removed it."""
        if build is None:
            return {}
        measures = [partial(self._by_kernel, self._default, {}), partial(self._by_kernel, build, choice)]
        before, after = take_turns(measures, self._budget.allow(seconds), least)
        return {name: ([x[name] for x in before], [x[name] for x in after]) for name in choice if name in after[0]}

    def _by_kernel(self, build: Build, choice: Choice) -> Mapping[str, Round]:
        """Time one round, and sum it by the default's kernels. An unfused one gets the steps that took its nodes."""
        steps = (step for step in self._default.steps if choice.get(step.kernel) == UNFUSED)
        owners = {node: step.kernel for step in steps for node in step.nodes}
        kept = {(step.kernel, *step.nodes) for step in self._default.steps}  # several steps may name one node
        names = [
            kernel if (kernel, *nodes) in kept else next((owners[x] for x in nodes if x in owners), kernel)
            for kernel, _, nodes in build.steps
        ]
        times = build.time_steps()
        totals = defaultdict[str, list[float]](lambda: [_TICK] * len(times))
        for feed, seconds in enumerate(times):
            for name, took in zip(names, seconds, strict=True):
                totals[name][feed] += took
        return totals
