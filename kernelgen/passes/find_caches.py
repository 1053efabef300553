"""Finds what a decoder hands on from one call to the next, by what the graph does with it.

An output that is an input with more joined to it becomes a `KVCache`. The output may also be a scatter into such a
join, which then happens in place. A *merged* decoder does either on one side of a branch, and starts the cache on the
other. `StreamState` says what else a stream must know.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from kernelgen.graph.primitives import reduce
from kernelgen.graph.values import read
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.graphs import Branch, Graph, ResultOf
from kernelgen.ir.nodes import Cleared, Concat, Input, KVCache, ReadSize, Reshape, Scatter, Slice, StreamState, cache_of
from kernelgen.ir.patterns import Cast
from kernelgen.ir.rewriting import Rule, rewrite_chosen, with_results
from kernelgen.ir.tensors import Tensor
from kernelgen.passes.options import PassOptions


def find_caches(graph: Graph, options: PassOptions) -> Graph:
    users = graph.users()
    rules: dict[Tensor, Rule] = {}
    for output, count in Counter(graph.results).items():
        if count == 1:
            rules |= _rules(output, users)
    if merged := _merged_branch(graph):
        rules |= _merged_rules(graph, merged, users)
    return _with_state(rewrite_chosen(graph, rules)) if rules else graph


def _rules(output: Tensor, users: Counter[Tensor]) -> dict[Tensor, Rule]:
    """The rules that make a cache of the output, if it is one."""
    match output:
        case Concat() if past := _past_of(output, users):
            return {output: functools.partial(_as_cache, past=past)}
        case Scatter(Concat() as joined) if users[joined] == 1 and (past := _past_of(joined, users)):
            return {joined: functools.partial(_as_cache, past=past), output: _in_place}
    return {}


def _past_of(joined: Concat, users: Counter[Tensor]) -> Tensor | None:
    """The input that is the first part, if its length is free and nothing else reads it."""
    if _depends_on_data(joined):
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


def _depends_on_data(x: Tensor) -> bool:
    """True if only the call itself finds the tensor's shape."""
    return any("read" in algebra.kinds(size) for size in x.shape)


def _as_cache(x: Concat, past: Tensor) -> Tensor:
    return x.builder.add(KVCache(x.parts, x.axis, past, shape=x.shape, dtype=x.dtype))


def _in_place(x: Scatter) -> Tensor:
    return x.builder.add(replace(x, in_place=True))


# Merged decoders


def _merged_branch(graph: Graph) -> Branch | None:
    """The graph's one branch, if an input of one bool chooses its side."""
    match [x for x in graph.tensors if isinstance(x, Branch)]:
        case [branch] if _flag_of(graph, branch):
            return branch
    return None


def _flag_of(graph: Graph, branch: Branch) -> Tensor | None:
    for x in graph.tensors:
        if isinstance(x, ReadSize) and branch.condition == algebra.clamp(x.atom.size, 0, 1):
            flag = x.source
            while isinstance(flag, Cast | Reshape):
                flag = flag.operands[0]
            return flag if isinstance(flag, Input) and flag.dtype == "bool" else None
    return None


def _merged_rules(graph: Graph, branch: Branch, outer_users: Counter[Tensor]) -> dict[Tensor, Rule]:
    users = branch.yes.users()
    users.update({x: outer_users[x] - 1 for x in branch.yes.captured})  # the branch itself is one of those
    rules: dict[Tensor, Rule] = {}
    for _, continued, started in _sides(graph, branch):
        if branch.yes.results.count(continued) == 1 and not _depends_on_data(started):
            rules |= _rules(continued, users)
    return {x: rule for x, rule in rules.items() if x not in branch.yes.captured}


def _sides(graph: Graph, branch: Branch) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The place of each output that the branch gives, and what that is with a past and without one."""
    for place, x in enumerate(graph.results):
        if isinstance(x, ResultOf) and x.whole is branch and graph.results.count(x) == 1:
            yield place, branch.yes.results[x.index], branch.no.results[x.index]


# The rest of the state


def _with_state(graph: Graph) -> Graph:
    caches = [cache for x in graph.results if (cache := cache_of(x))]
    branch = _merged_branch(graph)
    if branch and not any(isinstance(x, KVCache) for x in branch.yes.tensors):
        branch = None
    flag = _flag_of(graph, branch) if branch else None
    kinds = {(cache.rank, cache.dtype) for cache in caches}
    pasts = {cache.past for cache in caches}
    alike = [x for x in graph.inputs if (x.rank, x.dtype) in kinds and x.is_float and x not in pasts]
    kept = [(x, place) for place, x in enumerate(graph.results) if x in alike]
    if branch:
        kept += _kept_by_merged(graph, branch, alike)

    def marked(result: Tensor) -> Tensor:
        if result is graph.results[0]:
            firsts = dict.fromkeys(_first_written(x) for x in graph.results if cache_of(x))
            mark = StreamState(
                kept=tuple((graph.inputs.index(x), place, x is graph.results[place]) for x, place in kept),
                flag=graph.inputs.index(flag) if flag else None,
                first_written=functools.reduce(algebra.smaller, firsts),
                shape=(),
                dtype="bool",
            )
            graph.builder.add(mark)
        return result

    return with_results(graph, marked)


def _kept_by_merged(graph: Graph, branch: Branch, inputs: list[Tensor]) -> list[tuple[Tensor, int]]:
    """Cross-attention's keys and values, which only the first call computes.

    Later calls take them as inputs, and give them unchanged or empty. Only their order says which empty output stands
    for which input, so both must be as many.
    """
    users = graph.users()
    later = [x for x in inputs if x in branch.yes.captured and users[x] == 1]
    sides = list(_sides(graph, branch))
    unchanged = [(continued, place) for place, continued, _ in sides if continued in later]
    empty = [place for place, continued, started in sides if continued.count == 0 and started.count != 0]
    return unchanged or (list(zip(later, empty, strict=True)) if len(later) == len(empty) else [])


def _first_written(output: Tensor) -> Size:
    """The lowest slot of this cache that a call may change."""
    cache = cache_of(output)
    assert cache
    length = cache.past.shape[cache.axis]
    match output:
        case KVCache():
            return length
        case Scatter(indices=indices) if isinstance(slots := indices[cache.axis], Tensor):
            lowest = reduce("min", slots.core, range(slots.rank)).to("s64")
            return algebra.smaller(read(lowest, 0, (0, 2**31 - 1)), length)
        case ResultOf(Branch() as branch, index) if branch.yes.results[index] is cache:
            return branch.condition * length
    return 0
