"""Gathers and scatters."""

from typing import Any

from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.shapes import from_end, of_shape, shape_from
from kernelgen.graph.primitives import full, iota, scatter, take, take_along, where
from kernelgen.graph.values import require_within
from kernelgen.ir import algebra
from kernelgen.ir.errors import Refused
from kernelgen.ir.folding import sizes_of
from kernelgen.ir.nodes import Iota
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import along, narrow, normal_axis, pick, replaced, reshape, unsqueeze
from kernelgen.runtime.instructions import LARGEST_READ

_REDUCTIONS = {"none": None, "add": "add", "mul": "mul", "min": "min", "max": "max", "mean": "add"}


def wrapped(index: Tensor, size: algebra.Size) -> Tensor:
    if index.is_float or index.dtype == "bool":
        raise Refused(f"its indices are {index.dtype}")
    index = index.to("s64")
    if isinstance(index.base, Iota):
        return index
    return where(index < 0, index + size, index)


def checked_index(index: Tensor, size: algebra.Size) -> Tensor:
    """Wraps an index that may count from the end. One out of range ends the call."""
    require_within(index, -size, size - 1)
    return wrapped(index, size)


def _is_surely_outside(index: algebra.Size, size: algebra.Size) -> bool:
    return algebra.at_least(index, size) or algebra.at_least(-size - 1, index)


def gather(x: Tensor, axis: int, index: Tensor) -> Tensor:
    size = x.shape[axis]
    if index.value is None or index.count != 1 or index.is_float or _is_surely_outside(sizes_of(index.value)[0], size):
        index = checked_index(index, size)
        return take_along(x, axis, index)
    (given,) = sizes_of(index.value)
    place = from_end(x.builder, given, size)
    for room in (place, size - 1 - place):
        x.builder.require_natural(room, "the index ", given, " is out of range for an axis of ", size)
    return reshape(narrow(x, axis, place, 1), replaced(x.shape, axis, *index.shape))


@operator("Gather")
def _gather(n: Call, x: Tensor, index: Tensor) -> Tensor:
    return gather(x, normal_axis(n["axis"], x.rank), index)


def along_axis(x: Tensor, axis: int, index: Tensor) -> list[Tensor | int]:
    """The indices for `take` that have `index` along one axis, and follow every other."""
    return [index if each == axis else each for each in range(x.rank)]


def _elements(n: Call, x: Tensor, index: Tensor) -> list[Tensor | int]:
    if index.rank != x.rank:
        raise Refused(f"its indices have {index.rank} axes, and its data {x.rank}")
    axis = normal_axis(n["axis"], x.rank)
    return along_axis(x, axis, checked_index(index, x.shape[axis]))


@operator("GatherElements")
def _gather_elements(n: Call, x: Tensor, index: Tensor) -> Tensor:
    return take(x, _elements(n, x, index), index.shape)


def _tuples(x: Tensor, index: Tensor, batch: int) -> tuple[list[Tensor | int], algebra.Shape]:
    """The indices that the last axis of `index` holds, and the shape of what they name."""
    count = index.shape[-1]
    if not (isinstance(count, int) and 0 <= batch < index.rank and batch + count <= x.rank):
        raise Refused(f"{index!r} does not hold indices of {x!r}")
    rest = x.shape[batch + count :]
    shape = (*index.shape[:-1], *rest)
    parts = [reshape(pick(index, -1, i), index.shape[:-1] + (1,) * len(rest)) for i in range(count)]
    return [*range(batch), *map(checked_index, parts, x.shape[batch:]), *range(index.rank - 1, len(shape))], shape


@operator("GatherND")
def _gather_nd(n: Call, x: Tensor, index: Tensor) -> Tensor:
    return take(x, *_tuples(x, index, n.get("batch_dims", 0)))


def _scatter(n: Call, x: Tensor, indices: list[Tensor | int], updates: Tensor) -> Tensor:
    if n["reduction"] != "mean":
        return scatter(x, indices, updates, n.choice("reduction", _REDUCTIONS, "none"))
    wide = "f64" if x.is_float else "s64"
    result = scatter(x.to(wide), indices, updates.to(wide), "add")
    ones = full(n.builder, updates.shape, 1, "s64")
    counts = scatter(full(n.builder, x.shape, 1, "s64"), indices, ones, "add")
    return (result / counts.to(wide) if x.is_float else (result - result % counts) / counts).to(x.dtype)


@operator("Scatter", "ScatterElements")
def _scatter_elements(n: Call, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return _scatter(n, x, _elements(n, x, index), of_shape(updates, index.shape, "the updates"))


@operator("ScatterND")
def _scatter_nd(n: Call, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    indices, shape = _tuples(x, index, 0)
    return _scatter(n, x, indices, of_shape(updates, shape, "the updates"))


@operator("TensorScatter")
def _tensor_scatter(n: Call, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = normal_axis(n["axis"], cache.rank)
    size, length = cache.shape[axis], update.shape[axis]
    is_circular = n.choice("mode", ("linear", "circular")) == "circular"
    n.builder.require_natural(size - length, "an update of ", length, " does not fit a cache of ", size)
    index = iota(n.builder, length, axis, cache.rank)
    if starts:
        require_within(starts, 0, LARGEST_READ if is_circular else size - length, "the write index")
        index += along(starts, 0, cache.rank)
    return scatter(cache, along_axis(cache, axis, index % size if is_circular else index), update)


@operator("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _loss(n: Call, scores: Tensor, labels: Tensor, weights: Tensor | None = None) -> Any:
    """ONNX's function body computes it, but would count a negative label from the end."""
    if n["ignore_index"] is not None:
        labels = where(labels.to("s64").eq(n["ignore_index"]), 0, labels)
    require_within(labels, 0, scores.shape[1] - 1, "the label")
    return NotImplemented


@operator("OneHot")
def _one_hot(n: Call, index: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (size,) = shape_from(depth.to("s64"), "depth")
    axis = normal_axis(n["axis"], index.rank + 1)
    hit = unsqueeze(wrapped(index.to("s64"), size), axis).eq(iota(n.builder, size, axis, index.rank + 1))
    values = reshape(values, (2,))
    return where(hit, pick(values, 0, 1), pick(values, 0, 0))


@operator("ReverseSequence")
def _reverse_sequence(n: Call, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = (normal_axis(n[name], x.rank) for name in ("time_axis", "batch_axis"))
    n.builder.require_equal(lengths.count, x.shape[batch], "it needs a length for each sequence")
    require_within(lengths, 0, x.shape[time], "the sequence length")
    return reversed_sequences(x, lengths, time, batch)


def reversed_sequences(x: Tensor, lengths: Tensor, time: int, batch: int) -> Tensor:
    """Reverses each sequence. The steps beyond its length stay in place."""
    step = iota(x.builder, x.shape[time], time, x.rank)
    length = along(lengths, batch, x.rank)
    return take(x, along_axis(x, time, where(step < length, length - 1 - step, step)), x.shape)
