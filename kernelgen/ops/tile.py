"""The register tile: rows of src, a word at a time in every lane, times vectors of weights.

Matmul, brgemm, convolution and RNN gates all multiply here. Types change the instruction, not the loops.
"""

from collections.abc import Callable, Sequence

from kernelgen.dtypes import F32, U32, U64
from kernelgen.lang import Function, Int, Value, View, dot, load, matrix_dot, small_dot
from kernelgen.schedules.arithmetic import Arithmetic

Tile = list[list[Value]]  # by row, then by vector


class Accumulator:
    def __init__(self, f: Function, arithmetic: Arithmetic, rows: int, vectors: int) -> None:
        """Starts at zero."""
        self.f, self.arithmetic, self.rows, self.vectors = f, arithmetic, rows, vectors
        self._paired = arithmetic.instruction == "matrix_dot" and rows > 1
        zero = f.const(0, arithmetic.total, arithmetic.lanes)
        self._sums = [[f.var(zero) for _ in range(vectors)] for _ in range(rows + rows % 2 * self._paired)]

    def read(self) -> Tile:
        return self._regroup([[x.value for x in row] for row in self._sums])[: self.rows]

    def write(self, tile: Tile) -> None:
        for sums, values in zip(self._sums, self._regroup([*tile, tile[-1]][: len(self._sums)]), strict=True):
            for total, value in zip(sums, values, strict=True):
                total.value = value

    def add(self, src: Sequence[View], k: Int, weights: Callable[[int, int], Value], words: int = 1) -> None:
        """Adds `words` words of each row of `src`, from its element `k` on, times `weights(word, vector)`."""
        arithmetic = self.arithmetic
        if self._paired:
            for word in range(0, words, 2):
                self._add_pairs([row.at(k + word * arithmetic.depth) for row in src], word, weights)
            return
        multiply = small_dot if arithmetic.instruction == "small_dot" else dot
        for word in range(words):
            b = [weights(word, vector) for vector in range(self.vectors)]
            for row, sums in zip(src, self._sums, strict=True):
                pointer = row.at(k + word * arithmetic.depth).pointer
                a = load(pointer, row.dtype, arithmetic.depth).bitcast(F32 if row.dtype == F32 else U32)
                a = a.splat(arithmetic.lanes).bitcast(arithmetic.a)
                for total, vector in zip(sums, b, strict=True):
                    total.value = multiply(total.value, a, vector)

    def _add_pairs(self, src: Sequence[View], word: int, weights: Callable[[int, int], Value]) -> None:
        """A register holds two columns of two rows, and takes two words of each."""
        arithmetic = self.arithmetic
        rows = [load(row.pointer, row.dtype, 2 * arithmetic.depth).bitcast(U64) for row in (*src, src[-1])]
        pairs = [rows[i].shuffle([0, 1], rows[i + 1]).bitcast(arithmetic.a) for i in range(0, len(src), 2)]
        for vector in range(self.vectors):
            first, second = (weights(word + i, vector).bitcast(U32) for i in range(2))
            for half, order in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                columns = first.shuffle(order, second).bitcast(arithmetic.b)
                for i, pair in enumerate(pairs):
                    total = self._sums[2 * i + half][vector]
                    total.value = matrix_dot(total.value, pair, columns)

    def _regroup(self, tile: Tile) -> Tile:
        """From rows to 2×2 squares, and equally back."""
        if not self._paired:
            return tile
        return [
            [upper.shuffle(order, lower) for upper, lower in zip(tile[i], tile[i + 1], strict=True)]
            for i in range(0, len(tile), 2)
            for order in ([0, 1, 4, 5], [2, 3, 6, 7])
        ]
