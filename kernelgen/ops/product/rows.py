"""Where the rows of a product's left factor come from."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from kernelgen.lang import Function, Int, View, ceil_div, maximum, minimum


@dataclass(frozen=True)
class Run:
    """A stretch of k along which each row of a tile lies at one stride."""

    rows: Sequence[View]
    start: Int  # in those views
    k: Int  # the row of the weights that goes with `start`
    length: Int
    entry: Int = 0  # which matrix of weights, where there is a list of them
    following: View | None = None  # the next tile's rows, if they lie together and are worth prefetching

    def part(self, offset: Int, length: Int) -> "Run":
        return replace(self, start=self.start + offset, k=self.k + offset, length=length)


def stretches(f: Function, length: Int, size: int | None, whole: bool = False) -> Iterator[tuple[Int, Int]]:
    """Loops over `length` of k, `size` at a time or else all at once. Yields each stretch's start and length.

    `whole` promises that `length` is a multiple of `size`.
    """
    if size is None:
        yield 0, length
        return
    for start in f.loop(0, length, size):
        yield start, size if whole else minimum(length - start, size)


@dataclass(frozen=True)
class Share:
    """A tile's place among those that read the same block of weights, and so share the work of prefetching the next."""

    index: Int = 0
    count: Int = 1


@dataclass(frozen=True)
class RowTile:
    """The rows of one register tile."""

    height: Int  # a plain int, except on AMX
    row: Callable[[Int], Int]  # the number in the result of the tile's i-th row
    runs: Callable[[Sequence[Int], Int, Int], Iterator[Run]]  # given some of its rows, the first k and a length
    share: Share
    consecutive: bool = True  # whether the rows are consecutive in the result


class Rows(Protocol):
    @property
    def notes(self) -> Int:
        """The bytes from the start of a staged row to its notes."""

    def tiles(self, f: Function, top: Int, count: Int, height: int) -> Iterator[RowTile]:
        """Writes code that visits each of `count` rows once, in tiles of at most `height`."""


# Given a number of rows and the greatest height, a cut loops over tiles. It yields each one's first row and height.
Cut = Callable[[Function, Int, int], Iterator[tuple[Int, Int, Share]]]


def whole_tiles(counts: Collection[int] | None = None) -> Cut:
    """Cuts whole tiles, then the rest. Every height has code of its own, so name the row `counts` if they are few."""

    def cut(f: Function, count: Int, height: int) -> Iterator[tuple[Int, Int, Share]]:
        rests = range(height) if counts is None else sorted({each % height for each in counts})
        whole = maximum(count // height, 1)
        for first, rows in f.pieces(0, count, height, rests):
            yield first, rows, Share(minimum(first // height, whole - 1), whole)

    return cut


def even_tiles(counts: Collection[int] | None = None) -> Cut:
    """Cuts as many tiles, of nearly equal height: with few of them, a short last one would cost too much."""

    def cut(f: Function, count: Int, height: int) -> Iterator[tuple[Int, Int, Share]]:
        parts = {each: ceil_div(each, height) for each in counts or range(1, height + 1) if each}
        heights = {rows for each, tiles in parts.items() for rows in (each // tiles, ceil_div(each, tiles))}
        tiles = ceil_div(count, height)
        shortest = count // maximum(tiles, 1)
        taller = count % maximum(tiles, 1)  # so many tiles have one row more
        for index in f.loop(tiles):
            first = index * shortest + minimum(index, taller)
            for rows in f.switch(shortest + minimum(maximum(taller - index, 0), 1), sorted(heights) or [1]):
                yield first, rows, Share(index, tiles)

    return cut


def any_tiles(f: Function, count: Int, height: int) -> Iterator[tuple[Int, Int, Share]]:
    """The cut for AMX, whose one copy of the code takes any height."""
    tiles = ceil_div(count, height)
    return ((i * height, minimum(count - i * height, height), Share(i, tiles)) for i in f.loop(tiles))


class Consecutive:
    """Rows whose tiles are cut from the top down."""

    cut: Cut

    def tiles(self, f: Function, top: Int, count: Int, height: int) -> Iterator[RowTile]:
        for first, rows, share in self.cut(f, count, height):
            start = top + first
            yield RowTile(rows, partial(operator.add, start), partial(self._runs, f, start), share)

    def _runs(self, f: Function, top: Int, rows: Sequence[Int], first: Int, length: Int) -> Iterator[Run]:
        raise NotImplementedError


@dataclass(frozen=True)
class Matrix(Consecutive):
    view: View  # by row and k
    cut: Cut
    notes: Int = 0
    streams: bool = False  # it is dense, and comes from beyond L2

    def _runs(self, f: Function, top: Int, rows: Sequence[Int], first: Int, length: Int) -> Iterator[Run]:
        tile = self.view.at(top)
        yield Run([tile[i] for i in rows], first, first, length, following=tile[len(rows)] if self.streams else None)


@dataclass(frozen=True)
class Matrices(Consecutive):
    """A list of matrices, each with a matrix of weights of its own. The products are summed."""

    matrix: Callable[[Int], View]  # by row and k
    count: Int
    cut: Cut
    notes: Int = 0

    def _runs(self, f: Function, top: Int, rows: Sequence[Int], first: Int, length: Int) -> Iterator[Run]:
        for entry in f.loop(self.count):
            tile = self.matrix(entry).at(top)
            yield Run([tile[i] for i in rows], first, first, length, entry)
