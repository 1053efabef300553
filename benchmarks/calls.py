"""The cost of calling a kernel from Python, and of a fork and join, beside np.matmul on 2×2 matrices."""

from collections.abc import Iterator
from timeit import Timer
from typing import Any

import numpy as np

from benchmarks.record import Row
from kernelgen_client import Client, set_num_threads
from kernelgen_client.timing import in_turns


def matrices(size: int) -> dict[str, Any]:
    return {name: np.ones((size, size), np.float32) for name in ("src", "weights", "dst")}


def calls(client: Client) -> Iterator[Row]:
    small, larger = (client.kernel({"op": "matmul", "m": size, "n": size, "k": size}) for size in (2, 16))
    names = matrices(2)
    names |= {"np": np, "kernel": small, "bound": small.bind(**names), "bound16": larger.bind(**matrices(16))}
    names["columns"] = np.asfortranarray(names["src"])
    statements = {
        "np.matmul with out=": "np.matmul(src, weights, out=dst)",
        "three arrays": "kernel(src, weights, dst=dst)",
        "three arrays by name": "kernel(src=src, weights=weights, dst=dst)",
        "dst allocated": "kernel(src, weights)",
        "fully bound": "bound()",
        "fully bound, 16×16×16": "bound16()",
        "src copied first": "kernel(columns, weights, dst=dst)",
    }
    times = in_turns({label: Timer(statement, globals=names) for label, statement in statements.items()})
    for label, time in times.items():
        yield {"call": label, "ns": 1e9 * time, "relative to np.matmul": time / times["np.matmul with out="]}


def fork_and_join(client: Client) -> Iterator[Row]:
    """Measure what a call on two threads takes beyond half of its time on one."""
    for batch in (2, 4, 16):
        arrays = {name: np.ones((batch, 64, 64), np.float32) for name in ("src", "weights", "dst")}
        bound = client.kernel({"op": "matmul", "batch": batch, "m": 64, "n": 64, "k": 64}).bind(**arrays)
        times = []
        for threads in (1, 2):
            set_num_threads(threads)
            times.append(1e6 * in_turns({"call": bound})["call"])
        one, two = times
        yield {"case": f"{batch} of 64×64×64", "1 thread, µs": one, "2 threads, µs": two, "beyond half": two - one / 2}
