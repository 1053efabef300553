"""The primitives that move no data. Their normal form has any broadcast outermost."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kernelgen.graph.tensors import FOLDED_ELEMENTS, Tensor
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size, product
from kernelgen.ir.errors import Refused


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
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (a, b))
    found: list[tuple[list[int], list[int]]] = []
    while left and right:
        ends = ((i, j) for total in range(2, len(left) + len(right) + 1) for i in range(1, total) for j in [total - i])
        matches = (
            (i, j)
            for i, j in ends
            if i <= len(left)
            and j <= len(right)
            and product(a[x] for x in left[:i]) == product(b[x] for x in right[:j])
        )
        i, j = next(matches, (0, 0))
        if not i:
            break
        found.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    last: list[tuple[list[int], list[int]]] = []
    while left and right and a[left[-1]] == b[right[-1]]:
        last.insert(0, ([left.pop()], [right.pop()]))
    return found + ([(left, right)] if left or right else []) + last


def reshape(x: Tensor, shape: Iterable[Size]) -> Tensor:
    shape, graph = tuple(shape), x.graph
    graph.require_equal(product(shape), x.count, "a reshape must keep the number of elements")
    if shape == x.shape:
        return x
    if x.op == "reshape":
        return reshape_unchecked(x.operands[0], shape)
    return reshape_unchecked(x, shape)


def reshape_unchecked(x: Tensor, shape: Shape) -> Tensor:
    if shape == x.shape:
        return x
    if x.op == "expand":
        before, after = list(x.shape), list(shape)
        for old, new in groups(x.shape, shape):
            if all(x.core.shape[axis] == 1 for axis in old):
                for sizes, axes in ((before, old), (after, new)):
                    for axis in axes:
                        sizes[axis] = 1
        if tuple(before) != x.shape:
            return expand(reshape_unchecked(expand(x.core, before), tuple(after)), shape)
    if x.value is not None and (known := fixed(shape)) is not None:
        return x.graph.literal(x.value.reshape(known), x.dtype) if x.number is None else _same_number(x, known)
    return x.graph.make("reshape", [x], None, shape, x.dtype)


def _same_number(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Keeps the precision that a formula's number has."""
    one = x.core
    assert one.value is not None
    ones = (1,) * len(shape)
    return expand(x.graph.make("literal", (), one.data, ones, x.dtype, one.value.reshape(ones)), shape)


def permute(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = normal_axes(axes, x.rank)
    if len(axes) != x.rank:
        raise Refused(f"{list(axes)} is no order of {x.rank} axes")
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape_unchecked(x.operands[0] if x.op == "reshape" and shape != x.shape else x, shape)
    if x.op == "expand":
        return expand(permute(x.core, axes), shape)
    if x.op == "permute":
        return permute(x.operands[0], [x.data[axis] for axis in axes])
    if x.value is not None:
        return x.graph.literal(x.value.transpose(axes), x.dtype)
    return x.graph.make("permute", [x], axes, shape, x.dtype)


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.rank))
    axes.insert(destination % x.rank, axes.pop(source))
    return permute(x, axes)


def expand(x: Tensor, shape: Iterable[Size]) -> Tensor:
    """`shape` is what `Graph.broadcast` gave for this tensor's."""
    shape = tuple(shape)
    x = reshape_unchecked(x, (1,) * (len(shape) - x.rank) + x.shape)
    if shape == x.shape:
        return x
    x = x.core
    if any(own not in (1, size) for own, size in zip(x.shape, shape, strict=True)):
        # A size that may turn out to be 1 is walked with a step that is then 0.
        wanted = [1 if own == 1 else size for own, size in zip(x.shape, shape, strict=True)]
        steps = [1 if own == size else algebra.less(1, own) for own, size in zip(x.shape, wanted, strict=True)]
        return expand(strided(x, [0] * x.rank, steps, wanted), shape)
    value = np.broadcast_to(x.value, fixed(shape) or ()) if x.value is not None and is_small(shape) else None
    return x.graph.make("expand", [x], None, shape, x.dtype, value)


def expand_to(x: Tensor, shape: Shape) -> Tensor:
    """Broadcasts one way: `x` must fit the shape."""
    if x.rank > len(shape):
        raise Refused(f"a tensor of shape {list(x.shape)} does not broadcast to {list(shape)}")
    for own, size in zip(reversed(x.shape), reversed(shape), strict=False):
        if own not in (1, size):
            x.graph.broadcast(own, size)
            misfit = algebra.differs(own, size) * algebra.differs(own, 1)
            x.graph.require_natural(-misfit, "the size ", own, " does not broadcast to ", size)
    return expand(x, shape)


def broadcast_shape(shapes: Sequence[Shape], like: Tensor) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = like.graph.broadcast(result[axis], size)
    return tuple(result)


def strided(x: Tensor, starts: Sequence[Size], steps: Sequence[Size], shape: Sequence[Size]) -> Tensor:
    """A slice, which the caller has kept within the tensor."""
    steps = [1 if size == 1 else step for step, size in zip(steps, shape, strict=True)]
    if tuple(shape) == x.shape and set(starts) <= {0} and set(steps) <= {1}:
        return x
    if x.op == "expand":
        parts = zip(x.core.shape, x.shape, starts, steps, shape, strict=True)
        inner = [(start, step, size) if own == whole else (0, 1, 1) for own, whole, start, step, size in parts]
        return expand(strided(x.core, *map(list, zip(*inner, strict=True))), shape)
    if x.value is not None and (known := fixed([*starts, *steps, *shape])):
        ranges: list[Any] = [a + b * np.arange(n) for a, b, n in (known[axis :: x.rank] for axis in range(x.rank))]
        return x.graph.literal(x.value[np.ix_(*ranges)], x.dtype)
    return x.graph.make("slice", [x], (tuple(starts), tuple(steps)), shape, x.dtype)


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
        x.graph.require_equal(x.shape[axis], 1, "only an axis of size 1 can be removed")
    return reshape_unchecked(x, tuple(size for axis, size in enumerate(x.shape) if axis not in gone))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector as a tensor of that rank, in which it runs along that axis."""
    return reshape(x, replaced((1,) * rank, axis % rank, x.count))
