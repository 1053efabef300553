"""Columns of a matmul's packed weights, decoded: how a tied embedding's rows are looked up. A task is one column."""

from kernelgen.hardware.dtypes import F32
from kernelgen.lang import Int, Value, View, clamp, minimum, widen
from kernelgen.ops.matmul import Multiplication
from kernelgen.ops.product import Columns, Panels
from kernelgen.ops.product.rounding import restore
from kernelgen.ops.program import Arguments, CallPlan


class LookUp(Multiplication):
    """It packs as the product does, so the two share one copy. Any scale is a group's."""

    def plan(self, args: Arguments) -> CallPlan:
        return CallPlan(args.size("m") * 8 * (self.config.k or 0))

    def work(self, args: Arguments, phase: Value) -> Int:
        return self.plan(args).work

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return args.size("m")

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        k = self.config.k or 0
        fmt = self.product.format
        factors = self.product.factors
        lanes = fmt.arithmetic.lanes
        depth = fmt.arithmetic.depth
        panels = self.weights(args, local, 0)
        assert isinstance(panels, Panels)
        spilled = f.stack(4 * lanes)

        def element(vector: Value, place: Int) -> Value:
            View(spilled, vector.dtype).store(vector)
            return View(spilled, vector.dtype).get(place)

        for row in f.loop(begin, end):
            column = clamp(args.view("src").get(row), 0, (self.config.n or 1) - 1)
            dst = args.view("dst")[row]
            lane = column % lanes
            vector = Columns(column - lane, lanes, 1, lanes)
            for first in f.loop(0, k, fmt.section or k):
                zero = element(panels.zero_points(vector, first)[0], lane).to(F32)
                scale = widen(element(panels.header("scale", vector, first)[0], lane)) if fmt.section else 1
                for start in f.loop(first, minimum(first + (fmt.section or k), k), factors.step):
                    for word in range(factors.words):
                        words = panels.elements(panels.row(vector, start, 0), word)
                        for i in range(depth):
                            place = start + word * depth + i
                            for _ in f.when(place < k):
                                dst.set(place, (widen(element(words, lane * depth + i)) - zero) * scale)
            if factors.scales_spans:
                restore(dst, k, factors, self.kept_balance(args.packed, 0))
