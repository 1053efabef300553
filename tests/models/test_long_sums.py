"""Long products: sums of bytes must not wrap where the model has floats, and sums of floats must not drift."""

import numpy as np
import pytest

from support import kernels
from support.graphs import Net, assert_close, check, floats, plan, session, thorough

U8, S8 = np.uint8, np.int8


def nearly(number, *shape, dtype=S8):
    """Weights that are not all equal, so that the compiler does not know them."""
    weights = np.full(shape, number, dtype)
    weights.flat[0] //= 2
    return weights


def test_a_matmul_of_dequantised_bytes_runs_in_parts():
    net, k = Net(), 70_000
    x, w = np.full((2, k), 255, U8), nearly(127, k, 3)
    a = net.DequantizeLinear(net.input("x", ["m", k], U8), 1 / 256, U8(0))
    shifted = net.DequantizeLinear(nearly(-128, k, 3), np.full(3, 1 / 256, "f"), np.array([127, 126, 0], S8), axis=1)
    model = net.model(net.MatMul(a, net.DequantizeLinear(w, 1 / 256, S8(0))), net.MatMul(a, shifted))
    assert {each["src"]["dtype"] for each in plan(model)["kernels"] if each["op"] == "matmul"} == {"u8"}
    expected = [x / 256 @ (each / 256) for each in (w, nearly(-128, k, 3) - np.array([127, 126, 0]))]
    assert_close(session(model).run(None, {"x": x}), [each.astype("f") for each in expected], 1e-6)


@pytest.mark.parametrize(("depth", "side"), [(8000, 3), thorough(1, 270)], ids=["many_channels", "one_large_window"])
def test_a_convolution_of_dequantised_bytes(depth, side):
    net, x, w = Net(), np.full((1, 2 * depth, side, side), 255, U8), nearly(127, 2, depth, side, side)
    x[:, depth:] = 250
    image = net.DequantizeLinear(net.input("x", x.shape, U8), 1 / 256, U8(0))
    real = net.Conv(image, net.DequantizeLinear(w, 1 / 256, S8(0)), group=2)
    codes = net.QLinearConv("x", 1 / 256, U8(0), w, 1 / 256, S8(0), 200.0, U8(0), group=2)
    sums = (x.reshape(w.shape) / 256 * w / 256).sum((1, 2, 3)).reshape(1, 2, 1, 1)
    expected = [sums.astype("f"), np.round(sums / 200).astype(U8)]
    assert_close(session(net.model(real, codes)).run(None, {"x": x}), expected, 1e-6 if depth > 1 else 2e-3)


def test_qlinear_matmul_with_a_free_k_and_with_a_long_one():
    net, scales = Net(), (1 / 256, U8(0), 1 / 256, S8(0))
    a, b = net.input("a", [2, "k"], U8), net.input("b", ["k", 3], S8)
    free = session(net.model(net.QLinearMatMul(a, *scales[:2], b, *scales[2:], 200.0, U8(0))))
    for k in (1000, 70_000):
        (y,) = free.run(None, {"a": np.full((2, k), 255, U8), "b": np.full((k, 3), 127, S8)})
        assert (y == round(k * 255 * 127 / 256**2 / 200)).all()
    net = Net()
    y = net.QLinearMatMul(net.input("a", [2, k], U8), *scales[:2], nearly(127, k, 3), *scales[2:], 200.0, U8(0))
    assert (session(net.model(y)).run(None, {"a": np.full((2, k), 255, U8)})[0] == 173).all()


def test_a_quantised_block_longer_than_s32_allows():
    k = 3 * 2**16
    weights = {"dtype": "s8", "scale": "tensor", "const": True}
    config = {"op": "matmul", "m": 1, "n": 16, "k": k, "src": {"quantize": k}, "weights": weights}
    y = kernels.load(config)(np.ones((1, k), "f"), weights=np.full((k, 16), 127, S8), weights_scale=np.float32(1))
    np.testing.assert_allclose(y, 127 * k, 1e-6)


@pytest.mark.parametrize(
    "fields",
    [{"m": 8, "n": 32, "k": None}, {"m": 1, "n": 1}, thorough({"m": 1, "n": 32, "weights": {"const": True}})],
    ids=str,
)
def test_a_long_sum_of_equal_floats(fields):
    k = 2**18 + 5
    kernel = kernels.load({"op": "matmul", "k": k} | fields)
    y = kernel(np.full((fields["m"], k), 0.7, "f"), weights=np.full((k, fields["n"]), 2**-18, "f"))
    np.testing.assert_allclose(y, 0.7 * k / 2**18, 2e-5)


def test_a_long_depthwise_window_of_equal_floats():
    config = {"op": "conv2d", "shape": [1, 2, 8, 2**15], "out_channels": 2, "groups": 2, "layout": "nhwc"}
    kernel = kernels.load(config | {"kernel": [8, 2**15]})
    y = kernel(np.full((1, 8, 2**15, 2), 0.7, "f"), weights=np.ones((2, 1, 8, 2**15), "f"))
    np.testing.assert_allclose(y, 0.7 * 2**18, 2e-5)


def test_a_factor_that_keeps_a_product_in_range_is_not_moved_behind_it():
    net = Net()
    x = net.input("x", [2, 8])
    left, right = net.Slice(x, [0], [4], [1]), net.Transpose(net.Slice(x, [4], [8], [1]))
    model = net.model(*(net.MatMul(net.Mul(left, scale), right) for scale in (1e-20, net.input("scale", []))))
    results = check(model, {"x": floats(2, 8) * 1e20, "scale": np.array(1e-20, "f")})
    assert np.isfinite(results).all()


def test_a_float_convolution_is_quantised_by_dividing():
    net = Net()
    y = net.Conv(net.input("x", [1, 1, 1, 250]), np.full((1, 1, 1, 1), 0.5, "f"))
    check(net.model(net.QuantizeLinear(y, 41.0, U8(0))), {"x": 41 * np.arange(1, 501, 2, "f").reshape(1, 1, 1, -1)})


def test_partial_sums_of_halves_do_not_overflow():
    net, x = Net(), np.full((1, 1, 2, 2, 2), 300, np.float16)
    w = np.array([300, -299], np.float16).reshape(1, 1, 2, 1, 1)
    planes = net.Conv(net.input("x", x.shape, x.dtype), w)
    chain = net.Einsum("x", "x", np.full(2, 1 / 256, np.float16), equation="abcde,abcde,e->e")
    planes, chain = session(net.model(planes, chain)).run(None, {"x": x})
    assert (planes == 300).all() and (chain == np.float16(4 * 300**2 / 256)).all()
