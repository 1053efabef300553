"""Choosing a schedule for each of a model's kernels, by its steps' times inside whole calls.

One build of the model tries a candidate for many kernels at once, since each step is timed on its own.
"""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from tqdm import tqdm

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import KernelgenError
from kernelgen_client.tuning.contest import MIN_GAIN, Round, Schedule, speedup_beyond_noise
from kernelgen_client.tuning.workload import outputs_agree

MIN_MODEL_GAIN = 1.01
MAX_MODEL_LOSS = 0.99  # at any one size
CHANCE = 0.05  # that a model which is no faster wins as many of the final's rounds as a winner must
SMALLEST_SHARE = 0.003  # of a call; a kernel with less is left alone
UNFUSED = {"fused": False}
_HEATS_END, _PLAYOFF_END = 0.65, 0.8  # as parts of the budget
_HEAT_SECONDS = 0.5
_HEAT_ROUNDS, _PLAYOFF_ROUNDS, _FINAL_ROUNDS, _MAX_ROUNDS = 3, 5, 9, 200
_FINAL_LOADS = 3
_BUILD_SECONDS = 1.0  # the first guess for one kernel
_TICK = 1e-7  # what a kernel counts for in a call that does not reach it

T = TypeVar("T")
Choice = dict[str, Schedule]  # by the kernel's name


class Step(NamedTuple):
    kernel: str
    kind: str
    nodes: Sequence[int]


class Build(Protocol):
    """A model with one schedule, loaded. Each list has an item for each feed."""

    key: str
    steps: Sequence[Step]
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


def leads(default: Sequence[Round], challenger: Sequence[Round]) -> bool:
    return statistics.median(math.prod(a) / math.prod(b) for a, b in zip(default, challenger, strict=True)) > 1


def model_wins(default: Sequence[Round], challenger: Sequence[Round]) -> list[float] | None:
    """The speedup at each size, if the challenger wins more rounds than chance explains, and loses at no size."""
    ratios = [[a / b for a, b in zip(*pair, strict=True)] for pair in zip(default, challenger, strict=True)]
    speedups = list(map(statistics.median, zip(*ratios, strict=True)))
    rounds, won = len(ratios), sum(math.prod(row) > 1 for row in ratios)
    is_steady = sum(math.comb(rounds, count) for count in range(won, rounds + 1)) <= CHANCE * 2**rounds
    is_enough = statistics.geometric_mean(speedups) >= MIN_MODEL_GAIN and min(speedups) >= MAX_MODEL_LOSS
    return speedups if is_steady and is_enough else None


class Search:
    """Heats try candidates for the kernels that cost most. A playoff times each kernel's best one afresh, and in the
    final whole calls with those that remain are timed against the default."""

    def __init__(self, build: Callable[[Choice], Build], budget: float, progress: bool) -> None:
        self._build, self._budget, self._progress = build, budget, progress
        self._rejected: list[tuple[Schedule, str]] = []

    def run(self, offered: Mapping[str, Sequence[Schedule]], current: Choice) -> Outcome:
        """Each kernel's default comes first in `offered`. The `current` winners are tried whatever the budget."""
        self._default, self._start = self._build({}), time.monotonic()
        shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
        with tqdm(total=self._budget, bar_format=shape, disable=not self._progress, leave=False) as self._bar:
            shares = self._shares()
            waiting = {name: list(offered[name][1:]) for name in shares}
            current = {name: each for name, each in current.items() if each in waiting.get(name, ())}
            best, tried = self._heats(waiting, shares, current)
            choice, gains = self._playoff(best)
            key, speedups = self._final(choice)
        kinds = {step.kernel: step.kind for step in self._default.steps}
        counts = [step.kernel for step in self._default.steps].count
        winners = [
            KernelTuning(name, kinds[name], counts(name), shares[name], gains[name], offered[name][0], choice[name])
            for name in sorted(choice if speedups else (), key=lambda name: shares[name] * (1 / gains[name] - 1))
        ]
        return Outcome(key, speedups or [1.0] * len(self._default.outputs), winners, tried, self._rejected)

    def _shares(self) -> dict[str, float]:
        """Of each kernel, at the size where it has most."""
        rounds = [self._by_kernel(self._default, {}) for _ in range(_HEAT_ROUNDS)]
        times = {name: list(map(min, zip(*(each[name] for each in rounds), strict=True))) for name in rounds[0]}
        totals = list(map(sum, zip(*times.values(), strict=True)))
        return {name: max(a / b for a, b in zip(own, totals, strict=True)) for name, own in times.items()}

    def _heats(
        self, waiting: dict[str, list[Schedule]], shares: Mapping[str, float], choice: Choice
    ) -> tuple[Choice, int]:
        """The fastest candidate of each kernel that has a promising one, and how many were tried."""
        best: dict[str, tuple[float, Schedule]] = {}
        tries, each_takes = dict.fromkeys(waiting, 0), _BUILD_SECONDS
        while (left := _HEATS_END * self._budget - self._show("trying candidates")) > 0 or not any(tries.values()):
            # A kernel's later candidates promise less. A heat leaves time for more, for the costliest kernels' sake.
            promise = {x: shares[x] / (1 + tries[x]) for x in waiting if waiting[x] and shares[x] >= SMALLEST_SHARE}
            ranked = sorted(promise, key=lambda name: -promise[name])[: max(1, int(left / 3 / each_takes))]
            choice = choice or {x: waiting[x][0] for x in ranked if promise[x] >= promise[ranked[0]] / 4}
            if not choice:
                break
            for name, schedule in choice.items():
                waiting[name].remove(schedule)
                tries[name] += 1
            start = time.monotonic()
            choice, build = self._admit(choice, checks=False)
            each_takes = max((time.monotonic() - start) / max(len(choice), 1), 1e-3)
            until = self._show("timing") + min(_HEAT_SECONDS, self._budget / 20)
            for name, pair in self._compare(build, choice, until, _HEAT_ROUNDS).items():
                speedup = statistics.median(
                    statistics.geometric_mean(a) / statistics.geometric_mean(b) for a, b in zip(*pair, strict=True)
                )
                if speedup > best.get(name, ((1 + MIN_GAIN) / 2,))[0]:
                    best[name] = speedup, choice[name]
            choice = {}
            del build  # and its weights, before the next one has its own
        return {name: schedule for name, (_, schedule) in best.items()}, sum(tries.values())

    def _playoff(self, choice: Choice) -> tuple[Choice, dict[str, float]]:
        """Those won their heats on timings that are biased in their favour."""
        choice, build = self._admit(choice, checks=True)
        until = self._show("timing the best") + (_PLAYOFF_END - _HEATS_END) * self._budget
        compared = self._compare(build, choice, until, _PLAYOFF_ROUNDS)
        gains = {name: gain for name, pair in compared.items() if (gain := speedup_beyond_noise(*pair))}
        return {name: choice[name] for name in gains}, gains

    def _final(self, choice: Choice) -> tuple[str, list[float] | None]:
        """Where a build's memory happens to lie changes its speed too, so the choice must lead in several loads."""
        default: list[Round] = []
        chosen: list[Round] = []
        for _ in range(_FINAL_LOADS if choice else 0):
            self._default, build = self._build({}), self._build(choice)
            until = self._show("timing whole calls") + (1 - _PLAYOFF_END) * self._budget / _FINAL_LOADS
            a, b = self._in_turns(self._default.time_calls, build.time_calls, until, _FINAL_ROUNDS // _FINAL_LOADS)
            if not (leads(a, b) and self._agrees(build)):
                return self._default.key, None
            default, chosen, key = default + a, chosen + b, build.key
            del build
        speedups = model_wins(default, chosen) if choice else None
        return key if speedups else self._default.key, speedups

    def _admit(self, choice: Choice, *, checks: bool, accepted: Choice | None = None) -> tuple[Choice, Build | None]:
        """As much of the choice as can be built and, with `checks`, gives the default's results; and that build."""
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
        self, build: Build | None, choice: Choice, until: float, least: int
    ) -> dict[str, tuple[list[Round], list[Round]]]:
        """For each chosen kernel, its rounds with the default and in that build, unless unfusing another removed it."""
        if build is None:
            return {}
        before, after = self._in_turns(
            lambda: self._by_kernel(self._default, {}), lambda: self._by_kernel(build, choice), until, least
        )
        return {name: ([x[name] for x in before], [x[name] for x in after]) for name in choice if name in after[0]}

    def _by_kernel(self, build: Build, choice: Choice) -> Mapping[str, Round]:
        """One round's seconds, by the default's kernels. An unfused one has all the new steps that took its nodes."""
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

    def _in_turns(
        self, first: Callable[[], T], second: Callable[[], T], until: float, least: int
    ) -> tuple[list[T], list[T]]:
        """In alternating order, so that a noisy neighbour slows both alike."""
        rounds: tuple[list[T], list[T]] = [], []
        for number in range(_MAX_ROUNDS):
            if self._show(None) > until and number >= least:
                break
            for side in (number % 2, 1 - number % 2):
                rounds[side].append((first, second)[side]())
        return rounds

    def _show(self, activity: str | None) -> float:
        """Update the progress bar, and return the seconds spent so far."""
        spent = time.monotonic() - self._start
        if activity:
            self._bar.set_description_str(activity, refresh=False)
        self._bar.update(min(spent, self._budget) - self._bar.n)
        return spent
