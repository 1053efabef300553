"""Packed weights: *panels* a register tile wide, whose rows are multiplied in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelgen.dtypes import F32
from kernelgen.lang import CACHE_LINE, Function, Int, Value, Var, View, ceil_div, load, prefetch
from kernelgen.ops.conv.images import pieces
from kernelgen.ops.tile import Accumulator


def panels(f: Function, count: Int, total: int, vectors: int) -> Iterator[tuple[Int, int, int]]:
    """The start, channels and vectors of each panel in `count` of `total` channels. Only the last is narrower."""
    lanes = f.target.lanes
    for start, length in pieces(f, count, vectors * lanes, [total % (vectors * lanes)]):
        yield start, length, ceil_div(length, lanes)


@dataclass(frozen=True)
class Lookahead:
    """The tiles that share a block of weights each fetch a part of the next block, a little at every step."""

    cursor: Var
    stride: Int  # bytes a step
    lines: int  # enough for that stride; 0 fetches nothing

    def step(self) -> None:
        for line in range(self.lines):
            prefetch(self.cursor.value + line * CACHE_LINE, 2)
        self.cursor.value += self.stride


def accumulate(acc: Accumulator, src: Sequence[View], panel: Value, depth: Int, unroll: int, ahead: Lookahead) -> None:
    """Adds `depth` elements of each row of src times as many rows of a panel."""
    lanes = acc.arithmetic.lanes
    weights = View(panel, F32, (acc.vectors * lanes, lanes))
    for k in acc.f.loop(depth, unroll=unroll):
        row = [load(weights.at(k, vector).pointer, F32, lanes, aligned=True) for vector in range(acc.vectors)]
        ahead.step()
        acc.add(src, k, lambda _, vector, row=row: row[vector])  # type: ignore[misc]
