"""Graphs of quantise and dequantise pairs run on their bytes."""

import numpy as np
import pytest

from support.graphs import Net, by_reference, check, floats, plan, run_guarded


def codes(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def paired(net, x, scale, zero):
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, np.uint8(zero)), scale, np.uint8(zero))


def weights(net, *shape, axis=0):
    scales = np.linspace(1e-3, 2e-3, shape[axis], dtype=np.float32)
    return net.DequantizeLinear(codes(*shape), scales, np.zeros(shape[axis], np.int8), axis=axis)


def block(scale=0.05):
    net = Net()
    x = net.Transpose(net.input("x", [1, 9, 9, 8], np.uint8), perm=[0, 3, 1, 2])
    x = net.DequantizeLinear(x, 0.02, np.uint8(121))
    y = paired(net, net.Conv(x, weights(net, 8, 8, 3, 3), floats(8), pads=[1] * 4), scale, 130)
    y = paired(net, net.Add(y, x), 0.06, 117)
    y = paired(net, net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), 0.06, 117)
    y = net.Conv(y, weights(net, 8, 1, 3, 3), group=8, pads=[1] * 4)
    return net.model(net.QuantizeLinear(y, scale, np.uint8(99)))


def test_activations_stay_bytes_through_adds_and_pooling():
    planned = plan(block())
    kernels = [planned["kernels"][step["kernel"]] for step in planned["model"]["steps"]]
    convolutions = [kernel for kernel in kernels if kernel["op"] == "conv2d"]
    assert [(x["src"]["dtype"], x["weights"], x["dst"]) for x in convolutions] == [("u8", {"dtype": "s8"}, "u8")] * 2
    assert {term["dtype"] for kernel in kernels for term in kernel.get("terms", ()) if "strides" in term} <= {
        "u8",
        "s64",
    }

    feeds = {"x": codes(1, 9, 9, 8, dtype=np.uint8)}
    ((got,),), (right,) = run_guarded(block(), [feeds]), by_reference(block(), feeds)
    assert len(np.unique(right)) > 30
    assert np.abs(got.astype(int) - right).max() <= 1 and (got != right).mean() < 0.03


def test_other_scales_need_no_other_product():
    products = [[x for x in plan(block(scale))["kernels"] if x["op"] == "conv2d"] for scale in (0.05, 0.07)]
    assert products[0] == products[1]


@pytest.mark.parametrize(("axis", "stored"), [(1, "s8"), (0, "f32")])
def test_weights_alone_stay_bytes_if_their_scales_follow_the_columns(axis, stored):
    net = Net()
    model = net.model(net.MatMul(net.input("x", ["rows", 20]), weights(net, 20, 24, axis=axis)))
    assert [x["weights"]["dtype"] for x in plan(model)["kernels"] if x["op"] == "matmul"] == [stored]
    check(model, {"x": floats(3, 20)})


def test_a_zero_point_that_is_no_code_is_not_taken_for_one():
    net = Net()
    x = net.Mul(net.Sub(net.Cast(net.input("x", [3, 20], np.uint8), to=1), 127.5), 0.5)
    check(net.model(net.MatMul(x, weights(net, 20, 24, axis=1))), {"x": codes(3, 20, dtype=np.uint8)})


@pytest.mark.parametrize(("zero", "batch"), [(np.uint8(0), 1), (np.int8(-7), "n")])
def test_a_shortcut_with_a_convolution_of_its_own_is_stored_as_bytes(zero, batch):
    net = Net()
    x = net.DequantizeLinear(net.input("x", [batch, 8, 5, 5], np.uint8), 0.02, np.uint8(121))
    parts = (net.Conv(x, weights(net, 80, 8, side, side), pads=[side // 2] * 4) for side in (1, 3))
    parts = (net.DequantizeLinear(net.QuantizeLinear(y, 0.003, zero), 0.003, zero) for y in parts)  # many saturate
    model = net.model(net.QuantizeLinear(net.Add(*parts), 0.0071, zero))
    assert [x["dst"][1:] for x in plan(model)["kernels"] if x["op"] == "conv2d"] == ["8", "8"]
    feeds = {"x": codes(1, 8, 5, 5, dtype=np.uint8)}
    ((got,),), (right,) = run_guarded(model, [feeds]), by_reference(model, feeds)
    assert len(np.unique(right)) > 30
    assert np.abs(got.astype(int) - right).max() <= 1 and (got != right).mean() < 0.01
