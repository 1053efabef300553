"""Winograd for a few tiles and many weights, whose transformed form would take longer to read than to compute.

The weights stay 3×3, and are transformed in registers on their way into the products of a whole row of positions. A
*chunk* of them stays in L1 for all the rows. G's scale factors move to the inputs.
"""

from functools import partial

from kernelgen.config import Conv2d
from kernelgen.dtypes import F32
from kernelgen.lang import CACHE_LINE, Int, Value, View, ceil_div, equal, fma, minimum, round_up, select
from kernelgen.ops.conv.panels import Lookahead
from kernelgen.ops.conv.winograd import Winograd
from kernelgen.ops.program import Arguments
from kernelgen.ops.tile import Accumulator
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_winograd import WinogradSchedule
from kernelgen.targets import Target


class CompactWinograd(Winograd):
    def __init__(self, config: Conv2d, target: Target, schedule: WinogradSchedule) -> None:
        super().__init__(config, target, schedule)
        self.input_scales = self.transform.scales()

    def packed_size(self, args: Arguments) -> Int:
        return 4 * 9 * self.channels * round_up(self.config.out_channels, self.lanes)

    def _taps(self, packed: Value, column: Int) -> View:
        """Of one vector of output channels, by input channel and tap."""
        return View(packed + column * (4 * 9 * self.channels), F32, (9 * self.lanes, self.lanes, 1))

    def pack(self, args: Arguments, packed: Value) -> None:
        f, total = args.f, self.config.out_channels
        weights = View(args.pointer("weights"), F32, (1, 9 * self.channels))
        for column in f.loop(0, total, self.lanes):
            for tap in f.loop(9 * self.channels):
                self._taps(packed, column).at(0, tap).store(weights.at(tap, column).load(self.lanes, total - column))

    def _multiply(self, args: Arguments, count: Value, column: Value, inputs: Value, products: Value) -> None:
        f, size, taps = args.f, self.transform.inputs, self._taps(args.packed, column)
        points = View(f.table([*self.transform.points, 0], F32), F32)
        stride = ceil_div(4 * 9 * self.lanes, size * ceil_div(count, self.schedule.rows))
        for first in f.loop(0, max(self.channels, 1), self.schedule.chunk):
            depth = minimum(self.channels - first, self.schedule.chunk)
            ahead = f.var(taps.at(first + depth).pointer)
            for i in f.loop(size):
                # At infinity a column of the window gives its last tap, just as at 0 it gives its first.
                weights = taps.at(first, select(equal(i, size - 1), 6, 0)).pointer
                for row, rows in self._parts(count):
                    a = View(inputs, F32, self.input_strides).at(i * size, row, first).pointer
                    c = View(products, F32, self.product_strides).at(i * size, row).pointer
                    parameters = a, weights, c, points.get(i), first, depth, ahead.value, stride
                    args.call(f"tile_{rows}", partial(self._positions, rows), *parameters)
                    ahead.value += depth * stride

    def _positions(self, rows: int, args: Arguments, *parameters: Value) -> None:
        """One row of positions, of some tiles, for one chunk. At the point 0 it reads just one row of each window."""
        f, size, lanes = args.f, self.transform.inputs, self.lanes
        inputs, weights, products, point, first, depth, cursor, stride = parameters
        a, c = View(inputs, F32, self.input_strides), View(products, F32, self.product_strides)
        sums = [Accumulator(f, Arithmetic.floats(self.target), rows, 1) for _ in range(size)]
        for _ in f.when(first > 0):
            for j, acc in enumerate(sums):
                acc.write([[c.at(j, i).load(lanes)] for i in range(rows)])
        lines = ceil_div(4 * 9 * lanes, size * ceil_div(self.fewest_tiles, self.schedule.rows) * CACHE_LINE)
        ahead = Lookahead(f.var(cursor), stride, lines * self.schedule.prefetch)
        for at_zero in f.branch(point.eq(0)):
            for k in f.loop(depth, unroll=self.schedule.unroll):
                ahead.step()
                g = [self._taps(weights, 0).at(k, tap).load(lanes) for tap in range(3 if at_zero else 9)]
                row = g if at_zero else [fma(fma(g[j + 6], point, g[j + 3]), point, g[j]) for j in range(3)]
                for j, value in enumerate(self.transform.evaluate(row)):
                    sums[j].add([a[j, i] for i in range(rows)], k, lambda *_, value=value: value)
        for j, acc in enumerate(sums):
            for i, (total,) in enumerate(acc.read()):
                c.at(j, i).store(total)
