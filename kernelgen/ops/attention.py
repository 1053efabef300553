"""Attention: dst = formula(Q·Kᵀ)·V, where the formula is any row program, such as a masked softmax.

It is a chain of stages over the axes (*batch, query, key). A task is a block of queries of one entry of the batch.
Their scores stay in scratch as whole rows, so every mask and bias has its exact meaning. A thread packs the keys and
the values once for all its tasks of an entry. Dense f32 values, as in a KV cache, are read in place.

Where texts lie packed together, each entry has rows of its own in the arrays, and the chain is ragged.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations

from kernelgen.config.operand import Operand
from kernelgen.config.steps import AttentionConfig, Strided
from kernelgen.hardware.dtypes import DTYPES, F32
from kernelgen.hardware.targets import Target
from kernelgen.ir.formulas import Apply, Formula, Term
from kernelgen.lang import CACHE_LINE, Int, Value, View, ceil_div, known, maximum, minimum, prefetch, round_up
from kernelgen.ops.evaluator import Point
from kernelgen.ops.nest.evaluation import Evaluation, width
from kernelgen.ops.nest.program import cycles, row_bytes, row_views
from kernelgen.ops.nest.rows import kept_terms, passes, row_reductions
from kernelgen.ops.product import Columns, InPlace, Matrix, Original, Panels, Product, Region, Scratch, Weights, pack
from kernelgen.ops.product.formats import spread_over_sets
from kernelgen.ops.product.rows import Cut, whole_tiles
from kernelgen.ops.product.weights import Block, Prefetcher, column_tiles
from kernelgen.ops.program import Arguments
from kernelgen.ops.stages import Box, Chain, Chained, Crop, Interval, Lengths, Stage, same_region
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.attention import USUAL_HEAD, AttentionSchedule, fixed_keys, fixed_size
from kernelgen.schedules.product import Blocking, Factors

ANY_ROWS = (1, 2**31)
PAGE_BYTES = 4096
PAGES = 4  # a KV cache is prefetched from so many pages at once
FEW_KEYS = 320  # with no more, waiting for the next entry would take much of the time, so it is prefetched


def _factors(target: Target, right: Strided, n: int | None, k: int | None) -> Factors:
    return Factors(Arithmetic.floats(target), n, k, weights=Operand(dtype=right.dtype))


def _scoring(config: AttentionConfig, target: Target, schedule: AttentionSchedule) -> Product:
    """Makes the product Q·Kᵀ."""
    depth = fixed_size(config.depth)
    block_k = depth or USUAL_HEAD
    block_n = round_up(max(schedule.block // block_k, 1), schedule.scoring_vectors * target.lanes)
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


def _padded(product: Product, columns: Int) -> Int:
    """Rounds a number of columns up to whole register tiles."""
    return round_up(columns, product.blocking.vectors * product.factors.arithmetic.lanes)


def _read_ahead(start: Value, offset: Int, size: int) -> None:
    """Prefetches for a reader that is at these bytes of a long array. Memory is quickest on several pages at once."""
    group = PAGES * PAGE_BYTES // CACHE_LINE
    for line in (offset // CACHE_LINE + i for i in range(ceil_div(size, CACHE_LINE))):
        lines = (line // group + 1) * group + line % group // PAGES
        prefetch(start + (lines * CACHE_LINE + line % PAGES * PAGE_BYTES), 2)


def _panel_columns(panels: Panels, count: Int, product: Product) -> Iterator[Columns]:
    lanes = panels.format.arithmetic.lanes
    return column_tiles(panels.pointer.f, 0, count, product.factors.n, panels.format.width // lanes, lanes)


def _clear_last_tile(panels: Panels, count: Int, product: Product) -> None:
    """The last tile reads whole panels beyond `count` columns. Scratch may hold subnormals there, which are slow."""
    f, lanes = panels.pointer.f, panels.format.arithmetic.lanes
    end = panels.format.size(panels.k, _padded(product, count))
    for offset in f.loop(panels.format.size(panels.k, count), end, 4 * lanes):
        View(panels.pointer + offset, F32).store(f.const(0, F32, lanes))


def _split_off_factor(config: AttentionConfig) -> tuple[Term, Term | None]:
    """Splits off a last factor that holds for a whole row, as a softmax's does. It is cheaper to apply after P·V."""
    root = config.formula.root
    if isinstance(root, Apply) and root.function == "mul":
        for weight, factor in permutations(root.operands):
            if config.vector in weight.axes - factor.axes:
                return weight, factor
    return root, None


def _without_queries(region: Box) -> Box:
    *batch, _, keys = region
    return (*batch, keys)


class _Streamed(InPlace):
    """Dense weights that come from beyond the caches, for a tile of few rows that is their only reader."""

    def just_ahead(self, columns: Columns, block: Block, step: int) -> Prefetcher:
        matrix = self.matrix(0)

        def fetch(row: Int) -> None:
            offset = 4 * ((block.first + row) * matrix.strides[0] + columns.first)
            _read_ahead(matrix.pointer, offset, 4 * columns.vectors * self.lanes)

        return fetch


class _UpTo(Evaluation):
    """Evaluates a row program over the first `keys` of a row."""

    keys: Int

    def extent(self, axis: int) -> Int:
        return self.keys if axis == self.nest.vector else super().extent(axis)


class Attend(Chained[AttentionConfig, AttentionSchedule]):
    def __init__(self, config: AttentionConfig, target: Target, schedule: AttentionSchedule) -> None:
        super().__init__(config, target, schedule)
        self.width = width(config, target, schedule.registers)
        self.scoring = _scoring(config, target, schedule)
        self.packs_values = (config.values.rows, config.values.columns, config.values.dtype) != (config.width, 1, "f32")
        self.mixing = _mixing(config, target, schedule, prefetches=not self.packs_values)
        self.weight, self.factor = _split_off_factor(config)
        self.kept = kept_terms(config, self.weight)
        # Weights that the last reduction computes go straight to the place of their scores.
        self.in_place = self.factor is not None and self.kept.get(self.weight) == len(passes(config, self.weight)) - 2
        self.has_dense_keys = (config.keys.rows, config.keys.columns) == (1, config.depth)
        self.last_key = config.last_key if fixed_keys(config) is None else None
        self.row_program = config
        if self.last_key or config.key_rows:  # its loops over the keys end at a number that is known only at run time
            extents = tuple("seen" if axis in config.row else extent for axis, extent in enumerate(config.extents))
            self.row_program = config.model_copy(update={"extents": extents})

    def _extents(self, args: Arguments) -> Lengths:
        return tuple(args.evaluate(self.config.extents[axis]) for axis in (*self.config.parallel, *self.config.row))

    def chain(self, args: Arguments) -> Chain:
        config, schedule = self.config, self.schedule
        depth = args.evaluate(config.depth)
        width = _padded(self.mixing, args.evaluate(config.width))
        keys = Stage(
            self._pack_keys,
            result_bytes=lambda room: self.scoring.format.size(depth, _padded(self.scoring, room[-1])),
            is_shared=True,
        )
        values = Stage(
            self._pack_values,
            trim=partial(self._live_values, args),
            result_bytes=lambda room: self.mixing.format.size(room[-1], width),
            is_shared=True,
        )
        scores = Stage(
            self._score,
            needs={keys: _without_queries},
            result_bytes=lambda room: 4 * room[-2] * self._pitch(room[-1]),
            scratch_bytes=lambda _: self.scoring.scratch_bytes,
        )
        factors = Stage(
            self._weigh,
            needs={scores: same_region},
            result_bytes=lambda room: 4 * room[-2],
            scratch_bytes=lambda _: len(self.kept) * row_bytes(args, config, self.width),
        )
        packed_values = {values: _without_queries} if self.packs_values else {}
        result = Stage(
            self._mix,
            needs={scores: same_region, factors: same_region, **packed_values},
            trim=partial(self._visible_keys, args),
            scratch_bytes=lambda room: self.mixing.scratch_bytes + 4 * room[-2] * width,
        )
        block = (*(1 for _ in config.parallel[:-1]), schedule.queries)
        chain = Chain([keys, *packed_values, scores, factors, result], self._extents(args), block)
        if config.query_rows or config.key_rows:
            chain = replace(chain, ragged=partial(self._own_extents, args))
        return chain.fitted(scores, schedule.scores, unit=math.lcm(schedule.scoring_rows, schedule.mixing_rows))

    def cycles(self, args: Arguments) -> Int:
        *batch, queries, keys = self._extents(args)
        products = self.scoring.cycles(queries, keys, args.evaluate(self.config.depth))
        products += self.mixing.cycles(queries, args.evaluate(self.config.width), keys)
        return math.prod(batch) * products + cycles(args, self.config, self.target.lanes)

    # The keys that count

    def _point(self, batch: Sequence[Interval], *query: Int) -> Point:
        return Point(dict(zip(self.config.parallel, (*(axis.start for axis in batch), *query), strict=False)))

    def _for_entry(self, args: Arguments, formula: Formula, batch: Sequence[Interval]) -> Value:
        return Evaluation(args, self.config, self.width, {}).value(formula.root, self._point(batch))

    def _own_extents(self, args: Arguments, entry: Sequence[Int]) -> Lengths:
        """Returns the numbers of an entry's queries and keys."""
        batch = [Interval(index, 1) for index in entry]
        return tuple(
            minimum(maximum(self._for_entry(args, rows.count, batch), 0), extent) if rows else extent
            for rows, extent in zip(
                (self.config.query_rows, self.config.key_rows), self._extents(args)[-2:], strict=True
            )
        )

    def _visible_keys(self, args: Arguments, region: Box) -> Box:
        """Drops the keys that a causal mask hides from all these queries. One stays, so an empty row gets its NaN."""
        if self.last_key is None:
            return region
        *batch, queries, keys = region
        evaluation = Evaluation(args, self.config, self.width, {})
        last = args.f.var(0)
        for query in args.f.loop(queries.start, queries.stop):
            last.value = maximum(last.value, evaluation.value(self.last_key.root, self._point(batch, query)))
        seen: Int = minimum(last.value, keys.length) + 1
        if self.config.key_rows:  # the longest entry decides the block, which must not change the order of a row's sum
            seen = round_up(seen, self.width)
        return (*batch, queries, Interval(0, minimum(seen, keys.length)))

    def _live_values(self, args: Arguments, region: Box) -> Box:
        """Drops the unused slots of a KV cache, whose values count as zeros and must not be read."""
        if self.config.live_values is None:
            return region
        *batch, keys = region
        live = self._for_entry(args, self.config.live_values, batch)
        return (*batch, Interval(0, minimum(keys.length, maximum(live, 0))))

    # Where the operands lie

    def _matrix(self, args: Arguments, name: str, batch: Sequence[Interval]) -> View:
        """Returns an argument's matrix for the first entry of these."""
        layout: Strided = getattr(self.config, name)
        strides = tuple(args.evaluate(stride) for stride in (*layout.batch, layout.rows, layout.columns))
        matrix = View(args.pointer(name), DTYPES[layout.dtype], strides)[[axis.start for axis in batch]]
        rows = self.config.key_rows if name in ("keys", "values") else self.config.query_rows
        first = self._for_entry(args, rows.first, batch) if rows else 0
        return matrix.at(0, first) if name == "keys" else matrix.at(first)

    def _original(self, args: Arguments, name: str, batch: Sequence[Interval]) -> Original:
        matrix = self._matrix(args, name, batch)
        return Original(matrix, along_k=known(matrix.strides[0], 1))

    def _key_panels(self, args: Arguments, keys: Crop) -> Panels:
        return Panels(self.scoring.format, keys.pointer, args.evaluate(self.config.depth))

    def _value_panels(self, values: Crop) -> Panels:
        return Panels(self.mixing.format, values.pointer, values.capacity[-1])

    def _pitch(self, keys: Int) -> Int:
        """Returns the elements from one row of scores to the next. Both of their writers store whole vectors."""
        widest = max(self.width, self.scoring.blocking.vectors * self.target.lanes)
        return spread_over_sets(4 * (round_up(keys, self.target.lanes) + widest)) // 4

    def _score_rows(self, scores: Crop) -> View:
        return View(scores.pointer, F32, (self._pitch(scores.capacity[-1]), 1))

    def _cut(self, crop: Crop) -> Cut:
        """Cuts a block of queries into tiles. With fixed sizes, only the heights that occur get code."""
        queries = self.config.extents[self.config.parallel[-1]]
        block = crop.capacity[-2]
        if isinstance(queries, int) and isinstance(block, int) and block > 0 and not self.config.query_rows:
            return whole_tiles({block, queries % block})
        return whole_tiles()

    # The stages

    def _pack_keys(self, args: Arguments, scratch: Value, result: Crop) -> None:
        *batch, keys = result.region
        panels = self._key_panels(args, result)
        original = self._original(args, "keys", batch)
        key_bytes = panels.k * original.view.dtype.bytes
        for columns in _panel_columns(panels, keys.length, self.scoring):
            if self.has_dense_keys:
                for offset in args.f.loop(0, panels.format.width * key_bytes, PAGES * CACHE_LINE):
                    _read_ahead(original.view.pointer, columns.first * key_bytes + offset, PAGES * CACHE_LINE)
            pack(panels, columns, 0, panels.k, original, 0, columns.first)
        _clear_last_tile(panels, keys.length, self.scoring)

    def _pack_values(self, args: Arguments, scratch: Value, result: Crop) -> None:
        *batch, keys = result.region
        width = args.evaluate(self.config.width)
        panels = self._value_panels(result)
        original = self._original(args, "values", batch)
        for columns in _panel_columns(panels, width, self.mixing):
            pack(panels, columns, 0, keys.length, original, 0, columns.first)
        if self.mixing.factors.n is None:
            _clear_last_tile(panels, width, self.mixing)

    def _score(self, args: Arguments, scratch: Value, result: Crop, packed_keys: Crop) -> None:
        """Computes Q·Kᵀ, for a block of keys that fits L1 at a time."""
        *batch, queries, keys = result.region
        rows = Matrix(self._matrix(args, "queries", batch).at(queries.start), self._cut(result))
        panels = self._key_panels(args, packed_keys)
        scores = Scratch(self._score_rows(result))
        step = self.scoring.blocking.block_n
        for left in args.f.loop(0, keys.length, step):
            region = Region(0, queries.length, left, minimum(left + step, keys.length))
            self.scoring.multiply(rows, panels, region, scores, panels.k, scratch=scratch)

    def _weigh(self, args: Arguments, scratch: Value, result: Crop, scores: Crop) -> None:
        """Runs the row program, which turns the scores into weights in place. The result is each row's last factor."""
        f, config = args.f, self.config
        *batch, queries, keys = result.region
        factors = View(result.pointer, F32)
        rows = self._score_rows(scores)
        kept = row_views(args, config, self.width, self.kept, scratch)
        next_lines = self._next_lines(args, batch)
        for i in f.loop(queries.length):
            factors.set(i, 1.0)
            for _ in f.when(keys.length <= FEW_KEYS):
                for lines in next_lines:
                    prefetch(lines.at(queries.start + i).pointer, 2)
            places = kept | {self.weight: rows[i]} if self.in_place else kept
            evaluation = _UpTo(args, self.row_program, self.width, places, rows[i])
            evaluation.keys = keys.length
            point = self._point(batch, queries.start + i)
            for _ in f.when(keys.length > 0):
                for term in row_reductions(config):  # in this order, as the last may overwrite the scores
                    evaluation.value(term, point)
                if self.factor is not None:
                    factors.set(i, evaluation.value(self.factor, point))
                if not self.in_place:
                    for inner in evaluation.loops(point, config.row, self.weight):
                        weights = evaluation.value(self.weight, inner).splat(inner.lanes)
                        rows.at(i, inner.counters[config.row[0]]).store(weights)

    def _next_lines(self, args: Arguments, batch: Sequence[Interval]) -> list[View]:
        """Returns a view by row for each cache line across the next entry's four matrices."""
        if not batch:
            return []
        last = self._extents(args)[len(batch) - 1] - 1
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
        *_, keys = self._live_values(args, _without_queries(result.region))
        width = args.evaluate(self.config.width)
        dense = self._matrix(args, "values", batch)
        values: Weights = self._value_panels(packed) if packed else _Streamed(lambda _: dense, lanes)
        rows = Matrix(self._score_rows(weights), self._cut(result))
        sums = View(scratch + product.scratch_bytes, F32, (_padded(product, width), 1))
        step = fixed_size(self.config.width) or product.blocking.block_n  # the product's scratch holds so many columns
        for left in f.loop(0, width, step):
            region = Region(0, queries.length, left, minimum(left + step, width))
            product.multiply(rows, values, region, Scratch(sums), keys.length, scratch=scratch)
        dst = self._matrix(args, "dst", batch).at(queries.start)
        for i in f.loop(queries.length):
            factor = View(factors.pointer, F32).get(i)
            for j, length in f.pieces(0, width, lanes):
                dst.at(i, j).store(sums.at(i, j).load(lanes) * factor, length)
