"""From a block's sums to dst.

The sums pass through shared memory. That adds up the warps that shared k, lets neighbouring threads write neighbouring
elements in either orientation, and makes the epilogue the body of a loop, so that it is not copied for every sum.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add

from kernelgen.hardware.dtypes import F32, S32, S64, DType
from kernelgen.lang import Value, View, ceil_div, concatenate, gpu, known, load, minimum, widen
from kernelgen.ops.epilogue import Fetcher

RUN = 4  # neighbouring elements that a thread takes


@dataclass(frozen=True)
class SharedSums:
    """A tile of sums in shared memory, once for each of the `parts` that share k. Its lines are those of dst."""

    rows: int
    columns: int
    transposed: bool
    parts: int = 1
    start: Value | int = 0

    @property
    def lines(self) -> int:
        return self.columns if self.transposed else self.rows

    @property
    def length(self) -> int:
        return self.rows if self.transposed else self.columns

    @property
    def pitch(self) -> int:
        """The elements from one line to the next. The padding spreads a warp's sums over the banks."""
        return self.length + (4 if self.transposed else 8)

    @property
    def bytes(self) -> int:
        return 4 * self.parts * self.lines * self.pitch

    def offset(self, part: Value | int, line: Value, position: Value) -> Value:
        return (line * self.pitch + position + part * self.lines * self.pitch) * 4 + self.start

    def write(self, part: Value | int, places: Iterable[tuple[Value, Value]], sums: Iterable[Value]) -> None:
        for (row, column), total in zip(places, sums, strict=True):
            line, position = (column, row) if self.transposed else (row, column)
            gpu.store_shared(self.offset(part, line, position), total)


@dataclass(frozen=True)
class Portion:
    """A thread's elements of the tile: a run on each of a few lines. Views have the axes line and position."""

    lines: list[Value]
    position: Value
    line_count: Value  # of the tile's lines, how many exist
    length: Value

    def _moves_whole_runs(self, view: View) -> Value | bool:
        if not known(view.strides[1], 1):
            return False
        misfit = (view.pointer.to(S64) // view.dtype.bytes) | view.strides[0] | self.length.to(S64)
        return (misfit % RUN).eq(0)

    def load(self, view: View) -> Value:
        """Load the elements as one vector. In place of an element beyond the edge, this reads one that is inside."""
        f = self.position.f
        lines = [minimum(line, self.line_count - 1).to(S64) for line in self.lines]
        result = f.var(f.const(0, S32 if view.dtype == S32 else F32, RUN * len(lines)))
        for whole in f.branch(self._moves_whole_runs(view)):
            if whole:
                start = minimum(self.position, self.length - RUN).to(S64)
                runs = [load(view.at(line, start).pointer, view.dtype, RUN, aligned=True) for line in lines]
                elements = [run.lane(j) for run in runs for j in range(RUN)]
            else:
                positions = [minimum(self.position + j, self.length - 1).to(S64) for j in range(RUN)]
                elements = [view.get(line, position) for line in lines for position in positions]
            result.value = concatenate(elements if view.dtype == S32 else list(map(widen, elements)))
        return result.value

    def store(self, view: View, elements: Value) -> None:
        f = self.position.f
        for whole in f.branch(self._moves_whole_runs(view)):
            width = RUN if whole else 1
            for (i, line), j in product(enumerate(self.lines), range(0, RUN, width)):
                for _ in f.when((line < self.line_count) & (self.position + j < self.length)):
                    pointer = view.at(line.to(S64), (self.position + j).to(S64)).pointer
                    gpu.store_aligned(pointer, elements.shuffle(range(RUN * i + j, RUN * i + j + width)))


def finish(shared: SharedSums, dtype: DType, fetcher: Fetcher, rows: Value, columns: Value, threads: int) -> None:
    """Pass a tile of sums through the epilogue to dst. The tile belongs to a group of `threads` consecutive threads.

    The fetcher's views begin at the tile's corner, from where `rows` and `columns` exist.
    """
    f = rows.f
    epilogue = fetcher.epilogue
    thread = gpu.thread_id(f) % threads
    line_count, length = rows, columns
    if shared.transposed:
        fetcher = fetcher.T
        line_count, length = columns, rows
    runs = shared.length // RUN
    at_once = threads // runs
    # Several lines at a time keep more loads in flight, where the epilogue leaves registers for them.
    is_short = len(epilogue.reads) <= 6 and epilogue.cost <= 100
    depth = min(4, ceil_div(shared.lines, at_once)) if is_short else 1

    for first in f.loop(thread // runs, line_count, depth * at_once):
        portion = Portion([f.value(first) + i * at_once for i in range(depth)], thread % runs * RUN, line_count, length)
        parts = (
            concatenate(
                [gpu.load_shared(shared.offset(part, line, portion.position), dtype, RUN) for line in portion.lines]
            )
            for part in range(shared.parts)
        )
        portion.store(fetcher.dst, epilogue.stored(fetcher.finish(reduce(add, parts), portion.load)))
