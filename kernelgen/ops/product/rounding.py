"""Floats rounded to integers, a span of k at a time, each span with a scale of its own.

This is the one description of how both factors are rounded. `Staging` applies it to rows, and `pack` to weights.

1. *Balance* (`balance.py`): element k of a row is multiplied by `balance[k]`, and row k of the weights divided by it.
2. For 8 bits only, *mix*: elements that lie 16 apart go through a Hadamard transform, eight at a time. Both factors
   do, so their product stays the same, and an outlier no longer sets the scale alone.
3. *Scale.* For 8 bits, the span's largest magnitude becomes 127. For 16 bits, the 2-norm of a row's span becomes
   `ROW_NORM`, and that of a column's at most `COLUMN_NORM`. By Cauchy and Schwarz, no sum can then leave s32.
   Bytes for `short_dot` are bounded in the same way, so that the 16 terms of each of its short sums fit s16.
   AMX sums the products of low and high bytes apart, so there the largest magnitude becomes `ROW_NORM`.
4. *Round* to the nearest integer.

A span's share of a result is (integer sum × the column's scale) × the row's scale, in that order. A NaN or an infinity
makes NaN of its row or column of the result, and of no other.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle

from kernelgen.hardware.dtypes import F32, S32, U8, U16
from kernelgen.lang import Function, Int, Value, View, fma, maximum, narrow, reduce, round_up, select
from kernelgen.maths.singles import ROUNDER, SMALLEST_NORMAL
from kernelgen.ops.product.formats import Format
from kernelgen.schedules.arithmetic import SHORT_WORDS
from kernelgen.schedules.product import MIXED, MIXED_APART, Factors

LARGEST_BYTE = 127
# Rounding 512 elements adds up to 12 to a norm. With that, the first still fits s16, and their product s32.
ROW_NORM, COLUMN_NORM = 32_700, 65_400
# The same for the terms of a 16-bit sum, whose rounding adds up to 2. Two neighbouring weights add up to 128 at most,
# so that their products with two bytes do not saturate.
SHORT_ROW_NORM, SHORT_COLUMN_NORM, LARGEST_PAIR = 200, 160, 126.9
# A row's scale is so many times its step, and a column's as many times less. A row's scale then has about the size of
# the results, and so is a normal number wherever they are.
ROW_GAIN = 1024
LEAST_SQUARES, MOST_SQUARES = 2.0**-90, 2.0**120  # a sum of squares between these has lost nothing
RESCUE = 2.0**90  # brings any other span's sum between them
SHORT_STEP = 4 * SHORT_WORDS
MOST_TOGETHER, ROOM_FLOATS = 8, 2048
CHAINS = 4  # independent totals, which hide an instruction's latency

Loader = Callable[[Int, int, Int], Value]  # gives so many lanes of f32 from an index of k, with zeros from a count on
Vectors = Iterator[tuple[Int, Value]]  # a loop over a span's vectors, each with its index


class Magnitudes:
    """The largest magnitude and the sum of squares of some vectors, lane by lane."""

    def __init__(self, f: Function, lanes: int) -> None:
        self._largest = f.var(f.const(0, S32, lanes))
        self._squares = f.var(f.const(0, F32, lanes))

    def add(self, x: Value) -> None:
        # Compared as integers, NaN is the largest magnitude.
        self._largest.value = maximum(self._largest.value, abs(x).bitcast(S32))
        self._squares.value = fma(x, x, self._squares.value)

    def largest(self, lanes: int) -> Value:
        """The largest magnitude in each of so many `lanes`. Those that lie a multiple of that apart count as one."""
        return reduce(self._largest.value, maximum, lanes).bitcast(F32)

    def rms(self, count: Int, lanes: int) -> Value:
        """The root mean square of `count` elements. Where squares leave f32's range, it is their largest magnitude."""
        squares = reduce(self._squares.value, lanes=lanes)
        mean = squares * (1.0 / squares.f.value(count).to(F32))
        return select(_is_sound(squares), mean.apply("sqrt"), self.largest(lanes))


def _is_sound(squares: Value) -> Value:
    return (squares > LEAST_SQUARES) & (squares < MOST_SQUARES)


def _finite_or_nan(scale: Value) -> Value:
    """An infinite scale would give an infinity of either sign, since its integers mean nothing."""
    return fma(scale, 0, scale)


def reciprocal(x: Value) -> Value:
    """1 / x, or 0 where that would overflow."""
    return select(x < SMALLEST_NORMAL, 0, 1.0 / x)


def integers(x: Value, factor: Value | float, offset: int = 0) -> Value:
    """Rounds x × factor + offset. The low 16 bits of each s32 hold the result."""
    return fma(x, factor, ROUNDER + offset).bitcast(S32)


def mixed_groups(f: Function, length: Int, lanes: int) -> Iterator[list[Int]]:
    """Loops over the places in a span that are mixed with each other, `lanes` neighbours at a time.

    Where too few are left for a whole group, groups get smaller. The last `length % MIXED_APART` are left out.
    """
    done: Int = 0
    for count in (MIXED >> halvings for halvings in range(MIXED.bit_length())):
        size = count * MIXED_APART
        stop = length - length % size
        for first in f.loop(done, stop, size):
            for k in f.loop(0, MIXED_APART, lanes):
                yield [first + k + i * MIXED_APART for i in range(count)]
        done = stop


def hadamard(vectors: Sequence[Value]) -> list[Value]:
    """Applying it twice multiplies each vector by their number."""
    if len(vectors) == 1:
        return list(vectors)
    half = len(vectors) // 2
    pairs = list(zip(hadamard(vectors[:half]), hadamard(vectors[half:]), strict=True))
    return [x + y for x, y in pairs] + [x - y for x, y in pairs]


def rows_together(span: int) -> int:
    """How many rows `round_rows` takes at once. Their copies stay in L1."""
    return min(max(ROOM_FLOATS // span, 1), MOST_TOGETHER)


def round_rows(
    read: Callable[[Int], Loader], rows: Int, length: Int, staged: View, scales: View, factors: Factors
) -> None:
    """Rounds one span of a few rows into `staged`, with zeros to a whole vector, and writes their scales.

    All rows are measured before the first is rounded. Otherwise each would wait for its own root and division.
    """
    f = staged.pointer.f
    arithmetic = factors.arithmetic
    lanes = arithmetic.lanes
    span = factors.span or 1
    inverses = View(f.stack(4 * MOST_TOGETHER), F32)
    copies = None  # a span of `quantize` may be too long for a copy, and is read twice
    if factors.scales_spans:
        pitch = round_up(span, SHORT_STEP)
        copies = View(f.stack(4 * pitch * rows_together(span)), F32, (pitch, 1))
    for row in f.loop(rows):
        vectors = (_mixed if factors.mixes else _in_order)(f, read(row), length, lanes)
        inverse, scale = _measure(f, vectors, length, copies[row] if copies else None, factors)
        inverses.set(row, inverse)
        scales.set(row, scale)
    for row in f.loop(rows):
        again = partial(_load, copies[row]) if copies else read(row)
        _write(again, staged[row], length, lanes, partial(_rounded, inverses.get(row), factors))


def _measure(f: Function, vectors: Vectors, length: Int, copy: View | None, factors: Factors) -> tuple[Value, Value]:
    """Returns the factor by which `_rounded` multiplies a row's span, and the span's scale. It fills the `copy`."""
    arithmetic = factors.arithmetic
    lanes = arithmetic.lanes
    if copy is None:
        largest = _largest(f, vectors, lanes)
        return reciprocal(largest), _finite_or_nan(largest / LARGEST_BYTE)
    vectors = _stored(vectors, copy)
    if arithmetic.a.bits == 8:
        largest = _largest(f, vectors, lanes)
        if arithmetic.instruction == "short_dot":
            norm = _short_row_norm(copy, length, lanes, reciprocal(largest))
            largest *= maximum(norm * (LARGEST_BYTE / SHORT_ROW_NORM), 1)
        return reciprocal(largest), _finite_or_nan(largest / LARGEST_BYTE)
    if arithmetic.splits:
        largest = maximum(_largest(f, vectors, lanes), SMALLEST_NORMAL)
        return 1.0 / largest, _finite_or_nan(largest * (ROW_GAIN / ROW_NORM))
    squares = f.var(_squares(f, vectors, lanes))
    gain = f.var(ROW_GAIN / ROW_NORM)
    for _ in f.when(~_is_sound(squares.value)):
        factor = select(squares.value < 1, RESCUE, 1 / RESCUE)
        rescued = ((k, copy.at(k).load(lanes) * factor) for k in f.loop(0, length, lanes))
        squares.value = _squares(f, _stored(rescued, copy), lanes)
        gain.value /= factor
    norm = squares.value.apply("sqrt")
    return ROW_NORM / norm, norm * gain.value


def _rounded(inverse: Value, factors: Factors, x: Value) -> Value:
    arithmetic = factors.arithmetic
    if factors.src.quantize or arithmetic.a.bits == 8:
        return integers(x * inverse, LARGEST_BYTE, 128 if arithmetic.a == U8 else 0)
    return integers(x * inverse, ROW_NORM) if arithmetic.splits else integers(x, inverse)


def _load(copy: View, k: Int, lanes: int, count: Int) -> Value:
    return copy.at(k).load(lanes)


def round_columns(room: View, length: Int, fmt: Format) -> tuple[Callable[[Int], Value], Value | None]:
    """Rounds a section of balanced weights, whose rows are vectors of f32 in `room`.

    Returns a function that gives the packed words from a row on, and the columns' scales unless the words hold bf16.
    """
    f = room.pointer.f
    lanes = fmt.arithmetic.lanes
    if fmt.dtype.is_float:
        return partial(_words, room, fmt, lambda x: narrow(x, fmt.dtype).bitcast(U16).to(S32)), None
    if fmt.mixes:
        for places in mixed_groups(f, length, 1):
            for k, x in zip(places, hadamard([room[k].load(lanes) * (1 / len(places)) for k in places]), strict=True):
                room[k].store(x)
    magnitudes = Magnitudes(f, lanes * fmt.bundle)  # several rows at once, to hide the latency
    for k in f.loop(0, length, fmt.bundle):
        magnitudes.add(room[k].load(lanes * fmt.bundle))
    largest = magnitudes.largest(lanes)
    if fmt.has_starts:
        step = scale = largest * _short_column_step(room, length, lanes, reciprocal(largest))
    elif fmt.dtype.bits == 8:
        step = scale = largest / LARGEST_BYTE
    else:
        step = largest * (1 / ROW_NORM)
        if not fmt.arithmetic.splits:
            root = f.value(length).to(F32).apply("sqrt")
            step = maximum(step, magnitudes.rms(length, lanes) * (root / COLUMN_NORM))
        scale = step * (1 / ROW_GAIN)
    inverse = reciprocal(step)
    return partial(_words, room, fmt, lambda x: integers(x, inverse, fmt.offset)), _finite_or_nan(scale)


def restore(column: View, k: int, factors: Factors, balance: View | None) -> None:
    """Turns a column's integers, each times its header's scale, back into weights."""
    f = column.pointer.f
    span = factors.span or k
    if factors.mixes:
        for start, length in f.pieces(0, k, span, [k % span]):
            for places in mixed_groups(f, length, MIXED_APART):
                views = [column.at(start + place) for place in places]
                for view, x in zip(views, hadamard([view.load(MIXED_APART) for view in views]), strict=True):
                    view.store(x)
    gain = ROW_GAIN if factors.packed_type.bits == 16 else 1
    for i in f.loop(k):
        column.set(i, column.get(i) * gain * (balance.get(i) if balance else 1))


def _short_row_norm(room: View, length: Int, lanes: int, factor: Value) -> Value:
    """The largest 2-norm, times `factor`, of the elements in one 16-bit sum: one half of each word of a step."""
    f = room.pointer.f
    for k in f.loop(round_up(length, lanes), round_up(length, SHORT_STEP), lanes):
        room.at(k).store(f.const(0, F32, lanes))
    most = f.var(f.const(0, F32, 4))
    for k in f.loop(0, length, SHORT_STEP):
        first, *others = (room.at(k + i).load(lanes) * factor for i in range(0, SHORT_STEP, lanes))
        squares = first * first
        for x in others:
            squares = fma(x, x, squares)
        word = reduce(squares, lanes=4)
        most.value = maximum(most.value, word + word.shuffle([1, 0, 3, 2]))
    return reduce(most.value, maximum).apply("sqrt")


def _short_column_step(room: View, length: Int, lanes: int, factor: Value) -> Value:
    """The least step, times `factor`, that keeps each column's pairs and 16-bit sums within their limits."""
    f = room.pointer.f
    pair, most = (f.var(f.const(0, F32, lanes)) for _ in range(2))
    for step in f.loop(0, length, SHORT_STEP):
        for half in f.loop(0, 4, 2):
            squares = f.var(f.const(0, F32, lanes))
            for k in f.loop(half, SHORT_STEP, 4):
                x, y = (abs(room[step + k + i].load(lanes)) * factor for i in range(2))
                pair.value = maximum(pair.value, x + y)
                squares.value += fma(x, x, y * y)
            most.value = maximum(most.value, squares.value)
    return maximum(pair.value * (1 / LARGEST_PAIR), most.value.apply("sqrt") * (1 / SHORT_COLUMN_NORM))


def _words(room: View, fmt: Format, rounded: Callable[[Value], Value], k: Int) -> Value:
    bits = fmt.dtype.bits
    elements = (rounded(room[k + i].load(fmt.arithmetic.lanes)) & (1 << bits) - 1 for i in range(fmt.bundle))
    first, *others = (x << i * bits for i, x in enumerate(elements))
    return sum(others, first)


def _in_order(f: Function, read: Loader, length: Int, lanes: int) -> Vectors:
    whole = length - length % (CHAINS * lanes)
    for k in f.loop(0, whole, CHAINS * lanes):
        yield from ((k + i, read(k + i, lanes, lanes)) for i in range(0, CHAINS * lanes, lanes))
    yield from ((k, read(k, lanes, count)) for k, count in f.pieces(whole, length, lanes))


def _mixed(f: Function, read: Loader, length: Int, lanes: int) -> Vectors:
    for places in mixed_groups(f, length, lanes):
        yield from zip(places, hadamard([read(k, lanes, lanes) for k in places]), strict=True)
    yield from ((k, read(k, lanes, count)) for k, count in f.pieces(length - length % MIXED_APART, length, lanes))


def _stored(vectors: Vectors, room: View) -> Vectors:
    for k, x in vectors:
        room.at(k).store(x)
        yield k, x


def _largest(f: Function, vectors: Vectors, lanes: int) -> Value:
    magnitudes = Magnitudes(f, lanes)
    for _, x in vectors:
        magnitudes.add(x)
    return magnitudes.largest(1)


def _squares(f: Function, vectors: Vectors, lanes: int) -> Value:
    """The totals begin a little above 0. So none is ever subnormal, which is slow, and zeros have a norm."""
    totals = [f.var(f.const(SMALLEST_NORMAL, F32, lanes)) for _ in range(CHAINS)]
    for total, (_, x) in zip(cycle(totals), vectors):
        total.value = fma(x, x, total.value)
    a, b, c, d = (total.value for total in totals)
    return reduce((a + b) + (c + d))


def _write(read: Loader, staged: View, length: Int, lanes: int, rounded: Callable[[Value], Value]) -> None:
    """Several vectors of floats make one of integers, and are narrowed most cheaply together."""
    f = staged.pointer.f
    wide = lanes * 32 // staged.dtype.bits
    whole = length - length % wide
    for k in f.loop(0, whole, wide):
        staged.at(k).store(rounded(read(k, wide, wide)).to(staged.dtype))
    for k, count in f.pieces(whole, length, lanes):
        staged.at(k).store(rounded(read(k, lanes, count)).to(staged.dtype))
