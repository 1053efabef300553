"""The primitives that compute, apart from the products: maps, reductions, gathers and joins."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kernelgen.graph import folding
from kernelgen.graph.codes import coded
from kernelgen.graph.halves import unrounded
from kernelgen.graph.simplifying import folded, has_not_wrapped, simplified
from kernelgen.graph.tensors import Graph, Tensor, in_order
from kernelgen.graph.views import (
    along,
    broadcast_shape,
    expand,
    expand_to,
    fixed,
    is_small,
    narrow,
    normal_axes,
    normal_axis,
    pick,
    replaced,
    reshape_unchecked,
    strided,
)
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.errors import NeedsValues, Refused
from kernelgen.ir.formulas import CONVERSIONS, identity
from kernelgen.runtime.instructions import ANY_VALUE, LARGEST_READ

PREDICATES = ("equal", "less", "at_most")
TRAVELLING_ELEMENTS = 64  # the most that a weight or an input may have, for its value to be asked for
_ANY_TYPE = ("where", "cast", "equal")
_KINDS = {  # other functions take floats
    **dict.fromkeys(("add", "sub", "mul", "div", "mod", "remainder", "neg", "abs", "min", "max"), ("float", "integer")),
    **dict.fromkeys(("less", "at_most", "bitcast"), ("float", "integer")),
    **dict.fromkeys(("not", "and", "or", "xor"), ("bool", "integer")),
    **dict.fromkeys(("shift_left", "shift_right"), ("integer",)),
}


def apply(function: str, *operands: Any, dtype: str | None = None, alpha: float = 0, beta: float = 0) -> Tensor:
    """An elementwise function, with NumPy's broadcasting. Numbers and sizes take the type of the last tensor."""
    model = next(x for x in reversed(operands) if isinstance(x, Tensor))
    graph = model.graph
    tensors = [graph.like(x, model) for x in operands]
    types = [x.dtype for x in tensors[function == "where" :]]
    if len(set(types)) > 1 or (function == "where" and tensors[0].dtype != "bool"):
        raise Refused(f"its operands have the types {' and '.join(x.dtype for x in tensors)}")
    kind = "bool" if model.dtype == "bool" else "float" if model.is_float else "integer"
    if function not in _ANY_TYPE and kind not in _KINDS.get(function, ("float",)):
        raise Refused(f"it is not defined for {model.dtype}")
    dtype = dtype or ("bool" if function in PREDICATES else model.dtype)
    if function == "cast" and (wider := unrounded(model)):
        return wider.to(dtype)
    if model.dtype == "f16" and function not in CONVERSIONS:
        widened = (x.to("f32") if x.is_float else x for x in tensors)
        return apply(function, *widened, alpha=alpha, beta=beta).to(dtype)
    shape = broadcast_shape([x.shape for x in tensors], model)
    tensors = [expand(x, shape) for x in tensors]
    inner = tuple(size if any(x.core.shape[i] != 1 for x in tensors) else 1 for i, size in enumerate(shape))
    if inner != shape:
        cores = [expand(x.core, inner) for x in tensors]
        return expand(apply(function, *cores, dtype=dtype, alpha=alpha, beta=beta), shape)
    if function == "sub" and (axes := _axes_of_mean(tensors[1].core, tensors[0])):
        return _centred(tensors[0], tensors[1], axes)
    data = function, alpha, beta
    simpler = folded(data, tensors, dtype) or simplified(function, tensors)
    return simpler or graph.make("map", tensors, data, shape, dtype)


def _function(x: Tensor) -> str | None:
    return x.data[0] if x.op in ("map", "reduce") else None


def _centred(x: Tensor, middle: Tensor, axes: tuple[int, ...]) -> Tensor:
    """x − mean(x), with a mean of twice the precision. So a constant row gives zeros, and an offset costs no bits."""
    if x.dtype == "f64":
        rest = x.graph.make("map", [x, middle], ("sub", 0, 0), x.shape, x.dtype)
        correction = mean(rest, axes)
    else:
        # What is sliced is stored. So x stays in the epilogue of its product, and each pass over it only loads.
        stored = x.graph.make("slice", [x], ((0,) * x.rank, (1,) * x.rank), x.shape, x.dtype)
        exact = mean(stored.to("f64"), axes)
        rest = x - exact.to(x.dtype)
        correction = (exact - exact.to(x.dtype).to("f64")).to(x.dtype)
    return rest - where(abs(correction) < math.inf, correction, 0)


def _axes_of_mean(candidate: Tensor, x: Tensor) -> tuple[int, ...] | None:
    if _function(candidate) == "mean" and (total := candidate.operands[0]).op == "reduce" and total.operands[0] is x:
        return tuple(total.data[1])
    return None


def where(condition: Tensor, yes: Any, no: Any) -> Tensor:
    return apply("where", condition, yes, no)


def clip(x: Tensor, low: Any, high: Any) -> Tensor:
    return x.apply("max", low).apply("min", high)


def full(graph: Graph, shape: Iterable[Size], number: Size | float, dtype: str) -> Tensor:
    return expand(graph.scalar(number, dtype), shape)


def iota(graph: Graph, length: Size, axis: int = 0, rank: int = 1) -> Tensor:
    """0, 1, 2, … along one axis."""
    value = np.arange(length) if isinstance(length, int) and is_small((length,)) else None
    return along(graph.make("iota", (), None, (length,), "s64", value), axis, rank)


def _for_type(function: str, x: Tensor) -> str:
    return (
        {"add": "or", "max": "or", "larger": "or", "mul": "and", "min": "and", "smaller": "and"}[function]
        if x.dtype == "bool"
        else function
    )


def reduce(function: str, x: Tensor, axes: Iterable[int]) -> Tensor:
    """The axes stay, with size 1. `larger` is a `max` that may pass over NaN."""
    axes = tuple(sorted(axis for axis in normal_axes(axes, x.rank) if x.shape[axis] != 1))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    function = _for_type(function, x)
    if not axes:
        return x
    if x.dtype == "f16":
        return reduce(function, x.to("f32"), axes).to(x.dtype)
    if any(x.shape[axis] == 0 for axis in axes):
        return full(x.graph, shape, identity(function, x.dtype), x.dtype)
    if (
        x.value is not None
        and len(axes) == 1
        and 0 < x.value.size <= TRAVELLING_ELEMENTS
        and function not in ("larger", "smaller")
    ):
        parts = (narrow(x, axes[0], i, 1) for i in range(x.value.shape[axes[0]]))
        return functools.reduce(lambda a, b: apply(function, a, b), parts)
    return x.graph.make("reduce", [x], (function, axes), shape, x.dtype)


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
    whole, rest = reduce("add", shares, axes) + rests / count, rests.apply("remainder", count)
    return where((whole > 0) & (rest < 0), whole - 1, where((whole < 0) & (rest > 0), whole + 1, whole))


def scan(function: str, x: Tensor, axis: int) -> Tensor:
    """The running reduction along an axis, each element included."""
    axis = normal_axis(axis, x.rank)
    if x.shape[axis] == 1:
        return x
    if x.dtype == "f16":
        return scan(function, x.to("f32"), axis).to(x.dtype)
    return x.graph.make("scan", [x], (_for_type(function, x), (axis,)), x.shape, x.dtype)


def take(x: Tensor, indices: Sequence[Tensor | int], shape: Shape) -> Tensor:
    """`x[indices]`. Each is a tensor that broadcasts to `shape`, or the axis of `shape` whose own index it is.

    An index out of range is clamped. Those that a model gives go through `require_within` first.
    """
    graph = x.graph
    if 0 in shape or 0 in x.shape:
        _require_no_places(graph, shape)
        return full(graph, shape, 0, x.dtype)
    if unrounded(x) and not x.constant:
        return take(x.to("f32"), indices, shape).to(x.dtype)
    if (bytes_ := coded(x)) and bytes_.is_uniform:  # a quarter of the memory
        return bytes_.with_codes(take(bytes_.codes, indices, shape))
    tensors, follows = _indices(x, indices, shape)
    values = [index.value for index in tensors if index.value is not None and not folding.is_symbolic(index.value)]
    if x.value is not None and len(values) == len(tensors) and is_small(shape):
        given, own = iter(values), np.indices(fixed(shape) or ())
        places = [next(given) if isinstance(index, Tensor) else own[index] for index in indices]
        inside = [np.clip(place, 0, size - 1) for place, size in zip(places, x.value.shape, strict=True)]
        return graph.literal(np.broadcast_to(np.asarray(x.value[tuple(inside)]), own.shape[1:]), x.dtype)
    return graph.make("take", [x, *tensors], (follows,), shape, x.dtype)


def scatter(x: Tensor, indices: Sequence[Tensor | int], updates: Tensor, function: str | None = None) -> Tensor:
    """`x` after `x[indices] = updates`, in order, with indices as for `take`. A function combines old and new."""
    if updates.dtype != x.dtype:
        raise Refused(f"the updates are {updates.dtype}, and the tensor {x.dtype}")
    if updates.count == 0:
        return x
    if 0 in x.shape:
        _require_no_places(x.graph, updates.shape)
        return x
    if x.dtype == "f16" and not _is_cache(x) and (function or unrounded(x) or unrounded(updates)):
        return scatter(x.to("f32"), indices, updates.to("f32"), function).to(x.dtype)
    tensors, follows = _indices(x, indices, updates.shape)
    data = follows, function and _for_type(function, x)
    return x.graph.make("scatter", [x, updates, *tensors], data, x.shape, x.dtype)


def _require_no_places(graph: Graph, shape: Shape) -> None:
    graph.require_valid(-algebra.smaller(algebra.product(shape), 1), "an empty axis is indexed")


def _indices(x: Tensor, indices: Sequence[Tensor | int], shape: Shape) -> tuple[list[Tensor], tuple[int | None, ...]]:
    for size, index in zip(x.shape, indices, strict=True):
        if isinstance(index, Tensor):
            x.graph.require_natural(size - algebra.smaller(algebra.product(shape), 1), "an empty axis is indexed")
        else:
            x.graph.require_natural(size - shape[index], "an axis of ", size, " is indexed up to ", shape[index])
    tensors = [expand_to(index.to("s64"), shape) for index in indices if isinstance(index, Tensor)]
    return tensors, tuple(None if isinstance(index, Tensor) else index for index in indices)


def take_along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The axis gives way to those of the index."""
    after = x.rank - axis - 1
    shape = replaced(x.shape, axis, *index.shape)
    index = reshape_unchecked(index, index.shape + (1,) * after)
    return take(x, [*range(axis), index, *range(len(shape) - after, len(shape))], shape)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, graph = parts[0], parts[0].graph
    axis = normal_axis(axis, first.rank)
    parts = [part for part in parts if part.shape != (0,)] or [first]  # exporters leave these among tensors of any rank
    first = parts[0]
    if len({(part.rank, part.dtype) for part in parts}) > 1:
        raise Refused(f"the tensors to join differ in rank or type: {', '.join(map(repr, parts[:4]))}")
    if any(map(unrounded, parts)) and not _grows(first, axis):
        return concat([part.to("f32") for part in parts], axis).to(first.dtype)
    shape = list(first.shape)
    for part in parts[1:]:
        for other, size in enumerate(part.shape):
            if other != axis:
                graph.require_equal(size, shape[other], f"the tensors to join differ along axis {other}")
                shape[other] = size if isinstance(size, int) else shape[other]
    parts = [resized(part, replaced(tuple(shape), axis, part.shape[axis])) for part in parts]
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    shape[axis] = sum(part.shape[axis] for part in parts)
    if len(parts) == 1:
        return parts[0]
    values = [part.value for part in parts if part.value is not None]
    if len(values) == len(parts) and is_small(tuple(shape)):
        mixed = any(map(folding.is_symbolic, values))
        return graph.literal(np.concatenate([x.astype(object) if mixed else x for x in values], axis), first.dtype)
    return graph.make("concat", parts, axis, shape, first.dtype)


def _grows(x: Tensor, axis: int) -> bool:
    """Whether it may be the past of a cache, which keeps its type: an input whose length along that axis is free."""
    return x.base.op == "input" and not isinstance(x.shape[axis], int)


def _is_cache(x: Tensor) -> bool:
    return x.op == "concat" and _grows(x.operands[0], x.data)


def resized(x: Tensor, shape: Shape) -> Tensor:
    """The same tensor, with sizes that a check has shown to be equal to its own."""
    return strided(x, [0] * x.rank, [1] * x.rank, shape)


def pad(x: Tensor, before: Sequence[Size], after: Sequence[Size], value: Any = 0) -> Tensor:
    """With a constant. No margin is negative."""
    filler = x.graph.like(value, x)
    if is_zero(filler) and (bytes_ := coded(x)) and bytes_.is_uniform:
        zero = reshape_unchecked(bytes_.zero.core, ()).to(bytes_.codes.dtype)
        return bytes_.with_codes(pad(bytes_.codes, before, after, zero))
    for axis in reversed(range(x.rank)):
        head, tail = (expand(filler, replaced(x.shape, axis, margin[axis])) for margin in (before, after))
        x = x if before[axis] == after[axis] == 0 else concat([head, x, tail], axis)
    return x


# From tensors to numbers


def _ask_for_values(x: Tensor, kinds: tuple[str, ...]) -> None:
    """If small leaves of these kinds are all that `x` lacks to be known while compiling."""
    leaves = [leaf for leaf in in_order([x]) if not leaf.operands and leaf.value is None]
    small = [leaf for leaf in leaves if leaf.op in kinds and algebra.at_least(TRAVELLING_ELEMENTS, leaf.count)]
    if leaves and small == leaves:
        raise NeedsValues(leaf.data for leaf in leaves)


def known(x: Tensor, what: str) -> folding.Array:
    """The value of a tensor that decides a rank, an axis or the kind of code."""
    if x.value is not None and not folding.is_symbolic(x.value):
        return x.value
    _ask_for_values(x, ("weight", "input"))
    raise Refused(f"{what} must be known when the model is built, and here it is computed during the call")


def known_if_constant(x: Tensor) -> folding.Array | None:
    """The value of a small tensor that is the same in every call."""
    if x.constant and x.value is None:
        _ask_for_values(x, ("weight",))
    return x.value if x.constant else None


def known_integers(x: Tensor, what: str) -> list[int]:
    return [int(number) for number in known(x, what).flat]


def as_sizes(x: Tensor, what: str) -> list[Size]:
    """A short tensor's elements as sizes. Those that depend on data are read during the call."""
    known_if_constant(x)
    if x.value is not None and has_not_wrapped(x):
        return folding.sizes_of(x.value)
    if not (isinstance(x.count, int) and x.count <= TRAVELLING_ELEMENTS):
        raise Refused(f"the length of {what} must be known when the model is built, and at most {TRAVELLING_ELEMENTS}")
    if x.op == "concat" and x.rank == 1:
        return [size for part in x.operands for size in as_sizes(part, what)]
    is_cast = _function(x) == "cast" and {x.dtype, x.operands[0].dtype} == {"s32", "s64"}
    if (x.op == "reshape" and isinstance(x.operands[0].count, int)) or (is_cast and x.operands[0].value is None):
        return as_sizes(x.operands[0], what)
    return [read(x.to("s64"), index) for index in range(x.count)]


def read(x: Tensor, index: int, bounds: tuple[int, int] = (-LARGEST_READ, LARGEST_READ), usual: Size = 64) -> Size:
    """An element of an s64 tensor, as a size. A value outside the bounds is clamped to them."""
    if x.serial < x.graph.scope.first:  # a tensor from outside a body is read anew inside it
        x = x.graph.make("reshape", [x], None, x.shape, x.dtype)
    size = algebra.unknown("read", f"{x.serial}[{index}]", bounds, usual)
    if atom := algebra.as_atom(size):
        reads = x.graph.scope.reads.setdefault(x, {})
        if bounds[0] > -LARGEST_READ:  # an equal atom may be there with wider ones
            reads.pop(atom, None)
        reads[atom] = index
    return size


def elements(x: Tensor, what: str) -> list[Tensor]:
    """A short vector's elements. Those that were joined come apart again, so that known ones stay known."""
    if x.op == "concat" and x.rank == 1:
        return [element for part in x.operands for element in elements(part, what)]
    if not (isinstance(x.count, int) and x.count <= TRAVELLING_ELEMENTS):
        raise Refused(f"the length of {what} must be known when the model is built, and at most {TRAVELLING_ELEMENTS}")
    known_if_constant(x)
    return [pick(reshape_unchecked(x, (x.count,)), 0, index) for index in range(x.count)]


def is_zero(x: Tensor) -> bool:
    return bool(x.number == 0)


# Checks on values. Each is a step of its own, so fusion decides neither what is checked nor which node is named.


def require_within(x: Tensor, low: Size, high: Size, what: str = "the index") -> None:
    """Ends the call unless low ≤ x ≤ high for every element of this integer tensor. The error gives the value."""
    if x.is_float or x.dtype == "bool":
        raise Refused(f"{what} is {x.dtype}, and must be an integer")
    has_elements = algebra.smaller(x.count, 1)
    for value in [] if has_elements == 0 else _extremes(_unordered(x), low):
        near = algebra.clamp(value, -LARGEST_READ, LARGEST_READ)
        message = what, " ", value, " is out of range: it must be from ", low, " to ", high
        x.graph.require_valid(algebra.smaller(near - low, high - near) * has_elements, *message)


def require_all(condition: Tensor, *message: str | Size) -> None:
    """Ends the call with this message unless every element of a bool tensor is true."""
    has_elements, condition = algebra.smaller(condition.count, 1), _unordered(condition)
    if condition.value is None:
        truths = [read(reduce("min", condition, range(condition.rank)).to("s64"), 0, (0, 1), 1)]
    else:
        truths = folding.sizes_of(condition.value)
    for truth in dict.fromkeys(truths):
        condition.graph.require_valid((truth - 1) * has_elements, *message)


def as_divisor(x: Tensor) -> Tensor:
    """The same tensor. If it holds integers, a 0 among them ends the call."""
    if not x.is_float:
        require_all(~x.eq(0), "an integer is divided by 0")
    return x


def _unordered(x: Tensor) -> Tensor:
    """A tensor with the same set of values, without the views that only rearrange or repeat them."""
    while x.op in ("reshape", "permute", "expand"):
        x = x.operands[0]
    return x


def _extremes(x: Tensor, low: Size) -> list[Size]:
    """Some of its elements. If any element is outside a range that begins at `low`, one of these is."""
    if x.op == "iota":
        return [0, x.count - 1]
    if x.value is not None:
        return folding.sizes_of(x.value) if folding.is_symbolic(x.value) else [int(x.value.min()), int(x.value.max())]
    offsets = (x.to("s64") - low).to("u64")  # what is below the range wraps round to above it
    return [read(reduce("max", offsets, range(x.rank)).to("s64") + low, 0, ANY_VALUE)]
