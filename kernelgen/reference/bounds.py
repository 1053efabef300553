"""An output as a first value and the f32 steps that follow it, which give both its value and its allowed range."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kernelgen.config.base import F32_MAX
from kernelgen.reference.eltwise import Function
from kernelgen.reference.formats import Array, store

EPS = 2.0**-23
TINY = 2.0**-126  # anything smaller may count as zero


@dataclass(frozen=True)
class RoundedStep:
    function: Function
    relative: float = 2 * EPS  # the step's own rounding, against its result
    absolute: float = 0
    term: Array | None = None  # what the step adds; it may be rounded apart from the result, this many times:
    roundings: int = 0

    @staticmethod
    def adding(term: Array, roundings: int = 2) -> "RoundedStep":
        return RoundedStep(lambda x: x + term, term=term, roundings=roundings)


@dataclass(frozen=True)
class Expected:
    value: Array
    error: Callable[[], Array | float]  # bounds a kernel's error in `value`; costly, so computed only to check one
    steps: Sequence[RoundedStep] = ()
    dtype: str = "f32"
    arrange: Function = np.asarray  # from logical to stored order
    loses_infinities: bool = False  # whether an infinite `value` may come out as NaN

    def evaluate(self) -> Array:
        value = self.value
        for step in self.steps:
            value = step.function(value)
        return np.asarray(self.arrange(store(value, self.dtype)), order="C")

    def mismatch(self, got: Array) -> str | None:
        value = self.value
        error = np.where(np.isfinite(value), self.error(), 0)
        for step in self.steps:
            value, error = _propagate(step, value, error)
        low, high = (self.arrange(store(end, self.dtype)) for end in (value - error, value + error))
        if (got.dtype, got.shape) != (low.dtype, low.shape):
            return f"got {got.dtype}{got.shape}, expected {low.dtype}{low.shape}"
        got, low, high = (array.astype(np.float64) for array in (got, low, high))
        right = np.where(np.isnan(low), np.isnan(got), (low <= got) & (got <= high))
        if self.loses_infinities:
            right |= np.isnan(got) & self.arrange(np.isinf(self.value))
        ill_conditioned = self.arrange(np.isinf(error))  # such as the log of a value that may have either sign
        wrong = np.argwhere(~(right | ill_conditioned))
        if not len(wrong):
            return None
        at = tuple(map(int, wrong[0]))
        return f"{len(wrong)} of {got.size} wrong; at {at} got {got[at]:.9g}, expected {low[at]:.9g} to {high[at]:.9g}"


def _propagate(step: RoundedStep, value: Array, error: Array) -> tuple[Array, Array]:
    """The step's result and its error: the spread that the input's error causes, plus its own rounding."""

    def overflowing(x: Array) -> Array:
        y = step.function(x)
        return np.where(abs(y) > F32_MAX, y * np.inf, y)

    result = overflowing(value)
    spread = np.where(np.isinf(error), np.inf, np.zeros_like(result))
    if error.any():
        for end in (overflowing(value - error), overflowing(value + error)):
            same = (end == result) | (np.isnan(end) & np.isnan(result))
            spread = np.maximum(spread, np.where(same, 0, np.nan_to_num(abs(end - result), nan=np.inf, posinf=np.inf)))
    rounding = np.maximum(step.relative * abs(result), max(step.absolute, TINY))
    if step.term is not None:
        rounding = rounding + step.roundings * EPS * abs(step.term)
    return result, spread + np.where(np.isfinite(result), rounding, 0)
