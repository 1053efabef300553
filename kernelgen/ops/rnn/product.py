"""Rows times one of a layer's two matrices, plus its bias.

The columns are reordered so that the gates of a vector of hidden units are neighbours, and cut into *panels* as wide as
the register tile. A panel is its bias, then a row for each k. A *block* is the fewest panels that hold whole units.
"""

import math
from dataclasses import dataclass

from kernelgen.config import Rnn
from kernelgen.dtypes import F32
from kernelgen.lang import CACHE_LINE, Int, Value, View, ceil_div, load, prefetch
from kernelgen.ops.program import Arguments
from kernelgen.ops.tile import Accumulator
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.rnn import RnnSchedule
from kernelgen.schedules.tile import LATENCY, PER_CYCLE
from kernelgen.targets import Target

PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Product:
    config: Rnn
    target: Target
    schedule: RnnSchedule
    suffix: str  # of the arguments' names
    k: int
    offset: int = 0  # in the packed data

    @property
    def columns(self) -> int:
        """Of a block."""
        return math.lcm(self.schedule.vectors, self.config.gates) * self.target.lanes

    @property
    def units(self) -> int:
        """Of a block."""
        return self.columns // self.config.gates

    @property
    def blocks(self) -> int:
        return ceil_div(self.config.hidden, self.units)

    @property
    def end(self) -> int:
        return self.offset + self.blocks * self.columns * (1 + self.k) * F32.bytes

    @property
    def _width(self) -> int:
        return self.schedule.vectors * self.target.lanes

    def _panels(self, packed: Value) -> View:
        return View(packed + self.offset, F32, ((1 + self.k) * self._width, self._width, 1))

    def pack(self, args: Arguments, packed: Value) -> None:
        f, lanes, gates, hidden = args.f, self.target.lanes, self.config.gates, self.config.hidden
        weights, bias = args.view(f"weights_{self.suffix}"), args.view(f"bias_{self.suffix}")
        for vector in f.loop(self.blocks * self.columns // lanes):
            rows = self._panels(packed)[vector // self.schedule.vectors].at(0, vector % self.schedule.vectors * lanes)
            unit = vector // gates * lanes
            first, count = vector % gates * hidden + unit, hidden - unit
            rows[0].store(bias.at(first).load(lanes, count))
            for k in f.loop(self.k):
                rows[1 + k].store(weights.T[k].at(first).load(lanes, count))

    def multiply(self, packed: Value, block: Int, src: View, height: Int, heights: set[int] | None, out: View) -> None:
        """One block of columns. `heights` has the values that `height` can take, where those are few."""
        f, rows, count = packed.f, self.schedule.rows, self.columns // self._width
        if isinstance(height, int):
            rows = ceil_div(height, ceil_div(height, rows)) if height else 1  # as many tiles, of more even height
        rests = range(rows) if heights is None else sorted({each % rows for each in heights})
        for index in f.loop(count):
            panel = self._panels(packed)[block * count + index]
            for top, size in f.pieces(0, height, rows, rests):
                assert isinstance(size, int)
                self._tile([src[top + i] for i in range(size)], panel, out.at(top, index * self._width))

    def _tile(self, src: list[View], panel: View, out: View) -> None:
        f, lanes, vectors = panel.pointer.f, self.target.lanes, self.schedule.vectors

        def weights(row: Int, vector: int) -> Value:
            return load(panel.at(row, vector * lanes).pointer, F32, lanes, aligned=True)

        def add(sums: Accumulator, k: Int) -> None:
            if self.schedule.prefetch and len(src) > 1:
                for line in range(0, self._width * F32.bytes, CACHE_LINE):
                    prefetch(panel.at(k).pointer + (line + PREFETCH_BYTES))
            sums.add(src, k, lambda _, vector: weights(1 + k, vector))

        # A small tile would wait for its own multiply-adds, so several take the values of k in turns.
        size = len(src) * vectors
        turns = ceil_div(LATENCY * PER_CYCLE, size) if 2 * size + vectors + 2 <= self.target.registers else 1
        parts = [Accumulator(f, Arithmetic.floats(self.target), len(src), vectors) for _ in range(turns)]
        parts[0].write([[weights(0, vector) for vector in range(vectors)]] * len(src))
        for k, count in f.pieces(0, self.k, turns):
            assert isinstance(count, int)
            for turn in range(count):
                add(parts[turn], k + turn)
        first, *others = (part.read() for part in parts)
        for i in range(len(src)):
            for vector in range(vectors):
                out.at(i, vector * lanes).store(sum((other[i][vector] for other in others), first[i][vector]))
