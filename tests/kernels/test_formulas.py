"""Formulas as configs carry them, and as people read them."""

import json
import math

import pytest

from kernelgen.config import parse_step
from kernelgen.ir.algebra import argument
from kernelgen.ir.formulas import Apply, Formula, Load, Read, Reduction, Result, Store, content, number


def apply(function, *operands):
    return Apply(function, operands, "f32")


def softmax():
    x = Load("x", "f32", (argument("n"), 1))
    weight = apply("exp", apply("sub", x, Reduction("max", x, (1,), "f32")))
    quotient = apply("div", weight, Reduction("add", weight, (1,), "f32"))
    return Formula(Store("y", "f16", (argument("n"), 1), operand=Apply("cast", (quotient,), "f16")))


def test_shared_terms_and_reductions_are_printed_once():
    assert str(softmax()).splitlines() == [
        "t0 = x[n*i0 + i1]",
        "t1 = reduce<max>(t0 for i1)",
        "t2 = exp(t0 - t1)",
        "t3 = reduce<add>(t2 for i1)",
        "y[n*i0 + i1] = cast<f16>(t2 / t3)",
    ]


def test_json_keeps_what_is_shared_and_what_each_term_depends_on():
    again = Formula.from_json(json.loads(json.dumps(softmax().to_json())))
    assert again == softmax() and len(again.terms) == 8
    assert [term.axes for term in again.of_kind(Reduction)] == [{0}, {0}]


@pytest.mark.parametrize("value, dtype", [(-0.0, "f32"), (-math.inf, "f16"), (math.nan, "f64"), (1 - 2**63, "s64")])
def test_a_number_passes_through_strict_json_unchanged(value, dtype):
    text = json.dumps(Formula(number(value, dtype)).to_json(), allow_nan=False)
    again = Formula.from_json(json.loads(text)).root
    assert repr(again.value) == repr(value)
    assert content(again) == content(number(value, dtype)) != content(number(0, dtype))


def test_the_arrays_that_a_fused_product_reads_are_its_arguments():
    root = apply("fma", Result("f32"), Read("gain", "channel", "f16"), Read("skip", "full", "f32"))
    config = parse_step({"op": "matmul", "m": None, "n": 3, "k": 2, "formula": Formula(root).to_json()})
    arguments = {x.name: (x.dtype, x.shape) for x in config.signature().arguments}
    assert (arguments["gain"], arguments["skip"], config.post_ops) == (("f16", (3,)), ("f32", ("m", 3)), ())


def test_a_formula_that_an_earlier_release_stored_is_refused_like_any_bad_config():
    with pytest.raises(ValueError, match="'result' is no kind of term"):
        parse_step({"op": "matmul", "m": 1, "n": 3, "k": 2, "formula": [{"op": "result", "dtype": "f32"}]})
