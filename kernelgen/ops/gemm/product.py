"""One register tile's product over a stretch of k, with the zero points and scales that change along it."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelgen.dtypes import F32, S32
from kernelgen.lang import (
    CACHE_LINE,
    Bool,
    Int,
    Value,
    View,
    fma,
    forget_memory,
    load,
    prefetch,
    round_up,
    store,
    widen,
)
from kernelgen.ops.gemm.panels import Format, Reader, Section
from kernelgen.ops.gemm.staging import Staging
from kernelgen.ops.tile import Accumulator, Tile


@dataclass(frozen=True)
class Panel:
    """Where the weights of one tile are, from some row of k on."""

    vectors: int
    packed: Value | None = None
    expanded: Value | None = None  # decoded ahead of time, without headers
    in_place: View | None = None
    count: Int = 0  # the columns that exist in place
    ahead: tuple[Value, Int] | None = None  # memory to prefetch meanwhile: its address, and the bytes for each step
    stream: int = 0  # or else how many bytes ahead of the weights to prefetch
    panels: int = 1  # a tile of few rows takes several panels of const weights at once

    @property
    def all_vectors(self) -> int:
        return self.vectors * self.panels


@dataclass(frozen=True)
class Product:
    form: Format
    staging: Staging
    k: Int
    unroll: int
    src_zero_point: Value | None
    weights_zero_point: Value | None  # if it is the tensor's

    def section(self, panel: Panel, start: Int) -> Section:
        assert panel.packed is not None
        pointer = panel.packed + self.form.bytes(start, panel.vectors)
        return Section(self.form, pointer, panel.vectors, self.weights_zero_point, panel.panels)

    def expanded_row(self, panel: Panel, k: Int) -> View:
        assert panel.expanded is not None
        arithmetic = self.form.arithmetic
        row = View(panel.expanded, arithmetic.b).at(k * (panel.vectors * arithmetic.lanes))
        return View(row.pointer, arithmetic.b, (arithmetic.lanes * arithmetic.depth, 1))

    def expand(self, panel: Panel, length: Int) -> None:
        """Decodes a panel once, for all the tiles that will pass it."""
        form = self.form
        assert panel.packed is not None
        f = panel.packed.f
        for start, rows in form.sections(f, length, form.section):
            read = self.section(panel, start).reader()
            for k in f.loop(0, round_up(rows, form.step), max(form.arithmetic.depth, min(form.step, 8))):
                for word in range(max(1, min(form.step, 8) // form.arithmetic.depth)):
                    row = self.expanded_row(panel, start + k + word * form.arithmetic.depth)
                    for vector in range(panel.vectors):
                        store(row[vector].pointer, read(k, word, vector))

    def accumulate(self, acc: Accumulator, src: Sequence[View], panel: Panel, first: Int, length: Int) -> None:
        """Adds the product over `length` elements of k from `first`."""
        form = self.form
        compensated = form.row_sums or "sum" in form.fields
        sectioned = compensated or (form.fields and panel.expanded is None)
        for start, rows in form.sections(acc.f, length, form.section) if sectioned else [(0, length)]:
            if compensated:
                corrections = self.corrections(src, self.section(panel, start), first + start)
                acc.write(
                    [[x + y for x, y in zip(*pair, strict=True)] for pair in zip(acc.read(), corrections, strict=True)]
                )
            self._multiply(acc, src, panel, self._reader(panel, start), first + start, start, 0, rows)

    def fold(self, src: Sequence[View], panel: Panel, first: Int, length: Int, totals: View, resume: Bool) -> None:
        """The same into f32 `totals` in memory, a span at a time."""
        form, f, lanes = self.form, totals.pointer.f, self.form.lanes
        cells = [[totals.at(i, v * lanes) for v in range(panel.all_vectors)] for i in range(len(src))]
        for resumed in f.branch(resume):
            for cell in () if resumed else (cell for row in cells for cell in row):
                cell.store(f.const(0, F32, lanes))
        for start, rows in form.sections(f, length, form.section):
            section, read = self.section(panel, start), self._reader(panel, start)
            for offset, count in form.sections(f, rows, form.span) if form.span < form.section else [(0, rows)]:
                acc, k = Accumulator(f, form.arithmetic, len(src), panel.all_vectors), first + start + offset
                if form.row_sums:
                    acc.write(self.corrections(src, section, k))
                self._multiply(acc, src, panel, read, first + start, start, offset, count)
                forget_memory(f)
                scales = [
                    widen(section.get("scale", v)) if "scale" in form.fields else 1 for v in range(panel.all_vectors)
                ]
                for row, sums, row_cells in zip(src, acc.read(), cells, strict=True):
                    step = self.staging.scale(row, self.k, k).get() if form.problem.src.quantize else f.value(1.0)
                    for x, scale, cell in zip(sums, scales, row_cells, strict=True):
                        cell.store(fma(x.to(F32), step * scale, cell.load(lanes)))

    def corrections(self, src: Sequence[View], section: Section, start: Int) -> Tile:
        """Σ(a − za)(b − zb) less Σab for one span, which is −zb Σa − za Σ(b − zb)."""
        form, vectors = self.form, range(section.vectors * section.panels)
        columns = [section.pointer.f.const(0, S32, form.lanes) for _ in vectors]
        if self.src_zero_point is not None:
            columns = [section.get("sum", v) * -self.src_zero_point for v in vectors]
        if not form.row_sums:
            return [columns for _ in src]
        zero_points = [section.zero_point(v) for v in vectors]
        sums = [self.staging.negated_sum(row, self.k, start).get() for row in src]
        return [[zero_points[v] * total + columns[v] for v in vectors] for total in sums]

    def _reader(self, panel: Panel, start: Int) -> Reader:
        arithmetic = self.form.arithmetic
        lanes, depth = arithmetic.lanes, arithmetic.depth
        if (weights := panel.in_place) is not None:
            return lambda k, _, v: weights.at(start + k, v * lanes).load(lanes, panel.count - v * lanes)
        if panel.expanded is not None:
            return lambda k, word, v: load(
                self.expanded_row(panel, start + k + word * depth)[v].pointer, arithmetic.b, lanes * depth, aligned=True
            )
        section = self.section(panel, start)
        self._read_ahead(panel, section.pointer, self.form.header_bytes(panel.vectors) if panel.stream else 0)
        return section.reader()

    def _read_ahead(self, panel: Panel, pointer: Value, size: Int) -> None:
        """Prefetches for the `size` bytes that are being read, in each of the tile's panels."""
        for index in range(panel.panels):
            for line in pointer.f.loop(0, size, CACHE_LINE, unroll=8):
                prefetch(pointer + (index * self.form.bytes(self.k) + panel.stream + line))

    def _multiply(
        self,
        acc: Accumulator,
        src: Sequence[View],
        panel: Panel,
        read: Reader,
        first: Int,
        start: Int,
        offset: Int,
        length: Int,
    ) -> None:
        """The innermost loop. The section begins at `first` in src and `start` in the panel; `offset` is within it."""
        form, f = self.form, acc.f
        words = form.words if panel.expanded is None else form.arithmetic.words
        step, rows = words * form.arithmetic.depth, [row.at(first + offset) for row in src]
        ahead = None if panel.ahead is None else f.var(panel.ahead[0] + (start + offset) // step * panel.ahead[1])
        for i in f.loop(0, round_up(length, form.step), step, unroll=self.unroll if acc.rows > 2 else 1):
            k = offset + i
            if ahead and panel.ahead:
                prefetch(ahead.value, 2)
                ahead.value += panel.ahead[1]
            elif panel.stream:
                self._read_ahead(panel, self.section(panel, start).address(k), form.row_bytes(step, panel.vectors))
            acc.add(rows, i, lambda word, vector, k=k: read(k, word, vector), words)  # type: ignore[misc]
