"""Rounds float weights to 4-bit or 8-bit codes in the graph, which gives code that runs at load.

The algorithm is `kernelgen_client.contract.rounding`, which the client's `compress` runs too.
"""

from collections.abc import Sequence
from typing import Any

from kernelgen.graph.primitives import pad, reduce, take_along, where
from kernelgen.hardware.dtypes import DType
from kernelgen.ir.tensors import GraphBuilder, Tensor
from kernelgen.ir.views import fixed, move_axis, narrow, pick, reshape
from kernelgen_client.contract.rounding import fit_grid


class _TensorArithmetic:
    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder

    def constant(self, values: Any) -> Tensor:
        return self._builder.literal(values, "f32") if isinstance(values, list) else self._builder.scalar(values, "f32")

    def apply(self, function: str, x: Tensor, *others: Any) -> Tensor:
        return x.apply(function, *others)

    def reduce(self, function: str, x: Tensor, axis: int) -> Tensor:
        return reduce(function, x, [axis])

    def look_up(self, table: Sequence[float], codes: Tensor) -> Tensor:
        return take_along(self._builder.literal(table, "f32"), 0, codes.to("s64"))

    def stored(self, scale: Tensor) -> Tensor:
        return scale.to("bf16")  # in which no weight is too small to have a scale

    def widened(self, scale: Tensor) -> Tensor:
        return scale.to("f32")


def rounded(rows: Tensor, dtype: DType, group: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the codes of `[n, k]` weights, and their scales and zero points, as the kernel takes them."""
    n, k = fixed(rows.shape) or ()
    length = min(group, k + k % 2)
    groups = reshape(pad(rows, [0, 0], [0, -k % length]), (n, -(-k // length), 1, length))
    grid = fit_grid(_TensorArithmetic(rows.builder), groups, dtype.name, clip=True)
    codes = reshape(grid.codes(groups), (n, groups.count // n))
    if dtype.bits == 4:
        nibbles = where(codes < 0, codes + 16, codes) if dtype.kind == "signed" else codes
        pairs = reshape(nibbles, (n, codes.shape[1] // 2, 2))
        codes = narrow((pick(pairs, 2, 0) + pick(pairs, 2, 1) * 16).to("u8"), 1, 0, -(-k // 2))
    else:
        codes = narrow(codes.to(dtype.name), 1, 0, k)
    tables = {"scale": grid.scale}
    if grid.zero_point is not None:
        tables["zero_point"] = grid.zero_point.to("s32")
    return codes, {name: move_axis(reshape(x, groups.shape[:2]), 0, 1) for name, x in tables.items()}
