"""Attention over texts that lie packed together, each with rows of its own."""

from typing import NamedTuple

import numpy as np
import pytest

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse_step
from kernelgen.ir import algebra
from kernelgen.ir.formulas import Apply, Counter, Formula, Load, Number, Reduction, Result
from kernelgen.reference.precision import NOISE
from support import driver
from support.guard import blank, fence
from support.kernels import bits, build
from support.machines import BEST, EVERY, machine

TEXT, HEAD, QUERY, KEY = range(4)
HEADS, LONGEST = 2, 300


class Case(NamedTuple):
    is_free: bool
    is_causal: bool = False
    has_one_query: bool = False  # for each text, in an array that is not packed
    size: int = 20  # of a head
    precision: str = "highest"
    on: str = BEST


def for_text(array):
    return Load(array, "s64", (1,))


def entry_rows(name):
    return {field: Formula(for_text(f"{name}_{field}")).to_json() for field in ("first", "count")}


def softmax(case):
    """Of the scores plus a bias for each packed key, and one for each packed query."""
    logits = Result("f32", (TEXT, HEAD, QUERY, KEY))
    logits = Apply("add", (logits, Load("key_bias", "f32", (0, 0, 0, 1), for_text("key_first"))), "f32")
    logits = Apply("mul", (logits, Load("query_scale", "f32", (0, 0, 1), for_text("query_first"))), "f32")
    if case.is_causal:
        is_seen = Apply("at_most", (Counter(KEY), Counter(QUERY)), "bool")
        logits = Apply("where", (is_seen, logits, Number(-np.inf, "f32")), "f32")
    top = Reduction("larger", logits, (KEY,), "f32")
    terms = Apply("exp_of_negative", (Apply("sub", (logits, top), "f32"),), "f32")
    factor = Apply("div", (Number(1.0, "f32"), Reduction("add", terms, (KEY,), "f32")), "f32")
    return Formula(Apply("mul", (terms, factor), "f32")).to_json()


def config(case, texts):
    longest = algebra.to_json(algebra.argument("s0")) if case.is_free else LONGEST
    size, row = case.size, HEADS * case.size
    by_row = {"batch": [0, size], "rows": row, "columns": 1}
    by_query = by_row | {"batch": [row, size]} if case.has_one_query else by_row
    numbers = ["query_first", "query_count", "key_first", "key_count", "key_bias", "query_scale"]
    return {
        "op": "attention",
        "extents": [texts, HEADS, 1 if case.has_one_query else longest, longest],
        "parallel": [TEXT, HEAD, QUERY],
        "row": [KEY],
        "vector": KEY,
        "formula": softmax(case),
        "arrays": ["queries", "keys", "values", "dst", *numbers],
        "runtime_sizes": ["s0"],
        "depth": size,
        "width": size,
        "queries": by_query,
        "keys": by_row | {"rows": 1, "columns": row},
        "values": by_row,
        "dst": by_query,
        "last_key": Formula(Counter(QUERY)).to_json() if case.is_causal else None,
        "query_rows": None if case.has_one_query else entry_rows("query"),
        "key_rows": entry_rows("key"),
        "precision": case.precision,
    }


def inputs(query_counts, key_counts, size=20):
    random = np.random.default_rng(0)
    arrays = {}
    for name, counts in {"query": np.array(query_counts), "key": np.array(key_counts)}.items():
        arrays |= {f"{name}_first": counts.cumsum() - counts, f"{name}_count": counts}
    for name, counts in {"queries": query_counts, "keys": key_counts, "values": key_counts}.items():
        arrays[name] = random.standard_normal((sum(counts), HEADS, size), np.float32)
    arrays["key_bias"] = random.standard_normal(sum(key_counts), np.float32)
    arrays["query_scale"] = random.random(sum(query_counts), np.float32) / 2 + 0.1
    return arrays


def rows_of(arrays, name, text):
    first = arrays[f"{name}_first"][text]
    return slice(first, first + arrays[f"{name}_count"][text])


def expected(case, arrays):
    dst = np.zeros(arrays["queries"].shape)
    for text in np.flatnonzero(arrays["key_count"]):
        queries, keys = rows_of(arrays, "query", text), rows_of(arrays, "key", text)
        scores = np.einsum("qhd,khd->hqk", arrays["queries"][queries].astype(float), arrays["keys"][keys])
        terms = np.exp((scores + arrays["key_bias"][keys]) * arrays["query_scale"][queries, None])
        terms = np.tril(terms) if case.is_causal else terms
        dst[queries] = np.einsum("hqk,khd->qhd", terms / terms.sum(-1, keepdims=True), arrays["values"][keys])
    return dst


def run(case, arrays, *, longest=LONGEST, split=False):
    where = machine(case.on)
    built = build(Recipe.of(parse_step(config(case, len(arrays["key_count"]))), where.target))
    fenced = {name: fence(x, at_end=not split, slack=where.slack) for name, x in arrays.items()}
    dst = fenced["dst"] = fence(blank(arrays["queries"].shape, "f4"), at_end=not split, writable=True)
    driver.call(where.launcher or [], built, fenced, {"s0": longest}, task_by_task=split)
    assert not dst.spilled()
    return dst.array


CASES = [Case(is_free=False), Case(is_free=True, is_causal=True), Case(is_free=False, has_one_query=True)]
COUNTS = [  # of each text's queries, and of its keys
    ([5, 0, LONGEST, 7, 37], [5, 9, LONGEST, 0, 43]),
    ([1, 130, 2, 50, 0], [1, 17, 100, 50, 0]),
    ([0] * 5, [0] * 5),
]


@pytest.mark.parametrize("case", CASES)
def test_each_text_attends_to_its_own_rows(case):
    for query_counts, key_counts in COUNTS:
        arrays = inputs([1] * 5 if case.has_one_query else query_counts, key_counts)
        dst = run(case, arrays)
        np.testing.assert_allclose(dst, expected(case, arrays), atol=5e-6)
        np.testing.assert_array_equal(bits(run(case, arrays, split=True)), bits(dst))


def test_the_bits_of_a_text_depend_neither_on_the_others_nor_on_the_longest():
    case = Case(is_free=True, is_causal=True)
    arrays = inputs(*[[9, 1100, 30, 2, 70]] * 2)
    counts = np.array([0, 1100, 0, 0, 0])
    alone = run(case, arrays | {"query_count": counts, "key_count": counts}, longest=1100)
    rows = rows_of(arrays, "query", 1)
    np.testing.assert_array_equal(bits(run(case, arrays, longest=4000)[rows]), bits(alone[rows]))
    assert np.isnan(np.delete(alone, rows, axis=0)).all()


def test_the_rows_that_a_hidden_nan_reaches_do_not_depend_on_the_tasks():
    case = Case(is_free=True, is_causal=True)
    arrays = inputs(*[[9, 80, 30, 2, 70]] * 2)
    arrays["values"][-1] = np.nan
    np.testing.assert_array_equal(bits(run(case, arrays, split=True)), bits(run(case, arrays)))


ON = {name.partition(":")[0]: name for name in EVERY}
ROUNDED = [  # one for each arithmetic
    pytest.param(Case(True, is_causal, size=size, precision=precision, on=ON[target]), marks=marks)
    for target, precision, size, is_causal, marks in [
        ("avx512_vnni", "high", 64, True, ()),
        ("avx2_vnni", "low", 40, False, pytest.mark.thorough),
        ("amx", "medium", 40, True, pytest.mark.thorough),
        ("neon_i8mm", "medium", 40, False, pytest.mark.thorough),
    ]
    if target in ON
]


@pytest.mark.parametrize("case", ROUNDED)
def test_long_texts_are_rounded_within_the_level(case):
    error = 2 * NOISE[case.precision]  # of two products
    counts = [130, 5, 0, 531]
    arrays = inputs(counts, counts, case.size)
    dst = run(case, arrays, longest=600)
    right = expected(case, arrays)
    errors = [
        np.linalg.norm((dst - right)[rows]) / np.linalg.norm(right[rows]) for rows in np.split(range(666), [130, 135])
    ]
    assert errors[1] < 1e-6 < min(errors[::2]) and max(errors) < error

    # Other tasks, other texts and a hidden NaN change no bit.
    np.testing.assert_array_equal(bits(run(case, arrays, longest=531, split=True)), bits(dst))
    first = np.array([130, 0, 0, 0])
    alone = run(case, arrays | {"query_count": first, "key_count": first}, longest=130)
    np.testing.assert_array_equal(bits(alone[:130]), bits(dst[:130]))

    # Features of any scale, and a hidden key with a huge value.
    scales = 10 ** np.linspace(-5, 5, case.size, dtype="f4")
    arrays["key_bias"][7] = -np.inf
    arrays["values"][7] = 1e20
    right = expected(case, arrays)
    scaled = {
        "queries": arrays["queries"] * scales,
        "keys": arrays["keys"] / scales,
        "values": arrays["values"] * scales,
    }
    dst = run(case, arrays | scaled, longest=600) / scales
    assert np.linalg.norm(dst - right) / np.linalg.norm(right) < 3 * error
