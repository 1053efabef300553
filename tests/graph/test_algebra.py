"""Sizes as polynomials, against Python's integers."""

import operator
import random

import pytest

from kernelgen.ir import algebra
from kernelgen.ir.algebra import ceil_div, divide_exactly, larger, smaller, unknown
from kernelgen.ir.errors import Refused

RANGES = {"a": (0, 40), "b": (1, 9), "c": (-12, 12)}
a, b, c = (unknown("input", name, bounds, 4, name) for name, bounds in RANGES.items())
OPERATIONS = [
    *((function, function) for function in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (operator.floordiv, operator.floordiv),
    (smaller, min),
    (larger, max),
    (algebra.less, lambda x, y: int(x < y)),
    (algebra.differs, lambda x, y: int(x != y)),
]


def value_of(size, values):
    return algebra.evaluate(size, values.__getitem__)


@pytest.mark.parametrize("seed", range(4))
def test_values_bounds_and_proofs_agree_with_integers(seed):
    rng = random.Random(seed)
    for _ in range(60):
        points = [{name: rng.choice([*ends, rng.randint(*ends)]) for name, ends in RANGES.items()} for _ in range(6)]
        pool = [(size, [point[name] for point in points]) for name, size in zip("abc", (a, b, c), strict=True)]
        pool += [(number, [number] * len(points)) for number in rng.sample(range(-4, 9), 3)]
        for _ in range(10):
            (x, xs), (y, ys), (symbolic, plain) = rng.choice(pool[-3:] + pool), rng.choice(pool), rng.choice(OPERATIONS)
            if plain in (operator.floordiv, operator.mod) and 0 in ys:
                continue
            size, values = symbolic(x, y), list(map(plain, xs, ys))
            low, high = algebra.bounds(size)
            assert [value_of(size, point) for point in points] == values, size
            assert low <= min(values) and max(values) <= high, size
            assert not algebra.at_least(x, y) or all(map(operator.ge, xs, ys)), (x, y)
            pool.append((size, values))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((a + b) * (a - b), a * a - b * b),
        (a * b * 12 // (b * 4), 3 * a),
        (a // 2 // 2, a // 4),
        (((a - 1) // 2 + 1 - 1) // 2 + 1, ceil_div(a, 4)),
        ((6 * a + 4) // 4, (3 * a + 2) // 2),
        (4 * a % 2, 0),
        (smaller(a, 100), a),
        (larger(smaller(a, b), b), b),
        (smaller(a, b), smaller(b, a)),
        (algebra.broadcast(algebra.broadcast(a, b), a), algebra.broadcast(b, a)),
    ],
    ids=str,
)
def test_equal_sizes_compare_equal(left, right):
    assert left == right and hash(left) == hash(right)


@pytest.mark.parametrize(
    ("size", "replacement", "expected"),
    [
        (a * c - b * c + 2, b, 2),
        (ceil_div(a, 4) + c, 8 * b, 2 * b + c),
        (smaller(a, b) // b, b, 1),
        (larger(a, c) * 3, 20, 60),
        (algebra.broadcast(a, b), b, b),
        (algebra.broadcast(a, b), 1, b),
        (algebra.broadcast(a, b), 7, 7),
        (b // 2 + c, 5, b // 2 + c),
    ],
    ids=str,
)
def test_substitution_simplifies_again(size, replacement, expected):
    assert algebra.substitute(size, {algebra.as_atom(a): replacement}) == expected


def test_substitution_follows_a_long_chain():
    def chain(size):
        for _ in range(1100):
            size = smaller(size + 1, b * c + 30)
        return size

    other = unknown("input", "other", RANGES["a"], 4, "other")
    assert algebra.substitute(chain(a), {algebra.as_atom(a): other}) == chain(other)


def test_exact_division():
    assert divide_exactly((a + 1) * (b + c), a + 1) == b + c
    assert [divide_exactly(a * b + 1, a), divide_exactly(a, 2), divide_exactly(a, 0)] == [None] * 3


def test_a_free_size_has_no_truth_value():
    with pytest.raises(TypeError, match="only at run time"):
        bool(a)


def test_a_formula_cannot_grow_without_end():
    for size, least in ((a + b + c, 0), (a, 0), (a, b)):
        with pytest.raises(Refused, match="too long"):
            for _ in range(40):
                size = larger(size * size, least) if least != 0 else size * size


@pytest.mark.parametrize("size", [32 * ceil_div(a, 32), a // (b + 1) * b, 3 - a // 2, larger(a, c) // (2 * b)], ids=str)
def test_a_size_is_spelled_as_python_reads_it(size):
    values = {"a": 37, "b": 4, "c": -3}
    assert eval(algebra.spell(size), dict(values)) == value_of(size, values)
