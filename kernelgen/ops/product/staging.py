"""Rows in the form that the tile multiplies: converted or quantised, contiguous, and padded with zeros.

After its elements, a staged row may have two *notes* for each span of k: minus their sum, and their scale.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelgen.hardware.dtypes import DTYPES, F32, S32, U8, DType
from kernelgen.lang import (
    Function,
    Int,
    Value,
    View,
    ceil_div,
    dot,
    first_lanes,
    known,
    minimum,
    narrow,
    prefetch,
    reduce,
    round_up,
    select,
    transpose,
    widen,
)
from kernelgen.ops.output import COLUMN_AHEAD
from kernelgen.ops.product.formats import as_multiplied, spread_over_sets
from kernelgen.ops.product.rounding import Loader, round_rows, rows_together
from kernelgen.ops.product.rows import stretches
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.product import Factors


@dataclass(frozen=True)
class Notes:
    offset: Int  # in bytes, from the start of a row
    span: int | None

    def negated_sum(self, row: View, k: Int) -> View:
        """The place of −Σa for the span that begins at `k`."""
        return View(row.pointer + (self.offset + (k // self.span * 8 if self.span else 0)), S32)

    def scale(self, row: View, k: Int) -> View:
        return View(self.negated_sum(row, k).pointer + 4, F32)


@dataclass(frozen=True)
class Staging:
    factors: Factors  # whose k is the length of a row

    @property
    def dtype(self) -> DType:
        return self.factors.arithmetic.a

    @property
    def has_notes(self) -> bool:
        return self.factors.row_sums or self.factors.rounds_rows

    @property
    def needed(self) -> bool:
        """Whether the tile cannot read the rows as they are."""
        factors = self.factors
        ragged = factors.step > 1 and (factors.k is None or factors.k % factors.step > 0)
        converted = DTYPES[factors.src.dtype] != self.dtype
        return factors.arithmetic.instruction != "along_k" and (self.has_notes or ragged or converted)

    @property
    def width(self) -> int:
        """The elements that are written at once. So many may be overwritten beyond a row's end."""
        return self.factors.arithmetic.lanes * self.factors.arithmetic.depth

    def cycles(self, rows: Int, k: Int) -> Int:
        factors = self.factors
        return (
            rows * ceil_div(k, factors.arithmetic.lanes) * (4 if factors.rounds_rows or factors.src.transposed else 1)
        )

    def notes(self, k: Int) -> Notes:
        return Notes(round_up(k, max(self.factors.step, self.width)) * self.dtype.bytes, self.factors.span)

    def row_bytes(self, k: Int) -> Int:
        spans = ceil_div(k, self.factors.span) if self.factors.span else 1
        return spread_over_sets(self.notes(k).offset + (8 * spans if self.has_notes else 0))

    def rows(self, pointer: Value, k: Int) -> View:
        return View(pointer, self.dtype, (self.row_bytes(k) // self.dtype.bytes, 1))

    def stage(
        self, src: View, staged: View, rows: Int, k: Int, zero_point: Value | None = None, balance: View | None = None
    ) -> None:
        """Writes whole rows with their notes. A transposed src is transposed back in registers."""
        f = src.pointer.f
        if self.factors.scales_spans and self.factors.src.transposed:
            self._round_transposed(src, staged, rows, k, balance)
        elif self.factors.rounds_rows:
            for top, count in stretches(f, rows, rows_together(self.factors.span or 1)):
                for start, length in self._pieces(f, k):
                    self._round_span(src.at(top, start), staged.at(top), count, k, start, length, balance)
        elif self.factors.src.transposed:
            self._transpose(src, staged, rows, k, zero_point)
        else:
            for row in f.loop(rows):
                self.copy(src[row], staged[row], k, zero_point, self._rests(self.width))
        self.complete(staged, rows, k)

    def copy(self, src: View, staged: View, length: Int, zero_point: Value | None, rests: list[int] | None) -> None:
        """Writes a part of one row, and zeros to the end of the last vector."""
        for i, count in src.pointer.f.pieces(0, length, self.width, rests):
            lanes = self.width
            if isinstance(count, int):  # a short rest needs no whole vector
                lanes = min(max(1 << (count - 1).bit_length(), self.factors.step), lanes)
            staged.at(i).store(self._convert(src.at(i).load(lanes, count), count, zero_point))

    def complete(self, staged: View, rows: Int, k: Int) -> None:
        """Finishes rows whose elements are there: pads them to a step that is longer than a vector, and sums them.

        For an arithmetic that `splits`, each step is sorted into its low bytes and then its high ones.
        """
        f = staged.pointer.f
        step = self.factors.step
        lanes = self.factors.arithmetic.lanes
        if step <= lanes and not self.factors.row_sums:
            return
        for row in f.loop(rows):
            if step > lanes:
                for i in f.loop(round_up(k, lanes), round_up(k, step), lanes):
                    staged.at(row, i).store(f.const(0, self.dtype, lanes))
            if self.factors.arithmetic.splits:
                for i in f.loop(0, k, step):
                    halves = replace(staged.at(row, i), dtype=U8)
                    halves.store(halves.load(2 * step).shuffle([*range(0, 2 * step, 2), *range(1, 2 * step, 2)]))
            if self.factors.row_sums:
                self._note_sums(staged, row, k)

    def _note_sums(self, staged: View, row: Int, k: Int) -> None:
        f = staged.pointer.f
        arithmetic = self.factors.arithmetic
        width = math.gcd(self.width, self.factors.span or 0)
        for start, length in self._spans(f, k):
            total = f.var(f.const(0, S32, arithmetic.lanes))
            for i, count in f.pieces(0, length, width, self._rests(width)):
                x = staged.at(row, start + i).load(width, count).resize(self.width)
                total.value = dot(total.value, x, f.const(1, arithmetic.partner(arithmetic.a), self.width))
            self.notes(k).negated_sum(staged[row], start).set(0, -reduce(total.value))

    def _spans(self, f: Function, k: Int) -> Iterator[tuple[Int, Int]]:
        span = self.factors.span
        return stretches(f, k, span, whole=span is not None and isinstance(k, int) and k % span == 0)

    def _rests(self, lanes: int) -> list[int] | None:
        return None if self.factors.k is None else [self.factors.k % lanes]

    def _convert(self, x: Value, count: Int, zero_point: Value | None) -> Value:
        """Converts and centres a vector. Its lanes from `count` on are zero, and stay so."""
        x = narrow(widen(x), self.dtype) if self.factors.arithmetic.rounds else as_multiplied(x, self.dtype)
        if zero_point is None or self.factors.arithmetic.compensates:
            return x
        x -= zero_point.to(self.dtype)
        return x if known(count, x.lanes) else select(first_lanes(x.f, x.lanes, count), x, 0)

    def _transpose(self, src: View, staged: View, rows: Int, k: Int, zero_point: Value | None) -> None:
        """Transposes a square at a time. The rows' ends go first, as their vectors may reach into the next row."""
        f = src.pointer.f
        lanes = self.factors.arithmetic.lanes
        wide = self.factors.arithmetic.total
        square = View(f.stack(4 * lanes * lanes), wide, (lanes, 1))
        squares = ceil_div(k, lanes)
        is_whole = self.factors.k is not None and self.factors.k % lanes == 0

        def write(row: Int, start: Int, x: Value) -> None:
            x = self._convert(x, lanes, zero_point)
            staged.at(row, start).store(x if is_whole else select(first_lanes(f, lanes, k - start), x, x.like(0)))

        for index in f.loop(squares):
            start = (squares - 1 - index) * lanes
            columns = [src.T[start + j if is_whole else minimum(start + j, k - 1)] for j in range(lanes)]
            for top, count in f.pieces(0, rows, lanes):
                for column in columns:
                    prefetch(column.at(top).pointer + COLUMN_AHEAD, 2)
                if isinstance(count, int):
                    vectors = transpose([as_multiplied(x.at(top).load(lanes, count), wide) for x in columns])
                    for i in range(count):
                        write(top + i, start, vectors[i])
                    continue
                for j in f.loop(lanes):
                    square[j].store(as_multiplied(src.T.at(minimum(start + j, k - 1), top).load(lanes, count), wide))
                for i, x in enumerate(transpose([square[j].load(lanes) for j in range(lanes)])):
                    square[i].store(x)
                for j in f.loop(count):
                    write(top + j, start, square[j].load(lanes))

    def _pieces(self, f: Function, k: Int) -> Iterator[tuple[Int, Int]]:
        """Loops over the spans. The last has code of its own, so that all lengths are known if k is."""
        span = self.factors.span or 0
        return f.pieces(0, k, span, self._rests(span))

    def _round_span(
        self, src: View, staged: View, rows: Int, k: Int, start: Int, length: Int, balance: View | None
    ) -> None:
        """Rounds a span of a few rows, and notes their scales. Only `src` begins with the span."""

        def loader(row: Int) -> Loader:
            def read(i: Int, lanes: int, count: Int) -> Value:
                x = widen(src.at(row, i).load(lanes, count))
                return x * balance.at(start + i).load(lanes, count) if balance else x

            return read

        scales = replace(self.notes(k).scale(staged, start), strides=(staged.strides[0] * self.dtype.bytes // 4,))
        round_rows(loader, rows, length, staged.at(0, start), scales, self.factors)

    def _round_transposed(self, src: View, staged: View, rows: Int, k: Int, balance: View | None) -> None:
        """A span of a few rows is first transposed onto the stack."""
        f = src.pointer.f
        lanes = self.factors.arithmetic.lanes
        span = self.factors.span or 0
        floats = Staging(Factors(Arithmetic(lanes), None, None, self.factors.src))
        room = View(f.stack(4 * lanes * span), F32, (span, 1))
        for top, count in stretches(f, rows, lanes):
            for start, length in self._spans(f, k):
                floats.stage(src.at(top, start), room, count, length)
                for first, few in stretches(f, count, rows_together(span)):
                    self._round_span(room.at(first), staged.at(top + first), few, k, start, length, balance)
