"""Predicts a model's time on more threads than this host has.

A phase takes as long as its slowest share, which `rehearsal` measures, and a barrier. The barrier is measured between
two threads, and taken to grow with the logarithm of their number. Cores are taken not to slow each other down.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from kernelgen.runtime.layout import MAX_THREADS
from kernelgen_client.calling.arguments import Array
from kernelgen_client.models.program import Program
from kernelgen_client.timing import take_turns, time_limit

from .rehearsal import Rehearsal, TimedCall, TimedPhase
from .text import table

Figures = dict[str, Any]

_FEWEST_ROUNDS = 5
_ASSUMED_BARRIER = 2e-6  # seconds, where it cannot be measured
_STEPS_SHOWN = 10
_CAUSES = {
    "few_threads": "too few tasks, or too little work",
    "uneven_shares": "uneven shares",
    "repeated_work": "work that each thread repeats",
    "barriers": "barriers",
}


def predict(
    program: Program, feeds: Mapping[str, Array], threads: int, barrier: float | None, seconds: float
) -> Figures:
    """`barrier` is the seconds of one between two threads, or None if this host cannot measure that."""
    threads = min(threads, MAX_THREADS)
    rehearsal = Rehearsal(program, feeds)
    measures = [partial(rehearsal.call, count) for count in (1, threads)]
    alone, shared = take_turns(measures, time_limit(seconds), _FEWEST_ROUNDS)
    barrier_seconds = _ASSUMED_BARRIER if barrier is None else barrier
    steps = [
        {"step": number, **_step(_fastest(alone, number), _fastest(shared, number), threads, barrier_seconds)}
        for number in sorted(shared[0].steps)
    ]
    outside = min(call.outside for call in alone)
    one_thread = outside + sum(step["one_thread_seconds"] for step in steps)
    predicted = outside + sum(step["seconds"] for step in steps)
    return {
        "threads": threads,
        "seconds": predicted,
        "one_thread_seconds": one_thread,
        "speedup": one_thread / predicted,
        "outside_seconds": outside,
        "barrier_seconds": barrier_seconds,
        "barrier_is_measured": barrier is not None,
        "steps": steps,
    }


def _fastest(calls: Sequence[TimedCall], number: int) -> list[TimedPhase]:
    """Return a step's phases with each share's least time, since one interruption would make its share the slowest.

    Where random numbers decide the sizes, only the calls that have the first one's tasks count.
    """
    first, *others = (call.steps.get(number, []) for call in calls)
    alike = [phases for phases in others if [x.tasks for x in phases] == [x.tasks for x in first]]
    return [
        TimedPhase(turns[0].tasks, [min(times) for times in zip(*(x.shares for x in turns), strict=False)])
        for turns in zip(first, *alike, strict=True)
    ]


def _step(alone: list[TimedPhase], phases: list[TimedPhase], threads: int, barrier: float) -> Figures:
    """`lost_seconds` divides the time beyond a perfect speed-up among its causes."""
    one_thread = sum(sum(x.shares) for x in alone)
    longest = sum(max(x.shares) for x in phases)
    even = sum(statistics.fmean(x.shares) for x in phases)
    total = sum(sum(x.shares) for x in phases)
    barriers = sum(barrier * math.log2(len(x.shares)) for x in phases)
    heaviest = max(phases, key=lambda x: max(x.shares), default=TimedPhase(0, []))
    return {
        "phases": len(phases),
        "tasks": heaviest.tasks,
        "threads": len(heaviest.shares),
        "one_thread_seconds": one_thread,
        "seconds": longest + barriers,
        "lost_seconds": {
            "few_threads": even - total / threads,
            "uneven_shares": longest - even,
            "repeated_work": (total - one_thread) / threads,
            "barriers": barriers,
        },
    }


def describe(prediction: Figures, labels: Mapping[int, tuple[str, str]], top: int | None, width: int | None) -> str:
    """List the steps that lose the most time, and sum up. `labels` has each step's kind and nodes."""
    threads = prediction["threads"]
    steps = sorted(prediction["steps"], key=lambda step: -sum(step["lost_seconds"].values()))
    rows = [["step", "kind", "phases", "tasks", "threads", "ms", "speed-up", "lost ms", "mostly to", "nodes"]]
    for step in steps[: top or _STEPS_SHOWN]:
        kind, nodes = labels[step["step"]]
        took = step["seconds"]
        lost = step["lost_seconds"]
        counts = [str(step[name]) for name in ("phases", "tasks", "threads")]
        speedup = f"{step['one_thread_seconds'] / took:.1f}" if took else ""
        figures = [f"{took * 1e3:.3f}", speedup, f"{sum(lost.values()) * 1e3:.3f}"]
        rows.append([str(step["step"]), kind, *counts, *figures, max(lost, key=lost.get).replace("_", " "), nodes])
    losses = {text: sum(step["lost_seconds"][cause] for step in steps) for cause, text in _CAUSES.items()}
    losses["Python, before and after the steps"] = prediction["outside_seconds"] * (1 - 1 / threads)
    source = "measured" if prediction["barrier_is_measured"] else "assumed"
    lines = [
        f"PREDICTION for {threads} threads, which this host lacks. These steps hold it back the most:\n",
        table(rows, "><>>>>>><<", width),
        f"\npredicted, not measured: a call takes {prediction['seconds'] * 1e3:.3f} ms on {threads} threads, "
        f"{prediction['speedup']:.1f} times as fast as on one. It loses",
        *(f"{seconds * 1e3:9.3f} ms to {text}" for text, seconds in losses.items()),
        f"a barrier of two threads takes {prediction['barrier_seconds'] * 1e6:.1f} µs ({source}); "
        "the prediction assumes that cores do not compete for memory or caches",
    ]
    return "\n".join(lines)
