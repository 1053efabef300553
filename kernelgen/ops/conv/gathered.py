"""Direct convolution of so few channels that a tap would not fill a word, a tile or a span, as in a first layer.

Each output's whole window is gathered into one row, padding included, and the rows are staged as a matrix's are. So
only the end of a window is padded to a step, and a rounded window has its scales to itself.
"""

from dataclasses import replace

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Bool, Int, Value, View, minimum, round_up
from kernelgen.ops.conv.direct import Direct
from kernelgen.ops.conv.images import Image, both
from kernelgen.ops.conv.patches import Patch, Patches
from kernelgen.ops.product import Matrix, Rows, Staging, whole_tiles
from kernelgen.ops.program import Arguments
from kernelgen.schedules.conv_direct import DirectSchedule
from kernelgen.schedules.conv_geometry import ImageAxis
from kernelgen.schedules.product import Factors

TOGETHER = 8  # windows that are gathered before the first is read, since a load would wait for unaligned stores


def _lies_in(axis: ImageAxis[Int], first: Int, length: int = 1) -> Bool:
    return both(first >= 0, first + length <= axis.size)


class Gathered(Direct):
    def __init__(self, config: Conv2d, target: Target, schedule: DirectSchedule, factors: Factors) -> None:
        super().__init__(config, target, schedule, factors)
        self.staging = Staging(replace(factors, k=self.stretch))
        self.dtype = DTYPES[config.src.dtype]
        self.vector = 4 * target.lanes // self.dtype.bytes  # the elements that are copied at once
        self.pitch = round_up(self.stretch + self.vector, self.vector)  # a copy may write one vector too many
        self._windows_bytes = round_up(TOGETHER * self.pitch * self.dtype.bytes, CACHE_LINE)

    def _staged_bytes(self, patches: Patches) -> Int:
        return self._windows_bytes + patches.height * patches.width * self.staging.row_bytes(self.stretch)

    def _by_output(self, patches: Patches, patch: Patch, scratch: Value) -> View:
        """Returns the staged rows of a patch, by the number of their output in the image."""
        rows = self.staging.rows(scratch + self._windows_bytes, self.stretch)
        return rows.at(-patch.top * patches.x.outputs - patch.left)

    def _stage(self, args: Arguments, image: Value, number: Value, group: Value, staged: Value) -> None:
        f = args.f
        patches = self._patches(args)
        patch = patches[number]
        src = self.image(args, "src", image).view(group * self.depth)
        zero_point = self.constants.zero_point(args, "src")
        padding = f.const(0, self.dtype) if zero_point is None else zero_point.to(self.dtype)
        windows = View(staged, self.dtype, (self.pitch, 1))
        rows = self._by_output(patches, patch, staged)
        balance = self._balance(args.packed, group)
        for y in f.loop(patch.top, patch.bottom):
            for left in f.loop(patch.left, patch.right, TOGETHER):
                count = minimum(patch.right - left, TOGETHER)
                for i in f.loop(count):
                    self._gather(patches, src, y, left + i, padding, windows[i])
                to = rows.at(y * patches.x.outputs + left)
                self.staging.stage(windows, to, count, self.stretch, zero_point, balance)

    def _gather(self, patches: Patches, src: View, y: Int, x: Int, padding: Value, window: View) -> None:
        """Copies one output's window: a row at a time where its pixels lie side by side, and else a tap at a time."""
        f = padding.f
        down, across = patches.y, patches.x
        top = y * down.stride - down.padding
        left = x * across.stride - across.padding
        is_inside = both(_lies_in(down, top, down.reach), _lies_in(across, left, across.reach))
        is_dense = self.config.groups == 1 and across.dilation == 1
        length = across.kernel * self.depth
        for by_rows in f.branch(is_dense and is_inside):
            for i in f.loop(down.kernel, unroll=down.kernel if by_rows else 1):
                row = top + i * down.dilation
                if by_rows:
                    self._copy(src[row * across.size + left], window.at(i * length), length)
                    continue
                for j in f.loop(across.kernel):
                    column = left + j * across.dilation
                    to = window.at(i * length + j * self.depth)
                    for exists in f.branch(both(_lies_in(down, row), _lies_in(across, column))):
                        self._copy(src[row * across.size + column] if exists else padding, to, self.depth)

    def _copy(self, source: View | Value, to: View, length: int) -> None:
        """Copies elements, or repeats a number. The last vector is written whole, so copies go from left to right."""
        for i, count in to.pointer.f.pieces(0, length, self.vector):
            x = source.at(i).load(self.vector, count) if isinstance(source, View) else source.splat(self.vector)
            to.at(i).store(x)

    def _rows(self, patches: Patches, patch: Patch, part: Patch, src: Image, group: Value, scratch: Value) -> Rows:
        outputs, width = patches.x.outputs, patches.width
        cut = self.product.cut(None)
        if isinstance(outputs, int) and isinstance(width, int) and not self.product.on_amx:
            heights = range(1, self.schedule.rows + 1)
            cut = whole_tiles({lines * length for lines in heights for length in (width, outputs % width)})
        return Matrix(self._by_output(patches, patch, scratch), cut, self.staging.notes(self.stretch).offset)
