"""A model in which one layer decides the error, and samples for it."""

import platform

import pytest

from support.graphs import Net, floats

rounding = pytest.mark.skipif(platform.machine() != "x86_64", reason='on Arm, "high" keeps f32')
PROMISES = {"high": 1e-3, "medium": 2e-2, "low": 1e-1}  # of a whole model's error
SIDE = 128
LOUD, QUIET = [0], [1, 2]  # the nodes of its layers


def three_layers(end=lambda net, y: [y], seed=0):
    """The sum of one layer and a thousandth of two others."""
    net = Net()
    x = net.input("x", ["rows", SIDE])
    loud, first, second = (net.MatMul(x, floats(SIDE, SIDE, seed=seed + i)) for i in range(3))
    return net.model(*end(net, net.Add(loud, net.Mul(net.Add(first, second), 0.001))))


def samples(count=3, seed=10):
    return [{"x": floats(20, SIDE, seed=seed + i)} for i in range(count)]
