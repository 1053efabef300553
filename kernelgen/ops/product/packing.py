"""The packer: from weights as the caller has them to panels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernelgen.hardware.dtypes import F32, S16, S32, U8, U32, DType, unsigned
from kernelgen.lang import (
    CACHE_LINE,
    Int,
    Value,
    View,
    ceil_div,
    dot,
    interleave,
    known,
    minimum,
    prefetch,
    round_up,
    select,
    store,
    transpose,
    widen,
)
from kernelgen.ops.product.formats import Format, Panels
from kernelgen.ops.product.rounding import reciprocal, round_columns
from kernelgen.ops.product.rows import stretches
from kernelgen.ops.product.weights import Block, Columns, Reader, Weights, column_tiles
from kernelgen.schedules.arithmetic import Arithmetic

ROWS_AHEAD = 8  # the hardware does not prefetch across a row's stride
UNSCALED_ROWS = 128  # that are rounded to bf16 at once


@dataclass(frozen=True)
class Original:
    """Weights before packing."""

    view: View  # by k and column. Of 4-bit weights, the contiguous axis counts bytes
    along_k: bool = False  # whether k is that axis
    header: Callable[[str, Int], View] | None = None  # gives a header field's values for a row of k, by column
    unit: int = 1  # every number of rows that is packed at once is a multiple of this
    balance: View | None = None  # by k: what each row is divided by, if the weights are rounded to integers


def pack(
    panels: Panels, columns: Columns, k: Int, rows: Int, original: Original, row: Int = 0, column: Int = 0
) -> None:
    """Fills `rows` of these columns from `k` on, which begins a section, from the original's `row` and `column` on.

    The rows are padded with zeros. Columns past the last hold numbers that are never used.
    """
    f = panels.pointer.f
    fmt = panels.format
    if fmt.arithmetic.rounds:
        _pack_rounded(panels, columns, k, rows, original, row, column)
        return
    view = original.view
    per_byte = 2 if fmt.dtype.bits == 4 else 1
    origin = view.at(row // per_byte, column) if original.along_k else view.at(row, column // per_byte)
    packer = _Packer(panels, columns, k, rows, replace(origin, dtype=unsigned(origin.dtype.bits)), original.unit)
    if original.along_k:
        packer.from_columns()
    else:
        packer.from_rows()
    if not fmt.fields:
        return
    lanes = fmt.arithmetic.lanes
    for start, length in stretches(f, rows, fmt.section):
        for vector in f.loop(columns.vectors):
            one = _vector(columns, vector, lanes)
            for name, dtype in fmt.fields:
                if original.header and name != "sum":
                    values = original.header(name, row + start).at(column + vector * lanes)
                    panels.field(name, one, k + start, 0).store(values.load(lanes, one.count).to(dtype))
            if "sum" in dict(fmt.fields):
                panels.field("sum", one, k + start, 0).store(_column_sums(panels, one, k + start, length))


def pack_matrix(panels: Panels, n: int, k: Int, rows: Int, original: Original, column: Int = 0) -> None:
    """Packs all `n` columns, a panel at a time."""
    lanes = panels.format.arithmetic.lanes
    for columns in column_tiles(panels.pointer.f, 0, n, n, panels.format.width // lanes, lanes):
        pack(panels, columns, k, rows, original, 0, column + columns.first)


@dataclass(frozen=True)
class Unpacked(Weights):
    """Weights that change from call to call. Each block is packed into scratch when its turn comes."""

    original: Original
    scratch: Panels  # with room for a block

    def prepare(self, block: Block, tiles: Callable[[], Iterator[Columns]]) -> Panels:
        panels = replace(self.scratch, first=block.first, left=block.left)
        for columns in tiles():
            pack(panels, columns, block.first, block.length, self.original, block.first, columns.first)
        return panels

    def reader(self, columns: Columns, k: Int, entry: Int = 0) -> Reader:
        raise TypeError("these weights are read from what `prepare` returns")


def expand(panels: Panels, into: Panels, columns: Columns, first: Int, length: Int) -> None:
    """Decodes some rows of a tile's columns once, for all the tiles that will read them."""
    f = panels.pointer.f
    fmt = panels.format
    depth = fmt.arithmetic.depth
    for start, rows in stretches(f, length, fmt.section):
        read = panels.reader(columns, first + start)
        for k in f.loop(0, round_up(rows, fmt.unit), fmt.bundle):
            for word in range(fmt.bundle // depth):
                for vector, x in enumerate(read(k, word)):
                    store(into.row(columns, first + start + k + word * depth, vector), x)


def _pack_rounded(
    panels: Panels, columns: Columns, k: Int, rows: Int, original: Original, row: Int, column: Int
) -> None:
    """A section of a vector of columns is copied to the stack as f32, where it is measured and then rounded."""
    f = panels.pointer.f
    fmt = panels.format
    lanes = fmt.arithmetic.lanes
    most = fmt.section or UNSCALED_ROWS
    room = View(f.stack(4 * lanes * most), F32, (lanes, 1))
    inverses = View(f.stack(4 * most), F32)
    for start, length in stretches(f, rows, most, whole=isinstance(rows, int) and rows % most == 0):
        if original.balance:
            for i, count in f.pieces(0, length, lanes):
                inverses.at(i).store(reciprocal(original.balance.at(row + start + i).load(lanes, count)))
        for vector in f.loop(columns.vectors):
            one = _vector(columns, vector, lanes)
            source = replace(original, view=original.view.at(row + start, column + vector * lanes))
            zero = _zero_points(panels, original, column + vector * lanes, one.count)
            for i, element in _floats(source, length, one.count, room, most):
                x = element if zero is None else element - zero
                room[i].store(x * inverses.get(i) if original.balance else x)
            for i in f.loop(length, round_up(length, fmt.unit)):
                room[i].store(f.const(0, F32, lanes))
            words, scale = round_columns(room, length, fmt)
            for i in f.loop(0, length, fmt.unit):
                _write_step(panels.row(one, k + start + i, 0), fmt, words, i)
            if scale is not None:
                panels.field("scale", one, k + start, 0).store(scale)


def _write_step(row: Value, fmt: Format, words: Callable[[Int], Value], k: Int) -> None:
    """Writes the rounded words of one step from row `k` on, in the order in which the instruction reads them."""
    f = row.f
    count = fmt.unit // fmt.bundle
    if fmt.arithmetic.splits:
        for quad in f.loop(count // 2):
            first, second = (words(k + (2 * quad + i) * fmt.bundle).bitcast(U8) for i in range(2))
            for high in range(2):
                store(row + (high * count // 2 + quad) * fmt.word_bytes, first.shuffle(fmt.bytes_of(high), second))
        return
    sums = f.var(f.const(0, S16, 2 * fmt.arithmetic.lanes))
    for word in f.loop(count):
        x = words(k + word * fmt.bundle)
        store(row + word * fmt.word_bytes, x)
        if fmt.has_starts:
            pairs = x.bitcast(S16)
            sums.value += (pairs << 8 >> 8) + (pairs >> 8)
    if fmt.has_starts:
        store(row + count * fmt.word_bytes, sums.value * -128)


def _zero_points(panels: Panels, original: Original, column: Int, count: Int) -> Value | None:
    """The zero points of a vector of columns before they are rounded, as f32."""
    if panels.format.drops == "tensor":
        assert panels.zero_point is not None
        return widen(panels.zero_point)
    if panels.format.drops == "channel":
        assert original.header
        return widen(original.header("zero_point", 0).at(column).load(panels.format.arithmetic.lanes, count))
    return None


def _floats(original: Original, rows: Int, count: Int, room: View, most: int) -> Iterator[tuple[Int, Value]]:
    """Loops over the rows of one vector of columns. Weights that lie along k are first transposed, f32 in `room`."""
    f = room.pointer.f
    lanes = room.strides[0]
    assert isinstance(lanes, int)
    view = original.view
    if original.along_k:
        plain = Format(Arithmetic(lanes), view.dtype, 1, width=lanes)
        pointer = room.pointer if view.dtype == F32 else f.stack(plain.size(most, lanes))
        pack(Panels(plain, pointer, most), Columns(0, count, 1, lanes), 0, rows, original)
        view = View(pointer, view.dtype, room.strides)
        count = lanes
    for i in f.loop(rows):
        if not original.along_k:
            prefetch(view.at(i + ROWS_AHEAD).pointer)
        yield i, widen(view[i].load(lanes, count))


def _vector(columns: Columns, vector: Int, lanes: int) -> Columns:
    whole = known(columns.count, columns.vectors * lanes)
    return Columns(columns.first + vector * lanes, lanes if whole else columns.count - vector * lanes, 1, lanes)


def _column_sums(panels: Panels, vector: Columns, first: Int, rows: Int) -> Value:
    """Σ(b − zb) over these rows of packed weights."""
    f = panels.pointer.f
    fmt = panels.format
    arithmetic = fmt.arithmetic
    total = f.var(f.const(0, S32, arithmetic.lanes))
    padded = round_up(rows, fmt.bundle)
    for k in f.loop(0, padded, fmt.bundle):
        for word in range(fmt.bundle // arithmetic.depth):
            x = panels.elements(panels.row(vector, first + k, 0), word)
            total.value = dot(total.value, f.const(1, arithmetic.partner(arithmetic.b), x.lanes), x)
    padding = f.value((padded - rows) * fmt.offset).to(S32)
    return total.value - padding - panels.zero_points(vector, first)[0] * f.value(rows).to(S32)


@dataclass(frozen=True)
class _Packer:
    """Writes the rows of one tile's columns. Here k counts from the first of those rows."""

    panels: Panels
    columns: Columns
    first: Int
    rows: Int
    weights: View  # as unsigned integers, from the first row and column
    unit: int

    def _ragged(self, unit: int) -> bool:
        """Whether the rows may be no multiple of `unit`."""
        return bool((self.rows if isinstance(self.rows, int) else self.unit) % unit)

    def from_rows(self) -> None:
        f = self.weights.pointer.f
        fmt = self.panels.format
        vectors = self.columns.vectors
        whole = self.rows - self.rows % fmt.bundle
        for k in f.loop(0, whole, fmt.bundle):
            for row in range(fmt.bundle):
                for offset in range(0, vectors * fmt.arithmetic.lanes * fmt.dtype.bits // 8, CACHE_LINE):
                    prefetch(self.weights.at(k + row + ROWS_AHEAD).pointer + offset)
            for vector in range(vectors):
                self._write(k, vector, [self._row(k + i, vector) for i in range(fmt.bundle)])
        if not self._ragged(fmt.unit):
            return
        for k in f.loop(whole, round_up(self.rows, fmt.unit), fmt.bundle):
            for v in f.loop(vectors):
                rows = [self._row(minimum(k + i, self.rows - 1), v) for i in range(fmt.bundle)]
                self._write(k, v, self._without_padding(k, rows))

    def _row(self, k: Int, vector: Int) -> Value:
        lanes = self.panels.format.arithmetic.lanes
        first = vector * lanes
        if self.panels.format.dtype.bits > 4:
            return self.weights.at(k, first).load(lanes, self.columns.count - first)
        pairs = self.weights.at(k, first // 2).load(lanes // 2, ceil_div(self.columns.count, 2) - first // 2)
        return interleave([pairs & 15, pairs >> 4])

    def _without_padding(self, k: Int, rows: Sequence[Value]) -> list[Value]:
        return [select(k + i < self.rows, x, x.like(0)) for i, x in enumerate(rows)]

    def from_columns(self) -> None:
        """Reads 32 bits of each column as one lane, and transposes squares of those in registers."""
        f = self.weights.pointer.f
        fmt = self.panels.format
        lanes = fmt.arithmetic.lanes
        per_lane = 32 // fmt.dtype.bits
        per_element = self.weights.dtype.bits // fmt.dtype.bits  # 2 for 4-bit weights, which are read as bytes
        side = lanes * per_lane  # the rows of k in a square
        square = View(f.stack(4 * lanes * lanes), U32, (lanes, 1))
        direct = per_lane == fmt.arithmetic.depth
        is_whole = known(self.columns.count, self.columns.vectors * lanes)

        def words(column: Int, k: Int, rows: Int) -> Value:
            view = self.weights.T.at(column if is_whole else minimum(column, self.columns.count - 1), k // per_element)
            return view.load(side // per_element, ceil_div(rows, per_element)).bitcast(U32)

        for vector in f.loop(self.columns.vectors):
            # Where a lane is a word of the format already, whole squares go straight to the panel.
            whole = self.rows - self.rows % side if direct else 0
            for k in f.loop(0, whole, side):
                for i, row in enumerate(transpose([words(vector * lanes + lane, k, side) for lane in range(lanes)])):
                    flip = (fmt.offset & 0xFF) * 0x01010101
                    store(self.panels.row(self.columns, self.first + k + i * per_lane, vector), row ^ flip)
            if direct and not self._ragged(side) and not self._ragged(fmt.unit):
                continue
            padded = fmt.padded(self.rows)
            for k in f.loop(whole, padded, side):
                for lane in f.loop(lanes):
                    square[lane].store(words(vector * lanes + lane, k, self.rows - k))
                for i, row in enumerate(transpose([square[lane].load(lanes) for lane in range(lanes)])):
                    square[i].store(row)
                for start in f.loop(k, minimum(k + side, padded), per_lane):
                    rows = _elements(square[(start - k) // per_lane].load(lanes), fmt.dtype)
                    self._write(start, vector, self._without_padding(start, rows) if fmt.dtype.bits == 4 else rows)

    def _write(self, k: Int, vector: Int, rows: Sequence[Value]) -> None:
        fmt = self.panels.format
        depth = fmt.arithmetic.depth
        flipped = [x ^ fmt.offset for x in rows]  # adding half the range flips the top bit
        words = [interleave(flipped[i : i + depth]) for i in range(0, len(rows), depth)]
        for i in range(0, len(words), fmt.bundle // depth):
            bundle = words[i] if fmt.dtype.bits > 4 else words[i] | words[i + 1] << 4
            store(self.panels.row(self.columns, self.first + k + i * depth, vector), bundle)


def _elements(lanes: Value, dtype: DType) -> list[Value]:
    """Splits 32-bit lanes into a vector of their first elements, one of their second elements, and so on."""
    element = unsigned(max(dtype.bits, 8))
    return [(lanes >> shift & (1 << dtype.bits) - 1).to(element) for shift in range(0, 32, dtype.bits)]
