"""The shuffle in nchw, where a channel is a run of memory. A task copies one, or a piece of a long one."""

from collections.abc import Callable, Iterator
from functools import partial

from kernelgen.hardware.dtypes import S64
from kernelgen.lang import Function, Int, Value, View, equal, select
from kernelgen.ops.program import Arguments
from kernelgen.ops.shuffle.base import Mover, count_pieces, divide

TASK_BYTES = 32 << 10
UNROLL = 4

Copy = Callable[[View, View], None]  # of one plane, from src to dst


class Planes(Mover):
    def _pieces(self, args: Arguments) -> Int:
        return count_pieces(self.pixels(args), TASK_BYTES // self.shape.element)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return args.evaluate(self.shape.images) * self.shape.channels * self._pieces(args)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, shape = args.f, self.shape
        pixels, pieces = self.pixels(args), self._pieces(args)
        src, dst = self.image(args, "src", 0), self.image(args, "dst", 0)
        step = TASK_BYTES // shape.element

        def source_of(plane: Value) -> Value:
            _, channel = divide(plane, shape.channels)
            column, row = divide(channel, shape.rows)
            return plane - channel + row * shape.columns + column

        for whole in f.branch(equal(pieces, 1)):
            if whole:  # the way to copy is chosen outside the loop, since a small plane takes only a few cycles
                for copy in self._copies(f, pixels):
                    for plane in map(f.value, f.loop(begin, end)):
                        copy(src.at(source_of(plane)), dst.at(plane))
                continue
            for task in f.loop(begin, end):
                plane, piece = divide(f.value(task), pieces)
                size = select(piece < pieces - 1, step, pixels - piece * step)
                self._copy_aligned(src.at(source_of(plane), piece * step), dst.at(plane, piece * step), size)

    def _copies(self, f: Function, size: Int) -> Iterator[Copy]:
        """Branches on the length of a plane, which is at least 1, and gives the way to copy it in each branch."""
        for long in f.branch(size > 2 * UNROLL * self.lanes):
            if long:
                yield partial(self._copy_aligned, size=size)
            elif isinstance(size, int):
                yield partial(_copy_exactly, size=size, lanes=self.lanes)
            else:
                widths = [1 << power for power in range(self.lanes.bit_length())]
                widest: Int = 1
                for width in widths[1:]:
                    widest = select(size >= width, width, widest)
                for width in f.switch(widest, widths):
                    yield partial(_copy_in_steps, size=size, width=width, most=2 * UNROLL if width == self.lanes else 2)

    def _copy_aligned(self, src: View, dst: View, size: Int) -> None:
        """Copies a long plane. Between the first vector and the last, the stores are aligned."""
        f, lanes = src.pointer.f, self.lanes
        _move(src, dst, 0, lanes)
        aligned = lanes - dst.pointer.to(S64) // self.shape.element % lanes
        for start in f.loop(aligned, size - lanes, lanes, unroll=UNROLL):
            _move(src, dst, start, lanes)
        _move(src, dst, size - lanes, lanes)


def _move(src: View, dst: View, start: Int, width: int) -> None:
    dst.at(0, start).store(src.at(0, start).load(width))


def _copy_exactly(src: View, dst: View, size: int, lanes: int) -> None:
    """Copies whole vectors, and then the narrowest one that holds the rest, which overlaps the one before."""
    for first in range(0, size, lanes):
        width = min(1 << (size - first - 1).bit_length(), lanes)
        _move(src, dst, min(first, size - width), width)


def _copy_in_steps(src: View, dst: View, size: Int, width: int, most: int) -> None:
    """Copies one to `most` vectors of `width`, without a loop. The last vector overlaps the one before."""
    _move(src, dst, 0, width)
    for first in range(width, (most - 1) * width, width):
        for _ in src.pointer.f.when(first + width < size):
            _move(src, dst, first, width)
    _move(src, dst, size - width, width)
