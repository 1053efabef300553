"""Sorting, and the suppression of overlapping boxes. A task is one row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelgen.config.steps import Sort, Suppress
from kernelgen.hardware.dtypes import F32, S32, S64
from kernelgen.lang import Bool, Int, Value, View, first_lanes, maximum, minimum, reduce, round_up, select
from kernelgen.ops.program import Arguments, CallPlan, CpuOp


class _Item(NamedTuple):
    key: Value
    place: Value

    @classmethod
    def at(cls, heap: View, index: Int) -> "_Item":
        return cls(heap.get(index, 0), heap.get(index, 1))

    def put(self, heap: View, index: Int) -> None:
        heap.set((index, 0), self.key)
        heap.set((index, 1), self.place)

    def follows(self, other: "_Item") -> Value:
        return (self.key > other.key) | (self.key.eq(other.key) & (self.place > other.place))


def _sink(args: Arguments, heap: View, size: Value, start: Value, key: Value, place: Value) -> None:
    """Puts an item into the hole at `start` or below it, in a heap whose top is the last in order."""
    item = _Item(key, place)
    hole = args.f.var(start)
    for leave_if in args.f.repeat(lambda: 2 * hole.value + 1 < size):
        left = 2 * hole.value + 1
        right = minimum(left + 1, size - 1)
        child = select(_Item.at(heap, right).follows(_Item.at(heap, left)), right, left)
        leave_if(item.follows(_Item.at(heap, child)))
        _Item.at(heap, child).put(heap, hole.value)
        hole.value = child
    item.put(heap, hole.value)


def _by_heap(args: Arguments, row: Value, local: Value) -> None:
    """Keeps the k lowest keys so far in a heap, so a row takes n log k steps at most."""
    f, n, k = args.f, args.size("n"), args.size("k")
    heap = View(local, S64, (2, 1))
    keys, dst = args.view("keys")[row], args.view("dst")[row]
    for done in f.loop(k):
        args.call(_sink, heap, k, k - 1 - done, keys.get(k - 1 - done), k - 1 - done)
    for i in f.loop(k, n):
        for _ in f.when(keys.get(i) < heap.get(0, 0)):
            args.call(_sink, heap, k, 0, keys.get(i), i)
    for done in f.loop(k):
        dst.set(k - 1 - done, heap.get(0, 1))
        args.call(_sink, heap, k - 1 - done, 0, *_Item.at(heap, k - 1 - done))


def _by_bytes(args: Arguments, row: Value, local: Value) -> None:
    """Radix-sorts a row: a stable counting sort for each byte in which the keys differ, the lowest first."""
    f, n = args.f, args.size("n")
    keys = args.view("keys")[row]
    starts = View(f.stack(8 * 256), S64)  # of each byte's bucket
    halves = View(local, S64, (2 * n, 2, 1))
    side = f.var(0)  # the half that holds the items
    differing = f.var(0)
    for i in f.loop(n):
        _Item(keys.get(i) ^ S64.low, f.value(i)).put(halves[0], i)  # as unsigned numbers, they have the same order
        differing.value |= keys.get(i) ^ keys.get(0)
    for shift in f.loop(0, 64, 8):
        for _ in f.when((differing.value >> shift & 255).ne(0)):
            old, new = halves[side.value], halves[1 - side.value]
            total = f.var(0)
            for byte in f.loop(256):
                starts.set(byte, 0)
            for i in f.loop(n):
                byte = old.get(i, 0) >> shift & 255
                starts.set(byte, starts.get(byte) + 1)
            for byte in f.loop(256):
                count = starts.get(byte)
                starts.set(byte, total.value)
                total.value += count
            for i in f.loop(n):
                byte = old.get(i, 0) >> shift & 255
                place = starts.get(byte)
                _Item.at(old, i).put(new, place)
                starts.set(byte, place + 1)
            side.value = 1 - side.value
    for i in f.loop(args.size("k")):
        args.view("dst").set((row, i), halves.get(side.value, i, 1))


class Sorting(CpuOp[Sort, Any]):
    def _sorts_all(self, args: Arguments) -> Bool:
        """True unless k is small beside n. A heap's unpredictable branches cost more than passes over the row."""
        return args.size("k") >= maximum(args.size("n") // 32, 48)

    def plan(self, args: Arguments) -> CallPlan:
        n, k = args.size("n"), args.size("k")
        sorts_all = self._sorts_all(args)
        cycles = args.size("rows") * select(sorts_all, 30 * n, 2 * n + 100 * k)
        return CallPlan(cycles, thread_bytes=select(sorts_all, 32 * n, 16 * k))

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return args.size("rows") * minimum(args.size("k"), 1)

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        for row in args.f.loop(begin, end):
            for whole in args.f.branch(self._sorts_all(args)):
                args.call(_by_bytes if whole else _by_heap, row, local)


def _overlaps_none(marked: View, count: Value, box: Sequence[Value], limit: Value, takes_part: Value) -> Value:
    """True if a box takes part, and its intersection over union with every marked box is within the limit.

    A box is its two lower edges, its two upper edges and its area.
    """
    f = count.f
    lanes = f.target.lanes
    stays = f.var(takes_part)
    j = f.var(0)
    for _ in f.repeat(lambda: stays.value & (j.value < count)):
        other = [marked.at(part, j.value).load(lanes) for part in range(5)]
        height, width = (maximum(minimum(other[x + 2], box[x + 2]) - maximum(other[x], box[x]), 0) for x in (0, 1))
        intersection = height * width
        overlaps = intersection / (other[4] + box[4] - intersection) > limit
        overlaps &= first_lanes(f, lanes, count - j.value)
        stays.value = reduce(overlaps.to(S32), Value.__or__).eq(0)
        j.value += lanes
    return stays.value


class Suppression(CpuOp[Suppress, Any]):
    """The marked boxes wait in scratch, edge by edge, so that a box meets a vector of them at a time."""

    def _pitch(self, args: Arguments) -> Int:
        return round_up(args.size("n"), self.target.lanes)

    def plan(self, args: Arguments) -> CallPlan:
        return CallPlan(args.size("rows") * args.size("n") * 50, thread_bytes=20 * self._pitch(args))

    def tasks(self, args: Arguments, phase: Value) -> Int:
        return args.size("rows")

    def run(self, args: Arguments, phase: Value, begin: Value, end: Value, shared: Value, local: Value) -> None:
        f = args.f
        marked = View(local, F32, (self._pitch(args), 1))
        limit, most = args.view("limit").get(), args.view("most").get()
        for row in f.loop(begin, end):
            count = f.var(0)
            dst = args.view("dst")[row]
            for i in f.loop(args.size("n")):
                takes_part = (i < args.view("counts").get(row)) & (count.value < most)
                edges = [args.view("boxes").get(row, i, edge) for edge in range(4)]
                box = [*edges, (edges[2] - edges[0]) * (edges[3] - edges[1])]
                stays = _overlaps_none(marked, count.value, box, limit, takes_part)
                dst.set(i, stays.to(dst.dtype))
                for _ in f.when(stays):
                    for part, x in enumerate(box):
                        marked.set((part, count.value), x)
                    count.value += 1
