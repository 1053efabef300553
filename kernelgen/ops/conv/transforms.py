"""Winograd's F(m, r) along one axis: interpolation at 0, at pairs of opposite points, and at infinity.

A tile's result is Aᵀ [(G g) ⊙ (Bᵀ d)] in 1-D, and Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A in 2-D. Opposite points share the even and
the odd half of each sum.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from kernelgen.lang import Value, fma

# The positive points for each number of inputs. They are among the multiples of 1/8 that amplify rounding errors least.
POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0), 10: (0.5, 0.875, 1.125, 2.25)}
INTEGER_POINTS = {4: (1.0,), 6: (1.0, 2.0)}


def _add(total: Value, factor: float, x: Value) -> Value:
    if factor == 1:
        return total + x
    if factor == -1:
        return total - x
    return fma(x, factor, total) if x.dtype.is_float else total + x * int(factor)


def _combine(factors: Iterable[float], values: Sequence[Value]) -> Value:
    """Sums the values times their factors. A term with the factor 1 goes first, where it needs no product."""
    terms = [(float(factor), x) for factor, x in zip(factors, values, strict=False) if factor]
    (factor, first), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = first * (factor if first.dtype.is_float else int(factor))
    for factor, x in others:
        total = _add(total, factor, x)
    return total


@dataclass(frozen=True)
class Transform:
    outputs: int
    taps: int
    is_integer: bool = False  # if so, A, B and G without its scales are whole numbers

    @property
    def inputs(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def _positive(self) -> tuple[float, ...]:
        return (INTEGER_POINTS if self.is_integer else POINTS)[self.inputs]

    @property
    def points(self) -> list[float]:
        """The finite interpolation points. Infinity follows them."""
        return [0.0, *(sign * point for point in self._positive for sign in (1, -1))]

    def scales(self) -> list[float]:
        """Returns the scale factor of each row of G."""
        return [*(1 / math.prod(p - other for other in self.points if other != p) for p in self.points), 1.0]

    def weights(self) -> NDArray[np.float64]:
        """Returns the matrix G."""
        powers = np.vander(self.points, self.taps, increasing=True)
        return np.diag(self.scales()) @ np.vstack([powers, np.eye(self.taps)[-1]])

    def evaluate(self, g: Sequence[Value]) -> Iterator[Value]:
        """Computes G g for three taps, without the scales."""
        yield g[0]
        for point in self._positive:
            even = _add(g[0], point**2, g[2])
            yield _add(even, point, g[1])
            yield _add(even, -point, g[1])
        yield g[2]

    def forward(self, d: Sequence[Value]) -> list[Value]:
        """Computes Bᵀ d. The row of a point holds the coefficients of the polynomial that is zero at all the others."""
        squares = [point**2 for point in self._positive]
        result = [_combine(polyfromroots(squares), d[0::2])]
        for point in self._positive:
            factors = polyfromroots([square for square in squares if square != point**2])
            even, odd = _combine(factors, d[2::2]), _combine(factors, d[1::2])
            result += [_add(even, point, odd), _add(even, -point, odd)]
        return [*result, _combine(polyfromroots(squares), d[1::2])]

    def backward(self, m: Sequence[Value]) -> list[Value]:
        """Computes Aᵀ m. Row i holds the points to the power of i."""
        pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
        even = [a + b for a, b in pairs]
        odd = [a - b for a, b in pairs]
        result = []
        for i in range(self.outputs):
            at_infinity = 1 if i == self.outputs - 1 else 0
            factors = [0**i, at_infinity, *(point**i for point in self._positive)]
            result.append(_combine(factors, [m[0], m[-1], *(odd if i % 2 else even)]))
        return result


def on_both_axes(
    transform: Callable[[Sequence[Value]], list[Value]], size: int, element: Callable[[int, int], Value]
) -> Iterator[list[Value]]:
    """Yields the rows of T x Tᵀ. Elements are loaded and rows computed as late as possible, to spare registers."""
    columns = [transform([element(i, j) for i in range(size)]) for j in range(size)]
    return (transform(row) for row in zip(*columns, strict=True))
