"""Which nodes share a step."""

import numpy as np
import pytest

from support.graphs import Net, floats, plan, step_kinds


def norm(net, x):
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), [-1]), 1e-5))
    return net.Add(net.Mul(net.Div(centred, deviation), floats(64)), floats(64, seed=1))


def softmax(net, x):
    terms = net.Exp(net.Sub(x, net.ReduceMax(x, [-1])))
    return net.Div(terms, net.ReduceSum(terms, [-1]))


def linear(net, x, seed=0):
    return net.Add(net.MatMul(x, floats(64, 64, seed=seed)), floats(64, seed=seed))


def gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)


def attention(net, x, weigh):
    q, k, v = (
        net.Transpose(net.Reshape(linear(net, x, seed), [0, 0, 4, 16]), perm=perm)
        for seed, perm in enumerate(([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    )
    mixed = net.MatMul(weigh(net, net.Mul(net.MatMul(q, k), 0.25)), v)
    return linear(net, net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 64]), 3)


SEQUENCES = {
    "maps": (lambda net, x: net.Tanh(net.Mul(net.Add(x, floats(64)), x)), ["map"]),
    "a norm": (lambda net, x: net.Relu(net.LayerNormalization(x, floats(64))), ["rows"]),
    "a norm spelled out": (norm, ["rows"]),
    "a softmax spelled out": (softmax, ["rows"]),
    "a layer with a residual": (lambda net, x: net.Add(gelu(net, linear(net, x)), x), ["matmul"]),
    "views before a map": (lambda net, x: net.Relu(net.Transpose(net.Slice(x, [1], [9], [2], [2]))), ["map"]),
    "a reshape": (lambda net, x: net.Flatten(net.Relu(x)), ["map"]),
    "a chain of shapes": (lambda net, x: net.Reshape(net.Relu(x), net.Mul(net.Shape(x), [1, 1, 1])), ["map"]),
    "work on weights alone": (lambda net, x: net.MatMul(x, net.Transpose(net.Exp(floats(9, 64)))), ["matmul"]),
    "an unused node": (lambda net, x: [net.Softmax(x), net.Neg(x)][1], ["map"]),
    "the same node twice": (lambda net, x: net.Add(net.Softmax(x), net.Softmax(x)), ["rows"]),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_steps_of_sequences(name):
    net, (make, kinds) = Net(), SEQUENCES[name]
    assert step_kinds(net.model(make(net, net.input("x", ["batch", "length", 64])))) == kinds


@pytest.mark.parametrize("weigh", [softmax, lambda net, x: net.Softmax(x)])
def test_attention_is_one_step_and_its_heads_are_never_copied(weigh):
    net = Net()
    kinds = step_kinds(net.model(attention(net, net.input("x", ["batch", "length", 64]), weigh)))
    assert [kind for kind in kinds if kind != "matmul"] == ["attention"]


def test_images_stay_channels_last_and_a_convolution_takes_in_what_surrounds_it():
    net = Net()
    x = net.Conv(net.input("x", ["n", 3, "h", "w"]), floats(16, 3, 3, 3), floats(16))
    y = net.Conv(net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]), floats(16, 16, 3, 3))
    y = net.Relu(net.Add(net.BatchNormalization(y, *(abs(floats(16, seed=i)) for i in range(4))), x))
    y = net.Conv(net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]), floats(8, 16, 1, 1))
    assert step_kinds(net.model(net.GlobalAveragePool(y))) == ["copy", "conv", "conv", "reduce", "conv", "reduce"]


def test_layers_of_one_shape_share_their_kernels():
    def kernels(layers):
        net = Net()
        x = net.input("x", ["n", 64])
        for layer in range(layers):
            x = norm(net, linear(net, x, layer))
        return plan(net.model(x))["kernels"]

    assert kernels(2) == kernels(6)


def test_the_checks_of_all_gathers_share_a_kernel():
    def checks(*rows):
        net = Net()
        found = [net.Gather(floats(count, 8), net.input(f"x{count}", ["n"], "int64")) for count in rows]
        return [kernel for kernel in plan(net.model(*found))["kernels"] if not kernel["parallel"]]

    assert len(checks(2, 512, 3000)) == 1


def test_only_the_weights_that_decide_a_shape_are_asked_for():
    net = Net()
    x = net.Mul(net.input("x", [1, 2, "h", "w"]), floats(2, 1, 1))
    assert plan(net.model(net.Resize(x, None, net.constant(np.float32([1, 1, 2, 2]), "scales")))) == {
        "needs": ["scales"]
    }
