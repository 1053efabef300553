"""Values that no result is defined for end the call. The error names the node that holds the value, and the value."""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from kernelgen.hardware.targets import TARGETS
from kernelgen.standalone.records import Status
from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.onnx import InferenceSession
from kernelgen_service.cli import main
from support.c_model import converse, link
from support.graphs import Net, assert_close, by_onnxruntime, check, floats, loop_body, session, thorough
from support.machines import BEST
from support.services import isolated, shared  # noqa: F401

I64 = np.int64


def refuses(own, feeds, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        own.run(None, feeds)


def losses(op):
    return lambda net, i: net.node(op, floats(5, 4), i, name="n", ignore_index=-100)


def roi_align(net, i):
    boxes = np.tile(np.float32([0, 0, 2, 2]), (5, 1))
    return net.RoiAlign(floats(4, 1, 3, 3), boxes, i, name="n", sampling_ratio=1)


def unpool(net, i):
    return net.MaxUnpool(floats(1, 1, 5), net.Reshape(i, [1, 1, 5]), name="n", kernel_shape=[2], strides=[2])


def recurrent(op, gates, **attributes):
    def make(net, i):
        weights = floats(1, 2 * gates, 3), floats(1, 2 * gates, 2)
        lengths = net.Cast(i, to=TensorProto.INT32)
        return net.node(op, floats(3, 5, 3), *weights, None, lengths, name="n", hidden_size=2, **attributes)

    return make


# Each makes the node `n` from five numbers, and has the range in which those must lie.
RANGES = {
    "Gather": (lambda net, i: net.Gather(floats(4, 3), i, name="n"), -4, 3),
    "GatherElements": (lambda net, i: net.GatherElements(floats(4), i, name="n"), -4, 3),
    "GatherND": (lambda net, i: net.GatherND(floats(4, 3), net.Reshape(i, [5, 1]), name="n"), -4, 3),
    "ScatterElements": (lambda net, i: net.ScatterElements(floats(4), i, floats(5), name="n", reduction="add"), -4, 3),
    "ScatterND": (lambda net, i: net.ScatterND(floats(4), net.Reshape(i, [5, 1]), floats(5), name="n"), -4, 3),
    "TensorScatter": (lambda net, i: net.TensorScatter(floats(5, 6, 2), floats(5, 2, 2), i, name="n"), 0, 4),
    "ReverseSequence": (lambda net, i: net.ReverseSequence(floats(3, 5), i, name="n"), 0, 3),
    "RNN": (recurrent("RNN", 1), 0, 3),
    "GRU": (recurrent("GRU", 3, direction="reverse"), 0, 3),
    "LSTM": (recurrent("LSTM", 4), 0, 3),
    "NegativeLogLikelihoodLoss": (losses("NegativeLogLikelihoodLoss"), 0, 3),
    "SoftmaxCrossEntropyLoss": (losses("SoftmaxCrossEntropyLoss"), 0, 3),
    "RoiAlign": (roi_align, 0, 3),
    "MaxUnpool": (unpool, 0, 9),
}
RARER = ("GRU", "LSTM", "SoftmaxCrossEntropyLoss", "RoiAlign")


@pytest.mark.parametrize("op", [thorough(op) if op in RARER else op for op in RANGES])
def test_a_value_out_of_range_names_its_node_and_itself(op):
    (make, low, high), net = RANGES[op], Net(24 if op == "TensorScatter" else 21)
    model = net.model(net.Neg(net.Relu(make(net, net.input("i", [5], I64)))))
    own, good = session(model), {"i": np.array([low, 1, 2, high, 1])}
    for value in (high + 1, low - 1):
        refuses(own, {"i": np.array([1, 2, 1, 1, value])}, f"{op} 'n': ")
        refuses(own, {"i": np.array([1, value, 1, 2, 1])}, f" {value} is out of range: it must be from {low} to {high}")
    assert_close(own.run(None, good), by_onnxruntime(model, good))


def test_two_gathers_in_one_kernel_keep_their_own_names():
    net = Net()
    words, places = (net.Gather(floats(9, 4), net.input(name, ["n"], I64), name=name) for name in ("words", "places"))
    own = session(net.model(net.Softmax(net.Add(words, places))))
    for length in (0, 1, 7, 33, 1000):
        good = np.arange(length) % 9
        assert own.run(None, {"words": good, "places": good})[0].shape == (length, 4)
        for value in (9, -10, 2**63 - 1, -(2**63)) if length else ():
            bad = np.append(good[1:], value)
            refuses(own, {"words": bad, "places": good}, f"Gather 'words': the index {value} is")
            refuses(own, {"words": good, "places": bad}, f"Gather 'places': the index {value} is")


def test_an_index_is_checked_although_its_row_is_not_used():
    net = Net()
    rows = net.Gather(floats(4, 3), net.input("i", [3], I64), name="n")
    for output in (net.Slice(rows, [0], [1]), net.Shape(rows)):
        refuses(session(net.model(output)), {"i": [0, 1, 4]}, "Gather 'n': the index 4 is")


def test_indices_that_are_constants_or_come_from_sizes():
    net = Net()
    x = net.input("x", ["n"])
    steps = net.Range(I64(0), net.Size(x), I64(1))
    late = net.Gather(x, np.arange(300) % 5, name="weights")
    own = session(net.model(late, net.Gather(x, [0, -4], name="few"), net.Gather(floats(6), steps, name="positions")))
    refuses(own, {"x": floats(4)}, "Gather 'weights': the index 4 is")
    refuses(own, {"x": floats(3)}, "Gather 'few': the index -4 is")
    refuses(own, {"x": floats(7)}, "Gather 'positions': the index 6 is")
    assert own.run(None, {"x": floats(6)})[2].tolist() == floats(6).tolist()


def test_a_gather_of_constants_that_is_folded():
    net = Net()
    table, index = (net.Constant(value_ints=values) for values in ([1, 2, 3], [0, -5]))
    with pytest.raises(ConfigError, match="Gather 'n': the index -5 is out of range"):
        session(net.model(net.Gather(table, index, name="n")))


@pytest.mark.parametrize("index", ["i", np.arange(300)], ids=["an input", "a weight"])
def test_a_branch_that_is_not_taken_raises_nothing(index):
    net, yes, no = Net(), Net(prefix="yes"), Net(prefix="no")
    net.input("i", [300], I64)
    then = yes.graph(yes.Gather(floats(4), index, name="n"))
    own = session(
        net.model(net.If(net.input("c", [], bool), then_branch=then, else_branch=no.graph(no.Neg(floats(2)))))
    )
    assert own.run(None, {"i": np.arange(300), "c": np.array(False)})[0].shape == (2,)
    refuses(own, {"i": np.arange(300), "c": np.array(True)}, "If #0: in its Gather 'n', the index 299 is")


def test_a_size_from_a_tensor_that_must_have_one_element():
    net = Net()
    own = session(net.model(net.ConstantOfShape(net.Reshape(net.input("i", ["n"], I64), [1], name="n"))))
    assert own.run(None, {"i": [3]})[0].shape == (3,)
    refuses(own, {"i": [3, 4]}, "Reshape 'n': ")


def test_a_loop_checks_only_the_turns_that_it_takes():
    net, body = Net(), Net(prefix="body")
    turn, going = body.input("turn", [], I64), body.input("going", [], bool)
    quotient = body.Div(np.int64(6), body.Gather(net.input("divisors", [3], I64), turn), name="n")
    own = session(
        net.model(net.Loop(net.input("turns", [], I64), None, body=body.graph(body.Identity(going), quotient)))
    )
    assert own.run(None, {"divisors": [2, 3, 0], "turns": np.array(2)})[0].tolist() == [3, 2]
    refuses(own, {"divisors": [2, 3, 0], "turns": np.array(3)}, "Loop #0: in its Div 'n', an integer is divided by 0")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda body, x, turn: body.Gather(x, I64(7)), "the index 7 is out of range"),
        (lambda body, x, turn: body.GatherElements(x, [0, -4]), "the index -4 is out of range"),
        (lambda body, x, turn: body.Gather(np.zeros((0, 2), I64), turn), "the index 0 is out of range"),
        (lambda body, x, turn: body.ScatterElements(np.zeros(0, I64), x, x), "the index 3 is out of range"),
        (lambda body, x, turn: body.Div(x, I64(0)), "an integer is divided by 0"),
        (lambda body, x, turn: body.Mod(I64(1), I64(0)), "an integer is divided by 0"),
    ],
)
def test_a_body_that_always_fails_may_take_no_turn(make, message):
    net, (body, turn, going) = Net(), loop_body("body")
    graph = body.graph(body.Identity(going), make(body, net.input("x", [3], I64), turn))
    own = session(net.model(net.Loop(net.input("turns", [], I64), None, body=graph)))
    assert len(own.run(None, {"x": [1, 2, 3], "turns": np.array(0)})[0]) == 0
    refuses(own, {"x": [1, 2, 3], "turns": np.array(1)}, message)


@pytest.mark.parametrize(
    ("op", "dtype", "attributes"), [("Div", np.int32, {}), ("Mod", np.int64, {}), ("Mod", np.uint8, {"fmod": 1})]
)
def test_an_integer_division_by_0(op, dtype, attributes):
    """The lanes beyond a vector's end hold zeros, which must not count."""
    net = Net()
    a, b = (net.input(name, ["n"], dtype) for name in "ab")
    model = net.model(net.Abs(net.node(op, a, b, name="n", **attributes)))
    own = session(model)
    for length in (0, 1, 7, 100):
        feeds = {"a": np.full(length, 77, dtype), "b": np.arange(1, length + 1, dtype=dtype)}
        assert_close(own.run(None, feeds), by_onnxruntime(model, feeds))
        if length:
            feeds["b"][-1] = 0
            refuses(own, feeds, f"{op} 'n': an integer is divided by 0")


def test_a_divisor_that_is_a_size_a_weight_or_a_constant():
    net = Net()
    x, i = net.input("x", ["n"]), net.input("i", [100], I64)
    own = session(
        net.model(net.Mod(net.Shape(i), net.Shape(x), name="size"), net.Div(i, np.arange(100), name="weight"))
    )
    refuses(own, {"x": floats(0), "i": np.arange(100)}, "Mod 'size': an integer is divided by 0")
    refuses(own, {"x": floats(1), "i": np.arange(100)}, "Div 'weight': an integer is divided by 0")
    with pytest.raises(ConfigError, match="Div 'constant': an integer is divided by 0"):
        session(net.model(net.Div(net.Constant(value_int=1), net.Constant(value_int=0), name="constant")))


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), thorough("LSTM", 4)])
def test_a_sequence_of_length_0_ends_in_zeros(op, gates):
    net, states = Net(), [floats(1, 2, 2)] * (1 + (op == "LSTM"))
    inputs = floats(3, 2, 3), floats(1, 2 * gates, 3), floats(1, 2 * gates, 2), None, net.input("n", [2], np.int32)
    model = net.model(*net.node(op, *inputs, *states, hidden_size=2, outputs=1 + len(states)))
    check(model, {"n": np.int32([0, 2])}, oracle=by_onnxruntime)


@pytest.mark.thorough
def test_a_compiled_file_and_a_c_program_say_the_same(tmp_path):
    net = Net()
    rows = net.Gather(np.arange(100), net.input("i", ["n"], I64), name="rows")
    onnx.save(net.model(net.Div(np.int64(60), rows, name="share")), tmp_path / "net.onnx")
    files = [f"--output={tmp_path}/net.{suffix}" for suffix in ("o", "h", "kgm")]
    service = ["--url", shared().url, "--cache-dir", str(tmp_path / "cache")]
    assert main(["build", str(tmp_path / "net.onnx"), "--target", BEST, "--prefix", "net", *files, *service]) == 0
    messages = {
        -(2**63): f"Gather 'rows': the index {-(2**63)} is out of range: it must be from -100 to 99",
        0: "Div 'share': an integer is divided by 0",
    }
    own = InferenceSession(tmp_path / "net.kgm")
    for value, message in messages.items():
        refuses(own, {"i": [1, value]}, message)
    command = [link(tmp_path, TARGETS[BEST].arch), tmp_path / "net.kgm", 1, "included"]
    *errors, (y,) = converse(command, [[np.array([1, value])] for value in (*messages, 2)], [I64]).results
    assert (errors, y.tolist()) == ([(Status.BAD_INPUT, message) for message in messages.values()], [60, 30])
