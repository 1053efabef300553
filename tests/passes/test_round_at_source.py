"""Where products multiply in bf16, the steps before them store that type."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen_client.onnx.translate import read_model
from support import walker
from support.graphs import plan_config, thorough
from support.machines import machine

NETWORK = """
<ir_version: 10, opset_import: ["": 21]>
network (float[1, 64, 3, width] x) => (float[?, 64] y)
<int64[2] rows = {-1, 64}>
{
    first = Conv (x, c)
    skipped = Relu (first)
    second = Conv (skipped, c)
    image = Add (second, skipped)
    last = Transpose <perm = [0, 2, 3, 1]> (image)
    tokens = Reshape (last, rows)
    normal = LayerNormalization (tokens, b, b)
    wide = MatMul (normal, up)
    bent = Gelu (wide)
    narrow = MatMul (bent, down)
    y = Add (narrow, normal)
}
"""
SHAPES = {"c": (64, 64, 1, 1), "b": (64,), "up": (64, 128), "down": (128, 64)}


def network(precision):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(NETWORK)
    weights = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in SHAPES.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    source = read_model(model)
    return model, weights, source.completed(source.config["inputs"], (), {}) | {"precision": precision}


def stored_types(precision, target):
    """Each product's src and dst, and the number of steps."""
    planned = plan_config(network(precision)[2], target)
    kernels = [planned["kernels"][step["kernel"]] for step in planned["model"]["steps"]]
    return [(x["src"]["dtype"], x["dst"]) for x in kernels if x["op"] != "nest"], len(kernels)


@pytest.mark.parametrize("target", ["amx", "neon_i8mm"])
def test_it_costs_no_step_and_spares_inputs_and_outputs(target):
    types, steps = stored_types("medium", target)
    assert types == [("f32", "bf16"), ("bf16", "f32"), ("bf16", "bf16"), ("bf16", "f32")]
    assert steps == stored_types("highest", target)[1]


@pytest.mark.parametrize(("precision", "target"), [("high", "amx"), ("low", "amx"), ("medium", "avx512_bf16")])
def test_products_of_integers_round_their_own_rows(precision, target):
    assert set(stored_types(precision, target)[0]) == {("f32", "f32")}


@pytest.mark.parametrize("on", ["neon_i8mm", thorough("amx:emulated")])
def test_the_result_is_as_accurate_as_bf16(on):
    model, weights, config = network("medium")
    feeds = {"x": np.random.default_rng(1).standard_normal((1, 64, 3, 7), np.float32)}
    built = compiler.build(Recipe.of(parse(config), machine(on).target))
    got = walker.first_output(machine(on).launcher or (), built, weights, feeds)
    right = ReferenceEvaluator(model).run(None, feeds)[0].ravel()
    assert 1e-4 < np.linalg.norm(got - right) / np.linalg.norm(right) < 1e-2


@pytest.mark.parametrize("target", [thorough("amx")])
def test_the_instruction_needs_no_library(target):
    assert compiler.build(Recipe.of(parse(network("medium")[2]), TARGETS[target])).image
