"""Schedules for direct and depthwise convolution."""

from dataclasses import dataclass, replace
from typing import cast

from kernelgen.config import Conv2d
from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.targets import Target

CHUNK_UNIT = 16  # chunks of input channels hold whole blocks of every layout
PATCH_PIXELS = 256
FEWEST_TASKS = 32  # so that one task more on a thread is a small part of its time
FEWEST_DEPTHWISE_TASKS = 8  # each band reads the rows at its edges again
TILE_CYCLES = 30  # to start and finish a register tile
STREAM_BYTES = 8  # a cycle, from beyond L2


@dataclass(frozen=True)
class Axis:
    size: int  # of src
    outputs: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first element

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> bool:
        """Whether any tap falls outside src."""
        return self.padding > 0 or (self.outputs - 1) * self.stride + self.reach > self.size


@dataclass(frozen=True)
class DirectSchedule:
    rows: int  # of the register tile
    vectors: int
    height: int  # of a patch of the output, which is whole rows or a part of one
    width: int
    block: int  # output channels in a task
    chunk: int  # input channels whose weights, for one block, stay in L2
    unroll: int
    prefetch: bool
    algorithm: str = "direct"
    reason: str = ""


@dataclass(frozen=True)
class DepthwiseSchedule:
    pixels: int  # of a tile
    height: int  # rows and channels in a task
    block: int
    algorithm: str = "direct"
    reason: str = ""


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def evenly(size: int, most: int, unit: int = 1) -> int:
    """The length, a multiple of `unit`, of the fewest nearly equal pieces of `size` that are about `most` or less."""
    count = ceil_div(max(size, 1), max(most // unit, 1) * unit)
    return ceil_div(max(size, 1), count * unit) * unit


def axes(config: Conv2d) -> tuple[Axis, Axis]:
    """Down and across. To a window of one pixel that visits them all, the image is one long row."""
    fields = config.shape[2:], config.out_hw, config.kernel, config.stride, config.dilation, config.padding[:2]
    y, x = (Axis(*values) for values in zip(*fields, strict=True))
    if (config.kernel, config.stride, config.padding) == ((1, 1), (1, 1), (0, 0, 0, 0)):
        return Axis(1, 1), Axis(y.size * x.size, y.size * x.size)
    return y, x


def candidates(config: Conv2d, target: Target) -> list[DirectSchedule] | list[DepthwiseSchedule]:
    depth = config.shape[1] // config.groups
    if config.groups > 1 and config.shape[1] == config.out_channels and depth and target.lanes // 2 % depth == 0:
        return _depthwise(config, target)
    height, width = cast("tuple[int, ...]", config.out_hw)
    shapes = tile.shapes(Arithmetic.floats(target), target, None, config.out_channels // config.groups)
    first, *others = (_direct(config, target, min(rows, height * width), vectors) for rows, vectors in shapes[:3])
    return [
        first,
        *others,
        *(_direct(config, target, first.rows, first.vectors, share) for share in (8, 2)),
        replace(first, unroll=2),
        replace(first, prefetch=not first.prefetch),
    ]


def _direct(config: Conv2d, target: Target, rows: int, vectors: int, share: int = 4) -> DirectSchedule:
    """A block of weights takes one `share` of L2. The next block, src and dst need the rest."""
    (y, x), panel, room = axes(config), vectors * target.lanes, target.l2 // share // 4
    depth, columns = config.shape[1] // config.groups, config.out_channels // config.groups
    taps = y.kernel * x.kernel
    chunk = evenly(depth, room * 5 // 4 // (taps * panel), CHUNK_UNIT)
    block = panel if depth > chunk else evenly(columns, min(room // max(taps * depth, 1), 4 * 64), panel)
    blocks = config.groups * ceil_div(columns, block)
    # Patches are small enough to share among threads, but each must pay for fetching chunks of weights anew.
    patches = 1 if depth > chunk else ceil_div(FEWEST_TASKS, max(blocks * (config.shape[0] or 1), 1))
    pixels = max(min(PATCH_PIXELS, ceil_div(y.outputs * x.outputs, patches)), 4 * rows)
    height = evenly(y.outputs, max(pixels // x.outputs, rows if x.padded and x.outputs <= pixels else 1))
    width = x.outputs if height > 1 else min(evenly(x.outputs, pixels, rows), x.outputs)
    prefetch = config.out_channels * taps * depth > room
    return DirectSchedule(rows, vectors, height, width, block, chunk, 1, prefetch)


def _depthwise(config: Conv2d, target: Target) -> list[DepthwiseSchedule]:
    (y, x), channels, lanes = axes(config), config.out_channels, target.lanes
    block = (
        evenly(channels, 512, lanes) if config.layout == "nhwc" else max(CHANNEL_BLOCKS.get(config.layout, 0), lanes)
    )
    bands = ceil_div(FEWEST_DEPTHWISE_TASKS, ceil_div(channels, block) * (config.shape[0] or 1))
    height = evenly(y.outputs, min(ceil_div(y.outputs, bands), target.l2 // 16 // (4 * block * x.outputs)))
    return [DepthwiseSchedule(evenly(x.outputs, most), height, block) for most in (8, target.registers // 2 - 2, 4)]


def image_cycles(config: Conv2d, target: Target, schedule: DirectSchedule | DepthwiseSchedule) -> int:
    (y, x), lanes = axes(config), target.lanes
    steps = y.kernel * x.kernel * config.shape[1] // config.groups
    if isinstance(schedule, DepthwiseSchedule):
        return y.outputs * x.outputs * ceil_div(config.out_channels, lanes) * (steps + 4)
    vectors = config.groups * ceil_div(config.out_channels // config.groups, lanes)
    step = tile.step_cycles(schedule.rows, schedule.vectors) / (schedule.rows * schedule.vectors)
    products = y.outputs * x.outputs * vectors * (steps * step + 2)
    weights = 4 * steps * config.out_channels
    return int(with_weights(products, weights, target) if steps > y.kernel * x.kernel * schedule.chunk else products)


def with_weights(cycles: float, size: int, target: Target) -> float:
    """Products whose weights, of `size` bytes, are read once. Those that L2 does not keep mostly arrive meanwhile."""
    waiting = size / STREAM_BYTES if size > target.l2 * 3 // 4 else 0
    return max(cycles, waiting) + min(cycles, waiting) / 8
