"""An output that is an input with more joined to it, as a decoder's keys and values are, becomes a `KVCache`.

The output may also be a scatter into such a join, which then happens in place.
"""

from collections import Counter
from dataclasses import replace
from functools import partial

from kernelgen.ir import algebra
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Cleared, Concat, Input, KVCache, Scatter, Slice
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Tensor
from kernelgen.passes.options import PassOptions


def find_caches(graph: Graph, options: PassOptions) -> Graph:
    users = graph.users()
    rules: dict[Tensor, Rule] = {}
    for output, count in Counter(graph.results).items():
        match output:
            case Concat() if count == 1 and (past := _past_of(output, users)):
                rules[output] = partial(_as_cache, past=past)
            case Scatter(Concat() as joined) if count == users[joined] == 1 and (past := _past_of(joined, users)):
                rules[joined] = partial(_as_cache, past=past)
                rules[output] = _in_place
    return rewrite_chosen(graph, rules)


def _past_of(joined: Concat, users: Counter[Tensor]) -> Tensor | None:
    """The input that is the first part, if its length is free and nothing else reads it."""
    if any("read" in algebra.kinds(size) for size in joined.shape):
        return None
    x = joined.parts[0]
    while users[x] == 1:
        match x:
            case Cleared(source):  # a stream leaves the unused slots as they are
                x = source
            case Slice(source, starts, steps) if set(starts) == {0} and set(steps) == {1}:
                x = source  # it only gives the input the sizes that the other parts have
            case Input() if x.shape[joined.axis] == joined.parts[0].shape[joined.axis]:
                return x if algebra.as_atom(x.shape[joined.axis]) else None
            case _:
                break
    return None


def _as_cache(x: Concat, past: Tensor) -> Tensor:
    return x.builder.add(KVCache(x.parts, x.axis, past, shape=x.shape, dtype=x.dtype))


def _in_place(x: Scatter) -> Tensor:
    return x.builder.add(replace(x, in_place=True))
