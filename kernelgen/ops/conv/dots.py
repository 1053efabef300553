"""Direct convolution with so few outputs in a group that a vector across them would be mostly empty.

Vectors run along a row of the window instead, and each output is a dot product.
"""

from dataclasses import replace

from kernelgen.hardware.dtypes import F32
from kernelgen.lang import Int, Value, View, widen
from kernelgen.ops.conv.direct import Direct
from kernelgen.ops.product import InPlace, Weights
from kernelgen.ops.program import Arguments


class Dots(Direct):
    def _format(self) -> tuple[str, int]:
        return "f32 rows", 4 * self.k * self.columns

    def _rows_of_weights(self, packed: Value) -> View:
        """Returns the packed weights, by output channel and k."""
        return View(packed + self.constants.bytes, F32, (self.k, 1))

    def _weights(self, args: Arguments, group: Int) -> Weights:
        return InPlace(lambda _: self._rows_of_weights(args.packed).at(group * self.columns).T, self.lanes)

    def pack(self, args: Arguments, packed: Value) -> None:
        self.constants.pack(args, packed)
        f = args.f
        given = replace(args.view("weights"), strides=(self.k, self.taps, 1))
        rows = self._rows_of_weights(packed)
        for output in f.loop(self.config.out_channels):
            for channel in f.loop(self.depth):
                for tap in f.loop(self.taps):
                    rows.set((output, tap * self.depth + channel), widen(given.get(output, channel, tap)))
