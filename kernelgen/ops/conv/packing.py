"""A convolution's weights on their way to panels, whose k runs over the taps and within each over the channels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import F32
from kernelgen.lang import Int, Value, View, maximum
from kernelgen.ops.constants import Constants
from kernelgen.ops.product import Columns, Original, Panels, find_balance, pack, pack_matrix
from kernelgen.ops.product.rows import stretches
from kernelgen.ops.program import Arguments

STACKED_ROWS = 512  # at once, if the format has no headers


def pack_computed(
    panels: Panels, vector: Columns, k: Int, rows: int, row: Callable[[Int], Value], like: Original
) -> None:
    """Packs one vector of columns whose rows a function gives. `like` has their type, header and balance.

    The rows wait on the stack, a section at a time.
    """
    f = panels.pointer.f
    fmt = panels.format
    lanes = fmt.arithmetic.lanes
    dtype = like.view.dtype
    has_one_header = bool(fmt.fields) and not fmt.arithmetic.rounds
    most = max(rows if has_one_header else min(fmt.section or STACKED_ROWS, rows), 1)
    room = View(f.stack(dtype.bytes * lanes * most), dtype, (lanes, 1))
    for start, length in stretches(f, rows, most, whole=rows % most == 0):
        for i in f.loop(length):
            room[i].store(row(start + i))
        pack(panels, vector, k + start, length, replace(like, view=room.at(-start)), start)


@dataclass(frozen=True)
class GroupWeights:
    """Some output channels of the weights, as the caller has them."""

    args: Arguments
    config: Conv2d
    first: Int
    count: int

    @property
    def _depth(self) -> int:
        return self.config.channels // self.config.groups

    @property
    def _taps(self) -> int:
        return self.config.kernel[0] * self.config.kernel[1]

    @property
    def _view(self) -> View:
        """By tap, input channel and output channel."""
        return replace(self.args.view("weights"), strides=(1, self._taps, self._taps * self._depth))

    def find_balance(self, balance: View, room: Value, lanes: int, copies: int = 1) -> None:
        """Writes each input channel's largest balance over its taps, so many times in a row.

        Many channels of a trained network serve only a few outputs, so the largest weights are the measure.
        `room` takes a float for each of a window's weights and for each output channel.
        """
        f = self.args.f
        taps, depth = self._taps, self._depth
        by_tap = View(room, F32)
        matrix = replace(self._view.at(0, 0, self.first), strides=(1, taps * depth))
        find_balance(matrix, taps * depth, self.count, by_tap, lanes, by_tap.at(taps * depth), by_largest=True)
        for channel in f.loop(depth):
            largest = f.var(f.const(0, F32))
            for tap in f.loop(taps):
                largest.value = maximum(largest.value, by_tap.get(channel * taps + tap))
            for copy in f.loop(copies):
                balance.set(copy * depth + channel, largest.value)

    def pack_taps(self, panels: Panels, pitch: int, balance: View | None = None) -> None:
        """Packs each tap by itself, so many rows of k apart."""
        for tap in self.args.f.loop(self._taps):
            given = Original(self._view[tap], self._taps == 1, self._header(0), balance=balance)
            pack_matrix(self._with_zero_point(panels), self.count, tap * pitch, self._depth, given, self.first)

    def pack_windows(self, panels: Panels, balance: View | None) -> None:
        """Packs the taps with no gap between them."""
        lanes = panels.format.arithmetic.lanes
        for column in self.args.f.loop(0, self.count, lanes):
            vector = Columns(column, self.count - column, 1, lanes)
            like = Original(self._view, header=self._header(self.first + column), balance=balance)
            row = partial(self._row, column, lanes)
            pack_computed(self._with_zero_point(panels), vector, 0, self._taps * self._depth, row, like)

    def _row(self, column: Int, lanes: int, k: Int) -> Value:
        return self._view.at(k // self._depth, k % self._depth, self.first + column).load(lanes, self.count - column)

    def _with_zero_point(self, panels: Panels) -> Panels:
        return replace(panels, zero_point=Constants().zero_point(self.args, "weights"))

    def _header(self, column: Int) -> Callable[[str, Int], View]:
        return lambda field, _: self.args.view(f"weights_{field}").at(column)
