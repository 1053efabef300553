"""The shuffle where there are many groups of many channels, as a transposition of each pixel's matrix."""

from collections.abc import Iterator

from kernelgen.lang import Int, Value, View, minimum, select, transpose
from kernelgen.ops.shuffle.base import ByPixels, cover
from kernelgen.schedules.shuffle import staged_bytes

TILE = 16  # rows and columns of the matrix that are moved together, so that their cache lines are fetched once


class Squares(ByPixels):
    """Transposes each pixel's matrix straight from src to dst. No row of a square may cross into another block."""

    def move(self, src: View, dst: View, start: Int, stop: Int, local: Value) -> None:
        f, side = local.f, self.schedule.channels
        rows, columns = self.shape.rows, self.shape.columns

        def move_square(top: Int, left: Int, pixel: Int) -> None:
            square = [self.at(src, (top + i) * columns + left, pixel).load(self.lanes) for i in range(side)]
            for i, vector in enumerate(transpose(square)):
                self.at(dst, (left + i) * rows + top, pixel).store(vector)

        def squares() -> Iterator[tuple[Int, Int]]:
            return ((top, left) for left in cover(f, 0, columns, side) for top in cover(f, 0, rows, side))

        if self.shape.channels_last:
            for pixel in f.loop(start, stop):
                for top, left in squares():
                    move_square(top, left, pixel)
            return
        for top, left in squares():
            for pixel in cover(f, start, stop, self.grain):
                move_square(top, left, pixel)


class Staged(ByPixels):
    """Transposes through scratch, for rows that start anywhere in a block.

    A grain of pixels is transposed into scratch, where each vector holds one channel. Those vectors are then picked in
    dst's order and transposed back. A last vector of zeros is the source of the lanes past the channels.
    """

    @property
    def scratch_bytes(self) -> int:
        return staged_bytes(self.shape, self.lanes)

    @property
    def grain(self) -> int:
        return self.lanes

    def move(self, src: View, dst: View, start: Int, stop: Int, local: Value) -> None:
        f, shape = local.f, self.shape
        side, step = self.schedule.channels, self.schedule.pixels
        staged = View(local, src.dtype, (self.lanes, 1))
        staged[shape.padded].store(f.const(0, src.dtype, self.lanes))

        def source(channel: Int) -> Int:
            exists = channel < shape.channels
            return select(exists, channel % shape.rows * shape.columns + channel // shape.rows, shape.padded)

        for pixel in cover(f, start, stop, self.grain):
            for first in cover(f, 0, shape.padded, side):
                square = [self.at(src, first, pixel + i * step).load(self.lanes) for i in range(side)]
                for i, vector in enumerate(transpose(square)):
                    staged[first + i].store(vector)
            for first in cover(f, 0, shape.padded, side):
                square = [staged[source(first + i)].load(self.lanes) for i in range(side)]
                for i, vector in enumerate(transpose(square)):
                    self.at(dst, first, pixel + i * step).store(vector)


class Elements(ByPixels):
    """Moves one element at a time, for what vectors cannot do: too few pixels, or too many channels to stage."""

    def move(self, src: View, dst: View, start: Int, stop: Int, local: Value) -> None:
        f, shape = local.f, self.shape
        for left in f.loop(0, shape.columns, TILE):
            for top in f.loop(0, shape.rows, TILE):
                for column in f.loop(left, minimum(left + TILE, shape.columns)):
                    for row in f.loop(top, minimum(top + TILE, shape.rows)):
                        source = self.at(src, row * shape.columns + column)
                        target = self.at(dst, column * shape.rows + row)
                        for pixel in f.loop(start, stop, unroll=4):
                            target.set((0, pixel), source.get(0, pixel))
        for channel in f.loop(shape.channels, shape.padded):
            for pixel in f.loop(start, stop):
                self.at(dst, channel, pixel).set(0, 0)
