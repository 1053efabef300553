"""The positions of a padded batch that are computed, packed into one row of tokens.

Each entry keeps one stretch, from the first position that is needed to the last. So attention finds an entry's keys
side by side, and reads its masks and biases at their own positions.
"""

from kernelgen.graph.primitives import full, iota, reduce, scan, where
from kernelgen.graph.values import read
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape
from kernelgen.ir.nodes import Dense, Take
from kernelgen.ir.products import Stretches
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand, reshape, reshape_unchecked
from kernelgen.passes.digits import Digits, along_axes, separated
from kernelgen.passes.narrowing import gathered

_BASE = 2**32  # more than any length


def hull(is_needed: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `[entries, length]`, the first true place and the one after the last. Both are `[entries, 1]`.

    In a row with none, the first is not below the other.
    """
    length = is_needed.shape[1]
    places = iota(is_needed.builder, length, 1, 2)
    first = reduce("min", where(is_needed, places, length), [1])
    return first, reduce("max", where(is_needed, places + 1, 0), [1])


def between(first: Tensor, end: Tensor, length: algebra.Size) -> Tensor:
    places = iota(first.builder, length, 1, 2)
    return (places >= first) & (places < end)


def spread(table: Tensor, x: Tensor, digits: Digits) -> Tensor:
    """A table `[entries, length]`, with the shape that `separated` gives `x`."""
    shape, axes = separated(x.shape, digits)
    table = reshape_unchecked(table, table.shape[-len(digits) :])
    return expand(along_axes(table, axes, len(shape)), shape)


def zero_unless(is_kept: Tensor, x: Tensor, digits: Digits) -> Tensor:
    is_kept = spread(is_kept, x, digits)
    return reshape_unchecked(where(is_kept, reshape_unchecked(x, is_kept.shape), 0), x.shape)


class Packing:
    def __init__(self, first: Tensor, end: Tensor, length: algebra.Size) -> None:
        """Each entry's stretch, as `[entries, 1]`. They lie within the length, and are empty only if that is 0."""
        builder, entries = first.builder, first.shape[0]
        # As one number, both ends come from one kernel, which is then the only user of all that decides them.
        both = builder.add(Dense(first * _BASE + end, shape=first.shape, dtype="s64"))
        first, end = both / _BASE, both.apply("remainder", _BASE)
        self.is_inside = between(first, end, length)
        counts = end - first
        ends = scan("add", counts, 0)
        rows = ends - counts
        most = entries * length
        tokens = read(reduce("add", counts, [0]), 0, (0, algebra.bounds(most)[1]), most)
        self.sizes: Shape = (tokens,) if entries == 1 else (1, tokens)
        self.stretches = Stretches(*(reshape(x, (entries, 1, 1, 1)) for x in (first, counts, rows)))
        self._shift = rows - first  # from a position to its token
        token = iota(builder, tokens, 1, 2)
        if entries == 1:
            self._places = [reshape(token - self._shift, self.sizes)]
        else:
            entry = reduce("add", (ends <= token).to("s64"), [0])
            shift = Take(reshape(self._shift, (entries,)), (entry,), shape=entry.shape, dtype="s64")
            self._places = [entry, token - builder.add(shift)]

    def pack(self, x: Tensor, digits: Digits) -> Tensor:
        return gathered(x, digits, self.sizes, self._places)

    def unpack(self, packed: Tensor, like: Tensor, digits: Digits) -> Tensor:
        """The tensor `like` from its packed form. Outside the stretches, it holds other tokens' values."""
        builder = packed.builder
        shape, axes = separated(like.shape, digits)
        own = tuple(self.sizes[axes.index(axis)] if axis in axes else size for axis, size in enumerate(shape))
        indices: list[Tensor | int] = list(range(len(shape)))
        indices[axes[0]] = full(builder, shape, 0, "s64")
        indices[axes[-1]] = spread(self._shift + iota(builder, self.is_inside.shape[1], 1, 2), like, digits)
        taken = Take(reshape_unchecked(packed, own), tuple(indices), shape=shape, dtype=like.dtype)
        return reshape_unchecked(builder.add(taken), like.shape)
