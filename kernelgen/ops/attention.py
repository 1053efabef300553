"""Attention: dst = formula(queries @ keys) @ values, where the formula is any row program.

A task is a block of queries of one entry of the batch. Their scores stay in the thread's scratch, whole rows at a
time, so every mask and bias has its exact meaning. A thread packs the keys and the values once for all its tasks of an
entry, and passes its queries by a block of them that fits L1. Values that are dense, as in a cache, are read in place.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelgen.config.operand import Operand
from kernelgen.config.steps import Attention, Strided
from kernelgen.hardware.dtypes import DTYPES, F32
from kernelgen.hardware.targets import Target
from kernelgen.ir.formulas import Apply
from kernelgen.lang import CACHE_LINE, Int, Value, View, ceil_div, known, maximum, minimum, prefetch, round_up
from kernelgen.ops.evaluator import Point
from kernelgen.ops.nest.evaluation import Evaluation, width
from kernelgen.ops.nest.program import count, cycles, row_bytes, row_views, runs
from kernelgen.ops.nest.rows import kept_terms, passes, row_reductions
from kernelgen.ops.product import (
    Columns,
    InPlace,
    Matrix,
    Original,
    Panels,
    Product,
    Region,
    Scratch,
    pack,
)
from kernelgen.ops.product.formats import spread_over_sets
from kernelgen.ops.product.weights import Block, Prefetcher, column_tiles
from kernelgen.ops.program import Arguments, Plan, Program
from kernelgen.schedules import tile
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.attention import USUAL_HEAD, AttentionSchedule, fixed_keys, fixed_size
from kernelgen.schedules.product import Blocking, Factors

ANY_ROWS = (1, 2**31)
PAGE, PAGES = 4096, 4  # a cache is prefetched from so many pages at once
FEW_KEYS = 320  # with no more, waiting for the next entry would take much of the time, so it is prefetched


class Scratches(NamedTuple):
    """The parts of a thread's scratch, as offsets."""

    keys: Int
    values: Int
    scores: Int
    sums: Int
    factors: Int
    rows: Int
    widened: Int  # a block of f16 keys or values, as f32
    end: Int


def _factors(target: Target, right: Strided, n: int | None, k: int | None) -> Factors:
    return Factors(Arithmetic.floats(target), n, k, weights=Operand(dtype=right.dtype))


def _scoring(config: Attention, target: Target, schedule: AttentionSchedule) -> Product:
    """Q·Kᵀ."""
    rows, vectors, depth = schedule.scoring_rows, schedule.scoring_vectors, fixed_size(config.depth)
    block_k = depth or USUAL_HEAD
    block_n = round_up(max(schedule.block // block_k, 1), vectors * target.lanes)
    blocking = Blocking(rows, vectors, block_k, block_n, tile.unroll(target), False)
    return Product(_factors(target, config.keys, fixed_keys(config), depth), blocking, schedule.queries, ANY_ROWS)


def _mixing(config: Attention, target: Target, schedule: AttentionSchedule, prefetches: bool) -> Product:
    """P·V."""
    rows, vectors, width = schedule.mixing_rows, schedule.mixing_vectors, fixed_size(config.width)
    block_n = round_up(width or USUAL_HEAD, vectors * target.lanes)
    blocking = Blocking(rows, vectors, max(schedule.block // block_n, 32), block_n, tile.unroll(target), prefetches)
    return Product(_factors(target, config.values, width, None), blocking, schedule.queries, ANY_ROWS)


def _read_ahead(start: Value, offset: Int, size: int) -> None:
    """For a reader that is now at these bytes of a long array. Memory serves several pages at once the quickest."""
    group = PAGES * PAGE // CACHE_LINE
    for line in (offset // CACHE_LINE + i for i in range(ceil_div(size, CACHE_LINE))):
        lines = (line // group + 1) * group + line % group // PAGES
        prefetch(start + (lines * CACHE_LINE + line % PAGES * PAGE), 2)


def _panel_columns(panels: Panels, count: Int, product: Product) -> Iterator[Columns]:
    lanes = panels.format.arithmetic.lanes
    return column_tiles(panels.pointer.f, 0, count, product.factors.n, panels.format.width // lanes, lanes)


def _clear_last_tile(panels: Panels, count: Int, product: Product) -> None:
    """The last tile reads whole panels beyond `count` columns. Scratch may hold subnormals there, which are slow."""
    f, lanes = panels.pointer.f, panels.format.arithmetic.lanes
    end = panels.format.size(panels.k, round_up(count, product.blocking.vectors * lanes))
    for offset in f.loop(panels.format.size(panels.k, count), end, 4 * lanes):
        View(panels.pointer + offset, F32).store(f.const(0, F32, lanes))


class _Streamed(InPlace):
    """Dense weights that come from beyond the caches, for a tile of few rows that is their only reader."""

    def just_ahead(self, columns: Columns, block: Block, step: int) -> Prefetcher:
        matrix = self.matrix(0)

        def fetch(row: Int) -> None:
            offset = 4 * ((block.first + row) * matrix.strides[0] + columns.first)
            _read_ahead(matrix.pointer, offset, 4 * columns.vectors * self.lanes)

        return fetch


class _UpTo(Evaluation):
    """Of a row of which only the first `keys` count."""

    keys: Int

    def extent(self, axis: int) -> Int:
        return self.keys if axis == self.nest.vector else super().extent(axis)


class Attend(Program[Attention, AttentionSchedule]):
    def __init__(self, config: Attention, target: Target, schedule: AttentionSchedule) -> None:
        super().__init__(config, target, schedule)
        self.width = width(config, target, schedule.registers)
        self.scoring = _scoring(config, target, schedule)
        self.packs_values = (config.values.rows, config.values.columns, config.values.dtype) != (config.width, 1, "f32")
        self.mixing = _mixing(config, target, schedule, prefetches=not self.packs_values)
        self.unit = math.lcm(self.scoring.blocking.rows, self.mixing.blocking.rows)  # whole tiles for both products
        # A last factor that holds for the whole row, as a softmax's does, is applied to the shorter row of the result.
        self.weight, self.factor = config.formula.root, None
        factors = self.weight.operands if isinstance(self.weight, Apply) and self.weight.function == "mul" else ()
        for weight, factor in zip(factors, reversed(factors), strict=True):
            if config.vector in weight.axes - factor.axes:
                self.weight, self.factor = weight, factor
        self.kept = kept_terms(config, self.weight)
        # Weights that the last reduction computes go straight to the place of their scores.
        self.in_place = self.factor is not None and self.kept.get(self.weight) == len(passes(config, self.weight)) - 2
        self.has_dense_keys = (config.keys.rows, config.keys.columns) == (1, config.depth)
        self.last_key = config.last_key if fixed_keys(config) is None else None
        self.row_program = config
        if self.last_key is not None:  # its loops over the keys end at a number that is known only at run time
            extents = tuple("seen" if axis in config.row else extent for axis, extent in enumerate(config.extents))
            self.row_program = config.model_copy(update={"extents": extents})

    def _lengths(self, args: Arguments) -> tuple[Int, Int]:
        config = self.config
        return args.evaluate(config.extents[config.parallel[-1]]), args.evaluate(config.extents[config.row[0]])

    def _pitch(self, keys: Int) -> Int:
        """Of the scores, in elements."""
        lanes = self.target.lanes
        widest = max(self.width, self.scoring.blocking.vectors * lanes)
        return spread_over_sets(4 * (round_up(keys, lanes) + widest)) // 4

    def _sums_pitch(self, args: Arguments) -> Int:
        return round_up(args.evaluate(self.config.width), self.mixing.blocking.vectors * self.target.lanes)

    def _block(self, args: Arguments) -> Int:
        """The queries whose scores stay in L2."""
        queries, keys = self._lengths(args)
        fitting = minimum(self.schedule.scores // (4 * self._pitch(keys)), self.schedule.queries)
        return minimum(maximum(fitting // self.unit, 1), ceil_div(maximum(queries, 1), self.unit)) * self.unit

    def _scratches(self, args: Arguments) -> Scratches:
        config, keys, block = self.config, self._lengths(args)[1], self._block(args)
        columns = round_up(keys, self.scoring.blocking.vectors * self.target.lanes)
        sizes = [
            self.scoring.format.size(args.evaluate(config.depth), columns),
            self.mixing.format.size(keys, self._sums_pitch(args)) if self.packs_values else 0,
            4 * block * self._pitch(keys),
            4 * block * self._sums_pitch(args),
            4 * block,
            len(self.kept) * row_bytes(args, config, self.width),
            max(self.scoring.scratch_bytes, self.mixing.scratch_bytes),
        ]
        offsets: list[Int] = [0]
        for each in sizes:
            offsets.append(offsets[-1] + round_up(each, 64))
        return Scratches(*offsets)

    def plan(self, args: Arguments) -> Plan:
        config, (queries, keys) = self.config, self._lengths(args)
        products = self.scoring.cycles(queries, keys, args.evaluate(config.depth))
        products += self.mixing.cycles(queries, args.evaluate(config.width), keys)
        work = count(args, config, config.parallel[:-1]) * products + cycles(args, config, self.target.lanes)
        return Plan(work, thread_bytes=self._scratches(args).end)

    def _counts(self, args: Arguments) -> list[Int]:
        batch = (args.evaluate(self.config.extents[axis]) for axis in self.config.parallel[:-1])
        return [*batch, ceil_div(self._lengths(args)[0], self._block(args))]

    def tasks(self, args: Arguments, phase: Value) -> Int:
        total: Int = 1
        for each in self._counts(args):
            total *= each
        return total

    def _matrix(self, args: Arguments, name: str, entry: Sequence[Int]) -> View:
        layout: Strided = getattr(self.config, name)
        strides = tuple(args.evaluate(stride) for stride in (*layout.batch, layout.rows, layout.columns))
        return View(args.pointer(name), DTYPES[layout.dtype], strides)[entry]

    def _panels(self, args: Arguments, local: Value) -> tuple[Panels, Panels]:
        parts = self._scratches(args)
        keys = Panels(self.scoring.format, local + parts.keys, args.evaluate(self.config.depth))
        return keys, Panels(self.mixing.format, local + parts.values, self._lengths(args)[1])

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f, config, queries, block = args.f, self.config, self._lengths(args)[0], self._block(args)
        for (*entry, first), blocks in runs(begin, end, self._counts(args)):
            start, stop = first * block, minimum((first + blocks) * block, queries)
            most, live = self._keys_seen(args, entry, start, stop - start), self._live_values(args, entry)
            args.call(self._pack_keys, self._matrix(args, "keys", entry).pointer, most, local)
            values = self._matrix(args, "values", entry).pointer
            if self.packs_values:
                args.call(self._pack_values, values, minimum(most, live), local)
            for top in f.loop(start, stop, block):
                rows = minimum(queries - top, block)
                keys = self._keys_seen(args, entry, top, rows)
                args.call(self._score, self._matrix(args, "queries", entry).at(top).pointer, rows, keys, local)
                args.call(self._weigh, top, rows, keys, local, *entry)
                args.call(self._mix, values, rows, minimum(keys, live), local)
                parts, dst = self._scratches(args), self._matrix(args, "dst", entry).at(top)
                sums = View(local + parts.sums, F32, (self._sums_pitch(args), 1))
                factors = View(local + parts.factors, F32)
                for i in f.loop(rows):
                    factor = factors.get(i)
                    for j, length in f.pieces(0, args.evaluate(config.width), self.target.lanes):
                        dst.at(i, j).store(sums.at(i, j).load(self.target.lanes) * factor, length)

    def _keys_seen(self, args: Arguments, entry: Sequence[Int], top: Int, rows: Int) -> Int:
        """How many a block of queries needs. That is at least one, so that a row with none still gets its NaN."""
        if self.last_key is None:
            return self._lengths(args)[1]
        last, evaluation = args.f.var(0), Evaluation(args, self.config, self.width, {})
        for row in args.f.loop(top, top + rows):
            point = Point(dict(zip(self.config.parallel, (*entry, row), strict=True)))
            last.value = maximum(last.value, evaluation.value(self.last_key.root, point))
        return minimum(last.value, self._lengths(args)[1] - 1) + 1

    def _seen(self, args: Arguments, keys: Value) -> Int:
        return self._lengths(args)[1] if self.last_key is None else keys

    def _live_values(self, args: Arguments, entry: Sequence[Int]) -> Int:
        if self.config.live_values is None:
            return self._lengths(args)[1]
        point = Point(dict(zip(self.config.parallel, entry, strict=False)))
        return maximum(Evaluation(args, self.config, self.width, {}).value(self.config.live_values.root, point), 0)

    def _mixed(self, args: Arguments, count: Value) -> Int:
        """The number of values that take part, as a plain int if it is always all of them."""
        return self._seen(args, count) if self.config.live_values is None else count

    def _original(self, args: Arguments, layout: Strided, pointer: Value) -> Original:
        view = View(pointer, DTYPES[layout.dtype], (args.evaluate(layout.rows), args.evaluate(layout.columns)))
        return Original(view, along_k=known(view.strides[0], 1))

    def _pack_keys(self, args: Arguments, pointer: Value, seen: Value, local: Value) -> None:
        length, depth, keys = self._seen(args, seen), args.evaluate(self.config.depth), self._panels(args, local)[0]
        original, step = self._original(args, self.config.keys, pointer), PAGES * CACHE_LINE
        key_bytes = depth * original.view.dtype.bytes
        for columns in _panel_columns(keys, length, self.scoring):
            for offset in args.f.loop(0, keys.format.width * key_bytes, step) if self.has_dense_keys else ():
                _read_ahead(pointer, columns.first * key_bytes + offset, step)
            pack(keys, columns, 0, depth, original, 0, columns.first)
        _clear_last_tile(keys, length, self.scoring)

    def _pack_values(self, args: Arguments, pointer: Value, count: Value, local: Value) -> None:
        length, values = args.evaluate(self.config.width), self._panels(args, local)[1]
        original = self._original(args, self.config.values, pointer)
        for columns in _panel_columns(values, length, self.mixing):
            pack(values, columns, 0, self._mixed(args, count), original, 0, columns.first)
        if self.mixing.factors.n is None:
            _clear_last_tile(values, length, self.mixing)

    def _scores(self, args: Arguments, local: Value) -> View:
        return View(local + self._scratches(args).scores, F32, (self._pitch(self._lengths(args)[1]), 1))

    def _score(self, args: Arguments, pointer: Value, rows: Value, seen: Value, local: Value) -> None:
        config, product, keys = self.config, self.scoring, self._seen(args, seen)
        view = View(pointer, F32, (args.evaluate(config.queries.rows), args.evaluate(config.queries.columns)))
        queries, panels = Matrix(view, product.cut(None)), self._panels(args, local)[0]
        scores, widened = Scratch(self._scores(args, local)), local + self._scratches(args).widened
        for left in args.f.loop(0, keys, product.blocking.block_n):
            region = Region(0, rows, left, minimum(left + product.blocking.block_n, keys))
            product.multiply(queries, panels, region, scores, args.evaluate(config.depth), scratch=widened)

    def _weigh(self, args: Arguments, top: Value, rows: Value, seen: Value, local: Value, *entry: Value) -> None:
        """Scores become weights, in place."""
        f, config, parts = args.f, self.config, self._scratches(args)
        factors, scores, keys = View(local + parts.factors, F32), self._scores(args, local), self._seen(args, seen)
        kept = row_views(args, config, self.width, self.kept, local + parts.rows)
        following = self._following(args, entry)
        for i in f.loop(rows):
            factors.set(i, 1.0)
            for _ in f.when(keys <= FEW_KEYS):
                for matrix, column in following:
                    prefetch(matrix.at(top + i, column).pointer, 2)
            places = kept | {self.weight: scores[i]} if self.in_place else kept
            evaluation = _UpTo(args, self.row_program, self.width, places, scores[i])
            evaluation.keys, point = keys, Point(dict(zip(config.parallel, (*entry, top + i), strict=True)))
            for _ in f.when(keys > 0):
                for term in row_reductions(config):  # in this order, as the last may overwrite the scores
                    evaluation.value(term, point)
                if self.factor is not None:
                    factors.set(i, evaluation.value(self.factor, point))
                for inner in () if self.in_place else evaluation.loops(point, config.row, self.weight):
                    weights = evaluation.value(self.weight, inner).splat(inner.lanes)
                    scores.at(i, inner.counters[config.row[0]]).store(weights)

    def _following(self, args: Arguments, entry: Sequence[Value]) -> list[tuple[View, int]]:
        """The next entry's matrices, each with the columns at which its lines begin."""
        lines = []
        for name in ("queries", "keys", "values", "dst") if entry else ():
            matrix = self._matrix(args, name, [*entry[:-1], entry[-1] + 1])
            length = fixed_size(self.config.depth if name in ("queries", "keys") else self.config.width)
            columns = range(0, length or 0, CACHE_LINE // 4)
            lines += [(matrix.T if name == "keys" else matrix, column) for column in columns]
        return lines

    def _mix(self, args: Arguments, pointer: Value, rows: Value, count: Value, local: Value) -> None:
        product, length = self.mixing, args.evaluate(self.config.width)
        dense = View(pointer, F32, (length, 1))
        values = self._panels(args, local)[1] if self.packs_values else _Streamed(lambda _: dense, self.target.lanes)
        sums = Scratch(View(local + self._scratches(args).sums, F32, (self._sums_pitch(args), 1)))
        weights = Matrix(self._scores(args, local), product.cut(None))
        widened = local + self._scratches(args).widened
        most = fixed_size(self.config.width) or product.blocking.block_n  # the columns for which `widened` has room
        for left in args.f.loop(0, length, most):
            region = Region(0, rows, left, minimum(left + most, length))
            product.multiply(weights, values, region, sums, self._mixed(args, count), scratch=widened)
