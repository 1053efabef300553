"""Which nodes a manifest names for each step, check and refusal, and the memory that it lists inside bodies."""

import itertools

import numpy as np
import pytest

from kernelgen.config.errors import Unsupported
from support.graphs import Net, branches, config_of, floats, loop_body, plan, plan_config
from support.random_graphs import random_graph
from support.random_texts import random_text_graph


def credited(model):
    """Each step's kind, and the operators that it names: the inner ones, if it has any."""
    config = config_of(model)

    def op(first, *rest):
        node = config["nodes"][first]
        for name, place in zip(rest[::2], rest[1::2], strict=True):
            node = node["attributes"][name]["nodes"][place]
        return node["op"]

    steps = plan_config(config)["model"]["steps"]
    return [(x["kind"], *(op(*path) for path in x.get("inner") or ([node] for node in x["nodes"]))) for x in steps]


def with_an_if(make):
    net = Net()
    net.input("x", [4, 16])
    return net.model(net.Abs(branches(net, net.input("flag", [], bool), make, lambda side: side.Identity("x"))))


def test_a_layout_copy_is_credited_to_the_node_that_needs_it():
    net = Net()
    pooled = net.GlobalAveragePool(net.Conv(net.input("x", [1, 3, 8, 8]), floats(8, 3, 3, 3)))
    assert credited(net.model(net.Softmax(pooled, axis=1)))[:2] == [("copy", "Conv"), ("conv", "Conv")]


def test_the_copy_of_an_input_to_an_output_is_credited_to_no_other_node():
    net = Net()
    copied = net.Identity(net.input("x", [3]))
    assert {step[1:] for step in credited(net.model(copied, net.Neg("x")))} <= {(), ("Neg",)}


def test_steps_name_the_nodes_inside_bodies():
    def nested(side):
        product = side.Relu(side.MatMul("x", floats(16, 16)))
        return branches(side, side.Not("flag"), lambda inner: inner.Softmax(product), lambda inner: inner.Neg(product))

    model = with_an_if(nested)
    steps = credited(model)
    assert {("matmul", "MatMul", "Relu"), ("rows", "Softmax"), ("map", "Neg"), ("map", "Abs")} <= set(steps)
    assert {step[1:] for step in steps if step[0] == "copy"} == {("If",)}
    assert {tuple(step["nodes"]) for step in plan(model)["model"]["steps"]} == {(0,), (1,)}


def test_what_is_asked_of_a_node_holds_inside_it():
    model = with_an_if(lambda side: side.MatMul("x", floats(16, 16)))
    [product] = (kernel for kernel in plan(model, mix={"high": [0]})["kernels"] if kernel["op"] == "matmul")
    assert product["precision"] == "high"


@pytest.mark.parametrize("make", [random_graph, random_text_graph])
def test_only_the_configs_nodes_are_named(make):
    for seed in range(4):
        config = config_of(make(seed)[0])
        model = plan_config(config)["model"]
        named = {node for step in model["steps"] for node in step["nodes"]}
        named |= {each["node"] for each in (*model["checks"], *model["remarks"])}
        assert named <= set(range(len(config["nodes"])))


def test_the_memory_inside_a_branch_is_listed():
    model = plan(with_an_if(lambda side: side.MatMul(side.MatMul("x", floats(16, 32)), floats(32, 16))))["model"]
    first = [step["kind"] for step in model["steps"]].index("matmul")
    assert [first, first + 1, 4 * 32 * 4] in [buffer[1:] for buffer in model["memory"]["growing"]]


def test_what_a_loop_carries_lasts_through_its_body():
    net = Net()
    body, _, going, state = loop_body("b", state=[4, 16])
    hidden = body.MatMul(body.MatMul(state, floats(16, 64)), floats(64, 16))
    last = net.Loop(net.input("turns", [], np.int64), None, net.input("x", [4, 16]), body=body.graph(going, hidden))
    model = plan(net.model(net.Neg(last)))["model"]
    widening = [step["kind"] for step in model["steps"]].index("matmul")
    spans = {(first, last, size) for _, first, last, size in model["memory"]["growing"]}
    assert {(0, len(model["steps"]) - 1, 4 * 16 * 4), (widening, widening + 1, 4 * 64 * 4)} <= spans
    for _, buffers in itertools.groupby(sorted(model["memory"]["growing"]), lambda buffer: buffer[0]):
        assert all(earlier[2] <= later[1] for earlier, later in itertools.pairwise(buffers))


def places(model):
    with pytest.raises(Unsupported) as refusal:
        plan(model)
    return [place[1:] for place in refusal.value.places]


def test_a_refusal_has_the_places_of_the_nodes_at_fault():
    net = Net()
    good = net.Neg(net.input("x", [3]))
    assert places(net.model(net.Softmax(good, axis=4), net.Abs(good), net.Imagined(good))) == [
        ("nodes", 1),
        ("nodes", 3),
    ]
    inner = ("nodes", 0, "attributes", "then_branch", "nodes", 1)
    assert places(with_an_if(lambda side: side.Imagined(side.Neg("x")))) == [inner]

    net = Net()
    net.input("x", [3])
    sides = [lambda side: side.Softmax(side.Neg("x"), axis=4)] * 2
    assert places(net.model(branches(net, net.input("flag", [], bool), *sides))) == [inner]
