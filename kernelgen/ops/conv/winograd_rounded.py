"""Winograd whose products are of 16-bit integers, at the levels of precision that allow it.

The transforms stay in f32. Each position of each transformed tile is then rounded as a row of its own, and so are the
weights of each position. A position's error therefore follows its own size, which is small where an image is smooth.
Tiles that are not even still take the direct sum in f32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Function, Int, Value, View, minimum, round_up
from kernelgen.ops.conv.winograd import Winograd, odd_lines
from kernelgen.ops.conv.winograd_1d import Winograd1d
from kernelgen.ops.conv.winograd_2d import Winograd2d
from kernelgen.ops.product import Rows, Run, Staging
from kernelgen.ops.product.rows import Consecutive, Cut
from kernelgen.ops.program import Arguments
from kernelgen.schedules.conv_winograd import WinogradSchedule


@dataclass(frozen=True)
class SegmentRows(Consecutive):
    """The rounded tiles at one position. A row's later segments are the following tiles."""

    view: View  # by tile and channel
    segments: int
    pitch: int  # of the segments, in k
    length: int
    cut: Cut
    notes: Int

    def _runs(self, f: Function, top: Int, rows: Sequence[Int], first: Int, length: Int) -> Iterator[Run]:
        for segment in f.loop(self.segments):
            yield Run([self.view[top + segment + i] for i in rows], 0, first + segment * self.pitch, self.length)


class RoundedWinograd(Winograd):
    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule)
        positions, later = self.tiling.positions, self.tiling.segments - 1
        self.rounding = Staging(replace(self.product.factors, k=self.channels))
        row_bytes = self.rounding.row_bytes(self.channels)
        assert isinstance(row_bytes, int)
        words = odd_lines((schedule.band + later) * row_bytes // 4)
        self.input_strides = 2 * words, row_bytes // 2, 1
        self._floats_offset = 4 * positions * words

        # So many tiles wait as floats, within L1 if they can. With segments, each turn would repeat some tiles.
        depth = round_up(self.channels, CACHE_LINE // 4)
        self.waiting = schedule.band if later else min(max(target.l1 // (4 * positions * depth), 2), schedule.band)
        self._float_strides = odd_lines((self.waiting + later) * depth), depth, 1
        self.input_bytes = self._floats_offset + 4 * positions * self._float_strides[0]

    def _prepare(self, args: Arguments, first: Int, count: Int, inputs: View, local: Value, verdicts: View) -> None:
        floats = View(local + self._floats_offset, F32, self._float_strides)
        for start in args.f.loop(0, count, self.waiting):
            tiles = minimum(count - start, self.waiting)
            super()._prepare(args, first + start, tiles, floats, local, verdicts.at(start))
            args.call(self._round, tiles + (self.tiling.segments - 1), floats, inputs.at(0, start))

    def _round(self, args: Arguments, tiles: Int, floats: View, inputs: View) -> None:
        balance = self.weights.balance(args.packed)
        for tile in args.f.loop(tiles):
            given, rounded = (replace(x.at(0, tile), strides=x.strides[::2]) for x in (floats, inputs))
            self.rounding.stage(given, rounded, self.tiling.positions, self.channels, balance=balance)

    def _rows(self, tiles: View, first: Int) -> Rows:
        factors = self.product.factors
        length = round_up(self.channels, factors.step)
        notes = self.rounding.notes(self.channels).offset
        return SegmentRows(tiles, self.tiling.segments, factors.skippable or 0, length, self.cut, notes)


class RoundedWinograd1d(RoundedWinograd, Winograd1d):
    pass


class RoundedWinograd2d(RoundedWinograd, Winograd2d):
    pass
