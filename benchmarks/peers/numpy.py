"""NumPy, on its BLAS."""

from functools import partial

import numpy as np

from benchmarks.peers import operands
from benchmarks.problem import Contender, Problem
from kernelgen.config import Matmul, RnnPostgemm

VERSION = np.__version__


def prepare(problem: Problem, threads: int) -> Contender | None:
    config = problem.config
    src = problem.arguments["src"]
    bias = problem.arguments.get("bias")
    dst = problem.output()
    if isinstance(config, RnnPostgemm) and bias is not None:
        return Contender(lambda: np.tanh(np.add(src, bias, dst), dst), lambda: dst)
    if isinstance(config, Matmul) and operands.is_plain_f32(config):
        product = partial(np.matmul, src, operands.weights(problem, config), dst)
        return Contender(product if bias is None else lambda: np.add(product(), bias, dst), lambda: dst)
    return None
