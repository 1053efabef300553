"""Computes only the positions of a padded batch on which some result depends.

Layers that work row by row run on those positions packed together, and attention runs for each entry. Each call checks
that no position that it computes gives weight to one that it skips. For an entry that fails, it computes them all.
"""

import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgen.graph.primitives import where
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Polynomial, Size
from kernelgen.ir.checks import is_wanted
from kernelgen.ir.errors import Refused
from kernelgen.ir.graphs import Graph
from kernelgen.ir.nodes import Stored, Take, cache_of
from kernelgen.ir.products import Attention, Scores
from kernelgen.ir.rewriting import Rewriter, with_results
from kernelgen.ir.tensors import Tensor, flattened, in_order, primitive
from kernelgen.ir.verifying import within_attention
from kernelgen.ir.views import expand, reshape
from kernelgen.passes.digits import Digits, in_result, resized_digits, with_operands
from kernelgen.passes.masks import Masked, masked_attentions, row_function, sees_outside, visible_positions
from kernelgen.passes.narrowing import Demand, Narrowing, Needs, fed_tensors, learned_tensors
from kernelgen.passes.options import PassOptions
from kernelgen.passes.packing import Packing, between, hull, zero_unless
from kernelgen.passes.push_slices import is_few
from kernelgen.passes.readers import gathered_biases, partial_read, positions_read
from kernelgen.passes.sequences import attentions_over, positions_of_keys

SKIPS = "run on real tokens only"
SKIPS_KEYS = "skip padded keys, but compute every query"
ARE_OUTPUTS = 'give padded positions as outputs, so those are computed unless padding="skip"'
MIX = "mix padded positions with real ones, so those are computed"
NEEDED_WHOLE = "compute padded positions, since another step needs those or the mask comes too late"
UNKNOWN_MASK = "compute masked positions, since they have a cache, no batch, or no plain softmax after the mask"
NOT_ZERO = "give outputs whose positions cannot be traced to a mask, so they are not zero at padding"


def skip_padding(graph: Graph, options: PassOptions) -> Graph:
    zeros = options.padding == "skip"
    remarks: list[tuple[int, str]] = []
    seen: dict[int, Size] = {}  # the nodes of the attentions that have had their turn, and their keys' lengths
    zeroed: set[int] = set()  # the indices of those results
    while any(isinstance(x, Attention) and not x.key_stretches and x.node not in seen for x in graph.tensors):
        marked = _with_outputs(graph)
        learned = learned_tensors(marked)
        others = [each for each in masked_attentions(marked, learned) if each.attention.node not in seen]
        if not others:
            remarks += [(x.node, UNKNOWN_MASK) for x in _fed_masks(graph, learned) if x.node not in seen]
            break
        positions = positions_of_keys(marked, others[0])
        attentions = attentions_over(positions, others)
        seen |= {each.attention.node: each.length for each in attentions}
        skipping = _Skipping(marked, attentions, positions, learned, zeros)
        remarks += skipping.remarks()
        zeroed.update(x.index for x in skipping.zeroed)
        if skipping.ragged or skipping.zeroed:
            graph = skipping.rewritten()
    if zeros and not seen:
        raise Refused('padding="skip" needs an attention mask that depends on an input, and this model has none')
    for index, x in enumerate(graph.results):
        if zeros and index not in zeroed and not cache_of(x) and not set(x.shape).isdisjoint(seen.values()):
            remarks.append((x.node, NOT_ZERO))
    graph.builder.remarks += [(node, "padding", text) for node, text in remarks if node >= 0]
    return graph


def _fed_masks(graph: Graph, learned: Collection[Tensor]) -> Iterator[Tensor]:
    """The attentions whose weights depend on something like a mask."""
    inside, masks = within_attention(graph.tensors), fed_tensors(graph).difference(learned)
    for x in graph.tensors:
        function = row_function(x, inside)[1:] if isinstance(x, Attention) else ()
        if any(operand in masks for each in function for operand in each.operands):
            yield x


@primitive
class _Output(Stored):
    """A result of the graph, as a tensor of its own that a rule can replace."""

    index: int


def _with_outputs(graph: Graph) -> Graph:
    indices = itertools.count()

    def output(x: Tensor) -> Tensor:
        index = next(indices)
        return x if cache_of(x) else x.builder.add(_Output(x, index, shape=x.shape, dtype=x.dtype))

    return with_results(graph, output)


class _Skipping(Narrowing):
    """Packs one sequence. Demand for its tokens starts at the *ends*, which read a packed tensor and pad it again."""

    def __init__(
        self,
        graph: Graph,
        attentions: Sequence[Masked],
        digits: Mapping[Tensor, Digits],
        learned: Collection[Tensor],
        zeros: bool,
    ) -> None:
        """With `zeros`, results are 0 at the hidden positions."""
        self._graph = graph
        self._learned = learned
        self._attentions = {each.attention: each for each in attentions}
        self._digits = digits
        self._rewriter = Rewriter()
        self.ragged: dict[Tensor, Masked] = {}  # the attentions that read packed keys, by their scores
        self._padded = [x for x in graph.results if isinstance(x, _Output) and x in digits and x in learned]
        self.zeroed = self._padded if zeros else []
        users = graph.users()
        self._biases_of = {x: each for each in attentions for x in gathered_biases(each, users, digits)}
        in_attention = within_attention(graph.tensors).union(self._biases_of)
        reads = ((x, partial_read(x, digits, learned)) for x in graph.tensors if x not in in_attention)
        self._reads = {x: found for x, found in reads if found}
        sources = {x: found.source for x, found in self._reads.items()}
        may_be_unwanted = any(isinstance(x, _Output) and x not in self._padded for x in graph.results)
        if zeros or may_be_unwanted:
            sources |= {x: x.source for x in self._padded}
        super().__init__(graph, {x: {source: self._demand(source)} for x, source in sources.items()})
        sources |= {x: x.source for x, masked in self._biases_of.items() if masked.scores in self.ragged}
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
        if isinstance(x, Take) and x in self._biases_of and self._biases_of[x].scores in self.ragged:
            return {x.source: self._demand(x.source)}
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
        of_reads = [x for end, found in self._reads.items() if end in self._ends for x in found.deciding]
        return in_order([*masks, *of_reads])

    def _can_start_early(self) -> bool:
        """That must be known before the first packed tensor, so it may not wait for a size that is read later."""
        first = min(self._places[x] for x in (*self.ragged, *self._ends))
        later = (x for x in self._deciding() if self._places[x] > first)
        sizes = flattened((x.shape, x.field_values, tuple(each.shape for each in x.operands)) for x in later)
        is_read = any(isinstance(size, Polynomial) and "read" in algebra.kinds(size) for size in sizes)
        return not is_read and not self._graph.builder.rank_follows_data

    def remarks(self) -> list[tuple[int, str]]:
        """For `explain`: the attentions that skip padding, and the nodes that keep the others from it."""
        found = []
        for each in self.ragged.values():
            skips_queries = each.attends_to_itself or is_few(each.scores.shape[-2], each.length)
            found.append((each.attention.node, SKIPS if skips_queries else SKIPS_KEYS))
        if whole := [x for x, each in self._attentions.items() if each.scores not in self.ragged]:
            found += self._obstacles(whole) or [(x.node, NEEDED_WHOLE) for x in whole]
        return found

    def _obstacles(self, attentions: Collection[Tensor]) -> list[tuple[int, str]]:
        found = []
        later = set(attentions)
        for x in self._graph.tensors:
            if x in later or later.isdisjoint(x.operands):
                continue
            later.add(x)
            is_understood = x in self._reads or x in self._unstorable or x in self._attentions
            if x in self._padded and not self.zeroed:
                found.append((x.node, ARE_OUTPUTS))
            elif not is_understood and self._mixes_positions(x):
                found.append((x.node, MIX))
        return found

    def _mixes_positions(self, x: Tensor) -> bool:
        digits = ((operand, digit) for operand in x.operands for digit in self._digits.get(operand, ()))
        return any(in_result(x, operand, digit) is None for operand, digit in digits)

    # The new graph

    def rewritten(self) -> Graph:
        rules = self._rewriter.rules
        for x, source in self._ends.items():
            rules[x] = functools.partial(self._end, source=source)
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
        biases = ((each.bias(self._learned), each.attends_to_itself) for each in self._attentions.values())
        return list(dict.fromkeys(biases))

    @functools.cached_property
    def _is_real(self) -> Tensor:
        some = next(iter(self._attentions.values()))
        visible = functools.reduce(operator.or_, (visible_positions(bias) for bias, _ in self._biases))
        return expand(visible, (some.entries, some.length))

    @functools.cached_property
    def _packing(self) -> Packing:
        is_needed = self._is_real
        for x, source in self._ends.items():
            if x in self._reads:
                is_needed |= positions_read(x, source, self._digits[source])
            elif isinstance(x, _Output) and x not in self.zeroed:
                is_needed |= x.builder.scalar(is_wanted(x.index), "s64") > 0
        length = is_needed.shape[1]
        first, end = hull(is_needed)
        is_inside = between(first, end, length)
        leaks = (sees_outside(*each, is_inside) for each in self._biases)
        fails = functools.reduce(operator.or_, leaks, end <= first)
        return Packing(where(fails, 0, first), where(fails, length, end), length)

    def _packed(self, x: Tensor, demand: Demand) -> Tensor:
        return self.part(x, demand, self._packing.sizes, self._packing.pack, self._rewriter.new)

    def _unpacked(self, x: Tensor) -> Tensor:
        return self._packing.unpack(self._packed(x, self._demand(x)), x, self._digits[x])

    def _end(self, x: Tensor, source: Tensor) -> Tensor:
        operands = {operand: operand for operand in x.operands}
        padded = zero_unless(self._packing.is_inside, self._unpacked(source), self._digits[source])
        operands[self._rewriter.new(source)] = padded
        return with_operands(x, operands, x.shape)

    def _output(self, x: _Output, old: _Output) -> Tensor:
        result = self._unpacked(old.source) if old in self._ends else x.source
        return zero_unless(self._is_real, result, self._digits[old]) if old in self.zeroed else result

    def _scores(self, x: Scores, masked: Masked) -> Tensor:
        packed = {old: self._packed(old, demand) for old, demand in self._operands_of_scores(masked).items() if demand}
        keys = masked.for_each_head(packed[masked.scores.keys])
        queries = masked.by_head(packed[masked.scores.queries], 1) if masked.attends_to_itself else x.queries
        return x.builder.add(replace(x, queries=queries, keys=keys))

    def _attention(self, x: Attention, masked: Masked) -> Tensor | None:
        old, stretches = masked.attention, self._packing.stretches
        weights = masked.by_head(x.weights, masked.entries)
        values = masked.for_each_head(self._packed(old.values, Demand("tokens", masked.digits(old.values, -2))))
        last_key = masked.by_head(x.last_key, masked.entries) if x.last_key else None
        shape = (*weights.shape[:-1], x.shape[-1])
        new = Attention(weights, values, last_key, None, stretches, precision=x.precision, shape=shape, dtype=x.dtype)
        if not masked.attends_to_itself:
            return reshape(x.builder.add(new), x.shape)
        packed = x.builder.add(replace(new, query_stretches=stretches, shape=values.shape))
        demand = Demand("tokens", masked.digits(old, -2))
        self.parts[old, demand] = reshape(packed, resized_digits(old.shape, demand.digits, self._packing.sizes))
        return None  # only that part has users
