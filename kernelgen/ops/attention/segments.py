"""A decoder's attention for many queries. It gives each row the bits that `AttendFew` would.

P·V sums each segment of keys from zero, and then adds up the segments in order. Keys and values of f16 or s8 are
widened as they are packed, once for all of a thread's queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.dtypes import F32
from kernelgen.hardware.targets import Target
from kernelgen.lang import CACHE_LINE, Int, Value, View, maximum, minimum, round_up, widen
from kernelgen.ops.attention.access import clear_last_tile, padded, panel_columns
from kernelgen.ops.attention.base import stored_types
from kernelgen.ops.attention.floats import Attend, Takes
from kernelgen.ops.attention.heads import HeadSizes
from kernelgen.ops.product import Columns, InPlace, Matrix, Original, Panels, Product, Region, RowTile, Sink, pack
from kernelgen.ops.product.accumulators import Tile
from kernelgen.ops.program import Arguments
from kernelgen.ops.stages import Crop, Interval
from kernelgen.schedules.attention import FEWEST_IN_BLOCK, SEGMENT, AttentionSchedule


@dataclass(frozen=True)
class _Added(Sink):
    """Adds the finished sums to totals."""

    totals: View

    def from_registers(self, rows: RowTile, columns: Columns, sums: Tile) -> None:
        for i, row in enumerate(sums):
            for v, x in enumerate(row):
                total = self.totals.at(rows.row(i), columns.first + v * x.lanes)
                total.store(total.load(x.lanes) + x)


def _widen_rows(source: View, rows: Int, columns: int, dst: View) -> None:
    f = dst.pointer.f
    lanes = f.target.lanes
    for row in f.loop(rows):
        for start, count in f.pieces(0, columns, lanes):
            dst.at(row, start).store(widen(source.at(row, start).load(lanes, count)))


class AttendInSegments(Attend):
    def __init__(
        self, config: AttentionConfig, target: Target, schedule: AttentionSchedule, takes: Takes = lambda _: True
    ) -> None:
        """The chain and its products are those of a config with f32 in the place of each stored element."""
        self._sizes = HeadSizes.of(config)
        widened = {name: getattr(config, name).model_copy(update={"dtype": "f32"}) for name in ("keys", "values")}
        sizes = {"depth": self._sizes.depth, "width": self._sizes.width}
        super().__init__(config.model_copy(update=widened | sizes), target, schedule, takes)
        self.stored = stored_types(config)
        self.packs_values = self.packs_values or self.stored["values"] != F32
        self.mixing = replace(self.mixing, blocking=replace(self.mixing.blocking, block_k=SEGMENT, prefetch=False))

    def _score_budget(self, args: Arguments) -> Int:
        return maximum(self.schedule.scores, FEWEST_IN_BLOCK * 4 * self._pitch(self.extents(args)[-1]))

    def _staged_bytes(self, product: Product, rows: Int, k: Int) -> Int:
        """Q·Kᵀ has room for its queries, and P·V for the totals of a block."""
        if product is self.scoring:
            return self._sizes.staged_bytes(rows)
        return self._sums_bytes(max(self.schedule.queries, self.grain))

    def _sums_bytes(self, rows: Int) -> Int:
        return round_up(4 * rows * padded(self.mixing, self._sizes.width), CACHE_LINE)

    def _pack_keys(self, panels: Panels, original: Original, left: Int, right: Int) -> None:
        if original.view.dtype == F32:
            super()._pack_keys(panels, original, left, right)
            return
        pitch = round_up(self._sizes.depth, self.target.lanes)
        room = View(panels.pointer.f.stack(4 * pitch * panels.format.width), F32, (pitch, 1))
        for columns in panel_columns(panels, left, right, self.scoring):
            _widen_rows(original.view.T.at(columns.first), columns.count, self._sizes.depth, room)
            pack(panels, columns, 0, panels.k, Original(room.T, along_k=True))
        clear_last_tile(panels, right - panels.left, self.scoring)

    def _pack_values(self, args: Arguments, scratch: Value, result: Crop) -> None:
        """The values become dense rows of f32."""
        *batch, keys = result.region
        source = self._matrix(args, "values", batch).at(keys.start)
        _widen_rows(source, keys.length, self._sizes.width, self._dense_values(result).at(keys.start))

    def _dense_values(self, packed: Crop) -> View:
        return View(packed.pointer, F32, (round_up(self._sizes.width, self.target.lanes), 1))

    def _query_rows(self, args: Arguments, scratch: Value, batch: Sequence[Interval], queries: Interval) -> View:
        rows = super()._query_rows(args, scratch, batch, queries)
        if not self._sizes.has_coded_keys:
            return rows
        staged = self._sizes.staged(scratch)
        for row in args.f.loop(queries.length):
            self._sizes.stage(rows[row], staged[row])
        return staged

    def _score(self, args: Arguments, scratch: Value, result: Crop, packed_keys: Crop) -> None:
        super()._score(args, scratch, result, packed_keys)
        *batch, queries, keys = result.region
        cache = self._matrix(args, "keys", batch).T
        staged = self._sizes.staged(scratch)
        self._sizes.scale_scores(self._score_rows(result), queries.length, staged, cache, keys.start, keys.stop)

    def _mix(
        self, args: Arguments, scratch: Value, result: Crop, weights: Crop, factors: Crop, packed: Crop | None = None
    ) -> None:
        """All of a block's queries pass a segment of values before the next one is read."""
        f, lanes, width = args.f, self.target.lanes, self._sizes.width
        *batch, queries, visible = result.region
        *_, live = self._live_values(args, (*batch, visible))
        cache = self._matrix(args, "values", batch)
        values = self._dense_values(packed) if packed else cache
        rows = self._score_rows(weights)
        self._sizes.scale_weights(rows, queries.length, cache, live.start, live.stop)

        totals = View(scratch, F32, (padded(self.mixing, width), 1))
        sink = _Added(replace(totals, pointer=scratch + self._sums_bytes(result.capacity[-2])), totals)
        for offset in f.loop(0, queries.length * totals.strides[0], lanes):
            totals.at(0, offset).store(f.const(0, F32, lanes))
        for segment in f.loop(live.start - live.start % SEGMENT, live.stop, SEGMENT):
            for top, count, keys in self._grains(args, result.region, self._cutting_grain):
                first = maximum(segment, keys.start)
                length = minimum(minimum(segment + SEGMENT, keys.stop) - first, SEGMENT)
                for _ in f.when(length > 0):
                    region = Region(top, top + count, 0, width)
                    dense = InPlace(lambda _: values, lanes)
                    self.mixing.multiply(Matrix(rows, self._cut), dense, region, sink, length, first=first)
        dst = self._matrix(args, "dst", batch).at(queries.start)
        for row in f.loop(queries.length):
            self._sizes.finish(totals[row], View(factors.pointer, F32).get(row), dst[row])
