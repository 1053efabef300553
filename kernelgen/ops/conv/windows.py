"""The windows of a patch as the rows of a product.

The patch falls into *rectangles* whose pixels all have the same taps inside the image, and the rows of a register tile
are any pixels of one rectangle. So padding is neither stored nor multiplied, and narrow images fill their tiles.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from kernelgen.hardware.dtypes import S64
from kernelgen.lang import Function, Int, View, ceil_div, known, maximum, minimum, select
from kernelgen.ops.conv.patches import Grid, Patch, Patches, crossing, taps_inside
from kernelgen.ops.product import RowTile, Run
from kernelgen.ops.product.rows import Share
from kernelgen.schedules.conv_geometry import ImageAxis

SHORT_SUM = 256  # up to so many words, finding the pixels of a tile is a fair part of its time


class Side(NamedTuple):
    """A side of a rectangle: outputs along one axis, and the taps that are inside the image for all of them."""

    start: Int
    length: Int
    first_tap: Int
    end_tap: Int


def _sides(f: Function, axis: ImageAxis[Int], begin: Int, end: Int) -> Iterator[Side]:
    if not axis.padded:
        yield Side(begin, end - begin, 0, axis.kernel)
        return
    index = f.var(begin)
    for _ in f.repeat(lambda: index.value < end):
        start, stop = index.value, end
        taps = taps_inside(axis, start)
        for tap, edge in zip(taps, (0, axis.size), strict=True):  # the side ends when the tap before crosses the edge
            stop = select(tap > 0, minimum(stop, crossing(axis, tap - 1, edge)), stop)
        index.value = stop
        yield Side(start, stop - start, *taps)


def _side_lengths(axis: ImageAxis[Int], patch: Int, height: int) -> set[int]:
    """Returns every length that `_sides` gives within patches of this size, modulo a tile's height."""
    if not (isinstance(axis.size, int) and isinstance(axis.outputs, int) and isinstance(patch, int)):
        return set(range(height))
    crossings = {crossing(axis, tap, edge) for tap in range(axis.kernel) for edge in (0, axis.size)}
    cuts = sorted({0, axis.outputs, *(cut for cut in crossings if isinstance(cut, int) and cut < axis.outputs)})
    lengths = set()
    for start, stop in pairwise(cuts):
        head = min(-start % patch, stop - start)
        lengths |= {head, min(stop - start - head, patch), (stop - start - head) % patch}
    return {length % height for length in lengths}


def _heights(f: Function, pixels: Int, height: int, rests: list[int]) -> Iterator[int]:
    """Loops over the tiles of so many pixels. Whole patches leave one of the `rests`, which begin with 1.

    Only those have code, so what a part of a patch leaves may take several tiles.
    """
    for _ in f.loop(pixels // height):
        yield height
    if not rests:
        return
    left = f.var(pixels % height)
    for _ in f.repeat(lambda: left.value > 0):
        tallest: Int = 1
        for rest in rests[1:]:
            tallest = select(left.value >= rest, rest, tallest)
        left.value -= tallest
        yield from f.switch(tallest, rests)


@dataclass(frozen=True)
class PatchWindows:
    """A row's number is that of its output pixel, and its k runs over the taps and within each over the channels."""

    patches: Patches
    patch: Patch
    grid: Grid
    depth: int  # the rows of k from one tap to the next
    length: int  # the channels of a tap, with their padding
    words: int  # of a whole row
    blocks_in_taps: bool  # whether blocks of k can begin or end inside a tap
    rests: list[int] | None  # as `Image.runs` takes them
    notes: Int = 0

    def tiles(self, f: Function, top: Int, count: Int, height: int) -> Iterator[RowTile]:
        patches, patch = self.patches, self.patch
        down, across = _side_lengths(patches.y, patches.height, height), _side_lengths(patches.x, patches.width, height)
        rests = sorted({1 % height, *(a * b % height for a in down for b in across)} - {0})
        index = f.var(0)  # counts the whole tiles, which share the prefetching
        whole = maximum(count // height, 1)
        for rows in _sides(f, patches.y, patch.top, patch.bottom):
            for columns in _sides(f, patches.x, patch.left, patch.right):
                for size, places, straight in self._walk(f, rows, columns, height, rests):
                    share = Share(minimum(index.value, whole - 1), whole)
                    if size == height:
                        index.value += 1
                    in_src = partial(self._pixel, places, straight, 0, self.grid.outputs[1])
                    in_dst = partial(self._pixel, places, straight, 1, 1)
                    runs = partial(self._runs, f, rows, columns, in_src)
                    yield RowTile(size, in_dst, runs, share, consecutive=straight)

    def _walk(
        self, f: Function, rows: Side, columns: Side, height: int, rests: list[int]
    ) -> Iterator[tuple[int, View, bool]]:
        """Yields each tile's height, a table of its pixels in src and in dst, and whether they lie side by side."""
        places = View(f.stack(16 * height), S64, (2, 1))
        outputs = self.patches.x.outputs
        y, x = f.var(rows.start), f.var(columns.start)
        right = columns.start + columns.length
        has_straight = self.words <= SHORT_SUM and not (isinstance(outputs, int) and outputs < 4 * height)
        for size in _heights(f, rows.length * columns.length, height, rests):
            fits = has_straight and size == height and x.value + size <= right
            for straight in f.branch(known(self.patches.y.outputs, 1) or size == 1 or fits):
                for i in f.loop(1 if straight else size):
                    places.set((i, 0), self.grid.pixel(y.value, x.value))
                    places.set((i, 1), y.value * outputs + x.value)
                    x.value += size if straight else 1
                    wraps = x.value.eq(right)
                    y.value, x.value = select(wraps, y.value + 1, y.value), select(wraps, columns.start, x.value)
                yield size, places, straight

    @staticmethod
    def _pixel(places: View, straight: bool, side: int, step: Int, i: Int) -> Int:
        """Reads a pixel from the table at each use, to spare a register. A straight tile lists only its first."""
        return places.get(0, side) + i * step if straight else places.get(i, side)

    def _runs(
        self,
        f: Function,
        rows: Side,
        columns: Side,
        pixel: Callable[[Int], Int],
        tile: Sequence[Int],
        first: Int,
        length: Int,
    ) -> Iterator[Run]:
        grid, depth, across = self.grid, self.depth, self.patches.x.kernel
        pixels = [pixel(i) for i in tile]
        is_all = known(length, (self.patches.y.kernel * across - 1) * depth + self.length)

        def clipped(start: Int, stop: Int, origin: Int, unit: int) -> tuple[Int, Int]:
            """Clips a range of units of k, counted from `origin`, to those that reach into the block."""
            if is_all:
                return start, stop
            low, high = maximum(first - origin, 0), maximum(first + length - origin, 0)
            return maximum(start, low // unit), minimum(stop, ceil_div(high, unit))

        def at(shift: Int, channel: Int) -> list[View]:
            return [grid.image.view(grid.channel + channel).at(shift)[place] for place in pixels]

        # Where a row of the window is contiguous, it is one run.
        is_dense = (
            grid.image.layout == "nhwc" and grid.image.channels == depth == self.length and known(grid.taps[1], 1)
        )
        for i in f.loop(*clipped(rows.first_tap, rows.end_tap, 0, across * depth)):
            origin = i * (across * depth)
            if is_dense:
                start, stop = clipped(columns.first_tap * depth, columns.end_tap * depth, origin, 1)
                yield Run(at(grid.shift(i, 0), 0), start, origin + start, maximum(stop - start, 0))
                continue
            for j in f.loop(*clipped(columns.first_tap, columns.end_tap, origin, depth)):
                k = origin + j * depth
                start, stop = clipped(0, self.length, k, 1) if self.blocks_in_taps else (0, self.length)
                if not grid.image.block:
                    yield Run(at(grid.shift(i, j), 0), start, k + start, stop - start)
                    continue
                for offset, count in grid.image.runs(grid.channel + start, stop - start, self.rests):
                    yield Run(at(grid.shift(i, j), start + offset), 0, k + start + offset, count)
