"""Stages, and the driver that cuts a chain of them into tasks.

A *stage* computes a region of its result, and says which regions of earlier stages' results that needs. A task is one
*grain* of the last stage, and a thread joins its neighbouring grains into blocks. From a block the driver works
backwards to every other stage's region, as Halide's bounds inference does, and then computes them in order:

    for each row of blocks:                 # as far as this thread has it
        compute the shared stages, for all of that row
        for each block in the row:
            compute the other stages

The last stage writes dst. The other results lie in the thread's scratch, which the driver lays out. Regions may overlap
from block to block, as halos do, and then each block computes its own copy.

In a *ragged* chain each row of blocks has extents of its own, which only the arguments tell. A task is then an equal
part of the work, and computes the grains that begin in that part.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

from kernelgen.lang import CACHE_LINE, Function, Int, Value, ceil_div, known, maximum, minimum, round_up
from kernelgen.ops.program import Arguments, C, CallPlan, CpuOp, S, consecutive_tasks

LEAST_WORK = 16  # a line across a block costs as much as so many more elements


class Interval(NamedTuple):
    start: Int
    length: Int

    @property
    def stop(self) -> Int:
        return self.start + self.length


Box = tuple[Interval, ...]  # a region, as an interval along each axis
Lengths = tuple[Int, ...]


class Crop(NamedTuple):
    """A region of a stage's result, and the place where it lies."""

    region: Box
    pointer: Value
    capacity: Lengths  # of the largest region that the place must hold


def same_region(region: Box) -> Box:
    return region


@dataclass(frozen=True, eq=False)
class Stage:
    """`compute(args, scratch, result, *inputs)` gets a `Crop` of its own, and one of each stage in `needs`.

    It runs in a function of its own, and may update an input in place for the stages that follow it.
    """

    compute: Callable[..., None] | None  # None if it is only room, which a later stage fills
    # From a region of this stage to the region of each input. Its lengths must not depend on where the region starts.
    needs: Mapping["Stage", Callable[[Box], Box]] = field(default_factory=dict)
    # Narrows a region to the part that exists or that matters. Only tasks call it, so it may read the arguments.
    # A larger region must not end up smaller.
    trim: Callable[[Box], Box] = same_region
    result_bytes: Callable[[Lengths], Int] = lambda _: 0  # for a capacity
    scratch_bytes: Callable[[Lengths], Int] = lambda _: 0  # of its temporaries, which the next stage overwrites
    is_shared: bool = False  # by the blocks of a row. Its inputs must be shared too


@dataclass(frozen=True)
class Chain:
    stages: Sequence[Stage]  # each comes after its inputs
    extents: Lengths  # of the last stage
    grain: Lengths  # along the first of those axes. Every task takes all of the others
    grains: Int = 1  # the most in a block, along the last axis that is cut
    # From the index of a row of blocks to its own extents, from the last axis that is cut on. `extents` bounds them.
    ragged: Callable[[Sequence[Int]], Lengths] | None = None

    @property
    def counts(self) -> list[Int]:
        """The number of grains along each axis that is cut."""
        return [ceil_div(extent, length) for extent, length in zip(self.extents, self.grain, strict=False)]

    def fitted(self, stage: Stage, budget: Int) -> "Chain":
        """Shortens the block to as many grains as keep that stage's result within `budget` bytes."""
        grain_bytes = stage.result_bytes(self._lengths(self.grain)[stage])
        return replace(self, grains=maximum(minimum(budget // maximum(grain_bytes, 1), self.grains), 1))

    def region(self, index: Sequence[Int], grains: Int) -> Box:
        """The last stage's region in so many grains, from the one at `index` along the row."""
        lengths = (*self.grain[:-1], grains * self.grain[-1])
        cut = (
            _interval(i * step, length, extent, step)
            for i, step, length, extent in zip(index, self.grain, lengths, self.extents, strict=False)
        )
        return (*cut, *(Interval(0, extent) for extent in self.extents[len(self.grain) :]))

    def regions(self, last: Box, *, trims: bool = True) -> dict[Stage, Box]:
        """Infers each stage's region from that of the last."""
        regions = {self.stages[-1]: last}
        for stage in reversed(self.stages):
            if trims:
                regions[stage] = stage.trim(regions[stage])
            for source, need in stage.needs.items():
                needed = need(regions[stage])
                regions[source] = tuple(map(_hull, regions.get(source, needed), needed))
        return regions

    def _lengths(self, block: Lengths) -> dict[Stage, Lengths]:
        """The lengths of each stage's region, for a block of the last stage and before any trimming."""
        last = tuple(Interval(0, length) for length in (*block, *self.extents[len(block) :]))
        return {stage: tuple(x.length for x in box) for stage, box in self.regions(last, trims=False).items()}

    def capacities(self) -> dict[Stage, Lengths]:
        block = tuple(map(minimum, (*self.grain[:-1], self.grains * self.grain[-1]), self.extents))
        for_block, for_row = self._lengths(block), self._lengths((*block[:-1], self._row_length))
        return {stage: for_row[stage] if stage.is_shared else for_block[stage] for stage in self.stages}

    def rows(self, begin: Value, end: Value) -> Iterator[tuple["Chain", list[Int], Int]]:
        """Loops over the rows of blocks in these tasks. Yields each one's chain, first grain and number of grains."""
        if self.ragged is None:
            for index, grains in consecutive_tasks(begin, end, self.counts):
                yield self, index, grains
            return
        f = begin.f
        total = f.var(0)
        for _, chain in self._ragged_rows(f):
            total.value += chain._row_length * chain._line_work
        tasks = math.prod(self.counts)
        low, high = (total.value // tasks * task + total.value % tasks * task // tasks for task in (begin, end))
        done = f.var(0)
        for row, chain in self._ragged_rows(f):
            before = done.value
            done.value += chain._row_length * chain._line_work
            for _ in f.when((done.value > low) & (before < high)):
                grain_work = self.grain[-1] * chain._line_work
                first = ceil_div(maximum(low - before, 0), grain_work)
                stop = ceil_div(minimum(done.value, high) - before, grain_work)
                for _ in f.when(first < stop):
                    yield chain, [*row, first], stop - first

    def _ragged_rows(self, f: Function, *row: Int) -> Iterator[tuple[Lengths, "Chain"]]:
        """Loops over all rows whose index begins with `row`. Yields the index, and a chain with the row's extents."""
        assert self.ragged is not None
        if len(row) == len(self.grain) - 1:
            yield row, replace(self, extents=(*self.extents[: len(row)], *self.ragged(row)))
            return
        for index in f.loop(self.counts[len(row)]):
            yield from self._ragged_rows(f, *row, index)

    @property
    def _row_length(self) -> Int:
        return self.extents[len(self.grain) - 1]

    @property
    def _line_work(self) -> Int:
        """The work for each unit of a row's length, in elements."""
        return math.prod(self.extents[len(self.grain) :]) + LEAST_WORK


class Chained(CpuOp[C, S]):
    """An op that is a chain of stages."""

    @abstractmethod
    def chain(self, args: Arguments) -> Chain: ...

    @abstractmethod
    def cycles(self, args: Arguments) -> Int:
        """Estimates the time of a whole call on one thread."""

    def plan(self, args: Arguments) -> CallPlan:
        capacities = self.chain(args).capacities()
        temporaries = reduce(maximum, (stage.scratch_bytes(capacity) for stage, capacity in capacities.items()))
        return CallPlan(self.cycles(args), thread_bytes=_offsets(capacities)[-1] + temporaries)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return math.prod(self.chain(args).counts)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        chain = self.chain(args)
        capacities = chain.capacities()
        *pointers, scratch = (local + offset for offset in _offsets(capacities))
        crops: dict[Stage, Crop] = {}

        def compute(last: Box, *, is_shared: bool) -> None:
            regions = chain.regions(last)
            for stage, pointer in zip(chain.stages, pointers, strict=True):
                if stage.is_shared == is_shared:
                    crops[stage] = Crop(regions[stage], pointer, capacities[stage])
                    if stage.compute:
                        args.call(stage.compute, scratch, *(crops[each] for each in (stage, *stage.needs)))

        for own, (*row, first), grains in chain.rows(begin, end):
            compute(own.region([*row, first], grains), is_shared=True)
            stop = first + grains
            for index in args.f.loop(first, stop, chain.grains):
                compute(own.region([*row, index], minimum(stop - index, chain.grains)), is_shared=False)


def _interval(start: Int, length: Int, extent: Int, step: Int) -> Interval:
    """Clips whole grains of `step` to the extent. What all tasks have in common stays a plain int."""
    if isinstance(extent, int) and isinstance(step, int) and 0 < extent <= step:
        return Interval(0, extent)
    if known(step, 1) or (isinstance(extent, int) and isinstance(step, int) and extent % step == 0):
        return Interval(start, length)
    return Interval(start, minimum(extent - start, length))


def _hull(a: Interval, b: Interval) -> Interval:
    if a is b:
        return a
    start = minimum(a.start, b.start)
    return Interval(start, maximum(a.stop, b.stop) - start)


def _offsets(capacities: Mapping[Stage, Lengths]) -> list[Int]:
    """Where each stage's result lies in scratch, and last where the temporaries begin."""
    offsets: list[Int] = [0]
    for stage, capacity in capacities.items():
        offsets.append(offsets[-1] + round_up(stage.result_bytes(capacity), CACHE_LINE))
    return offsets
