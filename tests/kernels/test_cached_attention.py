"""A decoder's attention: few queries or many, on a cache of each type, with the same bits."""

from typing import NamedTuple

import numpy as np
import pytest

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse_step
from kernelgen.ir.formulas import Apply, Counter, Formula, Load, Number, Reduction, Result
from kernelgen_client.contract.caches import row_bytes
from kernelgen_client.models.cache_types import as_own, as_stored
from support import driver
from support.guard import blank, fence
from support.kernels import bits, build
from support.machines import BEST, WIDTHS, machine

HEAD, REPEAT, QUERY, KEY = range(4)
SIZES = [f"s{i}" for i in range(7)]  # the four extents, the two strides of the queries' batch, and that of the cache


class Case(NamedTuple):
    dtype: str
    size: int = 32
    on: str = BEST
    gap: int = 0  # the elements between two keys, as where the heads lie side by side

    @property
    def past(self):
        own = {"dtype": "f32", "size": self.size if self.dtype == "s8" else None}
        return {"name": "past", "dtype": self.dtype, "own": own}


def config(case):
    last = Apply("add", (Counter(QUERY), Load("position", "s64", ())), "s64")
    first = Apply("sub", (last, Load("window", "s64", ())), "s64")
    is_seen = Apply("at_most", (first, Counter(KEY)), "bool"), Apply("at_most", (Counter(KEY), last), "bool")
    scores = Result("f32", (HEAD, REPEAT, QUERY, KEY))
    logits = Apply("where", (Apply("and", is_seen, "bool"), scores, Number(-np.inf, "f32")), "f32")
    shifted = Apply("sub", (logits, Reduction("larger", logits, (KEY,), "f32")), "f32")
    terms = Apply("exp_of_negative", (shifted,), "f32")
    factor = Apply("div", (Number(1.0, "f32"), Reduction("add", terms, (KEY,), "f32")), "f32")
    size = case.size
    pitch = (row_bytes(size) if case.dtype == "s8" else size) + case.gap
    by_query = SIZES[4:6]
    cache = {"batch": [SIZES[6], 0], "dtype": case.dtype}
    return {
        "op": "attention",
        "extents": SIZES[:4],
        "parallel": [HEAD, REPEAT, QUERY],
        "row": [KEY],
        "vector": KEY,
        "formula": Formula(Apply("mul", (terms, factor), "f32")).to_json(),
        "arrays": ["queries", "keys", "values", "dst", "position", "window", "live"],
        "runtime_sizes": SIZES,
        "depth": size,
        "width": size,
        "queries": {"batch": by_query, "rows": size, "columns": 1},
        "keys": cache | {"rows": 1, "columns": pitch},
        "values": cache | {"rows": pitch, "columns": 1},
        "dst": {"batch": by_query, "rows": size, "columns": 1},
        "first_key": Formula(first).to_json(),
        "last_key": Formula(last).to_json(),
        "live_values": Formula(Load("live", "s64", ())).to_json(),
    }


def run(case, queries, keys, values, position, window, *, split=False):
    """The first query has this position. Slots that no query sees hold NaN."""
    live = position + queries.shape[2]
    arrays = {"queries": queries, "position": [position], "window": [window], "live": [live]}
    for name, cache in {"keys": keys, "values": values}.items():
        arrays[name] = np.pad(cache, [(0, 0), (0, 0), (0, case.gap)])
        arrays[name][:, live:].view(np.uint8)[...] = 0xFF
        arrays[name][:, : max(position - window - 512, 0)].view(np.uint8)[...] = 0xFF
    where = machine(case.on)
    built = build(Recipe.of(parse_step(config(case)), where.target))
    fenced = {name: fence(x, at_end=not split, slack=where.slack) for name, x in arrays.items()}
    dst = fenced["dst"] = fence(blank(queries.shape, "f4"), at_end=not split, writable=True)
    strides = queries[0].size, queries[0, 0].size, arrays["keys"][0].size
    sizes = dict(zip(SIZES, (*queries.shape[:3], keys.shape[1], *strides), strict=True))
    driver.call(where.launcher or [], built, fenced, sizes, task_by_task=split)
    assert not dst.spilled()
    return dst.array


def expected(case, queries, keys, values, position, window):
    keys, values = (as_own(x, case.past).astype(float) for x in (keys, values))
    behind = position + np.arange(queries.shape[2])[:, None] - np.arange(keys.shape[1])
    terms = np.exp(queries @ keys[:, None].swapaxes(2, 3)) * ((behind >= 0) & (behind <= window))
    return terms / terms.sum(-1, keepdims=True) @ values[:, None]


TOKENS = 24
CONTEXTS = [  # the slots, the first token's position, and the window
    (TOKENS, 0, 9999),
    (70, 0, 9999),
    (70, 46, 9999),
    (530, 500, 9999),
    (1301, 1277, 9999),
    (1301, 1270, 300),
]
FEW = [(1, 0, 1), (1, 7, 2), (3, 23, 1), (2, 10, 2), (1, 12, 5), (3, 9, 2), (1, 17, 7), (2, 20, 4), (3, 19, 5)]
CASES = [
    Case("f32"),
    Case("f16", 48, gap=48),
    Case("s8", 24),
    *(
        pytest.param(case, marks=pytest.mark.thorough)
        for on in WIDTHS
        for case in (Case("f32", 80, on, gap=80), Case("f16", 64, on), Case("s8", 128, on), Case("s8", 5, on))
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_token_has_the_same_bits_alone_and_in_a_prompt(case):
    random = np.random.default_rng(0)
    for number, (slots, position, window) in enumerate(CONTEXTS):
        queries = random.standard_normal((2, 3, TOKENS, case.size), np.float32) / np.float32(case.size**0.5)
        keys, values = (as_stored(random.standard_normal((2, slots, case.size), np.float32), case.past) for _ in "kv")
        prompt = run(case, queries, keys, values, position, window)
        error = 2e-6 + (6e-5 * case.size if case.dtype == "s8" else 0)  # a query is rounded in steps of its 1-norm
        np.testing.assert_allclose(prompt, expected(case, queries, keys, values, position, window), atol=error)
        for repeats, first, count in FEW:
            few = np.s_[:, :repeats, first : first + count]
            result = run(case, queries[few], keys, values, position + first, window, split=(number + first) % 2 == 0)
            np.testing.assert_array_equal(bits(result), bits(prompt[few]))
