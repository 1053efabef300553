"""The post-ops' formulas. Each computes in the precision of its input."""

import math
from collections.abc import Callable

import numpy as np

from kernelgen.config import Eltwise
from kernelgen.reference.formats import Array

Function = Callable[[Array], Array]

# Numerical Recipes' erfcc, highest power first: a relative error below 1.2e-7.
_ERFC_FIT = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip


def _erfc(x: Array) -> Array:
    """NumPy has no erfc. f64 takes libm's, an element at a time, and f32 a fit that runs at array speed."""
    if x.dtype == np.float64:
        return np.fromiter(map(math.erfc, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)
    t = 1 / (1 + 0.5 * abs(x))
    exponent = np.full_like(t, _ERFC_FIT[0])
    for coefficient in _ERFC_FIT[1:]:
        exponent *= t
        exponent += coefficient
    tail = t * np.exp(exponent - x * x)
    return np.asarray(np.where(x < 0, 2 - tail, tail))


def logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gated(x: Array, gate: Array) -> Array:
    """x × gate, whose limit is 0 where an infinite x closes the gate."""
    return np.where(gate == 0, gate, x * gate)


def _scaled(x: Array, factor: float) -> Array:
    """factor × x, whose limit at infinity is 0 for a factor of 0."""
    return factor * x if factor else np.where(np.isnan(x), x, 0)


def _power(x: Array, exponent: float) -> Array:
    undefined = np.isnan(x) | (x < 0) & (exponent % 1 != 0)  # np.power gives 1 for NaN ** 0 and inf for -inf ** 0.5
    return np.where(undefined, np.nan, np.power(x, exponent))


def _hardsigmoid(x: Array, a: float, b: float) -> Array:
    return np.clip(_scaled(x, a) + b, 0, 1)


_FORMULAS: dict[str, Callable[[Array, float, float], Array]] = {
    "relu": lambda x, a, b: np.where(x > 0, x, a * x) if a else np.maximum(x, 0),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "linear": lambda x, a, b: _scaled(x, a) + b,
    "clip": lambda x, a, b: np.minimum(np.maximum(x, a), b),
    "pow": lambda x, a, b: a * _power(x, b),
    "round": lambda x, a, b: np.rint(x),
    "tanh": lambda x, a, b: np.tanh(x),
    "logistic": lambda x, a, b: logistic(x),
    "exp": lambda x, a, b: np.exp(x),
    "log": lambda x, a, b: np.log(x),
    "sqrt": lambda x, a, b: np.sqrt(x),
    "abs": lambda x, a, b: np.abs(x),
    "square": lambda x, a, b: x * x,
    "soft_relu": lambda x, a, b: np.logaddexp(0, a * x) / a,
    "swish": lambda x, a, b: _gated(x, logistic(_scaled(x, a))),
    "mish": lambda x, a, b: _gated(x, np.tanh(np.logaddexp(0, x))),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x, a, b: _gated(x, _hardsigmoid(x, a, b)),
    "gelu_erf": lambda x, a, b: _gated(x, _erfc(x * -math.sqrt(0.5)) / 2),
    "gelu_tanh": lambda x, a, b: _gated(x, logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))),
}

BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": np.minimum, "max": np.maximum,
}  # fmt: skip


def function(step: Eltwise) -> Function:
    alpha, beta = (float(np.float32(parameter or 0)) for parameter in (step.alpha, step.beta))
    return lambda x: _FORMULAS[step.op](x, alpha, beta)


def tolerance(step: Eltwise) -> tuple[float, float]:
    """The relative and the absolute error that a kernel is allowed."""
    if step.op in ("tanh", "logistic", "exp", "log"):
        return 4e-6, 0
    relative = 2e-5 if step.op == "pow" else 4e-6
    return relative, 1e-6
