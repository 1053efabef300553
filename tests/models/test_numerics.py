"""Kinds of fault that other runtimes have had. ONNX's specification is the judge."""

import numpy as np
import pytest
from onnx import TensorProto

from kernelgen_client import ArgumentError
from support.graphs import (
    Net,
    assert_close,
    by_onnxruntime,
    check,
    floats,
    plan,
    run_guarded,
    session,
    single,
    thorough,
)

LOWEST = np.finfo(np.float32).min


def spelled_norm(net, x, axis=-1, keepdims=1):
    centred = net.Sub(x, net.ReduceMean(x, [axis], keepdims=keepdims))
    variance = net.ReduceMean(net.Pow(centred, 2.0), [axis], keepdims=keepdims)
    return net.Div(centred, net.Sqrt(net.Add(variance, 1e-5))), centred, variance


# Patterns that only look like those that are fused


@pytest.mark.parametrize(("axis", "keepdims"), [(-1, 1), (-1, 0), (1, 1), (1, 0)])
def test_a_norm_keeps_its_axis_and_keepdims(axis, keepdims):
    net = Net()
    check(net.model(spelled_norm(net, net.input("x", [6, 6, 6]), axis, keepdims)[0]), {"x": floats(6, 6, 6)})


def test_the_values_inside_a_norm_reach_their_other_users():
    net = Net()
    y, centred, variance = spelled_norm(net, net.input("x", ["n", 20]))
    check(net.model(y, net.Relu(centred), variance), {"x": floats(3, 20)})


def attention(perm=(0, 2, 1), axis=-1, mask=None, size=8):
    net = Net()
    q, k, v = (net.input(name, [2, length, size]) for name, length in (("q", "n"), ("k", "m"), ("v", "m")))
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=perm)), 0.3)
    weights = net.Softmax(mask(net, scores) if mask else scores, axis=axis)
    return net, net.MatMul(weights, v), weights


def heads(queries, keys, size=8):
    return {"q": floats(2, queries, size), "k": floats(2, keys, size, seed=1), "v": floats(2, keys, size, seed=2)}


@pytest.mark.parametrize("change", [{"perm": (0, 1, 2)}, {"axis": 1}, {"axis": 0}])
def test_attention_keeps_its_perm_and_axis(change):
    net, y, _ = attention(**change)
    check(net.model(y), heads(8, 8))


def test_the_weights_of_attention_reach_another_user():
    net, y, weights = attention()
    check(net.model(y, weights), heads(5, 7))


def test_a_bias_of_a_product_broadcasts_as_its_shape_says():
    net = Net()
    x, weights = net.input("x", [6, 6]), net.constant(floats(6, 6, seed=1))
    biases = (floats(6), floats(6, 1), floats(6, 1, 1))
    check(
        net.model(*(net.Add(net.MatMul(net.Mul(x, i + 2.0), weights), b) for i, b in enumerate(biases))),
        {"x": floats(6, 6)},
    )


# Masks


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -1e4, "boolean"])
def test_rows_and_first_keys_that_are_wholly_masked(hidden):
    """A row of −∞ is NaN and stays in its row; a row of the lowest float is uniform."""
    seen = np.random.default_rng(0).random((7, 700)) < 0.5
    seen[1], seen[2, :600], seen[3, 1:], seen[3, 0] = False, False, False, True
    if hidden == "boolean":
        net, y, _ = attention(mask=lambda net, x: net.Where(net.input("mask", ["n", "m"], bool), x, -np.inf))
        mask = seen
    else:
        net, y, _ = attention(mask=lambda net, x: net.Add(x, net.input("mask", ["n", "m"])))
        mask = np.where(seen, 0, hidden).astype(np.float32)
    (result,) = check(net.model(y), heads(7, 700) | {"mask": mask}, tolerance=1e-4)
    assert np.isnan(result).any((0, 2)).tolist() == [row == 1 and hidden in (-np.inf, "boolean") for row in range(7)]


def test_the_attention_operator_with_a_cache_and_a_masked_row():
    net, free = Net(24), {"q": "n", "k": "n", "v": "n", "past_k": "p", "past_v": "p"}
    q, k, v, *past = (net.input(name, [1, 4 if name == "q" else 2, size, 8]) for name, size in free.items())
    model = net.model(*net.Attention(q, k, v, net.input("mask", ["n", "m"], bool), *past, is_causal=1, outputs=3))

    def feeds(n, p):
        arrays = {
            name: floats(1, 4 if name == "q" else 2, {"n": n, "p": p}[size], 8, seed=seed)
            for seed, (name, size) in enumerate(free.items())
        }
        return arrays | {"mask": np.broadcast_to(np.arange(n)[:, None] != 1, (n, n + p))}

    check(model, feeds(4, 0), feeds(1, 9), feeds(3, 40))


# Norms


@pytest.mark.parametrize("spelled", [False, True])
def test_norms_of_rows_with_a_large_offset_or_no_spread(spelled):
    net = Net()
    x = net.input("x", ["n", 100])
    y = spelled_norm(net, x)[0] if spelled else net.LayerNormalization(x, np.ones(100, np.float32))
    rows = np.stack(
        [floats(100) + 1e4, floats(100) * 4 - 3e6, *(np.full(100, c, np.float32) for c in (0.1, 12345.678, 0))]
    )
    ((result,),) = run_guarded(net.model(y), [{"x": rows}])
    centred = rows.astype(float) - rows.astype(float).mean(1, keepdims=True)
    assert_close([result], [(centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)).astype(np.float32)])
    assert not result[2:].any()


# Windows, indices, empty tensors and opsets


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("MaxPool", {"pads": [1, 0, 1, 2], "ceil_mode": 1}),
        ("MaxPool", {"pads": [2, 1, 0, 1], "dilations": [2, 1], "ceil_mode": 1}),
        thorough("MaxPool", {"auto_pad": "SAME_LOWER"}),
        ("AveragePool", {"pads": [1, 0, 2, 1], "ceil_mode": 1}),
        ("AveragePool", {"pads": [1, 2, 0, 1], "dilations": [1, 2], "count_include_pad": 1}),
        ("AveragePool", {"pads": [1, 0, 0, 1], "count_include_pad": 1, "ceil_mode": 1}),
        thorough("AveragePool", {"auto_pad": "SAME_UPPER"}),
    ],
)
def test_pooling(op, attributes):
    """All values are negative, so padding with zeros would show in a maximum."""
    net = Net()
    y = net.node(op, net.input("x", [1, 3, "h", "w"]), kernel_shape=[3, 3], strides=[2, 3], **attributes)
    feeds = ({"x": -abs(floats(1, 3, h, w)) - 1} for h, w in ((5, 6), (6, 8), (9, 9), (12, 20)))
    check(net.model(y), *feeds, oracle=by_onnxruntime)


def test_a_window_larger_than_the_image_gives_its_mean():
    """EfficientNet's last pooling is written so."""
    x = floats(1, 3, 7, 7)
    model = single("AveragePool", {"x": x}, kernel_shape=[40, 40], strides=[40, 40], ceil_mode=1, count_include_pad=1)
    assert_close(session(model).run(None, {"x": x}), [x.mean((2, 3), keepdims=True)])


def test_a_whole_quotient_of_floats_is_exact():
    """Exporters find the row of a flat index so. 41 * (1 / 41) is less than 1."""
    net, index = Net(), np.arange(500)
    quotient = net.Div(net.Cast(net.input("i", ["n"], np.int64), to=TensorProto.FLOAT), 41.0)
    assert_close(session(net.model(net.Cast(quotient, to=TensorProto.INT64))).run(None, {"i": index}), [index // 41])


def test_the_nearest_neighbour_on_the_edge_between_two():
    net = Net()
    x, size = net.input("x", ["n"]), net.input("size", [1], np.int64)
    y = net.Resize(x, None, None, size, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    own = session(net.model(y))
    for old, new in ((14, 18), (20, 44), (21, 27)):
        (result,) = own.run(None, {"x": np.arange(old, dtype=np.float32), "size": [new]})
        assert result.tolist() == [i * old // new for i in range(new)]


def test_negative_indices_axes_and_steps():
    net = Net()
    x, index = net.input("x", ["n", 7]), net.input("i", ["k"], np.int64)
    outputs = [
        net.Gather(x, index, axis=-1),
        net.Gather(x, np.int64(-1), axis=-2),
        net.Slice(x, [-1, 100], [-(2**63), -6], [-2, -1], [-2, -3]),
        net.Slice(x, [-100], [-200], [0], [-1]),  # the start is clamped to the first row
        net.Pad(x, [0, -2, 1, 3]),
    ]
    feeds = ({"x": floats(n, 7), "i": np.array([-7, -1, 0, 6])} for n in (1, 2, 5))
    check(net.model(*outputs), *feeds, oracle=by_onnxruntime)


@pytest.mark.parametrize("free", [False, True])
def test_empty_tensors(free):
    net = Net()
    x = net.input("x", [3, "n" if free else 0])
    outputs = [net.node(f"Reduce{name}", x, [1]) for name in ("Sum", "Prod", "Max", "Min", "LogSumExp")]
    outputs += [net.MatMul(x, net.Transpose(x)), net.MatMul(net.Transpose(x), x), net.Softmax(x), net.NonZero(x)]
    outputs += [net.Concat(x, floats(3, 2), axis=1), net.Pad(x, [0, 1, 0, 1], 5.0), net.CumSum(x, np.int64(1))]
    check(net.model(*outputs), {"x": floats(3, 0)})


@pytest.mark.parametrize(
    ("op", "opset", "inputs", "attributes"),
    [
        ("Softmax", 11, [], {}),
        ("Softmax", 13, [], {}),
        ("LogSoftmax", 11, [], {"axis": 2}),
        ("Hardmax", 11, [], {"axis": 1}),
        ("Clip", 7, [], {"min": -0.5}),
        ("Clip", 11, [None, 0.5], {}),
        ("Pad", 10, [], {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "value": 3.0}),
        ("Slice", 9, [], {"starts": [1], "ends": [-1], "axes": [3]}),
        ("ReduceSum", 11, [], {"axes": [1]}),
        ("ReduceSum", 13, [], {"noop_with_empty_axes": 1}),
        ("Squeeze", 11, [], {}),
        ("TopK", 9, [], {"k": 2, "outputs": 2}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
        ("Resize", 10, [np.float32([1, 1, 0.6, 1.7])], {}),
        ("Resize", 11, [np.float32([]), np.float32([1, 1, 0.6, 1.7])], {}),
    ],
)
def test_operators_that_changed_between_opsets(op, opset, inputs, attributes):
    """The reference evaluator has only the newest meaning of most of these."""
    feeds = {"x": floats(1, 3, 4, 5)}
    check(single(op, feeds, *inputs, opset=opset, **attributes), feeds, oracle=by_onnxruntime)


# Declared sizes


def test_false_declared_shapes_are_not_believed():
    net = Net()
    inner = net.Relu(net.input("x", ["n", 4]))
    model = net.model(net.Concat(inner, inner, axis=0))
    model.graph.value_info.add(name=inner).type.CopyFrom(single("Relu", {"x": floats(1, 9)}).graph.input[0].type)
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    check(model, {"x": floats(3, 4)})


def test_one_name_for_two_sizes():
    net = Net()
    x, y = net.input("x", ["n", "n"]), net.input("y", ["n"])
    model = net.model(net.Add(x, y), net.Concat(net.ReduceSum(x, [1], keepdims=0), y, axis=0))
    check(model, *({"x": floats(a, b), "y": floats(c)} for a, b, c in ((3, 3, 3), (2, 5, 5), (4, 3, 1), (2, 2, 2))))


def test_a_free_size_of_1_broadcasts():
    net = Net()
    x, y = net.input("x", ["a", "b"]), net.input("y", ["c", "d"])
    model = net.model(net.Softmax(net.Add(x, y)), net.Mul(x, floats(5)))
    shapes = [((3, 5), (3, 5)), ((1, 5), (3, 1)), ((3, 1), (1, 40)), ((1, 1), (1, 1)), ((0, 1), (1, 5))]
    check(model, *({"x": floats(*a), "y": floats(*b, seed=1)} for a, b in shapes))


# Integers


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def exact_convolution(x, x_zero, weights, zeros):
    """Of 3×3 windows with a padding of 1, which is zero once the zero point is taken off."""
    padded = np.pad(x.astype(int) - x_zero, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, weights.astype(int) - np.reshape(zeros, (-1, 1, 1, 1)))


@pytest.mark.parametrize("channels", [3, 256])
def test_integer_convolution_pads_with_the_zero_point(channels):
    """With many channels the sums pass 2**24, beyond which f32 cannot count."""
    x, weights = codes(np.uint8, 1, channels, 6, 7) | 128, codes(np.uint8, 5, channels, 3, 3) | 128
    zeros = np.uint8([0, 3, 128, 255, 7])
    ((y,),) = run_guarded(single("ConvInteger", {"x": x}, weights, np.uint8(9), zeros, pads=[1] * 4), [{"x": x}])
    np.testing.assert_array_equal(y, exact_convolution(x, 9, weights, zeros))


def test_quantised_convolution_with_scales_and_zero_points_for_each_channel():
    """The scales are powers of two, so the result is exact."""
    x, weights, zeros = codes(np.uint8, 2, 4, 5, 6), codes(np.int8, 3, 4, 3, 3), np.int8([-5, 0, 9])
    scales, bias = np.float32([2**-6, 2**-7, 2**-8]), np.int32([1000, -3000, 7])
    more = 0.25, np.uint8(130), weights, scales, zeros, 2.0, np.uint8(100), bias
    ((y,),) = run_guarded(single("QLinearConv", {"x": x}, *more, pads=[1] * 4), [{"x": x}])
    real = (exact_convolution(x, 130, weights, zeros) + bias[:, None, None]) * scales[:, None, None] / 8
    np.testing.assert_array_equal(y, np.clip(np.rint(real) + 100, 0, 255))


@pytest.mark.parametrize(("a_type", "b_type"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_products_with_a_zero_point_for_each_row_and_column(a_type, b_type):
    a, b, a_zero, b_zero = codes(a_type, 5, 70), codes(b_type, 70, 19), codes(a_type, 5), codes(b_type, 19)
    ((y,),) = run_guarded(single("MatMulInteger", {"a": a}, b, a_zero, b_zero), [{"a": a}])
    np.testing.assert_array_equal(y, (a.astype(int) - a_zero[:, None]) @ (b.astype(int) - b_zero))


def test_dynamic_quantisation_of_a_range_of_0():
    """The weights have 7 bits, as ONNX Runtime's sums of larger ones saturate on CPUs without VNNI."""
    net = Net()
    q, scale, zero = net.DynamicQuantizeLinear(net.input("x", [4, 8]), outputs=3)
    y = net.Mul(net.Cast(net.MatMulInteger(q, codes(np.int8, 8, 3) // 2, zero), to=TensorProto.FLOAT), scale)
    model = net.model(y, q, zero)
    results = check(
        model,
        *({"x": x} for x in (floats(4, 8), np.full((4, 8), -3, "f"), np.zeros((4, 8), "f"))),
        oracle=by_onnxruntime,
    )
    assert not results[0].any()


# Winograd


@pytest.mark.parametrize("user", ["Sqrt", "Log", "Reciprocal", "Sign", "Relu"])
def test_winograd_is_not_used_where_an_exact_zero_matters(user):
    net = Net()
    y = net.Conv(net.input("x", [1, 32, 28, 28]), abs(floats(32, 32, 3, 3)), pads=[1] * 4)
    model = net.model(net.node(user, y))
    (convolution,) = (kernel for kernel in plan(model)["kernels"] if kernel["op"] == "conv2d")
    assert convolution["algorithm"] == ("auto" if user == "Relu" else "direct")
    if user == "Sqrt":
        x = abs(floats(1, 32, 28, 28)) * (np.arange(28) < 9)
        assert not session(model).run(None, {"x": x})[0][..., 10:].any()


@pytest.mark.parametrize("shape", [[1, 3], [4, 1], [1, 1]], ids=str)
def test_an_index_into_a_broadcast_is_checked_too(shape):
    net = Net()
    model = net.model(net.Gather(net.Expand(net.input("x", shape), [4, 3]), net.input("ids", [2], np.int64)))
    check(model, {"x": floats(*shape), "ids": np.array([3, -4])})
    with pytest.raises(ArgumentError, match="out of range"):
        session(model).run(None, {"x": floats(*shape), "ids": [0, 4]})
