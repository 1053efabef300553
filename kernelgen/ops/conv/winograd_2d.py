"""Winograd for 3×3 windows, on tiles of 2×2 or 4×4 outputs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import F32, S64, U32
from kernelgen.hardware.targets import Target
from kernelgen.lang import (
    CACHE_LINE,
    Bool,
    Function,
    Int,
    Value,
    View,
    ceil_div,
    maximum,
    minimum,
    round_up,
    select,
)
from kernelgen.ops.conv.evenness import COLUMN, DIRECT, EVEN, empty_bit
from kernelgen.ops.conv.images import Channels, Image, both, sweep, within
from kernelgen.ops.conv.transforms import on_both_axes
from kernelgen.ops.conv.winograd import Winograd, cells_of, end_of_run
from kernelgen.ops.product import Staging
from kernelgen.ops.program import Arguments
from kernelgen.schedules.conv_winograd import WinogradSchedule
from kernelgen.schedules.product import Factors

INLINE_COST = 8  # an epilogue of so few instructions is repeated for each pixel of a tile


@dataclass(frozen=True)
class Strip:
    """Tiles side by side in one image."""

    index: Int  # of the first, within the band
    count: Int
    image: Int
    y: Int  # of its first output pixel
    x: Int


class Winograd2d(Winograd):
    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule)
        lanes, band, size = self.lanes, schedule.band, self.transform.inputs
        self.input_scales = [1.0] * size
        channels_first = config.src.model_copy(update={"transposed": True})
        self.staging = Staging(Factors(self.arithmetic, None, self.channels, channels_first))
        parts = lanes // min(self.output.block or lanes, lanes)
        self.from_registers = self.output.takes_tiles and self.output.epilogue.cost * parts <= INLINE_COST
        # Rows of a strip on their way from nchw, or to `flush`.
        across = ceil_div(config.out_hw[1], self.tiling.outputs) if isinstance(config.out_hw[1], int) else band
        self.pitch = min(band, across) * self.tiling.outputs + 2 + lanes
        self.buffer_bytes = round_up(4 * size * self.pitch * lanes, CACHE_LINE)

    def _finish(
        self, args: Arguments, first: Int, count: Int, column: Int, products: View, buffer: Value, verdicts: View
    ) -> None:
        """Writes a band's outputs: each run of even tiles together, and then the tile that ends the run."""
        done = args.f.var(0)
        for _ in args.f.repeat(lambda: done.value < count):
            start, stop = done.value, end_of_run(verdicts, done.value, count, EVEN)
            run, apart = (products.at(0, 0, tile) for tile in (start, stop))
            args.call(self._transform_back, first + start, stop - start, column, run, buffer)
            for _ in args.f.when(stop < count):
                args.call(self._finish_apart, first + stop, verdicts.get(stop), column, apart, buffer)
            done.value = stop + 1

    def _strips(self, args: Arguments, first: Int, count: Int) -> Iterator[Strip]:
        size = self.tiling.outputs
        for index, length, image, line, tile in self._lines(args, first, count):
            yield Strip(index, length, image, line * size, tile * size)

    def _inside(
        self, f: Function, corner: tuple[Int, Int], axes: Iterable[tuple[range, Int, Int]]
    ) -> Iterator[list[list[Bool]]]:
        """Yields whether each row, and each column, of a tile lies in an image.

        Each axis has the offsets from the tile's first output pixel, the number of outputs, and the image's size.
        With runtime sizes nearly every pixel needs a test, so the tiles that need none have code of their own.
        """
        step = self.tiling.outputs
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
        size = self.tiling.outputs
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
            width = lanes * self.arithmetic.depth
            for channel, length, tile in sweep(f, layout, self.channels, self.channels % width, width, strip.count):
                yield tile, channel, src.vector(channel, length, width), across.size
            return
        y, x = strip.y - down.padding, maximum(strip.x - across.padding, 0)
        stop = minimum(strip.x - across.padding + strip.count * self.tiling.outputs + 2, across.size)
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
        x = strip.x + tile * self.tiling.outputs
        axes = [(range(-axis.padding, size - axis.padding), axis.outputs, axis.size) for axis in (down, across)]
        lines = [src.at((strip.y - down.padding + i) * pitch + x - across.padding) for i in range(size)]

        load = self._loader(args)

        def element(rows: list[Bool], columns: list[Bool], i: int, j: int) -> Value:
            if j >= 2 and self.config.layout != "nchw":  # the next tile shares two columns with this one
                lines[i].prefetch(j + self.tiling.outputs)
            return load(lines[i], j, both(rows[i], columns[j]))

        for rows, columns in self._inside(args.f, (strip.y, x), axes):
            for i, row in enumerate(on_both_axes(self.transform.forward, size, partial(element, rows, columns))):
                for j, value in enumerate(row):
                    to.at(i * size + j).store(value * (self.input_scales[i] * self.input_scales[j]))

    def _loader(self, args: Arguments) -> Callable[[Channels, Int, Bool], Value]:
        """Returns the function that gives a pixel as the transform takes it, or zeros if it is not inside the image."""
        return Channels.load

    # The output transform

    def _transform_back(
        self, args: Arguments, first: Int, count: Int, column: Int, products: View, buffer: Value
    ) -> None:
        f, lanes, size = args.f, self.lanes, self.tiling.outputs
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
        size = self.tiling.outputs
        height, width = (axis.outputs for axis in self.axes(args))
        corner = strip.y * width + strip.x
        pixels = minimum(strip.count * size, width - strip.x)
        for y in args.f.loop(minimum(height - strip.y, size)):
            self.output.flush(args, strip.image, corner + y * width, pixels, channel, count, results[y])

    def _store_tile(self, args: Arguments, strip: Strip, tile: Int, channel: Int, count: int, sums: View) -> None:
        size = self.tiling.outputs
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
        f, lanes, size = args.f, self.lanes, self.tiling.outputs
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
                for i, j in cells_of(f, size, size):
                    is_empty = (empty >> empty_bit(i, j) & 1).ne(0)
                    results.at(i, j).store(select(is_empty, 0, cells.at(i, j).load(lanes)))
                self._flush(args, strip, column + start, minimum(channels - start, lanes), results)

    def _transform_in_place(self, cells: View) -> None:
        """Computes the output transform with loops, which is slower than `_result` and a fraction of its code."""
        f, size = cells.pointer.f, self.transform.inputs
        down, across, *_ = cells.strides
        for strides, count in (((across, down, 1), size), ((down, across, 1), self.tiling.outputs)):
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
        for i, j in cells_of(f, self.tiling.outputs, self.tiling.outputs):
            for start in f.loop(0, channels, lanes):
                sums.at(i, j, 0, start).store(f.const(0, F32, lanes))
        for _, channel, vector, pitch in self._sources(args, strip, buffer):
            for i, j in cells_of(f, size, size):
                y, x = strip.y - down.padding + i, strip.x - across.padding + j
                inside = both(both(y >= 0, y < down.size), both(x >= 0, x < across.size))
                pixels.at(i, j).store(vector.load(y * pitch + x, inside))
            for start in f.loop(0, channels, lanes):
                args.call(self._add_channels, channel, column + start, pixels, sums.at(0, 0, 0, start))
