"""Schedules for matmul and brgemm."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelgen.config import Brgemm, Matmul, Operand
from kernelgen.dtypes import DTYPES, F32
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import TILE_ROWS, Arithmetic
from kernelgen.targets import Target

K_UNIT = 16  # blocks of k are multiples of this, as groups are
L1_WAYS, L1_WAY_BYTES = 8, 4096
SMALLEST_TASK = 32 << 10  # bytes of weights
FEW = 4  # with so few rows or columns, dot products along k can beat the tile


@dataclass(frozen=True)
class GemmSchedule:
    method: str  # "vectors" or "tiles" (AMX) for the register tile, or "dots"
    swapped: bool  # computes the transposed product, weightsᵀ × srcᵀ
    rows: int  # of the register tile
    vectors: int
    block_k: int  # a block of weights, which stays in L2 while all rows pass it
    block_n: int
    section: int  # the rows of k that share one set of scales, zero points and sums
    in_place: bool = False  # weights are read where they lie, without packing
    unroll: int = 1
    prefetch: bool = False


@dataclass(frozen=True)
class Problem:
    """The product as it is computed, which may be the transpose of the config's."""

    m: int | None
    n: int | None
    k: int | None
    src: Operand
    weights: Operand

    @classmethod
    def of(cls, config: Matmul | Brgemm, swapped: bool) -> "Problem":
        if not swapped:
            return cls(config.m, config.n, config.k, config.src, config.weights)
        src, weights = (x.model_copy(update={"transposed": not x.transposed}) for x in (config.weights, config.src))
        return cls(config.n, config.m, config.k, src, weights)


def _ceil(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _is_plain(config: Matmul | Brgemm) -> bool:
    """Both operands are floats that need no decoding, so either can take the other's role."""
    dtypes = DTYPES[config.src.dtype], DTYPES[config.weights.dtype]
    return all(dtype.is_float and dtype.bits >= 8 for dtype in dtypes) and not config.weights.group


def _pads(config: Matmul | Brgemm) -> bool:
    return isinstance(config, Brgemm) and config.virtual_padding


def candidates(config: Matmul | Brgemm, target: Target) -> list[GemmSchedule]:
    swapped = config.dst.transposed and _is_plain(config) and not config.weights.const and not _pads(config)
    return [*_dots(config, target), *_tiled(config, target, swapped)]


def _dots(config: Matmul | Brgemm, target: Target) -> Iterator[GemmSchedule]:
    """Where a vector across n would be nearly empty, or packing would cost more than the product."""
    if (
        not isinstance(config, Matmul)
        or not _is_plain(config)
        or (config.k is not None and config.k < 2 * target.lanes)
    ):
        return
    src_along_k = not config.src.transposed or (config.m == 1 and not (config.src.strided or config.batch_invariant))
    weights_along_k = config.weights.transposed or (config.n == 1 and not config.weights.strided)
    few_columns = config.n is not None and 0 < config.n <= min(FEW, target.lanes // 2)
    few_rows = config.m is not None and 0 < config.m <= FEW and not config.weights.const
    if src_along_k and (weights_along_k or config.weights.const) and (few_columns or few_rows):
        rows = (config.n if few_columns else config.m) or 1
        yield GemmSchedule(
            "dots", few_columns, rows, 4 if rows * 5 + 2 <= target.registers else 2, 0, 16, 0, in_place=True
        )


def _tiled(config: Matmul | Brgemm, target: Target, swapped: bool) -> Iterator[GemmSchedule]:
    p = Problem.of(config, swapped)
    invariant = isinstance(config, Matmul) and config.batch_invariant
    tiles = not _pads(config) and (p.m is None or p.m >= TILE_ROWS // 2 or invariant)
    arithmetic = Arithmetic.of(p.src, p.weights, target, tiles=tiles)
    if arithmetic.instruction == "tiles":
        method, shapes = "tiles", [(2 * TILE_ROWS, 2)]
    else:
        method, shapes = "vectors", tile.shapes(arithmetic, target, p.m, p.n, _row_limit(config, p, target))
    first, *others = (_blocked(config, p, target, arithmetic, method, swapped, *shape) for shape in shapes[:3])
    yield first
    yield from others
    for share in (8, 2):
        yield _blocked(config, p, target, arithmetic, method, swapped, first.rows, first.vectors, share)
    if method == "vectors":
        yield replace(first, unroll=2 if first.unroll == 1 else 1)
    if _can_stay(p, arithmetic) and first.block_k > K_UNIT:
        yield replace(first, in_place=not first.in_place)
    if p.weights.const:
        yield replace(first, prefetch=not first.prefetch)


def _row_limit(config: Matmul | Brgemm, p: Problem, target: Target) -> int:
    """Tall tiles need rows at constant offsets, and unless src is in L1 each row is a stream that needs a way there."""
    if p.src.strided or p.k is None or _pads(config) or target.arch != "x86_64":
        return tile.VARIED_ROWS
    stride = p.k * DTYPES[p.src.dtype].bytes
    if p.m is not None and p.m * stride <= target.l1:
        return target.registers
    return L1_WAYS if stride % L1_WAY_BYTES == 0 else 2 * L1_WAYS


def _can_stay(p: Problem, arithmetic: Arithmetic) -> bool:
    """Whether the tile can read the weights as they are."""
    plain = p.weights.dtype == "f32" and arithmetic.b == F32 and not (p.weights.const or p.weights.group)
    return plain and not p.weights.transposed and p.n is not None


def _blocked(
    config: Matmul | Brgemm, p: Problem, target: Target, arithmetic: Arithmetic, method: str, swapped: bool,
    rows: int, vectors: int, share: int = 4,
) -> GemmSchedule:  # fmt: skip
    """A block of weights takes one `share` of L2. Rows of src and the next block need the rest."""
    width, elements = vectors * arithmetic.lanes, target.l2 // share // arithmetic.b.bytes
    k, n = 4096 if p.k is None else max(p.k, 1), 4096 if p.n is None else max(p.n, 1)
    # At 64 columns, src arrives from L3 at two bytes a cycle or less.
    deepest = min(elements // 64, target.l1 // arithmetic.a.bytes // 8)
    in_place = _can_stay(p, arithmetic)
    if in_place and isinstance(config, Matmul) and k * n * 4 > target.l2 // 8:
        in_place = p.m is not None and p.m <= 2 * rows
        if in_place and n > 2 * width:  # a few whole rows at a time are streams that the hardware prefetches
            deepest, elements = K_UNIT, K_UNIT * min(1024, max(width, n // 2))
    section = _section(p, deepest) if p.weights.group or p.src.quantize else K_UNIT * arithmetic.depth
    blocks = -(-k // max(deepest // section * section, section))
    block_k = _ceil(-(-k // blocks), section)
    panels = max(1, min(elements // block_k, 1024) // width)
    # With few rows, threads can only share out the columns. While src stays in L2 wide blocks gain nothing either,
    # and the first block of const weights, which nothing prefetches, had better be small.
    narrow = p.m is None or p.m < 4 * rows or (p.weights.const and p.m * k * arithmetic.a.bytes <= target.l2 // 2)
    if narrow and not in_place:
        panels = min(panels, max(1, 64 // width, SMALLEST_TASK // (block_k * width * arithmetic.b.bytes)))
    block_n = min(panels * width, _ceil(n, width))
    prefetch = p.weights.const and k * n * DTYPES[p.weights.dtype].bits // 8 > target.l2 // 2
    unroll = 2 if target.registers == 16 and method == "vectors" else 1
    return GemmSchedule(
        method,
        swapped,
        rows,
        vectors,
        block_k,
        block_n,
        section if p.weights.group else block_k,
        in_place,
        unroll,
        prefetch,
    )


def _section(p: Problem, limit: int) -> int:
    """The longest stretch of k, within `limit` if possible, that lies in one group and holds whole quantised blocks."""
    whole = _ceil(max(p.k or 1, 1), K_UNIT)
    unit = min(p.src.quantize or K_UNIT, whole)
    if not p.weights.group:
        return unit
    group = p.weights.group if p.weights.group < whole else 0
    lengths = range(unit, min(limit, group or whole) + 1, unit)
    return max((length for length in lengths if group % length == 0), default=unit)
