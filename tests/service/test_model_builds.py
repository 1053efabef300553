"""The order in which a model's kernels are built, with stand-ins for the workers."""

import asyncio
import json

import pytest

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.planning import linking
from kernelgen.planning.plan import plan
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_service.model_builds import ModelBuild
from kernelgen_service.refusal import Refusal
from support.graphs import Net, config_of, floats


def recipe(target="neon"):
    """Its steps are a nest, a product and a nest."""
    net = Net()
    product = net.MatMul(net.Softmax(net.input("x", ["n", 80])), floats(80, 70))
    return Recipe.of(parse(config_of(net.model(net.ReduceMax(product, [1])))), target)


def build(monkeypatch, model, turns, refused=None):
    """Gives the op of each kernel as it is obtained, and the moment at which the plan is done."""
    events = []
    monkeypatch.setattr(
        linking, "link", lambda model, planned, kernels: ({"keys": [x[0]["key"] for x in kernels]}, b"")
    )

    async def obtain(part):
        events.append(part.config.op)
        first_is_built.set()
        if part.config.op == refused:
            raise Refusal.of(503, "build_crashed", "it crashed")
        return Artifact({"key": part.key}, b"").encode()

    async def make_plan(on_kernel):
        planned = json.loads(json.dumps(plan(model.config, model.target, on_kernel=on_kernel)))
        if turns > 1:
            async with asyncio.timeout(30):  # `wait_for` may swallow a cancellation
                await first_is_built.wait()
        events.append("planned")
        keys.extend(part.key for part in linking.recipes(model, planned))
        return planned

    keys, first_is_built = [], asyncio.Event()
    artifact = asyncio.run(ModelBuild(model, obtain).run(make_plan, turns))
    assert Artifact.decode(artifact).manifest["keys"] == keys and len(events) == len(keys) + 1
    return events


def test_the_slowest_kernel_is_built_first_and_before_the_plan_is_done(monkeypatch):
    assert build(monkeypatch, recipe(), turns=2)[:2] == ["matmul", "planned"]


@pytest.mark.parametrize("target", ["neon", "neon@avx2"])
def test_the_plan_takes_a_turn_and_only_the_code_that_is_linked_is_built(monkeypatch, target):
    assert build(monkeypatch, recipe(target), turns=1)[0] == "planned"


def test_a_kernels_refusal_is_the_models(monkeypatch):
    with pytest.raises(Refusal, match="it crashed"):
        build(monkeypatch, recipe(), turns=2, refused="matmul")
