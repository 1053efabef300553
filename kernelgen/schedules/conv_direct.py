"""Schedules for direct convolution."""

import math
from dataclasses import dataclass, replace

from kernelgen.config import Conv2d
from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.config.precision import Precision
from kernelgen.config.product import LONGEST_EXACT
from kernelgen.hardware.dtypes import DTYPES, F32
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size, ceil_div, evenly, larger, round_up, smaller
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import TILE_ROWS, Arithmetic, repays_tiles
from kernelgen.schedules.conv_geometry import (
    axes,
    batch,
    fitting,
    group_shape,
    is_crowded,
    is_pointwise,
    typical,
    with_weights,
)
from kernelgen.schedules.conv_rounding import by_taps, fold_cycles, staging_cycles, word_cost
from kernelgen.schedules.fields import remark
from kernelgen.schedules.product import Blocking, Factors, outgrows_s32

CHUNK_UNIT = 16  # chunks of input channels hold whole blocks of every layout
PATCH_PIXELS = 256
FEWEST_PIXELS = 64  # a patch must pay for decoding the weights, and for reading all of them from beyond L2
FEWEST_TASKS = 32  # so that one task more on a thread is a small part of its time
EDGE_SHARE = 4  # patches hold whole rows if tiles of single pixels at their edges would take a quarter of the time
DOT_ROWS = 6  # of a tile of dot products, each of which takes a general register
GATHERED_DEPTH, GATHERED_WINDOW = 64, 2048  # windows may be gathered if they have fewer channels, and elements
GATHER_CYCLES = 6  # to find a window


@dataclass(frozen=True)
class DirectSchedule:
    rows: int  # of the register tile
    vectors: int
    block: int  # output channels in a task
    chunk: int  # the weights of a block for so many input channels stay in L2
    unroll: int
    prefetch: bool
    algorithm: str = "direct"
    pixels: int = PATCH_PIXELS  # the most in a patch
    tasks: int = FEWEST_TASKS  # an image is cut into about so many, or more
    dots: bool = False  # vectors run along k, and `vectors` counts a tile's output channels
    gathers: bool = False  # each window is copied into one row
    precision: Precision = "highest"  # the level whose arithmetic it uses, which may be finer than the config's
    height: int = remark(0)  # of a patch, at the typical sizes
    width: int = remark(0)
    reason: str = remark("")


def _rounded(config: Conv2d, target: Target) -> Arithmetic | None:
    """The arithmetic of the config's level, if that is narrower than the one that is exact."""
    arithmetic = Arithmetic.rounded(config.precision, target)
    exact = Arithmetic.of(config.src, config.weights, target)
    return arithmetic if arithmetic and arithmetic.a.bits < exact.a.bits else None


def factors(config: Conv2d, target: Target, arithmetic: Arithmetic | None = None, gathers: bool = False) -> Factors:
    """k runs over the taps of the window, and within each over the channels. A gathered window counts as one tap."""
    depth, columns = group_shape(config)
    taps = config.kernel[0] * config.kernel[1]
    if gathers:
        taps, depth = 1, taps * depth
    tiles = repays_tiles(config.src, depth, columns)
    arithmetic = (
        arithmetic or _rounded(config, target) or Arithmetic.of(config.src, config.weights, target, tiles=tiles)
    )
    arithmetic = arithmetic.on_tiles(target, depth)
    is_long = outgrows_s32(config, taps * depth)
    if is_long:
        arithmetic = Arithmetic.halfwords(target)
    return replace(by_taps(arithmetic, config.src, config.weights, taps, depth, columns), is_long=is_long)


def dot_factors(config: Conv2d, target: Target) -> Factors:
    return factors(config, target, Arithmetic(target.lanes, instruction="along_k"))


def stages(config: Conv2d, product: Factors, schedule: DirectSchedule) -> bool:
    """True if each patch of src is first copied to scratch, channels last and in the instruction's type."""
    arithmetic = product.arithmetic
    depth, _ = group_shape(config)
    block = CHANNEL_BLOCKS.get(config.layout, 0)
    if DTYPES[config.src.dtype] != arithmetic.a or product.row_sums or schedule.gathers:
        return True
    if arithmetic.instruction == "tiles" and not is_pointwise(config):
        return True
    if product.step > 1 and (config.layout == "nchw" or depth % product.step or block % product.step):
        return True
    return is_crowded(config) and config.groups >= 4 and config.dilation == (1, 1) and not is_pointwise(config)


def blocking(config: Conv2d, product: Factors, schedule: DirectSchedule) -> Blocking:
    """A block of k holds as many weights as a chunk has. It is whole taps, or a part of one."""
    taps = config.kernel[0] * config.kernel[1]
    tap = product.skippable or 1
    unit = product.span or max(CHUNK_UNIT, product.step)
    most = taps * round_up(schedule.chunk, product.span or product.step)
    block_k = tap * evenly(taps, most // tap) if most >= tap else evenly(tap, most, unit)
    if schedule.gathers:
        block_k = tap
    return Blocking(schedule.rows, schedule.vectors, block_k, schedule.block, schedule.unroll, schedule.prefetch)


def patch(config: Conv2d, target: Target, product: Factors, schedule: DirectSchedule) -> tuple[Size, Size]:
    """Returns the output rows and columns of a task: whole rows, or a part of one."""
    y, x = axes(config)
    rows = schedule.rows
    depth, columns = group_shape(config)
    fewest, most = 4 * rows, schedule.pixels
    pixel_bytes = 0
    if stages(config, product, schedule):
        pixel_bytes = round_up(depth, 1 if schedule.gathers else product.step) * product.arithmetic.a.bytes
    if columns >= 4 * schedule.block:  # threads can share a small image by its columns, and read the weights once
        fewest = max(fewest, FEWEST_PIXELS)
    if pixel_bytes:
        each = pixel_bytes * math.prod(a.kernel if schedule.gathers else min(a.stride, a.kernel) for a in (y, x))
        fewest, most = max(fewest, FEWEST_PIXELS), min(most, target.l2 // 4 // each)
    # Patches are small enough to share among threads, but each must pay for fetching chunks of weights anew.
    blocks = larger(batch(config) * (config.groups * ceil_div(columns, schedule.block)), 1)
    patches = 1 if depth > schedule.chunk else ceil_div(schedule.tasks, blocks)
    wanted = larger(smaller(ceil_div(y.outputs * x.outputs, patches), most), fewest)
    across = larger(x.outputs, 1)
    edges = ceil_div(x.padding + max(x.overhang, 0), x.stride)  # the outputs of a row that lack some taps
    if edges * rows * EDGE_SHARE > typical(config, across) and typical(config, y.outputs) > 1:
        wanted = larger(wanted, smaller(across, edges * rows * EDGE_SHARE))

    def cut(limit: int) -> tuple[Size, Size]:
        pixels = smaller(wanted, limit)
        whole_rows = pixels // across
        # The pixels along a padded edge have tiles of their own, which only a patch of several rows can fill.
        height = evenly(y.outputs, larger(whole_rows, smaller(whole_rows * rows, rows) if x.padded else 1))
        return height, smaller(evenly(across, pixels, rows) + smaller(whole_rows, 1) * across, across)

    is_unrolled = schedule.gathers or product.arithmetic.instruction == "tiles"
    return fitting(config, target, pixel_bytes, cut, unrolled=is_unrolled)


def candidates(config: Conv2d, target: Target) -> list[DirectSchedule]:
    schedules = _products(config, target, gathers=False)
    rivals = _products(config, target, gathers=True)[:3] if _may_gather(config, target) else _dots(config, target)
    is_quicker = rivals and image_cycles(config, target, rivals[0]) < image_cycles(config, target, schedules[0])
    return [*rivals, *schedules] if is_quicker else [*schedules, *rivals[:1]]


def with_remarks(config: Conv2d, target: Target, schedule: DirectSchedule) -> DirectSchedule:
    product = factors(config, target, gathers=schedule.gathers)
    height, width = (typical(config, size) for size in patch(config, target, product, schedule))
    return replace(schedule, height=height, width=width)


def _may_gather(config: Conv2d, target: Target) -> bool:
    """True if a tap may be too short for the instruction's words, tiles or spans."""
    depth, _ = group_shape(config)
    window = config.kernel[0] * config.kernel[1] * depth
    is_short = 0 < depth < min(GATHERED_DEPTH, window) and window <= GATHERED_WINDOW
    return is_short and config.layout == "nhwc" and factors(config, target).arithmetic.depth > 1


def _products(config: Conv2d, target: Target, gathers: bool) -> list[DirectSchedule]:
    y, x = axes(config)
    product = factors(config, target, gathers=gathers)
    arithmetic = product.arithmetic
    pixels = y.outputs * x.outputs
    shapes = tile.shapes(arithmetic, target, None, config.out_channels // config.groups)[:3]
    shapes = [(min(rows, max(pixels, 1)) if isinstance(pixels, int) else rows, vectors) for rows, vectors in shapes]
    if arithmetic.instruction == "tiles":
        shapes = [arithmetic.tile]
    first, *others = (_direct(config, target, product, rows, vectors) for rows, vectors in shapes)
    best = replace(first, unroll=tile.unroll(target))
    width = first.vectors * arithmetic.lanes
    if width >= 64 and typical(config, batch(config) * pixels) <= PATCH_PIXELS:
        best = replace(best, block=width)  # threads share a small image by its channels
    # Unrolled, a tile of one vector gets new registers for its sums from LLVM, which then spills one.
    leading = [best, first] if first.vectors > 1 else [replace(best, unroll=1), best]
    schedules = [
        *leading,
        *others,
        replace(best, pixels=4 * PATCH_PIXELS, tasks=4),
        replace(best, pixels=PATCH_PIXELS // 4),
        replace(best, block=width),
        *(_direct(config, target, product, first.rows, first.vectors, share) for share in (8, 2)),
        replace(first, unroll=2),
        replace(first, prefetch=not first.prefetch),
    ]
    return [replace(each, gathers=gathers, precision=config.precision) for each in schedules]


def _direct(
    config: Conv2d, target: Target, product: Factors, rows: int, vectors: int, share: int = 4
) -> DirectSchedule:
    """A block of weights takes one `share` of L2. The next block, src and dst need the rest."""
    taps = config.kernel[0] * config.kernel[1]
    arithmetic = product.arithmetic
    width = vectors * arithmetic.lanes
    room = target.l2 // share // arithmetic.b.bytes
    depth, columns = group_shape(config)
    block_k = room * 5 // 4 // width
    if product.is_long:
        block_k = min(block_k, LONGEST_EXACT // 2)
    chunk = evenly(depth, block_k // taps, CHUNK_UNIT)
    block = width if depth > chunk else evenly(columns, min(room // max(taps * depth, 1), 4 * 64), width)
    return DirectSchedule(rows, vectors, block, chunk, 1, prefetch=config.out_channels * taps * depth > room)


def _dots(config: Conv2d, target: Target) -> list[DirectSchedule]:
    depth, columns = group_shape(config)
    in_f32 = factors(config, target).arithmetic.a == F32 and DTYPES[config.weights.dtype].is_float
    if not (in_f32 and config.layout == "nhwc" and depth > 0 and 0 < columns <= target.lanes // 2):
        return []
    widths = dict.fromkeys(evenly(columns, most) for most in (4, 2))
    shapes = ((min((target.registers - width - 2) // width, DOT_ROWS), width) for width in widths)
    return [DirectSchedule(rows, width, columns, depth, 1, False, dots=True) for rows, width in shapes]


def _dot_cycles(config: Conv2d, target: Target, schedule: DirectSchedule) -> float:
    """Estimates one output. A row of the window is one run if its pixels lie side by side, and else each tap is."""
    down, across = config.kernel
    depth, _ = group_shape(config)
    is_dense = config.groups == 1 and config.dilation[1] == 1
    runs, length = (down, across * depth) if is_dense else (down * across, depth)
    rows, width = schedule.rows, schedule.vectors
    step = tile.step_cycles(rows, width) / (rows * width) + 1 / (2 * width)  # rows cross cache lines
    return runs * (ceil_div(length, target.lanes) + 1) * step + target.lanes.bit_length()


def image_cycles(config: Conv2d, target: Target, schedule: DirectSchedule) -> int:
    y, x = axes(config)
    pixels = typical(config, y.outputs * x.outputs)
    if schedule.dots:
        return int(pixels * config.out_channels * _dot_cycles(config, target, schedule))
    product = factors(config, target, gathers=schedule.gathers)
    arithmetic = product.arithmetic
    depth, columns = group_shape(config)
    taps = y.kernel * x.kernel
    runs, length = (1, taps * depth) if schedule.gathers else (taps, depth)
    words = runs * round_up(length, product.step) // arithmetic.depth
    vectors = config.groups * ceil_div(columns, arithmetic.lanes)
    step = tile.step_cycles(schedule.rows, schedule.vectors) / (schedule.rows * schedule.vectors)
    if arithmetic.instruction == "tiles":
        step = 2 / TILE_ROWS  # at half their peak, with the staging
    cycles = pixels * vectors * (words * step * word_cost(arithmetic, target) + runs * fold_cycles(product, length) + 2)
    if arithmetic.rounds or _may_gather(config, target):
        cycles += pixels * config.groups * _staging_cycles(config, target, product, schedule)
    if depth > schedule.chunk:
        cycles = with_weights(cycles, 4 * words * config.out_channels, target)
    return int(cycles)


def _staging_cycles(config: Conv2d, target: Target, product: Factors, schedule: DirectSchedule) -> float:
    """Estimates the staging for one output of one group."""
    if not stages(config, product, schedule):
        return 0
    y, x = axes(config)
    depth, _ = group_shape(config)
    if schedule.gathers:
        runs, length = (y.kernel, x.kernel * depth) if config.groups == 1 else (y.kernel * x.kernel, depth)
        copies = runs * ceil_div(length * DTYPES[config.src.dtype].bytes, 4 * target.lanes)
        return GATHER_CYCLES + copies + staging_cycles(product, runs * length)
    height, width = (max(typical(config, size), 1) for size in patch(config, target, product, schedule))
    rows, columns = min(y.staged_lengths(height)), min(x.staged_lengths(width))
    if product.arithmetic.instruction == "tiles":
        columns = x.kernel * width
    return rows * columns / (height * width) * staging_cycles(product, depth)
