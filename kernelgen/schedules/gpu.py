"""Tilings of the GPU matmul, and which of them serves which sizes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelgen.config import Config, Matmul
from kernelgen.config.errors import Unsupported
from kernelgen.config.product import LONGEST_EXACT
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import ceil_div
from kernelgen.schedules.product import outgrows_s32

# For each tiling, largest first: the least m and the least number of blocks for which it is the best guess. A large
# tile is the most efficient, but only once there is about one for each of the GPU's multiprocessors.
THRESHOLDS = {"large": (65, 96), "medium": (33, 0), "small": (0, 0)}
# The same for the tilings of `sm_90a`, which come before those. For a tiling in clusters, it counts clusters.
WARPGROUP_THRESHOLDS = {"wide": (129, 48), "square": (65, 80), "short": (17, 80), "narrow": (17, 0)}
BOX_LINES = 64  # the rows or columns that the copy engine fetches at once, and the rows of a warpgroup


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
    span: int | None = None  # if an integer sum could overflow: the stretches of k whose sums are added in f32

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n * self.warps_k


@dataclass(frozen=True)
class WarpgroupTiling:
    """The tiling of a `wgmma` kernel, which has a warpgroup for each 64 rows and one more that copies."""

    m: int
    n: int
    k: int
    stages: int
    cluster: int = 1  # the blocks that take tiles below each other, and share the copies of the weights

    @property
    def threads(self) -> int:
        return 128 * (self.m // BOX_LINES + 1)


def uses_tensor_cores(config: Matmul) -> bool:
    src, weights = config.src.dtype, config.weights.dtype
    return src in ("s8", "u8") or (src == weights and src in ("bf16", "f16"))


def can_use_warpgroups(config: Matmul, target: Target) -> bool:
    """True if some call can use `wgmma`. It transposes only 16-bit elements, and the copy engine needs aligned rows."""
    src, weights = config.src, config.weights
    if not (target.has("sm_90a") and uses_tensor_cores(config)) or src.zero_point or weights.zero_point:
        return False
    size = DTYPES[src.dtype].bytes
    if size == 1 and (src.transposed or not weights.transposed):
        return False
    lines = (src, config.m if src.transposed else config.k), (weights, config.k if weights.transposed else config.n)
    return config.k != 0 and all(x.strided or length is None or length * size % 16 == 0 for x, length in lines)


def warpgroup_tiling(name: str, config: Matmul) -> WarpgroupTiling:
    """In each of these, the stages take 192 KiB of shared memory."""
    line = 128 // DTYPES[config.src.dtype].bytes
    return {
        "wide": WarpgroupTiling(128, 256, line, stages=4, cluster=2),
        "square": WarpgroupTiling(128, 128, line, stages=6),
        "short": WarpgroupTiling(64, 128, line, stages=8),
        "narrow": WarpgroupTiling(64, 64, line, stages=12),
    }[name]


def tiling(name: str, config: Matmul, target: Target) -> Tiling | WarpgroupTiling:
    """Without `wgmma`, none takes more shared memory than the 99 KiB that every supported device can give."""
    if name in WARPGROUP_THRESHOLDS:
        return warpgroup_tiling(name, config)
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
        "long": Tiling(64, 64, line, warps_m=2, warps_n=2, warps_k=1, stages=3, span=LONGEST_EXACT // line * line),
    }[name]


def grid(config: Matmul, tile: Tiling | WarpgroupTiling) -> list[tuple[Any, int]]:
    """Each size, or its name if it is known only at run time, and how much of it one block or cluster covers."""
    rows = tile.m * tile.cluster if isinstance(tile, WarpgroupTiling) else tile.m
    axes = [("batch", config.batch if config.batched else 1, 1), ("m", config.m, rows), ("n", config.n, tile.n)]
    return [(name if size is None else size, step) for name, size, step in axes]


def candidates(config: Config, target: Target) -> list[GpuSchedule]:
    matmul = _supported(config, target)
    if matmul.batch_invariant:  # one tiling sums each row in the same order whatever m is
        return [GpuSchedule(name) for name in dict.fromkeys(("medium", *THRESHOLDS))]
    guess = _reachable(matmul, target, THRESHOLDS)
    alone = list(THRESHOLDS)
    if can_use_warpgroups(matmul, target):  # the other tilings remain for few rows, and for unaligned arrays
        others = [name for name in guess if name != "large"] or ["medium"]
        guess = _reachable(matmul, target, WARPGROUP_THRESHOLDS) + others
        alone += [f"{name}+medium" for name in WARPGROUP_THRESHOLDS]
    return [GpuSchedule(tilings) for tilings in dict.fromkeys(("+".join(guess), *alone))]


def _reachable(config: Matmul, target: Target, thresholds: Mapping[str, tuple[int, int]]) -> list[str]:
    names = []
    for name, (rows, blocks) in thresholds.items():
        axes = grid(config, tiling(name, config, target))
        is_fixed = all(isinstance(size, int) for size, _ in axes)
        too_few = is_fixed and math.prod(ceil_div(size, step) for size, step in axes) < blocks
        if too_few or (config.m is not None and config.m < rows):
            continue
        names.append(name)
        if config.m is not None and (is_fixed or not blocks):  # it suits every call
            break
    return names


class GuardedTiling(NamedTuple):
    """A tiling in a module, and the least runtime sizes and blocks of a call that takes it."""

    name: str
    least_sizes: dict[str, int]
    least_blocks: int


def kernels(config: Matmul, schedule: GpuSchedule) -> list[GuardedTiling]:
    """Lists the module's kernels in the order in which a call tries them."""
    if outgrows_s32(config, config.k):
        return [GuardedTiling("long", {}, 0)]
    found = []
    if config.k is None and outgrows_s32(config, config.bounds("k")[1]):
        found.append(GuardedTiling("long", {"k": LONGEST_EXACT + 1}, 0))
    for name in schedule.tilings.split("+"):
        rows, blocks = (THRESHOLDS | WARPGROUP_THRESHOLDS)[name]
        if name in WARPGROUP_THRESHOLDS and schedule.tilings == f"{name}+medium":  # alone, it serves every size
            rows = blocks = 0
        found.append(GuardedTiling(name, {"m": rows} if config.m is None else {}, blocks))
    return found


def _supported(config: Config, target: Target) -> Matmul:
    if not isinstance(config, Matmul):
        raise Unsupported(("config", "op"), f"{target.name} has only matmul; {config.op} needs a CPU target")
    obstacles = [
        (("weights", "dtype"), "4-bit weights", DTYPES[config.weights.dtype].bits == 4),
        (("weights", "group"), "grouped scales or zero points", config.weights.group),
        (("src", "quantize"), "quantising of src", config.src.quantize),
    ]
    for loc, feature, is_used in obstacles:
        if is_used:
            raise Unsupported(("config", *loc), f"{target.name} has no {feature}; compressed weights need a CPU target")
    return config
