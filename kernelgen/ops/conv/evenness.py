"""Decides which image tiles Winograd's algorithm may take, and which take the direct sum.

Winograd mixes all the pixels of a tile and all the taps of a window, so the rounding error of every output follows the
largest of them. That is harmless only where they are of similar size, which is here called *even*.

A pixel's *magnitude* is the sum of its channels' absolute values, each times a *scale* that follows the size of that
channel's weights. Magnitudes are compared by their bits, which order them as floats and put NaN above infinity.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from typing import TypeVar

from kernelgen.hardware.dtypes import F32, S32, S64, U32
from kernelgen.lang import (
    CACHE_LINE,
    Int,
    Value,
    View,
    ceil_div,
    concatenate,
    first_lanes,
    fma,
    maximum,
    minimum,
    reduce,
    rint,
    round_up,
    select,
    split,
    widen,
)
from kernelgen.ops.conv.images import Image
from kernelgen.ops.product import Columns, Panels
from kernelgen.schedules.conv_winograd import ImageTiling

# A tile's verdict is one of these two, or else has a bit for each output whose window is all zeros: see `empty_bit`.
EVEN, DIRECT = 0, -1
# What the weights allow. Those that are `_COARSE` have so few bits that their sums can be exact.
_ORDINARY, _COARSE, _UNEVEN = range(3)

WINDOW_RANGE = 2**5  # each window of an even tile is all zeros, or has a pixel within this factor of the tile's largest
PIXEL_RANGE = 2**7  # and each pixel is 0, or within this factor
FEW_CHANNELS, FEW_CHANNELS_RANGE = 32, 2**10  # with fewer, one of a 2-D tile's many pixels comes near 0 by chance
WEIGHT_RANGE = 2**10  # in some output channel, each tap has `STRONG_WEIGHTS` that are this near to the largest weight
STRONG_WEIGHTS = 4
COARSE_STEPS = 2**12  # coarse weights are multiples of the largest one's leading bit divided by this
SPARE_BITS = 0b111  # the magnitudes of a tile whose sums can be exact all end in these zeros
LARGEST_SCALE = 2.0**40  # the smallest is 1, so a magnitude is 0 only for a pixel of zeros
LARGEST_WEIGHT, LARGEST_MAGNITUDE = 2.0**30, 2.0**100  # below these, no transform overflows
COLUMN = 8  # the floats that a column of magnitudes takes up

T = TypeVar("T", int, Int)


def empty_bit(row: T, column: T) -> T:
    """Returns the place of an output's bit in a 2-D tile's verdict. In 1-D it is the output's number."""
    return 4 * column + row


def _bits(x: Value) -> Value:
    return abs(x).bitcast(U32)


def _leading_bit(x: Value) -> Value:
    """Returns the largest power of two that is not above `x`."""
    return (x.bitcast(U32) & 0x7F800000).bitcast(F32)


def _totals(vectors: Sequence[Value]) -> Value:
    """Lane i is the sum of all the lanes of the i-th of four vectors."""

    def halved(a: Value, b: Value, low: Sequence[int]) -> Value:
        """Within each block of four lanes, adds the high half of both vectors to their low half."""
        order = [block + lane for block in range(0, a.lanes, 4) for lane in low]
        return a.shuffle(order, b) + a.shuffle([lane + 2 for lane in order], b)

    n = vectors[0].lanes
    first, second = (halved(vectors[i], vectors[i + 1], (0, n, 1, n + 1)) for i in (0, 2))
    return fold(Value.__add__, split(halved(first, second, (0, 1, n, n + 1)), 4))


def _are_near(top: Value, magnitudes: Sequence[Value], factor: int) -> Value:
    """True if each is 0 or at least `top` / `factor`. Taking 1 off the bits turns a zero into the largest number."""
    least = reduce(fold(minimum, (x - 1 for x in magnitudes)), minimum)
    return (least.to(S64) + 1 + ((factor.bit_length() - 1) << 23)) >= top.to(S64)


@dataclass(frozen=True)
class Evenness:
    """Keeps what it knows of a layer's weights at `pointer`: their kind, and the scale of each input channel."""

    pointer: Value
    channels: int
    taps: int
    lanes: int
    tiling: ImageTiling

    @staticmethod
    def packed_bytes(channels: int) -> int:
        return CACHE_LINE + round_up(4 * channels, CACHE_LINE)

    @property
    def _kind(self) -> View:
        return View(self.pointer, S32)

    @property
    def _scales(self) -> View:
        return View(self.pointer + CACHE_LINE, F32)

    # The weights, once

    def survey(self, windows: Panels, columns: int, are_floats: bool) -> None:
        """Finds the weights' kind and scales. The k of `windows` runs over the channels, then over the taps."""
        f, lanes = self.pointer.f, self.lanes
        for channel in f.loop(round_up(self.channels, CACHE_LINE // 4)):
            self._scales.set(channel, 1.0)
        largest = f.var(f.const(0, U32, lanes))
        for read in self._vectors(windows, columns):
            total = f.var(f.const(0, F32, lanes))
            for k in f.loop(self.taps * self.channels):
                largest.value = maximum(largest.value, _bits(read(k)))
                total.value += abs(read(k))
            for channel in f.loop(self.channels):
                window = f.var(f.const(0, F32, lanes))
                for tap in f.loop(self.taps):
                    window.value += abs(read(self.taps * channel + tap))
                share = reduce(select(window.value > 0, window.value / total.value, 0), maximum)
                self._scales.set(channel, maximum(self._scales.get(channel), _leading_bit(share * LARGEST_SCALE)))
        top = reduce(largest.value, maximum).bitcast(F32)
        strongest = f.var(f.const(0, S32, lanes))
        is_coarse = f.var(f.const(1, S32, lanes))
        for read in self._vectors(windows, columns):
            fewest = f.var(f.const(STRONG_WEIGHTS, S32, lanes))
            for tap in f.loop(self.taps):
                strong = f.var(f.const(0, S32, lanes))
                for channel in f.loop(self.channels):
                    weight = read(self.taps * channel + tap)
                    strong.value += (abs(weight) * WEIGHT_RANGE >= top).to(S32)
                    steps = weight * (COARSE_STEPS / _leading_bit(top))
                    is_coarse.value &= rint(steps).eq(steps).to(S32)
                fewest.value = minimum(fewest.value, strong.value)
            strongest.value = maximum(strongest.value, fewest.value)
        is_even = reduce(strongest.value, maximum) >= min(STRONG_WEIGHTS, (self.channels + 1) // 2)
        kind = select(reduce(is_coarse.value, minimum).ne(0) & are_floats, _COARSE, _ORDINARY)
        self._kind.set(0, select(is_even & (top < LARGEST_WEIGHT), kind, _UNEVEN).to(S32))

    def _vectors(self, windows: Panels, columns: int) -> Iterator[Callable[[Int], Value]]:
        """Loops over the vectors of output channels, and yields a function from k to their weights."""
        for column in self.pointer.f.loop(0, columns, self.lanes):
            read = windows.reader(Columns(column, self.lanes, 1, self.lanes), 0)
            yield lambda k, read=read: next(iter(read(k, 0)))  # type: ignore[misc]

    # The image, in each call

    def measure(self, src: Image, size: tuple[Int, Int], corner: tuple[Int, Int], columns: Int, to: View) -> Value:
        """Writes the magnitudes of a tile's height of pixels from a corner on, by column and row. Padding has 0.

        Returns True if they are so alike that every tile among them is even, unless a window holds only padding.
        """
        f = self.pointer.f
        height, width = size
        y, x = corner
        rows = self.tiling.points
        for column in f.loop(columns):
            to[column].store(f.const(0, U32, COLUMN))
        start, stop = maximum(x, 0), select(height > 0, minimum(x + columns, width), 0)
        numbers = f.const([min(i, rows - 1) for i in range(COLUMN)], S32) + f.value(y).to(S32)
        nearest = maximum(minimum(numbers, f.value(height - 1).to(S32)), 0)  # a row of padding reads one that exists
        inside = numbers.eq(nearest)
        lines = [nearest.lane(i).to(S64) * width for i in range(rows)]
        inside &= first_lanes(f, COLUMN, rows)
        if src.layout == "nchw":
            for column, count in f.pieces(start, stop, self.lanes):
                for i, magnitudes in enumerate(self._along_rows(src, [line + column for line in lines], count)):
                    to.T[i].at(column - x).store(select(inside.lane(i), _bits(magnitudes), 0), count)
        else:
            for column in f.loop(start, stop):
                magnitudes = self._across_channels([(src, line + column) for line in lines])
                to[column - x].store(select(inside, magnitudes.bitcast(U32), 0))
        return self._is_all_even(to.at(-x), inside, (start, stop))

    def measure_line(self, pixel: Callable[[Int], Image], count: Int, to: View) -> Value:
        """Writes the magnitudes of so many pixels, rounded up to whole columns of `to`. Each is an image of its own.

        Returns True if they are so alike that every tile among them is even.
        """
        f = self.pointer.f
        columns = ceil_div(count, COLUMN)
        for column in f.loop(columns):
            pixels = [(pixel(column * COLUMN + i), 0) for i in range(COLUMN)]
            to[column].store(self._across_channels(pixels).bitcast(U32))
        return self._is_all_even(to, first_lanes(f, COLUMN, COLUMN), (0, columns))

    def _across_channels(self, pixels: Sequence[tuple[Image, Int]]) -> Value:
        """Returns the magnitudes of these pixels, one in each lane."""
        f, lanes = self.pointer.f, self.lanes
        zero = f.const(0, F32, lanes)
        sums = [f.var(zero) for _ in pixels]
        for channel, count in f.pieces(0, self.channels, lanes, [self.channels % lanes]):
            assert isinstance(count, int)
            scales = self._scales.at(channel).load(lanes)
            for total, (src, pixel) in zip(sums, pixels, strict=True):
                values = select(first_lanes(f, lanes, count), src.vector(channel, count, lanes).load(pixel), 0)
                total.value = fma(abs(values), scales, total.value)
        vectors = [total.value for total in sums] + [zero] * (-len(sums) % 4)
        return concatenate([_totals(vectors[i : i + 4]) for i in range(0, len(vectors), 4)]).resize(COLUMN)

    def _along_rows(self, src: Image, starts: Sequence[Int], count: Int) -> list[Value]:
        """Returns the magnitudes of `count` pixels of nchw from each start on."""
        f = self.pointer.f
        sums = [f.var(f.const(0, F32, self.lanes)) for _ in starts]
        for channel in f.loop(self.channels):
            for total, start in zip(sums, starts, strict=True):
                values = widen(src.view(channel).T.at(0, start).load(self.lanes, count))
                total.value = fma(abs(values), self._scales.get(channel), total.value)
        return [total.value for total in sums]

    def _is_all_even(self, magnitudes: View, rows: Value, columns: tuple[Int, Int]) -> Value:
        """Tests a whole strip quickly, leaving out its padding. This never contradicts `verdict`."""
        f = self.pointer.f
        most, least = f.var(f.const(0, U32, COLUMN)), f.var(f.const(-1, U32, COLUMN))
        for column in f.loop(*columns):
            most.value = maximum(most.value, magnitudes[column].load(COLUMN))
            least.value = minimum(least.value, magnitudes[column].load(COLUMN))
        top, low = reduce(most.value, maximum), reduce(select(rows, least.value, -1), minimum)
        is_even = (low > 0) & (top.bitcast(F32) < LARGEST_MAGNITUDE) & _are_near(top, [low], WINDOW_RANGE)
        return is_even & self._kind.get().eq(_ORDINARY)

    def verdict(self, magnitudes: View, rows: Int, columns: Int) -> Value:
        """Judges the 2-D tile that has these magnitudes, and so many rows and columns of outputs inside the image."""
        f, size = self.pointer.f, self.tiling.outputs
        # A vector has a lane for each row of outputs.
        pixels = [[magnitudes.at(j, tap).load(size) for tap in range(3)] for j in range(size + 2)]
        every_pixel = [column[tap] for column in pixels for tap in (0, 2)]
        thirds = [fold(maximum, column) for column in pixels]
        windows = [fold(maximum, thirds[j : j + 3]) for j in range(size)]
        top = reduce(fold(maximum, windows), maximum)
        windows = [select(first_lanes(f, size, rows), x, top) for x in windows]
        windows[1:] = [select(columns > j, windows[j], top) for j in range(1, size)]
        bits = [[empty_bit(i, j) for i in range(size)] for j in range(size)]
        return self._decide(top, every_pixel, windows, bits)

    def line_verdict(self, magnitudes: View, outputs: Int) -> Value:
        """Judges the 1-D tile that has these magnitudes, and so many outputs inside the image."""
        f, size, span = self.pointer.f, self.tiling.outputs, self.tiling.span
        every_pixel = [magnitudes.at(min(i, span - 4)).load(4) for i in range(0, span, 4)]
        top = reduce(fold(maximum, every_pixel), maximum)
        # A vector has a lane for each output. Lanes beyond the last read the next tiles' magnitudes, and are dropped.
        lanes = 1 << (size - 1).bit_length()
        windows = f.var(f.const(0, U32, lanes))
        for tap in f.loop(self.taps):
            windows.value = maximum(windows.value, magnitudes.at(tap).load(lanes))
        existing = select(first_lanes(f, lanes, minimum(outputs, size)), windows.value, top)
        return self._decide(top, every_pixel, [existing], [range(lanes)])

    def _decide(
        self, top: Value, every_pixel: Sequence[Value], windows: Sequence[Value], bits: Sequence[Sequence[int]]
    ) -> Value:
        """Gives the verdict, from the largest magnitude of the tile and of each window. `bits` are the windows'."""
        f = self.pointer.f
        is_lenient = self.channels < FEW_CHANNELS and self.tiling.axes == 2
        pixel_range = FEW_CHANNELS_RANGE if is_lenient else PIXEL_RANGE
        is_even = _are_near(top, windows, WINDOW_RANGE) & _are_near(top, every_pixel, pixel_range)
        is_even &= top.bitcast(F32) < LARGEST_MAGNITUDE
        marks = (f.const([1 << bit for bit in each], S32) for each in bits)
        empty = reduce(fold(Value.__or__, (select(x.eq(0), mark, 0) for x, mark in zip(windows, marks, strict=True))))
        last_bits = reduce(fold(Value.__or__, every_pixel), Value.__or__) & SPARE_BITS
        kind = self._kind.get()
        can_be_exact = kind.eq(_COARSE) & last_bits.eq(0) & (top > 0)
        return select(is_even & kind.ne(_UNEVEN) & ~can_be_exact, select(top > 0, empty, EVEN), DIRECT)
