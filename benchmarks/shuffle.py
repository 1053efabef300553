"""The channel shuffle beside a copy of the same bytes, on one thread. The shapes are ShuffleNet's, and a few harder."""

import ctypes
from collections.abc import Iterator
from functools import partial

from benchmarks.problem import Problem
from benchmarks.record import Row
from benchmarks.suites import Case
from kernelgen_client import Client, Kernel
from kernelgen_client.timing import in_turns, steady

PLACEMENTS = 7  # where two arrays lie can change the time of a copy threefold

# shape, groups, layout, dtype, inverse
CASES = [
    ((1, 116, 28, 28), 2, "nchw", "f32", False),
    ((8, 464, 7, 7), 2, "nchw", "f32", False),
    ((1, 116, 28, 28), 2, "nhwc", "f32", False),
    ((1, 116, 28, 28), 2, "nhwc", "f32", True),
    ((1, 272, 14, 14), 4, "nhwc", "f32", False),
    ((1, 384, 28, 28), 8, "nhwc", "f16", False),
    ((4, 232, 14, 14), 2, "nhwc", "u8", False),
    ((1, 116, 28, 28), 2, "nChw16c", "f32", False),
    ((1, 116, 28, 28), 2, "nChw16c", "f32", True),
    ((16, 464, 7, 7), 2, "nChw16c", "f32", False),
    ((1, 240, 28, 28), 3, "nChw16c", "f16", False),
    ((1, 544, 14, 14), 4, "nChw16c", "u8", False),
    ((1, 232, 14, 14), 2, "nChw8c", "f32", False),
    ((1, 768, 14, 14), 8, "nChw4c", "f32", False),
    ((1, 1024, 14, 14), 32, "nhwc", "f32", False),
    ((1, 1024, 14, 14), 32, "nChw16c", "f32", False),
    ((1, 600, 14, 14), 20, "nChw16c", "f32", False),
]


def _times(problem: Problem, kernel: Kernel) -> dict[str, float]:
    src = problem.arguments["src"]
    dst = problem.output()
    copy = partial(ctypes.memmove, dst.ctypes.data, src.ctypes.data, src.nbytes)
    return in_turns({"ours": problem.bind(kernel, dst=dst), "copy": copy}, rounds=5)


def measure(client: Client) -> Iterator[Row]:
    for shape, groups, layout, dtype, inverse in CASES:
        name = f"{'×'.join(map(str, shape))}, {groups} groups, {layout}, {dtype}{', inverse' if inverse else ''}"
        fields = {"shape": shape, "groups": groups, "layout": layout, "dtype": dtype, "inverse": inverse}
        case = Case(name, {"op": "shuffle", **fields}, {})
        kernel = client.kernel(case.config)
        problems = [Problem(case) for _ in range(PLACEMENTS)]  # all alive at once, so none reuses another's memory
        times = steady([_times(problem, kernel) for problem in problems])
        yield {"case": name, "µs": 1e6 * times["ours"], "time relative to a copy": times["ours"] / times["copy"]}
