"""Winograd convolution: transform tiles of the input, multiply at each position of a tile, and transform back.

Tiles are numbered through the whole batch, and go through these steps a *band* at a time, in the thread's own scratch.
A task is one register tile of a band's products, in rows and in output channels, and consecutive tasks share the input
transform. Threads that divide a band each transform it: that is quicker than reading the result from another core.

Each tile also gets a verdict from `evenness`, and one that is not even takes the direct sum. The transforms are in
`winograd_2d` and `winograd_1d`.
"""

from abc import abstractmethod
from collections.abc import Iterator

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import S32
from kernelgen.hardware.targets import Target
from kernelgen.lang import (
    CACHE_LINE,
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
from kernelgen.ops.conv.evenness import DIRECT
from kernelgen.ops.conv.transforms import Transform
from kernelgen.ops.conv.winograd_weights import WinogradWeights
from kernelgen.ops.product import Columns, Matrix, Product, Region, Rows, Scratch, even_tiles
from kernelgen.ops.program import Arguments, CallPlan, Stretch, merged_tasks
from kernelgen.schedules import conv_geometry, conv_winograd
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_winograd import ImageTiling, WinogradSchedule
from kernelgen.schedules.product import Blocking


def odd_lines(elements: int) -> int:
    """Returns a stride at which neighbours fall into different sets of a cache."""
    line = CACHE_LINE // 4
    return (ceil_div(elements, line) | 1) * line


def cells_of(f: Function, rows: Int, columns: Int) -> Iterator[tuple[Int, Int]]:
    """Loops over the rows and columns of a rectangle."""
    return ((i, j) for i in f.loop(rows) for j in f.loop(columns))


def end_of_run(verdicts: View, start: Int, count: Int, verdict: int) -> Value:
    """Returns the first tile from `start` on that has another verdict, or else `count`."""
    f = verdicts.pointer.f
    index = f.var(start)
    for leave_if in f.repeat(lambda: index.value < count):
        leave_if(verdicts.get(index.value).ne(verdict))
        index.value += 1
    return index.value


class Winograd(Convolution[WinogradSchedule]):
    weights_type = WinogradWeights
    buffer_bytes: int  # of scratch that the transforms use as they like

    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        factors = conv_winograd.factors(config, target, schedule.algorithm)
        arithmetic = factors.arithmetic
        self.arithmetic = Arithmetic(arithmetic.lanes) if arithmetic.rounds else arithmetic  # of the transforms
        super().__init__(config, target, schedule, arithmetic.lanes, config.out_channels)
        self.multiplies = arithmetic.rounded_type
        self.tiling = tiling = ImageTiling.of(config, schedule.algorithm)
        self.transform = Transform(tiling.outputs, tiling.taps, self.arithmetic.a.is_integer)
        self.tile_height = tiling.outputs if tiling.axes == 2 else 1
        self.k = factors.k or 0
        lanes, band, size = self.lanes, schedule.band, self.transform.inputs
        self.width = schedule.vectors * lanes  # the output channels of a task

        tiles = conv_winograd.tiles(config, tiling)
        blocking = Blocking(
            schedule.rows, schedule.vectors, max(self.k, 1), self.width, schedule.unroll, schedule.prefetch
        )
        typical = min(band, conv_geometry.typical(config, tiles))
        self.product = Product(factors, blocking, typical, (band, band))
        self.cut = even_tiles({band, tiles % band} if isinstance(tiles, int) else None)
        self.weights = self.weights_type(config, self.constants, schedule.algorithm, factors, not schedule.chunk)
        self.packed_format = self.weights.name
        self.packed_bytes = self.weights.bytes

        # A band's transformed inputs, by position, tile and channel. Its products have the position's row and column.
        # With several segments there is no gap between tiles, so that a row of the product runs on into the next.
        depth = odd_lines(self.k // arithmetic.depth) if tiling.segments == 1 else self.channels
        position = odd_lines(band * self.width)
        words = odd_lines(band * depth + (tiling.segments - 1) * (depth + lanes))
        self.input_strides = words * arithmetic.depth, depth * arithmetic.depth, 1
        self.product_strides = size * position, position, self.width, 1
        self.input_bytes = 4 * tiling.positions * words
        self.product_bytes = 4 * tiling.positions * position
        self.verdict_bytes = round_up(4 * (band + tiling.segments - 1), CACHE_LINE)

    def pack(self, args: Arguments, packed: Value) -> None:
        self.weights.pack(args, packed)

    def _tiles(self, args: Arguments) -> tuple[Int, Int]:
        """Returns the number of tiles in the whole batch, and in a band."""
        tiles = conv_winograd.tiles(self.config, self.tiling)
        return args.evaluate(tiles), args.evaluate(conv_winograd.band(self.config, self.schedule))

    def plan(self, args: Arguments) -> CallPlan:
        tiles, _ = self._tiles(args)
        columns = self.config.out_channels
        transforms = tiles * (ceil_div(self.channels + columns, self.lanes) * conv_winograd.TRANSFORM_CYCLES)
        work = self.tiling.positions * (self.product.cycles(tiles, columns, self.k) + transforms)
        scratch = self.input_bytes + self.product_bytes + self.buffer_bytes + self.verdict_bytes
        return CallPlan(work, thread_bytes=scratch)

    def _slices(self, args: Arguments) -> tuple[Int, Int]:
        """Returns the number of register tiles down all bands, and down a whole one."""
        tiles, band = self._tiles(args)
        each = ceil_div(band, self.schedule.rows)
        return tiles // band * each + ceil_div(tiles % band, self.schedule.rows), each

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self._slices(args)[0] * ceil_div(self.config.out_channels, self.width)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        tiles, band = self._tiles(args)
        panels = max(ceil_div(self.config.out_channels, self.width), 1)
        inputs = View(local, self.product.factors.arithmetic.a, self.input_strides)
        products = View(local + self.input_bytes, self.arithmetic.total, self.product_strides)
        buffer = products.pointer + self.product_bytes
        verdicts = View(buffer + self.buffer_bytes, S32)
        for piece in merged_tasks(begin, end, *self._slices(args), panels):
            first, column = piece.band * band, piece.inner * self.width
            size = minimum(tiles - first, band)
            top, bottom = self._rows_of(piece, size)
            for _ in f.when(begin.eq(piece.task) | equal(column, 0)):
                is_shared = (piece.task + piece.length < end) & (piece.inner < panels - 1)  # with the next piece
                start, stop = select(is_shared, 0, top), select(is_shared, size, bottom)
                self._prepare(args, first + start, stop - start, inputs.at(0, start), local, verdicts.at(start))
            count = bottom - top
            for _ in f.when(end_of_run(verdicts, top, bottom, DIRECT) < bottom):
                args.call(self._multiply, first + top, count, column, inputs.at(0, top), products)
            self._finish(args, first + top, count, column, products, buffer, verdicts.at(top))

    def _prepare(self, args: Arguments, first: Int, count: Int, inputs: View, local: Value, verdicts: View) -> None:
        """Writes the rows of a band's products, and the verdicts on its tiles."""
        args.call(self._transform, first, count, inputs, local + (self.input_bytes + self.product_bytes), verdicts)

    def _rows(self, tiles: View, first: Int) -> Rows:
        """Returns the rows at the position whose weights begin at that row of k."""
        return Matrix(tiles.at(0, -first), self.cut)

    def _rows_of(self, piece: Stretch, size: Int) -> tuple[Int, Int]:
        """Returns a piece's range in a band of that size. It cuts as `even_tiles` does, and so needs no other tiles."""
        if self.schedule.band <= self.schedule.rows:
            return 0, size
        count = maximum(ceil_div(size, self.schedule.rows), 1)
        top, bottom = (
            index * (size // count) + minimum(index, size % count)
            for index in (piece.first, piece.first + piece.length)
        )
        return top, bottom

    @abstractmethod
    def _transform(
        self, args: Arguments, first: Value, count: Value, inputs: View, buffer: Value, verdicts: View
    ) -> None:
        """Writes a band's transformed inputs, and the verdicts on its tiles."""

    @abstractmethod
    def _finish(
        self, args: Arguments, first: Int, count: Int, column: Int, products: View, buffer: Value, verdicts: View
    ) -> None:
        """Writes a band's outputs, for a register tile's output channels."""

    def _locate(self, args: Arguments, tile: Int) -> tuple[Int, Int, Int]:
        """Returns a tile's image, its line there, and its place in that line."""
        down, across = map(args.evaluate, conv_winograd.lines(self.config, self.tiling))
        line = tile // maximum(across, 1)
        return line // maximum(down, 1), line % maximum(down, 1), tile % maximum(across, 1)

    def _lines(self, args: Arguments, first: Int, count: Int) -> Iterator[tuple[Int, Int, Int, Int, Int]]:
        """Cuts tiles into strips. Yields each one's index among them, its length, and the place of its first tile."""
        done = args.f.var(0)
        across = args.evaluate(conv_winograd.lines(self.config, self.tiling)[1])
        for _ in args.f.repeat(lambda: done.value < count):
            index = done.value
            image, line, tile = self._locate(args, first + index)
            length = minimum(count - index, across - tile)
            done.value = index + length
            yield index, length, image, line, tile

    def _positions(self, args: Arguments, following: Int, count: Int, column: Int) -> Iterator[Int]:
        """Loops over a tile's positions. It may prefetch for the next band, which begins at the tile `following`."""
        return args.f.loop(self.tiling.positions)

    def _multiply(self, args: Arguments, start: Int, count: Value, column: Value, inputs: View, products: View) -> None:
        """The weights of each position are a stretch of the packed k."""
        total = self.config.out_channels
        weights = self.weights.transformed(args.packed)
        right = minimum(column + self.width, total) if total % self.width else column + self.width
        region = Region(0, count, column, right)
        for position in self._positions(args, start + count, count, column):
            first = position * self.weights.position_k
            rows = self._rows(inputs[position], first)
            sums = products[0, position].at(0, -column)
            self.product.multiply(rows, weights, region, Scratch(sums), self.k, first=first)

    def _add_channels(self, args: Arguments, channel: Value, column: Value, pixels: View, sums: View) -> None:
        """Adds one vector of input channels to a tile's direct sums for one vector of output channels."""
        f, lanes = args.f, self.lanes
        down, across = self.config.kernel
        rows = min(self.tile_height, 2)
        places = [(i, j) for i in range(rows) for j in range(self.tiling.outputs)]
        read = self.weights.windows(args.packed).reader(Columns(column, lanes, 1, lanes), self.taps * channel)
        for top in f.loop(0, self.tile_height, rows):
            totals = {(i, j): f.var(sums.at(top + i, j).load(lanes)) for i, j in places}
            for c, row in cells_of(f, minimum(self.channels - channel, lanes), down):
                for tap in f.loop(across, unroll=down):
                    (weight,) = read(self.taps * c + across * row + tap, 0)
                    for (i, j), total in totals.items():
                        total.value = fma(weight, pixels.get(top + row + i, j + tap, c), total.value)
            for (i, j), total in totals.items():
                sums.at(top + i, j).store(total.value)
