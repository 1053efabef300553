"""The small models of the tests of ONNX Runtime's interface and of `install`. They share their few kernels."""

import numpy as np

import kernelgen_client.onnx as ours
from support.graphs import Net, floats

WEIGHTS = floats(4, 300)  # large enough to stay in the file until they are packed
X = floats(3, 4, seed=1)


def linear(weights=WEIGHTS):
    net = Net()
    product = net.MatMul(net.input("x", ["n", 4]), net.constant(weights, "w"), name="layer")
    return net.model(*net.Relu(product, outputs=["y"]))


def refused(rank_is_known=True):
    """ONNX Runtime runs it and we do not, as its axis comes from data. With no rank, that shows at the first call."""
    net = Net()
    x = net.input("x", ["n", 4] if rank_is_known else None)
    axes = net.Reshape(net.Cast(net.Greater(net.ReduceSum(x, keepdims=0), 1e9), to=7), [1])
    return net.model(*net.ReduceSum(x, axes, outputs=["y"], name="line\nbreak"))


def assert_linear(session, weights=WEIGHTS):
    np.testing.assert_allclose(session.run(None, {"x": X})[0], np.maximum(X @ weights, 0), atol=1e-5)


def is_ours(session):
    return isinstance(session, ours.InferenceSession)
