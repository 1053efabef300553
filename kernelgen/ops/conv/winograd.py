"""Winograd convolution: transform tiles of the input, multiply at each position of a tile, and transform back.

Tiles are numbered through the whole batch, and go through these steps a *band* at a time, in the thread's own scratch.
A task takes one band through a register tile's width of output channels, and consecutive tasks share the band's input
transform. Threads that divide a band each transform it: that is quicker than reading the result from another core.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from kernelgen.config import Conv2d
from kernelgen.dtypes import F32, F64
from kernelgen.lang import (
    CACHE_LINE,
    Bool,
    Function,
    Int,
    Value,
    View,
    ceil_div,
    equal,
    maximum,
    minimum,
    round_up,
    widen,
)
from kernelgen.ops.conv.base import Convolution
from kernelgen.ops.conv.images import Channels, Image, both, sweep, within
from kernelgen.ops.conv.transforms import Transform, on_both_axes
from kernelgen.ops.product import Columns, Matrix, Original, Panels, Product, Region, Scratch, Staging, even_tiles, pack
from kernelgen.ops.program import Arguments, Plan
from kernelgen.schedules import conv_geometry, conv_winograd
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_winograd import WinogradSchedule
from kernelgen.schedules.product import Blocking, Factors
from kernelgen.targets import Target

INLINE_COST = 8  # an epilogue of so few instructions is repeated for each pixel of a tile


@dataclass(frozen=True)
class Strip:
    """Tiles side by side in one image."""

    index: Int  # of the first, within the band
    count: Int
    image: Int
    y: Int  # of its first output pixel
    x: Int


def _odd_lines(elements: int) -> int:
    """A stride at which neighbours fall into different sets of a cache."""
    line = CACHE_LINE // 4
    return (ceil_div(elements, line) | 1) * line


class Winograd(Convolution[WinogradSchedule]):
    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule, target.lanes, config.out_channels)
        self.transform, lanes, band = Transform(schedule.outputs), self.lanes, schedule.band
        size, self.width = self.transform.inputs, schedule.vectors * lanes
        self.input_scales, self.weights_map = [1.0] * size, np.kron(*[self.transform.weights()] * 2)
        self.packed_steps = (
            self.channels,
            1,
        )  # in the packed weights' k: from position to position, and between channels

        tiles, arithmetic = conv_winograd.tiles(config, schedule.outputs), Arithmetic.floats(target)
        blocking = Blocking(
            schedule.rows, schedule.vectors, max(self.channels, 1), self.width, schedule.unroll, schedule.prefetch
        )
        typical = min(band, conv_geometry.typical(config, tiles))
        self.product = Product(Factors(arithmetic, config.out_channels, self.channels), blocking, typical, (band, band))
        self.cut = even_tiles({band, tiles % band} if isinstance(tiles, int) else None)
        self.format, self.packed_format = self.product.format, f"{schedule.algorithm} {self.product.format.name}"
        self.staging = Staging(
            Factors(arithmetic, None, self.channels, config.src.model_copy(update={"transposed": True}))
        )
        parts = lanes // min(self.output.block or lanes, lanes)
        self.from_registers = self.output.takes_tiles and self.output.epilogue.cost * parts <= INLINE_COST

        # A band's transformed inputs, by position, tile and channel. Its products have the position's row and column.
        depth, position = _odd_lines(self.channels), _odd_lines(band * self.width)
        self.input_strides = _odd_lines(band * depth), depth, 1
        self.product_strides = size * position, position, self.width, 1
        self.input_bytes, self.product_bytes = 4 * size**2 * self.input_strides[0], 4 * size**2 * position
        # Rows of a strip on their way from nchw, or to `flush`.
        across = ceil_div(config.out_hw[1], schedule.outputs) if isinstance(config.out_hw[1], int) else band
        self.pitch = min(band, across) * schedule.outputs + 2 + lanes
        self.buffer_bytes = round_up(4 * size * self.pitch * lanes, CACHE_LINE)

    def packed_size(self, args: Arguments) -> Int:
        return self.constants.bytes + self.format.size(len(self.weights_map) * self.channels, self.config.out_channels)

    def panels(self, packed: Value) -> Panels:
        return Panels(self.format, packed + self.constants.bytes, len(self.weights_map) * self.channels)

    def pack(self, args: Arguments, packed: Value) -> None:
        """Each window goes through `weights_map`, in f64."""
        f, lanes, total, zero_point = args.f, self.lanes, self.config.out_channels, self.config.weights.zero_point
        self.constants.pack(args, packed)
        factors = View(f.table(self.weights_map.ravel().tolist(), F64), F64, (9, 1))
        weights = replace(args.view("weights"), strides=(9, 1, 9 * self.channels))
        taps, result = (View(f.stack(4 * rows * lanes), F32, (lanes, 1)) for rows in (9, 1))
        for column in f.loop(0, total, lanes):
            centre = f.const(0, F32, lanes)
            if zero_point:
                values = replace(args.view("weights_zero_point"), strides=(int(zero_point == "channel"),))
                centre = widen(values.at(column).load(lanes, total - column))
            for channel in f.loop(self.channels):
                for tap in f.loop(9):
                    taps.at(tap).store(widen(weights.at(channel, tap, column).load(lanes, total - column)) - centre)
                for position in f.loop(len(self.weights_map)):
                    exact = f.var(f.const(0, F64, lanes))
                    for tap in f.loop(9):
                        exact.value += taps.at(tap).load(lanes).to(F64) * factors.get(position, tap)
                    result.store(exact.value.to(F32))
                    k = position * self.packed_steps[0] + channel * self.packed_steps[1]
                    pack(self.panels(packed), Columns(column, lanes, 1, lanes), k, 1, Original(result))

    def _tiles(self, args: Arguments) -> tuple[Int, Int]:
        """Of the whole batch, and of a band."""
        tiles = conv_winograd.tiles(self.config, self.schedule.outputs)
        return args.evaluate(tiles), args.evaluate(conv_winograd.band(self.config, self.schedule))

    def plan(self, args: Arguments) -> Plan:
        tiles, columns, positions = self._tiles(args)[0], self.config.out_channels, self.transform.inputs**2
        transforms = tiles * (ceil_div(self.channels + columns, self.lanes) * conv_winograd.TRANSFORM_CYCLES)
        work = positions * (self.product.cycles(tiles, columns, self.channels) + transforms)
        return Plan(work, thread_bytes=self.input_bytes + self.product_bytes + self.buffer_bytes)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return ceil_div(*self._tiles(args)) * ceil_div(self.config.out_channels, self.width)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, (tiles, band), each = args.f, self._tiles(args), max(ceil_div(self.config.out_channels, self.width), 1)
        inputs, products = local, local + self.input_bytes
        buffer = products + self.product_bytes
        for task in f.loop(begin, end):
            first, column = task // each * band, task % each * self.width
            count = minimum(tiles - first, band)
            for _ in f.when(begin.eq(task) | equal(column, 0)):
                args.call(self._transform, first, count, inputs, buffer)
            args.call(self._multiply, count, column, inputs, products)
            args.call(self._transform_back, first, count, column, products, buffer)

    def _strips(self, args: Arguments, first: Int, count: Int) -> Iterator[Strip]:
        done, size = args.f.var(0), self.schedule.outputs
        down, across = (ceil_div(axis.outputs, size) for axis in self.axes(args))
        for _ in args.f.repeat(lambda: done.value < count):
            index = done.value
            row, column = (index + first) // across, (index + first) % across
            length = minimum(count - index, across - column)
            done.value = index + length
            yield Strip(index, length, row // down, row % down * size, column * size)

    def _inside(
        self, f: Function, corner: tuple[Int, Int], axes: Iterable[tuple[range, Int, Int]]
    ) -> Iterator[list[list[Bool]]]:
        """Whether each row, and each column, of a tile lies in an image. Each axis has the offsets from the tile's
        first output pixel, the number of outputs, and the image's size.

        With runtime sizes nearly every pixel needs a test, so the tiles that need none have code of their own.
        """
        step, tests = self.schedule.outputs, []
        for start, (offsets, outputs, size) in zip(corner, axes, strict=True):
            last = (ceil_div(outputs, step) - 1) * step
            tests.append([within(start + offset, size, offset, last + offset) for offset in offsets])
        ends = [test for axis in tests for test in (axis[0], axis[-1])]
        for whole in f.branch(None in self.config.shape[2:] and reduce(both, ends)):
            yield [[True for _ in axis] for axis in tests] if whole else tests

    # The input transform

    def _transform(self, args: Arguments, first: Value, count: Value, inputs: Value, buffer: Value) -> None:
        f, lanes, layout, (down, across) = args.f, self.lanes, self.config.layout, self.axes(args)
        for strip in self._strips(args, first, count):
            to, src = View(inputs, F32, self.input_strides).at(0, strip.index), self.image(args, "src", strip.image)
            if layout != "nchw":
                for channel, length, tile in sweep(f, layout, self.channels, self.channels % lanes, lanes, strip.count):
                    vector = src.vector(channel, length, lanes)
                    self._transform_tile(args, strip, tile, vector, across.size, to.at(0, tile, channel))
                continue
            y, x = strip.y - down.padding, maximum(strip.x - across.padding, 0)
            stop = minimum(strip.x - across.padding + strip.count * self.schedule.outputs + 2, across.size)
            staged = Image(buffer, F32, "nhwc", lanes)
            for channel in f.loop(0, self.channels, lanes):
                for row in f.loop(maximum(y, 0), minimum(y + self.transform.inputs, down.size)):
                    place = strip.image, channel, row * across.size + x, maximum(stop - x, 0)
                    args.call(self._stage, *place, staged.view().at((row - y) * self.pitch).pointer)
                for tile in f.loop(strip.count):
                    vector = staged.vector(0, lanes, lanes).at(-(y * self.pitch + x))
                    self._transform_tile(args, strip, tile, vector, self.pitch, to.at(0, tile, channel))

    def _stage(self, args: Arguments, image: Value, channel: Value, pixel: Value, pixels: Value, to: Value) -> None:
        """One vector of channels at some pixels of a row of nchw."""
        count = minimum(self.channels - channel, self.lanes) if self.channels % self.lanes else self.lanes
        src = self.image(args, "src", image).view(channel).at(pixel)
        self.staging.stage(src, View(to, F32, (self.lanes, 1)), pixels, count, None)

    def _transform_tile(self, args: Arguments, strip: Strip, tile: Int, src: Channels, pitch: Int, to: View) -> None:
        size, (down, across) = self.transform.inputs, self.axes(args)
        x = strip.x + tile * self.schedule.outputs
        axes = [(range(-axis.padding, size - axis.padding), axis.outputs, axis.size) for axis in (down, across)]
        lines = [src.at((strip.y - down.padding + i) * pitch + x - across.padding) for i in range(size)]

        def element(rows: list[Bool], columns: list[Bool], i: int, j: int) -> Value:
            if j >= 2 and self.config.layout != "nchw":  # the next tile shares two columns with this one
                lines[i].prefetch(j + self.schedule.outputs)
            return lines[i].load(j, both(rows[i], columns[j]))

        for rows, columns in self._inside(args.f, (strip.y, x), axes):
            for i, row in enumerate(on_both_axes(self.transform.forward, size, partial(element, rows, columns))):
                for j, value in enumerate(row):
                    to.at(i * size + j).store(value * (self.input_scales[i] * self.input_scales[j]))

    # The products

    def _multiply(self, args: Arguments, count: Value, column: Value, inputs: Value, products: Value) -> None:
        """The weights of each position are a stretch of the packed k."""
        total, weights = self.config.out_channels, self.panels(args.packed)
        region = Region(
            0, count, column, minimum(column + self.width, total) if total % self.width else column + self.width
        )
        for position in args.f.loop(self.transform.inputs**2):
            first = position * self.channels
            rows = Matrix(View(inputs, F32, self.input_strides)[position].at(0, -first), self.cut)
            sums = View(products, F32, self.product_strides)[0, position].at(0, -column)
            self.product.multiply(rows, weights, region, Scratch(sums), self.channels, first=first)

    # The output transform

    def _transform_back(
        self, args: Arguments, first: Value, count: Value, column: Value, products: Value, buffer: Value
    ) -> None:
        f, lanes, size, output = args.f, self.lanes, self.schedule.outputs, self.output
        (height, width), total = (axis.outputs for axis in self.axes(args)), self.config.out_channels
        channels = minimum(total - column, self.width)
        for strip in self._strips(args, first, count):
            sums = View(products, F32, self.product_strides).at(0, 0, strip.index)
            corner = strip.y * width + strip.x
            if self.from_registers:
                for start, length, tile in sweep(f, self.config.layout, channels, total % lanes, lanes, strip.count):
                    self._store_tile(args, strip, tile, column + start, length, sums.at(0, 0, tile, start))
                continue
            results = View(buffer, F32, (self.pitch * lanes, lanes, 1))
            for start in f.loop(0, channels, lanes):
                for tile in f.loop(strip.count):
                    for i, row in enumerate(self._result(sums.at(0, 0, tile, start))):
                        for j, x in enumerate(row):
                            results.at(i, tile * size + j).store(x)
                live, across = minimum(channels - start, lanes), minimum(strip.count * size, width - strip.x)
                for y in f.loop(minimum(height - strip.y, size)):
                    output.flush(args, strip.image, corner + y * width, across, column + start, live, results[y])

    def _store_tile(self, args: Arguments, strip: Strip, tile: Int, channel: Int, count: int, sums: View) -> None:
        size, (down, across) = self.schedule.outputs, self.axes(args)
        x, axes = strip.x + tile * size, [(range(size), axis.outputs, axis.outputs) for axis in (down, across)]
        for rows, columns in self._inside(args.f, (strip.y, x), axes):
            for i, row in enumerate(self._result(sums)):
                for _ in args.f.when(i == 0 or rows[i]):
                    pixels = [((strip.y + i) * across.outputs + x + j, j == 0 or columns[j]) for j in range(size)]
                    self.output.store(args, strip.image, pixels, channel, count, [[value] for value in row])
                    self.output.prefetch(args, strip.image, [pixel + 2 * size for pixel, _ in pixels], channel, count)

    def _result(self, sums: View) -> Iterator[list[Value]]:
        return on_both_axes(self.transform.backward, self.transform.inputs, lambda i, j: sums.at(i, j).load(self.lanes))
