"""Rounds groups of float weights to 4-bit or 8-bit codes.

This is the one definition. `quantize.compress` runs it on NumPy's arrays, and the compiler on a graph's tensors, which
gives code that rounds at load. Each supplies a `RoundingArithmetic`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

INTEGER_RANGES = {"u4": (0, 15), "s4": (-8, 7), "u8": (0, 255), "s8": (-128, 127)}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The value of each code of the 4-bit floats: QLoRA's NormalFloat, and E2M1 of the OCP microscaling formats.
CODE_VALUES = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "f4_e2m1": (*_E2M1, *(-value for value in _E2M1)),
}  # fmt: skip
_FACTORS = (1.12, 1.09, 1.06, 1.04, 1.02, 1, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87)  # tried on a 4-bit group's own range


class RoundingArithmetic(Protocol):
    """What rounding needs besides Python's operators. The functions broadcast, and take numbers as further operands."""

    def constant(self, values: Any) -> Any:
        """Make a float tensor from a number, or from nested lists of them."""

    def apply(self, function: str, x: Any, *others: Any) -> Any:
        """Apply `min`, `max`, `where`, or `round`, which takes ties to even."""

    def reduce(self, function: str, x: Any, axis: int) -> Any:
        """Reduce by `min`, `max` or `add`. The axis stays, with size 1."""

    def look_up(self, table: Sequence[float], codes: Any) -> Any: ...

    def stored(self, scale: Any) -> Any:
        """Round scales to the type in which they are stored."""

    def widened(self, scale: Any) -> Any:
        """Convert stored scales to the weights' type."""


class CodeGrid:
    """The values that each group's codes can have, if they span the range from `least` to `most`."""

    def __init__(self, arithmetic: RoundingArithmetic, dtype: str, least: Any, most: Any) -> None:
        self._arithmetic = arithmetic
        self._values = CODE_VALUES.get(dtype)
        values: Sequence[float] = self._values or INTEGER_RANGES[dtype]
        self._low = min(values)
        self._high = max(values)
        self.zero_point = None
        if self._low < 0:
            self.scale = arithmetic.stored(arithmetic.apply("max", most * (1 / self._high), least * (1 / self._low)))
        else:
            self.scale = arithmetic.stored(most * (1 / self._high) - least * (1 / self._high))
            self.zero_point = self._clamped(arithmetic.apply("round", self.in_steps(-least)))

    def _clamped(self, codes: Any) -> Any:
        return self._arithmetic.apply("min", self._arithmetic.apply("max", codes, self._low), self._high)

    def in_steps(self, weights: Any) -> Any:
        scale = self._arithmetic.widened(self.scale)
        return weights / self._arithmetic.apply("where", scale > 0, scale, 1)

    def codes(self, weights: Any) -> Any:
        """Return the code, as a float, whose value is nearest to each weight."""
        arithmetic = self._arithmetic
        steps = self.in_steps(weights)
        if not self._values:
            codes = arithmetic.apply("round", steps)
            return self._clamped(codes if self.zero_point is None else codes + self.zero_point)
        codes = arithmetic.constant(self._values.index(self._low))
        for lower, upper in itertools.pairwise(sorted(set(self._values))):
            is_above = steps > (lower + upper) / 2
            codes = arithmetic.apply("where", is_above, arithmetic.constant(self._values.index(upper)), codes)
        return codes

    def errors(self, weights: Any) -> Any:
        """Return each weight's rounding error, in steps of its group's scale."""
        codes = self.codes(weights)
        if self._values:
            nearest = self._arithmetic.look_up(self._values, codes)
        else:
            nearest = codes if self.zero_point is None else codes - self.zero_point
        return nearest - self.in_steps(weights)


def fit_grid(arithmetic: RoundingArithmetic, groups: Any, dtype: str, *, clip: bool) -> CodeGrid:
    """Choose the grid of each group in `[channels, groups, 1, length]` weights.

    It spans the group's own range, widened to include 0. With `clip`, a 4-bit group tries narrower and wider ranges
    too, and takes the one with the least squared error. Large weights count for more, as they do in a model's results.
    """
    least = arithmetic.apply("min", arithmetic.reduce("min", groups, 3), 0)
    most = arithmetic.apply("max", arithmetic.reduce("max", groups, 3), 0)
    if not clip or dtype in ("u8", "s8"):
        return CodeGrid(arithmetic, dtype, least, most)
    factors = arithmetic.constant([[factor] for factor in _FACTORS])
    errors = CodeGrid(arithmetic, dtype, least * factors, most * factors).errors(groups)
    importance = abs(groups) + (most * 0.25 - least * 0.25)
    totals = arithmetic.reduce("add", errors * errors * importance, 3) * (factors * factors)
    is_best = totals <= arithmetic.reduce("min", totals, 2)
    factor = arithmetic.reduce("max", arithmetic.apply("where", is_best, factors, 0), 2)
    return CodeGrid(arithmetic, dtype, least * factor, most * factor)
