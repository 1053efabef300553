"""The ops: each turns a config, a target and a schedule into LLVM IR."""

from collections.abc import Callable
from typing import Any

from kernelgen.config import Config
from kernelgen.config.steps import Walker
from kernelgen.hardware.targets import Target
from kernelgen.ops import attention, columns, conv, gpu, long_sums, ranking, rnn_postgemm, shuffle
from kernelgen.ops.attention.codes import Encoding
from kernelgen.ops.classical import coupling, forest, searching
from kernelgen.ops.nest.program import NestProgram
from kernelgen.ops.program import CpuOp
from kernelgen.ops.rnn.layer import Layer
from kernelgen.runtime import library, walker
from kernelgen.schedules import Schedule

_PROGRAMS: dict[str, Callable[[Any, Target, Any], CpuOp[Any, Any]]] = {
    "matmul": long_sums.gemm,
    "brgemm": long_sums.gemm,
    "conv2d": conv.conv2d,
    "shuffle": shuffle.shuffle,
    "rnn_postgemm": rnn_postgemm.Postgemm,
    "rnn": Layer,
    "nest": NestProgram,
    "attention": attention.attention,
    "encode": Encoding,
    "columns": columns.LookUp,
    "sort": ranking.Sorting,
    "suppress": ranking.Suppression,
    "trees": forest.ForestProgram,
    "find": searching.Finding,
    "couple": coupling.Coupling,
}


def formats(config: Config, target: Target, schedule: Schedule) -> dict[str, str]:
    """The manifest's names for the form of a CPU kernel's const arguments, and the type that it rounds src to."""
    if config.op not in _PROGRAMS or target.is_gpu:
        return {}
    program = _PROGRAMS[config.op](config, target, schedule)
    names = {"packed_format": program.packed_format, "multiplies": program.multiplies}
    return {field: name for field, name in names.items() if name}


def generate(config: Config, target: Target, schedule: Schedule, prefix: str = "kernel", in_model: bool = False) -> str:
    if config.op == "runtime":
        return library.generate(target, prefix)
    if isinstance(config, Walker):
        return walker.generate(target, prefix, config.joins)
    if target.is_gpu:
        return gpu.generate(config, target, schedule, prefix)
    return _PROGRAMS[config.op](config, target, schedule).generate(prefix, in_model)
