"""The running total of a reduction, and sums whose error does not grow with their length."""

import math

from kernelgen.lang import Value, select
from kernelgen.maths import functions

BLOCK = 64  # so many floats are added up plainly


class Total:
    def __init__(self, function: str, start: Value) -> None:
        self._function, self._total = function, start.f.var(start)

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
