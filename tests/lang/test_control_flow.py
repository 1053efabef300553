"""Each construct does the same with bounds that are known at build time as with runtime ones."""

import itertools

import numpy as np
import pytest

from kernelgen.hardware.dtypes import S32, S64, U8
from kernelgen.lang import View, equal
from support.functions import execute, unbuilt
from support.guard import blank

RANGES = [(0, 0), (0, 1), (0, 4), (0, 17), (3, 24), (-5, 6), (-9, -2), (7, 2), (1, -4)]


def trace(write, *cases):
    """What `write(f, note, *case)` notes when it runs, for each case. Every mix of known and runtime numbers agrees."""
    mixes = list(itertools.product((False, True), repeat=len(cases[0])))

    def body(f, numbers, notes, counts):
        for (i, case), (j, mix) in itertools.product(enumerate(cases), enumerate(mixes)):
            counts.set((i, j), 0)

            def note(*values, i=i, j=j):
                for value in values:
                    notes.set((i, j, counts.get(i, j)), value)
                    counts.set((i, j), counts.get(i, j) + 1)

            write(f, note, *(numbers.get(i, k) if runtime else case[k] for k, runtime in enumerate(mix)))

    shape = (len(cases), len(mixes))
    got = execute(body, numbers=np.int64(cases), notes=blank((*shape, 64), "i8"), counts=blank(shape, "i8"))
    assert (got["notes"] == got["notes"][:, :1]).all() and (got["counts"] == got["counts"][:, :1]).all()
    return [notes[0, : counts[0]].tolist() for notes, counts in zip(got["notes"], got["counts"], strict=True)]


@pytest.mark.parametrize(("step", "unroll"), [(1, 1), (3, 1), (1, 4), (2, 3)])
def test_a_loop_is_a_range(step, unroll):
    def write(f, note, start, stop):
        for index in f.loop(start, stop, step, unroll=unroll):
            note(index)

    assert trace(write, *RANGES) == [list(range(*ends, step)) for ends in RANGES]


def test_a_step_may_be_a_runtime_value():
    def write(f, note, step):
        for index in f.loop(2, 13, step, unroll=2):
            note(index)

    assert trace(write, (1,), (5,), (20,)) == [list(range(2, 13, step)) for step in (1, 5, 20)]


@pytest.mark.parametrize(("size", "rests"), [(1, None), (4, None), (5, None), (4, range(4))])
def test_pieces_cover_a_range_once(size, rests):
    def write(f, note, start, stop):
        for first, length in f.pieces(start, stop, size, rests):
            assert rests is None or isinstance(length, int)
            note(first, length)

    expected = [[x for i in range(start, stop, size) for x in (i, min(size, stop - i))] for start, stop in RANGES]
    assert trace(write, *RANGES) == expected


def test_branch_when_and_switch_take_one_way():
    def write(f, note, x):
        for negative in f.branch(x < 0):
            note(-1 if negative else 1)
        for _ in f.when(equal(x, 5)):
            note(55)
        for case in f.switch(x, (-3, 0, 5)):
            note(100 + case)

    assert trace(write, (-3,), (0,), (5,)) == [[-1, 97], [1, 100], [1, 55, 105]]


def test_repeat_tests_first_and_can_be_left_midway():
    def write(f, note, start):
        x = f.var(start)
        for leave_if in f.repeat(lambda: x.value > 1):
            note(x.value)
            leave_if(x.value.eq(5))
            x.value //= 2
        note(x.value)

    assert trace(write, (0,), (12,), (20,)) == [[0], [12, 6, 3, 1], [20, 10, 5, 5]]


def test_only_the_code_that_can_run_is_written():
    f = unbuilt(S64)
    (x,) = f.args
    assert [len(list(way)) for way in (f.when(False), f.when(x > 0), f.branch(True), f.branch(x > 0))] == [0, 1, 1, 2]
    assert [len(list(way)) for way in (f.loop(0), f.loop(1000), f.loop(x), f.loop(x, unroll=4))] == [0, 1, 1, 5]
    assert [len(list(way)) for way in (f.pieces(0, 64, 8), f.pieces(0, x, 8), f.pieces(0, x, 8, [0]))] == [1, 2, 1]


def test_calls_early_returns_tables_and_the_stack():
    def body(f, out):
        find = f.module.function("find", [U8], S32)
        for index in find.loop(4):
            for _ in find.when(View(find.table((2, 3, 5, 7), U8), U8).get(index).eq(find.args[0])):
                find.ret(index.to(S32))
        find.ret(-1)
        found = View(f.stack(32), S32)
        for number in f.loop(7):
            found.set(number, f.call(find, number.to(U8)))
        found.set(7, f.call_pointer(f.address(find), S32, f.const(7, U8)))
        out.store(found.load(8))

    assert execute(body, out=blank(8, "i4"))["out"].tolist() == [-1, -1, 0, 1, -1, 2, -1, 3]
