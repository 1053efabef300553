"""Winograd's packed data: the constants, what `evenness` keeps, the transformed weights, and the windows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import DTYPES, F32, F64
from kernelgen.lang import CACHE_LINE, Int, Value, View, first_lanes, round_up, select, widen
from kernelgen.ops.constants import Constants
from kernelgen.ops.conv.evenness import Evenness
from kernelgen.ops.conv.packing import GroupWeights, pack_computed
from kernelgen.ops.conv.transforms import Transform
from kernelgen.ops.product import Columns, Format, Original, Panels, pack
from kernelgen.ops.program import Arguments
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_winograd import ImageTiling
from kernelgen.schedules.product import Factors


@dataclass(frozen=True)
class WinogradWeights:
    config: Conv2d
    constants: Constants
    algorithm: str
    factors: Factors  # of the product at one position
    are_transformed: bool = True  # or else only the windows are kept

    @property
    def format(self) -> Format:
        """That of the transformed weights."""
        return Format.of(self.factors)

    @property
    def position_k(self) -> int:
        """The rows of k from one position to the next."""
        return self._tiling.segments * self._segment_k

    @property
    def _segment_k(self) -> int:
        return self.factors.skippable or self.config.channels

    @property
    def name(self) -> str:
        windows = f"windows {self._windows_format.name}"
        return f"{self.algorithm} {self.format.name}, {windows}" if self.are_transformed else windows

    @property
    def bytes(self) -> int:
        return self._windows_offset + self._windows_format.size(
            self._taps * self.config.channels, self.config.out_channels
        )

    @property
    def _tiling(self) -> ImageTiling:
        return ImageTiling.of(self.config, self.algorithm)

    @property
    def _taps(self) -> int:
        return self.config.kernel[0] * self.config.kernel[1]

    @property
    def _transformed_k(self) -> int:
        return self._tiling.positions * self.position_k

    @property
    def _lanes(self) -> int:
        return self.format.arithmetic.lanes

    @property
    def _windows_format(self) -> Format:
        return Format(Arithmetic(self._lanes), F32, 1, width=self._lanes)

    @property
    def _balance_offset(self) -> int:
        return self.constants.bytes + Evenness.packed_bytes(self.config.channels)

    @property
    def _transformed_offset(self) -> int:
        return self._balance_offset + round_up(4 * self.config.channels * self.factors.balances, CACHE_LINE)

    @property
    def _windows_offset(self) -> int:
        size = self.format.size(self._transformed_k, self.config.out_channels)
        return self._transformed_offset + (size if self.are_transformed else 0)

    def evenness(self, packed: Value) -> Evenness:
        return Evenness(packed + self.constants.bytes, self.config.channels, self._taps, self._lanes, self._tiling)

    def balance(self, packed: Value) -> View | None:
        """Returns the balance of the input channels, if the products are rounded."""
        return View(packed + self._balance_offset, F32) if self.factors.balances else None

    def transformed(self, packed: Value) -> Panels:
        """Returns the transformed weights. k runs over the positions, the segments and the input channels."""
        return Panels(self.format, packed + self._transformed_offset, self._transformed_k)

    def windows(self, packed: Value) -> Panels:
        """Returns the weights as given. k runs over the input channels, and within each over the taps."""
        return Panels(self._windows_format, packed + self._windows_offset, self._taps * self.config.channels)

    def pack(self, args: Arguments, packed: Value) -> None:
        f, lanes = args.f, self._lanes
        total = self.config.out_channels
        self.constants.pack(args, packed)
        if balance := self.balance(packed):  # the windows' place is still free
            GroupWeights(args, self.config, 0, total).find_balance(balance, self.windows(packed).pointer, lanes)
        operand = self.config.weights
        weights = replace(args.view("weights"), strides=(self._taps, 1, self._taps * self.config.channels))
        taps = View(f.stack(4 * self._taps * lanes), F32, (lanes, 1))
        for column in f.loop(0, total, lanes):
            vector = Columns(column, lanes, 1, lanes)
            centre = f.const(0, F32, lanes)
            if operand.zero_point:
                values = replace(
                    args.view("weights_zero_point"), strides=(1 if operand.zero_point == "channel" else 0,)
                )
                centre = widen(values.at(column).load(lanes, total - column))
            for channel in f.loop(self.config.channels):
                for tap in f.loop(self._taps):
                    centred = widen(weights.at(channel, tap, column).load(lanes, total - column)) - centre
                    taps.at(tap).store(select(first_lanes(f, lanes, total - column), centred, 0))
                pack(self.windows(packed), vector, self._taps * channel, self._taps, Original(taps))
            if self.are_transformed:
                self._pack_transformed(packed, vector)
        self.evenness(packed).survey(self.windows(packed), total, DTYPES[operand.dtype].is_float)

    def _along_row(self) -> NDArray[np.float64]:
        """Returns the factor of each tap of a row in the transformed weight of each point and segment."""
        tiling, taps = self._tiling, self.config.kernel[1]
        g = Transform(tiling.outputs, tiling.taps).weights()
        matrix = np.zeros((tiling.points, tiling.segments, taps))
        for tap in range(taps):
            segment = min(tap // tiling.outputs, tiling.segments - 1)
            matrix[:, segment, tap] = g[:, tap - segment * tiling.outputs]
        return matrix.reshape(-1, taps)

    def _pack_transformed(self, packed: Value, vector: Columns) -> None:
        """Packs G g Gᵀ, or in 1-D G g, for one vector of the packed windows. It is computed in f64."""
        f, lanes = packed.f, self._lanes
        height, width = self.config.kernel
        across = self._along_row()
        down = across if self._tiling.axes == 2 else np.ones((1, 1))
        rows, columns = (View(f.table(x.ravel().tolist(), F64), F64, (x.shape[1], 1)) for x in (down, across))
        read = self.windows(packed).reader(vector, 0)
        like = Original(View(self.windows(packed).pointer, F32), balance=self.balance(packed))

        def transformed(i: Int, j: Int, channel: Int) -> Value:
            exact = f.var(f.const(0, F64, lanes))
            for row in f.loop(height):
                for tap in f.loop(width, unroll=height):
                    (weights,) = read(self._taps * channel + width * row + tap, 0)
                    exact.value += weights.to(F64) * (rows.get(i, row) * columns.get(j, tap))
            return exact.value.to(F32)

        for i in f.loop(len(down)):
            for j in f.loop(len(across)):
                k = (i * len(across) + j) * self._segment_k
                row = partial(transformed, i, j)
                pack_computed(self.transformed(packed), vector, k, self.config.channels, row, like)
