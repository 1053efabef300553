"""Products that round their operands keep each level's promise, whatever the data."""

import itertools

import numpy as np
import pytest

from kernelgen import reference
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.ops.matmul import Multiplication
from support.graphs import thorough
from support.kernels import bits, check, run
from support.machines import BEST, EVERY

LAYER = {"op": "matmul", "m": None, "n": 83, "k": 651, "weights": {"const": True}}
# The error's RMS over the result's, on ordinary data.
USUAL_ERROR = {"high": 2e-4, "medium": 3e-3, "low": 1.5e-2}
# One machine for each arithmetic that a level has.
FORMS = [
    (level, on)
    for on in EVERY
    for level, targets in {
        "high": ("sse41", "avx", "avx2", "avx512_vnni", "amx"),
        "medium": ("avx2_vnni", "amx", "neon_i8mm"),
        "low": ("sse41", "avx2", "avx512", "avx2_vnni", "avx512_vnni", "amx", "neon_dot", "neon_i8mm"),
    }.items()
    if on.partition(":")[0] in targets
]


def operands(config, m=9, seed=0):
    arguments = reference.example(parse(config), seed, m=m)
    return arguments["src"], arguments["weights"]


def relative_error(got, src, weights, axis=None):
    right = src.astype("f8") @ weights.astype("f8")
    return np.max(np.linalg.norm(got - right, axis=axis) / np.linalg.norm(right, axis=axis))


def multiplied(config, on, src, weights):
    return check(config, on, arguments={"src": src.astype("f4"), "weights": weights.astype("f4")})["dst"]


def survives_hard_inputs(config, on):
    """One kernel takes them all, since building it is what costs."""
    level = config["precision"]
    usual = USUAL_ERROR[level]
    rng = np.random.default_rng(0)
    src, weights = operands(config, m=37)
    (m, k), n = src.shape, weights.shape[1]

    plain = multiplied(config, on, src, weights)
    assert relative_error(plain, src, weights) < usual

    # Parallel vectors make the largest sums. Equal elements all round the same way, up at some of these lengths.
    lengths = np.linspace(1, k, max(m, n)).astype(int)
    for shape in (np.ones(k), rng.choice([-1, 1], k), rng.standard_normal(k)):
        vectors = shape * (np.arange(k) < lengths[:, None])
        multiplied(config, on, vectors[-m:], vectors[-n:].T)
    multiplied(config, on, np.eye(m, k), -np.eye(k, n))

    # A row's bits depend on no other row, nor on their number.
    odd = src.copy()
    odd[0], odd[1, 5], odd[2, -1], odd[3, 300], odd[4] = 0, np.nan, np.inf, -np.inf, odd[4] * 1e30
    got = multiplied(config, on, odd, weights)
    assert not got[0].any() and not np.isfinite(got[1:4]).any()
    assert np.array_equal(bits(got[5:]), bits(plain[5:]))
    for rows in (1, 2, 7):
        assert np.array_equal(bits(multiplied(config, on, src[-rows:], weights)), bits(plain[-rows:]))

    odd = weights.copy()
    odd[:, 0], odd[7], odd[9, 1], odd[-1, 2] = 0, 0, np.nan, np.inf
    got = multiplied(config, on, src, odd)
    assert not got[:, 0].any() and not np.isfinite(got[:, 1:3]).any()
    assert relative_error(got[:, 3:], src, odd[:, 3:]) < usual

    extremes = [(3e37, 1), (1, 3e37), (3e37, 1e-30), (1e-30, 1e30), (1e19, 1e18), (1e-15, 1e-15)]
    if level == "high":
        extremes += [(1e-38, 1), (1, 1e-37), (1e-41, 1e30), (1e30, 1e-39)]
    for a, b in extremes:
        scaled = (src * np.float32(a), weights * np.float32(b))
        assert relative_error(multiplied(config, on, *scaled), *scaled) < 2 * usual, (a, b)

    # Raw features: the weights make up for their scales, or do not. Then outputs that differ as much.
    for scales in (10 ** rng.uniform(-5, 5, k), np.where(np.arange(k) == 3, 1e10, 1), np.where(np.arange(k), 1e10, 1)):
        for scaled in ((src * scales, weights / scales[:, None]), (src * scales, weights)):
            assert relative_error(multiplied(config, on, *scaled), *scaled) < 3 * usual
    scaled = src, weights * 10 ** np.linspace(-5, 5, n)
    assert relative_error(multiplied(config, on, *scaled), *scaled, axis=0) < 3 * usual
    if config["weights"].get("const"):
        scaled = src, weights * np.where(np.arange(n) == 3, 1e10, 1)
        assert relative_error(multiplied(config, on, *scaled), *scaled, axis=0) < 3 * usual


ALWAYS = [("high", BEST), ("low", BEST), ("high", "amx:emulated"), ("low", "avx512_vnni:emulated")]


@pytest.mark.parametrize(
    ("level", "on"),
    [form if form in ALWAYS else thorough(*form) for form in itertools.product(USUAL_ERROR, EVERY)],
)
def test_hard_inputs(level, on):
    survives_hard_inputs(LAYER | {"precision": level}, on)


@pytest.mark.parametrize(
    ("level", "on"),
    [("high", "avx512_vnni:emulated"), thorough("low", "avx2_vnni:emulated"), thorough("medium", "amx:emulated")],
)
def test_hard_inputs_with_weights_that_are_not_const(level, on):
    survives_hard_inputs(LAYER | {"precision": level, "weights": {}}, on)


CONST, TURNED = {"const": True}, {"transposed": True}
OTHER_LAYERS = [
    {"m": 13, "n": 64, "k": 256, "weights": CONST | TURNED, "bias": "f32"},
    {"m": 1, "n": 300, "k": 4500, "post_ops": ["gelu"]},
    {"m": 40, "n": 130, "k": 130, "src": TURNED, "dst": TURNED},
    {"m": 7, "batch": 2, "src": {"dtype": "f16", "strided": True}, "weights": CONST | {"dtype": "f16"}},
    {"m": 5, "weights": CONST | TURNED | {"dtype": "bf16", "scale": "channel"}, "dst": "bf16"},
    {"m": 5, "weights": CONST | {"dtype": "u8", "scale": "channel", "zero_point": "channel"}},
    {"m": 5, "weights": CONST | TURNED | {"dtype": "s8", "zero_point": "tensor"}},
    {"m": 5, "weights": CONST | {"dtype": "u4", "scale": "group", "group": 32}},
]
OTHER_OPS = [  # with their runtime sizes
    ({"op": "matmul", "m": 100, "n": None, "k": None, "batch": 3}, {"n": 50, "k": 601}),
    ({"op": "matmul", "m": 97, "n": 70, "k": 300, "src": TURNED, "weights": TURNED, "dst": TURNED}, {}),
    ({"op": "brgemm", "m": 14, "n": 130, "k": 130, "weights": CONST, "virtual_padding": True}, {}),
    ({"op": "brgemm", "m": 96, "n": 70, "k": 300, "addressing": "offset", "beta": 1}, {}),
    ({"op": "rnn", "cell": "lstm", "steps": None, "batch": 1, "input": 300, "hidden": 70}, {"steps": 9}),
    ({"op": "rnn", "cell": "gru", "steps": 3, "batch": None, "input": 20, "hidden": 270}, {"batch": 7}),
]


@pytest.mark.covering
@pytest.mark.parametrize(("level", "on"), FORMS)
@pytest.mark.parametrize(("config", "sizes"), [*((LAYER | fields, {}) for fields in OTHER_LAYERS), *OTHER_OPS])
def test_other_configs(config, sizes, level, on):
    check(config | {"precision": level}, on, **sizes)


@pytest.mark.parametrize(("level", "share"), [("high", 0.52), ("low", 0.3)])
def test_rounded_weights_are_smaller(level, share):
    config = parse(LAYER | {"n": 1024, "k": 1024, "precision": level})
    for recipe in (Recipe.of(config, target) for target in ("avx2", "avx512_vnni", "amx")):
        assert Multiplication(config, recipe.target, recipe.schedule).matrix_bytes < share * 4 * 1024**2


def test_an_empty_sum_on_tiles():
    check({"op": "matmul", "m": 100, "n": 40, "k": None, "bias": "f32", "precision": "low"}, "amx:emulated", k=0)


@pytest.mark.parametrize("sizes", [{"k": 16}, {"n": 8}, {"k": 40, "n": 40}])
def test_a_product_too_small_to_gain_keeps_f32(sizes):
    config = LAYER | {"m": 4} | sizes
    arguments = reference.example(parse(config))
    assert np.array_equal(
        run(config | {"precision": "low"}, BEST, arguments)["dst"], run(config, BEST, arguments)["dst"]
    )
