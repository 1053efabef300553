"""The running total of a reduction, and sums whose error does not grow with their length."""

import math
from collections.abc import Iterable

from kernelgen.lang import Value, reduce, select, split
from kernelgen.maths import functions

BLOCK = 64  # so many floats are added up plainly


class Total:
    def __init__(self, function: str, start: Value) -> None:
        self._function = function
        self._total = start.f.var(start)

    def include(self, x: Value) -> None:
        self._total.value = functions.compute(self._function, [self._total.value, x])

    @property
    def value(self) -> Value:
        return self._total.value


class LongSum(Total):
    """Kahan's summation over blocks. The caller says where each block ends."""

    def __init__(self, start: Value) -> None:
        super().__init__("add", start)
        self._earlier = start.f.var(start)

    def end_block(self) -> None:
        """The block's sum joins that of the earlier ones, and what this rounds off begins the next block."""
        before, block = self._earlier.value, self._total.value
        after = before + block
        self._total.value = select(abs(after) < math.inf, (before - after) + block, 0)
        self._earlier.value = after

    @property
    def value(self) -> Value:
        return self._earlier.value + self._total.value


def across_lanes(function: str, totals: Iterable[Total]) -> Value:
    """Combine all the lanes of totals of different widths, of which the widest comes first, into a scalar."""

    def combine(a: Value, b: Value) -> Value:
        return functions.compute(function, [a, b])

    result, *others = (total.value for total in totals)
    for other in others:
        while result.lanes > other.lanes:
            result = combine(*split(result, result.lanes // 2))
        result = combine(result, other)
    return reduce(result, combine)
