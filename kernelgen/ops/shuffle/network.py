"""Builds vectors of any elements from vectors in memory, with few two-input shuffles.

A result that needs more than two sources is made recursively: one intermediate vector collects its elements from the
first half of the sources, another those from the second half, and a shuffle joins the two. Results share intermediate
vectors where lanes are free, so n vectors made from n others take n × log2(n) shuffles, as a transpose does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelgen.lang import Value

Elements = Sequence[int | None]  # what each lane holds; None is a lane that nobody reads


@dataclass
class LazyVector:
    """A vector, whose code is written when it is first used."""

    elements: Elements
    make: Callable[[], Value]

    @cached_property
    def value(self) -> Value:
        return self.make()


def network(wanted: Sequence[Elements], sources: Sequence[LazyVector], repeats: int) -> list[LazyVector]:
    """Builds each wanted vector. The real vectors hold `repeats` pixels, whose lanes are all shuffled alike."""
    needs = [[source for source in sources if _taken(elements, [source])] for elements in wanted]
    results = {i: _shuffled(wanted[i], inputs, repeats) for i, inputs in enumerate(needs) if len(inputs) <= 2}
    others = [i for i in range(len(wanted)) if i not in results]
    if others:
        used = [source for source in sources if any(source in needs[i] for i in others)]
        halves = used[: len(used) // 2], used[len(used) // 2 :]
        parts = [_shared([_taken(wanted[i], half) for i in others], half, repeats) for half in halves]
        for i, inputs in zip(others, zip(*parts, strict=True), strict=True):
            results[i] = _shuffled(wanted[i], [node for node in inputs if node], repeats)
    return [results[i] for i in range(len(wanted))]


def _taken(elements: Elements, sources: Sequence[LazyVector]) -> list[int]:
    available = {element for source in sources for element in source.elements}
    return [element for element in elements if element is not None and element in available]


def _shared(parts: Sequence[list[int]], sources: Sequence[LazyVector], repeats: int) -> list[LazyVector | None]:
    """Finds a vector that has all of each part's elements: a source, or a new one that neighbouring parts share."""
    width = len(sources[0].elements)
    found: dict[int, LazyVector] = {}
    bins: list[list[int]] = []
    places: dict[int, int] = {}  # the bin of each part that no source has
    for i, part in enumerate(parts):
        holders = [source for source in sources if set(part) <= set(source.elements)]
        if not holders:
            if not bins or len({*bins[-1], *part}) > width:
                bins.append([])
            bins[-1] = list(dict.fromkeys(bins[-1] + part))
            places[i] = len(bins) - 1
        elif part:
            found[i] = holders[0]
    made = network([_arranged(elements, sources) for elements in bins], sources, repeats)
    found |= {i: made[place] for i, place in places.items()}
    return [found.get(i) for i in range(len(parts))]


def _arranged(elements: list[int], sources: Sequence[LazyVector]) -> Elements:
    """Where they can, elements stay in their lanes: a blend is cheaper than a shuffle."""
    width = len(sources[0].elements)
    by_lane = {lane: x for source in sources for lane, x in enumerate(source.elements) if x in elements}
    if set(by_lane.values()) != set(elements):
        by_lane = dict(enumerate(elements))
    return [by_lane.get(lane) for lane in range(width)]


def _shuffled(elements: Elements, inputs: Sequence[LazyVector], repeats: int) -> LazyVector:
    width = len(elements)
    places = {x: i * width * repeats + lane for i, node in enumerate(inputs) for lane, x in enumerate(node.elements)}
    order = [lane if x is None else places[x] for lane, x in enumerate(elements)]
    lanes = [repeat * width + lane for repeat in range(repeats) for lane in order]
    return LazyVector(elements, lambda: inputs[0].value.shuffle(lanes, inputs[-1].value))
