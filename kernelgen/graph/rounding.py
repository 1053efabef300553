"""Rounds float weights to 4-bit or 8-bit codes. This is code that runs at load, a tensor at a time."""

import itertools
from typing import Any, NamedTuple

from kernelgen.graph.primitives import clip, pad, reduce, take_along, where
from kernelgen.hardware.dtypes import CODE_VALUES, DType
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import fixed, move_axis, narrow, pick, reshape, unsqueeze

RANGES = (1.12, 1.09, 1.06, 1.04, 1.02, 1, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87)  # tried for a 4-bit group, over its own


class _Grid(NamedTuple):
    """The values that a group's codes can have."""

    dtype: DType
    scale: Tensor  # bf16, in which no weight is too small to have one
    zero: Tensor | None

    @classmethod
    def over(cls, dtype: DType, least: Tensor, most: Tensor) -> "_Grid":
        low, high = (min(values), max(values)) if (values := CODE_VALUES.get(dtype)) else (dtype.low, dtype.high)
        scale = (most * (1 / high)).apply("max", least * (1 / low)) if low else most * (1 / high) - least * (1 / high)
        grid = cls(dtype, scale.to("bf16"), None)
        return grid if low else grid._replace(zero=clip(grid.in_steps(-least).apply("round"), 0, high))

    def in_steps(self, x: Tensor) -> Tensor:
        scale = self.scale.to("f32")
        return x / where(scale > 0, scale, 1)

    def nearest(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The codes, and their values in steps."""
        builder, steps, zero = x.builder, self.in_steps(x), self.zero or 0
        if self.dtype.is_integer:
            codes = clip(steps.apply("round") + zero, self.dtype.low, self.dtype.high)
            return codes, codes - zero
        values = CODE_VALUES[self.dtype]
        codes = builder.scalar(values.index(min(values)), "f32")
        for lower, upper in itertools.pairwise(sorted(set(values))):
            codes = where(steps > (lower + upper) / 2, builder.scalar(values.index(upper), "f32"), codes)
        return codes, take_along(builder.literal(values, "f32"), 0, codes.to("s64"))


def rounded(rows: Tensor, dtype: DType, group: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The codes of `[n, k]` weights, with their scales and zero points, as the kernel takes them."""
    n, k = fixed(rows.shape) or ()
    length = min(group, k + k % 2)
    groups = reshape(pad(rows, [0, 0], [0, -k % length]), (n, -(-k // length), 1, length))
    least, most = reduce("min", groups, [3]).apply("min", 0), reduce("max", groups, [3]).apply("max", 0)
    share: Any = 1
    if dtype.bits == 4:
        shares = unsqueeze(rows.builder.literal(RANGES, "f32"), 1)
        grid = _Grid.over(dtype, least * shares, most * shares)
        errors = grid.nearest(groups)[1] - grid.in_steps(groups)
        importance = abs(groups) + (most * 0.25 - least * 0.25)  # large weights count for more in a model's results
        totals = reduce("add", errors * errors * importance, [3]) * (shares * shares)
        share = reduce("max", where(totals <= reduce("min", totals, [2]), shares, 0), [2])
    grid = _Grid.over(dtype, least * share, most * share)
    codes = reshape(grid.nearest(groups)[0], (n, groups.count // n))
    if dtype.bits == 4:
        nibbles = where(codes < 0, codes + 16, codes) if dtype.kind == "signed" else codes
        pairs = reshape(nibbles, (n, codes.shape[1] // 2, 2))
        codes = narrow((pick(pairs, 2, 0) + pick(pairs, 2, 1) * 16).to("u8"), 1, 0, -(-k // 2))
    else:
        codes = narrow(codes.to(dtype.name), 1, 0, k)
    tables = {"scale": grid.scale} | ({"zero_point": grid.zero.to("s32")} if grid.zero else {})
    return codes, {name: move_axis(reshape(x, groups.shape[:2]), 0, 1) for name, x in tables.items()}
