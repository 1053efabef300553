"""The GPU matmul: a kernel for each of the schedule's tilings, and what a client must know to launch them."""

from typing import Any

from kernelgen.hardware.targets import Target
from kernelgen.lang import Module
from kernelgen.ops.gpu import matmul, warpgroups
from kernelgen.schedules.gpu import WarpgroupTiling, grid, kernels, tiling


def generate(config: Any, target: Target, schedule: Any, prefix: str) -> str:
    module = Module(target)
    for name, _, _ in kernels(config, schedule):
        tile = tiling(name, config, target)
        if isinstance(tile, WarpgroupTiling):
            warpgroups.ResidentBlock(module, f"{prefix}_{name}", config, tile).compute()
        else:
            matmul.ThreadBlock(module, f"{prefix}_{name}", config, tile).compute()
    return module.text()


def launches(config: Any, target: Target, schedule: Any, prefix: str) -> list[dict[str, Any]]:
    """Describe each kernel's launch for the manifest.

    A call takes the first launch whose least sizes and least blocks it has and whose tensor maps can describe its
    arrays, or else the last.
    """
    described = []
    for name, least_sizes, least_blocks in kernels(config, schedule):
        tile = tiling(name, config, target)
        launch = {
            "entry": f"{prefix}_{name}",
            "threads": tile.threads,
            "grid": [list(axis) for axis in grid(config, tile)],
            "least_sizes": least_sizes,
            "least_blocks": least_blocks,
        }
        if isinstance(tile, WarpgroupTiling):
            launch["shared_bytes"] = warpgroups.SharedLayout(config, tile).bytes
            launch["tensor_maps"] = warpgroups.tensor_maps(config)
            launch["resident_cluster"] = tile.cluster
        else:
            launch["shared_bytes"] = matmul.shared_bytes(config, tile)
        if target.has("sm_90a"):
            launch["starts_early"] = True
        described.append(launch)
    return described
