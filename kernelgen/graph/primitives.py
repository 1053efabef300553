"""Makes the primitives that compute, apart from the products: maps, reductions, gathers and joins."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kernelgen.graph.halves import unrounded
from kernelgen.graph.simplifying import folded, simplified
from kernelgen.ir import algebra, folding
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.errors import Refused
from kernelgen.ir.formulas import CONVERSIONS, identity
from kernelgen.ir.nodes import Concat, Indices, Input, Iota, Map, Reduce, Scan, Scatter, Take
from kernelgen.ir.tensors import GraphBuilder, Tensor
from kernelgen.ir.views import (
    along,
    broadcast_shape,
    expand,
    expand_to,
    fixed,
    is_small,
    narrow,
    normal_axes,
    normal_axis,
    replaced,
    reshape_unchecked,
    resized,
)

PREDICATES = ("equal", "less", "at_most")
FOLDED_TERMS = 64  # a reduction of no more known elements is computed while compiling
_ANY_TYPE = ("where", "cast", "equal")
_KINDS = {  # other functions take floats
    **dict.fromkeys(("add", "sub", "mul", "div", "mod", "remainder", "neg", "abs", "min", "max"), ("float", "integer")),
    **dict.fromkeys(("less", "at_most", "bitcast"), ("float", "integer")),
    **dict.fromkeys(("not", "and", "or", "xor"), ("bool", "integer")),
    **dict.fromkeys(("shift_left", "shift_right"), ("integer",)),
}
_FOR_BOOLS = {"add": "or", "max": "or", "larger": "or", "mul": "and", "min": "and", "smaller": "and"}


def apply(
    function: str, *operands: Any, dtype: str | None = None, alpha: float = 0, beta: float = 0, rounds: bool = False
) -> Tensor:
    """An elementwise function, with NumPy's broadcasting. Numbers and sizes take the type of the last tensor."""
    model = next(x for x in reversed(operands) if isinstance(x, Tensor))
    tensors = [model.builder.like(x, model) for x in operands]
    _check_types(function, tensors)
    dtype = dtype or ("bool" if function in PREDICATES else model.dtype)
    if function == "cast" and (wider := unrounded(model)):
        return wider.to(dtype)
    if model.dtype == "f16" and function not in CONVERSIONS:
        widened = (x.to("f32") if x.is_float else x for x in tensors)
        return apply(function, *widened, alpha=alpha, beta=beta).to(dtype)
    shape = broadcast_shape([x.shape for x in tensors], model)
    tensors = [expand(x, shape) for x in tensors]
    varying = tuple(size if any(x.core.shape[i] != 1 for x in tensors) else 1 for i, size in enumerate(shape))
    if varying != shape:
        cores = [expand(x.core, varying) for x in tensors]
        return expand(apply(function, *cores, dtype=dtype, alpha=alpha, beta=beta, rounds=rounds), shape)
    result = Map(function, tuple(tensors), alpha, beta, rounds, shape=shape, dtype=dtype)
    return folded(result) or simplified(result) or model.builder.add(result)


def _check_types(function: str, tensors: Sequence[Tensor]) -> None:
    alike = tensors[1:] if function == "where" else tensors
    dtype = alike[0].dtype
    if any(x.dtype != dtype for x in alike) or (function == "where" and tensors[0].dtype != "bool"):
        raise Refused(f"its operands have the types {' and '.join(x.dtype for x in tensors)}")
    kind = "float" if alike[0].is_float else "integer"
    if dtype == "bool":
        kind = "bool"
    if function not in _ANY_TYPE and kind not in _KINDS.get(function, ("float",)):
        raise Refused(f"it is not defined for {dtype}")


def where(condition: Tensor, yes: Any, no: Any) -> Tensor:
    return apply("where", condition, yes, no)


def clip(x: Tensor, low: Any, high: Any) -> Tensor:
    return x.apply("max", low).apply("min", high)


def full(builder: GraphBuilder, shape: Iterable[Size], number: Size | float, dtype: str) -> Tensor:
    return expand(builder.scalar(number, dtype), shape)


def is_zero(x: Tensor) -> bool:
    return bool(x.number == 0)


def iota(builder: GraphBuilder, length: Size, axis: int = 0, rank: int = 1) -> Tensor:
    """0, 1, 2, … along one axis."""
    value = np.arange(length) if isinstance(length, int) and is_small((length,)) else None
    return along(builder.add(Iota(shape=(length,), dtype="s64", value=value)), axis, rank)


def _for_type(function: str, x: Tensor) -> str:
    return _FOR_BOOLS[function] if x.dtype == "bool" else function


def reduce(function: str, x: Tensor, axes: Iterable[int]) -> Tensor:
    """The axes stay, with size 1. `larger` and `smaller` are a `max` and a `min` that may pass over NaN."""
    axes = tuple(sorted(axis for axis in normal_axes(axes, x.rank) if x.shape[axis] != 1))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    function = _for_type(function, x)
    if not axes:
        return x
    if x.dtype == "f16":
        return reduce(function, x.to("f32"), axes).to(x.dtype)
    if any(x.shape[axis] == 0 for axis in axes):
        return full(x.builder, shape, identity(function, x.dtype), x.dtype)
    can_fold = len(axes) == 1 and function not in ("larger", "smaller")
    if can_fold and x.value is not None and 0 < x.value.size <= FOLDED_TERMS:
        parts = (narrow(x, axes[0], i, 1) for i in range(x.value.shape[axes[0]]))
        return functools.reduce(lambda a, b: apply(function, a, b), parts)
    return x.builder.add(Reduce(function, x, axes, shape=shape, dtype=x.dtype))


def mean(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = normal_axes(axes, x.rank)
    count = algebra.product(x.shape[axis] for axis in axes)
    if count == 1:
        return x
    if not x.is_float:
        return _mean_of_integers(x, axes, count)
    total = reduce("add", x, axes)
    return total.apply("mean", count) if x.value is None else total / count


def _mean_of_integers(x: Tensor, axes: tuple[int, ...], count: Size) -> Tensor:
    """The exact mean, rounded towards zero. No sum overflows."""
    if x.dtype not in ("s64", "u64"):
        return (reduce("add", x.to("s64"), axes) / count).to(x.dtype)
    if x.value is not None and folding.is_symbolic(x.value):
        return reduce("add", x, axes) / count
    shares = x / count
    rests = reduce("add", x - shares * count, axes)
    whole = reduce("add", shares, axes) + rests / count
    rest = rests.apply("remainder", count)
    return where((whole > 0) & (rest < 0), whole - 1, where((whole < 0) & (rest > 0), whole + 1, whole))


def scan(function: str, x: Tensor, axis: int) -> Tensor:
    """The running reduction along an axis, each element included."""
    axis = normal_axis(axis, x.rank)
    if x.shape[axis] == 1:
        return x
    if x.dtype == "f16":
        return scan(function, x.to("f32"), axis).to(x.dtype)
    return x.builder.add(Scan(_for_type(function, x), x, axis, shape=x.shape, dtype=x.dtype))


def take(x: Tensor, indices: Sequence[Tensor | int], shape: Shape) -> Tensor:
    """`x[indices]`. Each is a tensor that broadcasts to `shape`, or the axis of `shape` whose own index it is.

    An index out of range is clamped. Those that a model gives go through `require_within` first.
    """
    builder = x.builder
    if 0 in shape or 0 in x.shape:
        _require_no_places(builder, shape)
        return full(builder, shape, 0, x.dtype)
    if unrounded(x) and not x.constant:
        return take(x.to("f32"), indices, shape).to(x.dtype)
    for index, size in zip(indices, x.shape, strict=True):
        # As when a mask is read at each entry and position of the tokens
        builder.meet_if_alike(size, index.core.count if isinstance(index, Tensor) else shape[index])
    result = Take(x, _checked_indices(x, indices, shape), shape=tuple(shape), dtype=x.dtype)
    return _folded_take(result) or builder.add(result)


def _folded_take(result: Take) -> Tensor | None:
    table, shape = result.source.value, fixed(result.shape)
    if table is None or shape is None or not is_small(shape):
        return None
    places = []
    for index, size in zip(result.indices, table.shape, strict=True):
        value = index.value if isinstance(index, Tensor) else np.indices(shape)[index]
        if value is None or folding.is_symbolic(value):
            return None
        places.append(np.clip(value, 0, size - 1))
    return result.source.builder.literal(np.broadcast_to(np.asarray(table[tuple(places)]), shape), result.dtype)


def take_along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gathers along one axis, which gives way to the axes of the index."""
    after = x.rank - axis - 1
    shape = replaced(x.shape, axis, *index.shape)
    index = reshape_unchecked(index, index.shape + (1,) * after)
    return take(x, [*range(axis), index, *range(len(shape) - after, len(shape))], shape)


def scatter(x: Tensor, indices: Sequence[Tensor | int], updates: Tensor, function: str | None = None) -> Tensor:
    """`x` after `x[indices] = updates`, in order, with indices as for `take`. A function combines old and new."""
    if updates.dtype != x.dtype:
        raise Refused(f"the updates are {updates.dtype}, and the tensor {x.dtype}")
    if updates.count == 0:
        return x
    if 0 in x.shape:
        _require_no_places(x.builder, updates.shape)
        return x
    keeps_its_type = isinstance(x, Concat) and _may_be_past(x.parts[0], x.axis)
    if x.dtype == "f16" and not keeps_its_type and (function or unrounded(x) or unrounded(updates)):
        return scatter(x.to("f32"), indices, updates.to("f32"), function).to(x.dtype)
    checked = _checked_indices(x, indices, updates.shape)
    combine = _for_type(function, x) if function else None
    return x.builder.add(Scatter(x, checked, updates, combine, shape=x.shape, dtype=x.dtype))


def _require_no_places(builder: GraphBuilder, shape: Shape) -> None:
    builder.require_valid(-algebra.smaller(algebra.product(shape), 1), "an empty axis is indexed")


def _checked_indices(x: Tensor, indices: Sequence[Tensor | int], shape: Shape) -> Indices:
    for size, index in zip(x.shape, indices, strict=True):
        if isinstance(index, Tensor):
            x.builder.require_natural(size - algebra.smaller(algebra.product(shape), 1), "an empty axis is indexed")
        else:
            x.builder.require_natural(size - shape[index], "an axis of ", size, " is indexed up to ", shape[index])
    return tuple(expand_to(index.to("s64"), shape) if isinstance(index, Tensor) else index for index in indices)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    builder = parts[0].builder
    axis = normal_axis(axis, parts[0].rank)
    parts = [part for part in parts if part.shape != (0,)] or parts[:1]  # exporters leave these among any ranks
    first = parts[0]
    if len({(part.rank, part.dtype) for part in parts}) > 1:
        raise Refused(f"the tensors to join differ in rank or type: {', '.join(map(repr, parts[:4]))}")
    if any(map(unrounded, parts)) and not _may_be_past(first, axis):
        return concat([part.to("f32") for part in parts], axis).to(first.dtype)
    sizes = list(first.shape)
    for part in parts[1:]:
        for other, size in enumerate(part.shape):
            if other != axis:
                builder.require_equal(size, sizes[other], f"the tensors to join differ along axis {other}")
                sizes[other] = size if isinstance(size, int) else sizes[other]
    shape = replaced(tuple(sizes), axis, sum(part.shape[axis] for part in parts))
    parts = [resized(part, replaced(shape, axis, part.shape[axis])) for part in parts]
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    values = [part.value for part in parts if part.value is not None]
    if len(values) == len(parts) and is_small(shape):
        if any(map(folding.is_symbolic, values)):
            values = [value.astype(object) for value in values]
        return builder.literal(np.concatenate(values, axis), first.dtype)
    return builder.add(Concat(tuple(parts), axis, shape=shape, dtype=first.dtype))


def _may_be_past(x: Tensor, axis: int) -> bool:
    """True for an input whose length along that axis is free. It may be a cache, which must keep its type."""
    return isinstance(x.base, Input) and not isinstance(x.shape[axis], int)


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], value: Any = 0) -> Tensor:
    """Pads with a constant. No margin is negative."""
    filler = x.builder.like(value, x)
    for axis in reversed(range(x.rank)):
        if before[axis] != 0 or after[axis] != 0:
            head = expand(filler, replaced(x.shape, axis, before[axis]))
            tail = expand(filler, replaced(x.shape, axis, after[axis]))
            x = concat([head, x, tail], axis)
    return x
