"""Elementwise functions at huge, subnormal and special values, in each float type and on each kind of target."""

import math

import ml_dtypes
import numpy as np
import pytest

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.planning import linking
from support import walker
from support.graphs import Net, config_of, single, thorough
from support.machines import BEST, CONVERTING, machine

WIDE = np.longdouble
FUNCTIONS = {
    "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Exp": np.exp, "Log": np.log, "Sinh": np.sinh, "Cosh": np.cosh,
    "Acosh": np.arccosh, "Softplus": lambda x: np.logaddexp(x, 0),
}  # fmt: skip
RARER = {
    "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Tanh": np.tanh, "Asinh": np.arcsinh,
    "Atanh": np.arctanh, "Sqrt": np.sqrt, "Reciprocal": np.reciprocal, "Round": np.rint,
    "Erf": np.vectorize(math.erf), "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
}  # fmt: skip
CASES = [
    (dtype, on) if on == BEST and dtype in (np.float32, np.float64) else thorough(dtype, on)
    for dtype in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)
    for on in CONVERTING
]


def specials(dtype):
    limits = ml_dtypes.finfo(dtype)
    values = np.array(
        [0, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal, 0.5, 1, 2, 3, 9, 10], dtype
    )
    return np.concatenate([values, -values])


@np.errstate(over="ignore")
def samples(dtype):
    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    exponents = rng.uniform(math.log2(limits.smallest_subnormal), math.log2(limits.max), 2000)
    nearest_to_right_angles = [6381956970095103 * 2.0**797, 16367173 * 2.0**72, *np.arange(1, 50) * 2**15 * np.pi]
    edges = [88.7, 89.4, 103.5, 709.7, 710.4, 745]
    values = np.concatenate([2**exponents, rng.uniform(0, 110, 300), nearest_to_right_angles, edges]).astype(dtype)
    return np.concatenate([specials(dtype), values, -values])


def computed(on, net, outputs, feeds):
    """A row for each output."""
    config = config_of(net.model(net.Concat(*outputs, axis=0)))
    built = compiler.build(Recipe.of(parse(config), machine(on).target))
    return walker.first_output(machine(on).launcher or (), built, {}, feeds).reshape(len(outputs), -1)


def widened(x):
    return x.astype(float).astype(WIDE)


def assert_within(units, got, exact, name):
    """In units of the last place."""
    limits, rounded = ml_dtypes.finfo(got.dtype), exact.astype(float).astype(got.dtype)
    bounds = units * float(limits.eps), units * float(limits.smallest_subnormal)
    np.testing.assert_allclose(got.astype(float), rounded.astype(float), *bounds, err_msg=name)


@pytest.mark.parametrize("functions", [FUNCTIONS, thorough(RARER)], ids=["usual", "rarer"])
@pytest.mark.parametrize(("dtype", "on"), CASES)
@np.errstate(all="ignore")
def test_functions_of_one_operand(dtype, on, functions):
    net, x = Net(22), samples(dtype)
    net.input("x", ["n"], dtype)
    results = computed(on, net, [net.node(op, "x") for op in functions], {"x": x})
    for (op, function), y in zip(functions.items(), results, strict=True):
        assert_within(8 if x.itemsize > 2 else 1, y, function(widened(x)), op)


@pytest.mark.parametrize(("dtype", "on"), CASES)
@np.errstate(all="ignore")
def test_functions_of_two_operands(dtype, on):
    net, x, exponents = Net(22), samples(dtype), (0.5, -0.5, -2)
    pairs = zip(
        np.meshgrid(specials(dtype), specials(dtype)), (x, np.random.default_rng(1).permutation(x)), strict=True
    )
    a, b = (np.concatenate([grid.ravel(), more]) for grid, more in pairs)
    names = [net.input(name, ["n"], dtype) for name in "ab"]
    outputs = [net.Mod(*names, fmod=1), net.PRelu(*names), net.Pow(*names)]
    outputs += [net.Pow("a", net.Constant(value_float=float(y))) for y in exponents]
    rest, bent, power, *fixed = computed(on, net, outputs, {"a": a, "b": b})
    a, b = widened(a), widened(b)
    assert_within(0, rest, np.fmod(a, b), "Mod")
    assert_within(0 if x.itemsize < 8 else 1, bent, np.where(a < 0, a * b, a), "PRelu")
    assert_within(1 if x.itemsize < 8 else 1024, power, np.power(a, b), "Pow")
    is_whole = np.isin(a, [2, 3, 9, 10]) & np.isin(b, [2, 3, 9]) | (a == 9) & (b == 0.5)
    assert_within(0, power[is_whole], np.power(a, b)[is_whole], "a whole power")
    for y, result in zip(exponents, fixed, strict=True):
        assert_within(2, result, np.power(a, np.full_like(a, y)), f"Pow by {y}")


def test_bf16_is_not_rounded_by_the_instruction_that_drops_subnormals():
    recipe = Recipe.of(parse(config_of(single("Neg", {"x": np.ones(64, ml_dtypes.bfloat16)}))), "avx512_bf16")
    nest = linking.recipes(recipe, compiler.plan(recipe))[0]
    assert b"vcvtneps2bf16" not in compiler.render(nest, "asm")
