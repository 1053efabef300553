"""The balance of k: a factor for each row of the weights, which moves that row's size over to src.

A span's rounding error follows the norms of both factors. If features differ in scale and the weights make up for it,
each norm comes from the terms that the other factor has least of. Once the weights' rows are all of one size, each
element of src is as large as its share of the results, and the error follows the results.
"""

from dataclasses import replace

from kernelgen.hardware.dtypes import F32, S32, S64
from kernelgen.lang import Int, Value, View, clamp, known, maximum, minimum, prefetch, select, widen
from kernelgen.maths.singles import SMALLEST_NORMAL
from kernelgen.ops.product.rounding import Magnitudes

LARGEST_FACTOR = 2.0**120  # its reciprocal is a normal number too
MOST_FOR_ROWS, MOST_FOR_GAINS = 2, 4  # by which `temper_balance` divides a factor
SIDE_BY_SIDE = 4  # vectors of rows that lie side by side in memory
AHEAD = 8  # the hardware does not prefetch across a long stride


def find_balance(
    weights: View, k: Int, n: Int, balance: View, lanes: int, room: View | None = None, *, by_largest: bool = False
) -> None:
    """Writes the root mean square of each row of `weights`, which is by k and column, to `balance`.

    With `room` for n floats, the columns are first brought to one size, so that a few large ones do not decide alone.
    A row of zeros gets 0, and so hides any finite src. NaN and infinity count as 0.
    `by_largest` measures largest magnitudes instead, which does not inflate a row that only a few columns use.
    """
    _measure_rows(weights, k, n, None, balance, lanes, by_largest)
    if room:
        _measure_rows(weights.T, n, k, balance, room, lanes, by_largest)
        _measure_rows(weights, k, n, room, balance, lanes, by_largest)


def temper_balance(balance: View, k: int, gains: View | None = None) -> None:
    """Lowers the factors of the features that are likely to be a layer's outliers, though never by much.

    In trained models, the largest activations often meet the largest rows of weights, so a factor above the typical one
    goes part of the way back to it. Where src comes from a norm, a factor also shrinks as its gain exceeds the typical.
    """
    f = balance.pointer.f
    typical = _typical(balance, k)
    typical_gain = _typical(gains, k) if gains else None
    for i in f.loop(k):
        factor = balance.get(i)
        factor = maximum(minimum(factor, typical), factor / MOST_FOR_ROWS)
        if gains:
            excess = abs(_finite(gains.get(i), typical_gain))
            factor /= clamp(excess, 1, MOST_FOR_GAINS)
        balance.set(i, _in_range(factor))


def _typical(sizes: View, count: int) -> Value:
    """About the geometric mean of the magnitudes that are not 0, since a float's bits are nearly its logarithm."""
    f = sizes.pointer.f
    total, terms = f.var(0), f.var(0)
    for i in f.loop(count):
        bits = abs(_finite(sizes.get(i), None)).bitcast(S32).to(S64)
        total.value += bits
        terms.value += minimum(bits, 1)
    return (total.value // maximum(terms.value, 1)).to(S32).bitcast(F32)


def _measure_rows(
    matrix: View, rows: Int, columns: Int, divisors: View | None, sizes: View, lanes: int, by_largest: bool
) -> None:
    """Measures each row of the matrix, whose columns are divided by `divisors`. Vectors lie along its memory."""
    f = matrix.pointer.f

    def size(magnitudes: Magnitudes, lanes: int) -> Value:
        return _in_range(magnitudes.largest(lanes) if by_largest else magnitudes.rms(columns, lanes))

    if not known(matrix.strides[0], 1):
        for row in f.loop(rows):
            magnitudes = Magnitudes(f, lanes)
            for column, count in f.pieces(0, columns, lanes):
                divisor = divisors.at(column).load(lanes, count) if divisors else None
                magnitudes.add(_finite(matrix.at(row, column).load(lanes, count), divisor))
            sizes.set(row, size(magnitudes, 1))
        return
    wide = SIDE_BY_SIDE * lanes
    whole = rows - rows % wide
    for start, stop, width in ((0, whole, wide), (whole, rows, lanes)):
        for row, count in f.pieces(start, stop, width, [] if width == wide else None):
            magnitudes = Magnitudes(f, width)
            for column in f.loop(columns):
                prefetch(matrix.at(row, column + AHEAD).pointer)
                x = replace(matrix.at(row, column), strides=(1,)).load(width, count)
                magnitudes.add(_finite(x, divisors.get(column) if divisors else None))
            sizes.at(row).store(size(magnitudes, width), count)


def _finite(x: Value, divisor: Value | None) -> Value:
    x = widen(x) if divisor is None else widen(x) / maximum(divisor, SMALLEST_NORMAL)
    return select(abs(x) < float("inf"), x, 0)


def _in_range(size: Value) -> Value:
    return select(size > 0, clamp(size, SMALLEST_NORMAL, LARGEST_FACTOR), 0)
