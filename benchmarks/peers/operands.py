"""A problem's arguments in the forms that several peers take."""

import numpy as np

from benchmarks.problem import Problem
from kernelgen.config import Brgemm, Matmul
from kernelgen.reference.formats import Array, oriented


def is_plain_f32(config: Matmul | Brgemm) -> bool:
    return not config.post_ops and config.src.dtype == config.weights.dtype == config.dst.dtype == "f32"


def is_compressed(config: Matmul) -> bool:
    return config.src.dtype == "f32" and config.weights.scale == "group" and config.weights.transposed


def weights(problem: Problem, config: Matmul) -> Array:
    """Return a (k, n) view, for types of a byte or more."""
    return oriented(problem.arguments["weights"], config.weights)


def gates(array: Array, order: list[int]) -> Array:
    """Reorder the gates of an RNN's weights or bias, which come in PyTorch's order."""
    parts = np.split(array, len(order))
    return np.concatenate([parts[index] for index in order])
