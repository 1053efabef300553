"""Winograd's packed data: the constants, what `evenness` keeps, the transformed weights, and the 3×3 windows."""

from dataclasses import dataclass, replace

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import DTYPES, F32, F64
from kernelgen.lang import Int, Value, View, first_lanes, select, widen
from kernelgen.ops.constants import Constants
from kernelgen.ops.conv.evenness import Evenness
from kernelgen.ops.conv.transforms import Transform
from kernelgen.ops.product import Columns, Format, Original, Panels, pack
from kernelgen.ops.program import Arguments


@dataclass(frozen=True)
class WinogradWeights:
    config: Conv2d
    constants: Constants
    transform: Transform
    format: Format  # of the transformed weights
    are_transformed: bool = True  # or else only the windows are kept

    @property
    def name(self) -> str:
        windows = f"windows {self._windows_format.name}"
        return f"winograd_{self.transform.outputs}x3 {self.format.name}, {windows}" if self.are_transformed else windows

    @property
    def bytes(self) -> int:
        return self._windows_offset + self._windows_format.size(9 * self.config.channels, self.config.out_channels)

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
        size = self.format.size(self.transform.inputs**2 * self.config.channels, self.config.out_channels)
        return self._transformed_offset + (size if self.are_transformed else 0)

    def evenness(self, packed: Value) -> Evenness:
        return Evenness(packed + self.constants.bytes, self.config.channels, self._lanes, self.transform.outputs)

    def transformed(self, packed: Value) -> Panels:
        """Returns the transformed weights. k runs over the positions, and within each over the input channels."""
        return Panels(self.format, packed + self._transformed_offset, self.transform.inputs**2 * self.config.channels)

    def windows(self, packed: Value) -> Panels:
        """Returns the 3×3 weights. k runs over the input channels, and within each over the 9 taps."""
        return Panels(self._windows_format, packed + self._windows_offset, 9 * self.config.channels)

    def pack(self, args: Arguments, packed: Value) -> None:
        f, lanes = args.f, self._lanes
        total = self.config.out_channels
        operand = self.config.weights
        self.constants.pack(args, packed)
        weights = replace(args.view("weights"), strides=(9, 1, 9 * self.config.channels))
        taps = View(f.stack(4 * 9 * lanes), F32, (lanes, 1))
        for column in f.loop(0, total, lanes):
            vector = Columns(column, lanes, 1, lanes)
            centre = f.const(0, F32, lanes)
            if operand.zero_point:
                values = replace(
                    args.view("weights_zero_point"), strides=(1 if operand.zero_point == "channel" else 0,)
                )
                centre = widen(values.at(column).load(lanes, total - column))
            for channel in f.loop(self.config.channels):
                for tap in f.loop(9):
                    centred = widen(weights.at(channel, tap, column).load(lanes, total - column)) - centre
                    taps.at(tap).store(select(first_lanes(f, lanes, total - column), centred, 0))
                pack(self.windows(packed), vector, 9 * channel, 9, Original(taps))
                if self.are_transformed:
                    self._pack_transformed(packed, vector, channel, taps)
        self.evenness(packed).survey(self.windows(packed), total, DTYPES[operand.dtype].is_float)

    def _pack_transformed(self, packed: Value, vector: Columns, channel: Int, taps: View) -> None:
        """Packs G g Gᵀ for one vector of windows. It is computed in f64."""
        f, lanes, size = packed.f, self._lanes, self.transform.inputs
        matrix = View(f.table(self.transform.weights().ravel().tolist(), F64), F64, (3, 1))
        result = View(f.stack(4 * lanes), F32, (lanes, 1))
        for i in f.loop(size):
            for j in f.loop(size):
                exact = f.var(f.const(0, F64, lanes))
                for row in f.loop(3):
                    for tap in range(3):
                        factor = matrix.get(i, row) * matrix.get(j, tap)
                        exact.value += taps.at(3 * row + tap).load(lanes).to(F64) * factor
                result.store(exact.value.to(F32))
                k = (i * size + j) * self.config.channels + channel
                pack(self.transformed(packed), vector, k, 1, Original(result))
