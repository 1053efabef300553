"""From sums, through the epilogue, to dst in any layout. Here dst is a matrix: an image's rows are its pixels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kernelgen.lang import (
    CACHE_LINE,
    Bool,
    Function,
    Int,
    Value,
    View,
    concatenate,
    equal,
    minimum,
    prefetch,
    round_up,
    split,
    transpose,
)
from kernelgen.ops.epilogue import Epilogue, Fetcher
from kernelgen.ops.program import Arguments

JOINED_LANES = 16  # narrower vectors are finished together: that stores whole cache lines, and packs bytes cheaply
LONG_EPILOGUE = 12  # instructions
SIDE_BY_SIDE = 6  # vectors
COLUMN_AHEAD = 256  # bytes: a square has more columns than the hardware's prefetcher follows

Place = tuple[Int, Bool]  # a row, and whether it exists


def runs_within_blocks(f: Function, first: Int, count: Int, block: int, most: int) -> Iterator[tuple[Value, Value]]:
    """Cuts `count` columns from `first` on into runs of at most `most`, none of which crosses a block's end."""
    done = f.var(0)
    for _ in f.repeat(lambda: done.value < count):
        start = done.value
        length = minimum(minimum(count - start, most), block - (start + first) % block)
        done.value = start + length
        yield start, length


@dataclass(frozen=True, eq=False)
class Output:
    epilogue: Epilogue
    fetcher: Callable[[Arguments, Int, Int], Fetcher]  # for an entry of the batch, from a column to its block's end
    lanes: int
    columns: int | None  # None if the call decides
    group: int | None  # vectors start anew every so many columns
    transposed: bool = False  # the elements of a column lie together, and not those of a row
    block: int = 0  # if not 0, only so many columns lie together, and the last block is filled up with zeros
    tile: int = 0  # if not 0, `flush` gets a multiple of so many columns, but at the end of a group
    in_memory: bool = False  # whether all sums come that way, as those of AMX do

    @property
    def _part(self) -> int:
        """The lanes of a vector that lie together."""
        return min(self.block or self.lanes, self.lanes)

    @property
    def _straddles(self) -> bool:
        return bool(self.block) and self.group != self.columns and (self.group or 0) % self._part != 0

    @property
    def _interleaved(self) -> int:
        """A long epilogue is one chain of latencies, so several vectors go through it side by side."""
        is_long = self.epilogue.cost >= LONG_EPILOGUE and not self.block
        tile = self.tile
        if not tile and self.epilogue.has_long_function:
            tile = 2 * self.lanes
        return min(tile, self.group or tile, 4 * self.lanes) // self.lanes if is_long else 1

    @property
    def joins_rows(self) -> bool:
        """Whether a tile is so narrow that several of its rows go through a long function side by side."""
        return (
            self.epilogue.has_long_function
            and not (self.block or self.in_memory)
            and 0 < self._interleaved <= SIDE_BY_SIDE // 2
        )

    @property
    def takes_tiles(self) -> bool:
        """Whether `store` can be used. Otherwise sums wait in scratch for `flush`."""
        return not (self.transposed or self._straddles)

    def cycles(self, rows: Int, columns: Int) -> Int:
        return rows * (round_up(columns, self.lanes) // self.lanes) * self.epilogue.cost // 2

    def sums_bytes(self, rows: Int, stride: int) -> Int:
        """The size of sums that wait for `flush`, which reads whole vectors and squares of them."""
        beyond = max(self.lanes - stride, 0)
        return round_up(4 * (stride * (rows + (0 if self.takes_tiles else self.lanes)) + beyond), CACHE_LINE)

    def store(
        self, args: Arguments, entry: Int, rows: Sequence[Place], column: Int, count: Int, sums: list[list[Value]]
    ) -> None:
        """Finishes sums that are in registers, by row and vector, into `count` columns of the rows that exist."""
        part = self._part
        parts = [[piece for x in row for piece in split(x, part)] for row in sums]
        start = 0
        stop = min(count, part * len(parts[0])) if isinstance(count, int) else part * len(parts[0])
        while start < stop:
            joins = isinstance(count, int) and not self.block and start + JOINED_LANES <= count
            width = JOINED_LANES if joins else part
            vectors = [row[start // part : (start + width) // part] for row in parts]
            _finish(self.fetcher(args, entry, column + start), rows, vectors, count - start)
            start += width
        self._clear_padding(args, entry, rows, column + count)

    def prefetch(self, args: Arguments, entry: Int, rows: Sequence[Int], column: Int, count: int) -> None:
        """Prefetches what a later `store` will read and write."""
        for start in range(0, count, self.block or CACHE_LINE // 4):
            for read, view in self.fetcher(args, entry, column + start).views.items():
                if read.broadcast == "full":
                    for row in rows:
                        prefetch(view.at(row).pointer, 2)

    def _clear_padding(self, args: Arguments, entry: Int, rows: Sequence[Place], end: Int) -> None:
        """Whoever stores the last column also zeroes the rest of its block."""
        f = args.f
        columns = self.columns or 0
        spare = -columns % (self.block or 1)
        for _ in f.when(spare > 0 and equal(end, columns)):
            dst = self.fetcher(args, entry, columns).dst
            for row, exists in rows:
                for _ in f.when(exists):
                    dst.at(row).store(f.const(0, dst.dtype, self.block), spare)

    def flush(self, args: Arguments, entry: Int, top: Int, rows: Int, column: Int, count: Int, sums: View) -> None:
        """Finishes sums that are in memory, by row and column. All callers share one copy of the epilogue."""
        body = self._flush_rows
        if self.transposed:
            body = self._flush_columns
        elif self._straddles:
            body = self._flush_runs
        args.call(body, entry, top, rows, column, count, sums)

    def _flush_rows(
        self, args: Arguments, entry: Int, top: Int, rows: Int, column: Int, count: Int, sums: View
    ) -> None:
        f = args.f
        if self.in_memory and not self.block:
            for j, width in f.pieces(0, count, self.tile, None if self.group is None else [self.group % self.tile]):
                self._down(args, entry, top, rows, column + j, width, sums.at(0, j), self.tile)
            return
        narrow = self.epilogue.dtype.bits < 32 and self.epilogue.cost < 16 and self.group is not None
        lanes = JOINED_LANES if narrow and not self.block else self.lanes
        # A tile ends at a whole vector or with its group.
        ends = (0, (self.group or 0) % self.lanes)
        rests = sorted({whole + end for whole in range(0, lanes, self.lanes) for end in ends})
        wide = max(self._interleaved, 1) * self.lanes
        whole = count - count % wide if wide > lanes else 0
        for j in f.loop(0, whole, wide):
            self._down(args, entry, top, rows, column + j, wide, sums.at(0, j), wide)
        if wide > lanes and self.group is not None and self.group % wide == 0 and self.tile and self.tile % wide == 0:
            return
        for j, width in f.pieces(whole, count, lanes, None if self.group is None else rests):
            starts = range(0, width if isinstance(width, int) else 1, self.lanes)
            for i in f.loop(rows):
                vectors = [sums.at(i, j + start).load(self.lanes) for start in starts]
                self.store(args, entry, [(top + i, True)], column + j, width, [vectors])

    def _down(
        self, args: Arguments, entry: Int, top: Int, rows: Int, column: Int, count: Int, sums: View, most: int
    ) -> None:
        """Finishes up to `most` columns of every row. What the rows share is computed once."""
        lanes = round_up(count, self.lanes) if isinstance(count, int) else most
        fetcher = self.fetcher(args, entry, column)
        most_rows = SIDE_BY_SIDE * self.lanes // lanes if self.joins_rows else 1
        joined = rows - rows % most_rows if most_rows > 1 else 0
        for start, stop, together in ((0, joined, most_rows), (joined, rows, 1)):
            load = partial(_load_rows, rows=together, lanes=lanes, count=count)
            # LLVM would carry a value of three rows into the loop element by element.
            shared = fetcher.for_all_rows(load) if together == 1 else {}
            for i in args.f.loop(start, stop, together):
                result = self.epilogue.stored(fetcher.at(top + i).finish(load(sums.at(i), count=lanes), load, shared))
                for row, x in enumerate(split(result, lanes)):
                    fetcher.dst.at(top + i + row).store(x, count)

    def _flush_runs(
        self, args: Arguments, entry: Int, top: Int, rows: Int, column: Int, count: Int, sums: View
    ) -> None:
        f = args.f
        for j, length in runs_within_blocks(f, column, count, self.block, self._part):
            fetcher = self.fetcher(args, entry, column + j)
            for i in f.loop(rows):
                _finish(fetcher, [(top + i, True)], [[sums.at(i, j).load(self._part)]], length)
                self._clear_padding(args, entry, [(top + i, True)], column + j + length)

    def _flush_columns(
        self, args: Arguments, entry: Int, top: Int, rows: Int, column: Int, count: Int, sums: View
    ) -> None:
        """Squares of sums are transposed first, so that the epilogue runs along the columns."""
        f = args.f
        lanes = self.lanes
        square = View(f.stack(4 * lanes * lanes), sums.dtype, (lanes, 1))
        for start in f.loop(0, count, lanes):
            fetcher = self.fetcher(args, entry, column + start).T
            for first, length in f.pieces(0, rows, lanes):
                for j, x in enumerate(transpose([sums.at(first + i, start).load(lanes) for i in range(lanes)])):
                    square.at(j).store(x)
                for line in f.loop(minimum(count - start, lanes)):
                    here = fetcher.at(line, top + first)
                    prefetch(here.dst.pointer + COLUMN_AHEAD, 2)
                    _finish(here, [(0, True)], [[square.at(line).load(lanes)]], length)


def _load_rows(view: View, rows: int, lanes: int, count: Int) -> Value:
    return concatenate([view.at(row).load(lanes, count) for row in range(rows)])


def _finish(fetcher: Fetcher, rows: Sequence[Place], sums: Sequence[Sequence[Value]], count: Int) -> None:
    """Applies the epilogue and stores. Each row has the same number of vectors, which lie side by side in dst."""
    f = sums[0][0].f
    lanes = sums[0][0].lanes
    epilogue = fetcher.epilogue
    starts = range(0, lanes * len(sums[0]), lanes)
    loads = [partial(View.load, lanes=lanes, count=count - start) for start in starts]
    shared = [
        fetcher.at(0, j).for_all_rows(load) if len(rows) > 1 else {} for j, load in zip(starts, loads, strict=True)
    ]
    together = len(starts) if epilogue.dtype.bits < 32 else 1  # narrow elements are packed from several registers
    for (row, exists), vectors in zip(rows, sums, strict=True):
        for _ in f.when(exists):
            results = [fetcher.at(row, starts[i]).finish(x, loads[i], shared[i]) for i, x in enumerate(vectors)]
            for i in range(0, len(results), together):
                stored = epilogue.stored(concatenate(results[i : i + together]))
                fetcher.dst.at(row, starts[i]).store(stored, count - starts[i])
