"""How far a model's outputs are from those that are expected, and how far they may be."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError

FEW = 8  # An output with fewer elements, such as a score, may be near 0 by chance.
Outputs = Sequence[Sequence[Array]]  # for each sample


def is_discrete(x: Array) -> bool:
    """True for labels, indices and flags. Integers of 8 and 16 bits are taken for magnitudes, as pixels are."""
    return x.dtype.kind == "b" or (x.dtype.kind in "iu" and x.itemsize > 2)


def magnitude(x: Any) -> float:
    """The RMS of the finite elements, or 0 if there are none."""
    x = np.asarray(x, np.float64)
    x = np.abs(x[np.isfinite(x)])
    largest = x.max(initial=0)
    return float(largest * np.sqrt(np.mean((x / largest) ** 2))) if largest else 0.0


def relative_error(result: Any, expected: Any, least_magnitude: float = 0.0) -> float:
    """The error's RMS over the expected array's.

    It is infinite if the shapes differ, if NaNs or infinities do, or if an array of zeros does not stay so.
    """
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if result.shape != expected.shape or not np.array_equal(result[~finite], expected[~finite], equal_nan=True):
        return math.inf
    if not np.isfinite(result[finite]).all():
        return math.inf
    error = magnitude(result[finite] - expected[finite])
    scale = max(magnitude(expected), least_magnitude)
    if not scale:
        return math.inf if error else 0.0
    return error / scale


def output_errors(results: Outputs, expected: Outputs) -> Array:
    """For each output: its largest error on any sample or, if it is discrete, the share of its elements that differ."""
    by_output = zip(zip(*results, strict=True), zip(*expected, strict=True), strict=True)
    return np.array([_error(own, wanted) for own, wanted in by_output])


def _error(results: Sequence[Array], expected: Sequence[Array]) -> float:
    pairs = list(zip(results, expected, strict=True))
    if any(result.shape != wanted.shape for result, wanted in pairs):
        return math.inf
    if is_discrete(expected[0]):
        differing = sum(np.count_nonzero(result != wanted) for result, wanted in pairs)
        return float(differing / max(sum(wanted.size for wanted in expected), 1))
    usual = magnitude([magnitude(wanted) for wanted in expected])
    return max(relative_error(result, wanted, usual if wanted.size < FEW else 0) for result, wanted in pairs)


def margin(samples: int) -> float:
    """The factor by which the samples' largest error stays below the tolerance, so that other inputs keep it too."""
    return 1.7 + 0.8 / math.sqrt(samples)


def check_measurable(expected: Outputs, tolerance: float) -> None:
    """Refuses samples on which even a large error might not show."""
    by_output = list(zip(*expected, strict=True))
    if any(magnitude(x) for arrays in by_output for x in arrays if not is_discrete(x)):
        return
    counts = [sum(x.size for x in arrays) for arrays in by_output if is_discrete(arrays[0])]
    if not counts:
        raise ArgumentError("samples: every output is 0, NaN, infinite or empty on them, so they show no error")
    if max(counts) * tolerance < 1:
        raise ArgumentError(
            f"samples: the outputs are integers, of which a share of {tolerance:g} may change, and {max(counts)} "
            "are too few to show that. Give more samples, or add the scores that decide them with `outputs`"
        )


def beyond_tolerance(error: float, samples: int) -> ArgumentError:
    """The error for a model that misses its budget even in f32."""
    needed = error * margin(samples)
    return ArgumentError(f"tolerance: `weights` alone gives an error of {error:.1e}, which needs one of {needed:.1e}")
