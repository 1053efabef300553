"""Measures this machine's peak arithmetic and memory rates, and the cost of a barrier, with our own matmuls."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from kernelgen_client import Client, get_num_threads, set_num_threads
from kernelgen_client.calling.arguments import NUMPY_NAMES
from kernelgen_client.calling.dlpack import numpy_type
from kernelgen_client.timing import take_turns, time_call, time_limit

_ROWS_A_THREAD = 192
_IN_CACHE = 256  # the side of 256 KiB of f32 weights
_IN_MEMORY = 8192  # the side of 256 MiB
_TINY = 64  # the side of a product that just repays a thread
# The types that have instructions of their own, each with the src types and levels of the products that use those.
_NARROW = {
    "bf16": [("bf16", "highest")],
    "u8": [("u8", "highest")],
    "s8": [("s8", "highest"), ("f32", "low")],
    "s16": [("f32", "high")],
}


class Limits(NamedTuple):
    flops: float  # a second, in f32
    bytes: float  # a second, from memory
    narrow_flops: dict[str, float]  # by the type that a kernel multiplies

    def seconds(self, flops: int, traffic: int, dtype: str) -> tuple[float, str]:
        """Return the least time for this work, and which limit decides it."""
        return max((flops / self.narrow_flops.get(dtype, self.flops), "arithmetic"), (traffic / self.bytes, "memory"))


def measure(client: Client, target: str | None, dtypes: Iterable[str]) -> Limits:
    def best_seconds(rows: int, side: int, turns: int, dtype: str = "f32", precision: str = "highest") -> float:
        weights = {"dtype": "s8" if dtype == "u8" else dtype, "const": True}
        config = {"op": "matmul", "m": rows, "n": side, "k": side, "src": dtype, "weights": weights}
        call = client.kernel(config | {"precision": precision}, target).bind(
            src=np.zeros((rows, side), numpy_type(NUMPY_NAMES[dtype])),
            weights=np.zeros((side, side), numpy_type(NUMPY_NAMES[str(weights["dtype"])])),
            dst=np.zeros((rows, side), np.float32),
        )
        return min(time_call(call, burst_seconds=0.002) for _ in range(turns))

    def flops(dtype: str, precision: str = "highest") -> float:
        rows = _ROWS_A_THREAD * get_num_threads()
        side = _IN_CACHE if (dtype, precision) == ("f32", "highest") else 2 * _IN_CACHE
        return 2 * rows * side**2 / best_seconds(rows, side, turns=15, dtype=dtype, precision=precision)

    narrow = {dtype: max(flops(*way) for way in _NARROW[dtype]) for dtype in sorted(_NARROW.keys() & dtypes)}
    return Limits(flops("f32"), 4 * _IN_MEMORY**2 / best_seconds(1, _IN_MEMORY, turns=4), narrow)


def barrier_seconds(client: Client, target: str | None, seconds: float) -> float | None:
    """Return the time that two tiny products take on two threads, beyond half of their time on one.

    It is None if the second thread gains nothing, as when no other CPU is free.
    """
    config = {"op": "matmul", "batch": 2, "m": _TINY, "n": _TINY, "k": _TINY}
    arrays = {name: np.zeros((2, _TINY, _TINY), np.float32) for name in ("src", "weights", "dst")}
    call = client.kernel(config, target).bind(**arrays)

    def on_threads(count: int) -> float:
        set_num_threads(count)
        return time_call(call, burst_seconds=0.001)

    before = get_num_threads()
    one, two = take_turns([partial(on_threads, 1), partial(on_threads, 2)], time_limit(seconds), least=5)
    set_num_threads(before)
    return max(min(two) - min(one) / 2, 0) if min(two) < 0.9 * min(one) else None
