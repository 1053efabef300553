"""Follows one axis of a tensor, such as the batch or the position in a text, from a primitive to its operands.

A reshape may merge that axis with others, so it is tracked as a *digit* of an index, like the tens of a number.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.nodes import (
    Cleared,
    Concat,
    Contiguous,
    Elementwise,
    KVCache,
    OwnKernel,
    Permute,
    Reduce,
    Reshape,
    Scan,
    Slice,
    Softmax,
    Stored,
    Take,
)
from kernelgen.ir.products import Attention, Conv, MatMul, Scores, TiedRows
from kernelgen.ir.tensors import Expand, Tensor, TensorView, mapped
from kernelgen.ir.views import permute, replaced, reshape_unchecked, viewed


class Digit(NamedTuple):
    """The value (index along `axis`) // `weight` % `size`."""

    axis: int
    size: Size
    weight: Size = 1


Digits = tuple[Digit, ...]


def after_reshape(digit: Digit, old: Shape, new: Shape) -> Digit | None:
    """The same digit in another shape. None if it is spread over several axes there."""
    weight: Size | None = digit.weight * algebra.product(old[digit.axis + 1 :])
    for axis in reversed(range(len(new))):
        if weight is None:
            break
        if algebra.divide_exactly(new[axis], weight * digit.size) is not None:
            return Digit(axis, digit.size, weight)
        weight = algebra.divide_exactly(weight, new[axis])
    return None


def in_operands(x: Tensor, digit: Digit) -> dict[Tensor, Digit | None] | None:
    """Where each operand has this digit, or None for one that lacks it.

    It gives None instead unless each element of `x` depends only on elements with the same value of the digit.
    """
    if isinstance(x, Reshape):
        own = after_reshape(digit, x.shape, x.source.shape) if x.count == x.source.count else None
        return {x.source: own} if own else None
    axes = _operand_axes(x, digit.axis)
    if axes is None or len(set(axes)) > len(dict(axes)):  # one tensor in two roles
        return None
    digits = {operand: None if axis is None else digit._replace(axis=axis) for operand, axis in axes}
    return dict.fromkeys(x.operands) | digits


def in_result(x: Tensor, operand: Tensor, digit: Digit) -> Digit | None:
    """The inverse of `in_operands`."""
    if isinstance(x, Reshape):
        return after_reshape(digit, operand.shape, x.shape) if x.count == operand.count else None
    axes = (axis for axis in range(x.rank) if (operand, digit.axis) in (_operand_axes(x, axis) or ()))
    return next((digit._replace(axis=axis) for axis in axes), None)


def operands_with(x: Tensor, digits: Digits) -> dict[Tensor, Digits]:
    """The operands that have all these digits, and where. Empty if `x` mixes the values of one of them."""
    by_digit = [in_operands(x, digit) or {} for digit in digits]
    found = {operand: tuple(digit for each in by_digit if (digit := each.get(operand))) for operand in x.operands}
    return {operand: own for operand, own in found.items() if len(own) == len(digits)}


def repeats_along(x: Tensor, digit: Digit) -> bool:
    """True for a view of a broadcast along this digit."""
    operands = in_operands(x, digit)
    if not isinstance(x, TensorView) or operands is None:
        return False
    own = operands[x.source]
    return own is None or repeats_along(x.source, own)


def _operand_axes(x: Tensor, axis: int) -> Sequence[tuple[Tensor, int | None]] | None:
    """The axis of each operand that this axis of `x` walks along with. An operand that has none may be left out."""
    last = x.rank - 1
    match x:
        case KVCache():
            return None
        case Elementwise() | Stored() | Contiguous():
            pass
        case Reduce(axes=axes) | Softmax(axes=axes) if axis not in axes:
            pass
        case Scan(axis=along) | Concat(axis=along) if axis != along:
            pass
        case Slice(source, starts, steps) if (starts[axis], steps[axis], x.shape[axis]) == (0, 1, source.shape[axis]):
            pass
        case Permute(source, axes):
            return [(source, axes[axis])]
        case Cleared() if axis == 2:
            return None
        case Expand() | Cleared():
            return [(each, axis if each.shape[axis] == x.shape[axis] else None) for each in x.operands]
        case Take(source, indices):
            follows = [own for own, index in enumerate(indices) if isinstance(index, int) and index == axis]
            if len(follows) > 1 or (follows and source.shape[follows[0]] != x.shape[axis]):
                return None
            return [(source, follows[0] if follows else None), *((index, axis) for index in x.operands[1:])]
        case MatMul(left, right) | Scores(left, right) if axis != last:
            return [(left, axis), (right, axis if right.rank > 2 and axis != last - 1 else None)]
        case Attention(weights, values, last_key, live_values, key_stretches=None) if axis != last:
            found = [(weights, axis), (values, axis if values.rank > 2 and axis != last - 1 else None)]
            limits = filter(None, (last_key, live_values))
            return found + [(each, axis if each.shape[axis] == x.shape[axis] else None) for each in limits]
        case Conv(first) | TiedRows(first) if axis == 0:
            return [(first, 0)]
        case OwnKernel(is_by_rows=True) if axis == 0:
            return [(x.operands[0], 0)]
        case _:
            return None
    return [(operand, axis) for operand in x.operands]


def resized_digits(shape: Shape, digits: Digits, sizes: Shape) -> Shape:
    """The shape in which those digits have other sizes."""
    for digit, size in zip(digits, sizes, strict=True):
        shape = replaced(shape, digit.axis, shape[digit.axis] // digit.size * size)
    return shape


def with_operands(x: Tensor, operands: Mapping[Tensor, Tensor], shape: Shape) -> Tensor:
    """The same primitive, of other operands and in another shape."""
    fields = mapped(tuple(x.fields().values()), lambda part: operands[part] if isinstance(part, Tensor) else part)
    new = type(x)(*fields, shape=shape, dtype=x.dtype)
    return viewed(new, new.source) if isinstance(new, TensorView) else x.builder.add(new)


def separated(shape: Shape, digits: Digits) -> tuple[Shape, list[int]]:
    """A shape of as many elements in which each digit is an axis of its own, and those axes."""
    sizes: list[Size] = []
    axes: dict[Digit, int] = {}
    for axis, rest in enumerate(shape):
        own = [digit for digit in digits if digit.axis == axis]
        for digit in sorted(own, key=lambda digit: sum(_lies_outside(other, digit) for other in own)):
            sizes += [rest // (digit.size * digit.weight), digit.size]
            axes[digit] = len(sizes) - 1
            rest = digit.weight
        sizes.append(rest)
    kept = [axis for axis, size in enumerate(sizes) if size != 1 or axis in axes.values()]
    return tuple(sizes[axis] for axis in kept), [kept.index(axes[digit]) for digit in digits]


def _lies_outside(outer: Digit, inner: Digit) -> bool:
    return algebra.divide_exactly(outer.weight, inner.size * inner.weight) is not None


def along_axes(table: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    """A tensor of that rank, in which the table's axes are these and all others are 1."""
    order = sorted(range(len(axes)), key=axes.__getitem__)
    shape = tuple(table.shape[axes.index(axis)] if axis in axes else 1 for axis in range(rank))
    return reshape_unchecked(permute(table, order), shape)
