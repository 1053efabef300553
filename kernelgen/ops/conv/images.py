"""Images in each layout, read a vector of channels at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.dtypes import DTYPES, F32
from kernelgen.lang import Bool, Function, Int, Value, View, concatenate, minimum, prefetch, round_up, select, transpose
from kernelgen.ops.program import Arguments

PLANE_AHEAD = 256  # bytes: a vector of channels is more planes than the hardware follows


@dataclass(frozen=True)
class Window:
    """One vector of channels at every pixel. Blocks narrower than a vector make it of several parts."""

    parts: list[tuple[View, int]]  # by pixel and channel, and how many channels to read there
    lanes: int

    def at(self, pixel: Int) -> "Window":
        return Window([(view.at(pixel), count) for view, count in self.parts], self.lanes)

    def prefetch(self, pixel: Int) -> None:
        for view, _ in self.parts:
            prefetch(view.at(pixel).pointer, 2)

    def load(self, pixel: Int, inside: Bool = True) -> Value:
        """Zeros unless the pixel is `inside` the image."""
        vectors = []
        for view, count in self.parts:
            zeros = view.pointer.f.table([0.0] * self.lanes, F32)
            pointer = select(inside, view.at(pixel).pointer, zeros)
            vectors.append(View(pointer, F32).load(self.lanes // len(self.parts), count))
        return concatenate(vectors)


@dataclass(frozen=True)
class Image:
    """The arrangement of src, or of dst and the arguments like it. Pixels are numbered row by row."""

    layout: str
    channels: int
    pixels: int
    lanes: int

    @property
    def block(self) -> int:
        """Of a blocked layout, or else 0."""
        return CHANNEL_BLOCKS.get(self.layout, 0)

    @property
    def planar(self) -> bool:
        """A vector of channels takes a transposition to make."""
        return self.layout == "nchw"

    @property
    def part(self) -> int:
        """The lanes of a vector of channels that lie side by side."""
        return min(self.block or self.lanes, self.lanes)

    @property
    def strides(self) -> tuple[int, int]:
        """From pixel to pixel, and from channel to channel within a block."""
        return (1, self.pixels) if self.planar else (self.block or self.channels, 1)

    def offset(self, channel: Int) -> Int:
        if self.block:
            return channel // self.block * (self.block * self.pixels) + channel % self.block
        return channel * self.strides[1]

    def view(self, args: Arguments, name: str, image: Int, channel: Int = 0) -> View:
        """By pixel and channel, as far as that channel's block goes."""
        start = image * (round_up(self.channels, self.block or 1) * self.pixels) + self.offset(channel)
        dtype = DTYPES[args.signature[name].dtype]
        return View(args.pointer(name) + start * dtype.bytes, dtype, self.strides)

    def runs(self, f: Function, first: Int, count: Int, most: int) -> Iterator[tuple[Value, Value]]:
        """Channels that start anywhere in a block, in runs of at most `most` that stay within one."""
        done = f.var(0)
        for _ in f.repeat(lambda: done.value < count):
            start = done.value
            length = minimum(minimum(count - start, most), self.block - (start + first) % self.block)
            done.value = start + length
            yield start, length

    def sweep(self, f: Function, count: Int, rests: Iterable[int], places: Int) -> Iterator[tuple[Int, int, Int]]:
        """Every vector of `count` channels, and its length, at each of some places, in the order of memory."""
        by_pixel = self.layout == "nhwc"
        for outer in f.loop(places if by_pixel else 1):
            for channel, length in pieces(f, count, self.lanes, rests):
                for inner in f.loop(1 if by_pixel else places):
                    yield channel, length, outer if by_pixel else inner

    def window(self, args: Arguments, image: Int, channel: Int, count: int) -> Window:
        """Of src. Lanes from `count` on hold anything."""
        starts = range(0, self.lanes, self.part)
        stored = round_up(count, self.part) if self.block else count
        return Window([(self.view(args, "src", image, channel + i), stored - i) for i in starts], self.lanes)

    def staged(self, pointer: Value, first: Int) -> Window:
        """What `stage` wrote, with the pixel `first` at its start."""
        return Window([(View(pointer, F32, (self.lanes, 1)).at(-first), self.lanes)], self.lanes)

    def stage(self, args: Arguments, image: Int, channel: Int, first: Int, pixels: Int, to: Value) -> None:
        """Transposes some pixels of planar src into vectors. Up to `lanes` more vectors are overwritten."""

        def body(args: Arguments, start: Value, channels: Value, pixels: Value, to: Value) -> None:
            planes, vectors = View(start, F32, (self.pixels, 1)), View(to, F32, (self.lanes, 1))
            rows = [planes[minimum(channels - 1, i) if self.channels % self.lanes else i] for i in range(self.lanes)]
            for pixel, count in args.f.pieces(0, pixels, self.lanes):
                for row in rows:
                    prefetch(row.at(pixel).pointer + PLANE_AHEAD, 2)
                for i, vector in enumerate(transpose([row.at(pixel).load(self.lanes, count) for row in rows])):
                    vectors.at(pixel + i).store(vector)

        start = self.view(args, "src", image, channel).at(first).pointer
        args.call("stage", body, start, self.channels - channel, pixels, to)


def pieces(f: Function, count: Int, size: int, rests: Iterable[int]) -> Iterator[tuple[Int, int]]:
    """`f.pieces` from 0, for a rest that is known to be one of `rests`."""
    for start, length in f.pieces(0, count, size, rests):
        assert isinstance(length, int)
        yield start, length


def within(index: Int, size: int, lowest: int, highest: int) -> Bool:
    """Whether an index lies in `range(size)`. What its bounds settle is not tested at run time."""
    return both(lowest >= 0 or index >= 0, highest < size or index < size)


def both(a: Bool, b: Bool) -> Bool:
    if isinstance(a, bool):
        return a and b
    return (b and a) if isinstance(b, bool) else a & b
