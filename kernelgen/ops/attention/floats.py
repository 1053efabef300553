"""Attention: dst = formula(Q·Kᵀ)·V, where the formula is any row program, such as a masked softmax.

It is a chain of stages over the axes (*batch, query, key). The scores of a block of queries of one entry of the batch
stay in scratch as whole rows, so every mask and bias has its exact meaning. A thread packs the keys and
the values once for all its tasks of an entry. Dense f32 values are read in place.

Where texts lie packed together, each entry has rows of its own in the arrays, and the chain is ragged.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from kernelgen.config.operand import Operand
from kernelgen.config.steps import AttentionConfig, Strided
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.lang import (
    CACHE_LINE,
    Bool,
    Int,
    Value,
    View,
    equal,
    known,
    minimum,
    prefetch,
    round_up,
    select,
)
from kernelgen.ops.attention.access import (
    PAGES,
    ScaledRows,
    Streamed,
    clear_last_tile,
    padded,
    panel_columns,
    read_ahead,
)
from kernelgen.ops.attention.base import AttentionOp
from kernelgen.ops.nest.program import cycles
from kernelgen.ops.product import (
    Matrix,
    Original,
    Panels,
    Product,
    Region,
    Scratch,
    Sink,
    Weights,
    pack,
)
from kernelgen.ops.product.formats import spread_over_sets
from kernelgen.ops.product.rows import Cut, stretches, whole_tiles
from kernelgen.ops.program import Arguments
from kernelgen.ops.stages import Box, Chain, Chained, Crop, Interval, Lengths, Stage, same_region
from kernelgen.ops.weighing import Weighing
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.attention import USUAL_HEAD, AttentionSchedule, fixed_keys, fixed_size
from kernelgen.schedules.product import PANEL_COLUMNS, Blocking, Factors

ANY_ROWS = (1, 2**31)
FEW_KEYS = 320  # with no more, waiting for the next entry would take much of the time, so it is prefetched

Takes = Callable[[Sequence[Int]], Bool]  # whether a program computes an entry with so many queries and keys


def _factors(target: Target, right: Strided, n: int | None, k: int | None) -> Factors:
    """The right factor counts as const, since it is ready before the product. Tiles of few rows are then wider."""
    return Factors(Arithmetic.floats(target), n, k, weights=Operand(dtype=right.dtype, const=True))


def _scoring(config: AttentionConfig, target: Target, schedule: AttentionSchedule) -> Product:
    """Makes the product Q·Kᵀ."""
    depth = fixed_size(config.depth)
    block_k = depth or USUAL_HEAD
    unit = math.lcm(schedule.scoring_vectors * target.lanes, PANEL_COLUMNS)
    block_n = round_up(max(schedule.block // block_k, 1), unit)
    blocking = Blocking(schedule.scoring_rows, schedule.scoring_vectors, block_k, block_n, tile.unroll(target))
    return Product(_factors(target, config.keys, fixed_keys(config), depth), blocking, schedule.queries, ANY_ROWS)


def _mixing(config: AttentionConfig, target: Target, schedule: AttentionSchedule, prefetches: bool) -> Product:
    """Makes the product P·V."""
    width = fixed_size(config.width)
    block_n = round_up(width or USUAL_HEAD, schedule.mixing_vectors * target.lanes)
    block_k = max(schedule.block // block_n, 32)
    unroll = tile.unroll(target)
    blocking = Blocking(schedule.mixing_rows, schedule.mixing_vectors, block_k, block_n, unroll, prefetches)
    return Product(_factors(target, config.values, width, None), blocking, schedule.queries, ANY_ROWS)


def _without_queries(region: Box) -> Box:
    *batch, _, keys = region
    return (*batch, keys)


class Attend(AttentionOp, Chained[AttentionConfig, AttentionSchedule]):
    def __init__(
        self, config: AttentionConfig, target: Target, schedule: AttentionSchedule, takes: Takes = lambda _: True
    ) -> None:
        super().__init__(config, target, schedule)
        self.takes = takes
        self.is_ragged = bool(config.query_rows or config.key_rows)
        self.scoring = _scoring(config, target, schedule)
        self.packs_values = (config.values.rows, config.values.columns, config.values.dtype) != (config.width, 1, "f32")
        self.mixing = _mixing(config, target, schedule, prefetches=not self.packs_values)
        self.weighing = Weighing(config, target.lanes, schedule.weighing_rows)
        self.grain = math.lcm(schedule.scoring_rows, schedule.mixing_rows, schedule.weighing_rows)
        self.has_dense_keys = (config.keys.rows, config.keys.columns) == (1, config.depth)
        self.key_unit = self.scoring.blocking.block_n

    def _operand_stages(self, args: Arguments) -> tuple[Stage, Stage]:
        """The stages of the packed keys and values."""
        depth = args.evaluate(self.config.depth)
        width = padded(self.mixing, args.evaluate(self.config.width))
        keys = Stage(
            None,  # Q·Kᵀ packs them as it first comes to them
            result_bytes=lambda room: self.scoring.format.size(depth, padded(self.scoring, room[-1])),
            is_shared=True,
        )
        values = Stage(
            self._pack_values,
            trim=partial(self._live_values, args),
            result_bytes=lambda room: self.mixing.format.size(room[-1], width),
            is_shared=True,
        )
        return keys, values

    def _staged_bytes(self, product: Product, rows: Int, k: Int) -> Int:
        """The scratch for a product's rows. Those of f32 are read in place."""
        return 0

    def chain(self, args: Arguments) -> Chain:
        config, schedule = self.config, self.schedule
        depth = args.evaluate(config.depth)
        width = padded(self.mixing, args.evaluate(config.width))
        keys, values = self._operand_stages(args)
        scores = Stage(
            self._score,
            needs={keys: same_region},
            result_bytes=lambda room: 4 * room[-2] * self._pitch(room[-1]),
            scratch_bytes=lambda room: self.scoring.scratch_bytes + self._staged_bytes(self.scoring, room[-2], depth),
        )
        factors = Stage(
            self._weigh,
            needs={scores: same_region},
            result_bytes=lambda room: 4 * room[-2],
            scratch_bytes=lambda _: self.weighing.scratch_bytes(args),
        )
        packed_values = {values: _without_queries} if self.packs_values else {}
        result = Stage(
            self._mix,
            needs={scores: same_region, factors: same_region, **packed_values},
            trim=partial(self._visible_keys, args),
            scratch_bytes=lambda room: (
                self.mixing.scratch_bytes
                + round_up(4 * room[-2] * width, CACHE_LINE)
                + self._staged_bytes(self.mixing, self.grain, room[-1])
            ),
        )
        entry = (1 for _ in config.parallel[:-1])
        stages = [keys, *packed_values, scores, factors, result]
        chain = Chain(stages, self.extents(args), (*entry, self.grain), max(schedule.queries // self.grain, 1))
        if self.is_ragged:
            chain = replace(chain, ragged=partial(self._taken_extents, args))
        return chain.fitted(scores, self._score_budget(args))

    def _score_budget(self, args: Arguments) -> Int:
        """The most bytes for a block's scores."""
        return self.schedule.scores

    def cycles(self, args: Arguments) -> Int:
        *batch, queries, keys = self.extents(args)
        products = self.scoring.cycles(queries, keys, args.evaluate(self.config.depth))
        products += self.mixing.cycles(queries, args.evaluate(self.config.width), keys)
        return math.prod(batch) * products + cycles(args, self.config, self.target.lanes)

    def _taken_extents(self, args: Arguments, entry: Sequence[Int]) -> Lengths:
        queries, keys = self._own_extents(args, entry)
        return select(self.takes((queries, keys)), queries, 0), keys

    # Where the operands lie

    def _original(self, args: Arguments, name: str, batch: Sequence[Interval]) -> Original:
        matrix = self._matrix(args, name, batch)
        return Original(matrix, along_k=known(matrix.strides[0], 1))

    def _value_panels(self, values: Crop) -> Panels:
        return Panels(self.mixing.format, values.pointer, values.capacity[-1])

    def _pitch(self, keys: Int) -> Int:
        """Returns the elements from one row of scores to the next. Both of their writers store whole vectors."""
        widest = self.scoring.blocking.vectors * self.target.lanes
        return spread_over_sets(4 * (round_up(keys, self.target.lanes) + widest)) // 4

    def _score_rows(self, scores: Crop) -> View:
        return View(scores.pointer, F32, (self._pitch(scores.capacity[-1]), 1))

    @property
    def _cut(self) -> Cut:
        """Cuts a block of queries into tiles. With a fixed number of queries, only the heights that occur get code.

        Rows that decode f16 for themselves are cut into lower tiles, and so may leave any rest.
        """
        queries = self.config.extents[self.config.parallel[-1]]
        decodes = self.scoring.format.decodes or self.mixing.format.decodes
        return whole_tiles({queries} if isinstance(queries, int) and not (self.config.query_rows or decodes) else None)

    # The stages

    def _pack_keys(self, panels: Panels, original: Original, left: Int, right: Int) -> None:
        key_bytes = panels.k * original.view.dtype.bytes
        for columns in panel_columns(panels, left, right, self.scoring):
            if self.has_dense_keys:
                for offset in panels.pointer.f.loop(0, panels.format.width * key_bytes, PAGES * CACHE_LINE):
                    read_ahead(original.view.pointer, columns.first * key_bytes + offset, PAGES * CACHE_LINE)
            pack(panels, columns, 0, panels.k, original, 0, columns.first)
        clear_last_tile(panels, right - panels.left, self.scoring)

    def _pack_values(self, args: Arguments, scratch: Value, result: Crop) -> None:
        *batch, keys = result.region
        width = args.evaluate(self.config.width)
        panels = self._value_panels(result)
        original = self._original(args, "values", batch)
        for columns in panel_columns(panels, 0, width, self.mixing):
            pack(panels, columns, keys.start, keys.length, original, keys.start, columns.first)
        if self.mixing.factors.n is None:
            clear_last_tile(panels, width, self.mixing)

    def _query_rows(self, args: Arguments, scratch: Value, batch: Sequence[Interval], queries: Interval) -> View:
        return self._matrix(args, "queries", batch).at(queries.start)

    def _score(self, args: Arguments, scratch: Value, result: Crop, packed_keys: Crop) -> None:
        """Computes Q·Kᵀ, for a block of keys that fits L1 at a time.

        A thread's first block of queries packs the keys for all of them. If it is the only one, each
        block of keys takes the place of the last, and never leaves L1.
        """
        f = args.f
        *batch, queries, keys = result.region
        *_, all_queries, all_keys = packed_keys.region
        is_first = equal(queries.start, all_queries.start)
        is_only = equal(queries.length, all_queries.length)
        rows = Matrix(self._query_rows(args, scratch, batch, queries), self._cut)
        original = self._original(args, "keys", batch)
        depth = args.evaluate(self.config.depth)
        scores = Scratch(self._score_rows(result))
        step = self.scoring.blocking.block_n
        first = 0 if self.first_key is None else select(is_first, all_keys.start, keys.start)
        for left in f.loop(first, select(is_first, all_keys.stop, keys.stop), step):
            panels = Panels(self.scoring.format, packed_keys.pointer, depth, left=select(is_only, left, 0))
            for _ in f.when(is_first):
                self._pack_keys(panels, original, left, minimum(left + step, all_keys.stop))
            for _ in f.when((left >= keys.start) & (left < keys.stop)):
                region = Region(0, queries.length, left, minimum(left + step, keys.stop))
                self.scoring.multiply(rows, panels, region, scores, depth, scratch=scratch)

    def _weigh(self, args: Arguments, scratch: Value, result: Crop, scores: Crop) -> None:
        """Runs the row program, which turns the scores into weights in place. The result is each row's last factor."""
        f = args.f
        *batch, queries, keys = result.region
        factors = View(result.pointer, F32)
        rows = self._score_rows(scores)
        next_lines = self._next_lines(args, batch)
        for top in f.loop(0, queries.length, self.weighing.rows):
            group = [minimum(top + i, queries.length - 1) for i in range(self.weighing.rows)]
            for _ in f.when(keys.length <= FEW_KEYS):
                for i in f.loop(top, top + self.weighing.rows):
                    for lines in next_lines:
                        prefetch(lines.at(queries.start + i).pointer, 2)
            for i in group:
                factors.set(i, 1.0)
            for _ in f.when(keys.length > 0):
                points = [self._point(batch, queries.start + i) for i in group]
                results = self.weighing.run(args, scratch, points, [rows[i] for i in group], keys.stop, keys.start)
                for i, factor in zip(group, results, strict=True):
                    factors.set(i, factor)

    def _next_lines(self, args: Arguments, batch: Sequence[Interval]) -> list[View]:
        """Returns a view by row for each cache line across the next entry's four matrices."""
        if not batch:
            return []
        last = self.extents(args)[len(batch) - 1] - 1
        following = [*batch[:-1], Interval(minimum(batch[-1].stop, last), 1)]
        depth, width = self.config.depth, self.config.width
        lines = []
        for name, extent in {"queries": depth, "keys": depth, "values": width, "dst": width}.items():
            matrix = self._matrix(args, name, following)
            by_row = matrix.T if name == "keys" else matrix
            lines += [by_row.at(0, column) for column in range(0, fixed_size(extent) or 0, CACHE_LINE // 4)]
        return lines

    def _mix(
        self,
        args: Arguments,
        scratch: Value,
        result: Crop,
        weights: Crop,
        factors: Crop,
        packed: Crop | None = None,
    ) -> None:
        """Computes P·V, and writes it to dst times each row's factor."""
        f, product, lanes = args.f, self.mixing, self.target.lanes
        *batch, queries, _ = result.region
        width = args.evaluate(self.config.width)
        dense = self._matrix(args, "values", batch)
        values: Weights = self._value_panels(packed) if packed else Streamed(lambda _: dense, lanes)
        rows = Matrix(self._score_rows(weights), self._cut)
        sums = View(scratch + product.scratch_bytes, F32, (padded(product, width), 1))
        sink = self._sink(args, sums, View(factors.pointer, F32), batch, queries.start)
        step = fixed_size(self.config.width) or product.blocking.block_n  # the product's scratch holds so many columns
        for top, count, keys in self._grains(args, result.region, self._cutting_grain):
            for left in f.loop(0, width, step):
                region = Region(top, top + count, left, minimum(left + step, width))
                product.multiply(rows, values, region, sink, keys.length, first=keys.start, scratch=scratch)

    @property
    def _cutting_grain(self) -> int | None:
        """The queries that have the same keys in P·V, or None if all do."""
        return self.grain if self.last_key or self.first_key else None

    def _grains(self, args: Arguments, region: Box, size: int | None) -> Iterator[tuple[Int, Int, Interval]]:
        """Loops over a block's queries, `size` at a time. Yields the first, their number, and their keys.

        Each grain has keys of its own. So whether a hidden NaN reaches a row does not depend on the threads' cut.
        """
        *batch, queries, all_keys = region
        for top, count in stretches(args.f, queries.length, size):
            visible = self._visible_keys(args, (*batch, Interval(queries.start + top, count), all_keys))
            *_, keys = self._live_values(args, _without_queries(visible))
            yield top, count, keys

    def _sink(self, args: Arguments, sums: View, factors: View, batch: Sequence[Interval], query: Int) -> Sink:
        return ScaledRows(sums, factors, self._matrix(args, "dst", batch).at(query))
