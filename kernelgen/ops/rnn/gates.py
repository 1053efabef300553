"""Rows times one of a layer's two matrices, plus its bias.

The columns are packed in another order, in which the gates of a vector of hidden units are neighbours.
"""

from collections.abc import Collection
from dataclasses import dataclass

from kernelgen.config import Operand, Rnn
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.ir.algebra import round_up
from kernelgen.lang import Int, Value, View, minimum
from kernelgen.ops.product import Columns, Matrix, Original, Panels, Product, Region, Scratch, pack, whole_tiles
from kernelgen.ops.program import Arguments
from kernelgen.schedules import rnn
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.product import Factors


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
        """For the matrix `ih` or `hh`. `rows` is their number, if that is fixed."""
        n, k = config.gates * round_up(config.hidden, target.lanes), config.input if suffix == "ih" else config.hidden
        factors = Factors(Arithmetic.floats(target), n, k, weights=Operand(const=True))
        blocking = rnn.blocking(config, target, schedule, rows, k)
        typical = rnn.typical_rows(config, schedule)[suffix == "hh"]
        product = Product(factors, blocking, typical, (0, 2**31) if rows is None else (rows, rows))
        return cls(config, suffix, product, n, k, offset)

    @property
    def end(self) -> int:
        return self.offset + sum(self.product.format.size(k, self.n) for k in (1, self.k))

    def _panels(self, packed: Value) -> tuple[Panels, Panels]:
        """The bias as a matrix of one row, and the weights."""
        fmt, start = self.product.format, packed + self.offset
        return Panels(fmt, start, 1), Panels(fmt, start + fmt.size(1, self.n), self.k)

    def pack(self, args: Arguments, packed: Value) -> None:
        lanes, gates, hidden = self.product.factors.arithmetic.lanes, self.config.gates, self.config.hidden
        bias = Original(View(args.pointer(f"bias_{self.suffix}"), F32, (0, 1)))
        weights = Original(args.view(f"weights_{self.suffix}").T, along_k=True)
        for vector in args.f.loop(self.n // lanes):
            unit = vector // gates * lanes
            columns = Columns(vector * lanes, minimum(hidden - unit, lanes) if hidden % lanes else lanes, 1, lanes)
            for panels, original in zip(self._panels(packed), (bias, weights), strict=True):
                pack(panels, columns, 0, panels.k, original, column=vector % gates * hidden + unit)

    def multiply(
        self, packed: Value, first: Int, count: int, src: View, rows: Int, counts: Collection[int] | None, out: View
    ) -> None:
        """`count` columns, or up to the last. `counts` has the values that `rows` can take, where those are few."""
        (bias, weights), width = self._panels(packed), self.product.blocking.block_n
        lanes = self.product.factors.arithmetic.lanes

        def add_bias(column: Int, sums: Value) -> Value:
            (vector,) = bias.reader(Columns(column, lanes, 1, lanes), 0)(0, 0)
            return sums + vector

        for offset in packed.f.loop(0, count if self.n % count == 0 else minimum(self.n - first, count), width):
            left = first + offset
            region = Region(0, rows, left, left + width if self.n % width == 0 else minimum(left + width, self.n))
            sink = Scratch(out.at(0, -first), add_bias)
            self.product.multiply(Matrix(src, whole_tiles(counts)), weights, region, sink, self.k)
