import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import evaluate
from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.quantize import compress
from support import needs
from support.kernels import check

# The widest gap between neighbouring values, as a share of the group's largest magnitude.
GAPS = {"u4": 2 / 15, "s4": 1 / 7, "u8": 2 / 255, "s8": 1 / 127, "nf4": 0.304, "f4_e2m1": 2 / 6}


def real_weights(config, arguments):
    return evaluate(parse(config), arguments | {"src": np.eye(config["k"], dtype=np.float32)})["dst"]


def uneven(k, n):
    """Weights whose size differs from channel to channel and along k."""
    rng = np.random.default_rng(0)
    return (rng.standard_normal((k, n)) * np.geomspace(1e-2, 10, k)[:, None] * rng.uniform(0.1, 3, n)).astype("f4")


@pytest.mark.parametrize("dtype", GAPS)
@pytest.mark.parametrize(("group", "scale_dtype"), [(16, "f16"), (48, "bf16"), (4096, "f32"), (None, "f32")])
def test_each_weight_is_within_half_a_step(dtype, group, scale_dtype):
    weights = uneven(101, 9)
    weights[:48, 0], weights[:, 1] = 0, abs(weights[:, 1])
    config, arguments = compress(weights, dtype, group=group, scale_dtype=scale_dtype)
    starts = range(0, 101, group or 101)
    largest = np.maximum.reduceat(abs(weights), starts)[np.arange(101) // (group or 101)]
    assert (abs(real_weights(config, arguments) - weights) <= largest * GAPS[dtype] / 2 * 1.01).all()
    assert {a.name for a in parse(config).signature().arguments} == {"src", "dst", *arguments}


@pytest.mark.parametrize("dtype", GAPS)
def test_the_result_runs_as_it_is(dtype):
    config, arguments = compress(uneven(70, 19), dtype, quantize=16 if dtype[0] in "us" else None)
    check(config, arguments=arguments | {"src": uneven(3, 70)})


def test_transposed_and_large_weights_give_the_same_codes():
    weights = uneven(600, 1000)
    whole, transposed, part = compress(weights), compress(weights.T.copy(), transposed=True), compress(weights[:, 990:])
    assert whole.config == transposed.config
    assert all(np.array_equal(whole.arguments[name], transposed.arguments[name]) for name in whole.arguments)
    assert np.array_equal(whole.arguments["weights"][990:], part.arguments["weights"])


@pytest.mark.parametrize("dtype", ["u4", "s8", "nf4"])
@pytest.mark.parametrize("clip", [False, True])
def test_weights_too_small_for_f16_scales_keep_their_values(dtype, clip):
    weights = uneven(64, 4)
    assert compress(weights, dtype, clip=clip).config["weights"]["scale_dtype"] == "f16"
    weights[:32, 1] *= 1e-8
    config, arguments = compress(weights, dtype, clip=clip)
    assert config["weights"]["scale_dtype"] == "f32"
    assert abs(real_weights(config, arguments) - weights)[:32, 1].max() < 0.16 * abs(weights[:32, 1]).max()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("group", [16, None])
@pytest.mark.parametrize("clip", [False, True])
def test_empty_weights(shape, group, clip):
    assert real_weights(*compress(np.zeros(shape), group=group, clip=clip)).shape == shape


@pytest.mark.parametrize(("dtype", "low", "high"), [("s8", -127, 127), ("u4", -3, 12)])
def test_weights_that_were_rounded_already_keep_their_values(dtype, low, high):
    weights = np.linspace(low, high, 32).round()[:, None] * np.geomspace(1e-3, 1, 200).astype("f2")
    assert np.array_equal(real_weights(*compress(weights, dtype)), weights)


def test_a_bf16_torch_tensor():
    weights = needs.module("torch").from_numpy(uneven(32, 4)).bfloat16()
    assert np.array_equal(real_weights(*compress(weights)), real_weights(*compress(weights.float().numpy())))


@pytest.mark.parametrize(
    ("weights", "options", "error", "message"),
    [
        (np.ones(4), {}, ArgumentError, "weights: expected a matrix"),
        (np.ones((4, 4), int), {}, ArgumentError, "weights: expected the type"),
        (np.full((4, 4), np.nan), {}, ArgumentError, "weights: NaN"),
        (np.full((4, 4), 1e7), {}, ArgumentError, "f16 cannot hold"),
        (np.ones((4, 4)), {"dtype": "u3"}, ConfigError, "dtype: expected one of"),
        (np.ones((4, 4)), {"group": 24}, ConfigError, "group: expected a positive multiple of 16"),
        (np.ones((4, 4)), {"quantize": True}, ConfigError, "quantize: expected a whole number"),
    ],
)
def test_bad_input_is_named(weights, options, error, message):
    with pytest.raises(error, match=message):
        compress(weights, **options)
