"""Schedules for matmul and brgemm."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from kernelgen.config import Brgemm, Matmul, Operand
from kernelgen.config.precision import Precision
from kernelgen.config.steps import Fused
from kernelgen.hardware.dtypes import DTYPES, F32
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import evenly, round_up, size_of
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import Arithmetic, repays_tiles
from kernelgen.schedules.product import K_UNIT, PANEL_COLUMNS, Blocking, Factors, cached_panel, outgrows_s32

L1_WAYS, L1_WAY_BYTES = 8, 4096
SMALLEST_TASK = 32 << 10  # bytes of weights
USUAL_SIZES = {"m": 120, "n": 4096, "k": 4096}  # for a runtime size with no typical value
QUANTIZED = 64  # the most of src that shares a scale at the level "low", where it is not mixed first
FEWEST_TO_ROUND = 96  # the typical rows that repay rounding the weights in every call
FEW = 4  # with so few rows or columns, dot products along k can beat the tile


@dataclass(frozen=True)
class GemmSchedule:
    method: str  # "vectors" or "tiles" (AMX) for the register tile; "long" for byte sums beyond s32; or "dots"
    swapped: bool  # computes the transposed product, weightsᵀ × srcᵀ
    rows: int  # of the register tile
    vectors: int
    block_k: int  # a block of weights, which stays in L2 while all rows pass it; 0 for all of k
    block_n: int
    in_place: bool = False  # weights are read where they lie, without packing
    unroll: int = 1
    prefetch: bool = False

    @property
    def blocking(self) -> Blocking:
        return Blocking(self.rows, self.vectors, self.block_k or 2**62, self.block_n, self.unroll, self.prefetch)


@dataclass(frozen=True)
class Problem:
    """The product as it is computed, which may be the transpose of the config's."""

    m: int | None
    n: int | None
    k: int | None
    src: Operand
    weights: Operand
    typical: Mapping[str, int]  # the value of each size, or its typical one
    hinted: frozenset[str]  # the runtime sizes whose typical value the config gives, or limits
    row_range: tuple[int, int]
    swapped: bool
    is_alone: bool  # it has one matrix of weights, and is no step of a model, whose other layers would evict them
    precision: Precision

    @classmethod
    def of(cls, config: Matmul | Brgemm, swapped: bool) -> "Problem":
        names = dict(zip("mnk", "nmk" if swapped else "mnk", strict=True))  # the config's, by the problem's
        fixed = {name: getattr(config, own) for name, own in names.items()}
        typical = {
            name: config.typical(size_of(fixed[name], own), {own: USUAL_SIZES[name]}) for name, own in names.items()
        }
        hinted = frozenset(name for name in names if fixed[name] is None and typical[name] != USUAL_SIZES[name])
        row_range = config.bounds(names["m"]) if fixed["m"] is None else (fixed["m"], fixed["m"])
        src, weights = config.src, config.weights
        if swapped:
            src, weights = (x.model_copy(update={"transposed": not x.transposed}) for x in (weights, src))
        is_alone = config.op == "matmul" and not isinstance(config, Fused)
        # Swapped, the balance would come from src, and so tie its rows together.
        may_round = not swapped and (weights.const or typical["m"] >= FEWEST_TO_ROUND)
        precision = config.precision if may_round else "highest"
        m, n, k = fixed.values()
        return cls(m, n, k, src, weights, typical, hinted, row_range, swapped, is_alone, precision)

    def factors(self, target: Target, method: str) -> Factors:
        k, n = self.typical["k"], self.typical["n"]
        tiles = method == "tiles"
        arithmetic = Arithmetic.at_precision(self.precision, self.src, self.weights, target, k, n, tiles=tiles)
        if method == "dots":
            arithmetic = Arithmetic(target.lanes, instruction="along_k")
        if method == "long":
            arithmetic = Arithmetic.halfwords(target)
        if tiles:
            arithmetic = arithmetic.on_tiles(target, k)
        src = self.src
        if self.precision == "low" and arithmetic.a == F32 and method != "dots" and self._may_quantize:
            src = src.model_copy(update={"quantize": math.gcd(self.weights.group or 0, QUANTIZED)})
            arithmetic = Arithmetic.of(src, self.weights, target)
        factors = Factors(arithmetic, self.n, self.k, src, self.weights, is_long=method == "long")
        if self.n and self.is_alone and self.weights.const and not target.exceeds_l2(self.weights_bytes(factors)):
            return replace(factors, panel=cached_panel(arithmetic, self.n))
        return factors

    @property
    def _may_quantize(self) -> bool:
        """Whether src can be rounded to bytes for integer weights that stay as they are."""
        return DTYPES[self.weights.dtype].is_integer and (self.k or 0) >= QUANTIZED

    def weights_bytes(self, factors: Factors) -> int:
        return max(self.typical["k"], 1) * max(self.typical["n"], 1) * factors.packed_type.bits // 8


def _is_plain(config: Matmul | Brgemm) -> bool:
    """Whether both operands are floats that need no decoding, so that either can take the other's role."""
    dtypes = DTYPES[config.src.dtype], DTYPES[config.weights.dtype]
    return all(dtype.is_float and dtype.bits >= 8 for dtype in dtypes) and not config.weights.group


def _pads(config: Matmul | Brgemm) -> bool:
    return isinstance(config, Brgemm) and config.virtual_padding


def candidates(config: Matmul | Brgemm, target: Target) -> list[GemmSchedule]:
    swapped = config.dst.transposed and _is_plain(config) and not config.weights.const and not _pads(config)
    if swapped and Problem.of(config, swapped=False).factors(target, "tiles").arithmetic.rounds:
        swapped = False
    if outgrows_s32(config, config.k):
        return [for_long_sums(config, target)]
    dots = list(_dots(config, target))
    # The two methods keep const weights in different forms, and all schedules of a layer must share one.
    return dots if dots and config.weights.const else [*dots, *_tiled(config, target, swapped)]


def for_long_sums(config: Matmul | Brgemm, target: Target) -> GemmSchedule:
    p = Problem.of(config, swapped=False)
    rows, vectors = _shapes(config, p, target, p.factors(target, "long").arithmetic)[0]
    return _blocked(config, p, target, "long", rows, vectors)


def _dots(config: Matmul | Brgemm, target: Target) -> Iterator[GemmSchedule]:
    """Offers dot products where a vector across n would be nearly empty, or packing would cost too much."""
    is_short = config.k is not None and config.k < 2 * target.lanes
    if is_short or not isinstance(config, Matmul) or not _is_plain(config):
        return
    src_along_k = not config.src.transposed or (config.m == 1 and not (config.src.strided or config.weights.const))
    weights_along_k = config.weights.transposed or (config.n == 1 and not config.weights.strided)
    few_columns = config.n is not None and 0 < config.n <= min(FEW, target.lanes // 2)
    few_rows = config.m is not None and 0 < config.m <= FEW and not config.weights.const
    if src_along_k and (weights_along_k or config.weights.const) and (few_columns or few_rows):
        rows = (config.n if few_columns else config.m) or 1
        vectors = 4 if rows * 5 + 2 <= target.registers else 2
        yield GemmSchedule("dots", few_columns, rows, vectors, block_k=0, block_n=16, in_place=True)


def _tiled(config: Matmul | Brgemm, target: Target, swapped: bool) -> Iterator[GemmSchedule]:
    p = Problem.of(config, swapped)
    factors = p.factors(target, "tiles" if repays_tiles(p.src, p.k, p.n) else "vectors")
    arithmetic = factors.arithmetic
    if arithmetic.instruction == "tiles":
        method = "tiles"
        shapes = [arithmetic.tile]
    else:
        method = "vectors"
        shapes = _shapes(config, p, target, arithmetic)
    blocked = partial(_blocked, config, p, target, method)
    if factors.panel > PANEL_COLUMNS:  # the best guess is a tile that never straddles two panels
        shape = next((rows, vectors) for rows, vectors in shapes if factors.panel % (vectors * arithmetic.lanes) == 0)
        best = blocked(*shape)
        if best.rows == 1:  # it needs two panels to hide the FMA's latency
            best = replace(best, block_n=min(round_up(best.block_n, 2 * factors.panel), p.typical["n"]))
        yield best
    first, *others = (blocked(*shape) for shape in shapes[:3])
    yield first
    yield from others
    for share in (8, 2):
        yield blocked(first.rows, first.vectors, share)
    if method == "vectors":
        yield replace(first, unroll=2 if first.unroll == 1 else 1)
    if _can_stay(p, arithmetic) and first.block_k > K_UNIT:
        yield replace(first, in_place=not first.in_place)
    if p.weights.const:
        yield replace(first, prefetch=not first.prefetch)
        # A block of columns is also what a thread takes, so these divide the work more and less finely.
        width = first.vectors * arithmetic.lanes
        for columns in (width, 4 * first.block_n):
            yield replace(first, block_n=min(columns, round_up(max(p.typical["n"], 1), width)))


def _shapes(config: Matmul | Brgemm, p: Problem, target: Target, arithmetic: Arithmetic) -> list[tuple[int, int]]:
    """A call with few of a runtime m uses short, wide tiles anyway, so the whole tile is chosen for more rows."""
    limit = min(_row_limit(config, p, target), max(p.row_range[1], 1))
    typical = max(p.typical["m"], 4 * tile.VARIED_ROWS)
    return tile.shapes(arithmetic, target, p.m, p.typical["n"] if "n" in p.hinted else p.n, limit, typical)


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
    config: Matmul | Brgemm, p: Problem, target: Target, method: str, rows: int, vectors: int, share: int = 4
) -> GemmSchedule:
    """A block of weights takes one `share` of L2. Rows of src and the next block need the rest."""
    factors = p.factors(target, method)
    arithmetic = factors.arithmetic
    width = vectors * arithmetic.lanes
    elements = target.l2 // share // arithmetic.b.bytes
    k, n = max(p.typical["k"], 1), max(p.typical["n"], 1)
    m = p.typical["m"] if p.m is not None or "m" in p.hinted else None
    # At 64 columns, src arrives from L3 at two bytes a cycle or less.
    deepest = min(elements // 64, target.l1 // arithmetic.a.bytes // 8)
    in_place = _can_stay(p, arithmetic)
    if in_place and isinstance(config, Matmul) and k * n * 4 > target.l2 // 8:
        in_place = m is not None and m <= 2 * rows
        if in_place and n > 2 * width:  # a few whole rows at a time are streams that the hardware prefetches
            deepest = K_UNIT
            elements = K_UNIT * min(1024, max(width, n // 2))
    unit = factors.section or factors.span or K_UNIT * arithmetic.depth
    block_k = evenly(k if p.k is not None else max(k, deepest), deepest, unit)
    tiles = max(1, min(elements // block_k, 1024) // width)
    # With few rows, threads can only share out the columns. While src stays in L2 wide blocks gain nothing either,
    # and the first block of const weights, which nothing prefetches, had better be small.
    narrow = m is None or m < 4 * rows or (p.weights.const and m * k * arithmetic.a.bytes <= target.l2 // 2)
    if narrow and not in_place:
        fewest = 128 if method == "tiles" and (m is None or m > rows) else 64
        tiles = min(tiles, max(1, fewest // width, SMALLEST_TASK // (block_k * width * arithmetic.b.bytes)))
    block_n = min(tiles * width, round_up(n, width))
    # Between two calls of a model's layer, the others push its weights out of L2.
    cached = 2 * target.l1 if isinstance(config, Fused) else target.l2 // 2
    prefetch = p.weights.const and p.weights_bytes(factors) > cached
    unroll = tile.unroll(target) if method == "vectors" else 1
    return GemmSchedule(method, p.swapped, rows, vectors, block_k, block_n, in_place, unroll, prefetch)
