"""Graphs that cannot be built."""

import re

import numpy as np
import pytest

from kernelgen.config.errors import Unsupported
from support.graphs import Net, floats, plan


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net: net.Imagined("x"), "Imagined #0: ONNX has no operator Imagined in opset 21"),
        (lambda net: net.Relu("x", domain="own"), "Relu of the domain 'own' is not supported"),
        (lambda net: net.Relu("absent"), "nothing defines 'absent'"),
        (lambda net: net.Relu("x", outputs=["x"])[0], "'x' is defined twice"),
        (lambda net: net.Relu("x", "x"), "it has 2 inputs, and takes: X"),
        (lambda net: net.Add("x", None), "it lacks the input B"),
        (lambda net: net.Relu("x", outputs=2)[1], "it has 2 outputs"),
        (lambda net: net.Relu("x", alpha=1.0), "it has no attribute 'alpha'"),
        (lambda net: net.Cast("x"), "it lacks the attribute to"),
        (lambda net: net.Cast("x", to=8), "ONNX's type 8, which is not supported"),
        (lambda net: net.Softmax("x", axis="last"), "its attribute axis must be of type int"),
        (lambda net: net.Softmax("x", axis=2), "there is no axis 2 among 2"),
        (lambda net: net.Transpose("x", perm=[0, 0]), "an axis is repeated"),
        (lambda net: net.Add("x", [1]), "its operands have the types f32 and s64"),
        (lambda net: net.Add("x", floats(5)), "the sizes 4 and 5 do not broadcast"),
        (lambda net: net.MatMul("x", floats(5, 2)), "the inner sizes of a matrix product differ"),
        (lambda net: net.Reshape("x", [-1, -1]), "more than one size is -1"),
        (lambda net: net.Slice("x", [0], [1], [0], [0]), "a step is 0"),
        (lambda net: net.Gather("x", np.int64(4), axis=1), "the index 4 is out of range"),
        (lambda net: net.Pad("x", [1, 1, 1, 1], mode="mirror"), "its mode is 'mirror', and not one of"),
        (lambda net: net.ConstantOfShape([2**40, 2**40]), "no tensor can have the shape"),
        (lambda net: net.Unsqueeze("x", list(range(15))), "17 axes, and the limit is 16"),
        (lambda net: net.Squeeze("x", net.Shape("x", end=1)), "must be known when the model is built"),
        (lambda net: net.Dropout("x", 1.5, np.array(True)), "its ratio must be at least 0, and less than 1"),
        (lambda net: net.SequenceConstruct("x"), "is not a tensor"),
    ],
)
def test_a_refusal_names_its_cause(make, message):
    net = Net()
    net.input("x", ["n", 4])
    with pytest.raises(Unsupported, match=re.escape(message)):
        plan(net.model(make(net)))


def test_nodes_may_come_in_any_order_but_not_in_a_cycle():
    net = Net()
    net.Neg("b", outputs=["c"], name="last"), net.Add(net.input("x", [3]), "x", outputs=["b"], name="first")
    assert [step["nodes"] for step in plan(net.model("c"))["model"]["steps"]] == [[0, 1]]
    net.nodes[1].input[1] = "c"
    with pytest.raises(Unsupported, match=r"form a cycle: (?=.*'first')(?=.*'last')"):
        plan(net.model("c"))


@pytest.mark.parametrize("opset", [5, 1000])
def test_an_opset_that_is_not_supported(opset):
    net = Net(opset)
    with pytest.raises(Unsupported, match=f"opset {opset} is not supported, only 7 to"):
        plan(net.model(net.Add(net.input("x", [1]), "x")))


def test_a_fault_inside_a_body_is_placed():
    net, body = Net(), Net(prefix="b")
    side = body.graph(body.Softmax(net.input("x", [3]), axis=4, name="inner"))
    with pytest.raises(Unsupported, match="If 'outer': in its Softmax 'inner', there is no axis 4"):
        plan(net.model(net.If(net.input("flag", [], bool), then_branch=side, else_branch=side, name="outer")))


def test_the_message_for_very_many_nodes_stays_short():
    net = Net()
    x = net.input("x", [1])
    for number in range(3000):
        x = net.node(f"Imagined{number % 120}", x)
    with pytest.raises(Unsupported, match=r"(?s)3000 nodes cannot be built.*and 5 more:.*and 20 more reasons") as error:
        plan(net.model(x))
    assert len(str(error.value)) < 30_000
