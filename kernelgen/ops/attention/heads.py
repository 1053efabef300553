"""The arithmetic around a decoder's two products, which both of its programs must do alike to give the same bits."""

from dataclasses import dataclass
from typing import Self

from kernelgen.config.steps import AttentionConfig
from kernelgen.hardware.dtypes import F32
from kernelgen.lang import Int, Value, View
from kernelgen.ops.attention.codes import round_query, scales_of, transformed
from kernelgen_client.contract.caches import code_count


@dataclass(frozen=True)
class HeadSizes:
    query: int
    result: int
    has_coded_keys: bool
    has_coded_values: bool

    @classmethod
    def of(cls, config: AttentionConfig) -> Self:
        assert isinstance(config.depth, int) and isinstance(config.width, int)
        return cls(config.depth, config.width, config.keys.dtype == "s8", config.values.dtype == "s8")

    @property
    def depth(self) -> int:
        """The elements of a key as it is stored."""
        return code_count(self.query) if self.has_coded_keys else self.query

    @property
    def width(self) -> int:
        """The elements of a value as it is stored."""
        return code_count(self.result) if self.has_coded_values else self.result

    def staged_bytes(self, rows: Int) -> Int:
        return rows * 4 * (self.depth + 16)

    def staged(self, pointer: Value) -> View:
        """Rows for queries. Those for coded keys have their step after them."""
        return View(pointer, F32, (self.depth + 16, 1))

    def stage(self, query: View, row: View) -> None:
        """Writes a query to a staged row. For coded keys that may be a view of s16."""
        lanes = row.pointer.f.target.lanes
        if self.has_coded_keys:
            View(row.pointer, F32).set(self.depth, round_query(query, self.query, row))
            return
        for start, count in row.pointer.f.pieces(0, self.query, lanes):
            row.at(start).store(query.at(start).load(lanes, count))

    def scale_scores(self, scores: View, rows: Int, staged: View, keys: View, first: Int, stop: Int) -> None:
        """Turns products with these keys' codes into scores. `first` begins a vector."""
        f = scores.pointer.f
        lanes = f.target.lanes
        for key, count in f.pieces(first, stop, lanes) if self.has_coded_keys else ():
            scales = scales_of(keys, self.query).at(key).load(lanes, count)
            for row in f.loop(rows):
                scores.at(row, key).store(scores.at(row, key).load(lanes) * scales * staged.get(row, self.depth))

    def scale_weights(self, weights: View, rows: Int, values: View, first: Int, stop: Int) -> None:
        """Turns weights of these values into those of their codes. `first` begins a vector."""
        f = weights.pointer.f
        lanes = f.target.lanes
        for key, count in f.pieces(first, stop, lanes) if self.has_coded_values else ():
            scales = scales_of(values, self.result).at(key).load(lanes, count)
            for row in f.loop(rows):
                weights.at(row, key).store(weights.at(row, key).load(lanes) * scales)

    def finish(self, totals: View, factor: Value, dst: View) -> None:
        """Writes a row of the result."""
        f = dst.pointer.f
        lanes = f.target.lanes
        if self.has_coded_values:
            for i, x in enumerate(transformed(totals, self.width, self.result)):
                dst.at(i * lanes).store(x * factor, self.result - i * lanes)
            return
        for start, count in f.pieces(0, self.result, lanes):
            dst.at(start).store(totals.at(start).load(lanes) * factor, count)
