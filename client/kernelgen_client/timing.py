"""Times calls on a machine whose speed drifts. Tuning, the command line and the benchmarks all measure with this."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from timeit import Timer
from typing import TypeVar

T = TypeVar("T")
Timed = Callable[[], object] | Timer  # a Timer of a statement saves the cost of one Python call

_BURST_SECONDS = 0.005
_SHORTEST_CALL_SECONDS = 1e-8  # a coarse clock may measure 0
_IDLE_POLL_SECONDS = 0.01
_IDLE_POLLS = 50


def time_call(call: Timed, burst_seconds: float = _BURST_SECONDS) -> float:
    """Return the seconds that a call takes with its data in the caches: the mean over the faster of two bursts."""
    timer = call if isinstance(call, Timer) else Timer(call)
    estimate = max(min(timer.repeat(2, 1)), _SHORTEST_CALL_SECONDS)
    if estimate >= burst_seconds:
        return estimate
    count = math.ceil(burst_seconds / estimate)
    return min(timer.repeat(2, count)) / count


def take_turns(
    measures: Sequence[Callable[[], T]], has_time: Callable[[], bool], least: int, most: float = 200
) -> list[list[T]]:
    """Call every measure once a round, for `least` rounds and then while there is time. Return each one's results.

    The order is reversed after each round, so that a noisy neighbour slows all alike.
    """
    results: list[list[T]] = [[] for _ in measures]
    turns = list(zip(measures, results, strict=True))
    rounds = 0
    while rounds < most and (has_time() or rounds < least):
        for measure, own in turns:
            own.append(measure())
        turns.reverse()
        rounds += 1
    return results


def time_limit(seconds: float) -> Callable[[], bool]:
    """Return a `has_time` for `take_turns`, which is true for this long from now."""
    end = time.monotonic() + seconds
    return lambda: time.monotonic() < end


def in_turns(
    calls: Mapping[str, Timed], *, rounds: int = 11, seconds: float = 0, settle: bool = False
) -> dict[str, float]:
    """Return each contender's median seconds a call, after at least this many rounds and seconds.

    With `settle`, a turn first waits until the previous contender's threads have stopped spinning.
    """

    def turn(call: Timed) -> float:
        if settle:
            wait_for_idle()
        return time_call(call)

    times = take_turns([partial(turn, call) for call in calls.values()], time_limit(seconds), rounds, math.inf)
    return steady([dict(zip(calls, row, strict=True)) for row in zip(*times, strict=True)])


def steady(rounds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return each contender's median. Rounds are scaled to the usual pace, so a slow spell changes no ratio."""
    paces = [statistics.geometric_mean(row.values()) for row in rounds]
    usual = statistics.median(paces)
    return {
        name: usual * statistics.median(row[name] / pace for row, pace in zip(rounds, paces, strict=True))
        for name in rounds[0]
    }


def medians(rows: Iterable[Sequence[float]]) -> list[float]:
    """Return the median of each column."""
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def wait_for_idle() -> None:
    """Wait, for up to half a second, until no thread of this process uses the CPU."""
    for _ in range(_IDLE_POLLS):
        before = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - before < _IDLE_POLL_SECONDS / 5:
            return
