"""A *patch* is the output pixels that are computed together, and a task is a *slice* of one.

Here too is where a patch's windows lie: in src itself, or in a staged copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelgen.lang import CACHE_LINE, Function, Int, Value, View, ceil_div, known, maximum, minimum, round_up
from kernelgen.ops.conv.images import Image
from kernelgen.ops.product import Staging
from kernelgen.ops.program import Stretch, merged_tasks
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_geometry import ImageAxis
from kernelgen.schedules.product import Factors


def taps_inside(axis: ImageAxis[Int], index: Int) -> tuple[Int, Int]:
    """Returns the range of an output's taps that lie inside the image."""
    if not axis.padded:
        return 0, axis.kernel
    origin = index * axis.stride - axis.padding
    before, reach = maximum(-origin, 0), maximum(axis.size - origin, 0)
    return minimum(ceil_div(before, axis.dilation), axis.kernel), minimum(ceil_div(reach, axis.dilation), axis.kernel)


def crossing(axis: ImageAxis[Int], tap: Int, edge: Int) -> Int:
    """Returns the first output for which a tap is at or beyond that place in the image."""
    return ceil_div(maximum(edge + axis.padding - tap * axis.dilation, 0), axis.stride)


@dataclass(frozen=True)
class Patch:
    top: Int
    bottom: Int
    left: Int
    right: Int


@dataclass(frozen=True)
class Patches:
    """How an image's outputs are divided. A slice is a row of a patch, or a part of it if the image has only one."""

    y: ImageAxis[Int]
    x: ImageAxis[Int]
    height: Int
    width: Int
    slice_pixels: Int  # in an image of one row. It divides `width`, unless that is the whole row

    @property
    def across(self) -> Int:
        return ceil_div(self.x.outputs, self.width)

    @property
    def is_one_row(self) -> bool:
        return known(self.y.outputs, 1)

    @property
    def slices(self) -> Int:
        """Counts those of one image."""
        return ceil_div(self.x.outputs, self.slice_pixels) if self.is_one_row else self.y.outputs * self.across

    def pieces(self, begin: Value, end: Value, inners: int = 1) -> Iterator[Stretch]:
        """Visits tasks that are numbered by image, patch, an inner index and slice. `band` is the patch's number."""
        if self.is_one_row:
            return merged_tasks(begin, end, self.slices, ceil_div(self.width, self.slice_pixels), inners)
        return (
            piece._replace(band=piece.band * self.across + piece.inner // inners, inner=piece.inner % inners)
            for piece in merged_tasks(begin, end, self.y.outputs, self.height, self.across * inners)
        )

    def part(self, piece: Stretch) -> Patch:
        """Returns the pixels of these slices."""
        patch = self[piece.band]
        if self.is_one_row:
            left = patch.left + piece.first * self.slice_pixels
            return replace(patch, left=left, right=minimum(left + piece.length * self.slice_pixels, patch.right))
        return replace(patch, top=patch.top + piece.first, bottom=patch.top + piece.first + piece.length)

    def __getitem__(self, index: Int) -> Patch:
        def side(axis: ImageAxis[Int], size: Int, number: Int) -> tuple[Int, Int]:
            if isinstance(size, int) and isinstance(axis.outputs, int) and axis.outputs <= size:
                return 0, axis.outputs
            return number * size, minimum((number + 1) * size, axis.outputs)

        across = maximum(self.across, 1)
        return Patch(*side(self.y, self.height, index // across), *side(self.x, self.width, index % across))


@dataclass(frozen=True)
class Grid:
    """Tap (i, j) of output (y, x) is the image's pixel `origin + (y, x) · outputs + (i, j) · taps`."""

    image: Image
    channel: Int  # where the task's input channels begin in that image
    origin: Int
    outputs: tuple[Int, Int]
    taps: tuple[Int, Int]

    @classmethod
    def in_place(cls, image: Image, channel: Int, y: ImageAxis[Int], x: ImageAxis[Int]) -> "Grid":
        origin = -x.padding - y.padding * x.size
        return cls(image, channel, origin, (y.stride * x.size, x.stride), (y.dilation * x.size, x.dilation))

    def pixel(self, y: Int, x: Int) -> Int:
        """Returns the pixel of an output's first tap."""
        return self.origin + y * self.outputs[0] + x * self.outputs[1]

    def shift(self, i: Int, j: Int) -> Int:
        return i * self.taps[0] + j * self.taps[1]


@dataclass(frozen=True)
class StagedAxis:
    """One axis of a staged patch.

    It holds the image from the first tap to the last, unless strides and dilation leave so much of that unread that a
    copy for each tap is smaller. So staging never takes more time or room than there are multiplications.
    """

    axis: ImageAxis[Int]
    outputs: Int
    by_tap: bool

    @classmethod
    def of(cls, axis: ImageAxis[Int], outputs: Int, typical: int) -> "StagedAxis":
        copies, between = axis.staged_lengths(typical)
        return cls(axis, outputs, by_tap=copies < between or axis.stride > axis.kernel)

    @property
    def size(self) -> Int:
        axis, outputs = self.axis, self.outputs
        return axis.kernel * outputs if self.by_tap else minimum((outputs - 1) * axis.stride + axis.reach, axis.size)

    @property
    def steps(self) -> tuple[Int, Int]:
        """The distances from output to output, and from tap to tap."""
        return (1, self.outputs) if self.by_tap else (self.axis.stride, self.axis.dilation)

    @property
    def src_step(self) -> int:
        return self.axis.stride if self.by_tap else 1

    def origin(self, begin: Int) -> Int:
        """Returns the place that the first tap of output 0 would have, in a patch that begins with that output."""
        axis = self.axis
        return -begin if self.by_tap else -axis.padding - maximum(begin * axis.stride - axis.padding, 0)

    def pieces(self, f: Function, begin: Int, end: Int) -> Iterator[tuple[Int, Int, Int]]:
        """Loops over what these outputs read of the image. Yields a piece's staged place, place in src and length."""
        axis = self.axis
        if not self.by_tap:
            start = begin * axis.stride - axis.padding
            first, stop = maximum(start, 0), minimum(start + (end - 1 - begin) * axis.stride + axis.reach, axis.size)
            yield 0, first, maximum(stop - first, 0)
            return
        for tap in f.loop(axis.kernel):
            first, stop = maximum(begin, crossing(axis, tap, 0)), minimum(end, crossing(axis, tap, axis.size))
            place = first * axis.stride - axis.padding + tap * axis.dilation
            yield tap * self.outputs + first - begin, place, maximum(stop - first, 0)


@dataclass(frozen=True)
class StagedPatch:
    """Some channels of the pixels that a patch reads, each pixel as one staged row. Padding is not stored."""

    staging: Staging
    y: StagedAxis
    x: StagedAxis
    pitch: int  # elements from pixel to pixel
    rests: list[int] | None  # the numbers of channels that are staged at once, if those begin with a layout's block
    balance: View | None = None  # by channel, if pixels are rounded to integers
    floats: Value | None = None  # then, if src has blocks: room for a vector's lanes of pixels in f32

    @property
    def bytes(self) -> Int:
        """The size includes room for the vector that may be written beyond the last pixel."""
        elements = self.y.size * self.x.size * self.pitch + self.staging.width
        return round_up(elements * self.staging.dtype.bytes, CACHE_LINE)

    def grid(self, scratch: Value, patch: Patch) -> Grid:
        down, row = self.y.steps
        across, column = self.x.steps
        width = self.x.size
        image = Image(scratch, self.staging.dtype, "nhwc", self.pitch)
        origin = self.y.origin(patch.top) * width + self.x.origin(patch.left)
        return Grid(image, 0, origin, (down * width, across), (row * width, column))

    def stage(
        self, src: Image, channel: Int, count: Int, patch: Patch, scratch: Value, zero_point: Value | None
    ) -> None:
        f = scratch.f
        staged = View(scratch, self.staging.dtype, (self.pitch, 1))
        for top, first_row, rows in self.y.pieces(f, patch.top, patch.bottom):
            for row in f.loop(rows):
                for left, first_column, pixels in self.x.pieces(f, patch.left, patch.right):
                    pixel = (first_row + row * self.y.src_step) * self.x.axis.size + first_column
                    to = staged.at((top + row) * self.x.size + left)
                    self._stage_line(src, channel, count, pixel, pixels, to, zero_point)

    def _stage_line(
        self, src: Image, channel: Int, count: Int, pixel: Int, pixels: Int, to: View, zero_point: Value | None
    ) -> None:
        def line(first: Int) -> View:
            view = src.view(first).at(pixel)
            return replace(view, strides=(view.strides[0] * self.x.src_step, view.strides[1]))

        if self.staging.factors.scales_spans and src.block:
            self._round_line(src, channel, count, pixel, pixels, to)
            return
        if not src.block:
            self.staging.stage(line(channel), to, pixels, count, zero_point, self.balance)
            return
        for i in to.pointer.f.loop(pixels):
            for start, length in src.runs(channel, count, self.rests):
                self.staging.copy(line(channel + start)[i], to[i].at(start), length, zero_point, None)
        self.staging.complete(to, pixels, count)

    def _round_line(self, src: Image, channel: Int, count: Int, pixel: Int, pixels: Int, to: View) -> None:
        """A pixel is rounded from channels that lie together, so a few pixels at a time are first staged as floats."""
        assert self.floats is not None
        f = to.pointer.f
        factors = self.staging.factors
        lanes = f.target.lanes
        plain = Staging(Factors(Arithmetic(lanes), None, factors.k, factors.src))
        as_floats = replace(self, staging=plain, balance=None)
        room = plain.rows(self.floats, count)
        for first in f.loop(0, pixels, lanes):
            rows = minimum(pixels - first, lanes)
            as_floats._stage_line(src, channel, count, pixel + first * self.x.src_step, rows, room, None)
            self.staging.stage(room, to.at(first), rows, count, balance=self.balance)
