"""The primitives that read only some positions of a sequence: a slice, a gather, and a pooling under a mask."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelgen.graph.primitives import full, iota, reduce
from kernelgen.ir import algebra
from kernelgen.ir.nodes import Map, Scatter, Slice, Take
from kernelgen.ir.patterns import Mul, Where
from kernelgen.ir.products import PLAIN, MatMul
from kernelgen.ir.tensors import Tensor, TensorView
from kernelgen.ir.views import expand, permute, replaced, reshape_unchecked, transposed
from kernelgen.passes.digits import Digits, after_reshape, operands_with, separated
from kernelgen.passes.masks import Masked
from kernelgen.passes.push_slices import is_few


class PartialRead(NamedTuple):
    source: Tensor
    deciding: Sequence[Tensor] = ()  # the masks or indices that decide which positions it reads


def partial_read(x: Tensor, digits: Mapping[Tensor, Digits], learned: Collection[Tensor]) -> PartialRead | None:
    """None unless `x` would be the same if a sequence were 0 at positions that can be told without it."""

    def is_sequence(source: Tensor) -> bool:
        return source in digits and source in learned

    def is_mask(mask: Tensor) -> bool:
        return mask not in learned and not mask.constant

    match x:
        case Slice(source) if is_sequence(source):
            position = digits[source][-1]
            if source.shape[position.axis] == position.size and is_few(x.shape[position.axis], position.size):
                return PartialRead(source)
        case Take(source, indices) if is_sequence(source) and not any(each in learned for each in x.operands[1:]):
            axes = {digit.axis for digit in digits[source]}
            are_whole_axes = algebra.product(source.shape[axis] for axis in axes) == _count(digits[source])
            if are_whole_axes and isinstance(indices[digits[source][-1].axis], Tensor):
                return PartialRead(source, x.operands[1:])
        case Mul(source, mask) if is_sequence(source) and is_mask(mask):
            return PartialRead(source, [mask])
        case Mul(mask, source) if is_sequence(source) and is_mask(mask):
            return PartialRead(source, [mask])
        case Where(mask, yes, no) if is_mask(mask) and is_sequence(yes) != is_sequence(no):
            return PartialRead(yes if is_sequence(yes) else no, [mask])
        case MatMul(mask, source, coding) if is_sequence(source) and is_mask(mask) and coding == PLAIN:
            if digits[source][-1].axis == source.rank - 2 and mask.rank == source.rank:
                return PartialRead(source, [mask])
    return None


def gathered_biases(masked: Masked, users: Counter[Tensor], digits: Mapping[Tensor, Digits]) -> Iterator[Take]:
    """The gathers that turn a row for each query, or for each key, into a bias of these logits and of nothing else.

    DeBERTa's relative positions are such. Only the rows of the positions that attention computes are read.
    """
    weights = masked.attention.weights
    for axis in (-2, -1) if masked.attends_to_itself else (-1,):
        own = [after_reshape(digit, weights.shape, masked.logits.shape) for digit in masked.digits(weights, axis)]
        pending = [(masked.logits, tuple(filter(None, own)))] if all(own) else []
        for x, followed in pending:  # which grows meanwhile
            operands = operands_with(x, followed)
            if isinstance(x, Take) and x.source in digits and operands.get(x.source) == digits[x.source]:
                yield x
            elif isinstance(x, Map | TensorView):
                pending += [(operand, own) for operand, own in operands.items() if users[operand] == 1]


def _count(digits: Digits) -> algebra.Size:
    return algebra.product(digit.size for digit in digits)


def positions_read(x: Tensor, source: Tensor, digits: Digits) -> Tensor:
    """`[entries, length]`: where a tensor for which `partial_read` has found this source reads it."""
    builder, position = x.builder, digits[-1]
    match x:
        case Slice(_, starts, steps):
            axis = position.axis
            read = iota(builder, x.shape[axis], 0, 2) * steps[axis] + starts[axis]
            is_read = reduce("max", read.eq(iota(builder, position.size, 1, 2)), [0])
            return expand(is_read, (_count(digits[:-1]), position.size))
        case Take():
            is_read = _places_taken(x, {digit.axis for digit in digits})
        case Where(mask, yes, _):
            is_read = mask if yes is source else ~mask
        case Mul(left, right):
            is_read = ~(right if left is source else left).eq(0)
        case _:
            is_read = transposed(reduce("max", ~x.operands[0].eq(0), [-2]))
    shape, axes = separated(source.shape, digits)
    is_read = reshape_unchecked(expand(is_read, source.shape), shape).core
    others = [axis for axis in range(len(shape)) if axis not in axes]
    is_read = permute(reduce("max", is_read, others), [*axes, *others])
    is_read = reshape_unchecked(is_read, (1,) * (2 - len(axes)) + is_read.shape[: len(axes)])
    return expand(is_read, (_count(digits[:-1]), position.size))


def _places_taken(x: Take, axes: Collection[int]) -> Tensor:
    """Like the source along these axes, and 1 along the others: true where the gather reads."""
    builder = x.builder
    shape: algebra.Shape = (1,) * x.source.rank
    indices = [builder.scalar(0, "s64")] * x.source.rank
    for axis in axes:
        index = x.indices[axis]
        indices[axis] = index.core if isinstance(index, Tensor) else iota(builder, x.shape[index], index, x.rank)
        shape = replaced(shape, axis, x.source.shape[axis])
    varying = tuple(
        size if any(each.rank and each.shape[i] != 1 for each in indices) else 1 for i, size in enumerate(x.shape)
    )
    places = tuple(expand(index, varying) for index in indices)
    marks = Scatter(
        full(builder, shape, 0, "bool"), places, full(builder, varying, 1, "bool"), shape=shape, dtype="bool"
    )
    return builder.add(marks)
