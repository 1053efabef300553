"""Winograd for windows of one row, with any dilation.

The pixels of a row that lie a dilation apart make a *line*, along which the window is not dilated. Tiles follow one
another along a line, so all their steps in the image are a dilation long.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import F32, S64, U32, U64
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Int, Value, View, ceil_div, maximum, minimum, prefetch, round_up, select
from kernelgen.ops.conv.evenness import COLUMN, DIRECT, EVEN
from kernelgen.ops.conv.images import Image, both
from kernelgen.ops.conv.winograd import Winograd
from kernelgen.ops.program import Arguments
from kernelgen.schedules.conv_winograd import WinogradSchedule


class LineStrip(NamedTuple):
    """Neighbouring tiles of one line."""

    first: Int  # its first tile, within the band
    length: Int
    image: Int
    y: Int
    x: Int  # of its first output pixel


class Winograd1d(Winograd):
    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule)
        self.dilation = config.dilation[1]
        self.stride = self.tiling.outputs * self.dilation  # from tile to tile
        magnitudes = (schedule.band + self.tiling.segments) * self.tiling.outputs + self.tiling.span + 2 * COLUMN
        self._zeros_bytes = round_up(4 * self.channels, CACHE_LINE)  # the buffer begins with a pixel of zeros
        self.buffer_bytes = self._zeros_bytes + round_up(4 * magnitudes, CACHE_LINE)

    def _strip(self, args: Arguments, first: Int, length: Int, image: Int, line: Int, tile: Int) -> LineStrip:
        phases = maximum(minimum(self.axes(args)[1].outputs, self.dilation), 1)  # the lines of a row
        return LineStrip(first, length, image, line // phases, line % phases + tile * self.stride)

    def _strips(self, args: Arguments, first: Int, count: Int) -> Iterator[LineStrip]:
        return (self._strip(args, *numbers) for numbers in self._lines(args, first, count))

    def _row(self, args: Arguments, image: Int, y: Int) -> Image:
        src = self.image(args, "src", image)
        return replace(src, pointer=src.view().at(y * self.axes(args)[1].size).pointer)

    def _existing(self, args: Arguments, x: Int) -> Int:
        """Counts the outputs inside the image of the tile that begins at `x`."""
        return minimum(ceil_div(maximum(self.axes(args)[1].outputs - x, 0), self.dilation), self.tiling.outputs)

    # The input transform

    def _pixel(self, args: Arguments, row: Image, x: Int, zeros: Value) -> Image:
        """Returns the pixel under the first tap of the output `x`. Padding is a pixel of zeros."""
        _, axis = self.axes(args)
        place = args.f.value(x - axis.padding)
        is_inside = place.to(U64) < args.f.value(axis.size).to(U64)
        return replace(row, pointer=select(is_inside, row.view().at(place).pointer, zeros))

    def _transform(
        self, args: Arguments, first: Value, count: Value, inputs: View, buffer: Value, verdicts: View
    ) -> None:
        f, lanes = args.f, self.lanes
        for channel in f.loop(0, self.channels, lanes):
            View(buffer, F32).at(channel).store(f.const(0, F32, lanes))
        for strip in self._strips(args, first, count + (self.tiling.segments - 1)):
            args.call(self._judge, strip, buffer, verdicts.at(strip.first))
            row = self._row(args, strip.image, strip.y)
            for tile in f.loop(strip.length):
                x = strip.x + tile * self.stride
                pixels = [self._pixel(args, row, x + i * self.dilation, buffer) for i in range(self.tiling.points)]
                for channel, length in f.pieces(0, self.channels, lanes, [self.channels % lanes]):
                    assert isinstance(length, int)
                    vectors = [pixel.vector(channel, length, lanes).load(0) for pixel in pixels]
                    for position, value in enumerate(self.transform.forward(vectors)):
                        inputs.at(position, strip.first + tile, channel).store(value)

    def _judge(self, args: Arguments, strip: LineStrip, buffer: Value, verdicts: View) -> None:
        f, size = args.f, self.tiling.outputs
        evenness = self.weights.evenness(args.packed)
        row = self._row(args, strip.image, strip.y)
        magnitudes = View(buffer + self._zeros_bytes, U32, (COLUMN, 1))

        def pixel(i: Int) -> Image:
            return self._pixel(args, row, strip.x + i * self.dilation, buffer)

        is_all_even = evenness.measure_line(pixel, (strip.length - 1) * size + self.tiling.span, magnitudes)
        for is_settled in f.branch(is_all_even):
            for tile in f.loop(strip.length):
                outputs = self._existing(args, strip.x + tile * self.stride)
                verdict = EVEN if is_settled else evenness.line_verdict(magnitudes[0].at(tile * size), outputs)
                verdicts.set(tile, verdict)

    def _positions(self, args: Arguments, following: Int, count: Int, column: Int) -> Iterator[Int]:
        """The transforms are too short to hide the wait for memory, so the products fetch the next band's pixels.

        A task fetches its own output channels, and as large a part of the input channels.
        """
        f, total = args.f, self.config.out_channels
        if not (self.large_src or self.large_dst):
            yield from f.loop(self.tiling.points)
            return
        _, axis = self.axes(args)
        strip = self._strip(args, 0, count, *self._locate(args, following))
        share = ceil_div(self.channels, ceil_div(total, self.width))
        src = self._row(args, strip.image, strip.y).view(column // self.width * share)
        ahead = (self.tiling.span - self.tiling.outputs) * self.dilation - axis.padding  # beyond what has been read
        pixels = ceil_div(count * self.tiling.outputs, self.tiling.points)
        for position in f.loop(self.tiling.points):
            for i in f.loop(position * pixels, (position + 1) * pixels):
                x = strip.x + i * self.dilation
                for channel in f.loop(0, share, CACHE_LINE // src.dtype.bytes):
                    prefetch(src.at(x + ahead, channel).pointer, 2)
                self.output.prefetch(args, strip.image, [strip.y * axis.outputs + x], column, min(self.width, total))
            yield position

    # The output transform

    def _finish(
        self, args: Arguments, first: Int, count: Int, column: Int, products: View, buffer: Value, verdicts: View
    ) -> None:
        args.call(self._finish_band, first, count, column, products, verdicts)

    def _finish_band(
        self, args: Arguments, first: Int, count: Int, column: Int, products: View, verdicts: View
    ) -> None:
        """Each tile's results wait on the stack, so that one copy of the epilogue serves all outputs and verdicts."""
        f, lanes, size = args.f, self.lanes, self.tiling.outputs
        total = self.config.out_channels
        results = View(f.stack(4 * size * self.width), F32, (0, self.width, 0, 1))
        for strip in self._strips(args, first, count):
            for _, channels in f.pieces(column, minimum(column + self.width, total), self.width, [total % self.width]):
                assert isinstance(channels, int)
                for tile in f.loop(strip.length):
                    x, verdict = strip.x + tile * self.stride, verdicts.get(strip.first + tile)
                    for start in f.loop(0, channels, lanes):
                        sums = products.at(0, 0, strip.first + tile, start)
                        points = [sums.at(0, i).load(lanes) for i in range(self.tiling.points)]
                        for i, value in enumerate(self.transform.backward(points)):
                            results.at(0, i, 0, start).store(value)
                    for _ in f.when(verdict.ne(EVEN)):
                        args.call(self._mend, strip.image, strip.y, x, verdict, column, channels, results)
                    pixel = strip.y * self.axes(args)[1].outputs + x
                    for j in f.loop(self._existing(args, x)):
                        vectors = [results.at(0, j, 0, start).load(lanes) for start in range(0, channels, lanes)]
                        place = pixel + j * self.dilation, True
                        self.output.store(args, strip.image, [place], column, channels, [vectors])

    def _mend(
        self, args: Arguments, image: Int, y: Int, x: Int, verdict: Value, column: Int, channels: Int, results: View
    ) -> None:
        """Overwrites the results of a tile that is not even: with direct sums, or with zeros for its empty windows."""
        f, lanes, size = args.f, self.lanes, self.tiling.outputs
        _, axis = self.axes(args)
        for i in f.loop(size):
            for _ in f.when((verdict.to(S64) >> i & 1).ne(0)):  # `DIRECT` has every bit
                for start in f.loop(0, channels, lanes):
                    results.at(0, i, 0, start).store(f.const(0, F32, lanes))
        span = size + self.taps - 1
        pixels = View(f.stack(4 * span * lanes), F32, (0, lanes, 1))
        for _ in f.when(verdict.eq(DIRECT)):
            for channel, count in f.pieces(0, self.channels, lanes, [self.channels % lanes]):
                assert isinstance(count, int)
                vector = self._row(args, image, y).vector(channel, count, lanes)
                for i in f.loop(span):
                    place = x - axis.padding + i * self.dilation
                    pixels.at(0, i).store(vector.load(place, both(place >= 0, place < axis.size)))
                for start in f.loop(0, channels, lanes):
                    args.call(self._add_channels, channel, column + start, pixels, results.at(0, 0, 0, start))
