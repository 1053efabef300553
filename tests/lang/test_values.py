"""Operators on runtime values agree with Python's and NumPy's, or refuse."""

import itertools
import operator
import re

import numpy as np
import pytest

from kernelgen.hardware.dtypes import BF16, BOOL, F32, POINTER, S8, S32, S64, U8, U32
from kernelgen.lang import View, ceil_div, clamp, equal, fma, known, maximum, minimum, round_up, select
from support.functions import assembly, execute, unbuilt
from support.guard import blank
from support.machines import DISTINCT

ORDERS = [operator.lt, operator.le, operator.gt, operator.ge, equal]
ON_INTEGERS = [
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.and_, operator.or_,
    operator.xor, ceil_div, round_up, minimum, maximum, *ORDERS,
    lambda a, b: select(a < b, a, -b), lambda a, b: abs(a) + ~b, lambda a, b: select(equal(a < b, False), 1, 2),
]  # fmt: skip
NUMBERS = [-(2**30), -1000, -64, -9, -8, -7, -2, -1, 0, 1, 2, 3, 7, 8, 9, 64, 1000, 2**30 + 1]
DIVISORS = [-8, -7, -1, 1, 2, 7, 64, 1000]


@pytest.mark.parametrize("on", DISTINCT)
def test_an_integer_formula_gives_the_same_whichever_operands_are_known(on):
    def body(f, a, b, runtime, right_known, left_known):
        for k, formula in enumerate(ON_INTEGERS):
            for i, j in ((i, j) for i in f.loop(len(NUMBERS)) for j in f.loop(len(DIVISORS))):
                runtime.set((k, i, j), formula(a.get(i), b.get(j)).to(S64))
            for i in f.loop(len(NUMBERS)):
                for j, divisor in enumerate(DIVISORS):
                    right_known.set((k, i, j), formula(a.get(i), divisor).to(S64))
            for j in f.loop(len(DIVISORS)):
                left_known.set((k, j), formula(NUMBERS[3], b.get(j)).to(S64))

    expected = np.array([[[formula(a, b) for b in DIVISORS] for a in NUMBERS] for formula in ON_INTEGERS], np.int64)
    outputs = {"runtime": expected * 0, "right_known": expected * 0, "left_known": expected[:, 3] * 0}
    got = execute(body, on, a=np.int64(NUMBERS), b=np.int64(DIVISORS), **outputs)
    assert np.array_equal(got["runtime"], expected)
    assert np.array_equal(got["right_known"], expected)
    assert np.array_equal(got["left_known"], expected[:, 3])


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "u4", "i8", "u8"])
def test_vectors_of_each_integer_type_match_numpy(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 8), dtype, endpoint=True)
    a[:2], b[b == 0] = (limits.min, limits.max), 1
    formulas = [
        operator.add, operator.mul, operator.floordiv, operator.mod, lambda a, b: abs(a), lambda a, b: -a,
        lambda a, b: a // 7, lambda a, b: a % 7, lambda a, b: a // 16, lambda a, b: a % 16,
        lambda a, b: a >> 3, lambda a, b: a << (b & 7),
    ]  # fmt: skip

    def body(f, a, b, out, below):
        for k, formula in enumerate(formulas):
            out[k].store(formula(a.load(8), b.load(8)))
        below.store((a.load(8) < b.load(8)).to(U8))

    got = execute(body, a=a, b=b, out=blank((len(formulas), 8), dtype), below=blank(8, "u1"))
    assert np.array_equal(got["out"], [formula(a, b) for formula in formulas])
    assert np.array_equal(got["below"], a < b)


@pytest.mark.parametrize(("divisor", "forbidden"), [(64, "div|mul|cmov"), (7, "div")])
def test_dividing_by_a_constant_needs_no_division(divisor, forbidden):
    def body(f, x):
        x.set(0, x.get(0) // divisor)
        x.set(1, x.get(1) % divisor)

    assert not re.search(rf"\ti?({forbidden})", assembly(body, "avx2", x=blank(2, "i8")))


@pytest.mark.parametrize("on", DISTINCT)
def test_floats_follow_ieee_and_nan_survives_min_and_max(on):
    special = [np.nan, -np.inf, -2.5, -0.0, 0.0, 1, 3, np.inf]
    a, b = np.float32(list(itertools.product(special, repeat=2))).T.copy()
    with np.errstate(all="ignore"):
        cases = [(op, op(a, b)) for op in (operator.add, operator.sub, operator.mul, operator.truediv, *ORDERS)]
        cases += [
            (lambda a, b: a.ne(b), a != b),
            (lambda a, b: a.is_nan(), np.isnan(a)),
            (lambda a, b: a.to(BOOL), a != 0),
            (lambda a, b: 2 / abs(a) - -b, 2 / abs(a) + b),
            (lambda a, b: fma(a, b, 0.5), a * b + 0.5),
            (minimum, np.where(a > b, b, a)),
            (maximum, np.where(a < b, b, a)),
            (lambda a, b: clamp(a, -1, 2), np.clip(a, -1, 2)),
        ]

    def body(f, a, b, out):
        for i in f.loop(0, 64, 4):
            for k, (formula, _) in enumerate(cases):
                out.at(k, i).store(formula(a.at(i).load(4), b.at(i).load(4)).to(F32))

    got = execute(body, on, a=a, b=b, out=blank((len(cases), 64), "f4"))["out"]
    np.testing.assert_array_equal(got, np.float32([expected for _, expected in cases]))


def test_casts_are_those_of_c():
    def body(f, x, out):
        number = x.get()
        casts = [number.to(S8), number.to(U8), number.to(U32), (number.to(F32) / 7).to(S32), (number & -2).to(BOOL)]
        for i, value in enumerate([*casts, number.to(F32).bitcast(S32), f.value(np.int64(2**40 + 1))]):
            out.set(i, value.to(S64))

    got = execute(body, x=np.int32([-300]), out=blank(7, "i8"))["out"]
    assert got.tolist() == [-44, 212, 2**32 - 300, -42, 1, np.float32(-300).view("i4"), 2**40 + 1]


def test_plain_ints_fold():
    (x,) = unbuilt(S64).args
    assert (ceil_div(-7, 2), round_up(9, 4), minimum(3, 4), maximum(3, 4), select(False, 1, 2)) == (-3, 12, 3, 4, 2)
    assert equal(3, 3) is True and known(3, 3) and not known(x, 3)
    assert x + 0 is x and 1 * x is x and select(True, x, 0) is x


MISTAKES = {
    "==": (TypeError, "use equal", lambda f, x: x == 1),
    "!=": (TypeError, "use equal", lambda f, x: x != x + 1),
    "reflected ==": (TypeError, "use equal", lambda f, x: operator.eq(1, x)),
    "in": (TypeError, "use equal", lambda f, x: x in (0, 1)),
    "if": (TypeError, "only at run time", lambda f, x: bool(x < 1)),
    "~ of a folded condition": (TypeError, "-2 is not a bool", lambda f, x: list(f.when(-2))),
    "select by an int": (TypeError, "not a bool", lambda f, x: select(-2, x, 0)),
    "a fraction": (TypeError, "0.5 is not a constant of type s64", lambda f, x: x * 0.5),
    "a float for its bits": (TypeError, "1.0 is not a constant of type bf16", lambda f, x: f.const(1.0, BF16)),
    "an address": (TypeError, "8 is not a constant of type pointer", lambda f, x: x.to(POINTER).eq(8)),
    "counting bools": (TypeError, "bool does not have", lambda f, x: (x < 1) * 4),
    "/ of integers": (TypeError, "s64 does not have", lambda f, x: x / 2),
    "// of floats": (TypeError, "f32 does not have", lambda f, x: x.to(F32) // 2),
    "mixed types": (TypeError, "s64 meets s32", lambda f, x: x + x.to(S32)),
    "mixed widths": (TypeError, "4 lanes meet 8", lambda f, x: x.splat(4) + x.splat(8)),
    "a wider element": (TypeError, "storing s64 as s32", lambda f, x: View(x.to(POINTER), S32).set(0, x)),
    "< out of range": (OverflowError, "256 is outside", lambda f, x: x.to(U8) < 256),
    "max out of range": (OverflowError, "-1 is outside", lambda f, x: maximum(x.to(U32), -1)),
    "% out of range": (OverflowError, "256 is outside", lambda f, x: x.to(U8) % 256),
    "a long shift": (OverflowError, "shifted by 64", lambda f, x: x >> 64),
    "% 0": (ZeroDivisionError, "divided by 0", lambda f, x: x % 0),
    "a step back": (ValueError, "must be positive", lambda f, x: list(f.loop(x, 0, -1))),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_would_silently_differ_from_python_is_refused(mistake):
    error, message, write = MISTAKES[mistake]
    f = unbuilt(S64)
    with pytest.raises(error, match=message):
        write(f, *f.args)


def test_a_value_can_still_be_a_key_and_differ_from_none():
    x, y = unbuilt(S64, S64).args
    assert {x: 1, y: 2}[y] == 2
    assert x not in (None, "auto")
