"""The shuffle in nchw, where a channel is a run of memory. A task copies one, or a piece of a long one."""

from kernelgen.dtypes import S64
from kernelgen.lang import Int, Value, View, select
from kernelgen.ops.program import Arguments
from kernelgen.ops.shuffle.base import Mover

TASK_BYTES = 32 << 10
UNROLL = 4


class Planes(Mover):
    @property
    def _pieces(self) -> int:
        return max(self.shape.pixels * self.shape.element // TASK_BYTES, 1)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.shape.images * self.shape.channels * self._pieces

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        shape, pieces, step = self.shape, self._pieces, TASK_BYTES // self.shape.element
        src, dst = self.image(args, "src", 0), self.image(args, "dst", 0)
        for task in args.f.loop(begin, end):
            plane, piece = task // pieces, task % pieces
            channel = plane % shape.channels
            source = plane - channel + channel % shape.rows * shape.columns + channel // shape.rows
            size = shape.pixels if pieces == 1 else select(piece < pieces - 1, step, shape.pixels - piece * step)
            self._copy(src.at(source, piece * step), dst.at(plane, piece * step), size)

    def _copy(self, src: View, dst: View, size: Int) -> None:
        """Between the first vector and the last, the stores are aligned."""
        f, lanes = src.pointer.f, self.lanes

        def move(start: Int, width: int = lanes) -> None:
            dst.at(0, start).store(src.at(0, start).load(width))

        if isinstance(size, int) and size <= 2 * UNROLL * lanes:
            for first in range(0, size, lanes):
                width = min(1 << (size - first - 1).bit_length(), lanes)
                move(min(first, size - width), width)
            return
        move(0)
        aligned = lanes - dst.pointer.to(S64) // self.shape.element % lanes
        for start in f.loop(aligned, size - lanes, lanes, unroll=UNROLL):
            move(start)
        move(size - lanes)
