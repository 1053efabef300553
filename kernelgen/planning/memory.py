"""The memory plan: buffers whose lifetimes do not overlap share a slot, which is as large as the largest of them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.planning.steps import Buffer, RunKernel, Step, buffers_of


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
            first, _ = spans.get(buffer, (number, number))
            spans[buffer] = first, (len(steps) if buffer in lasting else number)
    return spans


def assign_slots(steps: Sequence[Step], spans: dict[Buffer, tuple[int, int]]) -> dict[Buffer, Slot]:
    """Each buffer takes the free slot that fits best, and of equal ones that which the caches saw last."""
    slots: dict[Slot, None] = {}
    places: dict[Buffer, Slot] = {}
    for buffer, (first, last) in spans.items():
        size = algebra.typical(buffer.size)
        free = [places[old] for old in _overwritten(steps[first], buffer) if old in places and spans[old][1] == first]
        if not free:
            free = [
                slot for slot in slots if slot.free_from <= first and slot.typical // 16 <= size <= slot.typical * 4
            ]
        slot = min(free, key=lambda x: (x.typical < size, abs(x.typical - size), -x.free_from), default=None) or Slot()
        slot.sizes[buffer.size] = None
        slot.typical = max(slot.typical, size)
        slot.free_from = last + 1
        slots[slot] = None
        places[buffer] = slot
    return places


def _overwritten(step: Step, buffer: Buffer) -> list[Buffer]:
    """The operands whose memory this result of the step could take, if they have no later use."""
    if not isinstance(step, RunKernel) or step.dst is not buffer:
        return []
    return [old for old in step.may_overwrite if old.size == buffer.size]
