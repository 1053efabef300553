"""Graphs of quantise and dequantise pairs run on their bytes."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from kernelgen_client import ConfigError
from support.graphs import (
    MICROSOFT,
    Net,
    assert_close,
    by_onnxruntime,
    by_reference,
    check,
    floats,
    plan,
    run_guarded,
    session,
    thorough,
)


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
    assert {term["dtype"] for kernel in kernels for term in kernel.get("formula", ()) if "strides" in term} <= {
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


def narrow_weights(net, number, codes, name):
    net.initializers.append(numpy_helper.from_array(codes.astype(helper.tensor_dtype_to_np_dtype(number)), name))
    return name


@pytest.mark.parametrize(
    ("number", "least", "most"),
    [(TensorProto.UINT4, 0, 15), (TensorProto.INT4, -8, 7), (TensorProto.UINT2, 0, 3), (TensorProto.INT2, -2, 1)],
)
@pytest.mark.parametrize("shape", [(3, 5), thorough((96, 47))], ids=["odd", "left_in_the_file"])
def test_weights_of_four_and_two_bits(number, least, most, shape):
    net, random, blocks = Net(25), np.random.default_rng(0), (shape[0] // 3, shape[1])
    values, zeros = (random.integers(least, most + 1, each) for each in (shape, blocks))
    w, zero = narrow_weights(net, number, values, "w"), narrow_weights(net, number, zeros, "zero")
    real = net.DequantizeLinear(w, scales := floats(*blocks), zero, axis=0, block_size=3)
    model, x = net.model(net.MatMul(net.input("x", ["n", shape[0]]), real)), floats(2, shape[0])
    expected = x @ ((values - zeros.repeat(3, 0)).astype(np.float32) * scales.repeat(3, 0))
    assert_close(session(model).run(None, {"x": x}), [expected])


@pytest.mark.parametrize(("number", "least"), [(TensorProto.UINT4, 0), (TensorProto.INT4, -8)])
def test_rows_of_a_table_of_four_bits(number, least):
    net = Net()
    table = narrow_weights(net, number, codes(9, 32, dtype=np.uint8) % 16 + np.int64(least), "table")
    ids = net.input("ids", ["n"], np.int64)
    rows = net.GatherBlockQuantized(table, ids, floats(9, 2), block_size=16, domain=MICROSOFT)
    check(net.model(rows), {"ids": np.array([8, 0, -2])}, oracle=by_onnxruntime)


def test_four_bits_are_refused_where_their_type_would_matter():
    net = Net()
    zero = narrow_weights(net, TensorProto.UINT4, np.array(8), "zero")
    model = net.model(net.DequantizeLinear(net.QuantizeLinear(net.input("x", [4]), 0.1, zero), 0.1, zero))
    with pytest.raises(ConfigError, match="'zero', which is not only dequantised"):
        session(model)
