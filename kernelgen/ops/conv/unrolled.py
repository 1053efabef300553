"""Windows for AMX, whose rows must lie at one stride.

A patch is staged once for each column of the window, with its padding. So for each tap, the pixels of all the patch's
outputs follow one another, from row to row too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelgen.lang import CACHE_LINE, Function, Int, Value, View, ceil_div, clamp, maximum, minimum, round_up, select
from kernelgen.ops.conv.images import Image
from kernelgen.ops.conv.patches import Patch, StagedPatch, crossing
from kernelgen.ops.product import Run
from kernelgen.ops.product.rows import Consecutive, Cut, any_tiles


@dataclass(frozen=True)
class UnrolledPatch(StagedPatch):
    """A staged patch whose axes are the column of the window, the line and the output. `x` is always by tap."""

    @property
    def lines(self) -> Int:
        y = self.y
        return y.axis.kernel * y.outputs if y.by_tap else y.outputs - 1 + y.axis.reach

    @property
    def bytes(self) -> Int:
        elements = self.x.axis.kernel * self.lines * self.x.outputs * self.pitch + self.staging.width
        return round_up(elements * self.staging.dtype.bytes, CACHE_LINE)

    def pixels(self, scratch: Value, patch: Patch) -> View:
        width = patch.right - patch.left
        strides = self.lines * width * self.pitch, width * self.pitch, self.pitch, 1
        return View(scratch, self.staging.dtype, strides)

    def _lines(self, f: Function, patch: Patch) -> Iterator[tuple[Int, Int]]:
        """Loops over the lines that the patch reads. Yields each one's number, and its row in the image."""
        y = self.y.axis
        height = patch.bottom - patch.top
        for tap in f.loop(y.kernel if self.y.by_tap else 1):
            for i in f.loop(height if self.y.by_tap else height - 1 + y.reach):
                yield tap * self.y.outputs + i, (patch.top + i) * y.stride - y.padding + tap * y.dilation

    def stage(
        self, src: Image, channel: Int, count: Int, patch: Patch, scratch: Value, zero_point: Value | None
    ) -> None:
        f, y, x = scratch.f, self.y.axis, self.x.axis
        staged = self.pixels(scratch, patch)
        for tap in f.loop(x.kernel):  # staging may write beyond a pixel's end, so they go in the order of memory
            first, stop = (clamp(f.value(crossing(x, tap, edge)), patch.left, patch.right) for edge in (0, x.size))
            for line, row in self._lines(f, patch):
                to = staged[tap, line].at(-patch.left)
                is_inside = not y.padded or (row >= 0) & (row < y.size)
                begin, end = (select(is_inside, edge, patch.right) for edge in (first, stop))
                pixel = row * x.size + begin * x.stride - x.padding + tap * x.dilation
                self._pad(to.at(patch.left), begin - patch.left, count, zero_point)
                self._stage_line(src, channel, count, pixel, end - begin, to.at(begin), zero_point)
                self._pad(to.at(end), patch.right - end, count, zero_point)

    def _pad(self, to: View, pixels: Int, count: Int, zero_point: Value | None) -> None:
        if not (self.y.axis.padded or self.x.axis.padded):
            return
        f, staging = to.pointer.f, self.staging
        value = f.const(0, staging.dtype) if zero_point is None else zero_point.to(staging.dtype)
        for pixel in f.loop(pixels):
            for i in f.loop(0, count, staging.width):
                to.at(pixel, i).store(value.splat(staging.width))
            for k in f.loop(0, count if staging.factors.scales_spans else 0, staging.factors.span or 1):
                staging.notes(count).scale(to[pixel], k).set(0, 0.0)
            staging.complete(to.at(pixel), 1, count)


@dataclass(frozen=True)
class UnrolledWindows(Consecutive):
    """A row's number is that of its output pixel, and its k runs over the taps and within each over the channels."""

    staged: UnrolledPatch
    pixels: View  # by column of the window, line, and the row's number
    depth: int  # the rows of k from one tap to the next
    length: int  # the channels of a tap, with their padding
    blocks_in_taps: bool  # whether blocks of k can begin or end inside a tap
    notes: Int
    cut: Cut = any_tiles

    def _runs(self, f: Function, top: Int, rows: Sequence[Int], first: Int, length: Int) -> Iterator[Run]:
        depth, across, down = self.depth, self.staged.x.axis.kernel, self.staged.y.steps[1]
        for tap in f.loop(first // depth, ceil_div(first + length, depth)):
            k = tap * depth
            start = maximum(first - k, 0) if self.blocks_in_taps else 0
            stop = minimum(first + length - k, self.length) if self.blocks_in_taps else self.length
            tile = self.pixels[tap % across, tap // across * down].at(top)
            yield Run([tile[i] for i in rows], start, k + start, stop - start)
