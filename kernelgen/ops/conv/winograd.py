"""Winograd convolution: transform tiles of the input, multiply at each position of a tile, and transform back.

Tiles are numbered through the whole batch, and go through these steps a *band* at a time, in the thread's own scratch.
A task takes one band through a register tile's width of output channels, and consecutive tasks share the band's input
transform. Threads that divide a band each transform it: that is quicker than reading the result from another core.

Each tile also gets a verdict from `evenness`, and one that is not even takes the direct sum.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import F32, S32, S64, U32
from kernelgen.hardware.targets import Target
from kernelgen.lang import (
    CACHE_LINE,
    Bool,
    Function,
    Int,
    Value,
    View,
    ceil_div,
    equal,
    fma,
    maximum,
    minimum,
    round_up,
    select,
)
from kernelgen.ops.conv.base import Convolution
from kernelgen.ops.conv.evenness import COLUMN, DIRECT, EVEN, empty_bit
from kernelgen.ops.conv.images import Channels, Image, both, sweep, within
from kernelgen.ops.conv.transforms import Transform, on_both_axes
from kernelgen.ops.conv.winograd_weights import WinogradWeights
from kernelgen.ops.product import Columns, Matrix, Product, Region, Scratch, Staging, even_tiles
from kernelgen.ops.program import Arguments, CallPlan
from kernelgen.schedules import conv_geometry, conv_winograd
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_winograd import WinogradSchedule
from kernelgen.schedules.product import Blocking, Factors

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
    """Returns a stride at which neighbours fall into different sets of a cache."""
    line = CACHE_LINE // 4
    return (ceil_div(elements, line) | 1) * line


def _square(f: Function, size: int) -> Iterator[tuple[Int, Int]]:
    """Loops over the rows and columns of a square."""
    return ((i, j) for i in f.loop(size) for j in f.loop(size))


def _end_of_run(verdicts: View, start: Int, count: Int, verdict: int) -> Value:
    """Returns the first tile from `start` on that has another verdict, or else `count`."""
    f = verdicts.pointer.f
    index = f.var(start)
    for leave_if in f.repeat(lambda: index.value < count):
        leave_if(verdicts.get(index.value).ne(verdict))
        index.value += 1
    return index.value


class Winograd(Convolution[WinogradSchedule]):
    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule, target.lanes, config.out_channels)
        self.transform = Transform(schedule.outputs)
        lanes, band, size = self.lanes, schedule.band, self.transform.inputs
        self.width = schedule.vectors * lanes  # the output channels of a task
        self.input_scales = [1.0] * size

        tiles = conv_winograd.tiles(config, schedule.outputs)
        arithmetic = Arithmetic.floats(target)
        blocking = Blocking(
            schedule.rows, schedule.vectors, max(self.channels, 1), self.width, schedule.unroll, schedule.prefetch
        )
        typical = min(band, conv_geometry.typical(config, tiles))
        self.product = Product(Factors(arithmetic, config.out_channels, self.channels), blocking, typical, (band, band))
        self.cut = even_tiles({band, tiles % band} if isinstance(tiles, int) else None)
        self.weights = WinogradWeights(config, self.constants, self.transform, self.product.format, not schedule.chunk)
        self.packed_format = self.weights.name
        self.packed_bytes = self.weights.bytes
        channels_first = config.src.model_copy(update={"transposed": True})
        self.staging = Staging(Factors(arithmetic, None, self.channels, channels_first))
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
        self.verdict_bytes = round_up(4 * band, CACHE_LINE)

    def pack(self, args: Arguments, packed: Value) -> None:
        self.weights.pack(args, packed)

    def _tiles(self, args: Arguments) -> tuple[Int, Int]:
        """Returns the number of tiles in the whole batch, and in a band."""
        tiles = conv_winograd.tiles(self.config, self.schedule.outputs)
        return args.evaluate(tiles), args.evaluate(conv_winograd.band(self.config, self.schedule))

    def plan(self, args: Arguments) -> CallPlan:
        tiles, _ = self._tiles(args)
        columns = self.config.out_channels
        transforms = tiles * (ceil_div(self.channels + columns, self.lanes) * conv_winograd.TRANSFORM_CYCLES)
        work = self.schedule.positions * (self.product.cycles(tiles, columns, self.channels) + transforms)
        scratch = self.input_bytes + self.product_bytes + self.buffer_bytes + self.verdict_bytes
        return CallPlan(work, thread_bytes=scratch)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return ceil_div(*self._tiles(args)) * ceil_div(self.config.out_channels, self.width)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        tiles, band = self._tiles(args)
        each = max(ceil_div(self.config.out_channels, self.width), 1)  # the tasks of a band
        inputs = View(local, F32, self.input_strides)
        products = View(local + self.input_bytes, F32, self.product_strides)
        buffer = products.pointer + self.product_bytes
        verdicts = View(buffer + self.buffer_bytes, S32)
        for task in f.loop(begin, end):
            first, column = task // each * band, task % each * self.width
            count = minimum(tiles - first, band)
            for _ in f.when(begin.eq(task) | equal(column, 0)):
                args.call(self._transform, first, count, inputs, buffer, verdicts)
            for _ in f.when(_end_of_run(verdicts, 0, count, DIRECT) < count):
                args.call(self._multiply, count, column, inputs, products)
            self._finish(args, first, count, column, products, buffer, verdicts)

    def _finish(
        self, args: Arguments, first: Int, count: Int, column: Int, products: View, buffer: Value, verdicts: View
    ) -> None:
        """Writes a band's outputs: each run of even tiles together, and then the tile that ends the run."""
        done = args.f.var(0)
        for _ in args.f.repeat(lambda: done.value < count):
            start, stop = done.value, _end_of_run(verdicts, done.value, count, EVEN)
            run, apart = (products.at(0, 0, tile) for tile in (start, stop))
            args.call(self._transform_back, first + start, stop - start, column, run, buffer)
            for _ in args.f.when(stop < count):
                args.call(self._finish_apart, first + stop, verdicts.get(stop), column, apart, buffer)
            done.value = stop + 1

    def _strips(self, args: Arguments, first: Int, count: Int) -> Iterator[Strip]:
        done = args.f.var(0)
        size = self.schedule.outputs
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
        """Yields whether each row, and each column, of a tile lies in an image.

        Each axis has the offsets from the tile's first output pixel, the number of outputs, and the image's size.
        With runtime sizes nearly every pixel needs a test, so the tiles that need none have code of their own.
        """
        step = self.schedule.outputs
        tests = []
        for start, (offsets, outputs, size) in zip(corner, axes, strict=True):
            last = (ceil_div(outputs, step) - 1) * step
            tests.append([within(start + offset, size, offset, last + offset) for offset in offsets])
        ends = [test for axis in tests for test in (axis[0], axis[-1])]
        for whole in f.branch(None in self.config.shape[2:] and reduce(both, ends)):
            yield [[True for _ in axis] for axis in tests] if whole else tests

    # The input transform

    def _transform(
        self, args: Arguments, first: Value, count: Value, inputs: View, buffer: Value, verdicts: View
    ) -> None:
        for strip in self._strips(args, first, count):
            to = inputs.at(0, strip.index)
            for tile, channel, vector, pitch in self._sources(args, strip, buffer):
                self._transform_tile(args, strip, tile, vector, pitch, to.at(0, tile, channel))
            args.call(self._judge, strip.count, strip.image, strip.y, strip.x, buffer, verdicts.at(strip.index))

    def _judge(self, args: Arguments, count: Int, image: Int, y: Int, x: Int, buffer: Value, verdicts: View) -> None:
        """Gives a verdict to each tile of a strip, while its pixels are still in a cache."""
        size = self.schedule.outputs
        down, across = self.axes(args)
        evenness = self.weights.evenness(args.packed)
        magnitudes = View(buffer, U32, (COLUMN, 1))
        corner = y - down.padding, x - across.padding
        src = self.image(args, "src", image)
        is_all_even = evenness.measure(src, (down.size, across.size), corner, count * size + 2, magnitudes)
        for is_settled in args.f.branch(max(self.config.padding) < 3 and is_all_even):
            for tile in args.f.loop(count):
                existing = down.outputs - y, across.outputs - x - tile * size
                verdict = EVEN if is_settled else evenness.verdict(magnitudes.at(tile * size), *existing)
                verdicts.set(tile, verdict)

    def _sources(self, args: Arguments, strip: Strip, buffer: Value) -> Iterator[tuple[Int, Int, Channels, Int]]:
        """Loops over a strip's tiles and vectors of channels. Yields both indices, the pixels and their row pitch."""
        f, lanes, layout = args.f, self.lanes, self.config.layout
        down, across = self.axes(args)
        if layout != "nchw":
            src = self.image(args, "src", strip.image)
            for channel, length, tile in sweep(f, layout, self.channels, self.channels % lanes, lanes, strip.count):
                yield tile, channel, src.vector(channel, length, lanes), across.size
            return
        y, x = strip.y - down.padding, maximum(strip.x - across.padding, 0)
        stop = minimum(strip.x - across.padding + strip.count * self.schedule.outputs + 2, across.size)
        staged = Image(buffer, F32, "nhwc", lanes)
        for channel in f.loop(0, self.channels, lanes):
            for row in f.loop(maximum(y, 0), minimum(y + self.transform.inputs, down.size)):
                place = strip.image, channel, row * across.size + x, maximum(stop - x, 0)
                args.call(self._stage, *place, staged.view().at((row - y) * self.pitch))
            for tile in f.loop(strip.count):
                yield tile, channel, staged.vector(0, lanes, lanes).at(-(y * self.pitch + x)), self.pitch

    def _stage(self, args: Arguments, image: Value, channel: Value, pixel: Value, pixels: Value, to: View) -> None:
        """Copies one vector of channels at some pixels of a row from nchw to channels last."""
        count = minimum(self.channels - channel, self.lanes) if self.channels % self.lanes else self.lanes
        src = self.image(args, "src", image).view(channel).at(pixel)
        self.staging.stage(src, to, pixels, count, None)

    def _transform_tile(self, args: Arguments, strip: Strip, tile: Int, src: Channels, pitch: Int, to: View) -> None:
        size = self.transform.inputs
        down, across = self.axes(args)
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

    def _multiply(self, args: Arguments, count: Value, column: Value, inputs: View, products: View) -> None:
        """The weights of each position are a stretch of the packed k."""
        total = self.config.out_channels
        weights = self.weights.transformed(args.packed)
        right = minimum(column + self.width, total) if total % self.width else column + self.width
        region = Region(0, count, column, right)
        for position in args.f.loop(self.transform.inputs**2):
            first = position * self.channels
            rows = Matrix(inputs[position].at(0, -first), self.cut)
            sums = products[0, position].at(0, -column)
            self.product.multiply(rows, weights, region, Scratch(sums), self.channels, first=first)

    # The output transform

    def _transform_back(
        self, args: Arguments, first: Int, count: Int, column: Int, products: View, buffer: Value
    ) -> None:
        f, lanes, size = args.f, self.lanes, self.schedule.outputs
        total = self.config.out_channels
        channels = minimum(total - column, self.width)
        for strip in self._strips(args, first, count):
            sums = products.at(0, 0, strip.index)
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
                self._flush(args, strip, column + start, minimum(channels - start, lanes), results)

    def _flush(self, args: Arguments, strip: Strip, channel: Int, count: Int, results: View) -> None:
        """Takes one vector of a strip's results, by row and column, through the epilogue to dst."""
        size = self.schedule.outputs
        height, width = (axis.outputs for axis in self.axes(args))
        corner = strip.y * width + strip.x
        pixels = minimum(strip.count * size, width - strip.x)
        for y in args.f.loop(minimum(height - strip.y, size)):
            self.output.flush(args, strip.image, corner + y * width, pixels, channel, count, results[y])

    def _store_tile(self, args: Arguments, strip: Strip, tile: Int, channel: Int, count: int, sums: View) -> None:
        size = self.schedule.outputs
        down, across = self.axes(args)
        x = strip.x + tile * size
        axes = [(range(size), axis.outputs, axis.outputs) for axis in (down, across)]
        for rows, columns in self._inside(args.f, (strip.y, x), axes):
            for i, row in enumerate(self._result(sums)):
                for _ in args.f.when(i == 0 or rows[i]):
                    pixels = [((strip.y + i) * across.outputs + x + j, j == 0 or columns[j]) for j in range(size)]
                    self.output.store(args, strip.image, pixels, channel, count, [[value] for value in row])
                    self.output.prefetch(args, strip.image, [pixel + 2 * size for pixel, _ in pixels], channel, count)

    def _result(self, sums: View) -> Iterator[list[Value]]:
        return on_both_axes(self.transform.backward, self.transform.inputs, lambda i, j: sums.at(i, j).load(self.lanes))

    # Tiles that are not even

    def _finish_apart(
        self, args: Arguments, tile: Int, verdict: Value, column: Value, sums: View, buffer: Value
    ) -> None:
        """Writes one tile's outputs: its direct sums, or else Winograd's with exact zeros for its empty windows."""
        f, lanes, size = args.f, self.lanes, self.schedule.outputs
        results = View(buffer, F32, (self.pitch * lanes, lanes, 1))
        channels = minimum(self.config.out_channels - column, self.width)
        for strip in self._strips(args, tile, 1):
            for _ in f.when(verdict.eq(DIRECT)):
                self._sum_directly(args, replace(strip, count=1), column, channels, sums, buffer)
            for start in f.loop(0, channels, lanes):
                cells = sums.at(0, 0, 0, start)
                empty = select(verdict.eq(DIRECT), 0, verdict).to(S64)
                for _ in f.when(verdict.ne(DIRECT)):
                    self._transform_in_place(cells)
                for i, j in _square(f, size):
                    is_empty = (empty >> empty_bit(i, j) & 1).ne(0)
                    results.at(i, j).store(select(is_empty, 0, cells.at(i, j).load(lanes)))
                self._flush(args, strip, column + start, minimum(channels - start, lanes), results)

    def _transform_in_place(self, cells: View) -> None:
        """Computes the output transform with loops, which is slower than `_result` and a fraction of its code."""
        f, size = cells.pointer.f, self.transform.inputs
        down, across, *_ = cells.strides
        for strides, count in (((across, down, 1), size), ((down, across, 1), self.schedule.outputs)):
            for index in f.loop(count):
                line = replace(cells, strides=strides)[index]
                for i, x in enumerate(self.transform.backward([line[i].load(self.lanes) for i in range(size)])):
                    line[i].store(x)

    def _sum_directly(
        self, args: Arguments, strip: Strip, column: Value, channels: Int, sums: View, buffer: Value
    ) -> None:
        """Overwrites the products of a strip of one tile with its direct sums."""
        f, lanes, size = args.f, self.lanes, self.transform.inputs
        down, across = self.axes(args)
        pixels = View(f.stack(4 * size**2 * lanes), F32, (size * lanes, lanes, 1))
        for i, j in _square(f, self.schedule.outputs):
            for start in f.loop(0, channels, lanes):
                sums.at(i, j, 0, start).store(f.const(0, F32, lanes))
        for _, channel, vector, pitch in self._sources(args, strip, buffer):
            for i, j in _square(f, size):
                y, x = strip.y - down.padding + i, strip.x - across.padding + j
                inside = both(both(y >= 0, y < down.size), both(x >= 0, x < across.size))
                pixels.at(i, j).store(vector.load(y * pitch + x, inside))
            for start in f.loop(0, channels, lanes):
                args.call(self._add_channels, channel, column + start, pixels, sums.at(0, 0, 0, start))

    def _add_channels(self, args: Arguments, channel: Value, column: Value, pixels: View, sums: View) -> None:
        """Adds one vector of input channels to a tile's direct sums for one vector of output channels."""
        f, lanes, size = args.f, self.lanes, self.schedule.outputs
        read = self.weights.windows(args.packed).reader(Columns(column, lanes, 1, lanes), 9 * channel)
        for top in f.loop(0, size, 2):
            totals = {(i, j): f.var(sums.at(top + i, j).load(lanes)) for i in range(2) for j in range(size)}
            for c in f.loop(minimum(self.channels - channel, lanes)):
                for row in f.loop(3):
                    weights = [x for tap in range(3) for x in read(9 * c + 3 * row + tap, 0)]
                    for (i, j), total in totals.items():
                        for tap, weight in enumerate(weights):
                            total.value = fma(weight, pixels.get(top + row + i, j + tap, c), total.value)
            for (i, j), total in totals.items():
                sums.at(top + i, j).store(total.value)
