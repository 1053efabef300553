"""The memory plan: buffers whose lifetimes do not overlap share a slot, which is as large as the largest of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from kernelgen.graph.planning.steps import Buffer, Run, Step, buffers_of
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size


@dataclass(eq=False)
class Slot:
    sizes: dict[Size, None] = field(default_factory=dict)  # an ordered set
    typical: int = 0
    free_from: int = 0  # the first step that may use it again


def lifetimes(steps: Sequence[Step], lasting: Collection[Buffer] = ()) -> dict[Buffer, tuple[int, int]]:
    """The first and the last step that uses each buffer, in the order of the first."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        for buffer in buffers_of(step):
            spans[buffer] = spans.get(buffer, (number,))[0], len(steps) if buffer in lasting else number
    return spans


def assign_slots(steps: Sequence[Step], spans: dict[Buffer, tuple[int, int]]) -> dict[Buffer, Slot]:
    """Each buffer takes the free slot that fits best, and of equal ones that which the caches saw last."""
    slots: dict[Slot, None] = {}
    places: dict[Buffer, Slot] = {}
    for buffer, (first, last) in spans.items():
        size, step = algebra.typical(buffer.size), steps[first]
        dying = step.may_overwrite if isinstance(step, Run) and step.dst is buffer else ()
        free = [places[old] for old in dying if old in places and spans[old][1] == first and old.size == buffer.size]
        free = free or [
            slot for slot in slots if slot.free_from <= first and slot.typical * 4 >= size >= slot.typical // 16
        ]
        slot = min(free, key=lambda x: (x.typical < size, abs(x.typical - size), -x.free_from), default=None) or Slot()
        slot.sizes[buffer.size], slot.typical, slot.free_from = None, max(slot.typical, size), last + 1
        slots[slot], places[buffer] = None, slot
    return places
