"""u8 by s8 on x86 without VNNI, where the weights' values decide the instruction.

`pmaddubsw` multiplies bytes in three instructions where widening them takes four, but its sums of two products saturate
at 16 bits. Weights from −64 to 64 cannot reach that, and quantisers offer that range for such CPUs. So the kernel has
both ways, and packing looks at the weights and notes which one is exact.
"""

from collections.abc import Iterator
from dataclasses import replace

from kernelgen.config import Conv2d
from kernelgen.hardware.dtypes import S8, S32
from kernelgen.lang import CACHE_LINE, Value, View, maximum, reduce
from kernelgen.ops.conv.direct import Direct
from kernelgen.ops.program import Arguments, CallPlan, Either
from kernelgen.schedules import conv_direct, tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.conv_direct import DirectSchedule

LARGEST = 64  # 2 × 255 × 64 fits in s16


class SevenOrEightBits(Either[Conv2d, DirectSchedule]):
    def __init__(self, wide: Direct, small: Arithmetic) -> None:
        config, target, schedule = wide.config, wide.target, wide.schedule
        super().__init__(config, target, schedule)
        rows = min(schedule.rows, tile.most_rows(small, target, schedule.vectors))
        self.wide = wide
        factors = conv_direct.factors(config, target, small, schedule.gathers)
        self.small = type(wide)(config, target, replace(schedule, rows=rows), factors)
        self.packed_format = f"{self.small.packed_format} or {self.wide.packed_format}"
        self._choice_at = max(self.small.packed_bytes, self.wide.packed_bytes)
        self.packed_bytes = self._choice_at + CACHE_LINE

    def pack(self, args: Arguments, packed: Value) -> None:
        f, lanes = args.f, self.target.lanes
        weights = View(args.pointer("weights"), S8)
        largest = f.var(f.const(0, S32, lanes))
        for i, count in f.pieces(0, self.config.out_channels * self.wide.depth * self.wide.taps, lanes):
            largest.value = maximum(largest.value, abs(weights.at(i).load(lanes, count).to(S32)))
        View(packed + self._choice_at, S32).set(0, reduce(largest.value, maximum))
        for way in self._chosen(packed):
            way.pack(args, packed)

    def chosen(self, args: Arguments) -> Iterator[Direct]:
        return self._chosen(args.packed)

    def _chosen(self, packed: Value) -> Iterator[Direct]:
        for is_small in packed.f.branch(View(packed + self._choice_at, S32).get() <= LARGEST):
            yield self.small if is_small else self.wide

    def plan(self, args: Arguments) -> CallPlan:
        """Plans for both ways, so that the plan may be made before the weights are packed."""
        small, wide = self.small.plan(args), self.wide.plan(args)
        return replace(wide, thread_bytes=maximum(small.thread_bytes, wide.thread_bytes))
