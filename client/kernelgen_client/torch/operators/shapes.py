"""New tensors, views, and the ops that only move elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelgen_client.torch.builder import END, Builder, OnnxValue, Untranslatable
from kernelgen_client.torch.operators.table import Rule, rule, rules


def _full(g: Builder, sizes: Sequence[Any], number: Any) -> OnnxValue:
    return g.cast(number, g.dtype).expand(sizes)


def _filled(name: str, number: int) -> dict[str, Rule]:
    return {
        name: lambda g, sizes, *_: _full(g, sizes, number),
        f"new_{name}": lambda g, x, sizes, *_: _full(g, sizes, number),
        f"{name}_like": lambda g, x, *_: _full(g, x.sizes(), number),
    }


def _known(g: Builder, sizes: Sequence[Any]) -> list[Any]:
    """Take each of the result's sizes from PyTorch if it is fixed, and otherwise from `sizes`."""
    return [given if size is None else size for given, size in zip(sizes, g.shape, strict=True)]


def moved(rank: int, source: int, destination: int) -> list[int]:
    axes = list(range(rank))
    axes.insert(destination, axes.pop(source))
    return axes


def _arange(g: Builder, start: Any, end: Any, step: Any = 1) -> OnnxValue:
    if all(x.dtype == torch.int64 if isinstance(x, OnnxValue) else isinstance(x, int) for x in (start, end, step)):
        return g.range(end, start, int(step))
    return g.op("Range", *(g.cast(x, torch.float64) for x in (start, end, step)))


def _triangle(x: OnnxValue, diagonal: Any, upper: bool) -> OnnxValue:
    return x.apply("Trilu", x.graph.cast(diagonal, torch.int64), upper=upper)


rules({**_filled("zeros", 0), **_filled("ones", 1), **_filled("empty", 0)})
rules({
    "empty.memory_format": lambda g, sizes, *_: _full(g, sizes, 0),
    "full": lambda g, sizes, number, *_: _full(g, sizes, number),
    "new_full": lambda g, x, sizes, number, *_: _full(g, sizes, number),
    "full_like fill.Scalar fill.Tensor": lambda g, x, number, *_: _full(g, x.sizes(), number),
    "zero": lambda g, x: _full(g, x.sizes(), 0),
    "scalar_tensor": lambda g, number, *_: g.cast(number, g.dtype),
    "arange": lambda g, end, *_: _arange(g, 0, end),
    "arange.start": lambda g, start, end, *_: _arange(g, start, end),
    "arange.start_step": lambda g, start, end, step, *_: _arange(g, start, end, step),
    "alias detach clone lift_fresh_copy _to_copy prims::convert_element_type": lambda g, x, *_: x,
    "copy": lambda g, x, source, _: source.expand(x.sizes()),
    "view _unsafe_view": lambda g, x, sizes: x.reshape(_known(g, sizes)),
    "expand": lambda g, x, sizes, _: x.expand([1 if size == -1 else size for size in sizes]),
    "permute": lambda g, x, dims: x.permute(list(map(x.axis, dims))),
    "t": lambda g, x: x.permute(range(x.rank)[::-1]),
    "unsqueeze": lambda g, x, dim: x.unsqueeze(dim),
    "select.int": lambda g, x, dim, index: x.apply("Gather", g.cast(index, torch.int64), axis=x.axis(dim)),
    "unbind.int": lambda g, x, dim: [
        x.apply("Gather", g.cast(index, torch.int64), axis=dim) for index in range(x.size(dim))
    ],
    "repeat": lambda g, x, counts: x.unsqueeze(*range(len(counts) - x.rank)).apply("Tile", list(counts)),
    "tril": lambda g, x, diagonal: _triangle(x, diagonal, False),
    "triu": lambda g, x, diagonal: _triangle(x, diagonal, True),
})  # fmt: skip


@rule("transpose.int")
def _transpose(_: Builder, x: OnnxValue, first: int, second: int) -> OnnxValue:
    swapped = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return x.permute([swapped.get(axis, axis) for axis in range(x.rank)])


@rule("squeeze squeeze.dim squeeze.dims")
def _squeeze(g: Builder, x: OnnxValue, dims: int | Sequence[int] | None = None) -> OnnxValue:
    if dims is None:
        dims = range(x.rank)
    elif isinstance(dims, int):
        dims = [dims]
    gone = [x.axis(dim) for dim in dims if x.rank and x.shape[dim] == 1]
    if x.rank - len(gone) != len(g.shape):
        raise Untranslatable("a free size decides its rank")
    return x.apply("Squeeze", gone) if gone else x


@rule("slice.Tensor")
def _slice(_: Builder, x: OnnxValue, dim: int, start: Any, end: Any, step: int) -> OnnxValue:
    return x.slice(x.axis(dim), 0 if start is None else start, END if end is None else end, int(step))


@rule("split_with_sizes unsafe_split_with_sizes")
def _split_with_sizes(_: Builder, x: OnnxValue, lengths: Sequence[Any], dim: int) -> list[OnnxValue]:
    return [x.slice(dim, *ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


@rule("split.Tensor unsafe_split.Tensor")
def _split(g: Builder, x: OnnxValue, length: Any, dim: int) -> list[OnnxValue]:
    return _split_with_sizes(g, x, [length] * g.count, dim)


@rule("cat")
def _cat(g: Builder, parts: Sequence[OnnxValue], dim: int) -> OnnxValue:
    """An empty vector may stand among tensors of any rank."""
    return g.op("Concat", *(x.to(g.dtype) for x in parts if x.rank == len(g.shape)), axis=dim)


@rule("stack")
def _stack(g: Builder, parts: Sequence[OnnxValue], dim: int) -> OnnxValue:
    return g.op("Concat", *(x.to(g.dtype).unsqueeze(dim) for x in parts), axis=dim)


@rule("flip")
def _flip(_: Builder, x: OnnxValue, dims: Sequence[int]) -> OnnxValue:
    for axis in list(map(x.axis, dims)):
        x = x.slice(axis, -1, -END, -1)
    return x


@rule("roll")
def _roll(g: Builder, x: OnnxValue, shifts: Sequence[Any], dims: Sequence[int]) -> OnnxValue:
    y = x if dims else x.reshape([-1])
    for shift, axis in zip(shifts, dims or [0], strict=True):
        size = g.cast(x.size(axis) if dims else math.prod(x.sizes()), torch.int64)
        start = g.cast(-shift, torch.int64).apply("Mod", size.apply("Max", 1))
        y = g.op("Concat", y.slice(axis, start, END), y.slice(axis, 0, start), axis=axis)
    return y if dims else y.reshape(x.sizes())


@rule("slice_scatter")
def _slice_scatter(
    g: Builder, x: OnnxValue, part: OnnxValue, dim: int, start: Any, _: Any = None, step: int = 1
) -> OnnxValue:
    axis = x.axis(dim)
    part = part.to(x.dtype)
    head = x.slice(axis, 0, 0 if start is None else start)
    if step == 1:
        return g.op("Concat", head, part, x.slice(axis, head.measured(axis) + part.measured(axis), END), axis=axis)
    places = (g.range(part.measured(axis)) * step + head.measured(axis)).unsqueeze(1)
    y = x.permute(moved(x.rank, axis, 0)).apply("ScatterND", places, part.permute(moved(x.rank, axis, 0)))
    return y.permute(moved(x.rank, 0, axis))


@rule("select_scatter")
def _select_scatter(g: Builder, x: OnnxValue, part: OnnxValue, dim: int, index: Any) -> OnnxValue:
    return _slice_scatter(g, x, part.unsqueeze(dim), dim, index)


def _pad(x: OnnxValue, margins: Sequence[Any], mode: str, filler: Any = None) -> OnnxValue:
    """PyTorch lists both margins of the last axis first."""
    if mode != "constant" and any(isinstance(margin, int) and margin < 0 for margin in margins):
        raise Untranslatable("it crops as well as pads")
    axes = [x.rank - 1 - index for index in range(len(margins) // 2)]
    return x.apply("Pad", [*margins[::2], *margins[1::2]], filler, axes, mode=mode) if axes else x


rules({
    "constant_pad_nd": lambda g, x, margins, filler: _pad(x, margins, "constant", g.cast(filler, x.dtype)),
    "reflection_pad1d reflection_pad2d reflection_pad3d": lambda g, x, margins: _pad(x, margins, "reflect"),
    "replication_pad1d replication_pad2d replication_pad3d": lambda g, x, margins: _pad(x, margins, "edge"),
})  # fmt: skip


def _regrouped(x: OnnxValue, kept: int, parts: Sequence[Any], order: Sequence[int], sizes: Sequence[Any]) -> OnnxValue:
    """The axes after the first `kept` are cut into parts, which are put in that order and joined to those sizes."""
    outer = x.sizes()[:kept]
    y = x.reshape([*outer, *parts]).permute([*range(kept), *(kept + axis for axis in order)])
    return y.reshape([*outer, *sizes])


def _over(size: Any, divisor: int) -> Any:
    return size / divisor if isinstance(size, OnnxValue) else size // divisor


@rule("channel_shuffle")
def _channel_shuffle(_: Builder, x: OnnxValue, groups: int) -> OnnxValue:
    channels, *image = x.sizes()[1:]
    return _regrouped(x, 1, [groups, _over(channels, groups), *image], [1, 0, *range(2, x.rank)], [channels, *image])


@rule("pixel_shuffle")
def _pixel_shuffle(_: Builder, x: OnnxValue, side: int) -> OnnxValue:
    channels = _over(x.size(-3), side * side)
    height, width = x.sizes()[-2:]
    parts = [channels, side, side, height, width]
    return _regrouped(x, x.rank - 3, parts, [0, 3, 1, 4, 2], [channels, height * side, width * side])


@rule("pixel_unshuffle")
def _pixel_unshuffle(_: Builder, x: OnnxValue, side: int) -> OnnxValue:
    channels = x.size(-3)
    height = _over(x.size(-2), side)
    width = _over(x.size(-1), side)
    parts = [channels, height, side, width, side]
    return _regrouped(x, x.rank - 3, parts, [0, 2, 4, 1, 3], [channels * side * side, height, width])


@rule("glu")
def _glu(_: Builder, x: OnnxValue, dim: int) -> OnnxValue:
    half = _over(x.size(dim), 2)
    y = x.precise()
    return y.slice(dim, 0, half) * y.slice(dim, half, END).apply("Sigmoid")
