"""The two products for a few rows, straight from a cache in memory. Each sum runs in order, as `Product`'s would."""

from typing import NamedTuple

from kernelgen.hardware.dtypes import F16, F32, POINTER, S8, S16, S32, U16, DType
from kernelgen.hardware.targets import Target
from kernelgen.lang import (
    CACHE_LINE,
    Int,
    Value,
    View,
    ceil_div,
    concatenate,
    dot,
    fma,
    load,
    minimum,
    prefetch,
    round_up,
    select,
    split,
    transpose_blocks,
    widen,
)
from kernelgen.ops.attention.access import PAGE_BYTES, PAGES
from kernelgen.schedules.attention import KEY_BYTES

VALUE_BLOCK = 32  # the values that stay in L1 while every tile of rows and columns passes them
MOST_VECTORS = 8  # of one row of a tile


class CacheRows(NamedTuple):
    """A stretch of keys or values, and the address of those that the thread reads after them."""

    rows: View
    first: Int
    stop: Int
    following: Value

    @property
    def pitch(self) -> int:
        assert isinstance(self.rows.strides[0], int)
        return self.rows.strides[0] * self.rows.dtype.bytes

    def address(self, row: Int) -> Value:
        return select(row < self.stop, self.rows.at(row).pointer, self.following + (row - self.stop) * self.pitch)


class _Prefetcher:
    """Asks for later blocks of rows, a little at each of the `steps` in which one block is multiplied.

    It takes the first part of one block, the second part of a nearer one, and so on, each from another page.
    """

    def __init__(self, cache: CacheRows, row: Int, count: int, size: int, steps: int) -> None:
        """The block has `count` rows from `row` on, of which `size` bytes each are read."""
        f = cache.following.f
        self._pitch = cache.pitch
        self._is_dense = 0 < cache.pitch < size + CACHE_LINE
        self._row_lines = ceil_div(size, CACHE_LINE)
        self._pages = min(PAGES, 2 * cache.rows.dtype.bytes)  # bytes come more slowly, and each request costs time
        total = count * (cache.pitch if self._is_dense else self._row_lines * CACHE_LINE)
        lines = ceil_div(total, steps * CACHE_LINE)
        self._each = lines if self._pages % lines == 0 else round_up(lines, self._pages)  # the requests in a step
        self._stride = ceil_div(total, steps * self._each)
        apart = ceil_div(PAGE_BYTES, count * size) * count
        self._starts = View(f.stack(8 * self._pages), POINTER)
        for part in range(self._pages):
            self._starts.set(part, cache.address(row + (self._pages - part) * apart + part * count // self._pages))

    def __call__(self, step: Int) -> None:
        for i in range(self._each):
            if self._each < self._pages:
                steps = self._pages // self._each  # of one turn
                part, turn = step % steps * self._each + i, step // steps
            else:
                part, turn = i % self._pages, step * (self._each // self._pages) + i // self._pages
            offset = turn * self._stride
            if not self._is_dense:
                line = offset // CACHE_LINE
                offset = line // self._row_lines * self._pitch + line % self._row_lines * CACHE_LINE
            prefetch(self._starts.get(part) + offset, 2)


def most_rows(target: Target) -> int:
    """The height of the tallest tile."""
    return target.registers // 4


def key_tile(target: Target, height: int) -> int:
    """The keys of a tile. One row needs more of them, to hide the latency of its sums."""
    return (4 if height == 1 and target.lanes < 16 else 2) * target.lanes


def query_type(keys: DType) -> DType:
    return S16 if keys == S8 else F32


def _transposed(keys: View, unit: DType) -> list[Value]:
    """Transposes `KEY_BYTES` of as many keys as a register has units. Each of the results has one unit of every key.

    A 128-bit block of a register holds one key at first. Loading it there spares the shuffles across blocks.
    """
    side = KEY_BYTES // unit.bytes
    blocks = range(keys.pointer.f.target.lanes // 4)
    rows = [concatenate([load(keys.at(i + side * j).pointer, unit, side) for j in blocks]) for i in range(side)]
    return transpose_blocks(rows)


def _along_keys(keys: View) -> list[tuple[int, int, Value]]:
    """`KEY_BYTES` of two vectors' worth of keys, as factors. Each comes with its vector and its word of the query."""
    lanes = keys.pointer.f.target.lanes
    if keys.dtype == F16:
        halves = enumerate(split(x, lanes) for x in _transposed(keys, U16))
        return [(vector, word, widen(x.bitcast(F16))) for word, pair in halves for vector, x in enumerate(pair)]
    factors = []
    for vector in range(2):
        for word, x in enumerate(_transposed(keys.at(vector * lanes), F32)):
            if keys.dtype == F32:
                factors.append((vector, word, x))
            else:  # the even codes and the odd ones, each 256 times too large
                factors += [(vector, 2 * word, x.bitcast(S16) << 8), (vector, 2 * word + 1, x.bitcast(S16) & -256)]
    return sorted(factors, key=lambda factor: factor[1])


def score(keys: CacheRows, depth: int, queries: View, rows: Int, height: int, scores: View) -> None:
    """scores = queries · keysᵀ, for a multiple of `height` rows. `queries` has 32-bit words.

    The last tile moves back so that it reads no later key. So at least a tile of keys must precede the stretch's end.
    """
    f = scores.pointer.f
    lanes, dtype = f.target.lanes, keys.rows.dtype
    tile = key_tile(f.target, height)
    steps = depth * dtype.bytes // KEY_BYTES
    words = KEY_BYTES // (4 if dtype == F32 else 2)  # of a query, in a step
    zero = f.const(0, S32 if dtype == S8 else F32, lanes)
    for wanted in f.loop(keys.first, keys.stop, tile):
        first = minimum(wanted, keys.stop - tile)
        fetch = _Prefetcher(keys, wanted, tile, depth * dtype.bytes, steps)
        for top in f.loop(0, rows, height):
            sums = [[f.var(zero) for _ in range(tile // lanes)] for _ in range(height)]
            for step in f.loop(steps):
                fetch(step)
                for left in range(0, tile // lanes, 2):
                    part = keys.rows.at(first + left * lanes, step * (KEY_BYTES // dtype.bytes))
                    for vector, word, x in _along_keys(part):
                        for i, row in enumerate(sums):
                            query = queries.get(top + i, step * words + word).splat(lanes).bitcast(x.dtype)
                            row[left + vector].value = dot(row[left + vector].value, query, x)
            for i, row in enumerate(sums):
                for v, total in enumerate(row):
                    result = (total.value >> 8).to(F32) if dtype == S8 else total.value
                    scores.at(top + i, wanted + v * lanes).store(result)
        for _ in f.when(first < wanted):
            for moved in f.loop(rows):
                for key in f.loop(wanted, keys.stop, lanes):
                    scores.at(moved, key).store(scores.at(moved, key + wanted - first).load(lanes))


def score_less_than_a_tile(keys: CacheRows, depth: int, queries: View, rows: Int, scores: View) -> None:
    """As `score`, but it gathers the keys element by element, and `queries` has f32."""
    f = scores.pointer.f
    lanes = f.target.lanes
    for key in f.loop(keys.first, keys.stop, lanes):
        for i in f.loop(rows):
            scores.at(i, key).store(f.const(0, F32, lanes))
        for k in f.loop(depth):
            x = widen(keys.rows.T.at(k, key).load(lanes, keys.stop - key))
            for i in f.loop(rows):
                scores.at(i, key).store(fma(x, queries.get(i, k), scores.at(i, key).load(lanes)))


def _mixing_vectors(target: Target, width: int, height: int) -> int:
    """As many as leave a register for each row's weight, and one for the value."""
    vectors = width // target.lanes
    most = min((target.registers - 1) // height - 1, MOST_VECTORS)
    return max(count for count in range(1, most + 1) if vectors % count == 0)


def mix(
    values: CacheRows, first: Int, stop: Int, width: int, weights: View, rows: Int, height: int, sums: View
) -> None:
    """sums += weights · values, for a multiple of `height` rows and one block of values."""
    f = sums.pointer.f
    lanes = f.target.lanes
    vectors = _mixing_vectors(f.target, width, height)
    passes = width // (vectors * lanes)
    fetch = _Prefetcher(values, first, VALUE_BLOCK, width * values.rows.dtype.bytes, passes * VALUE_BLOCK)
    for top in f.loop(0, rows, height):
        for number in f.loop(passes):
            left = number * vectors * lanes
            cells = [[sums.at(top + i, left + v * lanes) for v in range(vectors)] for i in range(height)]
            totals = [[f.var(cell.load(lanes)) for cell in row] for row in cells]
            for offset in f.loop(stop - first):
                fetch(number * VALUE_BLOCK + offset)
                factors = [weights.get(top + i, first + offset).splat(lanes) for i in range(height)]
                for v in range(vectors):
                    x = widen(values.rows.at(first + offset, left + v * lanes).load(lanes))
                    for factor, row in zip(factors, totals, strict=True):
                        row[v].value = fma(factor, x, row[v].value)
            for row_cells, row in zip(cells, totals, strict=True):
                for cell, total in zip(row_cells, row, strict=True):
                    cell.store(total.value)
