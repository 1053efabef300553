"""Quicker and less accurate versions of the functions that follow a product of a lower precision.

The polynomials are minimax fits, lowest power first. NaN stays NaN.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kernelgen.hardware.dtypes import F32, S32
from kernelgen.lang import Value, clamp, fma, in_step, maximum, minimum
from kernelgen.maths.singles import EXP_HIGHEST, EXP_LOWEST, ROUNDER, polynomial

SQUARINGS = 3


class Tail(NamedTuple):
    """GELU(x) is max(x, 0) − |x| × tail(|x|). The tail's eighth root is nearly a parabola, so it needs no exp."""

    root: Sequence[float]
    end: float  # of the fit's range, beyond which the tail is negligible


class Grade(NamedTuple):
    exp: Sequence[float]  # exp(r), |r| <= ln(2) / 2. It is exact at 0
    erf_tail: Tail
    tanh_tail: Tail


GRADES = {
    # exp is within 1.1e-4 of itself. GELU is within 2e-5 of the smaller of 1 and |x|
    "near": Grade(
        (1.0, 1.00019589, 0.504131423, 0.165180355),
        Tail((0.917004622, -0.0914828432, -0.0317621895, -0.00105826574, 0.00191666198, -0.000187407829), 5),
        Tail((0.917000761, -0.0913620463, -0.0323218989, -0.000144513218, 0.00152104575, -0.00016148757), 4.5),
    ),
    # Likewise, 2e-3 and 4e-4
    "rough": Grade(
        (1.0, 1.01413703, 0.499251694),
        Tail((0.916918272, -0.0895752057, -0.0376747708, 0.00457731367), 4),
        Tail((0.916944049, -0.0900527882, -0.036560839, 0.00408850366), 4),
    ),
}


def _gelu(x: Value, tail: Tail) -> Value:
    t = minimum(abs(x), tail.end)
    share = polynomial(t, tail.root)
    for _ in range(SQUARINGS):
        share = in_step(share * share)
    return fma(-t, share, maximum(x, 0))


def _reduced(x: Value, sign: int, bias: int) -> tuple[Value, Value]:
    """r and 2**(n + bias − 127), such that sign × x = n × ln(2) + sign × r. The power may be 0 or infinite."""
    rounded = fma(x, sign / math.log(2), ROUNDER + bias)
    r = fma(rounded - (ROUNDER + bias), -sign * math.log(2), x)
    return r, (rounded.bitcast(S32) << 23).bitcast(F32)


def _exp_of_negative(x: Value, exp: Sequence[float]) -> Value:
    """As in `singles.exp_of_negative`, the polynomial is doubled so that no result is subnormal."""
    r, power = _reduced(maximum(x, EXP_LOWEST), 1, 126)
    return polynomial(r, [2 * each for each in exp]) * power


def _logistic(x: Value, exp: Sequence[float]) -> Value:
    r, power = _reduced(clamp(x, -EXP_HIGHEST, -EXP_LOWEST), -1, 127)
    mirrored = [each * (-1) ** degree for degree, each in enumerate(exp)]
    return 1.0 / fma(polynomial(r, mirrored), power, 1.0)


def _functions(name: str, grade: Grade) -> dict[str, tuple[Callable[..., Value], int]]:
    return {
        f"{name}_exp_of_negative": (partial(_exp_of_negative, exp=grade.exp), 11),
        f"{name}_logistic": (partial(_logistic, exp=grade.exp), 14),
        f"{name}_gelu_erf": (partial(_gelu, tail=grade.erf_tail), 12),
        f"{name}_gelu_tanh": (partial(_gelu, tail=grade.tanh_tail), 12),
    }


# name: the function of an f32, and about how many instructions it takes
FUNCTIONS = {key: entry for name, grade in GRADES.items() for key, entry in _functions(name, grade).items()}
