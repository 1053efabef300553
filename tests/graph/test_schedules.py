"""Every candidate that tuning could give a model's own kinds of kernel."""

import json

import numpy as np
import pytest

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.planning import linking, tuning
from kernelgen_client.fetching.artifact import Artifact
from support.graphs import Local, Net, build, config_of, floats, session, thorough
from support.machines import BEST, HOST


class Scheduled(Local):
    def __init__(self, kernels):
        super().__init__()
        self._kernels = kernels

    def graph(self, config, target=None):
        recipe = Recipe.of(parse(json.loads(json.dumps(config))), target, {"kernels": self._kernels})
        plan = json.loads(json.dumps(compiler.plan(recipe)))
        runtime = super().graph(config, target)[1]
        return Artifact(*linking.link(recipe, plan, list(map(build, linking.recipes(recipe, plan))))), runtime


def transposing(net):
    x = net.input("x", ["n", 21, 37])
    return net.Add(net.Transpose(x, perm=[0, 2, 1]), net.input("y", ["n", 37, 21])), {
        "x": (3, 21, 37),
        "y": (3, 37, 21),
    }


def norm(net):
    x = net.input("x", ["n", 83])
    return net.LayerNormalization(x, floats(83), floats(83, seed=1)), {"x": (5, 83)}


def across(net):
    x, y = net.input("x", ["n", 19]), net.input("y", [19, "n"])
    return net.Softmax(net.Mul(x, net.Transpose(y)), axis=0), {"x": (70, 19), "y": (19, 70)}


def attention(net):
    q, k, v = (net.input(name, [2, "n", 24]) for name in "qkv")
    weights = net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])))
    return net.MatMul(weights, v), dict.fromkeys("qkv", (2, 401, 24))


def convolutions(net):
    x = net.Relu(net.Conv(net.input("x", [1, 5, "h", "w"]), floats(150, 5, 3, 3) / 7, pads=[1] * 4))
    return net.Conv(x, floats(150, 1, 3, 3), group=150, pads=[1] * 4), {"x": (1, 5, 37, 35)}


def linear(net):
    return net.Tanh(net.MatMul(net.input("x", ["n", 300]), floats(300, 530) / 17)), {"x": (50, 300)}


@pytest.mark.parametrize("target", [BEST, thorough("avx2" if "avx2" in HOST else BEST)])
@pytest.mark.parametrize("make", [transposing, *map(thorough, (norm, across, attention, convolutions, linear))])
def test_every_candidate_gives_the_defaults_result(make, target):
    output, shapes = make(net := Net())
    model, feeds = net.model(output), {name: floats(*shape, seed=ord(name)) for name, shape in shapes.items()}
    recipe = Recipe.of(parse(config_of(model)), target)
    offered = tuning.candidates(compiler.plan(recipe), recipe.target)
    (right,), kernels = session(model, target=target).run(None, feeds), set()
    for index in range(1, count := max(map(len, offered.values()))):
        client = Scheduled({name: each[index] for name, each in offered.items() if index < len(each)})
        tuned = session(model, target=target, client=client)
        np.testing.assert_allclose(tuned.run(None, feeds)[0], right, rtol=1e-4, atol=1e-4 * right.std())
        kernels.add(str(tuned.variants.program(feeds).model["kernels"]))
    assert len(kernels) == count - 1 > 0


@pytest.mark.parametrize(
    ("op", "length", "registers"),
    [("Add", 24, 1), ("Add", 32, 2), ("Add", 200, 2), ("Add", "free", 2), ("Softmax", 96, 2), ("Softmax", 384, 4)],
)
def test_a_short_axis_gets_values_that_it_fills(op, length, registers):
    x = (net := Net()).input("x", ["n", length])
    model = net.model(net.Softmax(x) if op == "Softmax" else net.Add(x, net.input("y", [length])))
    recipe = Recipe.of(parse(config_of(model)), "avx512")
    (offered,) = tuning.candidates(compiler.plan(recipe), recipe.target).values()
    assert offered[0]["registers"] == registers
