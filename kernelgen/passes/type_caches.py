"""Gives each KV cache of floats the config's type. New rows are converted as they are written, and never again.

Attention reads such a cache as it is, and anything else through a cast. No cast can read the rows of s8, which
`contract/caches.py` defines, so a cache with such a reader is held in f16.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from kernelgen.graph.halves import converted
from kernelgen.graph.primitives import full, is_zero
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape
from kernelgen.ir.errors import Refused
from kernelgen.ir.graphs import Branch, Graph, ResultOf
from kernelgen.ir.nodes import (
    Cleared,
    Input,
    KVCache,
    OwnKernel,
    Permute,
    Reshape,
    RetypedPast,
    Scatter,
    Slice,
    cache_of,
)
from kernelgen.ir.patterns import Cast
from kernelgen.ir.products import PRODUCT_TYPES, Attention, Scores
from kernelgen.ir.rewriting import Rule, rewrite_chosen, with_results, with_sizes
from kernelgen.ir.tensors import Expand, Tensor, TensorView, primitive
from kernelgen.ir.views import expand, narrow, strided, viewed
from kernelgen.passes.options import PassOptions
from kernelgen_client.contract.caches import LARGEST_HEAD, row_bytes

Users = Mapping[Tensor, Sequence[Tensor]]
NO_CACHE = "is for a KV cache of floats, and this model has none: no output is an input with new tokens joined to it"
NOT_CODED = f"keep a cache in f16: s8 needs heads of a fixed size up to {LARGEST_HEAD}, which only attention reads"


@primitive
class Encoded(OwnKernel):
    """Heads of f32 as rows of an s8 cache."""

    source: Tensor

    kernel = "encode"

    def settings(self) -> dict[str, object]:
        return {"size": self.source.shape[-1]}

    def sizes(self) -> Shape:
        return (algebra.product(self.shape[:-1]),)


def type_caches(graph: Graph, options: PassOptions) -> Graph:
    if options.cache is None:
        return graph
    if not any(cache.dtype in (*PRODUCT_TYPES, options.cache) for _, cache in _caches(graph)):
        raise Refused(f'cache="{options.cache}" {NO_CACHE}')
    if options.cache == "s8":
        graph = _with_fixed_heads(graph)
    users: dict[Tensor, list[Tensor]] = defaultdict(list)
    for x in graph.all_tensors():
        for operand in x.operands:
            users[operand].append(x)
    retyping = _Retyping(graph)
    for output, cache in _caches(graph):
        dtype = options.cache if cache.dtype in PRODUCT_TYPES else cache.dtype
        if dtype == "s8" != cache.dtype and not _can_be_coded(output, cache, users, graph):
            graph.builder.remarks.append((cache.node, "cache", NOT_CODED))
            dtype = "f16"
        if dtype != cache.dtype:
            retyping.add(output, cache, dtype)
    return retyping.rewritten()


def _caches(graph: Graph) -> Iterator[tuple[Tensor, KVCache]]:
    return ((x, cache) for x in graph.results if (cache := cache_of(x)))


def _with_fixed_heads(graph: Graph) -> Graph:
    """A past may leave its heads' size free, where the new tokens fix it. The last axis of s8 rows is another size."""
    sizes = {algebra.as_atom(x.past.shape[-1]): x.shape[-1] for _, x in _caches(graph) if isinstance(x.shape[-1], int)}
    fixed = {atom: size for atom, size in sizes.items() if atom}
    return with_sizes(graph, lambda size: algebra.substitute(size, fixed)) if fixed else graph


def _content(output: Tensor) -> Tensor:
    """The tensor that attention reads. In a merged decoder it lies in a branch."""
    match output:
        case ResultOf(Branch() as branch, index):
            return branch.yes.results[index]
    return output


def _can_be_coded(output: Tensor, cache: KVCache, users: Users, graph: Graph) -> bool:
    content, last = _content(output), cache.rank - 1
    size = cache.shape[last]
    if not (isinstance(size, int) and size <= LARGEST_HEAD) or (output is not content and users[output]):
        return False
    if isinstance(content, Scatter):
        *others, within_head = content.indices
        has_whole_heads = (
            isinstance(within_head, int) and within_head == last and content.updates.shape[last:] == (size,)
        )
        if content.function or not has_whole_heads or any(_varies_within_head(index, last) for index in others):
            return False
    results = {x for body in graph.with_bodies() for x in body.results}
    return all(_reads_heads(user, content, last, users, results) for user in users[content])


def _varies_within_head(index: Tensor | int, last: int) -> bool:
    return index == last if isinstance(index, int) else index.core.shape[-1] != 1


def _reads_heads(user: Tensor, x: Tensor, axis: int, users: Users, results: set[Tensor]) -> bool:
    """True if this use of `x`, whose heads lie along that axis, leads only to attention, and keeps each head whole."""
    size = x.shape[axis]
    match user:
        case Scores(queries, keys):
            return keys is x and queries is not x and axis == x.rank - 2
        case Attention(values=values):
            return values is x and axis == x.rank - 1
        case Permute(_, axes):
            axis = axes.index(axis)
        case Reshape() if axis - x.rank >= -user.rank and user.shape[axis - x.rank :] == x.shape[axis:]:
            axis += user.rank - x.rank
        case Slice(_, starts, steps) if (starts[axis], steps[axis]) == (0, 1):
            pass
        case Expand() | Cast(dtype="f32"):
            pass
        case _:
            return False
    is_whole = user.shape[axis] == size and user not in results
    return is_whole and all(_reads_heads(each, user, axis, users, results) for each in users[user])


def _stored_shape(shape: Shape, dtype: str) -> Shape:
    size = shape[-1]
    return (*shape[:-1], row_bytes(size)) if dtype == "s8" and isinstance(size, int) else shape


def _stored(x: Tensor, dtype: str) -> Tensor:
    """New heads as the cache holds them."""
    shape = _stored_shape(x.shape, dtype)
    if is_zero(x):
        return full(x.builder, shape, 0, dtype)
    if dtype == "s8":
        return x.builder.add(Encoded(x.to("f32"), shape=shape, dtype=dtype))
    return converted(x, dtype)


def _from_past(x: Tensor, past: Tensor) -> Tensor:
    """A cache's first part, made of the retyped input."""
    shape = _stored_shape(x.shape, past.dtype)
    match x:
        case Cleared(source, end):
            return x.builder.add(Cleared(_from_past(source, past), end, shape=shape, dtype=past.dtype))
        case Slice(source, starts, steps):
            return strided(_from_past(source, past), starts, steps, shape)
    return past


class _Retyping:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._pasts: dict[Tensor, Tensor] = {}
        self._rules: dict[Tensor, Rule] = {}
        self._in_branch: dict[int, tuple[str, Shape]] = {}  # the new type and shape of a merged decoder's results
        self._behind: dict[Tensor, Tensor] = {}  # for each cast that stands for an old cache, the new cache

    def add(self, output: Tensor, cache: KVCache, dtype: str) -> None:
        old = cache.past
        assert isinstance(old, Input)
        size = cache.shape[-1] if dtype == "s8" else None
        past = RetypedPast(old.name, old.dtype, size, shape=_stored_shape(old.shape, dtype), dtype=dtype)
        with old.builder.scope([]):
            self._pasts[old] = old.builder.add(past)
        self._rules[_content(output)] = partial(self._cache, past=past)
        if isinstance(output, ResultOf):
            shape = _stored_shape((*output.shape[:-1], size or output.shape[-1]), dtype)
            self._in_branch[output.index] = dtype, shape
            self._rules |= {output.whole: self._branch, output: self._result}

    def rewritten(self) -> Graph:
        if not self._rules:
            return self._graph
        tensors = list(self._graph.all_tensors())
        readers: dict[Tensor, Rule] = {x: self._scores for x in tensors if isinstance(x, Scores)}
        readers |= {x: self._attention for x in tensors if isinstance(x, Attention)}
        graph = rewrite_chosen(self._graph, self._rules | readers)
        statements = [self._pasts.get(x, x) if isinstance(x, Input) else x for x in graph.statements]
        inputs = [self._pasts.get(x, x) for x in graph.inputs]
        return Graph(graph.builder, inputs, statements, [self._behind.get(x, x) for x in graph.results])

    def _cache(self, x: Tensor, past: Tensor) -> Tensor:
        builder, dtype = x.builder, past.dtype
        old = cache_of(x)
        assert old
        shape = _stored_shape(x.shape, dtype)
        parts = (_from_past(old.parts[0], past), *(_stored(part, dtype) for part in old.parts[1:]))
        new = builder.add(replace(old, parts=parts, past=past, shape=shape, dtype=dtype))
        if isinstance(x, Scatter):
            updates = _stored(x.updates, dtype)
            indices = tuple(i if isinstance(i, int) else expand(i.core, updates.shape) for i in x.indices)
            new = builder.add(replace(x, target=new, indices=indices, updates=updates, shape=shape, dtype=dtype))
        return self._standing_for(x, new)

    def _standing_for(self, old: Tensor, new: Tensor) -> Tensor:
        cast = narrow(new, -1, 0, old.shape[-1]).to(old.dtype)
        self._behind[cast] = new
        return cast

    def _branch(self, x: Branch) -> Tensor:
        """The side without a past converts the first tokens."""
        shapes = x.shapes
        for index, (_, shape) in self._in_branch.items():
            shapes = (*shapes[:index], shape, *shapes[index + 1 :])
        types = (self._in_branch.get(index, (None,))[0] for index in range(len(shapes)))
        no = with_results(x.no, lambda first: _stored(first, dtype) if (dtype := next(types)) else first)
        yes = with_results(x.yes, lambda result: self._behind.get(result, result))
        return x.builder.add(replace(x, yes=yes, no=no, shapes=shapes))

    def _result(self, x: ResultOf) -> Tensor:
        dtype, shape = self._in_branch[x.index]
        return self._standing_for(x, x.builder.add(replace(x, shape=shape, dtype=dtype)))

    def _scores(self, x: Scores) -> Tensor | None:
        keys = self._as_stored(x.keys)
        return x.builder.add(replace(x, keys=keys)) if keys else None

    def _attention(self, x: Attention) -> Tensor | None:
        values = self._as_stored(x.values)
        return x.builder.add(replace(x, values=values)) if values else None

    def _as_stored(self, x: Tensor) -> Tensor | None:
        """The same view of the new cache, if `x` is one of an old cache."""
        match x:
            case Cast(new) if x in self._behind:
                return new
            case Cast(source, dtype="f32"):
                return self._as_stored(source)
            case TensorView(source) if stored := self._as_stored(source):
                return viewed(x, stored)
        return None
