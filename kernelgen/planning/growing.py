"""Describes the memory that a call allocates as it goes: inside branches and loops, and where data decides a size."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from kernelgen.ir import algebra
from kernelgen.planning.steps import Buffer, Grow, LoadSize, Repeat, RunKernel, Step, bodies_of, buffers_of


@dataclass
class _Use:
    first: int  # by the numbers of the steps that run a kernel
    last: int
    typical_bytes: int = 0


def growing_buffers(steps: Sequence[Step], places: Mapping[Buffer, Hashable]) -> list[list[int]]:
    """Each buffer's allocation, first and last step, and typical bytes. Buffers with one place share an allocation."""
    uses: dict[Buffer, _Use] = {}
    _note_uses(steps, 0, uses)
    numbers: dict[Hashable, int] = {}
    return [
        [numbers.setdefault(places[buffer], len(numbers)), use.first, use.last, use.typical_bytes]
        for buffer, use in uses.items()
        if use.typical_bytes
    ]


def _note_uses(steps: Sequence[Step], runs: int, uses: dict[Buffer, _Use]) -> int:
    """`runs` counts the kernels' steps before these. Gives the count after them."""
    for step in steps:
        start = runs
        for body in bodies_of(step):
            runs = _note_uses(body, runs, uses)
        match step:
            case Grow(buffer, size):
                use = uses.setdefault(buffer, _Use(runs, runs))
                use.typical_bytes = max(use.typical_bytes, algebra.typical(size))
            case RunKernel() | LoadSize():
                runs += isinstance(step, RunKernel)  # a size is read at the end of the step before
                for buffer in uses.keys() & set(buffers_of(step)):
                    uses[buffer].last = max(uses[buffer].last, runs - 1)
            case Repeat():  # the next turn needs again what came from before the loop
                for buffer in uses.keys() & set(buffers_of(step)):
                    if uses[buffer].first < start:
                        uses[buffer].last = max(uses[buffer].last, runs - 1)
    return runs
