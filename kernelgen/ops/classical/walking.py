"""From rows to leaves, in a table that is laid out as `contract/forests.py` says.

The table is a weight, so it may hold anything. Every offset that is read from it is clamped, and a row only moves
forwards. So no content makes a walk leave the table, or go on for ever.
"""

from typing import NamedTuple

from kernelgen.hardware.dtypes import DTYPES, F32, S32, S64, U32, U64, DType
from kernelgen.lang import Function, Int, Value, View, concatenate, minimum, permute, select
from kernelgen.ops.program import Arguments
from kernelgen_client.contract.forests import EXITS, MARGIN, CrownWord, HeaderWord, NodeWord, TreeWord, missing_keys

MOST_WALKS = 256  # that are under way at once. Each is one row in one tree
SIDE_BY_SIDE = 4  # walks in one turn of the loop
_GATHERED = 8  # rows whose addresses fit in registers


def at_most(word: Value, limit: Int) -> Value:
    """A word of the table as an s64 from 0 to the limit."""
    return minimum(word.to(U32).to(U64), word.f.value(limit).to(U64)).to(S64)


class ForestTable(NamedTuple):
    words: View
    last: Int  # the last offset at which a record or a crown may begin
    column_mask: Int  # the room for columns is a power of two

    @classmethod
    def of(cls, args: Arguments) -> "ForestTable":
        return cls(args.view("table"), args.size("words") - MARGIN, args.size("columns") - 1)

    def trees(self) -> Value:
        return at_most(self.words.get(HeaderWord.TREES.value), self.last // len(TreeWord))

    def columns(self) -> Value:
        return at_most(self.words.get(HeaderWord.COLUMNS.value), self.column_mask + 1)

    def of_tree(self, tree: Int, word: TreeWord, limit: Int) -> Value:
        return at_most(self.words.get(len(HeaderWord) + tree * len(TreeWord) + word.value), limit)

    def column(self, word: Value) -> Value:
        return word.to(U32).to(S64) & self.column_mask


class Walks(NamedTuple):
    """The walks that have not reached a leaf. A walk's *slot* is its place among the results, by tree and row."""

    places: View
    slots: View
    results: View

    @classmethod
    def on_stack(cls, f: Function, word: DType) -> "Walks":
        room = MOST_WALKS + SIDE_BY_SIDE
        return cls(*(View(f.stack(room * dtype.bytes), dtype) for dtype in (U32, U32, word)))


def _keys(x: Value, is_low: Value) -> Value:
    """Words with the order of these floats. Both zeros are 0, and NaN is the lowest or nearly the highest."""
    word = DTYPES[f"s{x.dtype.bits}"]
    bits = x.bitcast(word)
    magnitude = bits & word.high
    high, low = (x.f.const(key, word) for key in missing_keys(word.bits))
    return select(x.is_nan(), select(is_low, low, high).splat(x.lanes), select(bits < 0, -magnitude, magnitude))


def stage_keys(args: Arguments, keys: View, columns: Value, first: Value, rows: Value) -> None:
    """Fills a tile's keys, by column and row. The last of the rows also fills the room after it."""
    f = args.f
    tile = keys.strides[0]
    assert isinstance(tile, int)
    lanes = min(tile, _GATHERED)
    for row in f.loop(0, tile, lanes):
        sources = [args.view("src")[first + minimum(row + lane, rows - 1)] for lane in range(lanes)]
        keys.at(0, row).store(f.const(keys.dtype.high, keys.dtype, lanes))
        for column in f.loop(1, columns):
            code = args.view("features").get(column)
            feature = at_most(code >> 1, args.size("width") - 1)
            x = concatenate([source.get(feature) for source in sources])
            keys.at(column, row).store(_keys(x, (code & 1).ne(0)))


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

    Each round moves every walk two nodes on, and drops those that have arrived. So no branch depends on a key, and the
    loads of many walks overlap.
    """
    f = args.f
    table = ForestTable.of(args)
    last = f.value(table.last).to(U64)

    def advance(place: Value, slot: Value) -> tuple[Value, Value]:
        """Gives the next place, and the threshold at this one."""
        threshold, column, jump = (table.words.at(place).get(word.value) for word in NodeWord)
        is_below = keys.get(table.column(column), slot % keys.strides[0]) < threshold
        return minimum(place.to(U64) + jump.to(U32).to(U64) + is_below.to(U64), last).to(S64), threshold

    left = f.var(count)
    for _ in f.repeat(lambda: left.value > 0):
        walks.places.at(left.value).store(last.to(U32).splat(SIDE_BY_SIDE))
        walks.slots.at(left.value).store(f.const(MOST_WALKS, U32, SIDE_BY_SIDE))
        kept = f.var(0)
        for first in f.loop(0, left.value, SIDE_BY_SIDE):
            slots = [walks.slots.get(first + i).to(S64) for i in range(SIDE_BY_SIDE)]
            places = [advance(walks.places.get(first + i).to(S64), slot)[0] for i, slot in enumerate(slots)]
            for place, slot in zip(places, slots, strict=True):
                following, result = advance(place, slot)
                walks.results.set(slot, result)
                walks.places.set(kept.value, following.to(U32))
                walks.slots.set(kept.value, slot.to(U32))
                kept.value += following.ne(place).to(S64)
        left.value = kept.value
