"""A decoder's attention for a few queries, whose time is that of reading the keys and the values.

A *group* is all the queries that have the same keys and values, and it reads those once. Its work has four parts:

| part | a task in a long context | writes |
|---|---|---|
| score | a segment of keys | the rows of scores |
| weigh | a row | its weights in their place, and its factor |
| mix | a segment of values | that segment's sums |
| finish | a row | dst, from the segments' sums in order |

In a long context each part is a phase, so that a few groups keep many threads busy. Otherwise a task is all four parts
of one group. The bits are the same either way, and are those of `AttendInSegments`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.dtypes import DTYPES, F32
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Bool, Int, Value, View, ceil_div, equal, maximum, minimum, round_up, select
from kernelgen.ops.attention import reading
from kernelgen.ops.attention.base import AttentionOp
from kernelgen.ops.attention.heads import HeadSizes
from kernelgen.ops.attention.reading import VALUE_BLOCK, CacheRows
from kernelgen.ops.product.formats import spread_over_sets
from kernelgen.ops.program import Arguments, CallPlan, consecutive_tasks
from kernelgen.ops.stages import Interval
from kernelgen.ops.weighing import Weighing
from kernelgen.schedules.attention import FEW_ROWS, SEGMENT, AttentionSchedule

SCORE, WEIGH, MIX, FINISH = PARTS = range(4)
ENOUGH_GROUPS = 64  # so many tasks need no further cut
BYTES_A_CYCLE = 6  # that a core reads from memory
WEIGHING_CYCLES = 16  # for a vector of scores


class _Room(NamedTuple):
    """What a group's parts hand on to each other."""

    scores: View  # by row and key
    sums: View  # by segment, row and column
    factors: View


class AttendFew(AttentionOp):
    def __init__(self, config: AttentionConfig, target: Target, schedule: AttentionSchedule, most_queries: int) -> None:
        super().__init__(config, target, schedule)
        self.key_unit = reading.key_tile(target, 1)
        self._most_queries = most_queries
        self._sizes = HeadSizes.of(config)
        self._weighing = Weighing(config, target.lanes, 1)
        *batch, _ = config.parallel
        # Repeated heads of keys and values are a last axis of the batch along which neither moves.
        self._joins_heads = bool(batch) and config.keys.batch[-1] == config.values.batch[-1] == 0
        if self._joins_heads and config.live_values:
            self._joins_heads = batch[-1] not in config.live_values.root.axes

    # Sizes

    def _group_counts(self, args: Arguments) -> Sequence[Int]:
        return self.extents(args)[: -3 if self._joins_heads else -2]

    def _rows(self, args: Arguments) -> Int:
        return math.prod(self.extents(args)[-3 if self._joins_heads else -2 : -1])

    def _height(self, args: Arguments) -> Int:
        """The rows of a group are cut into tiles of one height, and the last is filled up."""
        rows = maximum(self._rows(args), 1)
        return ceil_div(rows, ceil_div(rows, reading.most_rows(self.target)))

    def _heights(self, args: Arguments) -> Iterator[int]:
        return args.f.switch(self._height(args), range(1, reading.most_rows(self.target) + 1))

    def _padded_rows(self, args: Arguments) -> Int:
        return round_up(self._rows(args), maximum(self._height(args), 1))

    def _segments(self, args: Arguments) -> Int:
        return ceil_div(self.extents(args)[-1], SEGMENT)

    def takes_call(self, args: Arguments) -> Bool:
        *_, queries, keys = self.extents(args)
        rows = self._rows(args)
        return (rows > 0) & (rows <= FEW_ROWS) & (queries <= self._most_queries) & (keys >= self.key_unit)

    def _is_phased(self, args: Arguments) -> Bool:
        return (self._segments(args) > 2) & (math.prod(self._group_counts(args)) < ENOUGH_GROUPS)

    def _pitch(self, args: Arguments) -> Int:
        return spread_over_sets(4 * round_up(self.extents(args)[-1], self.key_unit)) // 4

    def _room_bytes(self, args: Arguments) -> Int:
        row = self._pitch(args) + self._segments(args) * self._sizes.width + 1
        return round_up(4 * self._padded_rows(args) * row, CACHE_LINE)

    def _room(self, args: Arguments, pointer: Value) -> _Room:
        rows, width = self._padded_rows(args), self._sizes.width
        scores = View(pointer, F32, (self._pitch(args), 1))
        sums = View(scores.at(rows).pointer, F32, (rows * width, width, 1))
        return _Room(scores, sums, View(sums.at(self._segments(args)).pointer, F32))

    def _temporary_bytes(self, args: Arguments) -> Int:
        staged = self._sizes.staged_bytes(self._padded_rows(args))
        return round_up(maximum(staged, self._weighing.scratch_bytes(args)), CACHE_LINE)

    # Tasks

    def _cycles(self, args: Arguments) -> list[Int]:
        """Of each part, for all groups."""
        rows, keys, lanes = self._rows(args), self.extents(args)[-1], self.target.lanes
        scoring, mixing = (
            keys * (size * DTYPES[operand.dtype].bytes // BYTES_A_CYCLE + rows * size // (2 * lanes))
            for size, operand in ((self._sizes.depth, self.config.keys), (self._sizes.width, self.config.values))
        )
        weighing = rows * keys * WEIGHING_CYCLES // lanes
        finishing = rows * self._segments(args) * self._sizes.width // lanes
        return [math.prod(self._group_counts(args)) * each for each in (scoring, weighing, mixing, finishing)]

    def plan(self, args: Arguments) -> CallPlan:
        is_phased, room = self._is_phased(args), self._room_bytes(args)
        shared = select(is_phased, math.prod(self._group_counts(args)) * room, 0)
        local = self._temporary_bytes(args) + select(is_phased, 0, room)
        return CallPlan(sum(self._cycles(args)), select(is_phased, len(PARTS), 1), shared, local)

    def work(self, args: Arguments, phase: Value) -> Int:
        cycles = self._cycles(args)
        return select(self._is_phased(args), sum(select(phase.eq(i), cycles[i], 0) for i in PARTS), sum(cycles))

    def _pieces(self, args: Arguments, part: Int) -> Int:
        """The segments or the rows of a group."""
        return select(equal(part % 2, 0), self._segments(args), self._rows(args))

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return math.prod(self._group_counts(args)) * select(self._is_phased(args), self._pieces(args, phase), 1)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        is_phased = self._is_phased(args)
        counts = math.prod(self._group_counts(args)), select(is_phased, self._pieces(args, phase), 1)
        for (group, first), count in consecutive_tasks(begin, end, counts):
            room = select(is_phased, shared + group * self._room_bytes(args), local + self._temporary_bytes(args))
            keys = self._keys_of(args, group)
            for part in f.loop(select(is_phased, phase, 0), select(is_phased, phase + 1, len(PARTS))):
                stop = select(is_phased, first + count, self._pieces(args, part))
                for known in f.switch(part, PARTS):
                    body = (self._score, self._weigh, self._mix, self._finish)[known]
                    args.call(body, local, room, group, keys.start, keys.stop, first, stop)

    # A group's operands

    def _batch(self, args: Arguments, group: Int, head: Int = 0) -> list[Interval]:
        index = [head] if self._joins_heads else []
        for count in reversed(self._group_counts(args)):
            index.insert(0, group % maximum(count, 1))
            group //= maximum(count, 1)
        return [Interval(i, 1) for i in index]

    def _place(self, args: Arguments, group: Int, row: Int) -> tuple[list[Interval], Int]:
        """A row's entry of the batch, and its query."""
        queries = maximum(self.extents(args)[-2], 1)
        if self._joins_heads:
            return self._batch(args, group, row // queries), row % queries
        return self._batch(args, group), row

    def _keys_of(self, args: Arguments, group: Int) -> Interval:
        """The keys that any of a group's rows sees."""
        *batch, queries, keys = self.extents(args)
        first, stop = args.f.var(keys), args.f.var(0)
        for head in args.f.loop(batch[-1] if self._joins_heads else 1):
            region = (*self._batch(args, group, head), Interval(0, queries), Interval(0, keys))
            *_, visible = self._visible_keys(args, region)
            first.value = minimum(first.value, visible.start)
            stop.value = maximum(stop.value, visible.stop)
        return Interval(first.value, stop.value - first.value)

    def _live(self, args: Arguments, group: Int, low: Int, high: Int) -> Interval:
        return self._live_values(args, (*self._batch(args, group), Interval(low, high - low)))[-1]

    def _cache(self, args: Arguments, name: str, group: Int) -> View:
        matrix = self._matrix(args, name, self._batch(args, group))
        return matrix.T if name == "keys" else matrix

    def _stretch(self, args: Arguments, name: str, group: Int, keys: Interval, first: Int, stop: Int) -> CacheRows:
        """The keys or values in these segments. What follows them is a guess, which only prefetching uses."""
        rows = self._cache(args, name, group)
        end = minimum(stop * SEGMENT, keys.stop)
        in_one_task = self._cache(args, "values", group) if name == "keys" else self._cache(args, "keys", group + 1)
        in_a_phase = self._cache(args, name, group + 1)
        after = select(self._is_phased(args), in_a_phase.at(keys.start).pointer, in_one_task.at(keys.start).pointer)
        following = select(end < keys.stop, rows.at(end).pointer, after)
        return CacheRows(rows, maximum(first * SEGMENT, keys.start), end, following)

    # The parts. Each takes a group's segments or rows from `first` up to `stop`, and its keys from `low` up to `high`.

    def _score(
        self, args: Arguments, scratch: Value, room: Value, group: Int, low: Int, high: Int, first: Int, stop: Int
    ) -> None:
        f, sizes = args.f, self._sizes
        rows, padded = self._rows(args), self._padded_rows(args)
        scores = self._room(args, room).scores
        keys = self._stretch(args, "keys", group, Interval(low, high - low), first, stop)
        staged = sizes.staged(scratch)
        for fills_a_tile in f.branch(high >= self.key_unit):
            dtype = reading.query_type(keys.rows.dtype) if fills_a_tile else F32
            for row in f.loop(padded):
                batch, query = self._place(args, group, minimum(row, rows - 1))
                sizes.stage(self._matrix(args, "queries", batch)[query], View(staged[row].pointer, dtype))
            if fills_a_tile:
                for height in self._heights(args):
                    reading.score(keys, sizes.depth, staged, padded, height, scores)
            else:
                reading.score_less_than_a_tile(keys, sizes.depth, staged, padded, scores)
        sizes.scale_scores(scores, rows, staged, keys.rows, keys.first, keys.stop)

    def _weigh(
        self, args: Arguments, scratch: Value, room: Value, group: Int, low: Int, high: Int, first: Int, stop: Int
    ) -> None:
        scores, _, factors = self._room(args, room)
        for row in args.f.loop(first, stop):
            batch, query = self._place(args, group, row)
            (factor,) = self._weighing.run(args, scratch, [self._point(batch, query)], [scores[row]], high, low)
            factors.set(row, factor)

    def _mix(
        self, args: Arguments, scratch: Value, room: Value, group: Int, low: Int, high: Int, first: Int, stop: Int
    ) -> None:
        f, width, lanes = args.f, self._sizes.width, self.target.lanes
        padded = self._padded_rows(args)
        weights, sums, _ = self._room(args, room)
        values = self._stretch(args, "values", group, self._live(args, group, low, high), first, stop)
        for segment in f.loop(values.first // SEGMENT, ceil_div(values.stop, SEGMENT)):
            for offset in f.loop(0, padded * width, lanes):
                sums.at(segment, 0, offset).store(f.const(0, F32, lanes))
            end = minimum((segment + 1) * SEGMENT, values.stop)
            for block in f.loop(maximum(segment * SEGMENT, values.first), end, VALUE_BLOCK):
                block_end = minimum(block + VALUE_BLOCK, end)
                self._sizes.scale_weights(weights, self._rows(args), values.rows, block, block_end)
                for height in self._heights(args):
                    reading.mix(values, block, block_end, width, weights, padded, height, sums[segment])

    def _finish(
        self, args: Arguments, scratch: Value, room: Value, group: Int, low: Int, high: Int, first: Int, stop: Int
    ) -> None:
        f, lanes = args.f, self.target.lanes
        _, sums, factors = self._room(args, room)
        live = self._live(args, group, low, high)
        totals = View(scratch, F32)
        for row in f.loop(first, stop):
            for column in f.loop(0, self._sizes.width, lanes):
                total = f.var(f.const(0, F32, lanes))
                for segment in f.loop(live.start // SEGMENT, ceil_div(live.stop, SEGMENT)):
                    total.value += sums.at(segment, row, column).load(lanes)
                totals.at(column).store(total.value)
            batch, query = self._place(args, group, row)
            self._sizes.finish(totals, factors.get(row), self._matrix(args, "dst", batch)[query])
