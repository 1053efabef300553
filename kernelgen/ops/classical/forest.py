"""An ensemble of trees. A task is a tile of rows, or less in a small batch.

A tile's rows pass the top of each tree together, as the lanes of vectors, and walk the rest one by one. Fewer rows each
walk many trees at once, from the roots. Either way a row adds up its leaves in the order of the trees.
"""

from collections.abc import Callable, Iterator
from typing import Any

from kernelgen.config.steps import Trees
from kernelgen.hardware.dtypes import DTYPES, U32
from kernelgen.hardware.targets import Target
from kernelgen.lang import Int, Value, View, ceil_div, clamp, minimum, round_up, select
from kernelgen.ops.classical.walking import (
    MOST_WALKS,
    ForestTable,
    Walks,
    at_most,
    finish_walks,
    pass_crown,
    stage_row,
    stage_tile,
)
from kernelgen.ops.program import Arguments, CallPlan, CpuOp
from kernelgen_client.contract.forests import HeaderWord, TreeWord

_MOST_TILES = 32  # in a block. All of them pass a tree while it is in cache


class ForestProgram(CpuOp[Trees, Any]):
    def __init__(self, config: Trees, target: Target, schedule: Any) -> None:
        super().__init__(config, target, schedule)
        self._dtype = DTYPES[config.dtype]
        self._word = DTYPES[f"s{self._dtype.bits}"]
        self._lanes = target.lanes * 32 // self._dtype.bits
        self._tile = min(64, self._lanes * target.registers // 2)
        self._fewest = self._tile // 8  # rows that repay a tile
        self._leaf_lanes = min(self._lanes, 1 << (config.targets - 1).bit_length()) if config.has_rows else 1
        self._totals = round_up(config.targets, self._leaf_lanes)  # of a row, in scratch
        self._block_bytes = target.l2 // 4

    def _tile_bytes(self, columns: Int, tile: Int) -> Int:
        """A tile's totals, and then its keys."""
        return (self._totals + columns) * tile * self._dtype.bytes

    def _grain(self, args: Arguments) -> Int:
        """The rows of a task. A batch of less than two tiles is cut finer, so that threads can share it."""
        rows = args.size("rows")
        return select(rows < self._fewest, 1, select(rows < 2 * self._tile, self._tile // 2, self._tile))

    def plan(self, args: Arguments) -> CallPlan:
        rows, columns = args.size("rows"), args.size("columns")
        table = ForestTable.of(args)
        visits = at_most(table.words.get(HeaderWord.VISITS.value), table.last)
        for_block = self._block_bytes + self._tile_bytes(columns, self._tile)
        scratch = select(rows < self._fewest, self._tile_bytes(columns, 1), for_block)
        return CallPlan(rows * 2 * (visits + table.columns()), thread_bytes=scratch)

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return ceil_div(args.size("rows"), self._grain(args))

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        first = begin * self._grain(args)
        stop = minimum(end * self._grain(args), args.size("rows"))
        columns = ForestTable.of(args).columns()
        rest = (stop - first) % self._tile
        tiled = stop - select(rest < self._fewest, rest, 0)
        block = clamp(self._block_bytes // f.value(self._tile_bytes(columns, self._tile)), 1, _MOST_TILES) * self._tile
        for row in f.loop(first, tiled, block):
            args.call(self._block, row, minimum(tiled - row, block), columns, local)
        for row in f.loop(tiled, stop):
            args.call(self._row, row, columns, local)

    def _parts(self, scratch: Value, tile: int) -> tuple[View, View]:
        """A tile's totals by row and target, which lie as the leaves' weights come; and its keys by column and row."""
        totals = View(scratch, self._dtype, (self._totals, 1) if self.config.has_rows else (1, tile))
        return totals, View(scratch + self._tile_bytes(0, tile), self._word, (tile, 1))

    def _row(self, args: Arguments, row: Value, columns: Value, scratch: Value) -> None:
        f = args.f
        table = ForestTable.of(args)
        trees = table.trees()
        walks = Walks.on_stack(f, self._word)
        totals, keys = self._parts(scratch, 1)
        stage_row(args, keys, columns, row)
        self._clear(totals, 1)
        for first in f.loop(0, trees, MOST_WALKS):
            count = minimum(trees - first, MOST_WALKS)
            for tree in f.loop(count):
                walks.places.set(tree, table.of_tree(first + tree, TreeWord.ROOT, table.last).to(U32))
                walks.slots.set(tree, f.value(tree).to(U32))
            args.call(finish_walks, walks, count, keys)
            self._add_leaves(args, totals, View(walks.results.pointer, self._word, (1, 1)), first, count, 1)
        self._write(args, totals, row, 1)

    def _block(self, args: Arguments, start: Value, rows: Value, columns: Value, scratch: Value) -> None:
        f = args.f
        tile = self._tile
        trees = ForestTable.of(args).trees()

        def parts(row: Int) -> tuple[View, View]:
            return self._parts(scratch + self._tile_bytes(columns, row), tile)

        for row in f.loop(0, rows, tile):
            totals, keys = parts(row)
            args.call(stage_tile, keys, columns, start + row, minimum(rows - row, tile))
            self._clear(totals, tile)
        for first in f.loop(0, trees, MOST_WALKS // tile):
            count = minimum(trees - first, MOST_WALKS // tile)
            for row in f.loop(0, rows, tile):
                args.call(self._pass_trees, *parts(row), first, count, minimum(rows - row, tile))
        for row in f.loop(0, rows, tile):
            self._write(args, parts(row)[0], start + row, minimum(rows - row, tile))

    def _pass_trees(self, args: Arguments, totals: View, keys: View, first: Value, count: Value, rows: Value) -> None:
        """Takes a tile through `count` trees."""
        f = args.f
        table = ForestTable.of(args)
        walks = Walks.on_stack(f, self._word)
        results = View(walks.results.pointer, self._word, (self._tile, 1))
        under_way = f.var(0)
        for tree in f.loop(count):
            exits = dict(zip(range(0, self._tile, self._lanes), pass_crown(table, first + tree, keys), strict=True))
            for row, each in exits.items():
                results.at(tree, row).store(each)
            for _ in f.when(table.of_tree(first + tree, TreeWord.IS_WHOLE, 1).eq(0)):
                for row, each in exits.items():
                    slots = f.const(range(row, row + self._lanes), U32) + f.value(tree * self._tile).to(U32)
                    walks.places.at(under_way.value + row).store(table.place(each))
                    walks.slots.at(under_way.value + row).store(slots)
                under_way.value += rows
        for _ in f.when(under_way.value > 0):
            args.call(finish_walks, walks, under_way.value, keys)
        self._add_leaves(args, totals, results, first, count, rows)

    def _clear(self, totals: View, tile: int) -> None:
        """A largest weight is NaN until there is one."""
        f = totals.pointer.f
        lanes = min(tile, self._lanes)
        nothing = f.const(float("nan") if self.config.takes_largest else 0, self._dtype, lanes)
        for start in f.loop(0, self._totals * tile, lanes):
            View(totals.pointer, self._dtype).at(start).store(nothing)

    def _add_leaves(self, args: Arguments, totals: View, results: View, first: Int, count: Int, rows: Int) -> None:
        """Adds the results of `count` trees, which are by tree and row."""
        f = args.f
        tile = results.strides[0]
        assert isinstance(tile, int)
        lanes = min(tile, self._lanes)
        weights = View(results.pointer, self._dtype, results.strides)
        if self.config.has_rows:
            leaves, last = args.view("leaves"), args.size("weights") - self._totals
            for row in f.loop(rows):
                for target in f.loop(0, self._totals, self._leaf_lanes):
                    for add in self._adding(totals.at(row, target), self._leaf_lanes):
                        for tree in f.loop(count):
                            add(leaves.at(at_most(results.get(tree, row), last) + target))
        elif self.config.targets == 1:
            for row in range(0, tile, lanes):
                for add in self._adding(totals.at(row), lanes):
                    for tree in f.loop(count):
                        add(weights.at(tree, row))
        else:
            table = ForestTable.of(args)
            for tree in f.loop(count):
                target = table.of_tree(first + tree, TreeWord.TARGET, self.config.targets - 1)
                for row in range(0, tile, lanes):
                    for add in self._adding(totals.at(row, target), lanes):
                        add(weights.at(tree, row))

    def _adding(self, totals: View, lanes: int) -> Iterator[Callable[[View], None]]:
        """The body gets a function that adds a vector of weights to these totals, which stay in a register."""
        place = View(totals.pointer, self._dtype)
        total = place.pointer.f.var(place.load(lanes))

        def add(weights: View) -> None:
            weight = weights.load(lanes)
            if self.config.takes_largest:
                total.value = select((weight > total.value) | total.value.is_nan(), weight, total.value)
            else:
                total.value += weight

        yield add
        place.store(total.value)

    def _write(self, args: Arguments, totals: View, first: Value, rows: Int) -> None:
        dst = args.view("dst").at(first)
        for row in args.f.loop(rows):
            for target in args.f.loop(self.config.targets):
                dst.set((row, target), totals.get(row, target))
