"""A row of dst depends on its own row of src and on no other."""

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import example
from support.kernels import bits, check, run
from support.machines import DISTINCT, EVERY, is_made_for

U4 = {"dtype": "u4", "scale": "group", "zero_point": "group", "group": 32}
TYPES = {
    "f32": ({}, {}),
    "bf16": ({"dtype": "bf16"}, {"dtype": "bf16"}),
    "u4": ({}, U4),
    "quantize": ({"quantize": 32}, U4),
}


def layer(types, n, k, **fields):
    src, weights = TYPES[types]
    return {"op": "matmul", "m": None, "n": n, "k": k, "src": src, "weights": weights | {"const": True}} | fields


@pytest.mark.covering(always=lambda types, on: is_made_for("int8" if types == "quantize" else types, on))
@pytest.mark.parametrize("on", EVERY)
@pytest.mark.parametrize("types", TYPES)
def test_nan_and_infinity_stay_in_their_rows(types, on):
    config = layer(types, 21, 71)  # an odd k, so that a padded pair or quad would reach into the next row
    for m in (4, 35):
        arguments = example(parse(config), m=m)
        clean = run(config, on, arguments)["dst"]
        arguments["src"][1, 0], arguments["src"][-2, -1] = np.nan, np.inf
        spoilt = run(config, on, arguments)["dst"]
        assert np.isnan(spoilt[1]).all() and not np.isfinite(spoilt[-2]).any()
        assert np.array_equal(np.delete(spoilt, [1, -2], 0), np.delete(clean, [1, -2], 0))


@pytest.mark.covering
@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize("types", TYPES)
def test_batch_invariant_rows_have_the_same_bits_for_every_m(types, on):
    config = layer(types, 70, 1100, batch_invariant=True, bias="f32", post_ops=["gelu"])
    arguments = example(parse(config), m=75)
    prefill = check(config, on, arguments=arguments)["dst"]
    for m in (1, 2, 3, 8, 9, 33):
        decoded = run(config, on, arguments | {"src": arguments["src"][-m:]})["dst"]
        assert np.array_equal(bits(decoded), bits(prefill[-m:])), f"m = {m}"


def test_batch_invariance_holds_between_kernels_of_fixed_m():
    config = layer("f32", 70, 1100, batch_invariant=True)
    arguments = example(parse(config), m=40)
    rows = [run(config | {"m": m}, DISTINCT[0], arguments | {"src": arguments["src"][:m]})["dst"][0] for m in (1, 40)]
    assert np.array_equal(*rows)


@pytest.mark.parametrize("on", DISTINCT)
def test_quantised_blocks_of_zeros_and_of_tiny_values(on):
    config = layer("quantize", 21, 71)
    arguments = example(parse(config), m=4)
    arguments["src"][0], arguments["src"][1, 32:64] = 0, 0
    arguments["src"][2, :32] *= 1e-38  # 127 over the largest of these is no f32
    arguments["src"][3] *= 1e30
    assert not check(config, on, arguments=arguments)["dst"][0].any()
