"""Demand flows backwards: where only some rows of a tensor are read, only those rows of its operands are computed."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from kernelgen.ir.algebra import Shape
from kernelgen.ir.graphs import Graph, ResultOf
from kernelgen.ir.nodes import Input, Map, Take, Weight
from kernelgen.ir.products import Attention, Contraction, Recurrence, Scores, TiedRows
from kernelgen.ir.tensors import Tensor, TensorView
from kernelgen.ir.verifying import within_attention
from kernelgen.ir.views import expand, reshape_unchecked
from kernelgen.passes.digits import (
    Digits,
    along_axes,
    in_operands,
    repeats_along,
    resized_digits,
    separated,
    with_operands,
)


class Demand(NamedTuple):
    """Some values of some digits. The first `kept` digits keep all theirs, and only decide which the others have."""

    selection: Hashable  # equal for demands of the same values
    digits: Digits
    kept: int = 0


Needs = Mapping[Tensor, Demand | None]  # of each operand. None is all of it
Gather = Callable[[Tensor, Digits], Tensor]  # the demanded part of a whole tensor


def _following(graph: Graph, is_source: Callable[[Tensor], bool]) -> set[Tensor]:
    """The sources, and all that depends on one."""
    found: set[Tensor] = set()
    for x in graph.tensors:
        if is_source(x) or not found.isdisjoint(x.operands):
            found.add(x)
    return found


def fed_tensors(graph: Graph) -> set[Tensor]:
    """Those that depend on the inputs' values, and not only on their sizes."""
    return _following(graph, lambda x: isinstance(x, Input))


def learned_tensors(graph: Graph) -> set[Tensor]:
    """Those that depend on trained numbers or on a branch, unlike masks and positions, which are cheap to compute."""

    def is_source(x: Tensor) -> bool:
        if not isinstance(x, Weight):
            return isinstance(x, Contraction | Scores | Recurrence | TiedRows | ResultOf)
        may_be_mask = x.count == 1 or (x.rank > 1 and x.count == x.shape[-1] * x.shape[-1] == x.shape[-2] * x.shape[-1])
        return x.is_float and not may_be_mask  # a square matrix that is a layer's leads to a product

    return _following(graph, is_source)


class Narrowing:
    """Finds the tensors of which only a part is needed, and makes those parts."""

    def __init__(self, graph: Graph, wishes: Mapping[Tensor, Needs]) -> None:
        """`wishes` has the tensors that, even if they are computed whole, read only a part of an operand."""
        self.wishes = wishes
        self.whole = set(graph.results)
        self.needs: dict[tuple[Tensor, Demand], Needs] = {}  # of each part that can be computed alone
        self.parts: dict[tuple[Tensor, Demand], Tensor] = {}  # those made so far
        self._places = {x: place for place, x in enumerate(graph.tensors)}
        self._unstorable = within_attention(graph.tensors)
        self._demands: dict[Tensor, dict[Demand, None]] = defaultdict(dict)
        learned = learned_tensors(graph)
        for x in reversed(graph.tensors):
            demands = self._demands[x]
            is_cheap = isinstance(x, TensorView) or (isinstance(x, Map) and x not in learned)
            is_needed_once = len(demands) == 1 and x not in self.whole
            may_narrow = (is_cheap or is_needed_once) and not x.constant  # a constant costs a call nothing
            for demand in demands:
                needs = self.needs_of_part(x, demand) if may_narrow else None
                if needs is None:
                    self.whole.add(x)
                else:
                    self.needs[x, demand] = needs
                    self._ask(needs)
            if x in self.whole or x.has_effect:
                self._ask(dict.fromkeys(x.operands) | dict(self.needs_of_whole(x)))

    def needs_of_whole(self, x: Tensor) -> Needs:
        return self.wishes.get(x, {})

    def needs_of_part(self, x: Tensor, demand: Demand) -> Needs | None:
        """None if that part cannot be computed alone."""
        by_digit = [in_operands(x, digit) for digit in demand.digits]
        if None in by_digit or not x.operands:
            return None
        needs: dict[Tensor, Demand | None] = {}
        for operand in x.operands:
            own = [found[operand] for found in by_digit if found]
            if all(own):
                needs[operand] = demand._replace(digits=tuple(filter(None, own)))
            elif not any(own[demand.kept :]):
                needs[operand] = None
            elif own[0] and not any(own[1:]) and repeats_along(operand, own[0]):  # as weights tiled for each entry
                needs[operand] = demand._replace(digits=(own[0],))
            else:
                return None
        return needs

    def _ask(self, needs: Needs) -> None:
        for operand, demand in needs.items():
            if demand:
                self._demands[operand][demand] = None
            else:
                self.whole.add(operand)

    def _reached(self, x: Tensor, demand: Demand) -> list[tuple[Tensor, Demand]]:
        """That part and all that it needs, as far as they are not made yet. Each comes after its operands."""
        found = {(x, demand)}
        pending = [(x, demand)]
        while pending:
            part = pending.pop()
            needs = {} if part in self.parts else self.needs.get(part, {})
            more = [(operand, own) for operand, own in needs.items() if own and (operand, own) not in found]
            found.update(more)
            pending += more
        return sorted(found, key=lambda part: (self._places.get(part[0], -1), repr(part[1].digits)))

    def saves_work(self, x: Tensor, demand: Demand) -> bool:
        """Whether computing only this part narrows a product or a gather. It may not cut into an attention."""
        reached = self._reached(x, demand)
        if any(part not in self.needs and part[0] in self._unstorable for part in reached):
            return False
        return any(part in self.needs and isinstance(part[0], Contraction | Attention | Take) for part in reached)

    def part(
        self, x: Tensor, demand: Demand, sizes: Shape, gather: Gather, whole: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Adds that part to the graph. Its digits have these sizes, and `whole` gives a tensor as it is by now."""
        node = x.builder.node
        for key in self._reached(x, demand):
            tensor, own = key
            if key in self.parts:
                continue
            x.builder.node = tensor.node if tensor.node >= 0 else node  # an input has none
            if key in self.needs:
                needs = self.needs[key]
                operands = {each: self.parts[each, need] if need else whole(each) for each, need in needs.items()}
                shape = resized_digits(tensor.shape, own.digits, sizes[: len(own.digits)])
                self.parts[key] = with_operands(tensor, operands, shape)
            else:
                self.parts[key] = gather(whole(tensor), own.digits)
        x.builder.node = node
        return self.parts[x, demand]


def gathered(x: Tensor, digits: Digits, sizes: Shape, places: Sequence[Tensor | None]) -> Tensor:
    """The tensor in which those digits have these sizes, and each reads the value that its table of `places` gives.

    A table has an axis for each digit. With None, a digit reads its own value.
    """
    shape, axes = separated(x.shape, digits)
    result = tuple(sizes[axes.index(axis)] if axis in axes else size for axis, size in enumerate(shape))
    indices: list[Tensor | int] = list(range(len(shape)))
    for axis, table in zip(axes, places, strict=True):
        if table:
            indices[axis] = expand(along_axes(table, axes, len(shape)), result)
    taken = x.builder.add(Take(reshape_unchecked(x, shape), tuple(indices), shape=result, dtype=x.dtype))
    return reshape_unchecked(taken, resized_digits(x.shape, digits, sizes))
