"""The coarse functions keep the bounds that `maths/coarse.py` states."""

import math

import numpy as np
import pytest

from kernelgen.maths import coarse, functions
from support.functions import execute
from support.guard import blank
from support.machines import BEST, DISTINCT

SPECIAL = [0, 1e-30, -1e-30, 87, -87, 88.5, -88.5, 200, -200, 3e38, -3e38, np.inf, -np.inf, np.nan]
X = np.float32([*np.linspace(-12, 12, 4096 - len(SPECIAL)), *SPECIAL])
BOUNDS = {"near": (1.1e-4, 2e-5), "rough": (2e-3, 4e-4)}
TAILS = {
    "gelu_erf": np.vectorize(lambda t: math.erfc(t / math.sqrt(2)) / 2),
    "gelu_tanh": lambda t: 1 / (1 + np.exp(math.sqrt(8 / math.pi) * (t + 0.044715 * t**3))),
}


def computed(on):
    def body(f, x, out):
        for i in f.loop(0, len(X), 4):
            for row, name in enumerate(coarse.FUNCTIONS):
                out.at(row, i).store(functions.compute(name, [x.at(i).load(4)]))

    out = execute(body, on, x=X, out=blank((len(coarse.FUNCTIONS), len(X)), "f4"))["out"]
    return dict(zip(coarse.FUNCTIONS, out.astype("f8"), strict=True))


@pytest.mark.parametrize("on", DISTINCT)
@np.errstate(all="ignore")
def test_bounds(on):
    got, x = computed(on), X.astype("f8")
    for grade, (relative, absolute) in BOUNDS.items():
        negative = ~(x > 0)
        np.testing.assert_allclose(got[f"{grade}_exp_of_negative"][negative], np.exp(x[negative]), relative, 2e-38)
        np.testing.assert_allclose(got[f"{grade}_logistic"], 1 / (1 + np.exp(-x)), relative, 2e-38)
        for name, tail in TAILS.items():
            t = np.minimum(abs(x), 50)
            scale = np.where(x == 0, 1, np.minimum(t, 1))
            right = np.maximum(x, 0) - t * tail(t)
            np.testing.assert_allclose(got[f"{grade}_{name}"] / scale, right / scale, 1e-7, absolute)


def test_a_hidden_key_has_no_weight_and_the_largest_has_one():
    got = computed(BEST)
    for grade in BOUNDS:
        assert not got[f"{grade}_exp_of_negative"][X < -87].any()
        assert (got[f"{grade}_exp_of_negative"][X == 0] == 1).all()
