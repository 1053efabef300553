"""A small network with every kind of step, on the targets that need QEMU or emulation."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen_client.onnx.translate import read_model
from support import walker
from support.machines import FOREIGN, OLDER, machine

NETWORK = """
<ir_version: 10, opset_import: ["": 21]>
network (float[batch, 3, height, 9] x) => (float[batch, ?, 3] y)
<int64[3] rows = {0, 8, -1}, int64[4] heads = {0, 0, 2, 4}, int64[1] three = {3}>
{
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
    c = Conv <pads = [1, 1, 1, 1]> (p, w, b)
    flat = Reshape (c, rows)
    tokens = Transpose <perm = [0, 2, 1]> (flat)
    normal = LayerNormalization (tokens, b, b)
    split = Reshape (normal, heads)
    q = Transpose <perm = [0, 2, 1, 3]> (split)
    k = Transpose <perm = [0, 2, 3, 1]> (split)
    scores = MatMul (q, k)
    weights = Softmax (scores)
    mixed = MatMul (weights, q)
    back = Transpose <perm = [0, 2, 1, 3]> (mixed)
    shape = Shape (tokens)
    joined = Reshape (back, shape)
    linear = MatMul (joined, m)
    bent = Erf (linear)
    y, places = TopK (bent, three)
}
"""


@pytest.mark.parametrize("on", [FOREIGN[0], OLDER[0]])
def test_a_network_is_right(on):
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(NETWORK)
    shapes = {"w": (8, 3, 3, 3), "b": (8,), "m": (8, 21)}
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    source, feeds = read_model(model), {"x": rng.standard_normal((2, 3, 11, 9), np.float32)}
    built = compiler.build(Recipe.of(parse(source.completed(source.config["inputs"], (), {})), machine(on).target))
    assert {"conv", "reduce", "rows", "attention", "matmul", "sort"} <= {
        x["kind"] for x in built.manifest["model"]["steps"]
    }
    got = walker.first_output(machine(on).launcher, built, weights, feeds)
    np.testing.assert_allclose(got, ReferenceEvaluator(model).run(None, feeds)[0].ravel(), atol=2e-5)
