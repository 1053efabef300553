"""Schedules for attention: the tiles of its two products, and its blocks of queries and keys."""

from dataclasses import dataclass, replace

from kernelgen.config.steps import Attention
from kernelgen.schedules import nest, tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.targets import Target

MOST_QUERIES = 96


@dataclass(frozen=True)
class AttentionSchedule:
    scoring_rows: int  # of the register tile of queries @ keys
    scoring_vectors: int
    mixing_rows: int  # of that of weights @ values
    mixing_vectors: int
    block: int  # the elements of keys, or of values, that stay in L1 while a block of queries passes them
    queries: int  # the most in a block, which is also a task
    scores: int  # the most bytes that their scores take, unless those of one tile are more
    registers: int  # for each value of the row program


def candidates(config: Attention, target: Target) -> list[AttentionSchedule]:
    keys, arithmetic = config.extents[config.row[0]], Arithmetic.floats(target)
    scoring, mixing = (
        tile.shapes(arithmetic, target, None, n or 1024, tile.VARIED_ROWS)
        for n in (keys if isinstance(keys, int) else None, config.width)
    )
    width, *widths = nest.registers(config, target)
    first = AttentionSchedule(*scoring[0], *mixing[0], target.l1 // 8, MOST_QUERIES, target.l2 // 8, width)
    return [
        first,
        replace(first, queries=2 * MOST_QUERIES, scores=target.l2 // 3),
        replace(first, queries=MOST_QUERIES // 4, scores=target.l2 // 16),
        *(replace(first, block=elements) for elements in (target.l1 // 2, target.l1 // 16)),
        *(replace(first, registers=count) for count in widths),
        *(replace(first, scoring_rows=rows, scoring_vectors=vectors) for rows, vectors in scoring[1:3]),
        *(replace(first, mixing_rows=rows, mixing_vectors=vectors) for rows, vectors in mixing[1:2]),
    ]
