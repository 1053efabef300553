"""Direct convolution: for each group, one product of the windows with the weights.

The unit of work is a patch of consecutive pixels of one image, by a block of the output channels of one group. Where
src is read in place, neighbouring units share their weights. Where it is staged, they share the staged patch. A task is
one slice of a unit, and a thread runs its slices of a unit as one.
"""

import math
from dataclasses import replace

from kernelgen.config import Conv2d
from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import common_factor
from kernelgen.lang import CACHE_LINE, Int, Value, View, ceil_div, equal, maximum, minimum, round_up
from kernelgen.lang.tiles import borrowed
from kernelgen.ops.conv.base import Convolution
from kernelgen.ops.conv.images import Image
from kernelgen.ops.conv.packing import GroupWeights
from kernelgen.ops.conv.patches import Grid, Patch, Patches, StagedAxis, StagedPatch
from kernelgen.ops.conv.unrolled import UnrolledPatch, UnrolledWindows
from kernelgen.ops.conv.windows import PatchWindows
from kernelgen.ops.product import Destination, Matrix, Panels, Product, Region, Rows, Staging, Weights, whole_tiles
from kernelgen.ops.program import Arguments, CallPlan, Stretch
from kernelgen.schedules import conv_direct
from kernelgen.schedules.conv_direct import DirectSchedule
from kernelgen.schedules.conv_geometry import axes, is_pointwise, typical
from kernelgen.schedules.product import Factors


class Direct(Convolution[DirectSchedule]):
    def __init__(self, config: Conv2d, target: Target, schedule: DirectSchedule, factors: Factors) -> None:
        blocking = conv_direct.blocking(config, factors, schedule)
        self.patch = conv_direct.patch(config, target, factors, schedule)
        self.typical_patch = [typical(config, size) for size in self.patch]
        self.columns = config.out_channels // config.groups
        self.k = factors.k or 0
        self.tap = factors.skippable or 0  # the rows of k from one tap to the next
        super().__init__(config, target, schedule, factors.arithmetic.lanes, self.columns)
        self.joined = self.taps if schedule.gathers else 1  # the taps of a staged row
        self.stretch = self.joined * self.depth
        self.multiplies = factors.arithmetic.rounded_type
        self.blocks = ceil_div(self.columns, schedule.block)
        self.stages_src = conv_direct.stages(config, factors, schedule)
        self.is_matrix = is_pointwise(config) and (self.stages_src or config.layout not in CHANNEL_BLOCKS)
        pixels = math.prod(self.typical_patch)
        is_tiny = self.is_matrix and isinstance(self.patch[1], int) and pixels <= 2 * schedule.rows
        self.product = Product(factors, blocking, pixels, (pixels, pixels) if is_tiny else (2**31, 2**31))
        self.slice_pixels = pixels if is_tiny else schedule.rows
        self.packed_format, self.group_bytes = self._format()
        self._balance_offset = self.constants.bytes + config.groups * self.group_bytes
        balance_bytes = 4 * config.groups * self.stretch if factors.balances else 0
        self.packed_bytes = self._balance_offset + round_up(balance_bytes, CACHE_LINE)
        self.output = replace(
            self.output, tile=blocking.vectors * factors.arithmetic.columns, in_memory=self.product.on_amx
        )
        self.destination = Destination(self.output, factors, blocking, blocking.block_k < self.k, False, self.large_dst)
        src = config.src.model_copy(update={"transposed": config.layout == "nchw"})
        self.staging = Staging(replace(factors, k=self.depth, src=src))
        begins_block = config.groups == 1 or self.depth % CHANNEL_BLOCKS.get(config.layout, 1) == 0
        self.rests = [self.depth] if begins_block else None

    def _format(self) -> tuple[str, int]:
        """Returns the name of the packed weights' format, and the bytes of one group's weights."""
        return self.product.format.name, self.product.format.size(self.k, self.columns)

    def _panels(self, packed: Value, group: Int) -> Panels:
        return Panels(self.product.format, packed + (self.constants.bytes + group * self.group_bytes), self.k)

    def _weights(self, args: Arguments, group: Int) -> Weights:
        zero_point = self.constants.zero_point(args, "weights") if self.product.factors.zero_point else None
        return replace(self._panels(args.packed, group), zero_point=zero_point)

    def _balance(self, packed: Value, group: Int) -> View | None:
        """Returns the balance of a staged row's elements, if they have one."""
        if not self.product.factors.balances:
            return None
        return View(packed + self._balance_offset, F32).at(group * self.stretch)

    def pack(self, args: Arguments, packed: Value) -> None:
        self.constants.pack(args, packed)
        for group in args.f.loop(self.config.groups):
            weights = GroupWeights(args, self.config, group * self.columns, self.columns)
            panels = self._panels(packed, group)
            balance = self._balance(packed, group)
            if balance:  # the panels' place is still free
                weights.find_balance(balance, panels.pointer, self.target.lanes, self.joined)
            if self.schedule.gathers:
                weights.pack_windows(panels, balance)
            else:
                weights.pack_taps(panels, self.tap, balance)

    def _patches(self, args: Arguments) -> Patches:
        height, width = map(args.evaluate, self.patch)
        return Patches(*self.axes(args), height, width, self.slice_pixels)

    def _staged(self, patches: Patches) -> StagedPatch:
        y = StagedAxis.of(patches.y, patches.height, self.typical_patch[0])
        x = StagedAxis.of(patches.x, patches.width, self.typical_patch[1])
        pitch = self.staging.row_bytes(self.depth) // self.staging.dtype.bytes
        assert isinstance(pitch, int)
        if self.product.on_amx and not self.is_matrix:
            y = replace(y, by_tap=y.axis.stride > 1 or y.by_tap)
            return UnrolledPatch(self.staging, y, replace(x, by_tap=True), pitch, self.rests)
        # With no gaps between pixels, a row of the window is one run.
        is_dense = patches.x.kernel > 1 and not self.staging.has_notes
        return StagedPatch(self.staging, y, x, self.tap if is_dense else pitch, self.rests)

    def _staged_bytes(self, patches: Patches) -> Int:
        """Pixels that are rounded from a layout of blocks pass through floats, which lie behind the patch."""
        needs_floats = self.product.factors.scales_spans and self.config.layout in CHANNEL_BLOCKS
        floats = self.target.lanes * (4 * self.depth + 2 * CACHE_LINE) if needs_floats else 0
        return self._staged(patches).bytes + floats

    def _sums_bytes(self, patches: Patches) -> Int:
        return self.destination.scratch_bytes(round_up(patches.height * patches.width, self.schedule.rows))

    def plan(self, args: Arguments) -> CallPlan:
        patches = self._patches(args)
        pixels = patches.y.outputs * patches.x.outputs
        cycles = self.product.cycles(pixels, self.columns, self.k) + self.output.cycles(pixels, self.columns)
        scratch = self.product.scratch_bytes + self._sums_bytes(patches)
        if self.stages_src:
            scratch += self._staged_bytes(patches)
        return CallPlan(self.batch(args) * self.config.groups * cycles, thread_bytes=scratch)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return self.batch(args) * self._patches(args).slices * (self.config.groups * self.blocks)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        patches = self._patches(args)
        blocks = max(self.blocks, 1)
        sums = local + self.product.scratch_bytes
        staged = sums + self._sums_bytes(patches)
        all_blocks = blocks * self.config.groups
        with borrowed(f, self.product.on_amx):
            for piece in patches.pieces(begin, end, all_blocks if self.stages_src else 1):
                image, index = piece.outer, piece.inner
                if not self.stages_src:
                    images = maximum(self.batch(args), 1)
                    image, index = piece.outer % images, piece.outer // images
                group = index // blocks
                left = index % blocks * self.schedule.block if blocks > 1 else 0
                if self.stages_src:
                    for _ in f.when(begin.eq(piece.task) | equal(left, 0)):
                        args.call(self._stage, image, piece.band, group, staged)
                args.call(self._multiply, image, piece, group, left, local, sums, staged)

    def _stage(self, args: Arguments, image: Value, number: Value, group: Value, staged: Value) -> None:
        patches, src = self._patches(args), self.image(args, "src", image)
        zero_point = self.constants.zero_point(args, "src")
        patch = self._staged(patches)
        patch = replace(patch, balance=self._balance(args.packed, group), floats=staged + patch.bytes)
        patch.stage(src, group * self.depth, self.depth, patches[number], staged, zero_point)

    def _multiply(
        self,
        args: Arguments,
        image: Value,
        piece: Stretch,
        group: Value,
        left: Value,
        scratch: Value,
        sums: Value,
        staged: Value,
    ) -> None:
        patches = self._patches(args)
        zero_point = self.constants.zero_point(args, "src")
        part = patches.part(piece)
        width = patches.x.outputs
        across = (left, minimum(left + self.schedule.block, self.columns)) if self.blocks > 1 else (0, self.columns)
        region = Region(part.top * width + part.left, (part.bottom - 1) * width + part.right, *across)
        weights = self._weights(args, group)
        with self.destination.sink(args, image, region, sums, group * self.columns) as sink:
            rows = self._rows(patches, patches[piece.band], part, self.image(args, "src", image), group, staged)
            self.product.multiply(rows, weights, region, sink, self.k, src_zero_point=zero_point, scratch=scratch)

    def _rows(self, patches: Patches, patch: Patch, part: Patch, src: Image, group: Value, scratch: Value) -> Rows:
        """Returns the windows of a part of a patch. If src is staged, the whole patch is."""
        notes = self.staging.notes(self.depth).offset
        in_taps = self.product.blocking.block_k < self.tap
        length = round_up(self.depth, self.product.factors.step)
        staged = self._staged(patches) if self.stages_src else None
        if isinstance(staged, UnrolledPatch):
            by_number = staged.pixels(scratch, patch).at(0, 0, -patch.top * patches.x.outputs - patch.left)
            return UnrolledWindows(staged, by_number, self.tap, length, in_taps, notes)
        grid = staged.grid(scratch, patch) if staged else Grid.in_place(src, group * self.depth, patches.y, patches.x)
        if not self.is_matrix:
            words = self.k // self.product.factors.arithmetic.depth
            splits_blocks = in_taps and self.taps > 1 and self.tap % conv_direct.CHUNK_UNIT != 0
            rests = None if splits_blocks else self.rests
            return PatchWindows(patches, part, grid, self.tap, length, words, in_taps, rests, notes)
        pixels, width = patches.x.outputs, patches.width
        cut = self.product.cut(None, common_factor(axes(self.config)[1].outputs))
        if isinstance(pixels, int) and isinstance(width, int) and not self.product.on_amx:
            cut = whole_tiles({width, pixels % width})
        is_dense = not self.stages_src and (self.config.layout, self.config.groups) == ("nhwc", 1)
        streams = is_dense and self.large_src and self.blocks <= 2
        return Matrix(grid.image.view(grid.channel).at(grid.origin), cut, notes, streams)
