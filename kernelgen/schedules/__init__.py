"""Schedules: pure functions from a config and a target to block sizes, best guess first. No LLVM is loaded here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, fields
from typing import Any, ClassVar, Protocol

from kernelgen.config import Config
from kernelgen.schedules import conv, gemm, gpu, rnn, shuffle
from kernelgen.targets import Target


class Schedule(Protocol):
    """A flat, frozen dataclass of plain values. Fields that `==` leaves out are remarks, and the others decisions."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


@dataclass(frozen=True)
class Fixed:
    """The schedule of an op that has nothing to choose."""


_RULES: dict[str, Callable[[Any, Target], Sequence[Schedule]]] = {
    "matmul": gemm.candidates,
    "brgemm": gemm.candidates,
    "columns": lambda config, target: gemm.candidates(config, target)[:1],
    "conv2d": conv.candidates,
    "shuffle": shuffle.candidates,
    "rnn": rnn.candidates,
}


def decisions(schedule: Schedule) -> dict[str, Any]:
    """What names a schedule in keys and tuning records."""
    return {field.name: getattr(schedule, field.name) for field in fields(schedule) if field.compare}


def is_named_by(schedule: Schedule, given: Mapping[str, Any]) -> bool:
    """Whether `given` has exactly these decisions. Its remarks may be missing, or say anything."""
    remarks = {field.name for field in fields(schedule) if not field.compare}
    return decisions(schedule) == {name: value for name, value in given.items() if name not in remarks}


def candidates(config: Config, target: Target) -> list[Schedule]:
    rule = gpu.candidates if target.is_gpu else _RULES.get(config.op)
    return list(dict.fromkeys(rule(config, target))) if rule else [Fixed()]
