"""Depthwise convolution, and other groups so small that several fit a vector.

A tile is one vector of channels at some neighbouring pixels of a row, whose taps share their loads. A task is a band of
rows by a block of channels.
"""

from collections.abc import Iterator
from typing import cast

from kernelgen.config import Conv2d
from kernelgen.dtypes import F32
from kernelgen.lang import CACHE_LINE, Function, Int, Value, View, ceil_div, fma, maximum, minimum, round_up
from kernelgen.ops.conv.direct import taps_inside
from kernelgen.ops.conv.images import Image, Window, within
from kernelgen.ops.conv.output import Output
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.schedules import conv_direct
from kernelgen.schedules.conv_direct import DepthwiseSchedule
from kernelgen.targets import Target

UNROLLED_TAPS = 32  # the most vectors of weights for one row of the window that are written out


class Depthwise(Program[Conv2d, DepthwiseSchedule]):
    def __init__(self, config: Conv2d, target: Target, schedule: DepthwiseSchedule) -> None:
        super().__init__(config, target, schedule)
        _, self.channels, height, width = cast("tuple[int, ...]", config.shape)
        self.lanes, self.depth = target.lanes, self.channels // config.groups
        self.y, self.x = conv_direct.axes(config)
        self.src = Image(config.layout, self.channels, height * width, self.lanes)
        self.output = Output(config, self.lanes, self.channels)
        self.blocks, self.bands = ceil_div(self.channels, schedule.block), ceil_div(self.y.outputs, schedule.height)
        self.tiles = ceil_div(self.x.outputs, schedule.pixels)
        self.sums_bytes = 0
        if not self.output.from_registers:
            sums = self.output.buffer_bytes(schedule.height * self.x.outputs + schedule.pixels, schedule.block)
            self.sums_bytes = round_up(sums, CACHE_LINE)

    def _weights(self, packed: Value, channel: Int) -> View:
        """Of one vector, by the tap's row and column, and the input channel in the group."""
        tap = self.depth * self.lanes
        start = channel * (4 * self.y.kernel * self.x.kernel * self.depth)
        return View(packed + start, F32, (self.x.kernel * tap, tap, self.lanes, 1))

    def packed_size(self, args: Arguments) -> Int:
        return 4 * round_up(self.channels, self.lanes) * self.y.kernel * self.x.kernel * self.depth

    def pack(self, args: Arguments, packed: Value) -> None:
        f, taps = args.f, self.y.kernel * self.x.kernel
        weights = View(args.pointer("weights"), F32, (1, taps, taps * self.depth))
        for channel in f.loop(0, self.channels, self.lanes):
            for tap in f.loop(taps):
                for k in f.loop(self.depth):
                    vector = weights.at(tap, k, channel).load(self.lanes, self.channels - channel)
                    self._weights(packed, channel).at(0, tap, k).store(vector)

    def plan(self, args: Arguments) -> Plan:
        rows = min(self.y.size, (self.schedule.height - 1) * self.y.stride + self.y.reach)
        staged = 4 * self.lanes * (rows * self.x.size + self.lanes) if self.src.planar else 0
        work = args.size("n", self.config.shape[0]) * conv_direct.image_cycles(self.config, self.target, self.schedule)
        return Plan(work, thread_bytes=self.sums_bytes + staged)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return args.size("n", self.config.shape[0]) * (self.blocks * self.bands)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, schedule, width = args.f, self.schedule, self.x.outputs
        for task in f.loop(begin, end):
            image, top = task // (self.bands * self.blocks), task % self.bands * schedule.height
            first = task // self.bands % self.blocks * schedule.block
            bottom, count = (
                minimum(top + schedule.height, self.y.outputs),
                minimum(self.channels - first, schedule.block),
            )
            staged = self._stage(args, image, first, top, bottom, local + self.sums_bytes) if self.src.planar else None
            sums = View(local, F32, (schedule.block, 1))
            for y in f.loop(top, bottom):
                for start, length, tile in self._tiles(f, count):
                    channel, x = first + start, tile * schedule.pixels
                    window = staged or self.src.window(args, image, channel, length)
                    totals = self._tile(window, self._weights(args.packed, channel), y, x)
                    if self.output.from_registers:
                        last = (self.tiles - 1) * schedule.pixels
                        pixels = [(y * width + x + i, within(x + i, width, 0, last + i)) for i in range(len(totals))]
                        self.output.store(args, image, channel, length, pixels, [[total] for total in totals])
                        continue
                    for i, total in enumerate(totals):  # what runs over a row's end is overwritten by the next row
                        sums.at((y - top) * width + x + i, start).store(total)
            if not self.output.from_registers:
                self.output.flush(args, image, first, count, top * width, (bottom - top) * width, sums)

    def _tiles(self, f: Function, count: Int) -> Iterator[tuple[Int, int, Int]]:
        if self.src.planar:  # a block is one vector, and staging fills it
            return ((0, self.lanes, tile) for tile in f.loop(self.tiles))
        return self.src.sweep(f, count, [self.channels % self.lanes], self.tiles)

    def _stage(self, args: Arguments, image: Int, channel: Int, top: Int, bottom: Int, to: Value) -> Window:
        """The rows of planar src that a band reads."""
        first = maximum(top * self.y.stride - self.y.padding, 0)
        end = minimum((bottom - 1) * self.y.stride - self.y.padding + self.y.reach, self.y.size)
        self.src.stage(args, image, channel, first * self.x.size, maximum(end - first, 0) * self.x.size, to)
        return self.src.staged(to, first * self.x.size)

    def _tile(self, window: Window, weights: View, y: Int, x: Int) -> list[Value]:
        f, lanes, axis = weights.pointer.f, self.lanes, self.x
        totals = [f.var(f.const(0, F32, lanes)) for _ in range(self.schedule.pixels)]
        together = axis.kernel if axis.kernel * self.depth <= UNROLLED_TAPS else 1
        last = (self.tiles - 1) * len(totals) * axis.stride + (axis.kernel - together) * axis.dilation
        for row in f.loop(*taps_inside(self.y, y)):
            line = window.at((y * self.y.stride - self.y.padding + row * self.y.dilation) * axis.size)
            for column in f.loop(0, axis.kernel, together):
                origin = x * axis.stride + column * axis.dilation
                # The products, by where they read src. Each place is loaded once.
                uses: dict[int, list[tuple[int, int]]] = {}
                for i in range(len(totals)):
                    for tap in range(together):
                        uses.setdefault(i * axis.stride + tap * axis.dilation - axis.padding, []).append((i, tap))
                taps = weights.at(row, column)
                factors = [[taps.at(0, tap, k).load(lanes) for k in range(self.depth)] for tap in range(together)]
                for offset in sorted(uses):
                    vector = line.at(origin).load(offset, within(origin + offset, axis.size, offset, last + offset))
                    for k in range(self.depth):
                        spread = vector.shuffle([lane - lane % self.depth + k for lane in range(lanes)])
                        for i, tap in uses[offset]:
                            totals[i].value = fma(spread, factors[tap][k], totals[i].value)
        return [total.value for total in totals]
