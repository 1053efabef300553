"""Computes only the positions of a padded batch on which some result depends.

Layers that work row by row run on those positions packed together, and attention runs for each entry. Each call checks
that no position that it computes gives weight to one that it skips. For an entry that fails, it computes them all.
"""

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelgen.graph.primitives import where
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Polynomial, Shape
from kernelgen.ir.checks import is_wanted
from kernelgen.ir.errors import Refused
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Stored, cache_of
from kernelgen.ir.products import Attention, Scores
from kernelgen.ir.rewriting import Rewriter, with_results
from kernelgen.ir.tensors import Tensor, flattened, in_order, primitive
from kernelgen.ir.views import expand, reshape
from kernelgen.passes.digits import in_result, resized_digits, with_operands
from kernelgen.passes.masks import Masked, masked_attentions, sees_outside, visible_positions
from kernelgen.passes.narrowing import Demand, Narrowing, Needs, learned_tensors
from kernelgen.passes.options import PassOptions
from kernelgen.passes.packing import Packing, between, hull, zero_unless
from kernelgen.passes.readers import positions_read, reader, sequences


def skip_padding(graph: Graph, options: PassOptions) -> Graph:
    found = list(masked_attentions(graph, learned_tensors(graph)))
    if not found and options.padding == "skip":
        raise Refused('padding="skip" needs an attention mask that depends on an input, and this model has none')
    for sizes in dict.fromkeys((each.entries, each.length) for each in found):  # an encoder's and a decoder's differ
        graph = _skip(graph, sizes, options)
    return graph


@primitive
class _Output(Stored):
    """A result of the graph, as a tensor of its own that a rule can replace."""

    index: int


def _skip(graph: Graph, sizes: Shape, options: PassOptions) -> Graph:
    indices = itertools.count()

    def output(x: Tensor) -> Tensor:
        index = next(indices)
        return x if cache_of(x) else x.builder.add(_Output(x, index, shape=x.shape, dtype=x.dtype))

    marked = with_results(graph, output)
    learned = learned_tensors(marked)
    attentions = [each for each in masked_attentions(marked, learned) if (each.entries, each.length) == sizes]
    skipping = _Skipping(marked, attentions, learned, options.padding == "skip")
    graph.builder.remarks += [(node, "padding", text) for node, text in skipping.remarks()]
    return skipping.rewritten() if skipping.ragged or skipping.zeroed else graph


class _Skipping(Narrowing):
    def __init__(self, graph: Graph, attentions: Sequence[Masked], learned: Collection[Tensor], zeros: bool) -> None:
        """With `zeros`, results are 0 at the hidden positions."""
        self._graph = graph
        self._learned = learned
        self._attentions = {each.attention: each for each in attentions}
        self._digits = sequences(graph, attentions)
        self._rewriter = Rewriter()
        self.ragged: dict[Tensor, Masked] = {}  # the attentions that read packed keys, by their scores
        self._padded = [x for x in graph.results if isinstance(x, _Output) and x in self._digits and x in learned]
        self.zeroed = self._padded if zeros else []
        self._readers = {x: found for x in graph.tensors if (found := reader(x, self._digits, learned))}
        sources = {x: found.source for x, found in self._readers.items()}
        if zeros or any(
            isinstance(x, _Output) and x not in self._padded for x in graph.results
        ):  # a call may ask for the other results alone
            sources |= {x: x.operands[0] for x in self._padded}
        super().__init__(graph, {x: {source: self._demand(source)} for x, source in sources.items()})
        self._ends = {x: source for x, source in sources.items() if x in self.whole and self._is_packed(source)}
        if not any(self._is_packed(each.scores.keys) for each in self.ragged.values()) or not self._can_start_early():
            self.ragged.clear()
            self._ends.clear()

    # What is packed

    def _demand(self, x: Tensor) -> Demand:
        return Demand("tokens", self._digits[x])

    def _is_packed(self, x: Tensor) -> bool:
        return self.saves_work(x, self._demand(x))

    def needs_of_part(self, x: Tensor, demand: Demand) -> Needs | None:
        if not isinstance(x, Attention):
            return super().needs_of_part(x, demand)
        masked = self._attentions.get(x)
        if not masked or not masked.attends_to_itself or demand.digits != masked.digits(x, -2):
            return None
        return dict.fromkeys(x.operands) | self._on_packed_keys(masked)

    def needs_of_whole(self, x: Tensor) -> Needs:
        if x in self._attentions and not self._attentions[x].attends_to_itself:
            return self._on_packed_keys(self._attentions[x])
        if x in self.ragged:
            return self._operands_of_scores(self.ragged[x])
        return super().needs_of_whole(x)

    def _on_packed_keys(self, masked: Masked) -> dict[Tensor, Demand | None]:
        self.ragged[masked.scores] = masked
        return {masked.attention.values: Demand("tokens", masked.digits(masked.attention.values, -2))}

    def _operands_of_scores(self, masked: Masked) -> Needs:
        queries, keys = masked.scores.queries, masked.scores.keys
        for_queries = Demand("tokens", masked.digits(queries, -2)) if masked.attends_to_itself else None
        return {queries: for_queries, keys: Demand("tokens", masked.digits(keys, -1))}

    def _deciding(self) -> list[Tensor]:
        """All that decides which positions are computed, each after its operands."""
        masks = [x for each in self._attentions.values() for x in each.sources]
        return in_order(
            [*masks, *(x for end, found in self._readers.items() if end in self._ends for x in found.deciding)]
        )

    def _can_start_early(self) -> bool:
        """That must be known before the first attention, so it may not wait for a size that is read later."""
        first = min(self._places[scores] for scores in self.ragged)
        later = (x for x in self._deciding() if self._places[x] > first)
        sizes = flattened(part for x in later for part in (x.shape, *x.fields().values()))
        is_read = any(isinstance(size, Polynomial) and "read" in algebra.kinds(size) for size in sizes)
        return not is_read and not self._graph.builder.rank_follows_data

    def remarks(self) -> list[tuple[int, str]]:
        """For `explain`: the attentions that skip padding, and the nodes that keep the others from it."""
        found = [(each.attention.node, "run on real tokens only") for each in self.ragged.values()]
        if len(self.ragged) == len(self._attentions):
            return found
        after_attention: set[Tensor] = set(self._attentions)
        for x in self._graph.tensors:
            if x in after_attention or after_attention.isdisjoint(x.operands):
                continue
            after_attention.add(x)
            if x in self._padded and not self.zeroed:
                found.append((x.node, 'give padded positions as outputs, so those are computed unless padding="skip"'))
            elif x not in self._readers and x not in self._unstorable and self._mixes_positions(x):
                found.append((x.node, "mix padded positions with real ones, so those are computed"))
        return found

    def _mixes_positions(self, x: Tensor) -> bool:
        digits = ((operand, digit) for operand in x.operands for digit in self._digits.get(operand, ()))
        return any(in_result(x, operand, digit) is None for operand, digit in digits)

    # The new graph

    def rewritten(self) -> Graph:
        rules = self._rewriter.rules
        for x, source in self._ends.items():
            rules[x] = functools.partial(self._reader, source=source)
        for x in self._graph.results:
            if isinstance(x, _Output):
                rules[x] = functools.partial(self._output, old=x)
        for masked in self.ragged.values():
            rules[masked.scores] = functools.partial(self._scores, masked=masked)
            rules[masked.attention] = functools.partial(self._attention, masked=masked)
        return self._rewriter.graph(self._graph)

    @functools.cached_property
    def _biases(self) -> list[tuple[Tensor, bool]]:
        """Each distinct mask, and whether its queries are the positions too."""
        for x in self._deciding():
            x.builder.keep(x)
        return list(
            dict.fromkeys((each.bias(self._learned), each.attends_to_itself) for each in self._attentions.values())
        )

    @functools.cached_property
    def _is_real(self) -> Tensor:
        some = next(iter(self._attentions.values()))
        visible = functools.reduce(operator.or_, (visible_positions(*each) for each in self._biases))
        return expand(visible, (some.entries, some.length))

    @functools.cached_property
    def _packing(self) -> Packing:
        is_needed = self._is_real
        for x, source in self._ends.items():
            if not isinstance(x, _Output):
                is_needed |= positions_read(x, source, self._digits[source])
            elif x not in self.zeroed:
                is_needed |= x.builder.scalar(is_wanted(x.index), "s64") > 0
        length = is_needed.shape[1]
        first, end = hull(is_needed)
        is_inside = between(first, end, length)
        fails = functools.reduce(operator.or_, (sees_outside(*each, is_inside) for each in self._biases))
        return Packing(where(fails, 0, first), where(fails, length, end), length)

    def _packed(self, x: Tensor, demand: Demand) -> Tensor:
        return self.part(x, demand, self._packing.sizes, self._packing.pack, self._rewriter.new)

    def _unpacked(self, x: Tensor) -> Tensor:
        return self._packing.unpack(self._packed(x, self._demand(x)), x, self._digits[x])

    def _reader(self, x: Tensor, source: Tensor) -> Tensor:
        operands = {operand: operand for operand in x.operands}
        operands[self._rewriter.new(source)] = zero_unless(
            self._packing.is_inside, self._unpacked(source), self._digits[source]
        )
        return with_operands(x, operands, x.shape)

    def _output(self, x: _Output, old: _Output) -> Tensor:
        result = self._unpacked(old.source) if old in self._ends else x.source
        return zero_unless(self._is_real, result, self._digits[old]) if old in self.zeroed else result

    def _scores(self, x: Scores, masked: Masked) -> Tensor:
        needs = self._operands_of_scores(masked)
        queries, keys = (
            masked.by_head(self._packed(old, demand), 1) if (demand := needs[old]) else self._rewriter.new(old)
            for old in masked.scores.operands
        )
        return x.builder.add(replace(x, queries=queries, keys=keys))

    def _attention(self, x: Attention, masked: Masked) -> Tensor | None:
        old, stretches = masked.attention, self._packing.stretches
        weights = masked.by_head(x.weights, masked.entries)
        values = masked.by_head(self._packed(old.values, Demand("tokens", masked.digits(old.values, -2))), 1)
        last_key = masked.by_head(x.last_key, masked.entries) if x.last_key else None
        shape = (*weights.shape[:-1], x.shape[-1])
        new = Attention(weights, values, last_key, key_stretches=stretches, shape=shape, dtype=x.dtype)
        if not masked.attends_to_itself:
            return reshape(x.builder.add(new), x.shape)
        packed = x.builder.add(replace(new, query_stretches=stretches, shape=values.shape))
        demand = Demand("tokens", masked.digits(old, -2))
        self.parts[old, demand] = reshape(packed, resized_digits(old.shape, demand.digits, self._packing.sizes))
        return None  # only that part has users
