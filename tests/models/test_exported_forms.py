"""Forms that exporters write, and the edges of a few operators, each with its right value."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from kernelgen.graph.operators.sampling import _scaled
from kernelgen.graph.primitives import apply
from kernelgen.ir import algebra
from kernelgen.ir.tensors import GraphBuilder
from kernelgen_client import ArgumentError
from support.graphs import (
    Net,
    assert_close,
    branches,
    by_onnxruntime,
    check,
    floats,
    loop_body,
    run_guarded,
    session,
    single,
)


def result(op, x, *more, **attributes):
    return run_guarded(single(op, {"x": x}, *more, **attributes), [{"x": x}])[0][0]


def test_a_scaled_size_is_the_floor_of_the_product_in_f32():
    size, rng = algebra.unknown("input", "n", (0, 2**31 - 1), None), np.random.default_rng(0)

    for scale in np.float32([0.7, 0.9, 1 / 3, 1.3, 0.01, 5 / 7, 2.3, 0.75, 100.1]):
        formula = _scaled(size, GraphBuilder(apply).scalar(float(scale), "f32"))
        for n in [*range(0, 700, 10), *(rng.integers(1, 300, 30) * 210).tolist()]:
            assert algebra.evaluate(formula, {"n": n}.get) == int(scale * np.float32(n))


@pytest.mark.parametrize("known", ["sizes", "scales"])
def test_an_image_is_resized_by_seven_tenths(known):
    net, scales = Net(), np.float32([1, 1, 0.7, 0.7])
    x = net.input("x", [1, 1, 480, 640] if known == "sizes" else [1, 1, "h", "w"])
    model = net.model(net.Resize(x, None, scales), net.Resize(x, None, net.input("scales", [4])))
    results = check(model, {"x": floats(1, 1, 480, 640), "scales": scales}, oracle=by_onnxruntime)
    assert [y.shape[2:] for y in results] == [(336, 448)] * 2


def test_a_third_of_the_elements_is_every_third():
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert result("Resize", np.arange(9, dtype="f"), None, np.float32([1 / 3]), **options).tolist() == [0, 3, 6]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_a_cubic_that_overshoots_its_type_saturates(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    y = result("Resize", np.array([low, low, low, high, high, high], dtype), None, np.float32([2]), mode="cubic")
    assert (y[:5].tolist(), y[7:].tolist()) == ([low] * 5, [high] * 5)


def test_integers_shrink_by_floats():
    assert result("Shrink", np.uint8([90, 2]), lambd=5.0, bias=5.0).tolist() == [85, 0]
    x = np.int64([-3, -1, 1, 2, 2**62 + 3])
    assert result("Shrink", x, lambd=1.5, bias=0.5).tolist() == [-2, 0, 0, 1, 2**62 + 2]


RANGES = {
    np.int64: [(2**62, 2**62 + 3, 1), (-(2**63), 2**63 - 1, 2**62), (2**63 - 1, -(2**63), -(2**63)), (5, 2, 1)],
    np.int32: [(-(2**31), 2**31 - 1, 2**30), (2**31 - 1, 2**31 - 4, -2)],
    np.float32: [(-3 * 2**126, 3 * 2**126, 2**126), (0, 2**-147, 2**-149)],
    np.float64: [(-3 * 2**1022, 3 * 2**1022, 2**1022), (0, 2**-1072, 2**-1074)],
}


@pytest.mark.parametrize("dtype", RANGES)
def test_ranges_at_the_ends_of_their_type(dtype):
    net = Net()
    fed = net.Range(*(net.input(name, [], dtype) for name in "abc"))
    own = session(net.model(fed, *(net.Range(*map(dtype, each)) for each in RANGES[dtype])))
    for place, (start, limit, delta) in enumerate(RANGES[dtype], 1):
        results = own.run(None, {"a": dtype(start), "b": dtype(limit), "c": dtype(delta)})
        expected = [start + i * delta for i in range(int(-((start - limit) // delta)))]
        assert results[0].tolist() == results[place].tolist() == expected
    with pytest.raises(ArgumentError, match="its delta is 0"):
        own.run(None, {"a": dtype(0), "b": dtype(1), "c": dtype(0)})


def test_a_loop_with_no_condition_input_stops_when_its_body_says_so():
    net = Net()
    body, turn, _, state = loop_body("l", state=[])
    graph = body.graph(body.Less(turn, np.int64(2)), body.Add(state, 1.0))
    model = net.model(net.Loop(net.input("count", [], np.int64), None, 0.0, body=graph))
    assert check(model, {"count": np.array(2)}, {"count": np.array(10)}, oracle=by_onnxruntime) == [3]


@pytest.mark.parametrize("axis", [0, 1])
def test_repeat_interleave_as_a_loop_over_sequences(axis):
    net = Net()
    x, repeats = net.input("x", ["n", "n"]), net.input("repeats", ["n"], np.int64)
    ones = net.ConstantOfShape(net.Shape(repeats), value=helper.make_tensor("one", TensorProto.INT64, [1], [1]))
    counts, slices = net.SplitToSequence(repeats, ones), net.SplitToSequence(x, ones, axis=axis)
    body, turn, going = loop_body("l")
    body.inputs.append(helper.make_tensor_sequence_value_info("done", TensorProto.FLOAT, None))
    shape = body.Concat(*[body.SequenceAt(counts, turn), [1]][:: 1 - 2 * axis], axis=0)
    graph = body.graph(
        body.Identity(going), body.SequenceInsert("done", body.Expand(body.SequenceAt(slices, turn), shape))
    )
    done = net.Loop(net.Size(repeats), np.array(True), net.SequenceEmpty(), body=graph)
    model = net.model(net.ConcatFromSequence(done, axis=axis), net.SequenceAt(done, np.int64(-1)))
    feeds = [{"x": floats(len(r), len(r)), "repeats": np.array(r)} for r in ([2, 0, 1, 3], [5], [0, 0], [9] * 70)]
    for given, results in zip(feeds, run_guarded(model, feeds), strict=True):
        last = np.repeat(np.take(given["x"], [-1], axis), given["repeats"][-1], axis)
        assert_close(results, [np.repeat(given["x"], given["repeats"], axis), last], 0)


def test_a_split_into_any_number_of_any_lengths():
    net = Net()
    parts = net.SplitToSequence(net.input("x", [2, "n", 3]), net.input("lengths", ["k"], np.int64), axis=1)
    place = net.input("place", [], np.int64)
    others = net.SequenceInsert(net.SequenceErase(parts, place), floats(2, 2, 3), np.int64(0))
    model = net.model(net.SequenceAt(parts, place), net.ConcatFromSequence(others, axis=1), net.SequenceLength(others))

    def feeds(lengths, place):
        return {"x": floats(2, 6, 3), "lengths": np.array(lengths), "place": np.array(place)}

    check(model, feeds([1, 0, 3, 2], 2), feeds([6], 0), feeds([2, 4, 0], -1), oracle=by_onnxruntime)
    own = session(model)
    for wrong, message in (
        (feeds([1, 2], 0), "do not add up"),
        (feeds([7, -1], 0), "out of range"),
        (feeds([6], 1), "no position 1"),
    ):
        with pytest.raises(ArgumentError, match=message):
            own.run(None, wrong)


@pytest.mark.parametrize(("opset", "outputs", "attributes"), [(13, 5, {}), (15, 3, {"training_mode": 1})])
def test_a_batch_norm_with_no_running_statistics_uses_the_batch_s(opset, outputs, attributes):
    net, x, scale, bias = Net(opset), floats(3, 4, 5) + 100, floats(4), floats(4, seed=1)
    parameters = scale, bias, np.zeros(4, "f"), np.ones(4, "f")
    y, *_ = net.BatchNormalization(net.input("x", ["n", 4, 5]), *parameters, outputs=outputs, **attributes)
    wide = x.astype(float)
    standard = (wide - wide.mean((0, 2), keepdims=True)) / np.sqrt(wide.var((0, 2), keepdims=True) + 1e-5)
    assert_close(run_guarded(net.model(y), [{"x": x}])[0], [np.float32(standard * scale[:, None] + bias[:, None])])


def test_a_dropout_that_is_left_on():
    net, x = Net(), floats(20_000)
    own = session(net.model(*net.Dropout(net.input("x", ["n"]), 0.25, net.input("on", [], bool), outputs=2)))
    y, kept = own.run(None, {"x": x, "on": True})
    assert abs(kept.mean() - 0.75) < 0.02
    assert_close([y], [x * kept / np.float32(0.75)])
    assert_close(own.run(None, {"x": x, "on": False}), [x, np.ones(x.shape, bool)], 0)


def test_an_affine_grid_for_a_batch_of_one():
    theta = {"theta": floats(1, 2, 3)}
    check(single("AffineGrid", theta, [1, 3, 1, 4], align_corners=1), theta, oracle=by_onnxruntime)


def test_a_clip_with_one_limit_has_the_largest_number_as_the_other():
    assert result("Clip", np.float32([-np.inf, np.inf]), 0.0).tolist() == [0, np.finfo(np.float32).max]


def test_an_empty_list_of_axes_squeezes_all():
    assert result("Squeeze", floats(1, 3, 1), np.int64([])).shape == (3,)


def test_a_condition_whose_one_element_only_the_call_shows():
    net = Net()
    x = net.input("x", ["n"])
    y = branches(net, net.Less(net.Slice(x, [2], [3]), 0.0), lambda b: b.Neg(x), lambda b: b.Relu(x))
    check(net.model(y), {"x": np.float32([1, 2, -3, 4])}, {"x": np.float32([-1, 2, 3])}, oracle=by_onnxruntime)
    with pytest.raises(ArgumentError, match="a condition must have one element"):
        session(net.model(y)).run(None, {"x": floats(2)})


def test_lists_whose_lengths_are_declared_free():
    net = Net()
    x, scales = net.input("x", [2, 3]), net.input("scales", [None])
    counts, pads = (net.input(name, [None], np.int64) for name in ("counts", "pads"))
    model = net.model(
        net.Resize(x, None, scales), net.Resize(x, None, None, counts), net.Tile(x, counts), net.Pad(x, pads)
    )
    feeds = {
        "x": floats(2, 3),
        "scales": np.float32([2, 0.7]),
        "counts": np.array([4, 3]),
        "pads": np.array([1, 0, 2, 1]),
    }
    check(model, feeds)
    with pytest.raises(ArgumentError, match="the length of pads does not fit the axes"):
        session(model).run(None, feeds | {"pads": np.array([1, 1])})


def test_from_opset_29_a_gemm_of_a_vector_is_a_vector():
    assert [result("Gemm", floats(3), floats(3, 5), opset=opset).shape for opset in (21, 29)] == [(1, 5), (5,)]
