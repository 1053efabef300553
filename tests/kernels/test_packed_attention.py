"""Attention over texts that lie packed together, each with rows of its own."""

from typing import NamedTuple

import numpy as np
import pytest

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse_step
from kernelgen.ir import algebra
from kernelgen.ir.formulas import Apply, Counter, Formula, Load, Number, Reduction, Result
from support import driver
from support.guard import blank, fence
from support.kernels import bits, build
from support.machines import BEST, machine

TEXT, HEAD, QUERY, KEY = range(4)
HEADS, SIZE, LONGEST = 2, 20, 300
ROW = HEADS * SIZE


class Case(NamedTuple):
    is_free: bool
    is_causal: bool = False
    has_one_query: bool = False  # for each text, in an array that is not packed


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
    by_row = {"batch": [0, SIZE], "rows": ROW, "columns": 1}
    by_query = by_row | {"batch": [ROW, SIZE]} if case.has_one_query else by_row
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
        "depth": SIZE,
        "width": SIZE,
        "queries": by_query,
        "keys": by_row | {"rows": 1, "columns": ROW},
        "values": by_row,
        "dst": by_query,
        "last_key": Formula(Counter(QUERY)).to_json() if case.is_causal else None,
        "query_rows": None if case.has_one_query else entry_rows("query"),
        "key_rows": entry_rows("key"),
    }


def inputs(query_counts, key_counts):
    random = np.random.default_rng(0)
    arrays = {}
    for name, counts in {"query": np.array(query_counts), "key": np.array(key_counts)}.items():
        arrays |= {f"{name}_first": counts.cumsum() - counts, f"{name}_count": counts}
    for name, counts in {"queries": query_counts, "keys": key_counts, "values": key_counts}.items():
        arrays[name] = random.standard_normal((sum(counts), HEADS, SIZE), np.float32)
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
    where = machine(BEST)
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
