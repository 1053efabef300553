"""What ONNX's node tests leave out: free sizes, rare attributes, awkward lengths and narrow types."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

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
    step_kinds,
    thorough,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(op, lengths=False, peepholes=False, **attributes):
    net, sides, hidden = Net(), 1 + (attributes.get("direction") == "bidirectional"), 5
    rows, swap = GATES[op] * hidden, -1 if attributes.get("layout") else 1
    x = net.input("x", [*["steps", "batch"][::swap], 3])
    weights = floats(sides, rows, 3) / 2, floats(sides, rows, hidden) / 2, floats(sides, 2 * rows) / 2
    names = ["h", "c"][: 1 + (op == "LSTM")]
    states = [net.input(name, [*[sides, "batch"][::swap], hidden]) for name in names]
    more = net.input("lengths", ["batch"], np.int32) if lengths else None, *states, *[floats(sides, 15)] * peepholes
    model = net.model(*net.node(op, x, *weights, *more, hidden_size=hidden, outputs=1 + len(names), **attributes))

    def feeds(steps, batch):
        given = {name: floats(*[sides, batch][::swap], hidden, seed=ord(name)) for name in names}
        given |= {"lengths": np.int32([steps, 1, steps - 1][:batch])} if lengths else {}
        return given | {"x": floats(*[steps, batch][::swap], 3)}

    return model, feeds(4, 3), feeds(1, 1)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", {"direction": "bidirectional", "lengths": True, "peepholes": True}),
        thorough("LSTM", {"direction": "reverse", "input_forget": 1, "clip": 0.7}),
        (
            "LSTM",
            {"activations": ["HardSigmoid", "Elu", "Relu"], "activation_alpha": [0.3, 2.0], "activation_beta": [0.4]},
        ),
        ("GRU", {"direction": "reverse", "lengths": True, "linear_before_reset": 1}),
        ("GRU", {"clip": 0.9, "activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.2]}),
        thorough("RNN", {"direction": "bidirectional", "lengths": True, "activations": ["Relu", "Tanh"]}),
    ],
)
def test_recurrent_layers(op, attributes):
    check(*recurrent(op, **attributes), oracle=by_onnxruntime)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", {}),
        ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
        thorough("RNN", {"direction": "reverse"}),
    ],
)
def test_the_usual_recurrent_layers_run_on_their_kernel(op, attributes):
    model, feeds, short = recurrent(op, **attributes)
    assert "rnn" in step_kinds(model)
    if op == "RNN":  # its weights are fed
        for weight in model.graph.initializer:
            model.graph.input.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
            feeds[weight.name] = short[weight.name] = numpy_helper.to_array(weight)
        model.graph.ClearField("initializer")
    check(model, feeds, short, oracle=by_onnxruntime)
    ((y, *states),) = run_guarded(model, [feeds | {"x": feeds["x"][:0]}])
    assert y.shape[0] == 0
    assert_close(states, [feeds[name] for name in "hc" if name in feeds], 0)


def test_a_recurrent_layer_with_the_batch_first():
    (model, feeds, _), (usual, *_) = recurrent("LSTM", layout=1), recurrent("LSTM")
    y, *states = by_onnxruntime(usual, {name: x.swapaxes(0, 1) for name, x in feeds.items()})
    assert_close(run_guarded(model, [feeds])[0], [y.transpose(2, 0, 1, 3), *(x.swapaxes(0, 1) for x in states)])


def pairs(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [1, 61, 130, *map(thorough, (2, 67, "n"))])
def test_fourier_transforms_of_awkward_lengths(length):
    net = Net()
    model = net.model(net.DFT(net.input("x", [2, length, 2]), None, np.int64(1), inverse=int(length == 130)))
    signals = [floats(2, n) + 1j * floats(2, n, seed=1) for n in ([1, 2, 97, 1000] if length == "n" else [length])]
    for z, results in zip(signals, run_guarded(model, [{"x": pairs(z)} for z in signals]), strict=True):
        assert_close(results, [pairs((np.fft.ifft if length == 130 else np.fft.fft)(z))])


@pytest.mark.parametrize("length", [7, thorough(12)])
def test_a_real_transform_that_is_cut_or_padded_and_its_inverse(length):
    net, x = Net(), floats(3, 9, 1)
    half = net.DFT(net.input("x", x.shape), np.int64(length), np.int64(1), onesided=1)
    model = net.model(half, net.DFT(half, np.int64(length), np.int64(1), onesided=1, inverse=1))
    spectrum = np.fft.rfft(x[..., 0], length)
    assert_close(run_guarded(model, [{"x": x}])[0], [pairs(spectrum), np.fft.irfft(spectrum, length)[..., None]])


def test_short_time_transforms_of_a_free_length():
    net, window = Net(), np.hanning(75).astype(np.float32)
    model = net.model(net.STFT(net.input("x", [2, "n", 1]), np.int64(31), window))
    signals = [floats(2, n, 1) for n in (75, 105, 106, 400)]
    for x, results in zip(signals, run_guarded(model, [{"x": x} for x in signals]), strict=True):
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 75, 1)[:, ::31]
        assert_close(results, [pairs(np.fft.rfft(frames * window))])


def test_random_numbers_follow_the_seed_and_their_distribution():
    net = Net()
    x = net.input("x", ["n"])
    model = net.model(
        net.RandomNormalLike(x, mean=3.0, scale=2.0, seed=1.0),
        net.RandomUniformLike(x, low=-1.0, high=3.0, seed=2.0),
        net.RandomUniformLike(x),
        net.RandomUniformLike(x),
        net.Bernoulli(x, seed=3.0),
    )
    own, feeds = session(model), {"x": np.full(100_000, 0.2, np.float32)}
    first, second, anew = own.run(None, feeds), own.run(None, feeds), session(model).run(None, feeds)
    assert_close([anew[i] for i in (0, 1, 4)], [first[i] for i in (0, 1, 4)], 0)  # those with a seed
    np.testing.assert_allclose(np.mean(first, 1), [3, 1, 0.5, 0.5, 0.2], atol=0.03)
    np.testing.assert_allclose(np.var(first, 1), [4, 16 / 12, 1 / 12, 1 / 12, 0.16], rtol=0.03)
    shifted = [np.roll(each, 1) for each in first]
    np.testing.assert_allclose(np.corrcoef([*first, *second, *shifted]), np.eye(15), atol=0.02)


def test_a_model_in_f16_keeps_its_weights_so_and_sums_in_f32():
    def model(dtype):
        net = Net()

        def weight(*shape):
            return (floats(*shape) / 4).astype(np.float16).astype(dtype)

        y = net.Relu(net.Conv(net.input("x", ["n", 3, 6, 6], dtype), weight(8, 3, 3, 3), weight(8), pads=[1] * 4))
        y = net.LayerNormalization(net.Mul(net.Flatten(y), dtype(300)), weight(288))  # the squares pass f16's range
        return net.model(net.Softmax(net.Gemm(y, weight(10, 288), weight(10), transB=1)))

    products = [kernel["weights"] for kernel in plan(model(np.float16))["kernels"] if "weights" in kernel]
    assert [each if isinstance(each, str) else each["dtype"] for each in products] == ["f16", "f16"]
    x = floats(3, 3, 6, 6, dtype=np.float16)
    (right,) = by_onnxruntime(model(np.float32), {"x": x.astype(np.float32)})
    assert_close(run_guarded(model(np.float16), [{"x": x}])[0], [right.astype(np.float16)], 2e-3)


def test_sizes_that_depend_on_data():
    net = Net()
    x, k = net.input("x", ["n"]), net.input("k", [1], np.int64)
    positive = net.Greater(x, 0.0)
    kept = net.Compress(x, positive)
    outputs = [net.NonZero(positive), net.Softmax(kept), *net.Unique(net.Round(x), sorted=0, outputs=4)]
    outputs += [*net.TopK(net.Round(x), k, outputs=2), net.Tile(kept, k), net.Pad(x, net.Concat(k, k, axis=0))]
    feeds = [(floats(50), 7), (-abs(floats(3)), 3), (abs(floats(1)), 1), (floats(300), 0)]
    check(net.model(*outputs), *({"x": x, "k": np.array([k])} for x, k in feeds), oracle=by_onnxruntime)


def test_a_tensor_is_computed_before_the_shape_that_its_user_gives_it_is_read():
    net = Net()
    x = net.Relu(net.input("x", ["n", 6]))
    top = net.Cast(net.ReduceMax(x, [0, 1], keepdims=0), to=TensorProto.INT64)
    y = net.Transpose(net.Reshape(x, net.Concat(net.Unsqueeze(top, [0]), [-1], axis=0)))
    check(net.model(y), *({"x": np.minimum(floats(n, 6) * 9, most)} for n, most in ((4, 3), (7, 2))))


def test_a_constant_that_one_user_gives_a_free_shape():
    net = Net()
    constant = net.Neg(floats(600))
    shaped = net.Reshape(constant, net.Shape(net.input("x", ["a", "b"])))
    check(net.model(shaped, net.Exp(constant)), {"x": floats(20, 30)}, {"x": floats(6, 100)})


def test_suppression_of_many_boxes():
    net = Net()
    model = net.model(
        net.NonMaxSuppression(net.input("boxes", [2, "n", 4]), net.input("scores", [2, 3, "n"]), [40], 0.3, 0.1)
    )
    check(model, *({"boxes": floats(2, n, 4), "scores": floats(2, 3, n)} for n in (200, 1, 17)), oracle=by_onnxruntime)


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2], "group": 2},
        thorough({"strides": [2, 1], "dilations": [2, 3], "pads": [0, 3, 1, 0]}),
        thorough({"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_transposed_convolutions_of_a_free_size(attributes):
    net = Net()
    y = net.ConvTranspose(net.input("x", [1, 4, "h", "w"]), floats(4, 3, 3, 4), **attributes)
    check(net.model(y), *({"x": floats(1, 4, h, w)} for h, w in ((1, 1), (5, 4))), oracle=by_onnxruntime)


@pytest.mark.parametrize(
    ("mode", "coordinates"), [("nearest", "asymmetric"), ("linear", "align_corners"), thorough("cubic", "half_pixel")]
)
def test_resizing_to_a_size_that_is_fed(mode, coordinates):
    net = Net()
    sizes = net.Concat([1, 2], net.input("size", [2], np.int64), axis=0)
    y = net.Resize(
        net.input("x", [1, 2, "h", "w"]), None, None, sizes, mode=mode, coordinate_transformation_mode=coordinates
    )
    cases = (((3, 5), (7, 9)), ((1, 1), (2, 3)), ((9, 8), (1, 3)), ((4, 4), (4, 4)))
    check(net.model(y), *({"x": floats(1, 2, *a), "size": np.array(b)} for a, b in cases))


@pytest.mark.parametrize("dtype", [np.int64, thorough(np.int8), thorough(np.int32)])
def test_integer_division_never_traps(dtype):
    net, lowest = Net(), np.iinfo(dtype).min
    feeds = {"a": np.array([7, -7, 7, -7, lowest], dtype), "b": np.array([2, 2, -2, -2, -1], dtype)}
    a, b = net.inputs_like(feeds)
    (results,) = run_guarded(net.model(net.Div(a, b), net.Mod(a, b), net.Mod(a, b, fmod=1)), [feeds])
    assert [x.tolist() for x in results] == [[3, -3, -3, 3, lowest], [1, 1, -1, -1, 0], [1, -1, 1, -1, 0]]


@pytest.mark.parametrize("dtype", [np.float32, thorough(np.float64)])
def test_functions_at_their_edges(dtype):
    edges = [0, -0.0, 1e-30, 1e-8, 0.3, 1, 1.5, 20, 88, 700, 1e5, np.inf]
    x, net = np.array([*edges, *np.negative(edges), np.nan], dtype), Net()
    functions = {
        "Exp": np.exp, "Log": np.log, "Sin": np.sin, "Cos": np.cos, "Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos,
        "Atan": np.arctan, "Sinh": np.sinh, "Cosh": np.cosh, "Tanh": np.tanh, "Asinh": np.arcsinh, "Acosh": np.arccosh,
        "Atanh": np.arctanh, "Round": np.rint, "Sign": np.sign, "Relu": lambda x: np.maximum(x, 0),
    }  # fmt: skip
    net.input("x", x.shape, dtype)
    (results,) = run_guarded(net.model(*(net.node(op, "x") for op in functions)), [{"x": x}])
    with np.errstate(all="ignore"):
        for (op, function), result in zip(functions.items(), results, strict=True):
            right = function(x.astype(float)).astype(dtype)
            np.testing.assert_allclose(result, right, 8 * np.finfo(dtype).eps, np.finfo(dtype).tiny, err_msg=op)


def test_the_extremes_of_rows_with_nan_and_ties():
    x = np.float32([[1, 5, 5, 0], [2, np.nan, 9, 1], [-np.inf] * 4])
    for op, more in (("ArgMax", []), ("ReduceMax", [[1]]), ("ReduceMin", [[1]])):
        check(single(op, {"x": x}, *more, **({} if more else {"axis": 1})), {"x": x})


def test_a_norm_down_the_pixels_of_many_channels():
    net = Net()
    image = net.Transpose(net.input("x", [1, "pixels", 130]), perm=[0, 2, 1])
    y = net.InstanceNormalization(image, floats(130), floats(130, seed=1))
    check(net.model(net.Transpose(y, perm=[0, 2, 1])), {"x": floats(1, 50, 130)})


def test_reductions_inside_reductions():
    net = Net()
    x, y = net.input("x", ["n", "m"]), net.input("y", ["n", "m", "k"])
    terms = net.Exp(x)
    weighted = net.ReduceSum(net.Mul(terms, net.ReduceSum(y, [2], keepdims=0)), [1])
    model = net.model(net.Mul(terms, weighted), net.ReduceMean(net.Softmax(y, axis=0), [1]))
    check(model, *({"x": floats(3, m), "y": floats(3, m, 2)} for m in (5, 70)))


def test_long_chains_of_views_that_need_divisions():
    net = Net()
    x = y = net.input("x", ["n", 6])
    for _ in range(7):
        x, y = net.Transpose(net.Reshape(x, [6, -1])), net.Neg(net.Transpose(net.Reshape(y, [6, -1])))
    check(net.model(x, y), {"x": floats(5, 6)})


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_few_and_many_of_the_largest_keep_the_order_of_equals(dtype):
    net = Net()
    x = (floats(2, 3000) * [[3], [1e12]]).round().astype(dtype)
    model = net.model(*net.TopK(net.input("x", x.shape, dtype), net.input("k", [1], np.int64), outputs=2))
    feeds = [{"x": x, "k": np.array([k])} for k in (5, 92, 93, 3000)]
    for given, (_, places) in zip(feeds, run_guarded(model, feeds), strict=True):
        np.testing.assert_array_equal(places, np.argsort(-x, kind="stable")[:, : given["k"][0]])


@pytest.mark.parametrize("columns", [1, 3])
def test_a_scatter_combines_updates_whose_indices_are_known_to_be_equal(columns):
    """An axis of one element has one index, and a broadcast repeats each."""
    net, feeds = Net(), {"x": floats(5, columns), "index": np.arange(5)[:, None] % columns, "updates": floats(5, 20)}
    x, index, updates = net.inputs_like(feeds)
    indices = net.Expand(index, [5, 20])
    sums = (
        net.ScatterElements(x, indices, each, axis=1, reduction="add") for each in (updates, net.Expand(1.0, [5, 20]))
    )
    check(net.model(*sums), feeds)
