"""Schedules for Winograd convolution, ranked by a model of registers, caches and wasted tiles."""

from dataclasses import dataclass, replace

from kernelgen.config import Conv2d, Operand
from kernelgen.config.conv2d import POINTS_1D
from kernelgen.config.precision import Precision
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size, ceil_div, evenly, larger, round_up, smaller
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import COARSE_SPAN, Arithmetic
from kernelgen.schedules.conv_geometry import batch, typical, with_weights
from kernelgen.schedules.conv_rounding import by_taps, fold_cycles, staging_cycles, word_cost
from kernelgen.schedules.fields import remark
from kernelgen.schedules.product import Factors

OUTPUTS = {"winograd_2x3": 2, "winograd_4x3": 4}  # along each side of a tile
ALGORITHMS = (*OUTPUTS, *POINTS_1D)
# More points amplify rounding errors more, and a shorter span makes up for that. At `high`, these are the longest.
FINE_SPANS = {"winograd_2x3": 256, "winograd_4x3": 64, "winograd_1d_6": 256, "winograd_1d_8": 64}
BANDS = (1, 2, 3, 4, 6, 8)  # in register tiles
TILE_CYCLES = 30  # to start and finish a register tile
TRANSFORM_CYCLES = 4  # for each vector that a transform writes or reads in scratch; twice that beyond L2
GUARD_CYCLES = 2  # more in 1-D, where judging the pixels and the epilogue are a larger part
INTEGER_MARGIN = 1.2  # transformed bytes take up to 8 times their memory, and must earn it
ROUNDED_MARGIN = 1.06  # rounded tiles must earn their error, and so many short rows are slow to round
CROWDED_CYCLES = 1 / 32  # more for each weight that a tile reads from L2 while others stream into it
EXPAND_CYCLES = 9  # to transform a vector of 3×3 weights for one row of positions, where that is left to the call
EXPAND_REGISTERS = 8  # that this takes
THREADS = (1, 2, 4, 8)  # a schedule is ranked by the sum of its times on these


@dataclass(frozen=True)
class WinogradSchedule:
    algorithm: str
    rows: int  # of the register tile
    vectors: int
    band: int  # tiles of the image that are multiplied together
    unroll: int
    prefetch: bool
    chunk: int = 0  # if not 0, weights stay 3×3, and are transformed in the call for so many input channels at a time
    precision: Precision = "highest"  # the level whose arithmetic it uses, which may be finer than the config's
    reason: str = remark("")


@dataclass(frozen=True)
class ImageTiling:
    """How an algorithm cuts each of the axes that it transforms.

    In 1-D, a window that is too long for a tile falls into *segments* that begin `outputs` taps apart. So a tile's
    second segment reads the transformed inputs of the next tile, and the product sums over the segments.
    """

    axes: int
    points: int
    outputs: int
    segments: int = 1

    @classmethod
    def of(cls, config: Conv2d, algorithm: str) -> "ImageTiling":
        if algorithm in OUTPUTS:
            return cls(2, OUTPUTS[algorithm] + 2, OUTPUTS[algorithm])
        points, taps = POINTS_1D[algorithm], config.kernel[1]
        half = points // 2
        options = [cls(1, points, half, max(ceil_div(taps - 1, half), 1))]
        if taps < points:
            options.insert(0, cls(1, points, points + 1 - taps))
        return min(options, key=lambda each: each.segments / each.outputs)

    @property
    def taps(self) -> int:
        """The taps of a segment."""
        return self.points + 1 - self.outputs

    @property
    def positions(self) -> int:
        return int(self.points**self.axes)

    @property
    def span(self) -> int:
        """The pixels along an axis that a tile's results are made of."""
        return self.points + (self.segments - 1) * self.outputs


def _rounded(config: Conv2d, target: Target, algorithm: str) -> Arithmetic | None:
    """The 16-bit arithmetic for rounded tiles, if the level allows any. Bytes and bf16 are too coarse for them."""
    arithmetic = Arithmetic.rounded("high", target, tiles=False)
    span = {"highest": None, "high": FINE_SPANS.get(algorithm)}.get(config.precision, COARSE_SPAN)
    return replace(arithmetic, longest_span=span) if arithmetic and span else None


def factors(config: Conv2d, target: Target, algorithm: str) -> Factors:
    """The product at one position, whose k runs over the segments and the channels. Transformed bytes take 16 bits."""
    segments = ImageTiling.of(config, algorithm).segments
    if arithmetic := _rounded(config, target, algorithm):
        weights = Operand(dtype=config.weights.dtype)  # they are centred before they are transformed
        return by_taps(arithmetic, Operand(), weights, segments, config.channels, config.out_channels)
    arithmetic = Arithmetic.halfwords(target) if DTYPES[config.src.dtype].is_integer else Arithmetic.floats(target)
    operand = Operand().model_copy(update={"dtype": arithmetic.a.name})
    k = round_up(segments * config.channels, arithmetic.depth)
    return Factors(arithmetic, config.out_channels, k, operand, operand)


def lines(config: Conv2d, tiling: ImageTiling) -> tuple[Size, Size]:
    """Returns the lines of tiles in an image, and the tiles in a line.

    In 1-D, a line is every `dilation`-th pixel of a row. It ends with a tile of no outputs for each later segment.
    """
    height, width = config.out_hw
    if tiling.axes == 2:
        return ceil_div(height, tiling.outputs), ceil_div(width, tiling.outputs)
    dilation = config.dilation[1]
    return height * smaller(width, dilation), ceil_div(width, dilation * tiling.outputs) + tiling.segments - 1


def tiles(config: Conv2d, tiling: ImageTiling) -> Size:
    """Counts the image tiles of the whole batch, without those that end its last line and have no outputs."""
    down, across = lines(config, tiling)
    return larger(batch(config) * down * across - (tiling.segments - 1), 0)


def band(config: Conv2d, schedule: WinogradSchedule) -> Size:
    """An image of any size is cut into equal bands, as a short last one would read all the weights for little."""
    count = tiles(config, ImageTiling.of(config, schedule.algorithm))
    return evenly(count, schedule.band) if None in config.shape[2:] else schedule.band


def _typical_tiles(config: Conv2d, algorithm: str) -> int:
    return max(typical(config, tiles(config, ImageTiling.of(config, algorithm))), 1)


def _weights_bytes(config: Conv2d, tiling: ImageTiling) -> int:
    each = 4 if DTYPES[config.src.dtype].is_float and config.precision == "highest" else 2
    return each * tiling.positions * tiling.segments * config.channels * config.out_channels


def _product_cycles(config: Conv2d, target: Target, schedule: WinogradSchedule, product: Factors, count: int) -> float:
    """Estimates the products for a band of `count` tiles."""
    tiling = ImageTiling.of(config, schedule.algorithm)
    instruction = product.arithmetic
    channels = ceil_div(tiling.segments * config.channels, instruction.depth)  # in words
    columns = ceil_div(config.out_channels, instruction.lanes)
    parts = ceil_div(count, schedule.rows)
    size = tiling.points
    heights = {count // parts: parts - count % parts, count // parts + 1: count % parts}
    if schedule.chunk:
        steps = sum(down * (size * rows / tile.PER_CYCLE + EXPAND_CYCLES) for rows, down in heights.items())
        return with_weights(size * channels * columns * steps, 4 * 9 * channels * config.out_channels, target)
    weights = _weights_bytes(config, tiling)
    crowding = CROWDED_CYCLES * target.lanes if weights > target.l2 else 0
    slowness = word_cost(instruction, target)
    folds = tiling.segments * fold_cycles(product, config.channels)

    def tile_cycles(rows: int, vectors: int) -> float:
        step = tile.step_cycles(rows, vectors) * slowness + crowding * vectors
        return channels * step + rows * vectors * folds + TILE_CYCLES

    cycles = sum(
        down * across * tile_cycles(rows, vectors)
        for rows, down in heights.items()
        for vectors, across in tile.split(columns, schedule.vectors)
    )
    return with_weights(tiling.positions * cycles, weights, target)


def _band_cycles(
    config: Conv2d, target: Target, schedule: WinogradSchedule, product: Factors, count: int
) -> tuple[float, float]:
    """Estimates the input transform, and all the rest, for a band of `count` tiles."""
    instruction = product.arithmetic
    lanes = instruction.lanes
    inputs, columns = ceil_div(config.channels, lanes * instruction.depth), ceil_div(config.out_channels, lanes)
    tiling = ImageTiling.of(config, schedule.algorithm)
    each = TRANSFORM_CYCLES + (GUARD_CYCLES if tiling.axes == 1 else 0)
    scratch = 4 * tiling.positions * count * (inputs + schedule.vectors) * lanes
    transform = tiling.positions * count * each * min(max(scratch / (target.l2 / 2), 1), 2)
    forward = transform * inputs
    if instruction.rounds:  # the transform writes floats, to L1
        floats = ceil_div(config.channels, target.lanes)
        forward = tiling.positions * count * (each * floats + staging_cycles(product, config.channels))
    return forward, _product_cycles(config, target, schedule, product, count) + transform * columns


def _cycles(
    config: Conv2d, target: Target, schedule: WinogradSchedule, product: Factors, count: int
) -> dict[int, float]:
    """Estimates `count` tiles, on each number of `THREADS`."""
    size = min(schedule.band, count)
    whole, rest = divmod(count, size)
    transform, others = _band_cycles(config, target, schedule, product, size)
    last = sum(_band_cycles(config, target, schedule, product, rest)) if rest else 0
    panels = max(ceil_div(config.out_channels, schedule.vectors * target.lanes), 1)

    def on(threads: int) -> float:
        if threads == 1:
            return whole * (transform + others) + last
        tasks = ceil_div(ceil_div(count, size) * panels, threads)
        return tasks * others / panels + ceil_div(tasks, panels) * transform

    return {threads: on(threads) for threads in THREADS}


def image_cycles(config: Conv2d, target: Target, schedule: WinogradSchedule) -> int:
    margin = 1 if config.precision == "highest" else ROUNDED_MARGIN
    if DTYPES[config.src.dtype].is_integer:
        margin = INTEGER_MARGIN
    product = factors(config, target, schedule.algorithm)
    cycles = _cycles(config, target, schedule, product, _typical_tiles(config, schedule.algorithm))
    return int(margin * cycles[1]) // max(typical(config, batch(config)), 1)


def candidates(config: Conv2d, target: Target, algorithm: str) -> list[WinogradSchedule]:
    tiling = ImageTiling.of(config, algorithm)
    count = _typical_tiles(config, algorithm)
    varies = not isinstance(tiles(config, tiling), int)
    prefetch = _weights_bytes(config, tiling) > target.l2 // 2
    product = factors(config, target, algorithm)

    def cost(schedule: WinogradSchedule) -> float:
        """A narrower last panel needs code of its own, which must earn its place."""
        uneven = ceil_div(config.out_channels, target.lanes) % schedule.vectors != 0
        return sum(_cycles(config, target, schedule, product, count).values()) * (1.02 if uneven else 1)

    by_shape = []
    arithmetic = product.arithmetic
    for rows, vectors in tile.shapes(arithmetic, target, None, config.out_channels):
        bands = {evenly(count, rows * parts, unit) for parts in BANDS for unit in (1, rows)}
        if varies and count <= rows * BANDS[-1] // 2:  # a band that holds several images costs a single one nothing
            bands = {rows * BANDS[-1] // 2 // count * count}
        if not varies:
            bands = {min(size, count) for size in bands}
        schedules = [WinogradSchedule(algorithm, min(rows, b), vectors, b, 1, prefetch) for b in sorted(bands)]
        by_shape.append(sorted(schedules, key=cost))
    if algorithm == "winograd_4x3" and arithmetic.a.is_float and _weights_bytes(config, tiling) > target.l2:
        rows = (target.registers - EXPAND_REGISTERS) // tiling.points
        size = evenly(count, 16)
        chunk = target.l1 * 2 // 3 // (4 * 9 * target.lanes) // 16 * 16
        by_shape.append([WinogradSchedule(algorithm, min(rows, size), 1, size, 1, True, chunk)])
    (first, *other_bands), *other_shapes = sorted(by_shape, key=lambda schedules: cost(schedules[0]))
    schedules = [
        replace(first, unroll=1 if first.chunk else tile.unroll(target)),
        first,
        *(schedules[0] for schedules in other_shapes[:2]),
        *other_bands[:2],
        replace(first, unroll=2),
        replace(first, prefetch=not prefetch),
    ]
    return [replace(each, precision=config.precision) for each in schedules]
