"""Depthwise convolution, and other groups so small that one vector spans one or several.

Every lane has an input of its own, so this is no matrix product. A tile is one vector of output channels at some
neighbouring pixels of a row, whose taps share their loads. A task is a row of a patch by a block of channels. All
types are multiplied in f32, where the few products of bytes have an exact sum.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import DTYPES, F32, S32
from kernelgen.hardware.targets import Target
from kernelgen.lang import (
    Function,
    Int,
    Value,
    View,
    ceil_div,
    equal,
    fma,
    forget_memory,
    known,
    minimum,
    permute,
    prefetch,
    round_up,
    select,
)
from kernelgen.ops.conv.base import Convolution
from kernelgen.ops.conv.images import Channels, both, sweep
from kernelgen.ops.conv.packing import GroupWeights
from kernelgen.ops.conv.patches import Grid, Patch, Patches, StagedAxis, StagedPatch, taps_inside
from kernelgen.ops.product import Columns, Format, Panels, Staging, expand
from kernelgen.ops.product.tiles import LONG_SUM
from kernelgen.ops.program import Arguments, CallPlan, Stretch
from kernelgen.schedules import conv_depthwise, conv_geometry
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_depthwise import DepthwiseSchedule
from kernelgen.schedules.product import Factors

TILES_AHEAD = 2  # of the prefetches
UNROLLED_TAPS = 32  # the most vectors of weights for one row of the window that are written out
PARTIAL_TAPS = 512  # a window longer than `LONG_SUM` is summed so many taps at a time, and those sums are then added
INLINE_COST = 12  # an epilogue of so few instructions is repeated for each register of a tile

Spread = Callable[[Value], Value]  # from loaded inputs, to the one that each lane multiplies


class Task(NamedTuple):
    patches: Patches
    patch: Patch
    grid: Grid
    image: Int
    first: Int  # output channel
    channels: Int
    weights: Panels


class Depthwise(Convolution[DepthwiseSchedule]):
    def __init__(self, config: Conv2d, target: Target, schedule: DepthwiseSchedule) -> None:
        super().__init__(config, target, schedule, target.lanes, config.out_channels)
        self.multiplier = config.out_channels // self.channels
        self.k = self.taps * self.depth
        self.blocks = ceil_div(config.out_channels, schedule.block)
        self.stages_src = conv_depthwise.stages(config, target, schedule.block)
        src = config.src.model_copy(update={"transposed": config.layout == "nchw"})
        factors = Factors(Arithmetic.floats(target), config.out_channels, self.k, src, config.weights)
        self.format = replace(Format.of(factors), width=self.lanes)  # a tile reads one vector of channels
        self.staging = Staging(replace(factors, k=self.channels if self.multiplier == 1 else None))
        self.packed_format = self.format.name
        self.packed_bytes = self.constants.bytes + self.format.size(self.k, config.out_channels)
        self.expanded_bytes = self.format.expanded.size(self.k, schedule.block) if self.format.decodes else 0
        is_exact = DTYPES[config.src.dtype].is_integer and config.dst.dtype == "s32"
        self._total = S32 if is_exact else F32
        self.output = replace(self.output, tile=schedule.block)
        self.from_registers = self.output.takes_tiles and self.output.epilogue.cost <= INLINE_COST

    def pack(self, args: Arguments, packed: Value) -> None:
        self.constants.pack(args, packed)
        panels = Panels(self.format, packed + self.constants.bytes, self.k)
        GroupWeights(args, self.config, 0, self.config.out_channels).pack_taps(panels, self.k // self.taps)

    def _patches(self, args: Arguments) -> Patches:
        height, width = map(args.evaluate, conv_depthwise.patch(self.config, self.target, self.schedule))
        return Patches(*self.axes(args), height, width, width)

    def _staged(self, patches: Patches) -> StagedPatch:
        config, block = self.config, self.schedule.block
        height, width = conv_depthwise.patch(config, self.target, self.schedule)
        y = StagedAxis.of(patches.y, patches.height, conv_geometry.typical(config, height))
        x = StagedAxis.of(patches.x, patches.width, conv_geometry.typical(config, width))
        if self.multiplier == 1:
            return StagedPatch(self.staging, y, x, block, [self.channels])
        return StagedPatch(self.staging, y, x, round_up(ceil_div(block - 1, self.multiplier) + 1, self.lanes), None)

    def _sums_bytes(self, patches: Patches) -> Int:
        return 0 if self.from_registers else self.output.sums_bytes(patches.height * patches.width, self.schedule.block)

    def plan(self, args: Arguments) -> CallPlan:
        patches, channels = self._patches(args), self.config.out_channels
        pixels = patches.y.outputs * patches.x.outputs
        cycles = pixels * ceil_div(channels, self.lanes) * (self.k + 2) + self.output.cycles(pixels, channels)
        scratch = self.expanded_bytes + self._sums_bytes(patches)
        if self.stages_src:
            scratch += self._staged(patches).bytes
        return CallPlan(self.batch(args) * cycles, thread_bytes=scratch)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.batch(args) * self._patches(args).slices * self.blocks

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        patches, block = self._patches(args), self.schedule.block
        sums = View(local + self.expanded_bytes, self._total, (block, 1))
        staged = sums.pointer + self._sums_bytes(patches)
        for piece in patches.pieces(begin, end):
            image = piece.outer // self.blocks
            first = piece.outer % self.blocks * block
            patch = patches.part(piece)
            count = minimum(self.config.out_channels - first, block) if self.config.out_channels % block else block
            grid = Grid.in_place(self.image(args, "src", image), first, patches.y, patches.x)
            if self.stages_src:
                args.call(self._stage, image, piece, first, count, staged)
                grid = self._staged(patches).grid(staged, patch)
            weights = self._weights(args, first, count, local)
            self._convolve(args, Task(patches, patch, grid, image, first, count, weights), sums)

    def _stage(self, args: Arguments, image: Value, piece: Stretch, first: Value, count: Value, staged: Value) -> None:
        patches, src = self._patches(args), self.image(args, "src", image)
        start, stop = first // self.multiplier, ceil_div(first + count, self.multiplier)
        zero_point = self.constants.zero_point(args, "src")
        self._staged(patches).stage(src, start, stop - start, patches.part(piece), staged, zero_point)

    def _weights(self, args: Arguments, first: Int, count: Int, scratch: Value) -> Panels:
        """Returns the weights in f32. Those of another type are decoded into scratch, for the task's channels."""
        zero_point = self.constants.zero_point(args, "weights")
        panels = Panels(self.format, args.packed + self.constants.bytes, self.k, zero_point)
        if not self.format.decodes:
            return panels
        copy = Panels(self.format.expanded, scratch, self.k, left=first)
        for channel in args.f.loop(first, first + count, self.lanes):
            expand(panels, copy, Columns(channel, self.lanes, 1, self.lanes), 0, self.k)
        return copy

    def _convolve(self, args: Arguments, task: Task, sums: View) -> None:
        f, lanes = args.f, self.lanes
        patches, patch, grid, image, first, count, _ = task
        rest = self.config.out_channels % lanes
        across = patch.right - patch.left
        width = patches.x.outputs
        # An argument of dst's shape may be dst itself, and then no pixel may be stored twice.
        stores_once = any(read.broadcast == "full" for read in self.output.epilogue.reads)
        for size in self._tile_sizes(f, patches, across):
            is_exact = all(isinstance(length, int) and length % size == 0 for length in (width, patches.width))
            for y in f.loop(patch.top, patch.bottom):
                for start, length, tile in sweep(f, grid.image.layout, count, rest, lanes, ceil_div(across, size)):
                    # The last tile moves left to end with the patch, and so repeats some pixels.
                    channel = first + start
                    fresh = patch.left + tile * size
                    x = fresh if is_exact else minimum(fresh, patch.right - size)
                    self._prefetch(args, task, channel, y, x + size * TILES_AHEAD, size)
                    totals = self._tile(f, task, channel, length, y, x, size)
                    if self.from_registers:
                        stores_all = is_exact or not stores_once
                        pixels = [(y * width + x + i, stores_all or x + i >= fresh) for i in range(size)]
                        self.output.store(args, image, pixels, channel, length, [[total] for total in totals])
                        continue
                    for i, total in enumerate(totals):
                        sums.at((y - patch.top) * across + x - patch.left + i, start).store(total)
        if self.from_registers:
            return
        rows = patch.bottom - patch.top
        whole_rows = equal(across, width)
        for y in f.loop(select(whole_rows, 1, rows)):
            pixel = (patch.top + y) * width + patch.left
            run = select(whole_rows, rows * across, across)
            self.output.flush(args, image, pixel, run, first, count, sums.at(y * across))

    def _prefetch(self, args: Arguments, task: Task, channel: Int, y: Int, x: Int, size: int) -> None:
        """Prefetches a later tile's part of dst, and of the rows of src that no earlier row of outputs has read."""
        patches, grid = task.patches, task.grid
        if self.stages_src or self.config.layout != "nhwc":
            return
        if self.large_dst and self.from_registers:
            pixels = [y * patches.x.outputs + x + i for i in range(size)]
            self.output.prefetch(args, task.image, pixels, channel, 1)
        if self.large_src:
            src = grid.image.view(channel).at(grid.pixel(y, x))
            for row in range(max(patches.y.kernel - patches.y.stride, 0), patches.y.kernel):
                for i in range(size * patches.x.stride):
                    prefetch(src.at(grid.shift(row, 0) + i).pointer, 2)

    def _tile_sizes(self, f: Function, patches: Patches, across: Int) -> Iterator[int]:
        """Branches on the size of a patch's tiles, which is the one that fits its width and repeats the least."""
        most, outputs = self.schedule.pixels, patches.x.outputs
        sizes = sorted({1, ceil_div(most, 2), max(most - 1, 1), most})

        def best(across: Int) -> Int:
            chosen: Int = 1
            for size in sizes[1:]:
                cycles, so_far = (ceil_div(across, each) * (each + 1) for each in (size, chosen))
                chosen = select((across >= size) & (cycles <= so_far), size, chosen)
            return chosen

        if not (isinstance(outputs, int) and isinstance(patches.width, int)):
            return f.switch(best(across), sizes)
        widths = (min(patches.width, max(outputs, 1)), outputs % patches.width or patches.width)
        return f.switch(best(across), [size for size in sizes if any(known(best(width), size) for width in widths)])

    def _inputs(self, f: Function, task: Task, channel: Int, count: int) -> Iterator[tuple[Int, Channels, Spread]]:
        """Loops over the inputs of a group. Yields each one's number, what to load for it, and the shuffle of that."""
        lanes, multiplier, image = self.lanes, self.multiplier, task.grid.image
        first = task.grid.channel + channel // multiplier - task.first // multiplier
        if self.depth == lanes:
            for k in f.loop(self.depth, unroll=2):
                yield k, image.vector(first + k, 1, 1), partial(Value.splat, lanes=lanes)
            return
        src = image.vector(first, lanes if self.stages_src else count, lanes)
        if lanes % multiplier:
            table = View(f.table([i // multiplier for i in range(multiplier + lanes)], S32), S32)
            index = table.at(channel % multiplier).load(lanes)
            yield 0, src, lambda x: permute(x, index)
            return
        for k in range(self.depth):
            if k > 0:  # loading again is cheaper than keeping a row of pixels in registers
                forget_memory(f)
            order = [lane // multiplier - lane % self.depth + k for lane in range(lanes)]
            yield k, src, partial(Value.shuffle, lanes=order)

    def _tile(self, f: Function, task: Task, channel: Int, count: int, y: Int, x: Int, size: int) -> list[Value]:
        """Computes `count` output channels at `size` pixels, all of which exist."""
        lanes, axis, grid = self.lanes, task.patches.x, task.grid
        totals = [f.var(f.const(0, F32, lanes)) for _ in range(size)]
        is_long = self.k > LONG_SUM
        earlier = [f.var(f.const(0, F32, lanes)) for _ in totals] if is_long else []
        unrolled = 1 if self.depth == lanes else self.depth  # of a group's inputs
        together = axis.kernel if axis.kernel * unrolled <= UNROLLED_TAPS else 1
        # The products, by where they read src. Each place is loaded once, where its first pixel finds it.
        uses: dict[int, list[tuple[int, int]]] = {}
        for i in range(size):
            for tap in range(together):
                uses.setdefault(i * axis.stride + tap * axis.dilation, []).append((i, tap))
        for row in f.loop(*taps_inside(task.patches.y, y)):
            for column in f.loop(0, axis.kernel, together):
                for _ in f.when(is_long and (row * axis.kernel + column) % PARTIAL_TAPS < together):
                    for kept, total in zip(earlier, totals, strict=True):
                        kept.value += total.value
                        total.value = 0
                read = task.weights.reader(Columns(channel, lanes, 1, lanes), (row * axis.kernel + column) * self.depth)
                origin = x * axis.stride + column * axis.dilation - axis.padding
                for k, src, spread in self._inputs(f, task, channel, count):
                    factors = [factor for tap in range(together) for factor in read(tap * self.depth + k, 0)]
                    line = src.at(grid.pixel(y, x) + grid.shift(row, column))
                    for offset, ((first, first_tap), *_) in sorted(uses.items()):
                        # Only the places near the tile's ends can be beyond the image's sides.
                        inside = both(
                            offset >= axis.padding or origin + offset >= 0,
                            max(uses) - offset >= axis.overhang or origin + offset < axis.size,
                        )
                        vector = spread(line.load(first * grid.outputs[1] + grid.shift(0, first_tap), inside))
                        for i, tap in uses[offset]:
                            totals[i].value = fma(vector, factors[tap], totals[i].value)
        for kept, total in zip(earlier, totals, strict=False):
            total.value += kept.value
        return [total.value.to(self._total) for total in totals]
