"""A formula gives the same on ints, as an expression, through a manifest's JSON, and as generated code."""

import itertools
import json

import numpy as np
import pytest

from kernelgen.ir.algebra import (
    OPERATORS,
    argument,
    ceil_div,
    evaluate,
    evenly,
    larger,
    round_up,
    size_of,
    smaller,
    spell,
    to_json,
)
from kernelgen.lang import maximum, minimum
from support.functions import execute
from support.guard import blank

M, N = argument("m"), argument("n")
FORMULAS = [
    lambda m, n: (m + 2 - 7) // 2 + 1,
    lambda m, n: 3 * (2 * m) - (5 - n) * n,
    lambda m, n: (m - n) // n + 100 // n,
    lambda m, n: smaller(m, 9) * larger(4, n),
    lambda m, n: ceil_div(m, n) + round_up(m, 8),
    lambda m, n: evenly(m, n * 3, 4),
]
POINTS = list(itertools.product([0, 1, 4, 17, 1000], [1, 3, 16]))


def from_json(part, values):
    if isinstance(part, list):
        return OPERATORS[part[0]](*(from_json(side, values) for side in part[1:]))
    return values[part] if isinstance(part, str) else part


@pytest.mark.parametrize("formula", FORMULAS)
def test_an_expression_has_the_value_of_its_formula(formula):
    for m, n in POINTS:
        values, expected = {"m": m, "n": n}, formula(m, n)
        assert type(expected) is int
        for size in (formula(M, N), formula(m, N), formula(M, n)):
            assert evaluate(size, values.__getitem__) == expected
            assert from_json(json.loads(json.dumps(to_json(size))), values) == expected
            assert eval(spell(size, depth=9), values.copy()) == expected


def test_generated_code_computes_the_same():
    def body(f, points, out):
        for i in f.loop(len(POINTS)):
            values = {"m": points.get(i, 0), "n": points.get(i, 1)}
            for k, formula in enumerate(FORMULAS):
                out.set((i, k), evaluate(formula(M, N), values.get, {**OPERATORS, "min": minimum, "max": maximum}))

    got = execute(body, points=np.int64(POINTS), out=blank((len(POINTS), len(FORMULAS)), "i8"))["out"]
    assert got.tolist() == [[formula(*point) for formula in FORMULAS] for point in POINTS]


def test_constants_fold():
    assert (M + 0, 1 * M, M // 1, M + 3 - 3) == (M, M, M, M)
    assert [to_json(size) for size in (M + 1 + 2, 2 * M * 4)] == [["+", "m", 3], ["*", "m", 8]]
    assert (size_of(0, "m"), size_of(None, "m")) == (0, M)


def test_an_expression_is_neither_true_nor_false():
    with pytest.raises(TypeError, match=r"m-1 is known only at run time"):
        bool(M - 1)


@pytest.mark.parametrize("unit", [1, 4])
def test_even_pieces_are_as_few_and_as_short_as_they_can_be(unit):
    for size, most in itertools.product(range(1, 70), (4, 9, 32)):
        length, longest = evenly(size, most, unit), most // unit * unit
        assert length % unit == 0 and length <= longest
        assert ceil_div(size, length) == ceil_div(size, longest)
        assert (length - unit) * ceil_div(size, longest) < size
    assert evenly(0, 32, unit) == unit
