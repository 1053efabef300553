"""What the product asks of its right factor, and the kind that is read where it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from kernelgen.lang import Function, Int, Value, View, ceil_div, minimum, select
from kernelgen.ops.product.rows import Share

Reader = Callable[[Int, Int], Iterable[Value]]  # loads a tile's vectors, ready to multiply, so many words after row k
Prefetcher = Callable[[Int], None]  # called at each step of a tile, with the step's number in the block


@dataclass(frozen=True)
class Region:
    """Rows and columns of the result."""

    top: Int
    bottom: Int
    left: Int
    right: Int


@dataclass(frozen=True)
class Columns:
    """The columns of one register tile."""

    first: Int
    count: Int  # the last vectors may hold fewer
    vectors: int
    multiple: int  # `first` is known to be a multiple of this, counted from the region's left edge


def column_tiles(f: Function, left: Int, right: Int, n: int | None, vectors: int, lanes: int) -> Iterator[Columns]:
    """Loops over columns that end at a whole tile or at `n`. If `n` is not known, the last tile is whole or half."""
    width = vectors * lanes
    if n is not None:
        for first, count in f.pieces(left, right, width, [n % width]):
            assert isinstance(count, int)
            yield Columns(first, count, ceil_div(count, lanes), width)
        return
    half = ceil_div(vectors, 2)
    for first in f.loop(left, right, width):
        count = minimum(right - first, width)
        for needed in f.switch(select(count > half * lanes, vectors, half), sorted({half, vectors})):
            yield Columns(first, count, needed, width)


@dataclass(frozen=True)
class Block:
    """The weights that all rows of a region pass before the next ones are read."""

    first: Int  # in k
    length: Int
    left: Int
    right: Int


class Weights(ABC):
    def prepare(self, block: Block, tiles: Callable[[], Iterator[Columns]]) -> "Weights":
        """Makes a block ready to be read. `tiles` writes a loop over its columns."""
        return self

    @abstractmethod
    def reader(self, columns: Columns, k: Int, entry: Int = 0) -> Reader:
        """The reader of the rows from `k` to the end of its section. It counts k from there."""

    def next_block(self, columns: Columns, block: Block, step: int, share: Share, sharers: int) -> Prefetcher | None:
        """The prefetcher for one of several tiles that read the same block, `step` of k at a time."""
        return None

    def just_ahead(self, columns: Columns, block: Block, step: int) -> Prefetcher | None:
        """The prefetcher for a tile that is the only one to read these weights."""
        return None


@dataclass(frozen=True)
class InPlace(Weights):
    matrix: Callable[[Int], View]  # gives an entry's weights, by k and column
    lanes: int

    def reader(self, columns: Columns, k: Int, entry: Int = 0) -> Reader:
        matrix = self.matrix(entry).at(k, columns.first)
        starts = range(0, columns.vectors * self.lanes, self.lanes)
        return lambda k, _: [matrix.at(k, start).load(self.lanes, columns.count - start) for start in starts]
