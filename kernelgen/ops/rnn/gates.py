"""Rows times one of a layer's two matrices, plus its bias.

The columns are packed in another order, in which the gates of a vector of hidden units are neighbours.
"""

from collections.abc import Collection
from dataclasses import dataclass

from kernelgen.config import Rnn
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import round_up
from kernelgen.lang import CACHE_LINE, Int, Value, View, load, minimum
from kernelgen.ops.product import (
    Columns,
    Matrix,
    Original,
    Panels,
    Product,
    Region,
    Scratch,
    Staging,
    find_balance,
    pack,
    whole_tiles,
)
from kernelgen.ops.program import Arguments
from kernelgen.schedules import rnn


@dataclass(frozen=True)
class Gates:
    config: Rnn
    suffix: str  # of the arguments' names
    product: Product
    n: int
    k: int
    offset: int  # in the packed data

    @classmethod
    def of(
        cls, config: Rnn, target: Target, schedule: rnn.RnnSchedule, suffix: str, rows: int | None, offset: int = 0
    ) -> "Gates":
        """The product with the matrix `ih` or `hh`. `rows` is the number of rows that it multiplies, if fixed."""
        factors = rnn.factors(config, target, is_recurrent=suffix == "hh")
        blocking = rnn.blocking(config, target, schedule, rows, factors)
        typical = rnn.typical_chunk(config, schedule) if suffix == "ih" else rnn.typical(config, "batch")
        product = Product(factors, blocking, typical, (0, 2**31) if rows is None else (rows, rows))
        return cls(config, suffix, product, factors.n or 0, factors.k or 0, offset)

    @property
    def _weights_offset(self) -> int:
        """The bias comes first in the packed data, as a plain vector, and then any balance."""
        floats = self.n + (self.k if self.product.factors.balances else 0)
        return self.offset + round_up(floats * F32.bytes, CACHE_LINE)

    @property
    def end(self) -> int:
        return self._weights_offset + self.product.format.size(self.k, self.n)

    def _bias(self, packed: Value) -> View:
        return View(packed + self.offset, F32)

    def _balance(self, packed: Value) -> View | None:
        return self._bias(packed).at(self.n) if self.product.factors.balances else None

    def _panels(self, packed: Value) -> Panels:
        return Panels(self.product.format, packed + self._weights_offset, self.k)

    def pack(self, args: Arguments, packed: Value) -> None:
        lanes = self.product.factors.arithmetic.lanes
        gates = self.config.gates
        hidden = self.config.hidden
        bias = args.view(f"bias_{self.suffix}")
        weights = Original(args.view(f"weights_{self.suffix}").T, along_k=True, balance=self._balance(packed))
        if weights.balance:  # the bias's place is still free
            find_balance(weights.view, self.k, gates * hidden, weights.balance, lanes, self._bias(packed))
        for vector in args.f.loop(self.n // lanes):
            unit = vector // gates * lanes
            column = vector % gates * hidden + unit  # in the caller's order
            count = minimum(hidden - unit, lanes) if hidden % lanes else lanes
            self._bias(packed).at(vector * lanes).store(bias.at(column).load(lanes, count))
            pack(self._panels(packed), Columns(vector * lanes, count, 1, lanes), 0, self.k, weights, column=column)

    def staged_bytes(self, rows: Int) -> Int:
        staging = Staging(self.product.factors)
        return rows * staging.row_bytes(self.k) if staging.needed else 0

    def staged(self, packed: Value, src: View, rows: Int, scratch: Value) -> View:
        """The rows as `multiply` takes them: in place, or rounded into `scratch`."""
        staging = Staging(self.product.factors)
        if not staging.needed:
            return src
        staged = staging.rows(scratch, self.k)
        staging.stage(src, staged, rows, self.k, balance=self._balance(packed))
        return staged

    def multiply(
        self, packed: Value, first: Int, count: int, src: View, rows: Int, counts: Collection[int] | None, out: View
    ) -> None:
        """Computes `count` columns, or up to the last. `counts` has the values that `rows` can take, if few."""
        weights = self._panels(packed)
        width = self.product.blocking.block_n
        notes = Staging(self.product.factors).notes(self.k).offset

        def add_bias(column: Int, sums: Value) -> Value:
            return sums + load(self._bias(packed).at(column).pointer, F32, sums.lanes, aligned=True)

        for offset in packed.f.loop(0, count if self.n % count == 0 else minimum(self.n - first, count), width):
            left = first + offset
            region = Region(0, rows, left, left + width if self.n % width == 0 else minimum(left + width, self.n))
            sink = Scratch(out.at(0, -first), add_bias)
            self.product.multiply(Matrix(src, whole_tiles(counts), notes), weights, region, sink, self.k)
