"""How long a new process takes to reach its first result from a warm cache, and how long a cold build takes."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import kernelgen_client
from benchmarks.record import Row
from kernelgen_client import Client

ROUNDS = 21
CONFIG = {"op": "matmul", "m": None, "n": 64, "k": 64}
BASELINE = "import numpy"
FIRST_RESULT = f"""
import numpy
from kernelgen_client import Client
ones = numpy.ones((64, 64), numpy.float32)
assert Client().kernel({CONFIG})(ones, ones)[0, 0] == 64
"""
PEAK_MEMORY = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"

CONST = {"dtype": "f32", "transposed": True, "const": True}
BUILDS: list[dict[str, Any]] = [
    *({"op": "matmul", "m": size, "n": size, "k": size} for size in (4, 23, 128, 1000, 8192)),
    {"op": "matmul", "m": 1, "n": 4096, "k": 4096},
    {"op": "matmul", "m": None, "n": None, "k": None},
    {"op": "matmul", "m": None, "n": None, "k": 64, "batch": None, "weights": {"dtype": "f32", "transposed": True}},
    {"op": "matmul", "m": None, "n": 768, "k": 768, "weights": CONST, "bias": "f32"},
    {"op": "matmul", "m": None, "n": 3072, "k": 768, "weights": CONST, "bias": "f32", "post_ops": [{"op": "gelu"}]},
    {"op": "matmul", "m": 128, "n": 768, "k": 3072, "weights": CONST, "post_ops": [{"op": "add", "arg": "residual"}]},
]


def new_process(code: str, cache_dir: str) -> tuple[float, float]:
    """Return the seconds from start to exit, and the peak of resident memory in MB."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("KERNELGEN_")}
    start = time.perf_counter()
    peak = subprocess.check_output(
        [sys.executable, "-P", "-c", code + PEAK_MEMORY], env=env | {"KERNELGEN_CACHE_DIR": cache_dir}
    )
    return time.perf_counter() - start, int(peak) * 1024 / 1e6


def warm_start(cache_dir: str, rounds: int) -> dict[str, float]:
    empty, _ = new_process(FIRST_RESULT, cache_dir)
    pairs = [(new_process(BASELINE, cache_dir), new_process(FIRST_RESULT, cache_dir)) for _ in range(rounds)]
    return {
        "first result from an empty cache, s": empty,
        "import numpy, ms": statistics.median(numpy[0] for numpy, _ in pairs) * 1e3,
        "first result from a warm cache, ms": statistics.median(ours[0] for _, ours in pairs) * 1e3,
        "their ratio": statistics.median(ours[0] / numpy[0] for numpy, ours in pairs),
        "memory beyond numpy's, MB": statistics.median(ours[1] - numpy[1] for numpy, ours in pairs),
    }


def cold_builds(cache_dir: str) -> dict[str, float]:
    """Time from `kernel(config)` to a loaded kernel, with the service already running."""
    client = Client(cache_dir=cache_dir)
    times = []
    client.kernel({"op": "matmul", "m": 1, "n": 1, "k": 1})
    for config in BUILDS:
        start = time.perf_counter()
        client.kernel(config)
        times.append(time.perf_counter() - start)
    return {"median cold build, s": statistics.median(times), "slowest cold build, s": max(times)}


def measure(client: Client) -> Iterator[Row]:
    compileall.compile_dir(kernelgen_client.__path__[0], quiet=2)  # as pip does at an install, and did for NumPy
    for name, value in (warm_start(client.cache_dir, ROUNDS) | cold_builds(client.cache_dir)).items():
        yield {"figure": name, "value": value}
