"""Finds an attention's mask by what it does: the part of its logits that the inputs decide, whatever the scores are."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelgen.graph.primitives import full, reduce, where
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Input, Map, Permute, Reduce, Reshape, Softmax, Take
from kernelgen.ir.patterns import Add, Cast, Div, Fma, Mul, Sub, Where
from kernelgen.ir.products import Attention, Scores
from kernelgen.ir.tensors import Expand, Tensor, TensorView, in_order
from kernelgen.ir.verifying import within_attention
from kernelgen.ir.views import expand, reshape, viewed
from kernelgen.passes.digits import Digit, Digits

# A logit so far below the largest of its row has the weight 0, unless scores themselves differ by about as much.
HIDDEN = 1000.0


class Masked(NamedTuple):
    """An attention whose softmax has a mask that depends on the model's inputs."""

    attention: Attention
    scores: Scores
    logits: Tensor
    entries: Size  # of the batch, which is the outermost digit
    sources: Sequence[Tensor]  # the graph's tensors of which the mask is made
    attends_to_itself: bool = False  # its queries are the same positions as its keys. `sequences.py` decides that

    @property
    def length(self) -> Size:
        return self.scores.shape[-1]

    @property
    def group(self) -> Size:
        """The heads of queries that share one head of keys, and lie one after another as its rows."""
        return self.scores.shape[-2] // self.length if self.attends_to_itself else 1

    def digits(self, x: Tensor, axis: int) -> Digits:
        """Of an operand or the result, which has the positions along that axis. A batch of one has no digit."""
        position = Digit(axis % x.rank, self.length)
        return (position,) if self.entries == 1 else (Digit(0, self.entries, x.shape[0] // self.entries), position)

    def by_head(self, x: Tensor, entries: Size) -> Tensor:
        """A tensor with a row for each query, as `[entries, heads, queries, columns]`."""
        heads = algebra.product(x.shape[:-2]) // entries * self.group
        return reshape(x, (entries, heads, x.shape[-2] // self.group, x.shape[-1]))

    def for_each_head(self, packed: Tensor) -> Tensor:
        """Packed keys or values as `[1, heads, rows, columns]`, for the heads of the queries."""
        shared, matrix = algebra.product(packed.shape[:-2]), packed.shape[-2:]
        if self.group != 1:
            packed = expand(reshape(packed, (shared, 1, *matrix)), (shared, self.group, *matrix))
        return reshape(packed, (1, shared * self.group, *matrix))

    def bias(self, learned: Collection[Tensor]) -> Tensor:
        """The logits for scores of 0, as `[entries, heads, queries, keys]`. An axis along which they repeat is 1."""
        bias = reshape(_without_scores(self.logits, learned).to("f32"), self.attention.weights.shape)
        bias = self.by_head(bias, self.entries).core
        return expand(bias, (*bias.shape[:3], self.length))


def row_function(x: Attention, inside: Collection[Tensor]) -> list[Tensor]:
    """The tensors from its scores to its weights."""
    return in_order([x.weights], lambda each: [operand for operand in each.operands if operand in inside])


def masked_attentions(graph: Graph, learned: Collection[Tensor]) -> Iterator[Masked]:
    tensors = set(graph.tensors)
    inside = within_attention(graph.tensors)
    for x in graph.tensors:
        if not isinstance(x, Attention) or x.live_values or x.key_stretches:
            continue
        function = row_function(x, inside)
        scores, logits = function[0], _logits(x.weights, inside)
        assert isinstance(scores, Scores)
        if not logits or not _has_only_a_softmax(function):
            continue
        with graph.builder.scope([]):
            bias = _without_scores(logits, learned)
        sources = [each for each in in_order([bias]) if each in tensors]
        inputs = [each for each in sources if isinstance(each, Input)]
        entries = _entries(scores, logits, inputs)
        has_batch = min(scores.keys.rank, x.values.rank) > 2 and algebra.divide_exactly(x.shape[0], entries) is not None
        if inputs and has_batch and scores.queries is not scores.keys and scores.shape[-1] not in (0, 1):
            yield Masked(x, scores, logits, entries, sources)


def _has_only_a_softmax(function: Sequence[Tensor]) -> bool:
    """Any other reduction would see the hidden keys, and a `Permute` would move the entries."""
    found = [type(x) for x in function if isinstance(x, Reduce | Softmax | Permute)]
    return found in ([Softmax], [Reduce, Reduce])


def _entries(scores: Scores, logits: Tensor, inputs: Collection[Tensor]) -> Size:
    """The size of the batch. With three axes, the heads may have been merged with it."""
    if scores.rank > 3:
        return scores.shape[0]
    sizes = [x.shape[0] for x in ([logits] if logits.rank > 3 else inputs) if x.rank]
    fitting = [size for size in sizes if algebra.divide_exactly(scores.shape[0], size) is not None]
    return min(fitting, key=lambda size: size == 1, default=scores.shape[0])


def _logits(weights: Tensor, inside: Collection[Tensor]) -> Tensor | None:
    """The input of the softmax, if the weights are 0 wherever that gives 0."""
    match weights:
        case Softmax(logits):
            return logits
        case Div(Map("exp", (Sub(logits, Expand(Reduce("max", top))),)) as terms, Expand(Reduce("add", summed))):
            return logits if top is logits and summed is terms else None
        case Reshape(source) | Cast(source):
            return _logits(source, inside)
        case Where(Map("not", (Map("equal", (left, right)),)), _, no) if left is right is no:  # IsNaN
            return _logits(no, inside)  # a row that hides every key is NaN, and its entry is computed whole
        case Where(_, yes, no) if 0 in (yes.number, no.number):
            return _logits(no if yes.number == 0 else yes, inside)
        case Mul(left, right) if (left in inside) != (right in inside):
            return _logits(left if left in inside else right, inside)
    return None


def _without_scores(x: Tensor, learned: Collection[Tensor]) -> Tensor:
    """The same tensor, with 0 for the scores and for any learned bias, which are taken to be moderate."""
    if x not in learned:
        return x
    zeros = full(x.builder, x.shape, -0.0, x.dtype)  # which a sum drops
    match x:
        case TensorView(source):
            return viewed(x, _without_scores(source, learned))
        case Add(left, right) | Sub(left, right):
            return _without_scores(left, learned).apply(x.function, _without_scores(right, learned))
        case Where(condition, yes, no) if condition not in learned:
            return where(condition, _without_scores(yes, learned), _without_scores(no, learned))
        case Take(source) if not any(index in learned for index in x.operands[1:]):
            inner = _without_scores(source, learned)
            return zeros if inner.number == 0 else x.builder.add(replace(x, source=inner))
        case Fma(scores, factor, bias) if _without_scores(scores, learned).number == 0 and factor not in learned:
            return _without_scores(bias, learned)
        case Map("mul" | "div" | "max" | "cast" | "tanh", arguments) if x.is_float:
            first, *others = sorted(arguments, key=lambda each: each not in learned and x.function != "div")
            if first.is_float and not any(each in learned for each in others):
                inner = _without_scores(first, learned)
                stays_zero = inner.number == 0 and x.function != "max"
                return zeros if stays_zero else inner.apply(x.function, *others, dtype=x.dtype)
    return zeros


def visible_positions(bias: Tensor) -> Tensor:
    """`[entries or 1, length]`: the keys that the mask leaves visible to some query."""
    return reshape(reduce("max", ~(bias <= -HIDDEN), [1, 2]), (bias.shape[0], bias.shape[3]))


def sees_outside(bias: Tensor, attends_to_itself: bool, is_inside: Tensor) -> Tensor:
    """`[entries, 1]`: whether a query that is computed gives weight to a key that is not."""
    entries, length = is_inside.shape
    has_weight = ~(bias - reduce("max", bias, [3]) <= -HIDDEN)  # a row that hides every key gives weight to all
    leaks = has_weight & ~reshape(is_inside, (entries, 1, 1, length))
    if attends_to_itself and bias.shape[2] != 1:
        leaks &= reshape(is_inside, (entries, 1, length, 1))
    return reshape(reduce("max", leaks, [1, 2, 3]), (entries, 1))
