"""Schedules for attention: the tiles of its two products, and its blocks of queries and keys."""

import math
from dataclasses import dataclass, replace

from kernelgen.config import Operand
from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size, round_up
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import SMALLEST_SIDE, Arithmetic
from kernelgen.schedules.product import PANEL_COLUMNS, Blocking, Factors

MOST_QUERIES = 96
WEIGHING_ROWS = 3  # the exponentials of more rows do not fit 16 registers
USUAL_HEAD = 128  # the size for which a free or a very wide head is blocked
WIDEST_BLOCK = 1024  # a wider head is cut into blocks
FEWEST_SKIPPED = 128  # a shorter fixed row is computed whole, even where a mask hides its end
FEW_ROWS = 16  # so many queries of one head of keys are quicker without packing the keys and values
SEGMENT = 256  # the keys whose share of P·V a decoder sums from zero, and so a task's part of a long context
FEWEST_IN_BLOCK = 48  # of a decoder's queries, however long their rows: each block reads all keys and values again
KEY_BYTES = 16  # so much of each key is transposed at once
# Rounding a token's query, key, value and weights costs as much as the instruction saves on so many multiply-adds.
ROUNDING_WORK = {"dot": 8192, "matrix_dot": 8192, "short_dot": 24576, "tiles": 2048}


@dataclass(frozen=True)
class AttentionSchedule:
    scoring_rows: int  # of the register tile of Q·Kᵀ
    scoring_vectors: int
    mixing_rows: int  # of the register tile of P·V
    mixing_vectors: int
    block: int  # the elements of keys, or of values, that stay in L1 while a block of queries passes them
    queries: int  # the most in a block
    scores: int  # the most bytes that their scores take, unless those of one tile are more
    weighing_rows: int  # on which the row program runs at once


def fixed_size(extent: Size) -> int | None:
    """Returns the size of a head if the products' code has it built in, and otherwise None."""
    return extent if isinstance(extent, int) and extent <= WIDEST_BLOCK else None


def fixed_keys(config: AttentionConfig) -> int | None:
    """Returns the number of keys if the code has it built in. Otherwise each block of queries stops at its last key."""
    keys = config.extents[config.row[0]]
    if not isinstance(keys, int) or config.key_rows:
        return None
    return keys if config.last_key is None or keys < FEWEST_SKIPPED else None


def decodes(config: AttentionConfig, target: Target) -> bool:
    """True if a call may have few queries for its keys, as with a KV cache, and the operands suit `AttendFew`."""
    keys, values = config.keys, config.values
    if "s8" in (keys.dtype, values.dtype):
        return True
    queries = config.extents[config.parallel[-1]]
    depth, width = fixed_size(config.depth), fixed_size(config.width)
    if not (depth and width) or config.query_rows or config.key_rows or queries == config.extents[config.row[0]]:
        return False
    is_dense = keys.rows == values.columns == 1 and isinstance(keys.columns, int) and isinstance(values.rows, int)
    fills_vectors = depth * DTYPES[keys.dtype].bytes % KEY_BYTES == 0 and width % target.lanes == 0
    return is_dense and fills_vectors and not (isinstance(queries, int) and queries > FEW_ROWS)


def rounded_arithmetic(config: AttentionConfig, target: Target) -> Arithmetic | None:
    """The arithmetic of both products, for entries that are long enough to gain by one that rounds."""
    if min(fixed_size(config.depth) or 0, fixed_size(config.width) or 0) < SMALLEST_SIDE:
        return None
    if "s8" in (config.keys.dtype, config.values.dtype):
        return None
    # Bytes are mixed along the keys, so no row could stop at its own last key. On AMX, scaling their sums would take
    # longer than bf16's products.
    has_no_bytes = config.last_key is not None or target.has("amx-tile")
    arithmetic = Arithmetic.rounded(
        "medium" if config.precision == "low" and has_no_bytes else config.precision, target
    )
    if arithmetic is None or not arithmetic.is_faster_everywhere(target):
        return None
    lengths = (config.extents[axis] for axis in (config.parallel[-1], config.row[0]))
    is_short = any(isinstance(length, int) and length < fewest_rounded(config, arithmetic) for length in lengths)
    return None if is_short else arithmetic


def fewest_rounded(config: AttentionConfig, arithmetic: Arithmetic) -> int:
    """The fewest queries, and keys, of an entry whose products gain by rounding."""
    work = ROUNDING_WORK[arithmetic.instruction]
    return max(work // ((fixed_size(config.depth) or 0) + (fixed_size(config.width) or 0)), SMALLEST_SIDE)


def rounded_products(
    config: AttentionConfig, target: Target, schedule: AttentionSchedule, arithmetic: Arithmetic
) -> tuple[tuple[Factors, Blocking], tuple[Factors, Blocking]]:
    """Q·Kᵀ and P·V in that arithmetic. Each takes all of k at once."""
    depth, width = fixed_size(config.depth) or 0, fixed_size(config.width) or 0
    scoring = schedule.scoring_rows, schedule.scoring_vectors
    mixing = schedule.mixing_rows, schedule.mixing_vectors
    unroll = tile.unroll(target)
    if arithmetic.instruction == "tiles":
        scoring = mixing = arithmetic.tile
    elif arithmetic.instruction == "matrix_dot":
        scoring, mixing = (tile.shapes(arithmetic, target, None, n, tile.VARIED_ROWS)[0] for n in (None, width))
    keys = max(schedule.block * arithmetic.depth // depth, 1)
    block_n = round_up(keys, math.lcm(scoring[1] * target.lanes, PANEL_COLUMNS))
    ready = Operand(const=True)
    return (
        (Factors(arithmetic, fixed_keys(config), depth, weights=ready), Blocking(*scoring, 2**62, block_n, unroll)),
        (
            Factors(arithmetic, width, None, weights=ready),
            Blocking(*mixing, 2**62, round_up(width, mixing[1] * target.lanes), unroll),
        ),
    )


def candidates(config: AttentionConfig, target: Target) -> list[AttentionSchedule]:
    arithmetic = Arithmetic.floats(target)
    scoring = tile.shapes(arithmetic, target, None, fixed_keys(config) or 1024, tile.VARIED_ROWS)
    mixing = tile.shapes(arithmetic, target, None, fixed_size(config.width) or USUAL_HEAD, tile.VARIED_ROWS)
    first = AttentionSchedule(*scoring[0], *mixing[0], target.l1 // 8, MOST_QUERIES, target.l2 // 8, WEIGHING_ROWS)
    return [
        first,
        replace(first, queries=2 * MOST_QUERIES, scores=target.l2 // 3),
        replace(first, queries=MOST_QUERIES // 4, scores=target.l2 // 16),
        *(replace(first, block=elements) for elements in (target.l1 // 2, target.l1 // 16)),
        *(replace(first, weighing_rows=rows) for rows in (2, 4, 6)),
        *(replace(first, scoring_rows=rows, scoring_vectors=vectors) for rows, vectors in scoring[1:3]),
        *(replace(first, mixing_rows=rows, mixing_vectors=vectors) for rows, vectors in mixing[1:2]),
    ]
