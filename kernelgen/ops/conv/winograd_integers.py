"""Winograd for 3×3 windows of bytes. Its sums are exactly the direct algorithm's, so no tile needs a verdict.

With whole numbers as points, transformed pixels and weights fit in 16 bits. G's scales are fractions, so all results
are computed times their common denominator, modulo 2³². Its odd part has an inverse there. Its even part costs the top
bits, so the channels are taken in *chunks* whose sums cannot reach those, and each chunk is transformed back by itself.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import S16, S32, S64, U32
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Bool, Int, Value, View, first_lanes, maximum, minimum, reduce, round_up, select
from kernelgen.ops.conv.evenness import EVEN
from kernelgen.ops.conv.images import Channels
from kernelgen.ops.conv.transforms import Transform, on_both_axes
from kernelgen.ops.conv.winograd_2d import Winograd2d
from kernelgen.ops.conv.winograd_weights import WinogradWeights
from kernelgen.ops.product import Columns, Matrix, Original, Region, Scratch, pack
from kernelgen.ops.program import Arguments
from kernelgen.schedules.conv_winograd import WinogradSchedule

CHUNK_UNIT = 16  # channels
LARGEST_PIXEL = 255  # once it is centred


class WholeScales:
    """G's scales times their denominator. The weights take each one's odd part, for which they have room."""

    def __init__(self, transform: Transform) -> None:
        denominator = math.lcm(*(round(1 / scale) for scale in transform.scales()))
        scales = [round(scale * denominator) for scale in transform.scales()]
        self.even = [scale & -scale for scale in scales]
        self.odd = [scale // even for scale, even in zip(scales, self.even, strict=True)]
        on_both = denominator**2
        self.lost_bits = (on_both & -on_both).bit_length() - 1
        self.inverse = pow(on_both >> self.lost_bits, -1, 2**32)


def _times(values: Sequence[Value], factors: Sequence[int]) -> list[Value]:
    return [x * factor for x, factor in zip(values, factors, strict=True)]


class IntegerWeights(WinogradWeights):
    """The constants, the length of a chunk, and the weights, whose k runs over chunks, positions and channels."""

    @property
    def name(self) -> str:
        return f"{self.algorithm} {self.format.name}"

    @property
    def bytes(self) -> int:
        return self._transformed_offset + self.format.size(self._transformed_k, self.config.out_channels)

    @property
    def _transformed_k(self) -> int:
        return self._tiling.positions * round_up(self.config.channels, 2)

    @property
    def _transformed_offset(self) -> int:
        return self.constants.bytes + CACHE_LINE

    def chunk(self, packed: Value) -> View:
        return View(packed + self.constants.bytes, S64)

    def _zero_points(self, args: Arguments) -> View:
        """Returns the weights' zero points by output channel."""
        kind = self.config.weights.zero_point
        if not kind:
            return View(args.f.table([0], S32), S32, (0,))
        return replace(args.view("weights_zero_point"), strides=(1 if kind == "channel" else 0,))

    def _heaviest_unit(self, args: Arguments) -> Value:
        """Returns the largest sum of one output channel's absolute weights over a unit of input channels."""
        f, lanes, k = args.f, self._lanes, 9 * self.config.channels
        weights = replace(args.view("weights"), strides=(k, 1))
        heaviest = f.var(f.const(1, S32))
        for column in f.loop(self.config.out_channels):
            centre = self._zero_points(args).get(column).to(S32)
            for first in f.loop(0, k, 9 * CHUNK_UNIT):
                total = f.var(f.const(0, S32, lanes))
                for i, count in f.pieces(first, minimum(first + 9 * CHUNK_UNIT, k), lanes, [k % lanes]):
                    centred = weights.at(column, i).load(lanes, count).to(S32) - centre
                    total.value += select(first_lanes(f, lanes, count), abs(centred), 0)
                heaviest.value = maximum(heaviest.value, reduce(total.value))
        return heaviest.value.to(S64)

    def pack(self, args: Arguments, packed: Value) -> None:
        f, lanes, tiling = args.f, self._lanes, self._tiling
        channels, total = self.config.channels, self.config.out_channels
        transform = Transform(tiling.outputs, tiling.taps, is_integer=True)
        scales = WholeScales(transform)
        self.constants.pack(args, packed)
        units = (2 ** (31 - scales.lost_bits) - 1) // (LARGEST_PIXEL * self._heaviest_unit(args))
        chunk = maximum(units, 1) * CHUNK_UNIT
        self.chunk(packed).set(0, chunk)
        weights = replace(args.view("weights"), strides=(9, 1, 9 * channels))
        taps = View(f.stack(2 * 9 * lanes), S16, (3 * lanes, lanes, 1))
        pairs = View(f.stack(4 * tiling.positions * lanes), S16, (2 * lanes, lanes, 1))  # by position and channel

        def evaluate(g: Sequence[Value]) -> list[Value]:
            return _times(list(transform.evaluate(g)), scales.odd)

        for column, count in f.pieces(0, total, lanes, [total % lanes]):
            centre = self._zero_points(args).at(column).load(lanes, count).to(S16)
            for pair in f.loop(0, channels, 2):
                for half in f.loop(2):
                    for tap in f.loop(9):
                        given = weights.at(minimum(pair + half, channels - 1), tap, column).load(lanes, count)
                        taps.at(0, tap).store(select(f.value(pair + half < channels), given.to(S16) - centre, 0))
                    for i, row in enumerate(on_both_axes(evaluate, 3, lambda i, j: taps.at(i, j).load(lanes))):
                        for j, x in enumerate(row):
                            pairs.at(i * tiling.points + j, half).store(x)
                first = pair - pair % chunk
                length = minimum(round_up(channels, 2) - first, chunk)
                for position in f.loop(tiling.positions):
                    k = first * tiling.positions + position * length + pair - first
                    pack(self.transformed(packed), Columns(column, lanes, 1, lanes), k, 2, Original(pairs[position]))


class IntegerWinograd(Winograd2d):
    weights_type = IntegerWeights
    weights: IntegerWeights

    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule)
        self.output = replace(self.output, tile=self.width)
        self.scales = WholeScales(self.transform)
        self._totals_offset = self.product_bytes
        self.product_bytes += 4 * self.tiling.outputs**2 * schedule.band * self.width
        self.buffer_bytes = 0

    def _totals(self, products: View) -> View:
        """Returns the band's sums: by row of a tile, column of the band, and output channel."""
        row = self.tiling.outputs * self.schedule.band * self.width
        return View(products.pointer + self._totals_offset, S32, (row, self.width, 1))

    def _judge(self, args: Arguments, count: Int, image: Int, y: Int, x: Int, buffer: Value, verdicts: View) -> None:
        for tile in args.f.loop(count):
            verdicts.set(tile, EVEN)

    def _loader(self, args: Arguments) -> Callable[[Channels, Int, Bool], Value]:
        zero_point = self.constants.zero_point(args, "src")

        def load(src: Channels, pixel: Int, inside: Bool) -> Value:
            x = src.elements(pixel, inside).to(S16)
            return x if zero_point is None else select(inside, x - zero_point.to(S16), x)

        return load

    def _multiply(self, args: Arguments, start: Int, count: Value, column: Value, inputs: View, products: View) -> None:
        f, total = args.f, self.config.out_channels
        weights = self.weights.transformed(args.packed)
        right = minimum(column + self.width, total) if total % self.width else column + self.width
        region = Region(0, count, column, right)
        chunk = self.weights.chunk(args.packed).get()
        for channel in f.loop(0, max(self.k, 1), chunk):
            length = minimum(self.k - channel, chunk)
            for position in f.loop(self.tiling.positions):
                first = channel * self.tiling.positions + position * length
                rows = Matrix(inputs[position].at(0, channel - first), self.cut)
                sums = products[0, position].at(0, -column)
                self.product.multiply(rows, weights, region, Scratch(sums), length, first=first)
            args.call(self._add_chunk, count, right - column, channel, products)

    def _add_chunk(self, args: Arguments, count: Int, columns: Int, channel: Value, products: View) -> None:
        """Transforms a chunk's products back, and adds them to the sums of the chunks before that channel."""
        f, lanes, scales, size = args.f, self.lanes, self.scales, self.tiling.outputs
        kept = select(channel > 0, f.const(-1, S32), 0)

        def backward(m: Sequence[Value]) -> list[Value]:
            return self.transform.backward(_times(m, scales.even))

        for tile in f.loop(count):
            for start in f.loop(0, columns, lanes):
                sums, totals = products.at(0, 0, tile, start), self._totals(products).at(0, tile * size, start)
                rows = on_both_axes(backward, self.tiling.points, partial(_element, sums, lanes))
                for i, row in enumerate(rows):
                    for j, x in enumerate(row):
                        exact = (x.bitcast(U32) * scales.inverse).bitcast(S32) >> scales.lost_bits
                        totals.at(i, j).store(exact + (totals.at(i, j).load(lanes) & kept))

    def _finish(
        self, args: Arguments, first: Int, count: Int, column: Int, products: View, buffer: Value, verdicts: View
    ) -> None:
        channels = minimum(self.config.out_channels - column, self.width)
        for strip in self._strips(args, first, count):
            self._flush(args, strip, column, channels, self._totals(products).at(0, strip.index * self.tiling.outputs))


def _element(sums: View, lanes: int, i: int, j: int) -> Value:
    return sums.at(i, j).load(lanes)
