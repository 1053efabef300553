"""Models as ONNX Runtime saves them with ORT_ENABLE_EXTENDED."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from support import needs
from support.graphs import Net, assert_close, by_onnxruntime, floats, plan, run_guarded, thorough

X = floats(2, 4, 6, 32)
ACTIVATIONS = [
    "Relu",
    "Tanh",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Elu",
    "Selu",
    "Celu",
    "LeakyRelu",
    "ThresholdedRelu",
    "HardSigmoid",
    "HardSwish",
]


def activations(net, x):
    """Each after a product and after a convolution of its own."""
    rows = net.Reshape(x, [-1, 32])
    for seed, op in enumerate(ACTIVATIONS):
        yield net.Neg(net.node(op, net.Gemm(rows, floats(32, 8, seed=seed), floats(8))))
        yield net.Neg(net.node(op, net.Conv(x, floats(4, 4, 1, 1, seed=seed), floats(4))))
    yield net.Neg(net.Clip(net.Conv(x, floats(4, 4, 3, 3)), -1.0, 2.0))


def transformer(net, x):
    def erf_gelu(x):
        return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)

    def standardised(x):
        return net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=[-1]), 1e-5)))

    x, other = net.Reshape(x, [2, 24, 32]), net.Reshape(net.Sin(x), [2, 24, 32])
    total = net.Add(net.Add(net.MatMul(x, floats(32, 32)), floats(32)), other)
    centred = net.Sub(total, net.ReduceMean(total, axes=[-1]))
    yield net.Neg(net.Add(net.Mul(standardised(centred), floats(32, seed=1)), floats(32, seed=2)))
    yield net.Neg(net.Mul(standardised(x), floats(32, seed=3)))
    yield net.Neg(erf_gelu(x))
    yield net.Neg(erf_gelu(net.Add(other, floats(32, seed=4))))
    cubic = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), 0.044715)), 0.7978845834732056)
    yield net.Neg(net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(cubic), 1.0)))
    yield net.Neg(net.Mul(net.Mul(x, net.Sigmoid(x)), other))
    gate, up = net.Split(x, axis=2, outputs=2)
    yield net.Neg(net.Mul(net.Mul(gate, net.Sigmoid(gate)), up))
    yield net.Softmax(net.Div(net.MatMul(x, net.Transpose(other, perm=[0, 2, 1])), 4.0))
    yield net.Neg(net.MatMul(net.Transpose(x, perm=[1, 0, 2]), net.Transpose(other, perm=[1, 2, 0])))


def quantised(net, x):
    def coded(x, scale=0.05):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, np.uint8(100)), scale, np.uint8(100))

    def weights(*shape):
        return net.DequantizeLinear((floats(*shape) * 15).astype(np.int8), 0.01, np.int8(0))

    a, b = coded(x), coded(net.Cos(x), 0.01)
    results = [
        *(net.node(op, a, b) for op in ("Add", "Mul")),
        *(net.node(op, a) for op in ("Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool")),
        net.AveragePool(a, kernel_shape=[2, 3], pads=[0, 1, 0, 1], count_include_pad=1),
        net.MaxPool(a, kernel_shape=[2, 2]),
        net.Concat(a, b, axis=1),
        net.Where(net.Greater(x, 0.0), a, b),
        net.Conv(a, weights(4, 4, 3, 3)),
        net.MatMul(a, weights(32, 8)),
        net.Gemm(coded(net.Flatten(x, axis=3)), weights(8, 32), transB=1),
    ]
    yield from (coded(y) for y in results)
    yield net.Neg(net.MatMul(b, weights(32, 9)))


def dynamic(net, x):
    for seed, (source, uses) in enumerate(((x, 1), (net.Cos(x), 2))):
        codes, scale, zero = net.DynamicQuantizeLinear(source, outputs=3)
        for use in range(uses):
            sums = net.MatMulInteger(codes, (floats(32, 8, seed=seed + use) * 15).astype(np.int8), zero, np.int8(use))
            yield net.Neg(net.Add(net.Mul(net.Cast(sums, to=1), net.Mul(scale, 0.01 + use / 64)), floats(8)))


def blocked(net, x):
    for dtype in (ml_dtypes.int4, np.int8):
        codes = (floats(32, 8) * 2).astype(np.int8).astype(dtype)
        weights = net.DequantizeLinear(codes, abs(floats(2, 8)) / 9, axis=0, block_size=16)
        yield net.Neg(net.Add(net.MatMul(x, weights), floats(8)))


def optimised(graph, path):
    net = Net({activations: 17, transformer: 14}.get(graph, 21))
    model = net.model(*graph(net, net.input("x", X.shape)))
    peer = needs.module("onnxruntime")
    options = peer.SessionOptions()
    options.graph_optimization_level = peer.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(path / "saved.onnx"), 4
    peer.InferenceSession(model.SerializeToString(), options)
    return onnx.load(path / "saved.onnx")


WRITTEN = {
    activations: "FusedGemm FusedConv",
    transformer: "SkipLayerNormalization SimplifiedLayerNormalization Gelu BiasGelu FastGelu QuickGelu FusedMatMul",
    quantised: "QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearGlobalAveragePool"
    " QLinearAveragePool QLinearConcat QLinearWhere QGemm MatMulIntegerToFloat",
    dynamic: "DynamicQuantizeMatMul MatMulIntegerToFloat",
    blocked: "MatMulNBits",
}


@pytest.mark.parametrize("graph", WRITTEN)
def test_what_the_optimiser_writes_can_be_planned(graph, tmp_path):
    model = optimised(graph, tmp_path)
    assert set(WRITTEN[graph].split()) <= {node.op_type for node in model.graph.node}
    assert plan(model)["model"]["steps"]


@pytest.mark.parametrize("graph", [*map(thorough, WRITTEN)])
def test_an_optimised_model_gives_what_onnx_runtime_gives(graph, tmp_path):
    model, feeds = optimised(graph, tmp_path), {"x": X}
    (results,), expected = run_guarded(model, [feeds]), by_onnxruntime(model, feeds)
    if graph is quantised:  # a value near a half may take the neighbouring code
        for result, right in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, right, rtol=0, atol=0.0501)
    else:
        assert_close(results, expected, 2e-2 if graph is blocked else 1e-4)  # that rounds its activations to bytes
