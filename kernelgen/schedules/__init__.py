"""Schedules: pure functions from a config and a target to block sizes, best guess first. No LLVM is loaded here."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from kernelgen.config import Config
from kernelgen.hardware.targets import Target
from kernelgen.schedules import attention, conv, gemm, gpu, nest, rnn, shuffle
from kernelgen.schedules.fields import Schedule, decisions, is_named_by
from kernelgen.schedules.graph import GraphSchedule

__all__ = ["GraphSchedule", "Schedule", "candidates", "decisions", "is_named_by"]


@dataclass(frozen=True)
class Fixed:
    """The schedule of an op that has nothing to choose."""


_RULES: dict[str, Callable[[Any, Target], Iterable[Schedule]]] = {
    "graph": lambda config, target: [GraphSchedule()],
    "nest": nest.candidates,
    "attention": attention.candidates,
    "matmul": gemm.candidates,
    "brgemm": gemm.candidates,
    "columns": lambda config, target: gemm.candidates(config, target)[:1],
    "conv2d": conv.candidates,
    "shuffle": shuffle.candidates,
    "rnn": rnn.candidates,
}


def candidates(config: Config, target: Target) -> Iterator[Schedule]:
    rule = gpu.candidates if target.is_gpu else _RULES.get(config.op)
    seen = set()
    for schedule in rule(config, target) if rule else [Fixed()]:
        if schedule not in seen:
            seen.add(schedule)
            yield schedule
