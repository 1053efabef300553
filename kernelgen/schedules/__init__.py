"""Schedules: pure functions from a config and a target to block sizes, best guess first. No LLVM is loaded here."""

from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass
from typing import Any, ClassVar, Protocol

from kernelgen.config import Config
from kernelgen.schedules import conv, gemm, gpu, rnn, shuffle
from kernelgen.targets import Target


class Schedule(Protocol):
    """A flat, frozen dataclass of plain values."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


@dataclass(frozen=True)
class Fixed:
    """The schedule of an op that has nothing to choose."""


_RULES: dict[str, Callable[[Any, Target], Sequence[Schedule]]] = {
    "matmul": gemm.candidates,
    "brgemm": gemm.candidates,
    "conv2d": conv.candidates,
    "shuffle": shuffle.candidates,
    "rnn": rnn.candidates,
}


def candidates(config: Config, target: Target) -> list[Schedule]:
    rule = gpu.candidates if target.is_gpu else _RULES.get(config.op)
    return list(dict.fromkeys(rule(config, target))) if rule else [Fixed()]
