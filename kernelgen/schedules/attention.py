"""Schedules for attention: the tiles of its two products, and its blocks of queries and keys."""

from dataclasses import dataclass, replace

from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import Size
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import Arithmetic

MOST_QUERIES = 96
WEIGHING_ROWS = 3  # the exponentials of more rows do not fit 16 registers
USUAL_HEAD = 128  # the size for which a free or a very wide head is blocked
WIDEST_BLOCK = 1024  # a wider head is cut into blocks
FEWEST_SKIPPED = 128  # a shorter fixed row is computed whole, even where a mask hides its end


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
