"""Tilings of the GPU matmul, and which of them serves which sizes."""

import math
from dataclasses import dataclass
from typing import Any

from kernelgen.config import Config, Matmul
from kernelgen.dtypes import DTYPES
from kernelgen.errors import Unsupported
from kernelgen.targets import Target

# For each tiling, largest first: the least m and the least number of blocks for which it is the best guess. A large
# tile is the most efficient, but only once there is about one for each of the GPU's multiprocessors.
THRESHOLDS = {"large": (65, 96), "medium": (33, 0), "small": (0, 0)}


@dataclass(frozen=True)
class GpuSchedule:
    tilings: str  # their names, largest first and joined by "+". Each is a kernel; a call takes the first that suits


@dataclass(frozen=True)
class Tiling:
    """One block's tile of dst, and the steps in which it walks along k."""

    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    warps_k: int  # more than 1 where the tile is too small to share out: the warps' partial sums are added at the end
    stages: int  # the steps along k that shared memory holds, all but one of them in flight

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n * self.warps_k


def uses_tensor_cores(config: Matmul) -> bool:
    src, weights = config.src.dtype, config.weights.dtype
    return src in ("s8", "u8") or (src == weights and src in ("bf16", "f16"))


def tiling(name: str, config: Matmul, target: Target) -> Tiling:
    """None takes more than 99 KiB of shared memory, which every device from compute capability 8.0 on can give."""
    if not uses_tensor_cores(config):  # a thread has 8×8, 8×4 or 4×4 sums
        return {
            "large": Tiling(128, 128, 16, warps_m=4, warps_n=2, warps_k=1, stages=4),
            "medium": Tiling(64, 64, 32, warps_m=2, warps_n=2, warps_k=1, stages=3),
            "small": Tiling(16, 32, 128, warps_m=1, warps_n=1, warps_k=4, stages=3),
        }[name]
    line = 128 // DTYPES[config.src.dtype].bytes
    # Two large blocks should fit one multiprocessor. A 64×64 warp tile takes 128 registers for its sums and 64 for two
    # sets of fragments, which leaves none for the row and column sums that zero points need.
    depth, stages = (line, 3) if target.l1 >= 200 << 10 else (line // 2, 4)
    warps_n = 4 if config.src.zero_point or config.weights.zero_point else 2
    return {
        "large": Tiling(128, 128, depth, warps_m=2, warps_n=warps_n, warps_k=1, stages=stages),
        "medium": Tiling(64, 64, line, warps_m=2, warps_n=2, warps_k=1, stages=3),
        "small": Tiling(16, 32, 4 * line, warps_m=1, warps_n=1, warps_k=4, stages=3),
    }[name]


def grid(config: Matmul, tile: Tiling) -> list[tuple[Any, int]]:
    """Each size, or its name if it is known only at run time, and how much of it one block covers."""
    axes = [("batch", config.batch if config.batched else 1, 1), ("m", config.m, tile.m), ("n", config.n, tile.n)]
    return [(name if size is None else size, step) for name, size, step in axes]


def candidates(config: Config, target: Target) -> list[GpuSchedule]:
    matmul = _supported(config, target)
    # One tiling sums each row in the same order whatever m is.
    guess = "medium" if matmul.batch_invariant else "+".join(_reachable(matmul, target))
    return [GpuSchedule(tilings) for tilings in dict.fromkeys((guess, *THRESHOLDS))]


def _reachable(config: Matmul, target: Target) -> list[str]:
    names = []
    for name, (rows, blocks) in THRESHOLDS.items():
        axes = grid(config, tiling(name, config, target))
        is_fixed = all(isinstance(size, int) for size, _ in axes)
        too_few = is_fixed and math.prod(-(-size // step) for size, step in axes) < blocks
        if too_few or (config.m is not None and config.m < rows):
            continue
        names.append(name)
        if config.m is not None and (is_fixed or not blocks):  # it suits every call
            break
    return names


def _supported(config: Config, target: Target) -> Matmul:
    if not isinstance(config, Matmul):
        raise Unsupported(("config", "op"), f"{target.name} has only matmul; {config.op} needs a CPU target")
    obstacles = {
        ("weights", "dtype"): DTYPES[config.weights.dtype].bits == 4 and "4-bit weights",
        ("weights", "group"): config.weights.group and "grouped scales or zero points",
        ("src", "quantize"): config.src.quantize and "quantising of src",
    }
    for loc, feature in obstacles.items():
        if feature:
            raise Unsupported(("config", *loc), f"{target.name} has no {feature}; compressed weights need a CPU target")
    return config
