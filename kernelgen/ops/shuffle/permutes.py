"""The shuffle where there are few groups, or few channels in each: contiguous loads and constant shuffles.

Along the matrix's long side, the same shuffles recur at a fixed distance, called a period. The code is a loop over the
periods, followed by the few vectors of dst that lie outside whole periods, so its size depends on the short side alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from kernelgen.lang import Int, Value, View, concatenate, round_up, split
from kernelgen.ops.shuffle.base import ByPixels, cover
from kernelgen.ops.shuffle.network import Elements, LazyVector, network


@dataclass(frozen=True)
class PeriodicLoop:
    """Vectors of dst that one loop writes."""

    vectors: list[int]  # the first channel of each, in the first period
    periods: int = 1
    src_step: int = 0  # the channels from one period to the next
    dst_step: int = 0


class Permutes(ByPixels):
    def move(self, src: View, dst: View, start: Int, stop: Int, local: Value) -> None:
        f = local.f

        def periods() -> Iterator[tuple[list[int], View, View]]:
            for loop in self._loops():
                for period in f.loop(loop.periods):
                    yield loop.vectors, self.at(src, period * loop.src_step), self.at(dst, period * loop.dst_step)

        if self.shape.channels_last:
            for pixel in cover(f, start, stop, self.grain):
                for vectors, source, target in periods():
                    self._permute(vectors, source.at(0, pixel), target.at(0, pixel))
            return
        for vectors, source, target in periods():
            for pixel in cover(f, start, stop, self.grain):
                self._permute(vectors, source.at(0, pixel), target.at(0, pixel))

    def _loops(self) -> list[PeriodicLoop]:
        shape, width = self.shape, self.schedule.channels
        unit, alignment = (width, 1) if shape.channels_last else (shape.block, shape.block)
        if shape.rows <= shape.columns:  # dst interleaves the few rows of src
            starts = [0]
            periods = shape.columns // unit
            src_step, dst_step = unit, shape.rows * unit
        else:  # each of the few rows of dst takes every so many channels of src
            starts = [round_up(row * shape.rows, alignment) for row in range(shape.columns)]
            periods = max(min(((row + 1) * shape.rows - start) // unit for row, start in enumerate(starts)), 0)
            src_step, dst_step = shape.columns * unit, unit
        periodic = [start + offset for offset in range(0, dst_step, width) for start in starts]
        gaps = [(0, shape.padded)]
        if periods:
            gaps = list(zip([start + periods * dst_step for start in starts], [*starts[1:], shape.padded], strict=True))
        # Each gap is filled backwards from its end. Its vectors then have the same offset within the rows as those of
        # a period, and need only the same cheap shuffles.
        rest = [max(last - width, 0) for start, stop in gaps for last in range(stop, start, -width)]
        rest.sort(key=lambda first: first if shape.rows <= shape.columns else first % shape.rows)
        return [PeriodicLoop(periodic, periods, src_step, dst_step), PeriodicLoop(rest)]

    def _sources(self, first: int) -> Elements:
        """Returns the channels of src that make a vector of dst."""
        shape, channels = self.shape, range(first, first + self.schedule.channels)
        return [c % shape.rows * shape.columns + c // shape.rows if c < shape.channels else None for c in channels]

    @property
    def _adjacent(self) -> int:
        """How many lanes of a vector are contiguous in memory: all if it holds whole blocks, else one pixel's."""
        return self.lanes if self.schedule.channels == self.shape.block else self.schedule.channels

    def _load(self, place: View) -> Value:
        return concatenate([place.at(0, pixel).load(self._adjacent) for pixel in range(self.lanes // self._adjacent)])

    def _store(self, place: View, vector: Value) -> None:
        for pixel, part in enumerate(split(vector, self._adjacent)):
            place.at(0, pixel).store(part)

    def _windows(self, wanted: list[Elements], src: View) -> list[LazyVector]:
        """Covers the wanted channels with the fewest loads. Where two overlap, only the first offers the channel."""
        shape, width = self.shape, self.schedule.channels
        loads = []
        stop = 0
        for channel in sorted({channel for elements in wanted for channel in elements if channel is not None}):
            if channel >= stop:
                first = min(channel, shape.padded - width) if shape.channels_last else channel // width * width
                own = [c if c >= stop else None for c in range(first, first + width)]
                loads.append(LazyVector(own, partial(self._load, self.at(src, first))))
                stop = first + width
        return loads

    def _permute(self, vectors: list[int], src: View, dst: View) -> None:
        f, shape, repeats = src.pointer.f, self.shape, self.schedule.pixels
        wanted = {first: self._sources(first) for first in vectors if first < shape.channels}
        firsts = list(wanted)
        side = min(shape.rows, shape.columns)
        for index in range(0, len(firsts), side):
            together = {first: wanted[first] for first in firsts[index : index + side]}
            elements = list(together.values())
            for first, node in zip(together, network(elements, self._windows(elements, src), repeats), strict=True):
                real = [channel is not None for channel in together[first]] * repeats
                zeroed = [lane if keep else self.lanes + lane for lane, keep in enumerate(real)]
                self._store(self.at(dst, first), node.value if all(real) else node.value.shuffle(zeroed))
        for first in vectors:
            if first not in wanted:
                self._store(self.at(dst, first), f.const(0, dst.dtype, self.lanes))
