"""What each level of `precision` promises for one product, on any target."""

import numpy as np

from kernelgen.config.precision import Precision
from kernelgen.reference.bounds import TINY
from kernelgen.reference.formats import Array

# The error's standard deviation is at most this share of a result's usual size.
NOISE: dict[Precision, float] = {"highest": 0, "high": 2.0**-12, "medium": 2.0**-8, "low": 2.0**-5}
SPAN = 256


def precision_error(precision: Precision, src: Array, weights: Array, *, const: bool = True) -> Array:
    """Bounds what rounding the operands adds to the error of `src @ weights`.

    That is six standard deviations of noise, and a share of the result itself, since equal elements all round alike.
    """
    src, weights = (np.where(np.isfinite(x), x, 0) for x in (src, weights))
    sizes = _rms(weights, -1)
    if const:
        sizes = _rms(_divided(weights, _rms(_divided(weights, sizes), -2)), -1)
    rows = np.sum((src * sizes.swapaxes(-1, -2)) ** 2, -1, keepdims=True)
    columns = np.sum(_divided(weights, sizes) ** 2, -2, keepdims=True)
    usual = np.sqrt(rows * columns / np.clip(src.shape[-1], 1, SPAN) + src**2 @ weights**2)
    error = NOISE[precision] * (6 * usual + 2 * abs(src @ weights))
    if precision != "high":  # subnormal operands and terms may count as 0
        error += TINY * (abs(src).sum(-1, keepdims=True) * _has_tiny(weights) + src.shape[-1])
        error += TINY * abs(weights).sum(-2, keepdims=True) * _has_tiny(src)
    return np.asarray(error)


def _rms(x: Array, axis: int) -> Array:
    return np.asarray(np.sqrt(np.sum(x**2, axis, keepdims=True) / max(x.shape[axis], 1)))


def _divided(x: Array, sizes: Array) -> Array:
    return np.asarray(x / np.where(sizes > 0, sizes, 1))


def _has_tiny(x: Array) -> bool:
    return bool(np.any((x != 0) & (abs(x) < TINY)))
