"""A product, a function of each of its rows and a second product become one `Attention`, whose scores are never stored.

The function is whatever the model has there: any elementwise operations and reductions along the row. Skipping keys
needs more: the only reduction must be a `Softmax`, straight after a mask that compares each key's index with a limit.
"""

from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from typing import TypeGuard

from kernelgen.ir import algebra
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Cleared, Iota, Map, Permute, Reduce, Reshape, Softmax
from kernelgen.ir.patterns import And, AtMost, Less, Where
from kernelgen.ir.products import PLAIN, Attention, MatMul, Scores
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Expand, Tensor
from kernelgen.ir.views import expand, reshape_unchecked
from kernelgen.passes.options import PassOptions

MOST_OPERATIONS = 64  # between the two products
WIDEST = 1024  # with wider queries or values, and no more keys than this, separate products are the better plan
_ROW_PRIMITIVES = (Map, Reshape, Permute, Expand, Reduce, Softmax)


def find_attention(graph: Graph, options: PassOptions) -> Graph:
    rules: dict[Tensor, Rule] = {}
    for scores, *function, mixing in attention_chains(graph):
        # A key that one softmax gives no weight may still count in another reduction.
        may_skip = len(_reductions(function)) == 1
        rules |= {scores: _as_scores, mixing: partial(_as_attention, may_skip=may_skip)}
    return rewrite_chosen(graph, rules)


def attention_chains(graph: Graph) -> Iterator[list[Tensor]]:
    """Yields the tensors of each attention, in order: Q·Kᵀ, the function of its rows, and P·V."""
    taken: set[Tensor] = set()
    for body in graph.with_bodies():
        users = body.users()
        places = {x: place for place, x in enumerate(body.tensors)}
        for x in body.tensors:
            if not _is_plain_product(x) or x.weights.constant:
                continue
            chain = _row_function_of(x, users, places)
            if chain and chain[0] not in taken:
                taken |= {chain[0], x}
                yield [*chain, x]


def _is_plain_product(x: Tensor) -> TypeGuard[MatMul]:
    return isinstance(x, MatMul) and x.coding == PLAIN and x.src.dtype == "f32" and x.weights.dtype in ("f32", "f16")


def _reductions(tensors: list[Tensor]) -> list[Tensor]:
    return [x for x in tensors if isinstance(x, Reduce | Softmax)]


def _row_function_of(mixing: MatMul, users: Counter[Tensor], places: dict[Tensor, int]) -> list[Tensor]:
    """Q·Kᵀ and the tensors that lead from it, row by row, to the left factor of `mixing`. Empty if there is none."""
    weights = mixing.src
    between = sorted(_leading_to(weights, places), key=places.__getitem__)
    if weights.shape[-1] == 1 or not _reductions(between):
        return []
    for scores in reversed(between):
        if not _is_plain_product(scores) or scores.shape[-2:] != weights.shape[-2:]:
            continue
        inside = _row_by_row(scores, between, weights)
        uses = Counter([weights, *(operand for x in inside for operand in x.operands)])
        is_used_elsewhere = any(uses[x] != users[x] for x in inside)
        if _reductions(inside) and not is_used_elsewhere:
            is_wide = any(algebra.at_least(x.shape[-1], WIDEST + 1) for x in (scores.src, mixing))
            return [] if is_wide and algebra.at_least(WIDEST, scores.shape[-1]) else inside
    return []


def _leading_to(weights: Tensor, places: dict[Tensor, int]) -> set[Tensor]:
    """The nearest tensors of this graph from which only operations that a row function may have lead to the weights."""
    found: set[Tensor] = set()
    pending = deque([weights])
    while pending and len(found) < 4 * MOST_OPERATIONS:
        x = pending.popleft()
        if x in places and x not in found and not x.constant:
            found.add(x)
            if isinstance(x, _ROW_PRIMITIVES):
                pending += x.operands
    return found


def _row_by_row(scores: Tensor, between: list[Tensor], weights: Tensor) -> list[Tensor]:
    """The scores and what follows from them. Empty unless each row of the weights follows from one of their rows."""
    inside = {scores: None}  # an ordered set
    rows = {scores}  # the tensors with a row for each row of the scores, in the batch's latest order
    numbers: set[Tensor] = set()  # and those with one number for each
    for x in between:
        sources = inside.keys() & x.operands
        if not sources:
            continue
        if len(inside) == MOST_OPERATIONS or not sources <= rows | numbers:
            return []
        inside[x] = None
        last = (x.rank - 1,)
        match x:
            case Map() if sources <= numbers:
                numbers.add(x)
            case Map() if sources <= rows:
                rows.add(x)
            case Reshape(source) if source in numbers and x.count == source.count:
                numbers.add(x)
            case Reshape(source) if x.count == source.count and x.shape[-1:] == source.shape[-1:]:
                rows.add(x)
            case Permute(source) if source in rows and _moves_whole_matrices(x, scores):
                rows = {x}
                numbers = set()
            case Expand(source) if source in numbers and x.shape == (*source.shape[:-1], scores.shape[-1]):
                rows.add(x)
            case Reduce(_, source, axes) if source in rows and axes == last:
                numbers.add(x)
            case Softmax(source, axes) if source in rows and axes == last:
                rows.add(x)
            case _:
                return []
    return list(inside) if weights in rows else []


def _moves_whole_matrices(x: Permute, scores: Tensor) -> bool:
    return x.axes[-2:] == (x.rank - 2, x.rank - 1) and x.shape[-2:] == scores.shape[-2:]


def _as_scores(x: MatMul) -> Tensor:
    return x.builder.add(Scores(x.src, x.weights, x.precision, shape=x.shape, dtype=x.dtype))


def _as_attention(x: MatMul, may_skip: bool) -> Tensor:
    values, live_values = x.weights, None
    if isinstance(x.weights, Cleared):
        values, live_values = x.weights.source, x.weights.end
    last_key = key_limit(x.src) if may_skip else None
    fused = Attention(x.src, values, last_key, live_values, precision=x.precision, shape=x.shape, dtype=x.dtype)
    return x.builder.add(fused)


def key_limit(weights: Tensor, is_first: bool = False) -> Tensor | None:
    """For each row, the key after which a softmax's scores are minus infinity, or else the one before which."""
    softmax = _before_reshapes(weights)
    if not isinstance(softmax, Softmax):
        return None
    logits = _before_reshapes(softmax.source)
    while isinstance(logits, Where) and logits.third.number == float("-inf"):
        if limit := _limit(logits.first, is_first):
            return _for_rows_of(weights, limit)
        logits = _before_reshapes(logits.second)
    return None


def _limit(condition: Tensor, is_first: bool) -> Tensor | None:
    """For each row, the last key or the first for which the condition may hold."""
    limit = None
    match condition:
        case Reshape(source) if source.shape[-1:] == condition.shape[-1:] and (limit := _limit(source, is_first)):
            return _for_rows_of(condition, limit)
        case Expand(source) if source.shape[-1] == condition.shape[-1]:
            limit = _limit(source, is_first)
        case And(left, right):
            limit = _limit(left, is_first) or _limit(right, is_first)
        case AtMost(first, key) if is_first and _counts_keys(key) and first.core.shape[-1] == 1:
            limit = first.core
        case Less(before, key) if is_first and _counts_keys(key) and before.core.shape[-1] == 1:
            limit = before.core + 1
        case AtMost(key, last) if not is_first and _counts_keys(key) and last.core.shape[-1] == 1:
            limit = last.core
        case Less(key, end) if not is_first and _counts_keys(key) and end.core.shape[-1] == 1:
            limit = end.core.apply("max", 0) - 1
    return expand(limit, (*condition.shape[:-1], 1)) if limit else None


def _counts_keys(x: Tensor) -> bool:
    """True if each element is its own index along the last axis."""
    return isinstance(_before_reshapes(x.core), Iota) and x.core.count == x.core.shape[-1] == x.shape[-1]


def _before_reshapes(x: Tensor) -> Tensor:
    while isinstance(x, Reshape):
        x = x.source
    return x


def _for_rows_of(x: Tensor, numbers: Tensor) -> Tensor:
    return reshape_unchecked(numbers, (*x.shape[:-1], 1))
