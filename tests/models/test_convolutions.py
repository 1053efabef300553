"""Convolutions that the conv2d kernel cannot take as they are: free, deformable, or with weights that fold away."""

import numpy as np
import pytest

from kernelgen_client import ArgumentError, ConfigError
from support.graphs import Net, by_onnxruntime, check, floats, plan, session, thorough


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def feeds(*shapes):
    return [{"x": floats(*x), "w": floats(*w, seed=1)} for x, w in shapes]


@pytest.mark.parametrize(
    ("op", "outputs", "attributes"),
    [
        ("Conv", 2, {"group": 2}),
        ("ConvTranspose", 2, {"pads": [1, 0, 0, 1]}),
        thorough("ConvTranspose", "o", {"strides": [2, 1], "pads": [1, 0, 0, 1], "output_padding": [1, 0]}),
        thorough("Conv", "o", {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 3]}),
        thorough("Conv", 2, {"group": 2, "strides": [2, 3], "auto_pad": "SAME_LOWER"}),
        thorough("ConvTranspose", 2, {"group": 2, "strides": [3, 1], "dilations": [2, 2]}),
        thorough("ConvTranspose", "o", {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ],
    ids=str,
)
def test_a_window_of_free_size(op, attributes, outputs):
    def weights(count, *window):
        return (count, 2, *window) if op == "Conv" else (4, count, *window)

    net = Net()
    x, w = net.input("x", ["n", 4, "h", "w"]), net.input("w", weights(outputs, "kh", "kw"))
    shapes = ((1, 4, 9, 11), weights(2, 3, 4)), ((2, 4, 6, 7), weights(6 if outputs == "o" else 2, 6, 2))
    check(net.model(net.node(op, x, w, **attributes)), *feeds(*shapes), oracle=by_onnxruntime)


@pytest.mark.parametrize("rank", [1, thorough(3)])
def test_every_size_of_the_weights_may_be_free(rank):
    net = Net()
    model = net.model(net.Conv(net.input("x", [None] * (rank + 2)), net.input("w", [None] * (rank + 2))))
    check(model, *feeds(((2, 3, *[5] * rank), (7, 3, *[2] * rank)), ((1, 1, *[1] * rank), (1, 1, *[1] * rank))))
    for w, message in (((1, 3, *[6] * rank), "does not fit into"), ((1, 2, *[1] * rank), "channels do not fit")):
        with pytest.raises(ArgumentError, match=message):
            session(model).run(None, feeds(((1, 3, *[5] * rank), w))[0])


def test_kernel_shape_fixes_a_free_window():
    net = Net()
    model = net.model(net.Conv(net.input("x", [1, 3, 8, 8]), net.input("w", [5, "c", "kh", "kw"]), kernel_shape=[2, 3]))
    assert "conv2d" in [kernel["op"] for kernel in plan(model)["kernels"]]
    check(model, *feeds(((1, 3, 8, 8), (5, 3, 2, 3))))
    with pytest.raises(ArgumentError, match="kernel_shape"):
        session(model).run(None, feeds(((1, 3, 8, 8), (5, 3, 3, 3)))[0])


@pytest.mark.parametrize(
    ("window", "attributes"),
    [
        ((1, 2), {"strides": [2, 3], "output_padding": [1, 0]}),
        thorough((3, 2), {"strides": [2, 3], "pads": [1, 0, 1, 0], "output_padding": [1, 0]}),
        thorough((7, 3), {"strides": [5, 2], "pads": [9, 0, 0, 4], "group": 2}),
        thorough((3, 4), {"strides": [2, 3], "dilations": [4, 2], "pads": [1, 2, 3, 0]}),
    ],
    ids=str,
)
def test_a_transposed_convolution_takes_an_infinity_only_where_its_taps_reach(window, attributes):
    net, x = Net(), floats(2, 4, 5, 6)
    x[1, 3, 2, 3] = np.inf
    y = net.ConvTranspose(net.input("x", ["n", 4, "h", "w"]), floats(4, 3, *window), **attributes)
    check(net.model(y), {"x": x}, oracle=by_onnxruntime)


@pytest.mark.thorough
def test_a_convolution_in_f64():
    net, x = Net(), floats(1, 2, 5, 6, dtype=np.float64)
    y = net.Conv(net.input("x", x.shape, x.dtype), floats(5, 2, 3, 3, dtype=np.float64), pads=[1] * 4)
    check(net.model(y), {"x": x}, tolerance=1e-13)


@pytest.mark.parametrize(
    ("sizes", "masked", "attributes"),
    [
        (
            ["h", "w"],
            True,
            {"group": 2, "offset_group": 3, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 0, 0]},
        ),
        thorough([9, 5], False, {"strides": [2, 1], "dilations": [1, 2], "pads": [0, 1, 1, 1], "kernel_shape": [3, 2]}),
    ],
)
def test_deformable_convolution(sizes, masked, attributes):
    net, taps = Net(), 6 * attributes.get("offset_group", 1)
    given = {"x": floats(2, 6, 9, 5), "offset": 2 * floats(2, 2 * taps, 4, 5), "mask": floats(2, taps, 4, 5)}
    given["offset"][0, :, 0, :4] = 1e30, -1e30, 0, -1
    x, offset = net.input("x", ["n", 6, *sizes]), net.input("offset", ["n", 2 * taps, None, None])
    mask, weights = net.input("mask", ["n", taps, None, None]), floats(10, 6 // attributes.get("group", 1), 3, 2)
    model = net.model(net.DeformConv(x, weights, offset, floats(10), mask if masked else None, **attributes))
    check(model, given, oracle=by_onnxruntime)
    with pytest.raises(ArgumentError, match="offset does not fit"):
        session(model).run(None, given | {"offset": given["offset"][:, :, :3]})


@pytest.mark.thorough
def test_a_deformable_convolution_with_no_offsets_is_a_plain_one_in_three_dimensions():
    net, weights = Net(), floats(3, 2, 2, 1, 3)
    x, offset = net.input("x", [1, 2, 4, 3, 5]), np.zeros((1, 18, 3, 3, 3), "f")
    model = net.model(net.DeformConv(x, weights, offset), net.Conv(x, weights))
    np.testing.assert_allclose(*session(model).run(None, {"x": floats(1, 2, 4, 3, 5)}), atol=1e-5)


def test_a_sample_outside_the_image_is_zero_even_beside_a_nan():
    net, offset = Net(), np.array([-1.5, 0, 0, 0], "f").reshape(1, 2, 1, 2)
    model = net.model(net.DeformConv(net.input("x", [1, 1, 1, 2]), np.ones((1, 1, 1, 1), "f"), offset))
    assert session(model).run(None, {"x": np.array([[[[np.nan, 2]]]], "f")})[0].tolist() == [[[[0, 2]]]]


def test_offset_groups_must_divide_the_channels():
    net = Net()
    y = net.DeformConv(net.input("x", [1, 3, 2, 2]), floats(1, 3, 1, 1), floats(1, 4, 2, 2), offset_group=2)
    with pytest.raises(ConfigError, match="offset groups do not divide"):
        session(net.model(y))


@pytest.mark.parametrize(
    ("weight", "zero"),
    [
        (3, 0),
        thorough(0, 0),
        thorough(7, [1, 7, 200, 255]),
        thorough(0, 255),
        thorough(9, 9),
        thorough(1, [5] * 4),
        thorough(255, 0),
    ],
    ids=str,
)
def test_quantised_operators_whose_weights_are_all_equal(weight, zero):
    net, zero, scale = Net(), np.array(zero, np.uint8), np.full(np.shape(zero), 2**-9, "f")
    w, matrix, rest = np.full((4, 3, 3, 3), weight, np.uint8), np.full((5, 4), weight, np.uint8), (0.25, np.uint8(120))
    x, x_scale, x_zero = net.input("x", [1, 3, 5, 5], np.uint8), 0.125, np.uint8(100)
    real = net.DequantizeLinear(x, x_scale, x_zero)
    outputs = [
        net.ConvInteger(x, w, x_zero, zero, pads=[1] * 4),
        net.QLinearConv(x, x_scale, x_zero, w, scale, zero, *rest, np.full(4, 5, np.int32), pads=[1] * 4),
        net.Conv(real, net.DequantizeLinear(w, scale, zero, axis=0)),
        net.MatMulInteger(x, matrix, x_zero, zero),
        net.MatMul(real, net.DequantizeLinear(matrix, scale, zero, axis=1)),
    ]
    model = net.model(*outputs)
    check(model, {"x": codes(1, 3, 5, 5)})
    if not zero.ndim:
        kernels = plan(net.model(*outputs[:2]))["kernels"]
        assert {each["src"]["dtype"] for each in kernels if each["op"] == "conv2d"} == {"u8"}


def test_an_integer_convolution_of_an_input_that_is_all_equal():
    net = Net()
    y = net.ConvInteger(np.full((1, 2, 4, 4), 9, np.uint8), net.input("w", [3, 2, 2, 2], np.uint8), np.uint8(30))
    check(net.model(y), {"w": codes(3, 2, 2, 2)})
