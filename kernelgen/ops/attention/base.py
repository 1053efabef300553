"""What attention's programs share: where an entry's operands lie, and which of its keys count."""

from abc import ABC
from collections.abc import Sequence

from kernelgen.config.steps import AttentionConfig, Strided
from kernelgen.hardware.dtypes import DTYPES, F32, DType
from kernelgen.hardware.targets import Target
from kernelgen.ir.formulas import Formula
from kernelgen.lang import Int, Value, View, maximum, minimum
from kernelgen.ops.evaluator import Point
from kernelgen.ops.nest.evaluation import Evaluation
from kernelgen.ops.program import Arguments, CpuOp
from kernelgen.ops.stages import Box, Interval, Lengths
from kernelgen.schedules.attention import AttentionSchedule, fixed_keys


def stored_types(config: AttentionConfig) -> dict[str, DType]:
    return {"keys": DTYPES[config.keys.dtype], "values": DTYPES[config.values.dtype]}


class AttentionOp(CpuOp[AttentionConfig, AttentionSchedule], ABC):
    key_unit: int  # the first key that is computed is a multiple of this

    def __init__(self, config: AttentionConfig, target: Target, schedule: AttentionSchedule) -> None:
        super().__init__(config, target, schedule)
        self.stored = stored_types(config)
        may_skip = fixed_keys(config) is None
        self.first_key = config.first_key if may_skip else None
        self.last_key = config.last_key if may_skip else None

    def extents(self, args: Arguments) -> Lengths:
        return tuple(args.evaluate(self.config.extents[axis]) for axis in (*self.config.parallel, *self.config.row))

    def _evaluation(self, args: Arguments) -> Evaluation:
        return Evaluation(args, self.config, self.target.lanes, {})

    def _point(self, batch: Sequence[Interval], *query: Int) -> Point:
        return Point(dict(zip(self.config.parallel, (*(axis.start for axis in batch), *query), strict=False)))

    def _for_entry(self, args: Arguments, formula: Formula, batch: Sequence[Interval]) -> Value:
        return self._evaluation(args).value(formula.root, self._point(batch))

    def _own_extents(self, args: Arguments, entry: Sequence[Int]) -> Lengths:
        """Returns the numbers of an entry's queries and keys."""
        batch = [Interval(index, 1) for index in entry]
        return tuple(
            minimum(maximum(self._for_entry(args, rows.count, batch), 0), extent) if rows else extent
            for rows, extent in zip(
                (self.config.query_rows, self.config.key_rows), self.extents(args)[-2:], strict=True
            )
        )

    def _visible_keys(self, args: Arguments, region: Box) -> Box:
        """Drops the keys that a causal mask or a sliding window hides from all these queries.

        One stays, so that an empty row gets its NaN.
        """
        *batch, queries, keys = region
        first, stop = keys.start, keys.stop
        if self.last_key:
            last = args.f.var(0)
            for query in args.f.loop(queries.start, queries.stop):
                last.value = maximum(last.value, self._for_query(args, self.last_key, batch, query))
            stop = minimum(last.value, stop - 1) + 1
        if self.first_key:
            lowest = args.f.var(stop - 1)
            for query in args.f.loop(queries.start, queries.stop):
                lowest.value = minimum(lowest.value, self._for_query(args, self.first_key, batch, query))
            first = maximum(lowest.value, 0) // self.key_unit * self.key_unit
        return (*batch, queries, Interval(first, stop - first))

    def _for_query(self, args: Arguments, formula: Formula, batch: Sequence[Interval], query: Int) -> Value:
        return self._evaluation(args).value(formula.root, self._point(batch, query))

    def _live_values(self, args: Arguments, region: Box) -> Box:
        """Drops the unused slots of a KV cache, whose values count as zeros and must not be read."""
        if self.config.live_values is None:
            return region
        *batch, keys = region
        live = self._for_entry(args, self.config.live_values, batch)
        return (*batch, Interval(keys.start, minimum(keys.length, maximum(live, keys.start) - keys.start)))

    def _matrix(self, args: Arguments, name: str, batch: Sequence[Interval]) -> View:
        """Returns an argument's matrix for the first entry of these."""
        layout: Strided = getattr(self.config, name)
        strides = tuple(args.stride(stride) for stride in (*layout.batch, layout.rows, layout.columns))
        matrix = View(args.pointer(name), self.stored.get(name, F32), strides)[[axis.start for axis in batch]]
        rows = self.config.key_rows if name in ("keys", "values") else self.config.query_rows
        first = self._for_entry(args, rows.first, batch) if rows else 0
        return matrix.at(0, first) if name == "keys" else matrix.at(first)
