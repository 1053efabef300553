"""Attention whose two products round their operands.

The keys and the values are packed as a layer's weights would be, each with a balance in front of its panels: the keys
have a factor for each feature, and the values one for each key. Queries and softmax weights are staged as rows.
"""

import math
from dataclasses import replace
from functools import partial

from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Int, Value, View, minimum, round_up
from kernelgen.lang.tiles import borrowed
from kernelgen.ops.attention.access import clear_last_tile, padded, panel_columns
from kernelgen.ops.attention.floats import Attend, Takes
from kernelgen.ops.product import Matrix, Original, Panels, Product, Region, Scratch, Staging, find_balance, pack
from kernelgen.ops.program import Arguments
from kernelgen.ops.stages import Box, Crop, Interval, Stage
from kernelgen.schedules.arithmetic import Arithmetic
from kernelgen.schedules.attention import AttentionSchedule, rounded_products


def _balance_bytes(k: Int) -> Int:
    return round_up(4 * k, CACHE_LINE)


def _packed(product: Product, pointer: Value, k: Int) -> tuple[Panels, View | None]:
    """The panels that lie at `pointer`, with room for `k` rows, and their balance."""
    return Panels(product.format, pointer + _balance_bytes(k), k), View(
        pointer, F32
    ) if product.factors.balances else None


class AttendRounded(Attend):
    def __init__(
        self, config: AttentionConfig, target: Target, schedule: AttentionSchedule, takes: Takes, arithmetic: Arithmetic
    ) -> None:
        super().__init__(config, target, schedule, takes)
        scoring, mixing = rounded_products(config, target, schedule, arithmetic)
        self.scoring = replace(self.scoring, factors=scoring[0], blocking=scoring[1])
        self.mixing = replace(self.mixing, factors=mixing[0], blocking=mixing[1])
        self.packs_values = True
        self.first_key = None  # the values' scales and balance count from key 0
        self.grain = math.lcm(self.scoring.blocking.rows, self.mixing.blocking.rows)
        self.depth = self.scoring.factors.k or 0
        self.width = self.mixing.factors.n or 0

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        with borrowed(args.f, self.scoring.on_amx):
            super().run(args, phase, begin, end, shared, local)

    def _operand_stages(self, args: Arguments) -> tuple[Stage, Stage]:
        keys, values = super()._operand_stages(args)
        return (
            replace(
                keys,
                compute=self._round_keys,
                result_bytes=lambda room: _balance_bytes(self.depth) + keys.result_bytes(room),
            ),
            replace(
                values,
                trim=partial(self._whole_sections, args),
                result_bytes=lambda room: _balance_bytes(room[-1]) + values.result_bytes(room),
            ),
        )

    def _staged_bytes(self, product: Product, rows: Int, k: Int) -> Int:
        return rows * Staging(product.factors).row_bytes(k)

    def _all_keys(self, args: Arguments, region: Box) -> Int:
        """The number of an entry's live keys, whatever a thread's queries can see of them."""
        batch = region[: len(self.config.parallel) - 1]
        _, keys = self._own_extents(args, [axis.start for axis in batch])
        return self._live_values(args, (*batch, Interval(0, keys)))[-1].length

    def _whole_sections(self, args: Arguments, region: Box) -> Box:
        """Values share their scales with the rest of a section, which must not end where a thread's queries do."""
        *batch, keys = region
        section = self.mixing.factors.section or self.mixing.factors.step
        return (*batch, Interval(0, minimum(round_up(keys.length, section), self._all_keys(args, region))))

    def _round_keys(self, args: Arguments, scratch: Value, result: Crop) -> None:
        *batch, _, keys = result.region
        original = self._original(args, "keys", batch)
        panels, balance = _packed(self.scoring, result.pointer, self.depth)
        if balance:
            find_balance(original.view, self.depth, self._all_keys(args, result.region), balance, self.target.lanes)
        self._fill(self.scoring, panels, replace(original, balance=balance), self.depth, keys.length)

    def _pack_values(self, args: Arguments, scratch: Value, result: Crop) -> None:
        *batch, keys = result.region
        original = self._original(args, "values", batch)
        panels, balance = _packed(self.mixing, result.pointer, result.capacity[-1])
        if balance:
            find_balance(original.view, keys.length, self.width, balance, self.target.lanes)
        self._fill(self.mixing, panels, replace(original, balance=balance), keys.length, self.width)

    def _fill(self, product: Product, panels: Panels, original: Original, k: Int, n: Int) -> None:
        for columns in panel_columns(panels, 0, n, product):
            pack(panels, columns, 0, k, original, 0, columns.first)
        clear_last_tile(panels, n, product)

    def _staged(self, product: Product, src: View, rows: Int, k: Int, balance: View | None, scratch: Value) -> Matrix:
        staging = Staging(product.factors)
        staged = staging.rows(scratch, k)
        staging.stage(src, staged, rows, k, balance=balance)
        return Matrix(staged, product.cut(None) if product.on_amx else self._cut, staging.notes(k).offset)

    def _score(self, args: Arguments, scratch: Value, result: Crop, packed_keys: Crop) -> None:
        *batch, queries, keys = result.region
        panels, balance = _packed(self.scoring, packed_keys.pointer, self.depth)
        src = self._matrix(args, "queries", batch).at(queries.start)
        rows = self._staged(self.scoring, src, queries.length, self.depth, balance, scratch)
        step = self.scoring.blocking.block_n
        for left in args.f.loop(0, keys.length, step):
            region = Region(0, queries.length, left, minimum(left + step, keys.length))
            self.scoring.multiply(rows, panels, region, Scratch(self._score_rows(result)), self.depth)

    def _mix(
        self, args: Arguments, scratch: Value, result: Crop, weights: Crop, factors: Crop, packed: Crop | None = None
    ) -> None:
        """A grain at a time is staged and multiplied, so its rows stay in L1."""
        assert packed
        *batch, queries, _ = result.region
        panels, balance = _packed(self.mixing, packed.pointer, packed.capacity[-1])
        sums = View(scratch, F32, (padded(self.mixing, self.width), 1))
        staged = scratch + round_up(4 * result.capacity[-2] * sums.strides[0], CACHE_LINE)
        for top, count, keys in self._grains(args, result.region, self.grain):
            rows = self._staged(self.mixing, self._score_rows(weights).at(top), count, keys.length, balance, staged)
            sink = self._sink(args, sums, View(factors.pointer, F32).at(top), batch, queries.start + top)
            self.mixing.multiply(rows, panels, Region(0, count, 0, self.width), sink, keys.length)
