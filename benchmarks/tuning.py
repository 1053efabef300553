"""Tuned schedules beside the default ones, timed afresh once tuning is over."""

from collections.abc import Iterator

from benchmarks import suites
from benchmarks.problem import Problem
from benchmarks.record import Row
from benchmarks.timing import in_turns
from kernelgen_client import Client

BUDGET_SECONDS = 5
CASES = [
    suites.linear("f32", 128, 768, 768),
    suites.matmul("f32", 56, 9, 56),
    suites.int8("GELU", 197, 3072, 768, post_ops=suites.GELU),
    suites.compressed("", 1, 2048, 2048, "u4", 128),
    suites.conv("3×3 convolution", 1, 256, 14, 256),
    suites.conv("1×1 convolution", 1, 128, 28, 512, kernel=1),
    suites.rnn("lstm", 35, 20, 200, 200),
]


def measure(client: Client) -> Iterator[Row]:
    for case in CASES:
        problem, default = Problem(case), client.kernel(case.config)
        tuning = client.tune(case.config, sizes=case.sizes, budget=BUDGET_SECONDS, progress=False)
        times = in_turns(
            {"default": problem.bind(default), "tuned": problem.bind(client.kernel(case.config))}, rounds=21
        )
        yield {
            "case": case.name,
            "schedules tried": f"{tuning.tried} of {tuning.candidates}",
            "winner": "another" if tuning.improved else "the default",
            "default, µs": 1e6 * times["default"],
            "tuned, µs": 1e6 * times["tuned"],
            "speedup": times["default"] / times["tuned"],
        }
