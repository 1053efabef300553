"""Schedules for Winograd convolution, ranked by a model of registers, caches and wasted tiles."""

from dataclasses import dataclass, replace

from kernelgen.config import Conv2d
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size, ceil_div, evenly
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_geometry import batch, typical, with_weights
from kernelgen.schedules.fields import remark

OUTPUTS = {"winograd_2x3": 2, "winograd_4x3": 4}  # along each side of a tile
BANDS = (1, 2, 3, 4, 6, 8)  # in register tiles
TILE_CYCLES = 30  # to start and finish a register tile
TRANSFORM_CYCLES = 4  # for each vector that a transform writes or reads in scratch; twice that beyond L2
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
    reason: str = remark("")

    @property
    def outputs(self) -> int:
        return OUTPUTS[self.algorithm]

    @property
    def positions(self) -> int:
        return (self.outputs + 2) ** 2


def tiles(config: Conv2d, outputs: int) -> Size:
    """Counts the image tiles of the whole batch."""
    height, width = config.out_hw
    return batch(config) * ceil_div(height, outputs) * ceil_div(width, outputs)


def band(config: Conv2d, schedule: WinogradSchedule) -> Size:
    """An image of any size is cut into equal bands, as a short last one would read all the weights for little."""
    return evenly(tiles(config, schedule.outputs), schedule.band) if None in config.shape[2:] else schedule.band


def _typical_tiles(config: Conv2d, outputs: int) -> int:
    return max(typical(config, tiles(config, outputs)), 1)


def _weights_bytes(config: Conv2d, outputs: int) -> int:
    return 4 * (outputs + 2) ** 2 * config.shape[1] * config.out_channels


def _product_cycles(config: Conv2d, target: Target, schedule: WinogradSchedule, count: int) -> float:
    """Estimates the products for a band of `count` tiles."""
    channels = config.channels
    columns = ceil_div(config.out_channels, target.lanes)
    parts = ceil_div(count, schedule.rows)
    size = schedule.outputs + 2
    heights = {count // parts: parts - count % parts, count // parts + 1: count % parts}
    if schedule.chunk:
        steps = sum(down * (size * rows / tile.PER_CYCLE + EXPAND_CYCLES) for rows, down in heights.items())
        return with_weights(size * channels * columns * steps, 4 * 9 * channels * config.out_channels, target)
    weights = _weights_bytes(config, schedule.outputs)
    crowding = CROWDED_CYCLES * target.lanes if weights > target.l2 else 0
    cycles = sum(
        down * across * (channels * (tile.step_cycles(rows, vectors) + crowding * vectors) + TILE_CYCLES)
        for rows, down in heights.items()
        for vectors, across in tile.split(columns, schedule.vectors)
    )
    return with_weights(schedule.positions * cycles, weights, target)


def _band_cycles(config: Conv2d, target: Target, schedule: WinogradSchedule, count: int) -> tuple[float, float]:
    """Estimates the input transform, and all the rest, for a band of `count` tiles."""
    inputs, columns = ceil_div(config.shape[1], target.lanes), ceil_div(config.out_channels, target.lanes)
    scratch = 4 * schedule.positions * count * (inputs + schedule.vectors) * target.lanes
    transform = schedule.positions * count * TRANSFORM_CYCLES * min(max(scratch / (target.l2 / 2), 1), 2)
    return transform * inputs, _product_cycles(config, target, schedule, count) + transform * columns


def _cycles(config: Conv2d, target: Target, schedule: WinogradSchedule, threads: int = 1) -> float:
    count = _typical_tiles(config, schedule.outputs)
    size = min(schedule.band, count)
    whole, rest = divmod(count, size)
    transform, others = _band_cycles(config, target, schedule, size)
    if threads == 1:
        return whole * (transform + others) + (sum(_band_cycles(config, target, schedule, rest)) if rest else 0)
    panels = max(ceil_div(config.out_channels, schedule.vectors * target.lanes), 1)
    tasks = ceil_div(ceil_div(count, size) * panels, threads)
    return tasks * others / panels + ceil_div(tasks, panels) * transform


def image_cycles(config: Conv2d, target: Target, schedule: WinogradSchedule) -> int:
    return int(_cycles(config, target, schedule)) // max(typical(config, batch(config)), 1)


def candidates(config: Conv2d, target: Target, algorithm: str) -> list[WinogradSchedule]:
    outputs = OUTPUTS[algorithm]
    count = _typical_tiles(config, outputs)
    varies = not isinstance(tiles(config, outputs), int)
    prefetch = _weights_bytes(config, outputs) > target.l2 // 2

    def cost(schedule: WinogradSchedule) -> float:
        """A narrower last panel needs code of its own, which must earn its place."""
        uneven = ceil_div(config.out_channels, target.lanes) % schedule.vectors != 0
        return sum(_cycles(config, target, schedule, threads) for threads in THREADS) * (1.02 if uneven else 1)

    by_shape = []
    for rows, vectors in tile.shapes(Arithmetic.floats(target), target, None, config.out_channels):
        bands = {evenly(count, rows * parts, unit) for parts in BANDS for unit in (1, rows)}
        if varies and count <= rows * BANDS[-1] // 2:  # a band that holds several images costs a single one nothing
            bands = {rows * BANDS[-1] // 2 // count * count}
        if not varies:
            bands = {min(size, count) for size in bands}
        schedules = [WinogradSchedule(algorithm, min(rows, b), vectors, b, 1, prefetch) for b in sorted(bands)]
        by_shape.append(sorted(schedules, key=cost))
    if outputs == 4 and _weights_bytes(config, outputs) > target.l2:
        rows = (target.registers - EXPAND_REGISTERS) // (outputs + 2)
        size = evenly(count, 16)
        chunk = target.l1 * 2 // 3 // (4 * 9 * target.lanes) // 16 * 16
        by_shape.append([WinogradSchedule(algorithm, min(rows, size), 1, size, 1, True, chunk)])
    (first, *other_bands), *other_shapes = sorted(by_shape, key=lambda schedules: cost(schedules[0]))
    return [
        replace(first, unroll=1 if first.chunk else tile.unroll(target)),
        first,
        *(schedules[0] for schedules in other_shapes[:2]),
        *other_bands[:2],
        replace(first, unroll=2),
        replace(first, prefetch=not prefetch),
    ]
