"""Packed weights: their formats, and how a tile reads them.

A matrix is cut into *panels* of columns, whatever the register tile. A panel has one row for each word of k, which
holds that word of every column, and then a *header* for each *section* of k: its columns' sums, scales and zero points.
Elements keep their size until they are in registers. A byte of 4-bit weights holds an element of two consecutive words.
On AMX, a step of 16-bit integers is *split*: a tile of its low bytes, and then one of its high bytes.
"""

from dataclasses import dataclass, replace
from typing import TypeVar, overload

from kernelgen.hardware.dtypes import BF16, CODE_VALUES, DTYPES, F32, S4, S8, S16, S32, U4, U8, U16, U32, DType
from kernelgen.lang import (
    CACHE_LINE,
    Int,
    Value,
    View,
    ceil_div,
    fma,
    load,
    look_up,
    maximum,
    prefetch,
    round_up,
    select,
    widen,
)
from kernelgen.ops.product.prefetching import ReadAhead, share_out, share_out_lines
from kernelgen.ops.product.rows import Share
from kernelgen.ops.product.weights import Block, Columns, Prefetcher, Reader, Weights
from kernelgen.schedules.arithmetic import SHORT_WORDS, TILE_ROWS, Arithmetic
from kernelgen.schedules.product import PANEL_COLUMNS, Factors

K = TypeVar("K", int, Int)
INTEGER_CODES = {U4: tuple(range(16)), S4: (*range(8), *range(-8, 0))}


def as_multiplied(x: Value, dtype: DType) -> Value:
    """Converts elements to the instruction's type, which holds each of them exactly."""
    if x.dtype == dtype or dtype.is_integer:
        return x.to(dtype)
    return widen(x) if dtype == F32 else (widen(x).bitcast(U32) >> 16).to(U16).bitcast(BF16)


def spread_over_sets(size: Int) -> Int:
    """Rounds a stride up to cache lines, so that neighbours do not all fall into the same few sets of L1."""
    size = round_up(size, CACHE_LINE)
    return size + select(size % 2048 < 1, CACHE_LINE, 0)


@dataclass(frozen=True)
class Format:
    arithmetic: Arithmetic
    dtype: DType  # of the elements as they were given, or as they are rounded
    unit: int  # k is padded to this, with zeros
    offset: int = 0  # added to each element
    fields: tuple[tuple[str, DType], ...] = ()  # of a header: each has a value for every column
    section: int | None = None  # None: one header serves all of k
    centres: bool = False  # whether a zero point is subtracted in registers
    scales: bool = False  # whether a scale is applied in registers
    width: int = PANEL_COLUMNS
    mixes: bool = False  # whether each section went through a Hadamard transform before it was rounded
    drops: str | None = None  # the granularity of a zero point that is subtracted before the weights are rounded

    @classmethod
    def of(cls, factors: Factors) -> "Format":
        weights = factors.weights
        dtype = factors.packed_type
        fields = []
        if factors.column_sums:
            fields.append(("sum", S32))
        if weights.scale == "group":
            fields.append(("scale", DTYPES[weights.scale_dtype]))
        if factors.scales_spans:
            fields.append(("scale", F32))
        if factors.zero_point in ("channel", "group"):
            fields.append(("zero_point", S8 if dtype.kind == "signed" else U8))
        return cls(
            factors.arithmetic, dtype, factors.step, factors.offset, tuple(fields),
            section=factors.section or (factors.skippable if factors.column_sums else None),
            centres=bool(factors.zero_point) and not factors.arithmetic.compensates,
            scales=weights.scale == "group" and not factors.folds,
            width=factors.panel, mixes=factors.mixes,
            drops=weights.zero_point if factors.arithmetic.rounds else None,
        )  # fmt: skip

    @property
    def name(self) -> str:
        """The stored type, the elements of k that lie together, a panel's columns, and the header: `s8x4x16+sum`."""
        element = self.stored
        if self.dtype.bits == 4:
            element = U4 if self.offset else self.dtype
        marks = [mark for mark, applies in (("starts", self.has_starts), ("split", self.arithmetic.splits)) if applies]
        name = "+".join([f"{element}x{self.bundle}x{self.width}", *marks, *dict(self.fields)])
        return f"{name}/{self.section}" if self.arithmetic.longest_span else name

    @property
    def stored(self) -> DType:
        """The type that a vector of the panel is loaded as."""
        if self.dtype.bits == 4:
            return U8
        return self.arithmetic.b if self.arithmetic.compensates else self.dtype

    @property
    def bundle(self) -> int:
        """The elements of k that lie together in a column."""
        return self.arithmetic.depth * (2 if self.dtype.bits == 4 else 1)

    @property
    def decodes(self) -> bool:
        """Whether it takes more than a load to get a vector that can be multiplied."""
        return self.dtype.bits != self.arithmetic.b.bits or self.centres or self.scales

    @property
    def expanded(self) -> "Format":
        """The format of these weights once they are decoded."""
        return Format(self.arithmetic, self.arithmetic.b, self.unit, width=self.width)

    @property
    def header_bytes(self) -> int:
        return self.width * sum(dtype.bytes for _, dtype in self.fields)

    def row_bytes(self, k: K) -> K:
        """The bytes of so many rows of a panel. For `short_dot` they are whole steps, which have one word more."""
        size = self.width * self.dtype.bits // 8
        return k * (size + size // SHORT_WORDS if self.has_starts else size)

    @property
    def has_starts(self) -> bool:
        """Whether each step is followed by the numbers that its 16-bit sums start from."""
        return self.arithmetic.instruction == "short_dot"

    @property
    def word_bytes(self) -> int:
        """The bytes from one word of a column to the next, within a step."""
        return self.arithmetic.depth * self.width * self.dtype.bits // 8

    def bytes_of(self, high: int) -> list[int]:
        """Where the low or the high bytes of each column's four elements are, in two vectors of pairs."""
        size = 4 * self.arithmetic.lanes
        return [word + i + high for word in range(0, size, 4) for i in (0, 2, size, size + 2)]

    def padded(self, k: Int) -> Int:
        """Rounds k up to whole steps, and to whole words of the given elements, as transposed weights are packed."""
        return round_up(k, max(self.unit, 32 // self.dtype.bits))

    def panel_bytes(self, k: Int) -> Int:
        headers = 1 if self.section is None else maximum(ceil_div(k, self.section), 1)
        return spread_over_sets(self.row_bytes(self.padded(k)) + headers * self.header_bytes)

    @overload
    def size(self, k: int, n: int) -> int: ...
    @overload
    def size(self, k: Int, n: Int) -> Int: ...
    def size(self, k: Int, n: Int) -> Int:
        """The bytes of a matrix."""
        return ceil_div(n, self.width) * self.panel_bytes(k)


@dataclass(frozen=True)
class Panels(Weights):
    """A packed matrix, or a block of one. Rows and columns are numbered as in the whole."""

    format: Format
    pointer: Value
    k: Int  # the rows that it has room for
    zero_point: Value | None = None  # if the weights have one for the whole tensor
    first: Int = 0  # its first row and column
    left: Int = 0
    entry_bytes: int = 0  # from one matrix to the next in a list

    @property
    def pitch(self) -> Int:
        return self.format.panel_bytes(self.k)

    def of_entry(self, entry: Int) -> "Panels":
        return replace(self, pointer=self.pointer + entry * self.entry_bytes) if self.entry_bytes else self

    def _locate(self, columns: Columns, vector: Int) -> tuple[Value, Int]:
        """A vector's panel, and its first column there. Where a tile begins a panel, both are constant offsets."""
        width = self.format.width
        first = columns.first - self.left
        ahead = vector * self.format.arithmetic.lanes
        if columns.multiple % width == 0:
            return self.pointer + first // width * self.pitch + ahead // width * self.pitch, ahead % width
        return self.pointer + (first + ahead) // width * self.pitch, (first + ahead) % width

    def row(self, columns: Columns, k: Int, vector: Int) -> Value:
        """The address of a vector's words. `k` begins a bundle."""
        fmt = self.format
        panel, column = self._locate(columns, vector)
        return panel + column * (fmt.bundle * fmt.dtype.bits // 8) + fmt.row_bytes(k - self.first)

    def field(self, name: str, columns: Columns, k: Int, vector: Int) -> View:
        """A vector's values in the header of the section that holds row `k`."""
        fmt = self.format
        panel, column = self._locate(columns, vector)
        offset = fmt.row_bytes(fmt.padded(self.k))
        if fmt.section is not None:
            offset += (k - self.first) // fmt.section * fmt.header_bytes
        for other, dtype in fmt.fields:
            if other == name:
                return View(panel + offset, dtype).at(column)
            offset += fmt.width * dtype.bytes
        raise KeyError(name)

    def header(self, name: str, columns: Columns, k: Int) -> list[Value]:
        return [self.field(name, columns, k, v).load(self.format.arithmetic.lanes) for v in range(columns.vectors)]

    def zero_points(self, columns: Columns, k: Int) -> list[Value]:
        """The zero points of the elements as they are stored, which includes the format's offset."""
        fmt = self.format
        if "zero_point" in dict(fmt.fields):
            return [x.to(S32) + fmt.offset for x in self.header("zero_point", columns, k)]
        common = self.pointer.f.const(0, S32) if self.zero_point is None or fmt.arithmetic.rounds else self.zero_point
        return [(common + fmt.offset).splat(fmt.arithmetic.lanes)] * columns.vectors

    def elements(self, row: Value, word: Int) -> Value:
        """Loads the vector that is `word` words after `row`, in the instruction's type but not centred or scaled."""
        fmt = self.format
        arithmetic = fmt.arithmetic
        if arithmetic.splits:
            assert isinstance(word, int)
            size = 4 * arithmetic.lanes
            lows, highs = (load(row + (half + word // 2) * fmt.word_bytes, U8, size) for half in (0, TILE_ROWS))
            order = fmt.bytes_of(0) + fmt.bytes_of(1)
            return lows.shuffle([order.index(word % 2 * size + i) for i in range(size)], highs).bitcast(S16)
        high = word % 2 if fmt.dtype.bits == 4 else 0
        pointer = row + (word - high) * fmt.word_bytes
        x = load(pointer, fmt.stored, arithmetic.lanes * arithmetic.depth, aligned=True)
        if fmt.dtype.bits > 4:
            return as_multiplied(x, arithmetic.b)
        if arithmetic.compensates:
            return (x.bitcast(U32) >> 4 * high & 0x0F0F0F0F).bitcast(arithmetic.b)
        codes = x.to(S32 if arithmetic.b == F32 else arithmetic.b) >> 4 * high
        if fmt.dtype.is_float or (arithmetic.b == F32 and arithmetic.lanes == 16):
            return look_up((CODE_VALUES | INTEGER_CODES)[fmt.dtype], codes)
        spare = codes.dtype.bits - 4
        return as_multiplied(codes << spare >> spare if fmt.dtype == S4 else codes & 15, arithmetic.b)

    def reader(self, columns: Columns, k: Int, entry: Int = 0) -> Reader:
        fmt = self.format
        panels = self.of_entry(entry)
        rows = [panels.row(columns, k, vector) for vector in range(columns.vectors)]
        scales = [widen(x) for x in panels.header("scale", columns, k)] if fmt.scales else []
        shifts = [-x for x in panels.zero_points(columns, k)] if fmt.centres else []
        if fmt.arithmetic.b == F32:
            shifts = [shift.to(F32) * (scales[v] if scales else 1) for v, shift in enumerate(shifts)]
        else:  # a column's word has two elements
            shifts = [x.to(fmt.arithmetic.b).shuffle([i // 2 for i in range(2 * x.lanes)]) for x in shifts]

        def read(k: Int, word: Int, vector: int) -> Value:
            x = self.elements(rows[vector] + fmt.row_bytes(k), word)
            if scales:
                return fma(x, scales[vector], shifts[vector]) if shifts else x * scales[vector]
            return x + shifts[vector] if shifts else x

        return lambda k, word: [read(k, word, vector) for vector in range(columns.vectors)]

    def _panel_count(self, columns: Columns) -> int:
        return ceil_div(columns.vectors * self.format.arithmetic.lanes, self.format.width)

    def _after(self, block: Block) -> Int:
        """The bytes from a block to the next, which is further along k or else at the top of the next columns."""
        fmt = self.format
        start = block.first - self.first
        beside = ceil_div(block.right - block.left, fmt.width) * self.pitch - fmt.row_bytes(start)
        return select(start + block.length < self.k, fmt.row_bytes(block.length), beside)

    def next_block(self, columns: Columns, block: Block, step: int, share: Share, sharers: int) -> Prefetcher:
        streams = View(self.row(columns, block.first, 0) + self._after(block), U8, (self.pitch, 1))
        step_bytes = self.format.row_bytes(step)
        steps = ceil_div(block.length, step)
        if self.format.arithmetic.instruction == "tiles":
            return share_out_lines(streams, self._panel_count(columns), step_bytes, steps, share)
        return share_out(streams, self._panel_count(columns), step_bytes, steps, share, sharers)

    def just_ahead(self, columns: Columns, block: Block, step: int) -> ReadAhead:
        fmt = self.format
        count = self._panel_count(columns)
        back = (columns.first - block.left) // fmt.width * self.pitch
        following = select(columns.first + columns.count < block.right, count * self.pitch, self._after(block) - back)
        streams = View(self.row(columns, block.first, 0), U8, (self.pitch, 1))
        return ReadAhead(streams, count, fmt.row_bytes(block.length), following, fmt.row_bytes(step))

    def prefetch_headers(self, columns: Columns, block: Block, k: Int) -> None:
        """Prefetches the headers of the same section in the next block of columns."""
        first = self.field(self.format.fields[0][0], columns, k, 0).pointer
        beside = ceil_div(block.right - block.left, self.format.width)
        for panel in range(self._panel_count(columns)):
            for line in range(0, self.format.header_bytes, CACHE_LINE):
                prefetch(first + (beside + panel) * self.pitch + line, 2)
