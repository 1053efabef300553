"""Convolutions beside kernelgen's own: what a runtime height and width cost, and what 8-bit weights do."""

from collections.abc import Iterator
from statistics import geometric_mean

from benchmarks.problem import Problem
from benchmarks.record import Row
from benchmarks.suites import SUITES, int8_conv
from kernelgen_client import Client
from kernelgen_client.timing import in_turns

INT8 = [
    int8_conv("int8", 128, 28, 128, 3),
    int8_conv("int8", 256, 14, 1024, 1),
    int8_conv("int8", 144, 56, 144, 3, groups=144),
    int8_conv("int8", 576, 14, 576, 3, groups=576),
]


def runtime_sizes(client: Client) -> Iterator[Row]:
    for case in (*SUITES["winograd"].cases, *SUITES["direct"].cases, *INT8):
        problem = Problem(case)
        n, channels, height, width = case.config["shape"]
        free = case.config | {"shape": [n, channels, None, None]}
        typical = free | {"sizes": {"h": {"typical": height}, "w": {"typical": width}}}
        configs = {"fixed": case.config, "free": free, "typical": typical}
        dst = problem.output()
        times = in_turns({name: problem.bind(client.kernel(c), dst=dst) for name, c in configs.items()}, rounds=41)
        yield {
            "case": case.name,
            "fixed, µs": 1e6 * times["fixed"],
            "null h and w": times["free"] / times["fixed"],
            "with typical values": times["typical"] / times["fixed"],
        }


def weight_bits(client: Client) -> Iterator[Row]:
    """The comparisons with oneDNN have weights of 7 bits. This is the time with one weight that needs all 8."""
    for suite in ("resnet8", "mobilenet8"):
        ratios = []
        for case in SUITES[suite].cases:
            kernel = client.kernel(case.config)
            narrow = Problem(case)
            wide = Problem(case)
            wide.arguments["weights"].flat[0] = 127
            times = in_turns({"7": narrow.bind(kernel), "8": wide.bind(kernel)})
            ratios.append(times["8"] / times["7"])
        yield {"layers": SUITES[suite].title, "geometric mean": geometric_mean(ratios), "worst": max(ratios)}
