"""Timing calls on a machine whose pace drifts."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from kernelgen_client.tuning.contest import time_calls

_ROUNDS = 5
_SETTLE_SECONDS = 0.15  # other libraries' threads spin for up to a tenth of a second after a call


def in_turns(calls: Sequence[Callable[[], object]], budget: float, *, settle: bool) -> list[float]:
    """Each call's median time."""

    def turn(call: Callable[[], object], count: int) -> float:
        time.sleep(_SETTLE_SECONDS * settle)
        return time_calls(call, count)

    counts = [math.ceil(budget / len(calls) / _ROUNDS / max(time_calls(call, 2), 1e-7)) for call in calls]
    rounds = [list(map(turn, calls, counts)) for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
