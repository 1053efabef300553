"""Winograd's packed data: the constants, what `evenness` keeps, the transformed weights, and the windows."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import DTYPES, F32, F64
from kernelgen.lang import Int, Value, View, first_lanes, select, widen
from kernelgen.ops.constants import Constants
from kernelgen.ops.conv.evenness import Evenness
from kernelgen.ops.conv.transforms import Transform
from kernelgen.ops.product import Columns, Format, Original, Panels, pack
from kernelgen.ops.program import Arguments
from kernelgen.schedules.conv_winograd import ImageTiling


@dataclass(frozen=True)
class WinogradWeights:
    config: Conv2d
    constants: Constants
    algorithm: str
    format: Format  # of the transformed weights
    are_transformed: bool = True  # or else only the windows are kept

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
        return self._tiling.positions * self._tiling.segments * self.config.channels

    @property
    def _lanes(self) -> int:
        return self.format.arithmetic.lanes

    @property
    def _windows_format(self) -> Format:
        return replace(self.format, width=self._lanes)

    @property
    def _transformed_offset(self) -> int:
        return self.constants.bytes + Evenness.packed_bytes(self.config.channels)

    @property
    def _windows_offset(self) -> int:
        size = self.format.size(self._transformed_k, self.config.out_channels)
        return self._transformed_offset + (size if self.are_transformed else 0)

    def evenness(self, packed: Value) -> Evenness:
        return Evenness(packed + self.constants.bytes, self.config.channels, self._taps, self._lanes, self._tiling)

    def transformed(self, packed: Value) -> Panels:
        """Returns the transformed weights. k runs over the positions, the segments and the input channels."""
        return Panels(self.format, packed + self._transformed_offset, self._transformed_k)

    def windows(self, packed: Value) -> Panels:
        """Returns the weights as given. k runs over the input channels, and within each over the taps."""
        return Panels(self._windows_format, packed + self._windows_offset, self._taps * self.config.channels)

    def pack(self, args: Arguments, packed: Value) -> None:
        f, lanes = args.f, self._lanes
        total = self.config.out_channels
        operand = self.config.weights
        self.constants.pack(args, packed)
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
                    self._pack_transformed(packed, vector, channel, taps)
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

    def _pack_transformed(self, packed: Value, vector: Columns, channel: Int, taps: View) -> None:
        """Packs G g Gᵀ, or in 1-D G g, for one vector of windows. It is computed in f64."""
        f, lanes = packed.f, self._lanes
        height, width = self.config.kernel
        across = self._along_row()
        down = across if self._tiling.axes == 2 else np.ones((1, 1))
        rows, columns = (View(f.table(x.ravel().tolist(), F64), F64, (x.shape[1], 1)) for x in (down, across))
        result = View(f.stack(4 * lanes), F32, (lanes, 1))
        for i in f.loop(len(down)):
            for j in f.loop(len(across)):
                exact = f.var(f.const(0, F64, lanes))
                for row in f.loop(height):
                    for tap in f.loop(width, unroll=height):
                        factor = rows.get(i, row) * columns.get(j, tap)
                        exact.value += taps.at(width * row + tap).load(lanes).to(F64) * factor
                result.store(exact.value.to(F32))
                k = (i * len(across) + j) * self.config.channels + channel
                pack(self.transformed(packed), vector, k, 1, Original(result))
