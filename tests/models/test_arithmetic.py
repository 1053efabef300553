"""Arithmetic that a compiler is tempted to rearrange: sums, means, quotients and halves."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from kernelgen_client import ArgumentError
from support.graphs import Net, assert_close, by_onnxruntime, check, floats, plan, session, thorough


def run(net, outputs, **feeds):
    return session(net.model(*outputs)).run(None, feeds)


def assert_same(results, expected):
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, right)


def literal(net, value, dtype):
    return net.Constant(value=numpy_helper.from_array(np.array(value, dtype)))


# Sums and means


@pytest.mark.parametrize("dtype", [np.float32, thorough(np.float64)])
def test_a_mean_is_taken_off_exactly(dtype):
    net = Net()
    x = net.input("x", ["rows", "n"], dtype)
    own = session(net.model(net.Sub(x, net.ReduceMean(x, [1]))))
    eps, large = np.finfo(dtype).eps, 0.1 / np.finfo(dtype).eps
    rows = np.stack([floats(100_000, dtype=dtype), floats(100_000, dtype=dtype) + large, np.full(100_000, 0.7, dtype)])
    rows[0, 0] = large
    (y,) = own.run(None, {"x": rows})
    shifted = rows.astype(np.longdouble) - rows[:, 1:2]
    np.testing.assert_allclose(y, shifted - shifted.mean(1, keepdims=True), 4 * eps, 4 * eps)
    assert not y[2].any()
    huge = np.finfo(dtype).max
    (y,) = own.run(None, {"x": np.array([[huge, -huge], [1, np.inf], [np.inf, 1]], dtype)})
    assert_same([y], [[[huge, -huge], [-np.inf, np.nan], [np.nan, -np.inf]]])


def test_a_norm_with_an_outlier_first():
    net, x = Net(), floats(1, 1, 100_000)
    x[..., 0] = 1e6
    ones, zeros = np.ones(1, "f"), np.zeros(1, "f")
    name = net.input("x", x.shape)
    outputs = net.LayerNormalization(name, np.ones(100_000, "f")), net.InstanceNormalization(name, ones, zeros)
    for y in run(net, outputs, x=x):
        np.testing.assert_allclose(y, (x - x.mean(dtype=float)) / x.std(dtype=float), 2e-6)


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2048, 2048), [0, 1]),
        ((100_003, 19), [0]),
        ((40_001, 2, 3), [0, 2]),
        thorough((4096, 4096), [0, 1]),
        thorough((2, 500_000, 2), [1]),
        thorough((300, 2, 3001), [0, 2]),
    ],
)
def test_a_long_sum_does_not_drift(shape, axes, free):
    net, x = Net(), np.full(shape, 0.7, np.float32)
    name = net.input("x", [f"n{axis}" for axis in range(x.ndim)] if free else shape)
    mean, length = run(net, [net.ReduceMean(name, axes), net.ReduceL2(name, axes)], x=x)
    np.testing.assert_allclose(mean, 0.7, 2e-6)
    np.testing.assert_allclose(length, 0.7 * (x.size / mean.size) ** 0.5, 2e-6)


def test_the_long_sums_inside_other_operators():
    net, n = Net(), 1_000_000
    x = net.input("x", [1, 1, n])
    peaked = net.Concat(net.Slice(x, [1], [n], [2]), np.ones((1, 1, 1), "f"), axis=2)
    outputs = net.CumSum(x, np.int64(2)), net.AveragePool(x, kernel_shape=[n // 2], strides=[n // 2])
    running, pooled, weights = run(net, [*outputs, net.Softmax(peaked)], x=np.full((1, 1, n), 0.7, "f"))
    np.testing.assert_allclose(running.ravel(), 0.7 * np.arange(1, n + 1), 2e-7)
    np.testing.assert_allclose(pooled, 0.7, 2e-6)
    np.testing.assert_allclose(weights.sum(dtype=float), 1, 2e-6)


def test_a_long_sum_keeps_infinities_and_nans():
    net, x = Net(), np.ones((4, 5000), "f")
    x[0, 3], x[1, 3], x[2, [3, 4000]], x[3] = np.inf, np.nan, [np.inf, -np.inf], 3e38
    assert_same(
        run(net, [net.ReduceSum(net.input("x", [4, "n"]), [1], keepdims=0)], x=x), [[np.inf, np.nan, np.nan, np.inf]]
    )


@pytest.mark.parametrize("dtype", [np.int32, np.int64, thorough(np.uint32), thorough(np.uint64)])
def test_the_mean_of_integers_is_exact(dtype):
    net, (low, high) = Net(), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    rows = [[high, high, high - 1], [low, low, low + 1], [high, low, 5], [2, 2, 2]]
    rows += [[9, -1, -1], [-9, 1, 1], [-1, -1, 1]] if low else []
    (y,) = run(net, [net.ReduceMean(net.input("x", ["m", "n"], dtype), [1], keepdims=0)], x=np.array(rows, dtype))
    assert y.tolist() == [abs(sum(row)) // 3 * (-1 if sum(row) < 0 else 1) for row in rows]


def test_reductions_of_int32_saturate():
    net, x = Net(), np.int32([[2e9, 2e9, -2e9], [2e9, 2e9, 1], [-2e9, -2e9, -3], [7, -11, 13]])
    name = net.input("x", ["m", 3], np.int32)
    outputs = (net.node(f"Reduce{op}", name, [1]) for op in ("Sum", "L1", "SumSquare", "Prod"))
    check(net.model(*outputs), {"x": x}, oracle=by_onnxruntime)


# Rounding, step by step


@pytest.mark.parametrize("product", ["MatMul", "Conv", "MatMulInteger"])
def test_arithmetic_after_a_product_is_rounded_as_written(product):
    """The products are exact, so each result has just one right value."""
    net, x = Net(), np.arange(256, dtype=np.float32).reshape(1, 8, 4, 8)
    name = net.input("x", x.shape)
    if product == "Conv":
        y = net.Conv(name, np.eye(8, dtype="f").reshape(8, 8, 1, 1))
    elif product == "MatMul":
        y = net.MatMul(name, np.eye(8, dtype="f"))
    else:
        y = net.Cast(net.MatMulInteger(net.Cast(name, to=TensorProto.UINT8), np.eye(8, dtype="u1")), to=1)
    f = np.float32
    cases = {
        net.Floor(net.Div(y, 41.0)): np.floor(x / 41),
        net.Div(y, net.Sqrt(net.Add(net.ReduceMax(name), 1426.0))): x / 41,
        net.Mul(net.Mul(y, 0.7), 1.1): x * f(0.7) * f(1.1),
        net.Mul(net.Add(y, -3.0), 0.1): (x - 3) * f(0.1),
        net.Add(net.Mul(y, 0.7), -7.0): x * f(0.7) - 7,
        net.Add(net.Add(y, 1e8), -1e8): x + f(1e8) - f(1e8),
        net.Mul(net.Mul(y, 1e-30), 1e-16): x * f(1e-30) * f(1e-16),
    }
    assert_same(run(net, cases, x=x), cases.values())


@pytest.mark.parametrize(
    ("through", "dtype"),
    [(TensorProto.INT32, np.int32), (TensorProto.FLOAT16, np.float16), thorough(TensorProto.BOOL, bool)],
)
def test_a_cast_there_and_back_after_a_product(through, dtype):
    net, x = Net(), floats(3, 8) * 100
    y = net.Cast(net.Cast(net.MatMul(net.input("x", x.shape), np.eye(8, dtype="f")), to=through), to=TensorProto.FLOAT)
    assert_same(run(net, [y], x=x), [x.astype(dtype)])


def test_adding_zero_removes_the_sign_of_zero():
    net = Net()
    x = net.input("x", [1])
    outputs = (net.node(op, x, literal(net, zero, "f")) for op in ("Add", "Sub") for zero in (0.0, -0.0))
    assert np.signbit(run(net, outputs, x=np.float32([-0.0]))).ravel().tolist() == [False, True, True, False]


def test_attention_and_gelu_need_no_division_for_each_element():
    net = Net()
    x = net.input("x", [2, "n", 8])
    scores = net.Add(net.Div(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), 8**0.5), net.input("mask", ["n"]))
    y = net.Erf(net.Div(net.MatMul(net.MatMul(net.Softmax(scores), x), floats(8, 32)), 2**0.5))
    attention, layer = (kernel for kernel in plan(net.model(y))["kernels"] if kernel["op"] != "nest")
    functions = [term.get("function") for term in attention["formula"]]
    assert [name for name in functions if name in ("fma", "div")] == ["fma", "div"]  # 1 / the sum
    assert "div" not in [term.get("function") for term in layer["formula"]]


def test_a_cast_gives_the_same_whether_it_is_folded_or_not():
    net, x = Net(), np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 300.7, -1.5])
    given = net.input("x", x.shape)
    known = net.Concat(*(net.Unsqueeze(literal(net, value, "f"), [0]) for value in x), axis=0)
    types = TensorProto.INT64, TensorProto.INT32, TensorProto.UINT8, TensorProto.UINT64
    results = run(net, [net.Cast(source, to=to) for source in (given, known) for to in types], x=x)
    assert_same(results[:4], results[4:])


def test_sizes_in_int32_wrap_or_are_refused():
    net = Net()
    size = net.Cast(net.Shape(net.input("x", ["n"])), to=TensorProto.INT32)
    hashed = net.Mul(size, literal(net, 1103515245, "i"))
    outputs = net.Div(hashed, literal(net, 7, "i")), net.Cast(hashed, to=TensorProto.INT64)
    check(net.model(*outputs), {"x": floats(1)}, {"x": floats(3)}, oracle=by_onnxruntime)
    own = session(net.model(net.Cast(net.Mul(size, size), to=TensorProto.INT64, name="n")))
    assert own.run(None, {"x": floats(46340)})[0] == 46340**2
    with pytest.raises(ArgumentError, match="Cast 'n': the size 2147488281 does not fit into 32 bits"):
        own.run(None, {"x": floats(46341)})


def test_a_quotient_after_a_convolution_is_a_product_only_where_that_is_harmless():
    net, whole = Net(), np.arange(1, 4097, dtype=np.float32).reshape(1, 16, 16, 16)
    feeds = {"sixes": whole * 6, "others": whole * 41, "short": np.nextafter(whole * 6, np.float32(0))}
    sixes, others, short = (net.Conv(x, np.eye(16, dtype="f")[..., None, None]) for x in net.inputs_like(feeds))
    outputs = net.Div(sixes, 6.0), net.Div(others, 41.0), net.Floor(net.Div(short, 6.0))
    assert_same(run(net, outputs, **feeds), [whole, whole, np.floor(feeds["short"] / 6)])
    formulas = [kernel["formula"] for kernel in plan(net.model(*outputs))["kernels"] if kernel["op"] == "conv2d"]
    assert [any(term.get("function") == "div" for term in formula) for formula in formulas] == [False, True, True]


# Halves


def spelled_norm(net, x):
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    variance = net.ReduceMean(net.Pow(centred, np.float16(2)), [-1])
    return net.Div(centred, net.Sqrt(net.Add(variance, np.float16(1e-5))))


def test_intermediates_of_f16_do_not_overflow():
    net, x = Net(), np.float16([[600, -600], [300, 500]])
    name = net.input("x", ["n", 2], np.float16)
    square, image = net.Mul(name, name), net.Reshape(name, [1, 2, -1, 1])
    large = [
        square,
        net.Transpose(square),
        net.Concat(square, square, axis=0),
        net.Concat(net.Abs(name), square, axis=1),
        net.Gather(square, [1, 0, 1], axis=1),
        net.Pad(square, [0, 1, 0, 1]),
        net.ScatterND(square, [[0]], np.float16([[4, 9]])),
        net.CumSum(square, np.int64(1)),
        net.ReduceSumSquare(name),
        net.MatMul(square, np.float16([[1, 2], [3, 4]])),
        net.Abs(net.MatMul(name, net.Transpose(name))),
        net.Abs(net.Conv(image, np.float16([[[[200]], [[100]]]]))),
    ]
    outputs = [*map(net.Sqrt, large), spelled_norm(net, name), spelled_norm(net, literal(net, x, "f2"))]
    outputs.append(net.MatMul(net.Softmax(net.MatMul(name, net.Transpose(name))), name))
    results = run(net, outputs, x=x)
    assert all(np.isfinite(y).all() for y in results)
    assert results[-2].tolist() == results[-3].tolist() == [[1, -1], [-1, 1]]
    assert_close(results, by_onnxruntime(net.model(*outputs), {"x": x}), 1e-3)


def test_an_absent_limit_does_not_clip_an_intermediate_of_f16():
    net = Net()
    x = net.input("x", [2], np.float16)
    y = net.Sqrt(net.Clip(net.Mul(x, x), np.float16(1)))
    assert_same(run(net, [y], x=np.float16([600, 0])), [[600, 1]])


def test_outputs_and_casts_of_f16_do_round():
    net = Net()
    x, y = net.input("x", [2], np.float16), net.input("y", [2])
    square, narrowed = net.Mul(x, x), net.Cast(y, to=TensorProto.FLOAT16)
    outputs = square, net.IsInf(square), net.Cast(narrowed, to=TensorProto.FLOAT), net.Sub(narrowed, x)
    results = run(net, outputs, x=np.float16([600, 0.1]), y=np.float32([1e5, 0.1]))
    tenth = np.float16(0.1)
    assert_same(results, [[np.inf, tenth * tenth], [True, False], [np.inf, tenth], [np.inf, 0]])


def test_small_constants_of_f16_keep_their_own_values():
    net = Net()
    sums = (net.Add(literal(net, x, "f2"), literal(net, 1, "f2")) for x in (2, 5))
    assert_same(run(net, [net.Unsqueeze(x, [0]) for x in sums]), [[3], [6]])


def test_weights_and_caches_of_f16_keep_their_type():
    net = Net()
    x, past = net.input("x", ["n", 32], np.float16), net.input("past", ["p", 32], np.float16)
    keys = net.Concat(past, net.MatMul(net.Relu(x), floats(32, 32, dtype=np.float16)), axis=0)
    weights = net.Softmax(net.MatMul(x, net.Transpose(net.Neg(keys))))
    model = net.model(keys, net.MatMul(weights, keys))
    planned = plan(model)
    assert [(x["input"], x["output"], x["axis"]) for x in planned["model"]["caches"]] == [(1, 0, 0)]
    assert [k["weights"]["dtype"] for k in planned["kernels"] if k["op"] == "matmul" and k["weights"]["const"]] == [
        "f16"
    ]
    assert [k["values"]["dtype"] for k in planned["kernels"] if k["op"] == "attention"] == ["f16"]
    feeds = {"x": floats(3, 32, dtype=np.float16) / 8, "past": floats(5, 32, dtype=np.float16)}
    check(model, feeds, oracle=by_onnxruntime, tolerance=2e-3)
