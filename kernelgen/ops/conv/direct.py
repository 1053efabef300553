"""Direct convolution: a batch-reduce product over the taps of the window.

The output falls into *rectangles* whose pixels all have the same taps inside the image, and the rows of a register
tile are any pixels of one rectangle. So padding is neither stored nor multiplied, and narrow images fill their tiles.

A task is a *patch* of consecutive pixels of one image, by a block of the output channels of one group. Neighbouring
tasks share their weights. Where those outgrow L2, the input channels come in *chunks*, and sums wait in scratch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, cast

from kernelgen.config import Conv2d
from kernelgen.dtypes import F32, S64
from kernelgen.lang import CACHE_LINE, Function, Int, Value, View, ceil_div, maximum, minimum, round_up, select
from kernelgen.ops.conv.images import Image, pieces
from kernelgen.ops.conv.output import Output
from kernelgen.ops.conv.panels import Lookahead, accumulate, panels
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.ops.tile import Accumulator
from kernelgen.schedules import conv_direct
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_direct import Axis, DirectSchedule
from kernelgen.targets import Target

UNROLLED_CHANNELS = 4  # so few, as in a first layer, are not worth a loop
SHORT_SUM = 256  # up to so many steps, finding the pixels of a tile is a fair part of its time


class Span(NamedTuple):
    """Outputs along one axis, and the taps that are inside the image for all of them."""

    start: Int
    length: Int
    first_tap: Int
    end_tap: Int


def taps_inside(axis: Axis, index: Int) -> tuple[Int, Int]:
    """The first tap of an output that is inside the image, and the first beyond it."""
    origin = index * axis.stride - axis.padding
    before, reach = maximum(-origin, 0), maximum(axis.size - origin, 0)
    return minimum(ceil_div(before, axis.dilation), axis.kernel), minimum(ceil_div(reach, axis.dilation), axis.kernel)


def _crossing(axis: Axis, tap: Int, edge: int) -> Int:
    """The first output for which a tap is at or beyond that place in the image."""
    return ceil_div(edge + axis.padding - tap * axis.dilation, axis.stride)


def _span_lengths(axis: Axis, patch: int) -> set[int]:
    """Every length that `_spans` gives, within patches of this size."""
    crossings = {_crossing(axis, tap, edge) for tap in range(axis.kernel) for edge in (0, axis.size)}
    cuts = sorted({0, axis.outputs, *(cut for cut in crossings if isinstance(cut, int) and 0 < cut < axis.outputs)})
    lengths = set()
    for start, stop in pairwise(cuts):
        head = min(-start % patch, stop - start)
        lengths |= {head, min(stop - start - head, patch), (stop - start - head) % patch}
    return lengths


def _spans(f: Function, axis: Axis, begin: Int, end: Int) -> Iterator[Span]:
    if not axis.padded:
        yield Span(begin, end - begin, 0, axis.kernel)
        return
    index = f.var(begin)
    for _ in f.repeat(lambda: index.value < end):
        start, stop = index.value, end
        taps = taps_inside(axis, start)
        for tap, edge in zip(taps, (0, axis.size), strict=True):  # the span ends when the tap before crosses the edge
            stop = select(tap > 0, minimum(stop, _crossing(axis, tap - 1, edge)), stop)
        index.value = stop
        yield Span(start, stop - start, *taps)


@dataclass(frozen=True)
class Block:
    """A task's channels. Columns and chunks count from the start of the group."""

    image: Int
    group: Int
    column: Int
    chunk: Int
    pixel: Int  # the patch's first


class Direct(Program[Conv2d, DirectSchedule]):
    def __init__(self, config: Conv2d, target: Target, schedule: DirectSchedule) -> None:
        super().__init__(config, target, schedule)
        _, channels, height, width = cast("tuple[int, ...]", config.shape)
        self.lanes, self.taps = target.lanes, config.kernel[0] * config.kernel[1]
        self.y, self.x = conv_direct.axes(config)
        self.depth, self.columns = channels // config.groups, config.out_channels // config.groups
        self.src = Image(config.layout, channels, height * width, self.lanes)
        self.output = Output(config, self.lanes, self.columns)
        self.chunked = self.depth > schedule.chunk
        self.buffered = self.chunked or not self.output.from_registers
        self.has_straight_tiles = self.taps * self.depth <= SHORT_SUM and self.x.outputs >= 4 * schedule.rows
        self.blocks = ceil_div(self.columns, schedule.block)
        self.down, self.across = ceil_div(self.y.outputs, schedule.height), ceil_div(self.x.outputs, schedule.width)

    def packed_size(self, args: Arguments) -> Int:
        return 4 * self.config.groups * round_up(self.columns, self.lanes) * self.taps * self.depth

    def _chunk_depth(self, chunk: Int) -> Int:
        if not self.chunked:
            return self.depth
        most = self.schedule.chunk
        return most if self.depth % most == 0 else minimum(self.depth - chunk, most)

    def _panel(self, packed: Value, group: Int, column: Int, chunk: Int, vectors: int) -> View:
        """By tap, input channel and output channel. The chunks of a panel follow one another."""
        width = vectors * self.lanes
        start = (group * round_up(self.columns, self.lanes) + column) * self.depth + chunk * width
        return View(packed + start * (4 * self.taps), F32, (self._chunk_depth(chunk) * width, width, 1))

    def pack(self, args: Arguments, packed: Value) -> None:
        f, lanes = args.f, self.lanes
        weights = View(args.pointer("weights"), F32, (1, self.taps, self.taps * self.depth))
        for group in f.loop(self.config.groups):
            for column, count, vectors in panels(f, self.columns, self.columns, self.schedule.vectors):
                for channel in f.loop(self.depth):
                    within = channel % self.schedule.chunk
                    panel = self._panel(packed, group, column, channel - within, vectors)
                    for tap in f.loop(self.taps):
                        for j in f.loop(0, count, lanes):
                            row = weights.at(tap, channel, group * self.columns + column + j)
                            panel.at(tap, within, j).store(row.load(lanes, count - j))

    def _batch(self, args: Arguments) -> Int:
        return args.size("n", self.config.shape[0])

    def plan(self, args: Arguments) -> Plan:
        schedule = self.schedule
        sums = self.output.buffer_bytes(schedule.height * schedule.width, schedule.block)
        work = self._batch(args) * conv_direct.image_cycles(self.config, self.target, schedule)
        return Plan(work, thread_bytes=sums if self.buffered else 0)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self._batch(args) * (self.config.groups * self.blocks * self.down * self.across)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, schedule, patches = args.f, self.schedule, self.down * self.across
        batch, blocks = maximum(self._batch(args), 1), max(self.blocks, 1)
        for task in f.loop(begin, end):
            patch, image, index = task % patches, task // patches % batch, task // patches // batch
            group, column = index // blocks, index % blocks * schedule.block
            top, left = patch // self.across * schedule.height, patch % self.across * schedule.width
            bottom, right = (
                minimum(top + schedule.height, self.y.outputs),
                minimum(left + schedule.width, self.x.outputs),
            )
            pixel = top * self.x.outputs + left
            for chunk in f.loop(0, max(self.depth, 1), schedule.chunk):
                done = f.var(0 if self.chunked else pixel)
                for rows in _spans(f, self.y, top, bottom):
                    for columns in _spans(f, self.x, left, right):
                        self._rectangle(
                            args, Block(image, group, column, chunk, pixel), rows, columns, done.value, local
                        )
                        done.value += rows.length * columns.length
            if self.buffered:
                count, pixels = minimum(self.columns - column, schedule.block), (bottom - top) * (right - left)
                sums = View(local, F32, (schedule.block, 1))
                self.output.flush(args, image, group * self.columns + column, count, pixel, pixels, sums)

    def _heights(self) -> list[int]:
        """The rows that the last tile of a rectangle can have."""
        heights, widths = _span_lengths(self.y, self.schedule.height), _span_lengths(self.x, self.schedule.width)
        return sorted({height * width % self.schedule.rows for height in heights for width in widths})

    def _rectangle(self, args: Arguments, block: Block, rows: Span, columns: Span, done: Int, local: Value) -> None:
        """`done` counts the pixels that have met these weights before."""
        f, schedule = args.f, self.schedule
        places = View(f.stack(16 * schedule.rows), S64, (2, 1))  # for each row of a tile, its pixel in src and in dst
        y, x, right = f.var(rows.start), f.var(columns.start), columns.start + columns.length
        count = minimum(self.columns - block.column, schedule.block)
        for first, height in pieces(f, rows.length * columns.length, schedule.rows, self._heights()):
            fits = self.has_straight_tiles and height == schedule.rows and x.value + height <= right
            for straight in f.branch(self.y.outputs == 1 or fits):
                for i in f.loop(1 if straight else height):
                    origin = (y.value * self.y.stride - self.y.padding) * self.x.size + x.value * self.x.stride
                    places.set((i, 0), origin - self.x.padding)
                    places.set((i, 1), y.value * self.x.outputs + x.value)
                    x.value += height if straight else 1
                    wraps = x.value.eq(right)
                    y.value, x.value = select(wraps, y.value + 1, y.value), select(wraps, columns.start, x.value)
                for start, channels, _ in panels(f, count, self.columns, schedule.vectors):
                    sums = View(local, F32, (schedule.block, 1)).at(-block.pixel, start).pointer
                    where = block.image, block.group, block.column + start, block.chunk
                    taps = rows.first_tap, rows.end_tap, columns.first_tap, columns.end_tap
                    name = f"tile_{height}x{channels}{'_straight' * straight}"
                    body = partial(self._tile, height, channels, straight)
                    args.call(name, body, places.pointer, sums, done + first, *where, *taps)

    def _tile(self, rows: int, channels: int, straight: bool, args: Arguments, *parameters: Value) -> None:
        """The pixels of a `straight` tile lie side by side, and only the first is in the table."""
        f, lanes, vectors = args.f, self.lanes, ceil_div(channels, self.lanes)
        table, buffer, done, image, group, column, chunk, top, bottom, left, right = parameters
        places, sums = View(table, S64, (2, 1)), View(buffer, F32, (self.schedule.block, 1))
        channel = group * self.columns + column

        def pixels(side: int, step: int = 1) -> list[Value]:
            """Read anew at each use, so that they hold no registers in between."""
            return [places.get(0, side) + i * step if straight else places.get(i, side) for i in range(rows)]

        acc = Accumulator(f, Arithmetic.floats(self.target), rows, vectors)
        for _ in f.when(self.chunked and chunk > 0):
            acc.write([[sums.at(pixel, v * lanes).load(lanes) for v in range(vectors)] for pixel in pixels(1)])

        panel = self._panel(args.packed, group, column, chunk, vectors)
        ahead = self._lookahead(panel, rows, vectors, done)
        src = [self.src.view(args, "src", image).at(pixel) for pixel in pixels(0, self.x.stride)]
        for y in f.loop(top, bottom) if self.y.padded else f.loop(self.y.kernel):
            for x in f.loop(left, right) if self.x.padded else f.loop(self.x.kernel):
                shift = y * (self.y.dilation * self.x.size) + x * self.x.dilation
                weights = panel[y * self.x.kernel + x]
                self._tap(acc, [row[shift] for row in src], group * self.depth + chunk, chunk, weights, ahead)

        if not self.buffered:
            self.output.store(args, image, channel, channels, [(pixel, True) for pixel in pixels(1)], acc.read())
            return
        for pixel, row in zip(pixels(1), acc.read(), strict=True):
            for v, total in enumerate(row):
                sums.at(pixel, v * lanes).store(total)

    def _lookahead(self, panel: View, rows: int, vectors: int, done: Value) -> Lookahead:
        """What follows a panel is its next chunk, or its place in the next block."""
        schedule, row_bytes = self.schedule, 4 * vectors * self.lanes
        pixels = schedule.height * schedule.width if self.chunked else self.y.outputs * self.x.outputs
        steps = self.taps * min(self.depth, schedule.chunk)
        following = panel.at(self.taps).pointer if self.chunked else panel.pointer + 4 * steps * schedule.block
        stride = ceil_div(row_bytes * min(rows, pixels), pixels)
        cursor = done.f.var(following + done * (steps * row_bytes // pixels))
        return Lookahead(cursor, stride, ceil_div(stride, CACHE_LINE) * schedule.prefetch)

    def _tap(self, acc: Accumulator, src: list[View], first: Int, chunk: Int, weights: View, ahead: Lookahead) -> None:
        """One chunk of channels, from `first` on."""
        f, block, depth = acc.f, self.src.block, self._chunk_depth(chunk)
        runs: Iterator[tuple[Int, Int]]
        if not block:
            runs = iter([(0, depth)])
        elif self.config.groups == 1 or self.depth % block == 0:
            runs = f.pieces(0, depth, block, [self.depth % block])
        else:
            runs = self.src.runs(f, first, depth, block)
        for start, length in runs:
            offset = 4 * self.src.offset(first + start)
            rows = [View(row.pointer + offset, F32, row.strides) for row in src]
            unroll = length if isinstance(length, int) and 0 < length <= UNROLLED_CHANNELS else self.schedule.unroll
            accumulate(acc, rows, weights.at(start).pointer, length, unroll, ahead)
