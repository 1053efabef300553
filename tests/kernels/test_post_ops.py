"""The epilogue alone: with k = 0, adding an argument hands the next post-op exactly the values that a test chose."""

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.config.post_ops import BINARY_NAMES, ELTWISE_NAMES
from kernelgen.reference import eltwise, example
from kernelgen.reference.bounds import Expected, RoundedStep
from support.kernels import check, load, run
from support.machines import BEST, DISTINCT

ACTIVATIONS = [{"op": name} for name in ELTWISE_NAMES if name not in ("clip", "pow", "linear")] + [
    {"op": "clip", "alpha": -0.5, "beta": 6},
    {"op": "linear", "alpha": -0.75, "beta": 0.25},
    {"op": "pow", "alpha": 0.5, "beta": 1.5},
]
PARAMETERS = [
    *({"op": "pow", "beta": beta} for beta in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1 / 3, 7, 20.5, 101, -64)),
    *({"op": "pow", "alpha": alpha, "beta": beta} for alpha in (-2, -1e-9) for beta in (1.5, 3, -2, 101)),
    *({"op": "relu", "alpha": alpha} for alpha in (0.1, -2, 3)),
    *({"op": "soft_relu", "alpha": alpha} for alpha in (-1, 0.01, 50)),
    *({"op": "swish", "alpha": alpha} for alpha in (1.702, -1, 0)),
    {"op": "elu", "alpha": 30},
    {"op": "clip", "alpha": 1, "beta": -1},
    {"op": "hardswish", "alpha": -0.2, "beta": 0.25},
]
SPECIALS = np.float32([np.nan, np.inf, -np.inf, 0, 1, -1, 3.4028235e38, -3.4028235e38, 1.17549435e-38, 88.72, -87.33])


def sweep():
    """Every binade at many points, the range where activations bend, the neighbours of 1, and ties."""
    rng = np.random.default_rng(0)
    normal = rng.integers(0x0080_0000, 0x7F80_0000, 8000, np.uint32).view(np.float32)
    near_one = (0x3F80_0000 + np.arange(-200, 200, dtype=np.int32)).view(np.float32)
    parts = [normal, rng.uniform(0, 10, 8000), rng.uniform(10, 110, 2000), near_one, np.arange(0, 9, 0.5) + 2**23 - 4]
    magnitudes = np.concatenate([*parts, np.arange(0, 9, 0.5)]).astype(np.float32)
    return np.concatenate([SPECIALS, magnitudes, 0 - magnitudes, SPECIALS])[None]  # no -0, which adding would lose


def after(x, on, *post_ops, **arguments):
    config = {"op": "matmul", "m": 1, "n": None, "k": 0, "post_ops": [{"op": "add", "arg": "x"}, *post_ops]}
    empty = {"src": np.empty((1, 0)), "weights": np.empty((0, x.size))}
    return run(config, on, empty | {"x": x} | arguments)["dst"]


def assert_accurate(activation, on):
    x, (step,) = sweep(), parse({"op": "matmul", "m": 1, "n": 1, "k": 1, "post_ops": [activation]}).post_ops
    got = after(x, on, activation)
    with np.errstate(all="ignore"):
        exact = Expected(
            x.astype(np.float64), lambda: 0, [RoundedStep(eltwise.function(step), *eltwise.tolerance(step))]
        )
        assert exact.mismatch(got) is None


@pytest.mark.covering
@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda step: step["op"])
def test_accuracy_over_all_of_f32(activation, on):
    assert_accurate(activation, on)


@pytest.mark.parametrize("activation", PARAMETERS, ids=lambda step: "-".join(map(str, step.values())))
def test_accuracy_with_other_parameters(activation):
    assert_accurate(activation, BEST)


@pytest.mark.covering
@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize("name", BINARY_NAMES)
def test_binary_ops_on_each_pair_of_special_values(name, on):
    values = np.float32([np.nan, np.inf, -np.inf, 0, 1, -3, 1e19, 3e38])
    x, y = (axis.reshape(1, -1) for axis in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = eltwise.BINARY[name](x, y)
    np.testing.assert_allclose(after(x, on, {"op": name, "arg": "y"}, y=y), expected, rtol=2**-22, atol=2**-126)


def test_the_longest_chain():
    kinds = ["tensor", "row", "channel", "full"]
    chain = [step for i in range(17) for step in ({"op": "add", "arg": f"x{i}", "broadcast": kinds[i % 4]}, "tanh")]
    check({"op": "matmul", "m": 7, "n": 37, "k": 5, "post_ops": [*chain, "sum", "gelu"]})


def test_an_argument_may_have_any_free_name():
    names = ["bias", "m", "self", "packed", "src_scale", "acc", "int"]
    chain = [{"op": "add", "arg": name, "broadcast": "channel"} for name in names]
    check({"op": "matmul", "m": None, "n": 19, "k": 5, "post_ops": chain})


@pytest.mark.parametrize("k", [3, 5000])
def test_dst_may_be_the_residual(k):
    config = {"op": "matmul", "m": 37, "n": 75, "k": k, "post_ops": [{"op": "add", "arg": "residual"}, "relu"]}
    arguments = example(parse(config))
    expected = check(config, arguments=arguments)["dst"]
    assert np.array_equal(load(config)(**arguments, dst=arguments["residual"]), expected)
