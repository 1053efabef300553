"""The order of the steps that prepare weights, which decides how much memory loading takes at its peak.

The arena's pages become resident as they are written, and a weight waits in the workspace while it is packed. So a
weight that is a large part of the model is packed first, and the caller then gives the workspace's pages back.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelgen.ir import algebra
from kernelgen.planning.steps import Buffer, Fetch, Step, buffers_of

LARGE_BYTES = 8 << 20
_LARGE_SHARE = 16  # a large weight is also more than one such part of all that are packed


class Loading(NamedTuple):
    steps: list[Step]
    large_fetches: int  # the workspace holds nothing when the caller has supplied so many weights and is asked again


def ordered(load_steps: Sequence[Step], used_by_calls: Iterable[Buffer]) -> Loading:
    """Asks for each weight just before it is first needed, so that few are in memory at once."""
    early = _with_large_weights(load_steps)
    fetched: set[Buffer] = set()

    def fetches(buffers: Iterable[Buffer]) -> list[Step]:
        new = [buffer for buffer in dict.fromkeys(buffers) if buffer.weight is not None and buffer not in fetched]
        fetched.update(new)
        return list(map(Fetch, new))

    def with_fetches(numbers: Iterable[int]) -> list[Step]:
        return [step for number in numbers for step in (*fetches(buffers_of(load_steps[number])), load_steps[number])]

    steps = with_fetches(sorted(early))
    large_fetches = len(fetched)
    later = [number for number in range(len(load_steps)) if number not in early]
    if early:  # no later step may write the workspace before the caller has had its turn
        steps += fetches([x for number in later for x in buffers_of(load_steps[number]) if x.weight is not None][:1])
    return Loading(steps + with_fetches(later) + fetches(used_by_calls), large_fetches)


def _with_large_weights(load_steps: Sequence[Step]) -> set[int]:
    """The numbers of the steps that read a large weight, and of all that share a buffer with those."""
    users: dict[Buffer, list[int]] = {}
    for number, step in enumerate(load_steps):
        for buffer in buffers_of(step):
            if buffer.kind == "constant":
                users.setdefault(buffer, []).append(number)
    sizes = {buffer: algebra.typical(buffer.size) for buffer in users if buffer.weight is not None}
    least = max(LARGE_BYTES, sum(sizes.values()) // _LARGE_SHARE)
    pending = [buffer for buffer, size in sizes.items() if size > least]
    found: set[int] = set()
    while pending:
        for number in users.pop(pending.pop(), ()):
            found.add(number)
            pending += buffers_of(load_steps[number])
    return found
