"""Models keep Winograd's speed, and get no result that the direct sum would not give."""

import numpy as np
import pytest

from support.graphs import Net, by_reference, check, floats, plan, session

SHAPE = [1, 32, 28, 28]


def convolved(net, x, weights=None):
    return net.Conv(x, floats(32, 32, 3, 3) if weights is None else weights, pads=[1] * 4)


def algorithms(model):
    return [kernel["algorithm"] for kernel in plan(model)["kernels"] if kernel["op"] == "conv2d"]


def test_an_outlier_reaches_nine_outputs():
    net, x = Net(), np.ones((4, 64, 28, 28), "f")
    x[:, 5, 13, 14] = 1e9, -3.4e38, np.nan, np.inf
    model = net.model(convolved(net, net.input("x", ["n", 64, 28, 28]), np.full((64, 64, 3, 3), 1 / 576, "f")))
    assert algorithms(model) == ["auto"]
    np.testing.assert_allclose(session(model).run(None, {"x": x})[0], by_reference(model, {"x": x})[0], 3e-5)


def test_exact_halves_round_to_even_after_two_layers():
    net, x = Net(), np.round(4 * floats(*SHAPE))
    hidden = net.Relu(convolved(net, net.input("x", SHAPE), np.round(floats(32, 32, 3, 3))))
    model = net.model(net.Round(convolved(net, hidden, np.round(floats(32, 32, 3, 3, seed=1)) / 2)))
    assert algorithms(model) == ["auto", "direct"]
    np.testing.assert_array_equal(session(model).run(None, {"x": x})[0], by_reference(model, {"x": x})[0])


def in_a_branch(net, y, user):
    sides = {}
    for name in ("then_branch", "else_branch"):
        side = Net(prefix=name)
        sides[name] = side.graph(user(side, y) if name == "then_branch" else side.Neg(y))
    return net.If(net.input("condition", [], bool), **sides)


def carried(net, y, user):
    """The user sees the state of the turn before, which a convolution in the body has made."""
    body = Net(prefix="body")
    body.input("turn", [], np.int64)
    go, state = body.input("go", [], bool), body.input("state", SHAPE)
    graph = body.graph(body.Identity(go), convolved(body, state), user(body, state))
    return net.Loop(net.input("turns", [], np.int64), None, y, body=graph, outputs=2)[1]


USERS = {
    "round": (lambda net, y: net.Round(y), "direct"),
    "mod": (lambda net, y: net.Mod(y, 2.0, fmod=1), "direct"),
    "quantise": (lambda net, y: net.QuantizeLinear(y, 0.5), "direct"),
    "pool": (lambda net, y: net.Sqrt(net.MaxPool(y, kernel_shape=[2, 2])), "direct"),
    "join": (lambda net, y: net.Log(net.Concat(y, "x", axis=1)), "direct"),
    "resize": (lambda net, y: net.Floor(net.Resize(y, None, None, [1, 32, 40, 40])), "direct"),
    "into_a_branch": (lambda net, y: in_a_branch(net, y, lambda side, y: side.Sqrt(y)), "direct"),
    "out_of_a_branch": (lambda net, y: net.Sqrt(in_a_branch(net, "x", convolved)), "direct"),
    "loop": (lambda net, y: carried(net, y, lambda body, y: body.Sqrt(y)), "direct"),
    "norm": (lambda net, y: net.InstanceNormalization(y, floats(32), floats(32)), "auto"),
    "layer_norm": (lambda net, y: net.LayerNormalization(y, floats(28)), "auto"),
    "softmax": (lambda net, y: net.Softmax(y, axis=1), "auto"),
    "classifier": (lambda net, y: net.ArgMax(net.GlobalAveragePool(net.Relu(y)), axis=1), "auto"),
}


@pytest.mark.parametrize("name", USERS)
def test_a_pole_or_a_jump_downstream_rules_winograd_out(name):
    net, (user, algorithm) = Net(), USERS[name]
    assert set(algorithms(net.model(user(net, convolved(net, net.input("x", SHAPE)))))) == {algorithm}


def test_a_vocoders_layers_keep_an_outlier_in_their_windows():
    net, x = Net(), floats(2, 32, 300)
    x[:, 5, 150] = 1e9, np.nan
    hidden = net.ConvTranspose(net.input("x", ["n", 32, 300]), floats(32, 32, 4) / 8, strides=[2], pads=[1, 1])
    model = net.model(net.Conv(hidden, floats(32, 32, 7) / 15, dilations=[3], pads=[9, 9]))
    assert algorithms(model) == ["auto", "auto"]
    np.testing.assert_allclose(session(model).run(None, {"x": x})[0], by_reference(model, {"x": x})[0], 3e-4, 3e-4)


def test_bytes_may_use_winograd_whatever_follows():
    net, x = Net(), np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8)
    weights = np.random.default_rng(0).integers(-128, 128, (32, 32, 3, 3), np.int8)
    sums = net.ConvInteger(net.input("x", SHAPE, np.uint8), weights, np.uint8(7), pads=[1] * 4)
    model = net.model(net.Mod(sums, np.int32(1000)))
    assert algorithms(model) == ["auto"]
    np.testing.assert_array_equal(session(model).run(None, {"x": x})[0], by_reference(model, {"x": x})[0])


def test_a_convolution_down_one_column_runs_along_a_row():
    net = Net()
    y = net.Conv(net.input("x", ["n", 32, "h", 1]), floats(32, 32, 5, 1), pads=[3, 0, 1, 0], dilations=[2, 1])
    model = net.model(y)
    assert [kernel["kernel"] for kernel in plan(model)["kernels"] if kernel["op"] == "conv2d"] == [[1, 5]]
    check(model, {"x": floats(2, 32, 70, 1)})
