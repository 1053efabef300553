"""What this machine can do at best on the current number of threads, measured with our own matmuls."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kernelgen_client import Client, get_num_threads
from kernelgen_client.calling.arguments import NUMPY_NAMES
from kernelgen_client.calling.dlpack import numpy_type
from kernelgen_client.tuning.contest import time_calls

_ROWS_A_THREAD, _IN_CACHE, _IN_MEMORY = 192, 256, 8192  # the sides of 256 KiB and of 256 MiB of weights
_NARROW = {"bf16", "u8", "s8"}  # the types that have instructions of their own


class Limits(NamedTuple):
    flops: float  # a second, in f32
    bytes: float  # a second, from memory
    narrow_flops: dict[str, float]  # by the type of src

    def seconds(self, flops: int, traffic: int, dtype: str) -> tuple[float, str]:
        """The least time for this work, and which limit decides it."""
        return max((flops / self.narrow_flops.get(dtype, self.flops), "arithmetic"), (traffic / self.bytes, "memory"))


def measure(client: Client, target: str | None, dtypes: Iterable[str]) -> Limits:
    def best(rows: int, side: int, turns: int, calls: int, dtype: str = "f32") -> float:
        other = dtype.replace("u", "s")
        config = {
            "op": "matmul",
            "m": rows,
            "n": side,
            "k": side,
            "src": dtype,
            "weights": {"dtype": other, "const": True},
        }
        src, weights, dst = (
            np.zeros((count, side), numpy_type(NUMPY_NAMES[each]))
            for count, each in ((rows, dtype), (side, other), (rows, "f32"))
        )
        call = client.kernel(config, target).bind(src=src, weights=weights, dst=dst)
        return min(time_calls(call, calls) for _ in range(turns))

    def flops(dtype: str) -> float:
        rows, side = _ROWS_A_THREAD * get_num_threads(), _IN_CACHE * (1 if dtype == "f32" else 2)
        return 2 * rows * side**2 / best(rows, side, 30, 8, dtype)

    narrow = {dtype: flops(dtype) for dtype in sorted(_NARROW.intersection(dtypes))}
    return Limits(flops("f32"), 4 * _IN_MEMORY**2 / best(1, _IN_MEMORY, 4, 1), narrow)
