"""Timing several contenders on a machine whose pace drifts."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from timeit import Timer

_BURST_SECONDS = 0.005
_IDLE_POLL_SECONDS, _IDLE_POLLS = 0.01, 50


def in_turns(
    runs: Mapping[str, Callable[[], object] | Timer], *, rounds: int = 11, settle: bool = False
) -> dict[str, float]:
    """Each contender's median seconds a call. `settle` waits for the previous one's threads to stop spinning."""
    timers = {name: run if isinstance(run, Timer) else Timer(run) for name, run in runs.items()}
    table = []
    for _ in range(rounds):
        row = {}
        for name, timer in timers.items():
            if settle:
                wait_for_idle()
            row[name] = _burst(timer)
        table.append(row)
    return steady(table)


def steady(rounds: list[dict[str, float]]) -> dict[str, float]:
    """Medians, once each round is scaled to the usual pace: a slow spell then changes no ratio."""
    paces = [statistics.geometric_mean(row.values()) for row in rounds]
    usual = statistics.median(paces)
    return {
        name: usual * statistics.median(row[name] / pace for row, pace in zip(rounds, paces, strict=True))
        for name in rounds[0]
    }


def _burst(timer: Timer) -> float:
    """Two calls bring the contender's data back into the caches, and tell how many make a burst."""
    calls = math.ceil(_BURST_SECONDS / min(timer.repeat(2, 1)))
    return min(timer.repeat(2, calls)) / calls


def wait_for_idle() -> None:
    for _ in range(_IDLE_POLLS):
        before = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - before < _IDLE_POLL_SECONDS / 5:
            return
