"""Matmul in the narrow float types, beside kernelgen's own f32."""

from collections.abc import Iterator

from benchmarks.problem import Problem
from benchmarks.record import Row
from benchmarks.suites import matmul
from kernelgen_client import Client
from kernelgen_client.timing import in_turns

SIZES = 128, 768, 768


def measure(client: Client) -> Iterator[Row]:
    cases = {
        dtype: matmul(dtype, *SIZES, src=dtype, weights={"dtype": dtype, "const": True})
        for dtype in ("f32", "f16", "f8_e4m3", "f8_e5m2")
    }
    times = in_turns(
        {dtype: Problem(case).bind(client.kernel(case.config)) for dtype, case in cases.items()}, rounds=21
    )
    for dtype, time in times.items():
        yield {"src and weights": dtype, "µs": 1e6 * time, "speed relative to f32": times["f32"] / time}
