"""The steps and the description by which a stream keeps a decoder's caches in place."""

from collections.abc import Callable
from typing import Any

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.checks import Check
from kernelgen.ir.graphs import Branch, Graph, ResultOf
from kernelgen.ir.nodes import KVCache, StreamState, cache_of
from kernelgen.ir.tensors import Tensor
from kernelgen.planning.steps import Buffer, Choose, Grow
from kernelgen.planning.storage import CAPACITY, bytes_of, with_room
from kernelgen.planning.writer import StepWriter

_IS_STREAMING = algebra.smaller(CAPACITY.size, 1)


def unless_streaming() -> Choose:
    return Choose(1 - _IS_STREAMING)


def place_in_cache(writer: StepWriter, x: Tensor, cache: KVCache, buffer: Buffer | None) -> Tensor:
    """The place of a cache's new content. A stream points the output's buffer at the input's memory.

    In a branch, `buffer` is that of the result, and a plain call allocates it.
    """
    for axis, (own, past) in enumerate(zip(x.shape, cache.past.shape, strict=True)):
        if axis != cache.axis and own != past:
            message = f"a stream's cache cannot change along axis {axis}, from ", past, " to ", own
            writer.add(Check(_IS_STREAMING * (own - past), True, message, cache.node))
    if buffer:
        allocate = unless_streaming()
        allocate.yes.append(Grow(buffer, bytes_of(x)))
        writer.add(allocate)
    return with_room(x, cache.axis, buffer)


def described_state(graph: Graph, register_of: Callable[[Size], int]) -> dict[str, Any]:
    """The manifest's `caches` and, if there are any, its `stream`."""
    caches = [
        {
            "input": graph.inputs.index(cache.past),
            "output": place,
            "axis": cache.axis,
            "most": register_of(_most_tokens(x, cache)),
        }
        for place, x in enumerate(graph.results)
        if (cache := cache_of(x))
    ]
    state = next((x for x in graph.tensors if isinstance(x, StreamState)), None)
    if not state:
        return {"caches": caches}
    builder = graph.builder
    stream = {
        "kept": [{"input": given, "output": place, "is_fed": is_fed} for given, place, is_fed in state.kept],
        "flag": state.flag,
        "first_written": register_of(state.first_written),
        "counted_masks": {name: register_of(builder.joined(new)) for name, new in builder.counted_masks.items()},
    }
    return {"caches": caches, "stream": stream}


def _most_tokens(output: Tensor, cache: KVCache) -> Size:
    """A bound on the cache's length after the call, which is known before it."""
    match output:
        case ResultOf(Branch() as branch, index):
            return algebra.larger(cache.shape[cache.axis], branch.no.results[index].shape[cache.axis])
    return cache.shape[cache.axis]
