"""Winograd for a few tiles and many weights, whose transformed form would take longer to read than to compute.

The weights stay 3×3, and are transformed in registers on their way into the products of a whole row of positions. A
*chunk* of them stays in L1 for all the rows. G's scale factors move to the inputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.lang import Int, Value, View, equal, fma, minimum, select
from kernelgen.ops.conv.transforms import Transform
from kernelgen.ops.conv.winograd_2d import Winograd2d
from kernelgen.ops.product import Columns, Matrix, Panels, Region, Scratch, Weights
from kernelgen.ops.product.rows import Share
from kernelgen.ops.product.weights import Block, Prefetcher, Reader
from kernelgen.ops.program import Arguments
from kernelgen.schedules.conv_winograd import WinogradSchedule


@dataclass(frozen=True)
class TransformedRow(Weights):
    """One row of positions for one vector of output channels. The product's k is the input channel."""

    taps: Panels  # whose k runs over the channels, and within each over the 9 taps
    vector: Columns
    transform: Transform
    row: Int
    point: Value | None  # None at 0 and at infinity, where a column of the window gives just its first or its last tap

    def reader(self, columns: Columns, k: Int, entry: Int = 0) -> Reader:
        at_infinity = equal(self.row, self.transform.inputs - 1)
        taps = self.taps.reader(self.vector, 9 * k + select(at_infinity, 6, 0))
        point = self.point

        def read(k: Int, _: Int) -> Iterator[Value]:
            g = [x for tap in range(3 if point is None else 9) for x in taps(9 * k + tap, 0)]
            row = g if point is None else [fma(fma(g[j + 6], point, g[j + 3]), point, g[j]) for j in range(3)]
            return self.transform.evaluate(row)

        return read

    def next_block(self, columns: Columns, block: Block, step: int, share: Share, sharers: int) -> Prefetcher:
        """The tiles of all rows share out the next chunk."""
        rows = self.transform.inputs
        chunk = Block(9 * block.first, 9 * block.length, self.vector.first, self.vector.first + self.vector.count)
        among_all = Share(self.row * share.count + share.index, rows * share.count)
        return self.taps.next_block(self.vector, chunk, 9 * step, among_all, rows * sharers)

    def just_ahead(self, columns: Columns, block: Block, step: int) -> Prefetcher:
        return self.next_block(columns, block, step, Share(), 1)


class CompactWinograd(Winograd2d):
    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule)
        size, lanes, product = self.transform.inputs, self.lanes, self.product
        self.input_scales = self.transform.scales()
        # A register tile is the positions of one row, side by side.
        arithmetic = replace(product.factors.arithmetic, instruction="diagonal")
        factors = replace(product.factors, arithmetic=arithmetic, n=size * lanes)
        blocking = replace(product.blocking, vectors=size, block_k=schedule.chunk, block_n=size * lanes)
        self.product = replace(product, factors=factors, blocking=blocking)
        self.product_strides = schedule.band * size * lanes, lanes, size * lanes, 1

    def _multiply(self, args: Arguments, start: Int, count: Value, column: Value, inputs: View, products: View) -> None:
        f = args.f
        points = View(f.table([*self.transform.points, 0], F32), F32)
        for first in f.loop(0, max(self.channels, 1), self.schedule.chunk):
            for i in f.loop(self.transform.inputs):
                for is_plain in f.branch(points.get(i).eq(0)):
                    point = None if is_plain else points.get(i)
                    args.call(self._multiply_row, count, column, first, i, point, inputs, products)

    def _multiply_row(
        self,
        args: Arguments,
        count: Int,
        column: Int,
        first: Int,
        i: Int,
        point: Value | None,
        inputs: View,
        products: View,
    ) -> None:
        """Multiplies one row of positions for one chunk. It needs every register, and so a function of its own."""
        size, lanes, chunk = self.transform.inputs, self.lanes, self.schedule.chunk
        position, tile, _ = inputs.strides
        depth = chunk if self.channels and self.channels % chunk == 0 else minimum(self.channels - first, chunk)
        rows = Matrix(replace(inputs, strides=(tile, 1, position)).at(0, 0, i * size), self.cut)
        sums = Scratch(products[i, 0])
        windows = self.weights.windows(args.packed)
        vector = Columns(column, lanes, 1, lanes)
        weights = TransformedRow(windows, vector, self.transform, i, point)
        region = Region(0, count, 0, size * lanes)
        self.product.multiply(rows, weights, region, sums, depth, first=first, resumes=first > 0)
