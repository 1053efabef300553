"""Integer products are exact on every target."""

import numpy as np
import pytest

from kernelgen.reference import NUMPY_TYPES
from support.kernels import run
from support.machines import BEST, EVERY


def extremes(dtype, shape, seed):
    limits = np.iinfo(NUMPY_TYPES[dtype])
    values = np.random.default_rng(seed).choice([limits.min, limits.max], shape)
    values[0], values[1] = limits.min, limits.max
    return values


@pytest.mark.parametrize("on", EVERY)
def test_a_pair_of_products_does_not_saturate_at_16_bits(on):
    config = {"op": "matmul", "m": 1, "n": 1, "k": 2, "src": "u8", "weights": "s8", "dst": "s32"}
    assert run(config, on, {"src": [[255, 255]], "weights": [[127], [127]]})["dst"].item() == 64770


@pytest.mark.covering(always=lambda src, weights, on: on == BEST)
@pytest.mark.parametrize("on", EVERY)
@pytest.mark.parametrize(("src", "weights"), [("u8", "s8"), ("s8", "s8"), ("u8", "u8"), ("s8", "u8")])
def test_sums_beyond_the_precision_of_f32(src, weights, on):
    m, n, k = 18, 35, 4099
    config = {"op": "matmul", "m": m, "n": n, "k": k, "dst": "s32", "src": {"dtype": src, "zero_point": "tensor"}}
    config["weights"] = {"dtype": weights, "zero_point": "channel", "const": src == weights}
    a, b, b_zero = extremes(src, (m, k), 0), extremes(weights, (n, k), 1).T, extremes(weights, n, 2)[::-1]
    for a_zero in (0, a.min() + 1, a.max()):
        expected = (a - a_zero) @ (b - b_zero)
        assert abs(expected).max() > 2**24
        got = run(config, on, {"src": a, "weights": b, "src_zero_point": a_zero, "weights_zero_point": b_zero})
        np.testing.assert_array_equal(got["dst"], expected)


@pytest.mark.covering
@pytest.mark.parametrize("on", EVERY)
@pytest.mark.parametrize(
    ("op", "const", "fixed"),
    [
        ("matmul", False, True),
        ("matmul", True, True),
        ("matmul", False, False),
        ("brgemm", False, True),
        ("brgemm", True, True),
        ("conv2d", True, True),
    ],
)
def test_a_sum_beyond_s32_reaches_a_float_dst(op, const, fixed, on):
    m, n, k = 9, 19, 70_000
    config = {"op": op, "src": {"dtype": "u8", "zero_point": "tensor"}, "dst": "f32"}
    config["weights"] = {"dtype": "s8", "zero_point": "channel", "const": const}
    a, b, b_zero = extremes("u8", (m, k), 0), extremes("s8", (n, k), 1), np.arange(n) - 9
    expected = (a - 3) @ (b.T - b_zero)
    assert abs(expected).max() > 2**31
    if op == "matmul":
        config |= {"m": m, "n": n, "k": k if fixed else None}
        b = b.T
    elif op == "brgemm":
        config |= {"m": m, "n": n, "k": k // 20}
        a, b = a.reshape(m, 20, -1).swapaxes(0, 1), b.T.reshape(20, -1, n)
    else:
        config |= {"shape": [m, k // 4, 2, 2], "out_channels": n, "kernel": [2, 2], "layout": "nchw"}
        a, b = a.reshape(m, -1, 2, 2), b.reshape(n, -1, 2, 2)
    got = run(config, on, {"src": a, "weights": b, "src_zero_point": 3, "weights_zero_point": b_zero})
    np.testing.assert_allclose(got["dst"].reshape(m, n), expected, rtol=2**-20, atol=2**4)


def test_brgemm_adds_to_its_accumulator_exactly():
    config = {"op": "brgemm", "m": 3, "n": 5, "k": 7, "src": "s8", "weights": "s8", "dst": "s32", "beta": 1}
    a, b, acc = extremes("s8", (4, 3, 7), 0), extremes("s8", (4, 7, 5), 1), np.arange(15).reshape(3, 5) + 2**30 + 1
    got = run(config, BEST, {"src": a, "weights": b, "acc": acc})
    np.testing.assert_array_equal(got["dst"], (a @ b).sum(0) + acc)
