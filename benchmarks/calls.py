"""The cost of calling a kernel from Python, and of a fork and join, beside np.matmul on 2×2 matrices."""

import timeit
from typing import Any

import numpy as np

from kernelgen_client import Client, set_num_threads

ROUNDS = 25


def best_times(statements: dict[str, str], names: dict[str, Any], calls: int) -> dict[str, float]:
    """Nanoseconds a call. The statements take turns, so that a slow spell of the machine touches all of them."""
    timers = {label: timeit.Timer(statement, globals=names) for label, statement in statements.items()}
    rounds = [{label: timer.timeit(calls) for label, timer in timers.items()} for _ in range(ROUNDS)]
    return {label: min(times[label] for times in rounds) / calls * 1e9 for label in statements}


def matrices(size: int) -> dict[str, Any]:
    return {name: np.ones((size, size), np.float32) for name in ("src", "weights", "dst")}


def calls(client: Client) -> None:
    set_num_threads(1)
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
    times = best_times(statements, names, 2000)
    for label, time in times.items():
        print(f"{label:24}{time:8.0f} ns  {time / times['np.matmul with out=']:6.2f} × np.matmul")


def fork_and_join(client: Client) -> None:
    """What a call on two threads takes beyond half of its time on one."""
    for batch in (2, 4, 16):
        arrays = {name: np.ones((batch, 64, 64), np.float32) for name in ("src", "weights", "dst")}
        bound = client.kernel({"op": "matmul", "batch": batch, "m": 64, "n": 64, "k": 64}).bind(**arrays)
        times = []
        for threads in (1, 2):
            set_num_threads(threads)
            times.append(best_times({"call": "bound()"}, {"bound": bound}, 300)["call"])
        one, two = times
        print(f"{batch:2} × 64×64×64: {one:6.0f} ns on one thread, {two:6.0f} on two, {two - one / 2:4.0f} over half")


if __name__ == "__main__":
    calls(shared := Client())
    fork_and_join(shared)
