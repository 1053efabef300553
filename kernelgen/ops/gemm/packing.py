"""From weights as the caller has them to panels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgen.dtypes import S32, U32, DType, unsigned
from kernelgen.lang import (
    CACHE_LINE,
    Int,
    Value,
    View,
    ceil_div,
    dot,
    interleave,
    minimum,
    prefetch,
    round_up,
    select,
    store,
    transpose,
)
from kernelgen.ops.gemm.panels import Format, Section
from kernelgen.ops.program import Arguments

ROWS_AHEAD = 8  # the hardware does not prefetch across a row's stride


def pack_panel(
    args: Arguments, form: Format, weights: View, column: Int, count: Int, vectors: int, k: Int, length: Int, to: Value
) -> None:
    """`count` columns of `length` rows from row `k`. Rows past the end are zero, and columns there are never used."""
    f, operand = args.f, form.problem.weights
    zero_point = args.view("weights_zero_point").get() if operand.zero_point == "tensor" else None
    stretches = form.sections(f, length, form.section) if form.fields else [(0, length)]
    for start, rows in stretches:
        section = Section(form, to + form.bytes(start, vectors), vectors, zero_point)
        row, per_byte = k + start, 2 if form.dtype.bits == 4 else 1
        origin = weights.at(row // per_byte, column) if operand.transposed else weights.at(row, column // per_byte)
        packer = _Packer(section, replace(origin, dtype=unsigned(origin.dtype.bits)), count, rows)
        packer.from_columns() if operand.transposed else packer.from_rows()
        for vector in f.loop(vectors if form.fields else 0):
            first = vector * form.lanes
            for name in ("scale", "zero_point"):
                if name in form.fields:
                    values = args.view(f"weights_{name}")
                    values = values[row // operand.group] if operand.group and len(values.strides) == 2 else values
                    x = values.at(column + first).load(form.lanes, count - first)
                    section.field(name).at(first).store(x.to(form.fields[name]))
            if "sum" in form.fields:
                section.field("sum").at(first).store(_column_sums(section, vector, rows))


def _column_sums(section: Section, vector: Int, rows: Int) -> Value:
    """Of the weights less their zero points."""
    f, form = section.pointer.f, section.format
    total, padded = f.var(f.const(0, S32, form.lanes)), round_up(rows, form.unit)
    for k in f.loop(0, padded, 8 if form.dtype.bits == 4 else 4):
        for word in range(2 if form.dtype.bits == 4 else 1):
            total.value = dot(
                total.value, f.const(1, form.arithmetic.a, 4 * form.lanes), section.elements(k, word, vector)
            )
    padding = f.value((padded - rows) * form.offset).to(S32)
    return total.value - padding - section.zero_point(vector) * f.value(rows).to(S32)


@dataclass(frozen=True)
class _Packer:
    """Writes the rows of one section. It works on *bundles*: as many rows of k as have 32 bits in a column."""

    section: Section
    weights: View  # as unsigned integers, from the section's first row and column
    count: Int
    rows: Int

    @property
    def _bundle(self) -> int:
        return 32 // self.section.format.dtype.bits

    def _ragged(self, unit: int) -> bool:
        """Whether some section's length is no multiple of `unit`."""
        form = self.section.format
        return unit > 1 and (form.problem.k is None or bool(form.problem.k % unit or form.section % unit))

    def from_rows(self) -> None:
        f, form = self.weights.pointer.f, self.section.format
        whole = self.rows - self.rows % self._bundle
        for k in f.loop(0, whole, self._bundle):
            for row in range(self._bundle * (not form.problem.weights.const)):
                for offset in range(0, self.section.vectors * form.lanes * form.dtype.bits // 8, CACHE_LINE):
                    prefetch(self.weights.at(k + row + ROWS_AHEAD).pointer + offset)
            for vector in range(self.section.vectors):
                self._write(k, vector, [self._row(k + i, vector) for i in range(self._bundle)])
        for k in f.loop(whole, round_up(self.rows, form.unit), self._bundle) if self._ragged(form.unit) else ():
            for v in f.loop(self.section.vectors):
                rows = [self._row(minimum(k + i, self.rows - 1), v) for i in range(self._bundle)]
                self._write(k, v, self._without_padding(k, rows))

    def _row(self, k: Int, vector: Int) -> Value:
        form = self.section.format
        first = vector * form.lanes
        if form.dtype.bits > 4:
            return self.weights.at(k, first).load(form.lanes, self.count - first)
        pairs = self.weights.at(k, first // 2).load(form.lanes // 2, ceil_div(self.count, 2) - first // 2)
        return interleave([pairs & 15, pairs >> 4])

    def _without_padding(self, k: Int, rows: Sequence[Value]) -> list[Value]:
        return [select(k + i < self.rows, x, x.like(0)) for i, x in enumerate(rows)]

    def from_columns(self) -> None:
        """Squares of 32-bit words are transposed in registers, each row of the result being one bundle."""
        f, form = self.weights.pointer.f, self.section.format
        lanes, dtype, columns = form.lanes, self.weights.dtype, self.weights.T
        per_element, side = dtype.bits // form.dtype.bits, lanes * self._bundle
        square = View(f.stack(4 * lanes * lanes), U32, (lanes, 1))
        for vector in f.loop(self.section.vectors):
            whole_panel = isinstance(self.count, int) and self.count == self.section.vectors * lanes

            def words(lane: Int, k: Int, rows: Int, vector: Int = vector, whole_panel: bool = whole_panel) -> Value:
                column = vector * lanes + lane if whole_panel else minimum(vector * lanes + lane, self.count - 1)
                x = columns.at(column, k // per_element).load(side // per_element, ceil_div(rows, per_element))
                return x.bitcast(U32)

            whole = self.rows - self.rows % side if self._bundle == form.arithmetic.depth else 0
            for k in f.loop(0, whole, side):
                for i, bundle in enumerate(transpose([words(lane, k, side) for lane in range(lanes)])):
                    flip = (form.offset & 0xFF) * 0x01010101
                    store(self.section.address(k + i * self._bundle, vector), bundle ^ flip)
            if self._bundle == form.arithmetic.depth and not self._ragged(side):
                continue
            padded = round_up(self.rows, form.unit)
            for k in f.loop(whole, padded, side):
                for lane in f.loop(lanes):
                    square[lane].store(words(lane, k, self.rows - k))
                for i, bundle in enumerate(transpose([square[lane].load(lanes) for lane in range(lanes)])):
                    square[i].store(bundle)
                for row in f.loop(k, minimum(k + side, padded), self._bundle):
                    rows = _unbundle(square[(row - k) // self._bundle].load(lanes), form.dtype)
                    self._write(row, vector, self._without_padding(row, rows) if form.dtype.bits == 4 else rows)

    def _write(self, k: Int, vector: Int, rows: Sequence[Value]) -> None:
        form, depth = self.section.format, self.section.format.arithmetic.depth
        flipped = [x ^ form.offset for x in rows]  # adding half the range flips the top bit
        words = [interleave(flipped[i : i + depth]) for i in range(0, len(rows), depth)]
        for i, word in enumerate(words):
            if form.dtype.bits > 4:
                store(self.section.address(k + i * depth, vector), word)
            elif i % 2 == 0:
                store(self.section.address(k + i * depth, vector), word | words[i + 1] << 4)


def _unbundle(words: Value, dtype: DType) -> list[Value]:
    element = unsigned(max(dtype.bits, 8))
    return [(words >> shift & (1 << dtype.bits) - 1).to(element) for shift in range(0, 32, dtype.bits)]
