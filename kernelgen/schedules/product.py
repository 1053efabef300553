"""What a product multiplies, and how it is cut up. The product itself is in `kernelgen.ops.product`."""

import math
from dataclasses import dataclass

from kernelgen.config import Operand
from kernelgen.config.product import LONGEST_EXACT, ProductConfig
from kernelgen.config.steps import Fused
from kernelgen.hardware.dtypes import DTYPES, F32, S8, U8, DType
from kernelgen.ir.algebra import evenly, round_up
from kernelgen.schedules.arithmetic import Arithmetic

PANEL_COLUMNS = 16  # so a row of words is a cache line
K_UNIT = 16  # groups and quantised stretches of k are multiples of this
MIXED, MIXED_APART = 8, 16  # floats that are rounded to bytes are first mixed in groups of so many, so far apart
LONGEST_SECTION = 512  # a longer group repeats its header, so that a block of k need not hold all of it
LONGEST_SPAN = 2**16  # so many products of a quantised src (±127) and centred weights (±255) fit in s32


def outgrows_s32(config: ProductConfig, k: int | None) -> bool:
    """Whether an integer sum could overflow although dst could hold it. A model cuts up its own long sums."""
    is_exact = config.dst.dtype == "s32" and not (config.src.scale or config.weights.scale)
    is_long = k is not None and k > LONGEST_EXACT
    return is_long and DTYPES[config.src.dtype].is_integer and not is_exact and not isinstance(config, Fused)


def cached_panel(arithmetic: Arithmetic, n: int) -> int:
    """The width of a panel of const weights that stay in L2: that of a usual tile, if `n` is a multiple of it.

    With 512-bit vectors a tile would otherwise read each vector from a panel of its own. From L2, so many short streams
    take up to 1.5× the time of one. From memory they are faster, so all other weights keep narrow panels.
    """
    if arithmetic.lanes == PANEL_COLUMNS and arithmetic.instruction != "tiles":
        for vectors in (4, 3):
            if n % (vectors * arithmetic.lanes) == 0:
                return vectors * arithmetic.lanes
    return PANEL_COLUMNS


@dataclass(frozen=True)
class Factors:
    """The types of both operands, and what follows from them for a target's instruction. No schedule changes this."""

    arithmetic: Arithmetic
    n: int | None  # None if the call decides
    k: int | None
    src: Operand = Operand()  # noqa: RUF009 (it is frozen)
    weights: Operand = Operand()  # noqa: RUF009
    skippable: int | None = None  # the rows may leave out whole stretches of k of this length, as a window does padding
    is_long: bool = False  # all of k could overflow s32, but no block of it can. The arithmetic must not compensate
    panel: int = PANEL_COLUMNS  # the columns that are packed together

    @property
    def packed_type(self) -> DType:
        """The type of the weights' elements in their panels, but for an `offset`."""
        if not self.arithmetic.rounds:
            return DTYPES[self.weights.dtype]
        return S8 if self.arithmetic.b == U8 else self.arithmetic.b

    @property
    def scales_spans(self) -> bool:
        """Whether both factors are rounded to integers, with a scale for each span."""
        return self.arithmetic.longest_span > 0

    @property
    def balances(self) -> bool:
        """Whether k is balanced before that. The rows of integer weights cannot differ much in size."""
        return self.scales_spans and DTYPES[self.weights.dtype].is_float

    @property
    def zero_point(self) -> str | None:
        """The granularity of the packed weights' zero point. Weights that are rounded lose theirs first."""
        return None if self.arithmetic.rounds else self.weights.zero_point

    @property
    def mixes(self) -> bool:
        """Whether such spans go through a Hadamard transform first."""
        return self.scales_spans and self.arithmetic.a.bits == 8

    @property
    def rounds_rows(self) -> bool:
        """Whether src is rounded to integers, so that a staged row notes each span's scale."""
        return self.scales_spans or bool(self.src.quantize)

    @property
    def words(self) -> int:
        """The words of k in one step of the innermost loop. A byte of 4-bit weights holds elements of two."""
        return max(self.arithmetic.words, 2 if self.packed_type.bits == 4 else 1)

    @property
    def step(self) -> int:
        """The elements of k in one such step."""
        return self.words * self.arithmetic.depth

    @property
    def offset(self) -> int:
        """What packing adds to integer weights and to their zero point, to give them the instruction's signedness."""
        dtype = self.packed_type
        if not self.arithmetic.compensates:
            return 0
        return (0 if dtype.bits == 4 else self.arithmetic.b.low) - dtype.low

    @property
    def row_sums(self) -> bool:
        """Whether the weights' zero point is taken off afterwards, which needs the sums of src's rows."""
        return self.arithmetic.compensates and bool(self.zero_point or self.offset)

    @property
    def column_sums(self) -> bool:
        """Whether src's zero point is taken off afterwards, which needs the sums of the weights' columns."""
        return self.arithmetic.compensates and bool(self.src.zero_point)

    @property
    def folds(self) -> bool:
        """Whether each span is summed in integers and then added to an f32 total, as when a scale changes along k."""
        scale_changes = self.rounds_rows or self.weights.scale == "group"
        return not self.arithmetic.a.is_float and (scale_changes or self.is_long)

    @property
    def total(self) -> DType:
        return F32 if self.folds else self.arithmetic.total

    @property
    def _quantised(self) -> int | None:
        """The stretch of src that is rounded with one scale. A block whose integer sum could wrap is cut up."""
        block = self.src.quantize
        return math.gcd(block, LONGEST_SPAN) if block and min(block, self.k or block) > LONGEST_SPAN else block

    @property
    def section(self) -> int | None:
        """The longest stretch of k, within a limit, that lies in one group of the weights and has whole spans."""
        if self.scales_spans:
            longest = self.arithmetic.longest_span
            length = self.skippable or self.k or longest
            if length <= longest:
                return round_up(length, max(K_UNIT, self.step))
            return evenly(length, longest, MIXED * MIXED_APART if self.mixes else max(2 * K_UNIT, self.step))
        if not self.weights.group:
            return None
        whole = round_up(self.k or 1, K_UNIT)
        unit = min(self._quantised or K_UNIT, whole)
        group = self.weights.group if self.weights.group < whole else 0
        lengths = range(unit, min(LONGEST_SECTION, group or whole) + 1, unit)
        return max((length for length in lengths if group % length == 0), default=unit)

    @property
    def span(self) -> int | None:
        """The stretch of k over which no scale or zero point changes. None for all of k."""
        if not self._quantised:
            return self.section
        return min(self._quantised, self.section or round_up(self.k or 1, K_UNIT))

    @property
    def has_whole_spans(self) -> bool:
        return self.k is not None and self.span is not None and self.k % self.span == 0


@dataclass(frozen=True)
class Blocking:
    """The decisions that every product's schedule comes down to."""

    rows: int  # of the register tile
    vectors: int
    block_k: int  # a block of weights, which stays in a cache while the rows of a region pass it
    block_n: int
    unroll: int = 1  # of the innermost loop
    prefetch: bool = False  # whether tiles prefetch weights
