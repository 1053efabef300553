"""Schedules for Winograd convolution."""

from dataclasses import dataclass, replace

from kernelgen.config import Conv2d
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_direct import ceil_div, evenly
from kernelgen.targets import Target

OUTPUTS = {"winograd_2x3": 2, "winograd_4x3": 4}  # along each side of a tile


@dataclass(frozen=True)
class WinogradSchedule:
    algorithm: str
    split: str  # "bands" or "stages"
    rows: int  # of the register tile
    vectors: int
    band: int  # tiles that are multiplied together
    slab: int  # bands in a stage
    unroll: int
    prefetch: bool
    reason: str = ""

    @property
    def outputs(self) -> int:
        return OUTPUTS[self.algorithm]


def image_tiles(config: Conv2d, outputs: int) -> int:
    height, width = config.out_hw
    return ceil_div(height, outputs) * ceil_div(width, outputs)


def tile_cycles(config: Conv2d, target: Target, schedule: WinogradSchedule) -> int:
    positions = (schedule.outputs + 2) ** 2
    vectors = ceil_div(config.out_channels, target.lanes)
    step = max(0.55, 8 / schedule.band)
    return int(positions * (config.shape[1] * vectors * step + 4 * (vectors + ceil_div(config.shape[1], target.lanes))))


def candidates(config: Conv2d, target: Target, algorithm: str) -> list[WinogradSchedule]:
    tiles = (config.shape[0] or 1) * image_tiles(config, OUTPUTS[algorithm])
    band = evenly(tiles, 24)
    rows, vectors = tile.shapes(Arithmetic.floats(target), target, band, config.out_channels, 8)[0]
    first = WinogradSchedule(algorithm, "stages" if tiles < 64 else "bands", rows, vectors, band, 2, 1, True)
    return [first, replace(first, split="bands" if tiles < 64 else "stages")]
