"""The unused slots of a KV cache `[batch, heads, slots, size]`. They may hold anything, NaN included.

`cleared` is an ordinary `where`, so any plan for it is right. Two steps recognise it, and save the copy: attention
stops reading values at the end, and a stream leaves the unused slots of its cache as they are.
"""

from typing import NamedTuple

from kernelgen.graph.primitives import full, iota
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import expand

_MARK = 1  # as the alpha of a `where`, which no model's own has


class Cleared(NamedTuple):
    cache: Tensor
    end: Tensor


def cleared(cache: Tensor, end: Tensor) -> Tensor:
    """The cache with zeros from slot `end` on. That is s64, `[batch or 1, 1, 1, 1]`."""
    graph, shape = cache.graph, cache.shape
    if 0 in shape:
        return cache
    operands = [expand(iota(graph, shape[2], 2, 4) < end, shape), cache, full(graph, shape, 0, cache.dtype)]
    return graph.make("map", operands, ("where", _MARK, 0), shape, cache.dtype)


def as_cleared(x: Tensor) -> Cleared | None:
    """The arguments with which `cleared` made this tensor, if it did."""
    if x.op != "map" or x.data != ("where", _MARK, 0):
        return None
    is_used = x.operands[0].core
    if is_used.op != "map" or is_used.data[0] != "less":  # it has been folded
        return None
    return Cleared(x.operands[1], is_used.operands[1].core)
