"""Schedules for convolutions whose groups are so small that one vector spans one or several."""

from dataclasses import dataclass, replace

from kernelgen.config import Conv2d
from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size, ceil_div, evenly, larger, round_up, smaller
from kernelgen.schedules.conv_geometry import axes, batch, fitting, group_shape, is_crowded, typical
from kernelgen.schedules.fields import remark

FEWEST_TASKS = 8  # each patch reads the rows at its edges again
WIDEST_PATCH = 256
WIDE_IMAGE = 56  # from this width on, AVX-512 waits for memory, and short tiles are quicker
STAGED_CHANNELS = 64  # a cache line of each pixel, even in 8 bits
UNCROWDED_CHANNELS = 32
EXACT_PRODUCTS = 2**24 // 255**2  # the sum of so many products of bytes is exact in f32


@dataclass(frozen=True)
class DepthwiseSchedule:
    pixels: int  # of a tile
    block: int  # output channels in a task
    algorithm: str = "direct"
    tasks: int = FEWEST_TASKS  # an image is cut into about so many, or more
    height: int = remark(0)  # of a patch, at the typical sizes
    reason: str = remark("")


def applies(config: Conv2d, target: Target) -> bool:
    depth, outputs = group_shape(config)
    is_exact = DTYPES[config.src.dtype].is_float or config.kernel[0] * config.kernel[1] * depth <= EXACT_PRODUCTS
    is_small = depth == 1 and 0 < outputs <= 2 * target.lanes
    is_square = depth == outputs > 0 and target.lanes // 2 % depth == 0
    return config.groups > 1 and is_exact and (is_small or is_square or fills_vector(config, target))


def fills_vector(config: Conv2d, target: Target) -> bool:
    """True if each group is one vector of f32. A product would load an input for every multiply-add."""
    is_plain = config.src.dtype == "f32" and config.layout == "nhwc" and config.kernel[1] > 1
    return is_plain and config.groups > 1 and group_shape(config) == (target.lanes, target.lanes)


def stages(config: Conv2d, target: Target, block: int) -> bool:
    """True if each patch of src is first copied to scratch, channels last and in f32."""
    return _must_stage(config) or (_loses_lines(config, target) and block <= UNCROWDED_CHANNELS)


def _loses_lines(config: Conv2d, target: Target) -> bool:
    """True if a tile's cache lines leave L1 before the next vector of channels reads the rest of them."""
    return is_crowded(config) and target.lanes < 16 and config.kernel[0] > 2 * config.stride[0]


def _must_stage(config: Conv2d) -> bool:
    return config.layout == "nchw" or DTYPES[config.src.dtype].is_integer or config.shape[1] != config.out_channels


def patch(config: Conv2d, target: Target, schedule: DepthwiseSchedule) -> tuple[Size, Size]:
    """Returns the output rows and columns of a task. The columns are whole tiles."""
    y, x = axes(config)
    block = schedule.block
    is_staged = stages(config, target, block)
    room = target.l2 // 4 // (y.stride * x.stride) if is_staged else target.l2 // 16

    def cut(limit: int) -> tuple[Size, Size]:
        width = evenly(x.outputs, min(WIDEST_PATCH, limit), schedule.pixels)
        others = larger(batch(config) * ceil_div(x.outputs, width) * ceil_div(config.out_channels, block), 1)
        shared = ceil_div(y.outputs, ceil_div(schedule.tasks, others))
        return evenly(y.outputs, smaller(shared, min(room // (4 * block), limit) // width)), width

    return fitting(config, target, 4 * block if is_staged else 0, cut)


def candidates(config: Conv2d, target: Target) -> list[DepthwiseSchedule]:
    outputs = axes(config)[1].outputs
    block = max(CHANNEL_BLOCKS.get(config.layout, 0), target.lanes)
    if config.layout == "nhwc":
        block = evenly(config.out_channels, STAGED_CHANNELS if _must_stage(config) else 512, target.lanes)
    is_light = config.groups == config.channels and not _must_stage(config)
    is_streamed = target.lanes == 16 and typical(config, outputs) >= WIDE_IMAGE and is_light
    first, *others = (
        DepthwiseSchedule(evenly(typical(config, outputs), most), round_up(block, target.lanes))
        for most in ((4, 8, 14) if is_streamed else (8, target.registers // 2 - 2, 4))
    )
    if config.layout == "nhwc":
        others += [replace(first, block=evenly(config.out_channels, most, target.lanes)) for most in (32, 128, 2048)]
    schedules = [first, *others, replace(first, tasks=2)]
    if _loses_lines(config, target) and not _must_stage(config):
        schedules.insert(0, replace(first, block=UNCROWDED_CHANNELS))
    return [replace(each, height=typical(config, patch(config, target, each)[0])) for each in schedules]
