"""Ranks that follow a size or the data. Each outcome has a program of its own."""

import numpy as np
import pytest

from kernelgen_client import ArgumentError, ConfigError
from support.compiled import compiled, opened
from support.graphs import Local, Net, assert_close, branches, by_onnxruntime, check, floats, loop_body, session


def pooled(*sizes):
    net = Net()
    return net, net.Squeeze(net.GlobalAveragePool(net.input("x", sizes)))


def test_a_squeeze_with_no_axes_follows_the_batch_and_builds_once_for_each_rank():
    net, y = pooled("batch", 3, 2, 2)
    model, client = net.model(net.Softmax(y)), Local()
    own = session(model, client=client)
    for batch in (2, 1, 5, 0, 1, 3):
        feeds = {"x": floats(batch, 3, 2, 2)}
        assert_close(own.run(None, feeds), by_onnxruntime(model, feeds) if batch else [floats(0, 3)])
    assert client.requests == 2


def test_a_squeeze_of_several_free_sizes():
    net = Net()
    model = net.model(net.Squeeze(net.input("x", ["a", "b", 1, "c"])))
    shapes = (1, 1, 1, 1), (2, 1, 1, 3), (1, 4, 1, 1), (2, 3, 1, 4)
    check(model, *({"x": floats(*shape)} for shape in shapes))


def test_a_guess_that_cannot_be_built_is_reversed_and_its_case_is_an_error():
    net, y = pooled("batch", 3, 2, 2)
    model = net.model(net.Transpose(y, perm=[1, 0]))
    check(model, {"x": floats(4, 3, 2, 2)}, oracle=by_onnxruntime)
    with pytest.raises(ArgumentError, match=r"(?s)cannot run on these inputs.*Transpose"):
        session(model).run(None, {"x": floats(1, 3, 2, 2)})


def test_a_model_that_no_guess_helps_is_refused_when_it_is_opened():
    net, y = pooled("batch", "channels", 2, 2)
    with pytest.raises(ConfigError, match="there is no axis 5"):
        session(net.model(net.Softmax(y, axis=5)))


def test_the_rank_of_squeezed_indices_follows_the_data():
    net = Net()
    model = net.model(net.Squeeze(net.NonZero(net.input("x", ["n"]))))
    check(model, *({"x": np.float32(x)} for x in ([0, 1, 2], [0, 0, 3], [0, 0])), oracle=by_onnxruntime)


def squeezed_if_one(net, x):
    is_one = net.Equal(net.Shape(x, end=1), [1])
    return branches(net, is_one, lambda b: b.Squeeze(x, [0]), lambda b: b.Identity(x))


def test_an_if_of_two_ranks_in_each_layer_needs_two_programs():
    net, client = Net(), Local()
    x = net.input("x", ["batch", 4])
    model = net.model(*(squeezed_if_one(net, net.node(op, x)) for op in ("Neg", "Abs", "Relu")))
    own = session(model, client=client)
    for feeds in ({"x": floats(batch, 4)} for batch in (1, 3, 2, 1)):
        assert_close(own.run(None, feeds), by_onnxruntime(model, feeds))
    assert client.requests == 2


def test_what_holds_only_for_a_rank_that_data_rules_out_is_not_checked():
    net = Net()
    x, flag = net.input("x", ["n"]), net.input("flag", [], bool)
    model = net.model(branches(net, flag, lambda b: b.Reshape(x, [2, 3]), lambda b: b.Neg(x)))
    check(model, {"x": floats(7), "flag": np.array(False)}, {"x": floats(6), "flag": np.array(True)})


def test_a_wrong_guess_inside_a_branch_does_not_rule_the_branch_out():
    net = Net()
    x, flag = net.input("x", ["n", 3, 1]), net.input("flag", [], bool)
    y = branches(net, flag, lambda b: b.Transpose(b.Squeeze(x), perm=[1, 0]), lambda b: b.Squeeze(x, [2]))
    feeds = ({"x": floats(n, 3, 1), "flag": np.array(flag)} for n, flag in ((2, True), (1, False), (2, False)))
    check(net.model(y), *feeds)


def test_a_rank_that_changes_from_turn_to_turn_is_an_error():
    net = Net()
    x = net.input("x", [5])
    body, turn, going = loop_body("l")
    part = body.Squeeze(body.Slice(x, [0], body.Add(turn, [1])))
    graph = body.graph(body.Identity(going), body.ReduceSum(part, keepdims=0))
    own = session(net.model(net.Loop(net.input("count", [], np.int64), None, body=graph)))
    assert_close(own.run(None, {"x": floats(5), "count": 1}), [floats(5)[:1]])
    with pytest.raises(ArgumentError, match="a size of 2, and this code was built for another rank"):
        own.run(None, {"x": floats(5), "count": 2})


def test_a_scalar_and_a_vector_of_one_element_keep_their_ranks_outside_a_loop():
    net = Net()
    x, flag = net.input("x", [1]), net.input("flag", [], bool)
    model = net.model(branches(net, flag, lambda b: b.Squeeze(x, [0]), lambda b: b.Neg(x)))
    check(model, *({"x": floats(1), "flag": np.array(flag)} for flag in (True, False)), oracle=by_onnxruntime)


def test_a_compiled_file_holds_each_rank_without_samples(tmp_path):
    net, y = pooled("batch", 3, 2, 2)
    model = net.model(net.MatMul(y, floats(3, 5)))
    own = opened(compiled(model, tmp_path / "m.kgm"))
    for feeds in ({"x": floats(batch, 3, 2, 2)} for batch in (2, 1, 7)):
        assert_close(own.run(None, feeds), by_onnxruntime(model, feeds))


def test_a_linear_layer_after_a_squeeze_takes_a_vector_as_one_row():
    net, y = pooled("batch", 3, 2, 2)
    model = net.model(net.Gemm(y, floats(5, 3), floats(5), transB=1))
    check(model, {"x": floats(2, 3, 2, 2)}, {"x": floats(1, 3, 2, 2)}, oracle=by_onnxruntime)
