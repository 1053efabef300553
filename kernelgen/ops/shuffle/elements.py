"""The shuffle one element at a time, for what vectors cannot do: too few pixels, or too many channels to stage."""

from kernelgen.lang import Int, Value, View, minimum
from kernelgen.ops.shuffle.base import ByPixels

TILE = 16  # rows and columns of the matrix that are moved together, so that their cache lines are fetched once


class Elements(ByPixels):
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
