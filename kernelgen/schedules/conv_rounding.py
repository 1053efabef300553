"""Which convolutions may round their floats at a level of precision, and what rounding costs."""

from kernelgen.config import Conv2d, Operand
from kernelgen.config.precision import Precision
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import ceil_div, round_up
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_geometry import group_shape
from kernelgen.schedules.product import Factors

# A narrower layer gains little, and a network's early bottlenecks are where it amplifies errors most.
SHORTEST_SUM = 48
FEWEST_COLUMNS, FEWEST_POINTWISE_COLUMNS = 16, 48
UNFUSED_COST = 1.85  # of `pmaddwd` and `paddd`. Newer CPUs take less, but Haswell and Zen 2 take 2 and must not lose
SHORT_COST = 2.3  # the same for bytes, whose 16-bit sums are widened now and then
MATRIX_COST = 0.7  # Arm's 2×2 products take two words at once, which must first be shuffled
FOLD_CYCLES = 2.5  # to scale a vector of a span's integer sums, and to begin the next span
TILE_FOLD_CYCLES = 4  # the same on AMX, where the sums go through memory
VECTOR_CYCLES, MIXING_CYCLES, SPAN_CYCLES = 3.5, 1.5, 20  # to round a vector of floats, and to find a span's scale


def at_level(config: Conv2d, precision: Precision) -> Conv2d:
    return config.model_copy(update={"precision": precision})


def is_wide_enough(config: Conv2d) -> bool:
    """True for a convolution of floats that has enough channels to be rounded."""
    depth, columns = group_shape(config)
    taps = config.kernel[0] * config.kernel[1]
    fewest = FEWEST_COLUMNS if taps > 1 else FEWEST_POINTWISE_COLUMNS
    return DTYPES[config.src.dtype].is_float and taps * depth >= SHORTEST_SUM and columns >= fewest


def by_taps(arithmetic: Arithmetic, src: Operand, weights: Operand, taps: int, depth: int, columns: int) -> Factors:
    """Describes a product whose k runs over taps and within each over channels. A tap begins a step and a span."""
    length = round_up(depth, Factors(arithmetic, columns, 0, src, weights).step)
    pitch = round_up(length, Factors(arithmetic, columns, length, src, weights).span or 1)
    return Factors(arithmetic, columns, (taps - 1) * pitch + length, src, weights, skippable=pitch or None)


def word_cost(arithmetic: Arithmetic, target: Target) -> float:
    """The time of a rounded product of one word, in multiply-adds of floats."""
    if not arithmetic.rounds:
        return 1
    if arithmetic.splits:  # four products of bytes for two words
        return 2
    if arithmetic.instruction == "matrix_dot":
        return MATRIX_COST
    if arithmetic.instruction == "short_dot":
        return SHORT_COST
    return 1 if arithmetic.is_faster_everywhere(target) else UNFUSED_COST


def fold_cycles(factors: Factors, depth: int) -> float:
    """Estimates what scaling the sums of so many channels adds to one vector of results."""
    if not factors.scales_spans:
        return 0
    each = FOLD_CYCLES
    if factors.arithmetic.instruction == "tiles":
        each = TILE_FOLD_CYCLES * (2 if factors.arithmetic.splits else 1)
    return ceil_div(depth, factors.span or 1) * each


def staging_cycles(factors: Factors, depth: int) -> float:
    """Estimates the staging of one row of so many elements."""
    vectors = ceil_div(depth, factors.arithmetic.lanes)
    if not factors.scales_spans:
        return 1 + vectors * (1 if factors.arithmetic.rounds else 1 / factors.arithmetic.depth)
    each = VECTOR_CYCLES + (MIXING_CYCLES if factors.mixes else 0)
    passes = 2 if factors.arithmetic.instruction == "short_dot" else 1  # which also measures its short sums
    return passes * (vectors * each + ceil_div(depth, factors.span or 1) * SPAN_CYCLES)
