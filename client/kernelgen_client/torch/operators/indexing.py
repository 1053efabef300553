"""Gathers and scatters. An index out of range ends the call, and PyTorch then raises its own error."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from kernelgen_client.torch.builder import Builder, OnnxValue, Untranslatable
from kernelgen_client.torch.operators.table import rule, rules


def _natural(index: OnnxValue, size: Any) -> OnnxValue:
    """Put negative indices out of range, for the ops that refuse them. ONNX would count them from the end."""
    index = index.to(torch.int64)
    return (index < 0).where(index.graph.cast(size, torch.int64), index)


rules({
    "embedding": lambda g, table, index, *_: table.apply("Gather", _natural(index, table.size(0))),
    "index_select": lambda g, x, dim, index: x.apply(
        "Gather", _natural(index, x.size(x.axis(dim))).reshape([-1]), axis=dim
    ),
    "gather": lambda g, x, dim, index, _: x.apply("GatherElements", _natural(index, x.size(x.axis(dim))), axis=dim),
})  # fmt: skip


def _scatter(g: Builder, x: OnnxValue, dim: int, index: OnnxValue, source: Any, reduction: str = "none") -> OnnxValue:
    if isinstance(source, OnnxValue) and source.rank:
        updates = source.apply("Slice", [0] * index.rank, index.sizes())
    else:
        updates = g.cast(source, x.dtype).expand(index.sizes())
    return x.apply("ScatterElements", _natural(index, x.size(x.axis(dim))), updates, axis=dim, reduction=reduction)


rules({"scatter.src scatter.value": _scatter, "scatter_add": functools.partial(_scatter, reduction="add")})


class _Indices:
    """The indices of `x[:, a, b]`, with None for a colon. `order` puts the indexed axes first."""

    def __init__(self, x: OnnxValue, indices: Sequence[OnnxValue | None]) -> None:
        self.given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in self.given.values()):
            raise Untranslatable("its index is a mask")
        self.order = [*self.given, *(axis for axis in range(x.rank) if axis not in self.given)]
        self.rank = max(index.rank for index in self.given.values())
        adjacent = max(self.given) - min(self.given) < len(self.given)
        before = min(self.given) if adjacent else 0
        total = x.rank - len(self.given) + self.rank
        # From a tensor that has the indices' own axes first to PyTorch's result.
        self.to_result = [*range(self.rank, self.rank + before), *range(self.rank), *range(self.rank + before, total)]
        shapes = [(1,) * (self.rank - index.rank) + index.shape for index in self.given.values()]
        varying = [{axis for axis, size in enumerate(shape) if size != 1} for shape in shapes]
        self.is_grid = adjacent and self.rank == len(shapes) and all(x <= {axis} for axis, x in enumerate(varying))

    def tuples(self) -> OnnxValue:
        indices = [index.to(torch.int64) for index in self.given.values()]
        shape = functools.reduce(operator.add, indices).apply("Shape")
        return shape.graph.op("Concat", *(index.apply("Expand", shape).unsqueeze(-1) for index in indices), axis=-1)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@rule("index.Tensor _unsafe_index.Tensor")
def _index(_: Builder, x: OnnxValue, given: Sequence[OnnxValue | None]) -> OnnxValue:
    indices = _Indices(x, given)
    if len(indices.given) > 1 and not indices.is_grid:
        return x.permute(indices.order).apply("GatherND", indices.tuples()).permute(indices.to_result)
    for axis, index in reversed(indices.given.items()):
        x = x.apply("Gather", index.reshape([-1]) if indices.is_grid else index, axis=axis)
    return x


@rule("index_put _unsafe_index_put")
def _index_put(
    _: Builder, x: OnnxValue, given: Sequence[OnnxValue | None], values: OnnxValue, accumulate: bool
) -> OnnxValue:
    mask = given[0] if len(given) == 1 else None
    if mask is not None and mask.dtype == torch.bool and not values.rank:
        return mask.unsqueeze(*range(mask.rank, x.rank)).where(x + values if accumulate else values.to(x.dtype), x)
    indices = _Indices(x, given)
    tuples = indices.tuples()
    rest = indices.order[len(indices.given) :]
    sizes = [*map(tuples.measured, range(indices.rank)), *map(x.size, rest)]
    updates = values.to(x.dtype).reshape(values.sizes()[-len(sizes) :] if sizes else [])
    updates = updates.expand([sizes[axis] for axis in indices.to_result]).permute(inverse(indices.to_result))
    y = x.permute(indices.order).apply("ScatterND", tuples, updates, reduction="add" if accumulate else "none")
    return y.permute(inverse(indices.order))
