"""The ops: each turns a config, a target and a schedule into LLVM IR."""

from collections.abc import Callable
from typing import Any

from kernelgen import runtime
from kernelgen.config import Config
from kernelgen.ops import conv, gemm, gpu, rnn, rnn_postgemm, shuffle
from kernelgen.ops.program import Program
from kernelgen.schedules import Schedule
from kernelgen.targets import Target

_PROGRAMS: dict[str, Callable[[Any, Target, Any], Program[Any, Any]]] = {
    "matmul": gemm.matmul,
    "brgemm": gemm.BatchReduce,
    "conv2d": conv.conv2d,
    "shuffle": shuffle.shuffle,
    "rnn_postgemm": rnn_postgemm.Postgemm,
    "rnn": rnn.Layer,
}


def generate(config: Config, target: Target, schedule: Schedule, prefix: str = "kernel") -> str:
    if config.op == "runtime":
        return runtime.generate(target, prefix)
    if target.is_gpu:
        return gpu.generate(config, target, schedule, prefix)
    return _PROGRAMS[config.op](config, target, schedule).generate(prefix)
