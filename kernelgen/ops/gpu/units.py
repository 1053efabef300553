"""The two ways in which a warp multiplies its part of the tiles: on the tensor cores, or on the FMA units."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from kernelgen.hardware.dtypes import F32, S32
from kernelgen.lang import Value, Var, fma, gpu, select, widen
from kernelgen.ops.gpu.tiles import CHUNK, SharedTile

Fragments = tuple[list[Value], list[Value]]  # a lane's registers of src and of weights, for one step


@dataclass(frozen=True)
class WarpTile:
    """A warp's part of a tile."""

    tile: SharedTile
    first: Value  # row or column
    extent: int
    first_k: Value
    zero_point: Callable[[Value], Value] | None  # of a row or column of the tile


class Unit(ABC):
    step: int  # how far along k one `read` goes

    def __init__(self, src: WarpTile, weights: WarpTile) -> None:
        self.src = src
        self.weights = weights
        self.f = src.first.f
        self.lane = gpu.thread_id(self.f) % gpu.WARP

    @abstractmethod
    def read(self, stage: Value, k: int) -> Fragments: ...

    @abstractmethod
    def multiply(self, fragments: Fragments) -> None: ...

    @abstractmethod
    def places(self) -> list[tuple[Value, Value]]:
        """The row and the column in the tile of each of this lane's results."""

    @abstractmethod
    def sums(self, k: Value) -> list[Value]:
        """Those results, once so much of k has been multiplied."""


class TensorCores(Unit):
    """It works in fragments of 16 rows or columns by 32 bytes of k: four words a lane, one from each quarter.

    Lane 4g + t holds word t of line g of a quarter. Half h of the rows or columns and half q of k make quarter h + 2q
    of src, and quarter 2h + q of weights.
    """

    def __init__(self, src: WarpTile, weights: WarpTile) -> None:
        super().__init__(src, weights)
        self.types = src.tile.dtype, weights.tile.dtype
        self.step = 32 // src.tile.dtype.bytes
        self.row_groups, self.column_groups = range(src.extent // 16), range(weights.extent // 8)
        self.products = {place: self._zeros() for place in product(self.row_groups, self.column_groups)}
        # Σ(a − za)(b − zb) = Σab − zb Σa − za Σb + k za zb. Multiplying by ones gives each lane the sums that it needs.
        self.row_sums = {i: self._zeros() for i in self.row_groups if weights.zero_point}
        self.column_sums = {j: self._zeros() for j in self.column_groups if src.zero_point}

    def _zeros(self) -> list[Var]:
        return [self.f.var(self.f.const(0, F32 if self.types[0].is_float else S32)) for _ in range(4)]

    def read(self, stage: Value, k: int) -> Fragments:
        src, weights = (
            [word for first in range(0, side.extent, 16) for word in self._fragment(side, stage, first, k)]
            for side in (self.src, self.weights)
        )
        return src, weights

    def _fragment(self, side: WarpTile, stage: Value, first: int, k: int) -> list[Value]:
        """The words arrive in the order in which `mma` wants them, in neighbouring registers, so none is moved."""
        tile = side.tile
        size = tile.dtype.bytes
        is_src = side is self.src
        if tile.paired:  # bytes are transposed in pairs and then sorted, so the halves are the even and the odd lines
            offset = tile.offset(side.first_k + self.lane, side.first, k, first)
            words = gpu.load_matrices(stage + offset, transposed=True)
            quarters = [(h, q) for q in (0, 1) for h in (0, 1)] if is_src else product((0, 1), repeat=2)
            return [gpu.pick_bytes(words[2 * q], words[2 * q + 1], range(h, 8, 2)) for h, q in quarters]
        fast, slow = self.lane // 8 % 2, self.lane // 16
        lower, further = (fast, slow) if tile.along_k == is_src else (slow, fast)
        line = lower * 8 + self.lane % 8
        byte = further * CHUNK
        if tile.along_k:
            offset = tile.offset(side.first + line, side.first_k * size + byte, first, k * size)
        else:
            offset = tile.offset(side.first_k + line, side.first * size + byte, k, first * size)
        return gpu.load_matrices(stage + offset, transposed=not tile.along_k)

    def multiply(self, fragments: Fragments) -> None:
        src, weights = fragments
        rows = [src[4 * i : 4 * i + 4] for i in self.row_groups]
        columns = [weights[2 * j : 2 * j + 2] for j in self.column_groups]
        ones = [self.f.const(0x01010101, S32)]
        for (i, j), sums in self.products.items():
            self._add(sums, rows[i], columns[j])
        for i, sums in self.row_sums.items():
            self._add(sums, rows[i], ones * 2)
        for j, sums in self.column_sums.items():
            self._add(sums, ones * 4, columns[j])

    def _add(self, sums: Sequence[Var], a: Sequence[Value], b: Sequence[Value]) -> None:
        for total, value in zip(sums, gpu.multiply_matrices(self.types, a, b, [x.value for x in sums]), strict=True):
            total.value = value

    def places(self) -> list[tuple[Value, Value]]:
        return [
            (
                self._place(self.src, i, index // 2, self.lane // 4),
                self._place(self.weights, j // 2, j % 2, self.lane % 4 * 2 + index % 2),
            )
            for (i, j), index in product(self.products, range(4))
        ]

    def sums(self, k: Value) -> list[Value]:
        k_once = select(self.src.first_k.eq(0), k.to(S32), 0)  # where warps share k, one adds that term
        results = []
        for ((i, j), index), (row, column) in zip(product(self.products, range(4)), self.places(), strict=True):
            total = self.products[i, j][index].value
            if self.weights.zero_point:
                total -= self.weights.zero_point(column) * self.row_sums[i][index].value
            if self.src.zero_point:
                column_sum = self.column_sums[j][index].value
                if self.weights.zero_point:
                    column_sum -= self.weights.zero_point(column) * k_once
                total -= self.src.zero_point(row) * column_sum
            results.append(total)
        return results

    @staticmethod
    def _place(side: WarpTile, fragment: int, half: int, line: Value) -> Value:
        if side.tile.paired:
            return side.first + line * 2 + (16 * fragment + half)
        return side.first + line + (16 * fragment + 8 * half)


class FmaUnits(Unit):
    """The lanes form a 4×8 grid. Each loads vectors of four elements of any type, and widens them to f32."""

    def __init__(self, src: WarpTile, weights: WarpTile) -> None:
        super().__init__(src, weights)
        self.step = 4
        self.grid = (src, self.lane // 8, 4), (weights, self.lane % 8, 8)
        self.rows, self.columns = (self._places(*axis) for axis in self.grid)
        self.products = [[self.f.var(0.0) for _ in self.columns] for _ in self.rows]
        self.zero_points = [widen(weights.zero_point(column)) for column in self.columns] if weights.zero_point else []

    @staticmethod
    def _places(side: WarpTile, position: Value, lanes: int) -> list[Value]:
        """A lane's rows or columns, chosen so that neighbouring lanes read neighbouring lines or chunks."""
        if side.tile.along_k:
            return [side.first + position + i for i in range(0, side.extent, lanes)]
        return [side.first + position * 4 + (i + j) for i in range(0, side.extent, 4 * lanes) for j in range(4)]

    def read(self, stage: Value, k: int) -> Fragments:
        src, weights = (self._elements(stage, k, *axis) for axis in self.grid)
        return src, weights

    @staticmethod
    def _elements(stage: Value, k: int, side: WarpTile, position: Value, lanes: int) -> list[Value]:
        """Load four elements along k for each of the lane's rows or columns in turn."""
        tile = side.tile
        size = tile.dtype.bytes
        elements: list[Value] = []
        for i in range(0, side.extent, lanes if tile.along_k else 4 * lanes):
            if tile.along_k:
                offsets = [tile.offset(side.first + position, side.first_k * size, i, k * size)]
            else:
                byte = (side.first + position * 4) * size
                offsets = [tile.offset(side.first_k, byte, k + step, i * size) for step in range(4)]
            vectors = [gpu.load_shared(stage + offset, tile.dtype, 4) for offset in offsets]
            elements += [widen(vector.lane(j)) for j in range(4) for vector in vectors]
        return elements

    def multiply(self, fragments: Fragments) -> None:
        src, weights = fragments
        if self.zero_points:  # beyond k the weights are then not zero, but src is
            weights = [x - self.zero_points[index // 4] for index, x in enumerate(weights)]
        for step, (i, row) in product(range(4), enumerate(self.products)):
            for j, total in enumerate(row):
                total.value = fma(src[4 * i + step], weights[4 * j + step], total.value)

    def places(self) -> list[tuple[Value, Value]]:
        return list(product(self.rows, self.columns))

    def sums(self, k: Value) -> list[Value]:
        return [total.value for row in self.products for total in row]
