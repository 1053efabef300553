"""Where the elements of an image lie in each layout. Pixels are numbered row by row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.hardware.dtypes import F32, DType
from kernelgen.lang import Bool, Function, Int, Value, View, concatenate, prefetch, round_up, select, widen
from kernelgen.ops.output import runs_within_blocks


@dataclass(frozen=True)
class Channels:
    """One vector of channels at every pixel. Blocks narrower than a vector make it of several parts."""

    parts: list[tuple[View, int]]  # by pixel and channel, and how many channels to read there
    lanes: int

    def at(self, pixel: Int) -> "Channels":
        return Channels([(view.at(pixel), count) for view, count in self.parts], self.lanes)

    def prefetch(self, pixel: Int) -> None:
        for view, _ in self.parts:
            prefetch(view.at(pixel).pointer, 2)

    def load(self, pixel: Int, inside: Bool = True) -> Value:
        """Loads a pixel as f32, or zeros if it is not `inside` the image."""
        return widen(self.elements(pixel, inside))

    def elements(self, pixel: Int, inside: Bool) -> Value:
        """Loads a pixel in its own type, or zeros if it is not `inside` the image."""
        vectors = []
        for view, count in self.parts:
            zeros = view.pointer.f.table([0.0] * self.lanes, F32)
            pointer = select(inside, view.at(pixel).pointer, zeros)
            vectors.append(View(pointer, view.dtype).load(self.lanes // len(self.parts), count))
        return concatenate(vectors)


@dataclass(frozen=True)
class Image:
    pointer: Value
    dtype: DType
    layout: str
    channels: int
    pixels: Int = 0  # not needed in nhwc

    @property
    def block(self) -> int:
        """The channels in a block of the layout, or 0 if it has no blocks."""
        return CHANNEL_BLOCKS.get(self.layout, 0)

    def view(self, channel: Int = 0) -> View:
        """Returns a view by pixel and channel, which is valid to the end of that channel's block."""
        if self.block:
            blocks = View(self.pointer, self.dtype, (self.block * self.pixels, self.block, 1))
            return blocks[channel // self.block].at(0, channel % self.block)
        strides = (1, self.pixels) if self.layout == "nchw" else (self.channels, 1)
        return View(self.pointer, self.dtype, strides).at(0, channel)

    def runs(self, first: Int, count: Int, rests: Iterable[int] | None) -> Iterator[tuple[Int, Int]]:
        """Loops over `count` channels from `first` on, in runs that each lie in one view.

        With `rests`, `first` begins a block, and what is left after the whole blocks is one of those numbers.
        """
        f = self.pointer.f
        if not self.block:
            return iter([(0, count)])
        if rests is None:
            return runs_within_blocks(f, first, count, self.block, self.block)
        return f.pieces(0, count, self.block, [rest % self.block for rest in rests])

    def vector(self, channel: Int, count: int, lanes: int) -> Channels:
        """Returns a vector of channels, in any layout but nchw. Lanes from `count` on may hold anything."""
        part = min(self.block or lanes, lanes)
        stored = round_up(count, part) if self.block else count
        return Channels([(self.view(channel + i), stored - i) for i in range(0, lanes, part)], lanes)


def sweep(f: Function, layout: str, count: Int, rest: int, lanes: int, places: Int) -> Iterator[tuple[Int, int, Int]]:
    """Loops over the vectors of `count` channels at some places, in memory order. Yields channel, length and place."""
    by_pixel = layout == "nhwc"
    for outer in f.loop(places if by_pixel else 1):
        for channel, length in f.pieces(0, count, lanes, [rest]):
            assert isinstance(length, int)
            for inner in f.loop(1 if by_pixel else places):
                yield channel, length, outer if by_pixel else inner


def within(index: Int, size: Int, lowest: int, highest: Int) -> Bool:
    """True if an index lies in `range(size)`. What its bounds settle at build time is not tested at run time."""
    fits = isinstance(highest, int) and isinstance(size, int) and highest < size
    return both(lowest >= 0 or index >= 0, fits or index < size)


def both(a: Bool, b: Bool) -> Bool:
    """Computes `a and b`, at build time where either is known."""
    if isinstance(a, bool):
        return b if a else False
    if isinstance(b, bool):
        return a if b else False
    return a & b
