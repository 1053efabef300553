"""A product, a function of each of its rows and a second product become one `Attention`, whose scores are never stored.

The function is whatever the model has there: any elementwise operations and reductions along the row. Skipping keys
needs more, namely a `Softmax` straight after a mask that compares each key's index with a limit.
"""

from collections import Counter
from collections.abc import Iterator

from kernelgen.ir import algebra
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Cleared, Iota, Map, Reduce, Reshape, Softmax
from kernelgen.ir.patterns import And, AtMost, Less, Where
from kernelgen.ir.products import PLAIN, Attention, MatMul, Scores
from kernelgen.ir.rewriting import Rule, rewrite_chosen
from kernelgen.ir.tensors import Expand, Tensor
from kernelgen.ir.views import expand, reshape_unchecked
from kernelgen.passes.options import PassOptions

MOST_OPERATIONS = 64  # between the two products
WIDEST = 1024  # with wider queries or values, and no more keys than this, separate products are the better plan


def find_attention(graph: Graph, options: PassOptions) -> Graph:
    rules: dict[Tensor, Rule] = {}
    for body in graph.with_bodies():
        users = body.users()
        places = {x: place for place, x in enumerate(body.tensors)}
        for x in body.tensors:
            if _is_plain_product(x) and isinstance(x, MatMul) and not x.weights.constant:
                scores = _scores_of(x, users, places)
                if scores and scores not in rules and x.node not in options.unfused:
                    rules |= {scores: _as_scores, x: _as_attention}
    return rewrite_chosen(graph, rules)


def _is_plain_product(x: Tensor) -> bool:
    return isinstance(x, MatMul) and x.coding == PLAIN and x.src.dtype == "f32" and x.weights.dtype in ("f32", "f16")


def _scores_of(mixing: MatMul, users: Counter[Tensor], places: dict[Tensor, int]) -> MatMul | None:
    """The product of which the left factor of `mixing` is a function, row by row."""
    between = sorted(_leading_to(mixing.src, places), key=places.__getitem__)
    for scores in reversed(between):
        is_candidate = _is_plain_product(scores) and not scores.constant and scores.shape[-2:] == mixing.src.shape[-2:]
        if is_candidate and isinstance(scores, MatMul) and _is_row_function(scores, between, mixing.src, users):
            is_wide = any(algebra.at_least(x.shape[-1], WIDEST + 1) for x in (scores.src, mixing))
            return None if is_wide and algebra.at_least(WIDEST, scores.shape[-1]) else scores
    return None


def _leading_to(weights: Tensor, places: dict[Tensor, int]) -> Iterator[Tensor]:
    """The nearest tensors of this graph from which only operations that a row function may have lead to the weights."""
    found = [weights] if weights in places else []
    for x in found:  # which grows meanwhile
        yield x
        if isinstance(x, Map | Reshape | Expand | Reduce | Softmax) and len(found) < 4 * MOST_OPERATIONS:
            found += [operand for operand in dict.fromkeys(x.operands) if operand in places and operand not in found]


def _is_row_function(scores: Tensor, between: list[Tensor], weights: Tensor, users: Counter[Tensor]) -> bool:
    """Whether each row of the weights follows from that row of the scores, with a reduction, and nothing else does."""
    rows = {scores}  # the tensors with a row for each row of the scores
    numbers: set[Tensor] = set()  # and those with one number for each
    for x in between:
        if not any(operand in rows or operand in numbers for operand in x.operands):
            continue
        last = (x.rank - 1,)
        match x:
            case Map():
                (numbers if numbers.intersection(x.operands) else rows).add(x)
            case Reshape(source) if source in numbers and x.count == source.count:
                numbers.add(x)
            case Reshape(source) if x.count == source.count and x.shape[-1:] == source.shape[-1:]:
                rows.add(x)
            case Expand(source) if source in numbers and x.shape == (*source.shape[:-1], scores.shape[-1]):
                rows.add(x)
            case Reduce(_, source, axes) if source in rows and axes == last:
                numbers.add(x)
            case Softmax(source, axes) if source in rows and axes == last:
                rows.add(x)
            case _:
                return False
    inside = rows | numbers
    uses = Counter([weights, *(operand for x in inside for operand in x.operands)])
    reduces = scores.shape[-1] != 1 and any(isinstance(x, Reduce | Softmax) for x in inside)
    return weights in rows and reduces and len(inside) <= MOST_OPERATIONS and all(uses[x] == users[x] for x in inside)


def _as_scores(x: MatMul) -> Tensor:
    return x.builder.add(Scores(x.src, x.weights, shape=x.shape, dtype=x.dtype))


def _as_attention(x: MatMul) -> Tensor:
    values, live_values = x.weights, None
    if isinstance(x.weights, Cleared):
        values, live_values = x.weights.source, x.weights.end
    return x.builder.add(Attention(x.src, values, _last_key(x.src), live_values, shape=x.shape, dtype=x.dtype))


def _last_key(weights: Tensor) -> Tensor | None:
    """For each row, the key beyond which a softmax's scores are minus infinity, as under a causal mask."""
    match _before_reshapes(weights):
        case Softmax(logits):
            match _before_reshapes(logits):
                case Where(is_seen, _, hidden) if hidden.number == float("-inf") and (limit := _limit(is_seen)):
                    return _for_rows_of(weights, limit)
    return None


def _limit(condition: Tensor) -> Tensor | None:
    """For each row, a key beyond which the condition is false."""
    limit = None
    match condition:
        case Reshape(source) if source.shape[-1:] == condition.shape[-1:] and (limit := _limit(source)):
            return _for_rows_of(condition, limit)
        case Expand(source) if source.shape[-1] == condition.shape[-1]:
            limit = _limit(source)
        case And(left, right):
            limit = _limit(left) or _limit(right)
        case AtMost(key, last) if _counts_keys(key) and last.core.shape[-1] == 1:
            limit = last.core
        case Less(key, end) if _counts_keys(key) and end.core.shape[-1] == 1:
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
