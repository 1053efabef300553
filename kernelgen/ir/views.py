"""Makes the primitives that move no data. In their normal form, any broadcast is outermost."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size, product
from kernelgen.ir.errors import Refused
from kernelgen.ir.nodes import Concat, Iota, Permute, Reshape, Slice
from kernelgen.ir.tensors import Expand, Literal, Tensor, TensorView

FOLDED_ELEMENTS = 256  # larger tensors are never computed while compiling


def fixed(sizes: Iterable[Size]) -> tuple[int, ...] | None:
    """The sizes, if all are known while compiling."""
    sizes = tuple(sizes)
    known = tuple(size for size in sizes if isinstance(size, int))
    return known if len(known) == len(sizes) else None


def is_small(shape: Shape) -> bool:
    known = fixed(shape)
    return known is not None and 0 <= math.prod(known) <= FOLDED_ELEMENTS


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Refused(f"there is no axis {axis} among {rank}")
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(normal)) < len(normal):
        raise Refused(f"an axis is repeated in {list(normal)}")
    return normal


def groups(a: Shape, b: Shape) -> list[tuple[list[int], list[int]]]:
    """Of two shapes of one tensor: the shortest stretches of axes with the same elements. Axes of 1 are in none."""
    left = [axis for axis, size in enumerate(a) if size != 1]
    right = [axis for axis, size in enumerate(b) if size != 1]
    leading: list[tuple[list[int], list[int]]] = []
    while lengths := _shortest_match([a[axis] for axis in left], [b[axis] for axis in right]):
        i, j = lengths
        leading.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    trailing: list[tuple[list[int], list[int]]] = []
    while left and right and a[left[-1]] == b[right[-1]]:
        trailing.insert(0, ([left.pop()], [right.pop()]))
    if left or right:
        leading.append((left, right))
    return leading + trailing


def _shortest_match(a: Sequence[Size], b: Sequence[Size]) -> tuple[int, int] | None:
    """The fewest leading sizes of each that provably have the same product."""
    if a and b and a[0] == b[0]:
        return 1, 1
    lengths = sorted(itertools.product(range(1, len(a) + 1), range(1, len(b) + 1)), key=sum)
    return next(((i, j) for i, j in lengths if product(a[:i]) == product(b[:j])), None)


def reshape(x: Tensor, shape: Iterable[Size]) -> Tensor:
    shape = tuple(shape)
    x.builder.require_equal(product(shape), x.count, "a reshape must keep the number of elements")
    return _reshape_once(x, shape)


def _reshape_once(x: Tensor, shape: Shape) -> Tensor:
    """Two reshapes in a row become one."""
    if isinstance(x, Reshape) and shape != x.shape:
        x = x.source
    return reshape_unchecked(x, shape)


def reshape_unchecked(x: Tensor, shape: Shape) -> Tensor:
    """For a shape that is known to have as many elements."""
    if shape == x.shape:
        return x
    if isinstance(x, Expand):
        before, after = list(x.shape), list(shape)
        for old, new in groups(x.shape, shape):
            if all(x.source.shape[axis] == 1 for axis in old):
                for axis in old:
                    before[axis] = 1
                for axis in new:
                    after[axis] = 1
        if tuple(before) != x.shape:
            return expand(reshape_unchecked(expand(x.source, before), tuple(after)), shape)
    known = fixed(shape)
    if x.value is None or known is None:
        return x.builder.add(Reshape(x, shape=shape, dtype=x.dtype))
    if isinstance(x.core, Literal) and x.core.value is not None and x.number is not None:
        # `GraphBuilder.literal` would round a formula's own number to the type.
        ones = (1,) * len(known)
        number = dataclasses.replace(x.core, shape=ones, value=x.core.value.reshape(ones))
        return expand(x.builder.add(number), known)
    return x.builder.literal(x.value.reshape(known), x.dtype)


def permute(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = normal_axes(axes, x.rank)
    if len(axes) != x.rank:
        raise Refused(f"{list(axes)} is no order of {x.rank} axes")
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return _reshape_once(x, shape)
    if isinstance(x, Expand):
        return expand(permute(x.core, axes), shape)
    if isinstance(x, Permute):
        return permute(x.source, [x.axes[axis] for axis in axes])
    if x.value is not None:
        return x.builder.literal(x.value.transpose(axes), x.dtype)
    return x.builder.add(Permute(x, axes, shape=shape, dtype=x.dtype))


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.rank))
    axes.insert(destination % x.rank, axes.pop(source))
    return permute(x, axes)


def transposed(x: Tensor) -> Tensor:
    """With its last two axes swapped."""
    return move_axis(x, -1, -2)


def expand(x: Tensor, shape: Iterable[Size]) -> Tensor:
    """Broadcasts to a shape that `broadcast_shape` has given for this tensor's."""
    shape = tuple(shape)
    if len(shape) > len(x.shape):
        x = reshape_unchecked(x, (1,) * (len(shape) - x.rank) + x.shape)
    if shape == x.shape:
        return x
    x = x.core
    if any(own not in (1, size) for own, size in zip(x.shape, shape, strict=True)):
        # A size that may turn out to be 1 is walked with a step that is then 0.
        wanted = [1 if own == 1 else size for own, size in zip(x.shape, shape, strict=True)]
        joined = x.builder.joined
        pairs = zip(x.shape, wanted, strict=True)
        steps = [1 if joined(own) == joined(size) else algebra.less(1, own) for own, size in pairs]
        return expand(strided(x, [0] * x.rank, steps, wanted), shape)
    value = None
    if x.value is not None and is_small(shape):
        value = np.broadcast_to(x.value, cast(tuple[int, ...], shape))
    return x.builder.add(Expand(x, shape=shape, dtype=x.dtype, value=value))


def expand_to(x: Tensor, shape: Shape) -> Tensor:
    """Broadcasts one way: `x` must fit the shape."""
    if x.rank > len(shape):
        raise Refused(f"a tensor of shape {list(x.shape)} does not broadcast to {list(shape)}")
    for own, size in zip(reversed(x.shape), reversed(shape), strict=False):
        if own not in (1, size):
            x.builder.broadcast(own, size)
            misfit = algebra.differs(own, size) * algebra.differs(own, 1)
            x.builder.require_natural(-misfit, "the size ", own, " does not broadcast to ", size)
    return expand(x, shape)


def broadcast_shape(shapes: Sequence[Shape], like: Tensor) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = like.builder.broadcast(result[axis], size)
    return tuple(result)


def strided(x: Tensor, starts: Sequence[Size], steps: Sequence[Size], shape: Sequence[Size]) -> Tensor:
    """A slice, which the caller has kept within the tensor."""
    steps = [1 if size == 1 else step for step, size in zip(steps, shape, strict=True)]
    if tuple(shape) == x.shape and set(starts) <= {0} and set(steps) <= {1}:
        return x
    if isinstance(x, Expand):
        inner_starts, inner_steps, inner_shape = list(starts), list(steps), list(shape)
        for axis in range(x.rank):
            if x.source.shape[axis] != x.shape[axis]:
                inner_starts[axis], inner_steps[axis], inner_shape[axis] = 0, 1, 1
        return expand(strided(x.source, inner_starts, inner_steps, inner_shape), shape)
    if isinstance(x, Concat) and set(steps) <= {1} and any(map(_is_counting, x.parts)):
        start: Size = 0
        for part in x.parts:
            if (tuple(starts), tuple(shape)) == (replaced((0,) * x.rank, x.axis, start), part.shape):
                return part
            start += part.shape[x.axis]
    if x.value is not None and (known := fixed([*starts, *steps, *shape])):
        by_axis = (known[axis :: x.rank] for axis in range(x.rank))
        ranges: list[Any] = [start + step * np.arange(size) for start, step, size in by_axis]
        return x.builder.literal(x.value[np.ix_(*ranges)], x.dtype)
    return x.builder.add(Slice(x, tuple(starts), tuple(steps), shape=tuple(shape), dtype=x.dtype))


def _is_counting(x: Tensor) -> bool:
    """True for indices 0, 1, 2, …, which exporters join to the tuples of a gather."""
    return isinstance(x.base, Iota)


def resized(x: Tensor, shape: Shape) -> Tensor:
    """The same tensor, with sizes that a check has shown to be equal to its own."""
    return strided(x, [0] * x.rank, [1] * x.rank, shape)


def viewed(view: TensorView, x: Tensor) -> Tensor:
    """The same view of another tensor, which has the shape of its source."""
    match view:
        case Slice(_, starts, steps):
            return strided(x, starts, steps, view.shape)
        case Permute(_, axes):
            return permute(x, axes)
        case Expand():
            return expand(x, view.shape)
        case Reshape():
            return reshape_unchecked(x, view.shape)
    return x.builder.add(dataclasses.replace(view, source=x, dtype=x.dtype))


def narrow(x: Tensor, axis: int, start: Size, length: Size, step: Size = 1) -> Tensor:
    """`strided` along one axis."""
    zeros, ones = (0,) * x.rank, (1,) * x.rank
    axis %= x.rank
    return strided(x, replaced(zeros, axis, start), replaced(ones, axis, step), replaced(x.shape, axis, length))


def pick(x: Tensor, axis: int, index: Size) -> Tensor:
    return reshape_unchecked(narrow(x, axis, index, 1), replaced(x.shape, axis % x.rank))


def flip(x: Tensor, axis: int) -> Tensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    sizes, rank = iter(x.shape), x.rank + len(axes)
    new = normal_axes(axes, rank)
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    gone = normal_axes(axes, x.rank)
    for axis in gone:
        x.builder.require_equal(x.shape[axis], 1, "only an axis of size 1 can be removed")
    return reshape_unchecked(x, tuple(size for axis, size in enumerate(x.shape) if axis not in gone))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector as a tensor of that rank, in which it runs along that axis."""
    return reshape(x, replaced((1,) * rank, axis % rank, x.count))
