"""Winograd convolution: transform tiles of the input, multiply at each position of a tile, and transform back.

Tiles are numbered through the whole batch, and go through these steps a *band* at a time, in the thread's own scratch.
A task takes one band through one panel of weights, and consecutive tasks share the band's input transform. Threads that
divide a band each transform it: that is quicker than reading the result, which is larger, from another core.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from kernelgen.config import Conv2d
from kernelgen.dtypes import F32, F64
from kernelgen.lang import CACHE_LINE, Bool, Function, Int, Value, View, ceil_div, equal, maximum, minimum, round_up
from kernelgen.ops.conv.images import Image, Window, both, within
from kernelgen.ops.conv.output import Output
from kernelgen.ops.conv.panels import Lookahead, accumulate, panels
from kernelgen.ops.conv.transforms import Transform, on_both_axes
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.ops.tile import Accumulator
from kernelgen.schedules import conv_winograd
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_winograd import WinogradSchedule
from kernelgen.targets import Target


@dataclass(frozen=True)
class Strip:
    """Tiles side by side in one image."""

    index: Int  # of the first, among those asked for
    count: Int
    image: Int
    y: Int  # of its first output pixel
    x: Int


def _odd_lines(elements: int) -> int:
    """A stride at which neighbours fall into different sets of a cache."""
    line = CACHE_LINE // 4
    return (ceil_div(elements, line) | 1) * line


class Winograd(Program[Conv2d, WinogradSchedule]):
    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule)
        _, self.channels, self.height, self.width = cast("tuple[int, ...]", config.shape)
        self.lanes, self.transform = target.lanes, Transform(schedule.outputs)
        self.positions, self.panel_width = self.transform.inputs**2, schedule.vectors * self.lanes
        self.down, self.across = (ceil_div(size, schedule.outputs) for size in cast("tuple[int, ...]", config.out_hw))
        self.fewest_tiles = min(schedule.band, (config.shape[0] or 1) * self.down * self.across)  # in a first band
        self.input_scales = [1.0] * self.transform.inputs
        self.src = Image(config.layout, self.channels, self.height * self.width, self.lanes)
        self.output = Output(config, self.lanes, config.out_channels)

        # A band's transformed inputs and its products with one panel, both by position, tile and channel.
        depth = _odd_lines(self.channels)
        self.input_strides = _odd_lines(schedule.band * depth), depth, 1
        self.product_strides = _odd_lines(schedule.band * self.panel_width), self.panel_width, 1
        self.input_bytes = 4 * self.positions * self.input_strides[0]
        self.product_bytes = 4 * self.positions * self.product_strides[0]
        # Rows of a strip on their way from planar src, or to `flush`.
        self.pitch = min(schedule.band, self.across) * schedule.outputs + 2 + self.lanes
        self.buffer_bytes = round_up(4 * self.transform.inputs * self.pitch * self.lanes, CACHE_LINE)

    def packed_size(self, args: Arguments) -> Int:
        return 4 * self.positions * self.channels * round_up(self.config.out_channels, self.lanes)

    def _panel(self, packed: Value, column: Int, vectors: int) -> View:
        """By position, input channel and output channel."""
        width = vectors * self.lanes
        return View(packed + column * (4 * self.positions * self.channels), F32, (self.channels * width, width, 1))

    def pack(self, args: Arguments, packed: Value) -> None:
        f, lanes, total = args.f, self.lanes, self.config.out_channels
        matrix = self.transform.weights()
        factors = View(f.table(np.kron(matrix, matrix).ravel().tolist(), F64), F64, (9, 1))
        weights = View(args.pointer("weights"), F32, (9, 1, 9 * self.channels))
        taps = View(f.stack(4 * 9 * lanes), F32, (lanes, 1))
        for column, count, vectors in panels(f, total, total, self.schedule.vectors):
            for channel in f.loop(self.channels):
                for j in f.loop(0, count, lanes):
                    for tap in f.loop(9):
                        taps.at(tap).store(weights.at(channel, tap, column + j).load(lanes, count - j))
                    for position in f.loop(self.positions):
                        exact = f.var(f.const(0, F64, lanes))
                        for tap in f.loop(9):
                            exact.value += taps.at(tap).load(lanes).to(F64) * factors.get(position, tap)
                        self._panel(packed, column, vectors).at(position, channel, j).store(exact.value.to(F32))

    def _tiles(self, args: Arguments) -> Int:
        return args.size("n", self.config.shape[0]) * (self.down * self.across)

    def plan(self, args: Arguments) -> Plan:
        work = args.size("n", self.config.shape[0]) * conv_winograd.image_cycles(
            self.config, self.target, self.schedule
        )
        return Plan(work, thread_bytes=self.input_bytes + self.product_bytes + self.buffer_bytes)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return ceil_div(self._tiles(args), self.schedule.band) * ceil_div(self.config.out_channels, self.panel_width)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, band, each = args.f, self.schedule.band, max(ceil_div(self.config.out_channels, self.panel_width), 1)
        inputs, products = local, local + self.input_bytes
        buffer = products + self.product_bytes
        for task in f.loop(begin, end):
            first, column = task // each * band, task % each * self.panel_width
            count = minimum(self._tiles(args) - first, band)
            for _ in f.when(begin.eq(task) | equal(column, 0)):
                args.call("transform", self._transform, first, count, inputs, buffer)
            args.call("multiply", self._multiply, count, column, inputs, products)
            args.call("transform_back", self._transform_back, first, count, column, products, buffer)

    def _strips(self, f: Function, first: Int, count: Int) -> Iterator[Strip]:
        done, size = f.var(0), self.schedule.outputs
        for _ in f.repeat(lambda: done.value < count):
            index = done.value
            row, column = (index + first) // self.across, (index + first) % self.across
            length = minimum(count - index, self.across - column)
            done.value = index + length
            yield Strip(index, length, row // self.down, row % self.down * size, column * size)

    def _inside(self, axis: int, start: Int, offsets: range, size: int) -> list[Bool]:
        """For each offset from a tile's first output pixel, whether that lies within `size` along the axis."""
        last = ((self.down, self.across)[axis] - 1) * self.schedule.outputs
        return [within(start + offset, size, offset, last + offset) for offset in offsets]

    # The input transform

    def _transform(self, args: Arguments, first: Value, count: Value, inputs: Value, buffer: Value) -> None:
        f, lanes, (top, left, _, _) = args.f, self.lanes, self.config.padding
        for strip in self._strips(f, first, count):
            to = View(inputs, F32, self.input_strides).at(0, strip.index)
            if not self.src.planar:
                for channel, length, tile in self.src.sweep(f, self.channels, [self.channels % lanes], strip.count):
                    window = self.src.window(args, strip.image, channel, length)
                    self._transform_tile(strip, tile, window, self.width, to.at(0, tile, channel))
                continue
            y, x = strip.y - top, maximum(strip.x - left, 0)
            pixels = maximum(minimum(strip.x - left + strip.count * self.schedule.outputs + 2, self.width) - x, 0)
            for channel in f.loop(0, self.channels, lanes):
                for row in f.loop(maximum(y, 0), minimum(y + self.transform.inputs, self.height)):
                    staged = buffer + (row - y) * (4 * self.pitch * lanes)
                    self.src.stage(args, strip.image, channel, row * self.width + x, pixels, staged)
                for tile in f.loop(strip.count):
                    window = self.src.staged(buffer, y * self.pitch + x)
                    self._transform_tile(strip, tile, window, self.pitch, to.at(0, tile, channel))

    def _transform_tile(self, strip: Strip, tile: Int, window: Window, pitch: int, to: View) -> None:
        size, (top, left, _, _) = self.transform.inputs, self.config.padding
        x = strip.x + tile * self.schedule.outputs
        rows = self._inside(0, strip.y, range(-top, size - top), self.height)
        columns = self._inside(1, x, range(-left, size - left), self.width)
        window = window.at((strip.y - top) * pitch + x - left)

        def element(i: int, j: int) -> Value:
            if j >= 2 and not self.src.planar:  # the next tile shares two columns with this one
                window.prefetch(i * pitch + j + self.schedule.outputs)
            return window.load(i * pitch + j, both(rows[i], columns[j]))

        for i, row in enumerate(on_both_axes(self.transform.forward, size, element)):
            for j, value in enumerate(row):
                to.at(i * size + j).store(value * (self.input_scales[i] * self.input_scales[j]))

    # The products

    def _heights(self) -> list[int]:
        """The rows that a register tile can have, when each band is cut into nearly equal ones."""
        batch, band, rows = self.config.shape[0], self.schedule.band, self.schedule.rows
        if batch is None:
            return list(range(1, rows + 1))
        heights = set()
        for count in (band, batch * self.down * self.across % band or band):
            heights |= {count // ceil_div(count, rows), ceil_div(count, ceil_div(count, rows))}
        return sorted(heights)

    def _parts(self, count: Value) -> Iterator[tuple[Int, int]]:
        """The first row and the height of each register tile of a band."""
        parts = ceil_div(count, self.schedule.rows)
        shortest, longer = count // parts, count % parts
        for part in count.f.loop(parts):
            for rows in count.f.switch(shortest + (longer > part).to(count.dtype), self._heights()):
                yield part * shortest + minimum(part, longer), rows

    def _multiply(self, args: Arguments, count: Value, column: Value, inputs: Value, products: Value) -> None:
        f, total = args.f, self.config.out_channels
        a, c = View(inputs, F32, self.input_strides), View(products, F32, self.product_strides)
        for _, _, vectors in panels(f, minimum(total - column, self.panel_width), total, self.schedule.vectors):
            panel = self._panel(args.packed, column, vectors)
            share = ceil_div(4 * vectors * self.lanes, count)  # of each row of the next position, for one tile
            for position in f.loop(self.positions):
                for row, rows in self._parts(count):
                    ahead = panel.at(position + 1).pointer + row * share * self.channels
                    pointers = a.at(position, row).pointer, panel.at(position).pointer, c.at(position, row).pointer
                    self._tile(args, rows, vectors, *pointers, ahead, rows * share)

    def _tile(self, args: Arguments, rows: int, vectors: int, *parameters: Int) -> None:
        def body(args: Arguments, inputs: Value, panel: Value, products: Value, ahead: Value, stride: Value) -> None:
            f, schedule, fewest = args.f, self.schedule, self.fewest_tiles
            acc = Accumulator(f, Arithmetic.floats(self.target), rows, vectors)
            lines = ceil_div(4 * vectors * self.lanes * min(rows, fewest), fewest * CACHE_LINE) * schedule.prefetch
            src = [View(inputs, F32, self.input_strides[1:])[i] for i in range(rows)]
            accumulate(acc, src, panel, self.channels, schedule.unroll, Lookahead(f.var(ahead), stride, lines))
            for i, row in enumerate(acc.read()):
                for v, x in enumerate(row):
                    View(products, F32, self.product_strides[1:]).at(i, v * self.lanes).store(x)

        args.call(f"tile_{rows}x{vectors}", body, *parameters)

    # The output transform

    def _transform_back(
        self, args: Arguments, first: Value, count: Value, column: Value, products: Value, buffer: Value
    ) -> None:
        f, lanes, size, output = args.f, self.lanes, self.schedule.outputs, self.output
        (height, width), total = cast("tuple[int, ...]", self.config.out_hw), self.config.out_channels
        channels = minimum(total - column, self.panel_width)
        for strip in self._strips(f, first, count):
            sums = View(products, F32, self.product_strides).at(0, strip.index)
            corner = strip.y * width + strip.x
            if output.from_registers:
                for start, length, tile in output.image.sweep(f, channels, [total % lanes], strip.count):
                    rows = self._inside(0, strip.y, range(size), height)
                    columns = self._inside(1, strip.x + tile * size, range(size), width)
                    for i, row in enumerate(self._result(sums.at(0, tile, start))):
                        for _ in f.when(rows[i]):
                            pixels = [(corner + tile * size + (i * width + j), columns[j]) for j in range(size)]
                            output.store(args, strip.image, column + start, length, pixels, [[x] for x in row])
                            coming = [pixel + 2 * size for pixel, _ in pixels]
                            output.prefetch(args, strip.image, column + start, length, coming)
                continue
            results = View(buffer, F32, (self.pitch * lanes, lanes, 1))
            for start in f.loop(0, channels, lanes):
                for tile in f.loop(strip.count):
                    for i, row in enumerate(self._result(sums.at(0, tile, start))):
                        for j, x in enumerate(row):
                            results.at(i, tile * size + j).store(x)
                live, across = minimum(channels - start, lanes), minimum(strip.count * size, width - strip.x)
                for y in f.loop(minimum(height - strip.y, size)):
                    output.flush(args, strip.image, column + start, live, corner + y * width, across, results[y])

    def _result(self, sums: View) -> Iterator[list[Value]]:
        size = self.transform.inputs
        return on_both_axes(self.transform.backward, size, lambda i, j: sums.at(i * size + j).load(self.lanes))
