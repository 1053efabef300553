"""Branches, loops, sequences and functions."""

import signal

import numpy as np
import pytest
from onnx import TensorProto, helper

from kernelgen_client import ArgumentError
from support.graphs import OPSET, Net, assert_close, branches, by_onnxruntime, check, floats, loop_body, plan, session


def test_branches_with_results_of_different_sizes():
    net = Net()
    x, flag = net.input("x", ["n", 4]), net.input("flag", [], bool)
    outer = net.Tanh(x)
    y = branches(net, flag, lambda b: b.Concat(outer, x, axis=0), lambda b: b.MatMul(outer, floats(4, 9)))
    feeds = ({"x": floats(n, 4), "flag": np.array(flag)} for n, flag in ((3, True), (3, False), (0, True), (70, False)))
    check(net.model(net.Softmax(y), net.Shape(y), net.Neg(outer)), *feeds)


def test_a_reshape_that_does_not_fit_in_a_branch_writes_nothing_too_far():
    net = Net()
    x, flag = net.input("x", ["n"]), net.input("flag", [], bool)
    y = branches(net, flag, lambda b: b.Reshape(b.Relu(x), [2, 3]), lambda b: b.Unsqueeze(x, [0]))
    own = session(net.model(y))
    with pytest.raises(ArgumentError, match="a reshape must keep the number of elements"):
        own.run(None, {"x": np.ones(4_000_000, np.float32), "flag": True})
    assert_close(own.run(None, {"x": floats(6), "flag": True}), [floats(6).clip(0).reshape(2, 3)])


def test_a_branch_that_is_not_taken_checks_nothing():
    net = Net()
    x, flag = net.input("x", ["n"]), net.input("flag", [], bool)
    own = session(net.model(branches(net, flag, lambda b: b.Gather(x, [7, 9]), lambda b: b.Neg(x))))
    assert_close(own.run(None, {"x": floats(3), "flag": False}), [-floats(3)])
    with pytest.raises(ArgumentError, match="out of range"):
        own.run(None, {"x": floats(3), "flag": True})


def test_a_scan_in_a_branch_in_a_loop_sees_all_the_values_around_it():
    net = Net()
    x, count = net.input("x", ["n", 3]), net.input("count", [], np.int64)
    outermost = net.ReduceMax(x, [0], keepdims=0)
    body, turn, going, state = loop_body("l", state=[3])
    middle = body.Mul(state, 0.5)

    def scanning(branch):
        cell = Net(prefix="s")
        total = cell.Tanh(cell.Sum(cell.input("total", [3]), cell.input("row", [3]), middle, outermost))
        last, rows = branch.Scan(state, x, body=cell.graph(total, cell.Neg(total)), num_scan_inputs=1, outputs=2)
        return branch.Add(last, branch.ReduceSum(rows, [0], keepdims=0))

    is_even = body.Equal(body.Mod(turn, np.int64(2)), np.int64(0))
    following = branches(body, is_even, scanning, lambda b: b.Sub(middle, outermost))
    graph = body.graph(body.Identity(going), following, body.Abs(following))
    model = net.model(*net.Loop(count, np.array(True), floats(3), body=graph, outputs=2))
    check(
        model, *({"x": floats(n, 3), "count": np.array(k)} for n, k in ((4, 5), (1, 1), (9, 2))), oracle=by_onnxruntime
    )


def test_a_loop_whose_state_grows_and_swaps_until_a_condition_fails():
    net = Net()
    x, limit = net.input("x", ["n"]), net.input("limit", [], np.int64)
    body, _, _, a, b = loop_body("l", a=[None], b=[None])
    joined = body.Concat(a, body.Add(b, 1.0), axis=0)
    graph = body.graph(body.Less(body.Size(joined), limit), body.Identity(b), joined, body.ReduceSum(a, keepdims=0))
    model = net.model(*net.Loop(None, net.Less(net.Size(x), limit), x, x, body=graph, outputs=3))
    feeds = ({"x": floats(n), "limit": np.array(most)} for n, most in ((1, 2000), (3, 4), (5, 0), (2, 30)))
    check(model, *feeds, oracle=by_onnxruntime)


def test_weights_that_a_loop_passes_on_unchanged_are_packed_once():
    net = Net()
    body, _, going, w, h = loop_body("l", w=[20, 20], h=[3, 20])
    graph = body.graph(body.Identity(going), body.Identity(w), body.Tanh(body.MatMul(h, w)), body.Neg(h))
    count, x = net.input("count", [], np.int64), net.input("x", [3, 20])
    model = net.model(*net.Loop(count, np.array(True), floats(20, 20) / 4, x, body=graph, outputs=3))
    assert [kernel["weights"]["const"] for kernel in plan(model)["kernels"] if kernel["op"] == "matmul"] == [True]
    check(model, *({"x": floats(3, 20), "count": np.array(k)} for k in (1, 4)), oracle=by_onnxruntime)


def test_a_scalar_and_a_vector_of_one_element_meet_as_vectors():
    net = Net()
    body, turn, going, a, b = loop_body("l", a=[], b=[1])
    is_first = body.Equal(turn, np.int64(0))
    following = branches(body, is_first, lambda x: x.ReduceSum(b, keepdims=0), lambda x: x.Add(a, b))
    graph = body.graph(body.Identity(going), following, body.ReduceSum(body.Add(b, 1.0), keepdims=0))
    own = session(
        net.model(*net.Loop(net.input("count", [], np.int64), None, 7.0, np.float32([1]), body=graph, outputs=2))
    )
    assert [[x.tolist() for x in own.run(None, {"count": count})] for count in (0, 3)] == [[[7], [1]], [[6], [4]]]


def test_a_scan_along_other_axes_and_backwards():
    net, cell = Net(), Net(prefix="s")
    total = cell.Add(cell.Mul(cell.input("total", [2]), cell.input("a", [2])), cell.input("b", [2]))
    x = net.input("x", [2, "n"])
    results = net.Scan(
        floats(2), x, net.Transpose(x), body=cell.graph(total, cell.Neg(total)), num_scan_inputs=2, outputs=2,
        scan_input_axes=[1, 0], scan_input_directions=[1, 0], scan_output_axes=[-1], scan_output_directions=[1],
    )  # fmt: skip
    check(net.model(*results), {"x": floats(2, 6)}, {"x": floats(2, 1)}, oracle=by_onnxruntime)


def test_a_loop_reads_one_sequence_and_appends_to_another():
    net = Net()
    rows = net.SplitToSequence(net.input("x", ["n", 4]), keepdims=0)
    body, turn, going = loop_body("l")
    body.inputs.append(helper.make_tensor_sequence_value_info("done", TensorProto.FLOAT, None))
    graph = body.graph(body.Identity(going), body.SequenceInsert("done", body.Softmax(body.SequenceAt(rows, turn))))
    done = net.Loop(net.SequenceLength(rows), np.array(True), net.SequenceConstruct(floats(4)), body=graph)
    outputs = net.ConcatFromSequence(done, axis=1, new_axis=1), net.ConcatFromSequence(done, axis=0)
    model = net.model(*outputs, net.SequenceAt(done, np.int64(-1)))
    check(model, *({"x": floats(n, 4)} for n in (3, 1, 40)), oracle=by_onnxruntime)


def test_a_body_may_reuse_the_names_of_its_sibling():
    net, bodies = Net(), [Net(prefix="same"), Net(prefix="same")]
    x, flag = net.input("x", [70]), net.input("flag", [], bool)
    yes, no = (body.graph(body.Add(x, floats(70, seed=seed))) for seed, body in enumerate(bodies))
    model = net.model(net.If(flag, then_branch=yes, else_branch=no))
    check(model, *({"x": floats(70, seed=5), "flag": np.array(flag)} for flag in (True, False)))


def test_functions_of_the_model_with_attributes_and_defaults():
    def function(name, net, result, **more):
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("own", 1)]
        return helper.make_function("own", name, ["x"], [result], net.nodes, opsets, **more)

    inner, outer, net = Net(), Net(), Net()
    leaky = inner.LeakyRelu("x")
    inner.nodes[0].attribute.append(helper.make_attribute_ref("alpha", helper.AttributeProto.FLOAT))
    twice = outer.Add(outer.Leaky("x", domain="own", alpha=0.5), outer.Leaky("x", domain="own"))
    functions = [
        function("Leaky", inner, leaky, attribute_protos=[helper.make_attribute("alpha", 0.25)]),
        function("Twice", outer, twice),
    ]
    model, x = net.model(net.Twice(net.input("x", ["n"]), domain="own"), functions=functions), floats(9)
    assert_close(session(model).run(None, {"x": x}), [np.where(x < 0, 0.75 * x, 2 * x)])


def test_ctrl_c_ends_an_endless_loop_and_leaves_the_session_usable():
    net = Net()
    body, _, going, state = loop_body("l", state=[2])
    graph = body.graph(body.Identity(going), body.Add(state, 1.0))
    own = session(net.model(net.Loop(net.input("count", [], np.int64), None, np.zeros(2, "f"), body=graph)))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            own.run(None, {"count": 2**63 - 1})
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert own.run(None, {"count": 3})[0].tolist() == [3, 3]
