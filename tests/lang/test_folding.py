"""What is folded, shared and hoisted as code is written, and that this changes no result."""

import operator
import random
import re

import numpy as np
import pytest

from kernelgen.hardware.dtypes import F32, POINTER, S64
from kernelgen.lang import View, load, load_constant, maximum, minimum, select, store
from support.functions import execute, unbuilt
from support.guard import blank

LOWEST, HIGHEST = -(2**63), 2**63 - 1
NUMBERS = [0, 1, -1, 2, 3, 6, -7, 16, 1000, 2**31, 2**62, HIGHEST, LOWEST]


class Wrapping(int):
    """An s64, as the judge of a size."""

    def __new__(cls, number):
        return super().__new__(cls, (int(number) - LOWEST) % 2**64 + LOWEST)


OPERATIONS = [
    *[operator.add, operator.sub, operator.mul] * 2,
    minimum,
    maximum,
    lambda a, b: a // maximum(b, 1),
    lambda a, b: a % maximum(b, 1),
    lambda a, b: a // 6,
    lambda a, b: a % 6,
    lambda a, b: a // 16,
    lambda a, b: a % 16,
    lambda a, b: maximum(a, 0),
    lambda a, b: select(a < b, a, b + 1),
    lambda a, b: select((a >= 0) & (b <= 16), 5, a),
    lambda a, b: select((a > b) | (b < 0), b, 3),
]


class Interpreter:
    """Runs at once what a function would write."""

    loop = range
    const = Wrapping

    def branch(self, condition):
        return [condition]

    def var(self, initial):
        return type("Cell", (), {"value": initial})


def program(f, seed, values, cells, note, depth=0):
    """Random arithmetic in random loops and branches. The seed alone decides what is written."""
    rng = random.Random(seed)
    wrap = Wrapping if isinstance(f, Interpreter) else f.value
    values = [*values, f.const(rng.choice(NUMBERS))]
    for _ in range(8):
        a, b = rng.choice(values), rng.choice(values[-3:])
        cell, inner, kind = rng.choice(cells), rng.random(), rng.randrange(8)
        if kind == 0 and depth < 3:
            first = a % 4
            for index in f.loop(first, first + rng.choice([b % 3, 0, 1, 3]), rng.choice([1, 2])):
                program(f, inner, [*values, wrap(index)], cells, note, depth + 1)
        elif kind == 1 and depth < 3:
            for taken in f.branch(a < b):
                program(f, inner + taken, values, cells, note, depth + 1)
        elif kind == 2:
            values.append(cell.value)
            cell.value = b
        else:
            values.append(wrap(rng.choice(OPERATIONS)(a, b)))
            note(values[-1])


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_compute_what_python_does(seed):
    rng = random.Random(seed)
    cases = [[rng.choice(NUMBERS), rng.choice(NUMBERS), rng.randrange(-20, 20)] for _ in range(40)]

    def digest(f, numbers):
        wrap = Wrapping if isinstance(f, Interpreter) else f.value
        total = f.var(f.const(0))

        def note(x):
            total.value = wrap(total.value * 1000003 + x)

        cells = [f.var(x) for x in numbers[:2]]
        for part in range(4):
            program(f, 4 * seed + part, numbers, cells, note)
        return total.value

    def body(f, numbers, digests):
        for case in f.loop(len(cases)):
            digests.set(case, digest(f, [numbers.get(case, i) for i in range(3)]))

    got = execute(body, numbers=np.int64(cases), digests=blank(len(cases), "i8"))["digests"]
    assert got.tolist() == [digest(Interpreter(), list(map(Wrapping, case))) for case in cases]


def instructions(f, kind):
    """The opcodes in the blocks of one kind: `loop` is the body of a loop."""
    blocks = (block for block in f.builder.blocks if block.label.rpartition(".")[0] == kind)
    return [re.match(r"(?:\S+ = )?(\w+)", line)[1] for block in blocks for line in block.lines if line]


def test_equal_arithmetic_is_written_once():
    f = unbuilt(F32, F32)
    x, y = f.args
    assert (x * y + x).ir is (x * y + x).ir
    assert instructions(f, "start") == ["fmul", "fadd"]


def test_a_loop_adds_only_its_own_part_of_an_address():
    f = unbuilt(POINTER, S64, S64)
    matrix, row = View(f.args[0], F32, (f.args[1], 1)), f.args[2]
    for column in f.loop(0, 100, 4):
        matrix.set((row // 3, column + 1), 0.0)
        matrix.set((row // 3, column + 2), 0.0)
    address = ["shl", "getelementptr"]
    assert instructions(f, "loop") == ["phi", *address, *["getelementptr", "store"] * 2, "add", "icmp"]


def test_only_what_cannot_trap_or_change_leaves_a_loop():
    f = unbuilt(POINTER, S64, S64)
    pointer, x, y = f.args
    for _ in f.loop(100):
        store(pointer, x // maximum(y, 1) + load_constant(pointer + 8, S64))
    assert instructions(f, "loop") == ["phi", "store", "add", "icmp"]
    for _ in f.loop(100):
        store(pointer, y // x + load(pointer + 8, S64))
    assert {"sdiv", "load"} <= set(instructions(f, "loop"))


def test_a_load_is_reused_until_memory_may_change():
    f = unbuilt(POINTER, POINTER)
    here, elsewhere = f.args
    first = load(here, F32)
    assert load(here, F32).ir is first.ir
    for _ in f.loop(2):
        second = load(here, F32)
        store(elsewhere, second)
        assert first.ir is not second.ir is not load(here, F32).ir


def test_bounds_and_cancelling_terms_decide_control_flow():
    f = unbuilt(S64)
    (x,) = f.args
    assert list(f.branch(x % 8 < 8)) == [True]
    assert list(f.branch(maximum(x, 1) <= 0)) == [False]
    assert list(f.switch(x + 2 - x, (1, 2, 3))) == [2]
    assert [length for _, length in f.pieces(x, x + 16, 16, range(16))] == [16]
    assert instructions(f, "loop") == []
    assert list(f.branch(maximum(x, 0) + 1 > 0)) == [True, False]  # the sum may wrap
