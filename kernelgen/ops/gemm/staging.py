"""Src in the form that the tile multiplies: converted or quantised, contiguous, and padded with zeros.

After its elements, a staged row has two numbers for each span of k: minus their sum, and their scale.
"""

from kernelgen.dtypes import DTYPES, F32, S32
from kernelgen.lang import (
    CACHE_LINE,
    Int,
    Value,
    View,
    ceil_div,
    first_lanes,
    fma,
    maximum,
    minimum,
    reduce,
    round_up,
    select,
    transpose,
    widen,
)
from kernelgen.maths import ROUNDER, SMALLEST_NORMAL
from kernelgen.ops.gemm.panels import Format, as_multiplied
from kernelgen.ops.program import Arguments

PAGE = 4096
LARGEST_STEP = 127


class Staging:
    def __init__(self, form: Format) -> None:
        self.form, self.dtype, self.operand = form, form.arithmetic.a, form.problem.src
        problem = form.problem
        self._spans = form.row_sums or bool(self.operand.quantize)
        ragged = form.step > 1 and (problem.k is None or problem.k % form.step > 0)
        # A transposed src takes a cache line for each k, which is worth avoiding if several panels will pass.
        scattered = self.operand.transposed and (self.dtype != F32 or problem.n is None or problem.n > 8 * form.width)
        converted = DTYPES[self.operand.dtype] != self.dtype
        self.needed = self._spans or ragged or scattered or converted or form.arithmetic.instruction == "tiles"

    def _padded(self, k: Int) -> Int:
        return round_up(k, max(self.form.step, self.form.lanes))

    def row_bytes(self, k: Int) -> Int:
        """Never a multiple of a page, which would put all rows of a tile into one set of L1."""
        size = self._padded(k) * self.dtype.bytes + (8 * ceil_div(k, self.form.span) if self._spans else 0)
        size = round_up(size, CACHE_LINE)
        return size + select(size % (PAGE // 2) < 1, CACHE_LINE, 0)

    def rows(self, pointer: Value, k: Int) -> View:
        return View(pointer, self.dtype, (self.row_bytes(k) // self.dtype.bytes, 1))

    def negated_sum(self, row: View, k: Int, start: Int) -> View:
        """Of the span that begins at `start`, in a row of `k` elements."""
        return View(row.at(self._padded(k)).pointer + start // self.form.span * 8, S32)

    def scale(self, row: View, k: Int, start: Int) -> View:
        return View(self.negated_sum(row, k, start).pointer + 4, F32)

    def stage(self, args: Arguments, src: View, staged: View, rows: Int, k: Int) -> None:
        if self.operand.transposed and not (self._spans or self.operand.zero_point):
            self._transpose(src, staged, rows, k)
            return
        for row in args.f.loop(rows):
            self._stage_row(args, src[row], staged[row], k)

    def _transpose(self, src: View, staged: View, rows: Int, k: Int) -> None:
        """A square at a time, so that each cache line of src is fetched once."""
        f, lanes, wide = src.pointer.f, self.form.lanes, self.form.arithmetic.total
        square = View(f.stack(4 * lanes * lanes), wide, (lanes, 1))
        for start in f.loop(0, self._padded(k), lanes):
            for top in f.loop(0, rows, lanes):
                for j in f.loop(lanes):
                    column = src.T.at(start + j, top).load(lanes, select(start + j < k, rows - top, 0))
                    square[j].store(as_multiplied(column, wide))
                for i, row in enumerate(transpose([square[j].load(lanes) for j in range(lanes)])):
                    square[i].store(row)
                for j in f.loop(minimum(rows - top, lanes)):
                    staged.at(top + j, start).store(as_multiplied(square[j].load(lanes), self.dtype))

    def _stage_row(self, args: Arguments, src: View, staged: View, k: Int) -> None:
        f, lanes = args.f, self.form.lanes
        for start, length in self.form.sections(f, k, self.form.span) if self._spans else [(0, k)]:
            if self.operand.quantize:
                largest = self._largest(src.at(start), length)
                self.scale(staged, k, start).set(0, largest / LARGEST_STEP)
                inverse = select(largest < SMALLEST_NORMAL, 0, 1.0 / largest)
            total = f.var(f.const(0, S32, lanes))
            for i, count in f.pieces(0, length, lanes, self._rests()):
                x = src.at(start + i).load(lanes, count)
                if self.operand.quantize:  # a NaN or infinity makes the scale one too
                    x = fma(widen(x) * inverse, LARGEST_STEP, ROUNDER).bitcast(S32) - f.value(ROUNDER).bitcast(S32)
                elif self.operand.zero_point and not self.form.arithmetic.compensates:
                    x = select(first_lanes(f, lanes, count), x.to(S32) - args.view("src_zero_point").get(), 0)
                staged.at(start + i).store(as_multiplied(x, self.dtype))
                if self.form.row_sums:
                    total.value -= x.to(S32)
            if self.form.row_sums:
                self.negated_sum(staged, k, start).set(0, reduce(total.value))
        for i in f.loop(round_up(k, lanes), self._padded(k), lanes):
            staged.at(i).store(f.const(0, self.dtype, lanes))

    def _rests(self) -> list[int] | None:
        k = self.form.problem.k
        return None if k is None else [k % self.form.lanes]

    def _largest(self, src: View, length: Int) -> Value:
        """The largest magnitude. Compared as integers, NaN is larger than all."""
        f, lanes = src.pointer.f, self.form.lanes
        largest = f.var(f.const(0, S32, lanes))
        for i, count in f.pieces(0, length, lanes, self._rests()):
            largest.value = maximum(largest.value, abs(widen(src.at(i).load(lanes, count))).bitcast(S32))
        return reduce(largest.value, maximum).bitcast(F32)
