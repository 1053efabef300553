"""Gathers say which axes they only follow, so that later passes see each entry read alone.

Exporters write `x[entry, place]` with indices that count the entries, or as `x.flatten()[entry * length + place]`.
"""

from dataclasses import replace

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.folding import sizes_of
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Iota, Reduce, Reshape, Take
from kernelgen.ir.patterns import Add, Less, Mul, Where
from kernelgen.ir.rewriting import rewrite
from kernelgen.ir.tensors import Tensor, TensorView
from kernelgen.ir.views import expand, reshape_unchecked
from kernelgen.passes.options import PassOptions


def simplify_gathers(graph: Graph, options: PassOptions) -> Graph:
    return rewrite(graph, {Take: _simplified})


def _simplified(x: Take) -> Tensor:
    new = _unflattened(x) or x
    indices = tuple(_own_axis(index, size) for index, size in zip(new.indices, new.source.shape, strict=True))
    return x.builder.add(replace(new, indices=indices))


def _own_axis(index: Tensor | int, size: Size) -> Tensor | int:
    """The axis of the result, in place of indices that only count along all of it."""
    if isinstance(index, int) or size == 1 or not isinstance(_before_reshapes(index.core), Iota):
        return index
    return index.core.shape.index(size) if index.core.count == size and size in index.core.shape else index


def _unflattened(x: Take) -> Take | None:
    if not x.indices or not isinstance(x.indices[0], Tensor) or not x.rank:
        return None
    index, entries = x.indices[0].core, x.shape[0]
    length = algebra.divide_exactly(x.source.shape[0], entries)
    match _before_reshapes(index):  # lowering has made negative indices count from the end
        case Where(Less(given, zero), _, Add() as flat) if given is flat and zero.number == 0 and length is not None:
            for start, place in (flat.arguments, flat.arguments[::-1]):
                is_by_entry = index.shape[0] == flat.shape[0] == entries and _counts_entries(start, length)
                if is_by_entry and _is_below(place, length):
                    source = reshape_unchecked(x.source, (entries, length, *x.source.shape[1:]))
                    places = expand(reshape_unchecked(place, index.shape), x.shape)
                    return replace(x, source=source, indices=(0, places, *x.indices[1:]))
    return None


def _before_reshapes(x: Tensor) -> Tensor:
    while isinstance(x, Reshape):
        x = x.source
    return x


def _size_in(x: Tensor) -> Size | None:
    """The value of every element, if that is one size."""
    value = x.core.value
    return sizes_of(value)[0] if value is not None and value.size == 1 else None


def _counts_entries(x: Tensor, length: Size) -> bool:
    """True if each element is its own index along the first axis times the length."""
    match _before_reshapes(x.core):
        case Mul(counter, factor) if x.core.count == x.core.shape[0] == x.shape[0]:
            return isinstance(_before_reshapes(counter), Iota) and _size_in(factor) == length
    return False


def _is_below(x: Tensor, length: Size) -> bool:
    """True if each element is surely a place in an entry. Any other would name a neighbour's."""
    match x:
        case Iota():
            return algebra.at_least(length, x.count)
        case TensorView(source) | Reduce("min" | "max", source):
            return _is_below(source, length)
        case Where(_, yes, no):
            return _is_below(yes, length) and _is_below(no, length)
    return _size_in(x) == length - 1  # as in ArgMax
