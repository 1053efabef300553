"""Control round a call's steps, by which it needs less memory or does less work."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.checks import Check, is_wanted
from kernelgen.ir.nodes import InSlices
from kernelgen.planning.steps import Assign, Buffer, Choose, Grow, Pack, Repeat, Resize, RunKernel, Step, buffers_of

_ALWAYS = -1  # in place of an output's index


def only_for_wanted_outputs(steps: Sequence[Step], outputs: Sequence[Buffer], caches: Collection[int]) -> list[Step]:
    """Skips the kernels that serve only outputs for which the caller has not asked. Checks and caches never wait."""
    serves: dict[Buffer, set[int]] = defaultdict(set)
    for index, buffer in enumerate(outputs):
        serves[buffer].add(_ALWAYS if index in caches else index)
    guards: dict[int, frozenset[int]] = {}  # by the step's place
    for place, step in reversed(list(enumerate(steps))):
        if isinstance(step, Grow):
            continue
        served = set(serves[step.dst]) if isinstance(step, RunKernel | Pack) else {_ALWAYS}
        for buffer in buffers_of(step):
            serves[buffer] |= served
        if _ALWAYS not in served and len(served) < len(outputs):
            guards[place] = frozenset(served)
    guarded: list[Step] = []
    for served_by_group, group in itertools.groupby(enumerate(steps), lambda pair: guards.get(pair[0])):
        own = [step for _, step in group]
        guarded += [Choose(sum(map(is_wanted, sorted(served_by_group))), own)] if served_by_group else own
    return guarded


class Slices:
    """The loop over slices of a batch. The graph's own unknown is the slice's size, and the caller sees `whole`."""

    def __init__(self, mark: InSlices) -> None:
        batch = self.batch = mark.batch
        self.whole = Atom("input", (), (batch.low, batch.high), batch.size, "whole batch", batch.of)
        self.size = algebra.smaller(algebra.evenly(self.whole.size, mark.most), self.whole.size)  # but for the last
        self._start = Atom("read", (), (0, batch.high), 0, "slice start")
        self._goes_on = Atom("read", (), (0, 1), 1, "more slices")

    def offset(self, buffer: Buffer) -> Size:
        """Of the current slice in the caller's array."""
        per_entry = algebra.divide_exactly(buffer.size, self.batch.size)
        return 0 if per_entry is None else self._start.size * per_entry

    def of_whole(self, check: Check) -> Check:
        """What a model requires of its batch, such as that it is not 1, need not hold for a slice."""

        def whole(size: Size) -> Size:
            return algebra.substitute(size, {self.batch: self.whole.size})

        message = tuple(part if isinstance(part, str) else whole(part) for part in check.message)
        return replace(check, size=whole(check.size), message=message)

    def around(self, steps: Sequence[Step]) -> list[Step]:
        """Each slice sets its own sizes, since a call that fails or is interrupted leaves those of any slice."""
        start, whole = self._start.size, self.whole.size
        begin = Assign({self.batch: algebra.smaller(self.size, whole - start)})
        resize = Choose(algebra.less(self.size, whole), [Resize()])
        advance = Assign({self._start: start + self.size, self._goes_on: algebra.less(start + self.size, whole)})
        loop = Repeat(self._goes_on.size, [begin, resize, *steps, advance])
        return [Assign({self._start: 0, self._goes_on: 1}), loop]
