"""1×1 convolutions of upsampled images, and the hard swish that follows them."""

import numpy as np
import pytest

from support.graphs import Net, by_reference, check, floats, plan, session, thorough


def depths(model):
    return sorted(kernel["shape"][1] for kernel in plan(model)["kernels"] if kernel["op"] == "conv2d")


def pyramid(net, mode, sizes, window=1):
    small, large = net.input("small", ["n", 72, *sizes[:2]]), net.input("large", ["n", 5, *sizes[2:]])
    upsampled = net.Resize(small, None, net.Cast([1, 1, 2, 2], to=1), mode=mode)
    return net.Conv(net.Concat(large, upsampled, net.Neg(large), axis=1), floats(11, 82, window, window), floats(11))


@pytest.mark.parametrize(("mode", "sizes"), [("nearest", "hwHW"), ("linear", (3, 5, 6, 10)), thorough("cubic", "hwHW")])
def test_the_small_image_is_convolved(mode, sizes):
    net = Net()
    model = net.model(net.Relu(pyramid(net, mode, sizes)))
    assert depths(model) == [10, 72]
    check(model, {"small": floats(2, 72, 3, 5), "large": floats(2, 5, 6, 10)})


def test_a_window_or_a_rounding_keeps_the_convolution_whole():
    for window, user in ((3, "Relu"), (1, "Round")):
        net = Net()
        assert depths(net.model(net.node(user, pyramid(net, "nearest", (3, 5, 6, 10), window)))) == [82]


def test_a_gather_that_differs_by_channel_is_no_upsampling():
    net = Net()
    gathered = net.GatherElements(net.input("x", [1, 72, 2, 3]), net.input("i", [1, 72, 2, 40], np.int64), axis=3)
    model = net.model(net.Conv(gathered, floats(11, 72, 1, 1)))
    check(model, {"x": floats(1, 72, 2, 3), "i": np.random.default_rng(0).integers(0, 3, (1, 72, 2, 40))})


@pytest.mark.parametrize("divisor", [6, 1e-42, -3e38])
def test_a_hard_swish_divides_by_any_weight(divisor):
    net, size = Net(), np.float32(abs(divisor) ** 0.5)
    y = net.Conv(net.input("x", [1, 2, 3, 3]), abs(floats(8, 2, 1, 1)))
    model = net.model(net.Div(net.Mul(y, net.Clip(net.Add(y, 3.0), 0.0, 6.0)), np.array([divisor], "f")))
    (kernel,) = (kernel for kernel in plan(model)["kernels"] if kernel["op"] == "conv2d")
    assert "div" not in [term.get("function") for term in kernel["formula"]]
    x = abs(floats(1, 2, 3, 3)) * size
    (got,), (right,) = session(model).run(None, {"x": x}), by_reference(model, {"x": x})
    np.testing.assert_allclose(got, right, 1e-5)
