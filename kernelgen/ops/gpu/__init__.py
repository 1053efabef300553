"""The GPU matmul: a kernel for each of the schedule's tilings, and what a client must know to launch them."""

from typing import Any

from kernelgen.lang import Module
from kernelgen.ops.gpu import matmul
from kernelgen.schedules.gpu import THRESHOLDS, grid, tiling
from kernelgen.targets import Target


def generate(config: Any, target: Target, schedule: Any, prefix: str) -> str:
    module = Module(target)
    for name in schedule.tilings.split("+"):
        matmul.define(module, f"{prefix}_{name}", config, tiling(name, config, target))
    return module.text()


def launches(config: Any, target: Target, schedule: Any, prefix: str) -> list[dict[str, Any]]:
    """For the manifest. A call takes the first launch whose least sizes and least blocks it has, or else the last."""
    described = []
    for name in schedule.tilings.split("+"):
        tile, (rows, blocks) = tiling(name, config, target), THRESHOLDS[name]
        described.append(
            {
                "entry": f"{prefix}_{name}",
                "threads": tile.threads,
                "shared_bytes": matmul.shared_bytes(config, tile),
                "grid": [list(axis) for axis in grid(config, tile)],
                "least_sizes": {"m": rows} if config.m is None else {},
                "least_blocks": blocks,
            }
        )
    return described
