"""What this machine can do at best on the current number of threads, measured with two of our own matmuls."""

from typing import NamedTuple

import numpy as np

from kernelgen_client import Client, get_num_threads
from kernelgen_client.tuning.contest import time_calls

_ROWS_A_THREAD, _IN_CACHE, _IN_MEMORY = 192, 256, 8192  # the sides of 256 KiB and of 256 MiB of weights


class Limits(NamedTuple):
    flops: float  # a second, in f32
    bytes: float  # a second, from memory

    def seconds(self, flops: int, traffic: int) -> tuple[float, str]:
        """The least time for this work, and which limit decides it."""
        return max((flops / self.flops, "arithmetic"), (traffic / self.bytes, "memory"))


def measure(client: Client, target: str | None) -> Limits:
    def best(rows: int, side: int, turns: int, calls: int) -> float:
        config = {"op": "matmul", "m": rows, "n": side, "k": side, "weights": {"const": True}}
        src, weights, dst = (np.zeros((count, side), np.float32) for count in (rows, side, rows))
        call = client.kernel(config, target).bind(src=src, weights=weights, dst=dst)
        return min(time_calls(call, calls) for _ in range(turns))

    rows = _ROWS_A_THREAD * get_num_threads()
    return Limits(2 * rows * _IN_CACHE**2 / best(rows, _IN_CACHE, 30, 8), 4 * _IN_MEMORY**2 / best(1, _IN_MEMORY, 4, 1))
