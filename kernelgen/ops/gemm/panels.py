"""Packed weights, and how the tile reads them.

A *panel* is the columns of one register tile, for all of k. It is a run of *sections*. Each starts with what its
columns need beside the weights (scales, zero points, column sums) and goes on with one row for each word of k: the
word's elements for the first column, then for the second, and so on. Elements keep their size until they are in
registers; a byte of 4-bit weights holds an element of two consecutive rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kernelgen.dtypes import BF16, CODE_VALUES, DTYPES, F32, S4, S8, S32, U4, U8, U16, U32, DType
from kernelgen.lang import Function, Int, Value, View, ceil_div, fma, load, look_up, minimum, round_up, select, widen
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.gemm import GemmSchedule, Problem

Reader = Callable[[Int, int, int], Value]  # k within the section, a word after that, and the vector
INTEGER_CODES = {U4: tuple(range(16)), S4: (*range(8), *range(-8, 0))}


def as_multiplied(x: Value, dtype: DType) -> Value:
    """Elements in the instruction's type, which holds each of them exactly."""
    if x.dtype == dtype or dtype.is_integer:
        return x.to(dtype)
    return widen(x) if dtype == F32 else (widen(x).bitcast(U32) >> 16).to(U16).bitcast(BF16)


class Format:
    def __init__(self, problem: Problem, arithmetic: Arithmetic, schedule: GemmSchedule) -> None:
        src, weights = problem.src, problem.weights
        self.problem, self.arithmetic, self.vectors, self.lanes = (
            problem,
            arithmetic,
            schedule.vectors,
            arithmetic.lanes,
        )
        self.dtype = DTYPES[weights.dtype]
        self.words = max(arithmetic.words, 2 if self.dtype.bits == 4 else 1)  # in one step of the tile
        self.step = self.words * arithmetic.depth
        self.unit = max(self.step, 32 // self.dtype.bits)  # k is padded to this

        # Bytes are stored with the sign that the instruction wants, and the zero point moves with them.
        self.stored, self.offset = U8 if self.dtype.bits == 4 else self.dtype, 0
        if arithmetic.compensates and self.dtype.bits == 4:
            self.offset = -self.dtype.low
        elif arithmetic.compensates:
            self.stored, self.offset = arithmetic.b, arithmetic.b.low - self.dtype.low
        self.row_sums = arithmetic.compensates and bool(weights.zero_point or self.offset)

        self.fields: dict[str, DType] = {}  # of a section's header, for each column
        if arithmetic.compensates and src.zero_point:
            self.fields["sum"] = S32
        if weights.scale == "group":
            self.fields["scale"] = DTYPES[weights.scale_dtype or "f32"]
        if weights.zero_point in ("channel", "group"):
            self.fields["zero_point"] = S8 if self.dtype.kind == "signed" else U8

        # Where a scale changes along k, each *span* is summed in integers and then folded into f32 totals.
        self.folds = not arithmetic.a.is_float and bool(src.quantize or weights.scale == "group")
        self.section = schedule.section
        self.span = min(src.quantize or self.section, self.section)
        self.total = F32 if self.folds else arithmetic.total
        self.centres = bool(weights.zero_point) and not arithmetic.compensates  # these two happen in registers
        self.scales = "scale" in self.fields and not self.folds
        self.decodes = self.dtype.bits != arithmetic.b.bits or self.centres or self.scales

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def header_bytes(self, vectors: int) -> int:
        return round_up(sum(dtype.bytes for dtype in self.fields.values()) * vectors, 4) * self.lanes

    def row_bytes(self, k: Int, vectors: int) -> Int:
        return k * (vectors * self.lanes * self.dtype.bits // 8)

    def bytes(self, k: Int, vectors: int | None = None) -> Int:
        """Of a panel's first `k` rows."""
        vectors = vectors or self.vectors
        headers = ceil_div(k, self.section) * self.header_bytes(vectors) if self.fields else 0
        return self.row_bytes(round_up(k, self.unit), vectors) + headers

    def size(self, k: int, n: int) -> Int:
        """Of a whole matrix. The last panel is as narrow as it can be."""
        rest = ceil_div(n % self.width, self.lanes)
        return n // self.width * self.bytes(k) + (self.bytes(k, rest) if rest else 0)

    def panels(self, f: Function, start: Int, stop: Int) -> Iterator[tuple[Int, Int, int]]:
        """The first column, the columns and the vectors of each panel in a range of columns."""
        if (n := self.problem.n) is not None:
            for column, count in f.pieces(start, stop, self.width, [n % self.width]):
                assert isinstance(count, int)
                yield column, count, ceil_div(count, self.lanes)
            return
        half = ceil_div(self.vectors, 2)
        for column in f.loop(start, stop, self.width):
            count = minimum(stop - column, self.width)
            for vectors in f.switch(select(count > half * self.lanes, self.vectors, half), {half, self.vectors}):
                yield column, count, vectors

    def sections(self, f: Function, length: Int, size: int) -> Iterator[tuple[Int, Int]]:
        """The start and length of each stretch of `size`, which is known at build time if all are whole."""
        whole = self.problem.k is not None and self.problem.k % size == 0
        for start in f.loop(0, length, size):
            yield start, size if whole else minimum(length - start, size)


@dataclass(frozen=True)
class Section:
    format: Format
    pointer: Value
    vectors: int
    common_zero_point: Value | None = None  # the tensor's, if the weights have that kind
    panels: int = 1  # vectors past this panel's are those of the same section in the next panels

    def _locate(self, vector: Int) -> tuple["Section", Int]:
        if self.panels == 1:
            return self, vector
        pitch = self.format.bytes(self.format.problem.k or 0)
        return replace(self, pointer=self.pointer + vector // self.vectors * pitch, panels=1), vector % self.vectors

    def field(self, name: str) -> View:
        offset = 0
        for other, dtype in self.format.fields.items():
            if other == name:
                return View(self.pointer + offset, dtype)
            offset += dtype.bytes * self.vectors * self.format.lanes
        raise KeyError(name)

    def get(self, name: str, vector: Int) -> Value:
        section, vector = self._locate(vector)
        return section.field(name).at(vector * self.format.lanes).load(self.format.lanes)

    def zero_point(self, vector: Int) -> Value:
        """Of the elements as they are stored."""
        if "zero_point" in self.format.fields:
            return self.get("zero_point", vector).to(S32) + self.format.offset
        common = self.pointer.f.const(0, S32) if self.common_zero_point is None else self.common_zero_point
        return (common + self.format.offset).splat(self.format.lanes)

    def address(self, k: Int, vector: Int = 0) -> Value:
        form, (section, vector) = self.format, self._locate(vector)
        within = vector * (form.lanes * form.arithmetic.depth * form.stored.bytes)
        return section.pointer + (form.row_bytes(k, self.vectors) + within + form.header_bytes(self.vectors))

    def elements(self, k: Int, word: int, vector: Int) -> Value:
        """In the instruction's type, before any zero point or scale."""
        form, arithmetic = self.format, self.format.arithmetic
        high = word % 2 if form.dtype.bits == 4 else 0
        row = word - high
        x = load(
            self.address(k + row * arithmetic.depth, vector), form.stored, form.lanes * arithmetic.depth, aligned=True
        )
        if form.dtype.bits > 4:
            return as_multiplied(x, arithmetic.b)
        if arithmetic.compensates:
            return (x.bitcast(U32) >> 4 * high & 0x0F0F0F0F).bitcast(arithmetic.b)
        codes = x.to(S32 if arithmetic.b == F32 else arithmetic.b) >> 4 * high
        if form.dtype.is_float or (arithmetic.b == F32 and form.lanes == 16):
            return look_up((CODE_VALUES | INTEGER_CODES)[form.dtype], codes)
        spare = codes.dtype.bits - 4
        return as_multiplied(codes << spare >> spare if form.dtype == S4 else codes & 15, arithmetic.b)

    def reader(self) -> Reader:
        """Loads the header, and gives the weights as the tile multiplies them."""
        form, arithmetic = self.format, self.format.arithmetic
        vectors = range(self.vectors * self.panels)
        scales = [widen(self.get("scale", v)) for v in vectors] if form.scales else []
        shifts = [-self.zero_point(v) for v in vectors] if form.centres else []
        if arithmetic.b == F32:
            shifts = [shift.to(F32) * (scales[v] if scales else 1) for v, shift in enumerate(shifts)]
        else:
            shifts = [shift.to(arithmetic.b).shuffle([i // 2 for i in range(2 * form.lanes)]) for shift in shifts]

        def read(k: Int, word: int, vector: int) -> Value:
            x = self.elements(k, word, vector)
            if scales:
                return fma(x, scales[vector], shifts[vector]) if shifts else x * scales[vector]
            return x + shifts[vector] if shifts else x

        return read
