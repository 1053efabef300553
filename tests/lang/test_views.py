"""Views address what NumPy would, and partial vectors touch nothing past their count."""

from dataclasses import replace

import numpy as np
import pytest

from kernelgen.hardware.dtypes import S64
from kernelgen.lang import atomic_load, atomic_store, atomic_update, compare_exchange, prefetch
from support.functions import compiled, execute
from support.guard import blank
from support.machines import WIDTHS, machine


@pytest.mark.parametrize("on", WIDTHS)
@pytest.mark.parametrize(("dtype", "stride"), [("f4", 1), ("u2", 1), ("u1", 1), ("f4", 3), ("u1", "runtime")])
def test_a_partial_vector_ends_at_a_guard_page(dtype, stride, on):
    """For every count, known or not, the last element that may be touched is the last of its array."""
    lanes, step = machine(on).target.lanes, 2 if stride == "runtime" else stride
    counts, size = [-(2**32) + 1, *range(-1, lanes + 2), 2**32], (lanes - 1) * step + 1
    starts = [size - 1 - (min(count, lanes) - 1) * step if count > 0 else size for count in counts]
    src = np.arange(1, size + 1).astype(dtype)

    def body(f, src, dst, numbers, loaded, stored):
        strides = (numbers.get(2, 0) if stride == "runtime" else stride,)

        def move(way, i, start, count):
            loaded[way, i].store(replace(src.at(start), strides=strides).load(lanes, count))
            for j in f.loop(size):
                dst.set(j, 0)
            replace(dst.at(start), strides=strides).store(f.const(range(101, 101 + lanes), dst.dtype), count)
            for j in f.loop(size):
                stored.set((way, i, j), dst.get(j))

        for i in f.loop(len(counts)):
            move(0, i, numbers.get(0, i), numbers.get(1, i))
        for i, (start, count) in enumerate(zip(starts, counts, strict=True)):
            move(1, i, start, count)

    outputs = {"loaded": blank((2, len(counts), lanes), dtype), "stored": blank((2, len(counts), size), dtype)}
    got = execute(body, on, src=src, dst=src, numbers=np.int64([starts, counts, [step] * len(counts)]), **outputs)
    for i, start in enumerate(starts):
        loaded, stored, taken = np.zeros(lanes), np.zeros(size), src[start::step]
        loaded[: len(taken)], stored[start::step] = taken, 101 + np.arange(len(taken))
        assert (got["loaded"][:, i] == loaded).all() and (got["stored"][:, i] == stored).all(), counts[i]


def test_the_guard_page_stops_a_load_that_is_one_lane_too_long():
    def body(f, x, count):
        x.store(x.load(8, count.get()) + 1, 1)
        count.set(0, x.load(8, count.get()).lane(5).to(S64))

    x = np.ones(5, np.float32)
    call = compiled(body, x=x, count=np.int64([0]))
    assert call(x=x, count=np.int64([5]))["count"] == 0
    with pytest.raises(AssertionError, match="status -11"):
        call(x=x, count=np.int64([6]))


def test_indexing_transposing_and_broadcasting():
    x = np.arange(2 * 3 * 4, dtype=np.int32).reshape(2, 3, 4)

    def body(f, x, out):
        one = x.get(0, 0, 1).to(S64)
        out[0].store(x[1, 2].load(4))
        out[1].store(x.at(one, 1)[0, one].load(4, 3))
        out[2].store(x[one].T[2].load(3), 3)
        out[3].store(replace(x.at(1, 0, 3), strides=(0,)).load(4, one))
        out[4].store(replace(x.at(1, 2, 3), strides=(-2,)).load(4))
        prefetch(x.at(2**40).pointer)

    got = execute(body, x=x, out=np.zeros((5, 4), np.int32))["out"]
    assert got.tolist() == [[20, 21, 22, 23], [20, 21, 22, 0], [14, 18, 22, 0], [15] * 4, [23, 21, 19, 17]]


def test_atomics_return_the_old_value():
    def body(f, word, seen):
        atomic_store(word.pointer, f.const(5))
        seen.set(0, atomic_update("add", word.pointer, f.const(2)))
        seen.set(1, compare_exchange(word.pointer, f.const(5), 100))
        seen.set(2, compare_exchange(word.pointer, f.const(7), 9))
        seen.set(3, atomic_load(word.pointer, S64))

    assert execute(body, word=blank(1, "i8"), seen=blank(4, "i8"))["seen"].tolist() == [5, 7, 7, 9]
