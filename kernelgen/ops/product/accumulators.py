"""The register tile: rows of src, a word at a time in every lane, times vectors of weights."""

from collections.abc import Callable, Iterable, Sequence

from kernelgen.hardware.dtypes import F32, S16, U32, U64
from kernelgen.lang import Function, Int, Value, View, add_pairs, dot, load, matrix_dot, small_dot
from kernelgen.schedules.arithmetic import Arithmetic

Tile = list[list[Value]]  # by row, then by vector
Words = Callable[[Int], Iterable[Value]]  # loads the vectors of weights for a word of k


class Accumulator:
    """A tile's sums, which start at zero. Types change the instruction, and not the loops around it."""

    def __init__(self, f: Function, arithmetic: Arithmetic, rows: int, vectors: int) -> None:
        self.arithmetic = arithmetic
        zero = f.const(0, arithmetic.total, arithmetic.lanes)
        self._sums = [[f.var(zero) for _ in range(vectors)] for _ in range(rows)]

    @staticmethod
    def of(f: Function, arithmetic: Arithmetic, rows: int, vectors: int) -> "Accumulator":
        if arithmetic.instruction == "diagonal":
            return _Diagonal(f, arithmetic, rows, vectors)
        if arithmetic.instruction == "short_dot":
            return _Short(f, arithmetic, rows, vectors)
        if arithmetic.instruction == "matrix_dot" and rows > 1:
            return _Paired(f, arithmetic, rows, vectors)
        return Accumulator(f, arithmetic, rows, vectors)

    def read(self) -> Tile:
        return [[x.value for x in row] for row in self._sums]

    def write(self, tile: Tile) -> None:
        for sums, values in zip(self._sums, tile, strict=True):
            for total, value in zip(sums, values, strict=True):
                total.value = value

    def add(self, tile: Tile) -> None:
        self.write([[x + y for x, y in zip(*rows, strict=True)] for rows in zip(self.read(), tile, strict=True)])

    def multiply(self, src: Sequence[View], weights: Words, words: int) -> None:
        """Adds the first `words` words of each row of `src` times those of the weights."""
        multiply = small_dot if self.arithmetic.instruction == "small_dot" else dot
        for word in range(words):
            b = list(weights(word))
            for row, sums in zip(src, self._sums, strict=True):
                a = self._broadcast(row.at(word * self.arithmetic.depth))
                for total, vector in zip(sums, b, strict=True):
                    total.value = multiply(total.value, a, vector)

    def _broadcast(self, word: View) -> Value:
        a = load(word.pointer, word.dtype, self.arithmetic.depth).bitcast(F32 if word.dtype == F32 else U32)
        return a.splat(self.arithmetic.lanes).bitcast(self.arithmetic.a)


class _Diagonal(Accumulator):
    """Several products side by side: each vector of weights has rows of its own, along the rows' second axis."""

    def multiply(self, src: Sequence[View], weights: Words, words: int) -> None:
        for v, vector in enumerate(weights(0)):
            for row, sums in zip(src, self._sums, strict=True):
                sums[v].value = dot(sums[v].value, self._broadcast(row.at(0, v)), vector)


class _Short(Accumulator):
    """Bytes without VNNI. Each half of a word has a sum of 16 bits, which is widened only once a step.

    src has 128 added. The sums begin at minus that share, which follows the step's weights, and may wrap on the way.
    """

    def multiply(self, src: Sequence[View], weights: Words, words: int) -> None:
        f = src[0].pointer.f
        starts = [x.bitcast(S16) for x in weights(words)]
        shorts = [[f.var(x) for x in starts] for _ in src]
        for word in f.loop(words, unroll=2):
            b = list(weights(word))
            for row, sums in zip(src, shorts, strict=True):
                a = self._broadcast(row.at(word * self.arithmetic.depth))
                for total, vector in zip(sums, b, strict=True):
                    total.value += add_pairs(a, vector)
        self.add([[add_pairs(x.value, x.value.like(1)) for x in row] for row in shorts])


class _Paired(Accumulator):
    """Arm's 2×2 products: a register holds two columns of two rows, and an instruction takes two words of each."""

    def __init__(self, f: Function, arithmetic: Arithmetic, rows: int, vectors: int) -> None:
        super().__init__(f, arithmetic, rows + rows % 2, vectors)
        self._rows = rows

    def read(self) -> Tile:
        return _regroup(super().read())[: self._rows]

    def write(self, tile: Tile) -> None:
        super().write(_regroup([*tile, tile[-1]] if self._rows % 2 else tile))

    def multiply(self, src: Sequence[View], weights: Words, words: int) -> None:
        arithmetic = self.arithmetic
        depth = arithmetic.depth
        for word in range(0, words, 2):
            rows = [load(row.at(word * depth).pointer, row.dtype, 2 * depth).bitcast(U64) for row in (*src, src[-1])]
            pairs = [rows[i].shuffle([0, 1], rows[i + 1]).bitcast(arithmetic.a) for i in range(0, len(src), 2)]
            for vector, (first, second) in enumerate(zip(weights(word), weights(word + 1), strict=True)):
                for half, order in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                    columns = first.bitcast(U32).shuffle(order, second.bitcast(U32)).bitcast(arithmetic.b)
                    for i, pair in enumerate(pairs):
                        total = self._sums[2 * i + half][vector]
                        total.value = matrix_dot(total.value, pair, columns)


def _regroup(tile: Tile) -> Tile:
    """Turns pairs of rows into 2×2 squares. It is its own inverse."""
    return [
        [upper.shuffle(order, lower) for upper, lower in zip(tile[i], tile[i + 1], strict=True)]
        for i in range(0, len(tile), 2)
        for order in ([0, 1, 4, 5], [2, 3, 6, 7])
    ]
