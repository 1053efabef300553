"""From rows to leaves, in a table that is laid out as `contract/forests.py` says.

The table is a weight, so it may hold anything. Every offset that is read from it is clamped, and a walk is cut
off at the greatest depth. So no content makes a walk leave the table, or go on for ever.
"""

from typing import NamedTuple

from kernelgen.hardware.dtypes import DTYPES, F32, S32, S64, U32, U64, DType
from kernelgen.lang import Function, Int, Value, View, concatenate, minimum, permute, prefetch, select
from kernelgen.ops.program import Arguments
from kernelgen_client.contract.forests import (
    EXITS,
    MARGIN,
    MOST_LEVELS,
    CrownWord,
    HeaderWord,
    NodeWord,
    TreeWord,
    missing_keys,
)

MOST_WALKS = 256  # that are under way at once. Each is one row in one tree
SIDE_BY_SIDE = 4  # walks in one turn of the loop
_ROOM = MOST_WALKS + SIDE_BY_SIDE
_GATHERED = 8  # elements of a vector that are loaded one by one


def at_most(word: Value, limit: Int) -> Value:
    """A word of the table as an s64 from 0 to the limit."""
    return minimum(word.to(U32).to(U64), word.f.value(limit).to(U64)).to(S64)


class ForestTable(NamedTuple):
    words: View
    last: Int  # the last offset at which a record or a crown may begin. It is also a mask
    column_mask: Int

    @classmethod
    def of(cls, args: Arguments) -> "ForestTable":
        return cls(args.view("table"), args.size("words") - MARGIN - 1, args.size("columns") - 1)

    def trees(self) -> Value:
        return at_most(self.words.get(HeaderWord.TREES.value), self.last // len(TreeWord))

    def columns(self) -> Value:
        return at_most(self.words.get(HeaderWord.COLUMNS.value), self.column_mask + 1)

    def of_tree(self, tree: Int, word: TreeWord, limit: Int) -> Value:
        return at_most(self.words.get(len(HeaderWord) + tree * len(TreeWord) + word.value), limit)

    def place(self, word: Value) -> Value:
        return word.to(U32) & word.f.value(self.last).to(U32)

    def column(self, word: Value) -> Value:
        return word.to(U32).to(S64) & self.column_mask


class Walks(NamedTuple):
    """The walks that have not reached a leaf. A walk's *slot* is its place among the results, by tree and row."""

    memory: Value  # one address serves the three arrays, as registers are short
    word: DType

    @classmethod
    def on_stack(cls, f: Function, word: DType) -> "Walks":
        return cls(f.stack(_ROOM * (8 + word.bytes)), word)

    @property
    def places(self) -> View:
        return View(self.memory, U32)

    @property
    def slots(self) -> View:
        return View(self.memory + 4 * _ROOM, U32)

    @property
    def results(self) -> View:
        return View(self.memory + 8 * _ROOM, self.word)


def _keys(x: Value, codes: Value) -> Value:
    """Words with the order of these floats. Both zeros are 0, and the columns' codes say what NaN is."""
    word = DTYPES[f"s{x.dtype.bits}"]
    bits = x.bitcast(word)
    magnitude = bits & word.high
    high, low = (x.f.const(key, word) for key in missing_keys(word.bits))
    return select(
        x.is_nan(), select((codes & 1).ne(0), low, high).splat(x.lanes), select(bits < 0, -magnitude, magnitude)
    )


def stage_tile(args: Arguments, keys: View, columns: Value, first: Value, rows: Value) -> None:
    """Fills a tile's keys, by column and row. The last of the rows also fills the room after it."""
    f = args.f
    src, features, last = args.view("src"), args.view("features"), args.size("width") - 1
    for row in f.loop(0, keys.strides[0], _GATHERED):
        sources = [src[first + minimum(row + lane, rows - 1)] for lane in range(_GATHERED)]
        keys.at(0, row).store(f.const(keys.dtype.high, keys.dtype, _GATHERED))
        for column in f.loop(1, columns):
            code = features.get(column)
            feature = at_most(code >> 1, last)
            keys.at(column, row).store(_keys(concatenate([source.get(feature) for source in sources]), code))


def stage_row(args: Arguments, keys: View, columns: Value, row: Value) -> None:
    """Fills one row's keys, with a column in each lane."""
    source, features, last = args.view("src")[row], args.view("features"), args.size("width") - 1
    for column in args.f.loop(0, columns, _GATHERED):
        x = concatenate([source.get(at_most(features.get(column + lane) >> 1, last)) for lane in range(_GATHERED)])
        keys.at(column).store(_keys(x, features.at(column).load(_GATHERED)))
    keys.set(0, keys.dtype.high)


def _first_exit(exits: View, ruled_out: Value) -> Value:
    """For each lane, the first exit whose bit is clear."""
    ruled_out = ruled_out.to(S32)
    bit = ~ruled_out & (ruled_out + 1)
    index = (bit.to(F32).bitcast(S32) >> 23) + 1  # the exponent, whose bias is −1 modulo 32
    if exits.dtype.bits == 64:
        return concatenate([exits.get((index.lane(lane) & EXITS - 1).to(S64)) for lane in range(index.lanes)])
    low, high = (permute(exits.at(start).load(16).bitcast(F32), index) for start in (0, 16))
    return select(index << 27 < 0, high, low).bitcast(S32)


def pass_crown(table: ForestTable, tree: Int, keys: View) -> list[Value]:
    """Takes all rows of a tile through the top of a tree. Gives vectors of their exits."""
    f = keys.pointer.f
    tile = keys.strides[0]
    assert isinstance(tile, int)
    lanes = f.target.lanes * 32 // keys.dtype.bits
    crown = table.words.at(table.of_tree(tree, TreeWord.CROWN, table.last))
    words = table.of_tree(tree, TreeWord.CROWN_NODES, EXITS - 1) * len(CrownWord)
    ruled_out = {row: f.var(f.const(0, keys.dtype, lanes)) for row in range(0, tile, lanes)}
    for start in f.loop(0, words, len(CrownWord)):
        threshold, column, bits = (crown.get(start + word.value) for word in CrownWord)
        own = keys[table.column(column)]
        for row, each in ruled_out.items():
            each.value |= select(own.at(row).load(lanes) < threshold, bits, 0)
    return [_first_exit(crown.at(words), each.value) for each in ruled_out.values()]


def finish_walks(args: Arguments, walks: Walks, count: Value, keys: View) -> None:
    """Takes the first `count` walks to their leaves, and writes those leaves' results.

    Each round moves every walk one node on, and drops those that stay where they are. So no branch depends on a key,
    and a node has a whole round to arrive from memory.
    """
    f = args.f
    table = ForestTable.of(args)

    def advance(walk: Int) -> tuple[Value, Value, Value]:
        """Gives the walk's slot and its next place, and whether it has moved."""
        slot, place = walks.slots.get(walk), walks.places.get(walk)
        threshold, column, following = (table.words.at(place.to(S64)).get(word.value) for word in NodeWord)
        is_below = keys.get(table.column(column), slot.to(S64) % keys.strides[0]) < threshold
        following = table.place(following.to(U32) + is_below.to(U32))
        prefetch(table.words.at(following.to(S64)).pointer)
        walks.results.set(slot.to(S64), threshold)
        return slot, following, following.ne(place)

    left = f.var(count)
    rounds = f.var(0)
    for _ in f.repeat(lambda: (left.value > 0) & (rounds.value <= MOST_LEVELS)):
        # The walks that fill the last turn begin at the last place, which has a leaf.
        walks.places.at(left.value).store(table.place(f.const(-1)).splat(SIDE_BY_SIDE))
        walks.slots.at(left.value).store(f.const(MOST_WALKS, U32, SIDE_BY_SIDE))
        kept = f.var(0)
        for first in f.loop(0, left.value, SIDE_BY_SIDE):
            # All loads come first, as a CPU may let none pass a store whose address it does not know yet.
            for slot, place, has_moved in [advance(first + i) for i in range(SIDE_BY_SIDE)]:
                walks.places.set(kept.value, place)
                walks.slots.set(kept.value, slot)
                kept.value += has_moved.to(S64)
        left.value = minimum(kept.value, left.value)
        rounds.value += 1
