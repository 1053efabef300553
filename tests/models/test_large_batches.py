"""A batch of independent entries is taken in slices, and a call computes only the outputs that it asks for."""

import numpy as np
import pytest

from kernelgen_client import ArgumentError
from support.encoders import encoder, texts
from support.graphs import (
    Net,
    assert_close,
    by_onnxruntime,
    check,
    floats,
    guarded,
    plan,
    session,
    slices_of,
)

WIDTH = 24


@pytest.fixture(autouse=True)
def three_entries_in_a_slice():
    with slices_of(3 * WIDTH):
        yield


def hidden(net):
    return net.Relu(net.MatMul(net.Gather(floats(9, WIDTH), net.input("ids", ["n"], np.int64)), floats(WIDTH, WIDTH)))


def classifier():
    net = Net()
    return net.model(net.MatMul(hidden(net), floats(WIDTH, 2)))


def ids(count):
    return {"ids": np.arange(count) % 9}


def turns(own, feeds, unwanted=0):
    """How often each step runs."""
    timings = []
    own.variants.run(feeds, timings, unwanted)
    return [timing.turns for timing in timings]


def test_slices_may_be_uneven():
    check(classifier(), *map(ids, (10, 10, 7, 3, 1, 0, 100)))
    assert set(turns(session(classifier()), ids(10))) == {4}


def test_the_workspace_does_not_grow_with_the_batch():
    own = session(classifier())
    program = own.variants.program({})

    def workspace(count):
        own.run(None, ids(count))
        return program._idle[0].words[program.model["memory"]["workspace"]]

    assert workspace(3) == workspace(10) == workspace(3000) > workspace(1)


@pytest.mark.parametrize("place", [4, 9])
def test_a_call_that_fails_in_a_later_slice_leaves_nothing_behind(place):
    with guarded(at_end=True) as client:
        own, wrong = session(classifier(), client=client), ids(10)
        wrong["ids"][place] = 77
        with pytest.raises(ArgumentError, match="the index 77 is out of range"):
            own.run(None, wrong)
        assert_close(own.run(None, ids(10)), by_onnxruntime(classifier(), ids(10)))


def test_checks_are_on_the_whole_batch():
    """With no axes, Squeeze is built for a batch that is not 1, and the last slice is."""
    net = Net()
    model = net.model(net.Squeeze(net.MatMul(hidden(net), floats(WIDTH, 1))))
    own = session(model)
    assert_close(own.run(None, ids(10)), by_onnxruntime(model, ids(10)))
    assert set(turns(own, ids(10))) == {4}


@pytest.mark.thorough
def test_inputs_and_outputs_may_lack_the_batch():
    net = Net()
    x, shared = hidden(net), net.Tanh(net.input("shared", ["m", WIDTH]))
    model = net.model(net.MatMul(x, net.Transpose(shared)), shared, net.Neg(floats(5)))
    feeds = ids(10) | {"shared": floats(5, WIDTH)}
    check(model, feeds, feeds)
    assert max(turns(session(model), feeds)) == 4


DEPENDENT = {
    "mean": lambda net, x: [net.Sub(x, net.ReduceMean(x, [0]))],
    "softmax": lambda net, x: [net.Softmax(x, axis=0)],
    "running sum": lambda net, x: [net.CumSum(x, np.int64(0))],
    "training": lambda net, x: net.BatchNormalization(x, *[np.ones(WIDTH, np.float32)] * 4, training_mode=1, outputs=3),
    "range": lambda net, x: [net.DequantizeLinear(*net.DynamicQuantizeLinear(x, outputs=3))],
    "size": lambda net, x: [net.Div(x, net.Cast(net.Shape(x, end=1), to=1))],
    "shape": lambda net, x: [x, net.Shape(x)],
    "total": lambda net, x: [x, net.ReduceSum(x)],
    "flipped": lambda net, x: [net.Slice(x, [-1], [-(2**62)], [0], [-1])],
    "gathered": lambda net, x: [net.Gather(x, "ids")],
    "pairs": lambda net, x: [net.MatMul(x, net.Transpose(x))],
    "second": lambda net, x: [x, net.Transpose(x)],
    "second in an input": lambda net, x: [net.Add(x, net.Transpose(net.input("turned", [WIDTH, "n"])))],
    "joined": lambda net, x: [net.Concat(x, x, axis=0)],
    "twice": lambda net, x: [x, net.Identity(x)],
    "noise": lambda net, x: [net.Add(x, net.RandomUniformLike(x, seed=1.0))],
}


def dependent(name):
    net = Net()
    return net.model(*DEPENDENT[name](net, hidden(net)))


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_remark_says_what_keeps_a_batch_whole(name):
    (remark,) = plan(dependent(name))["model"]["remarks"]
    assert remark["text"].endswith("a large batch is not taken in slices")


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in DEPENDENT if name != "noise"])
def test_dependent_entries_stay_together(name):
    model = dependent(name)
    feeds = ids(10) | ({"turned": floats(WIDTH, 10)} if len(model.graph.input) > 1 else {})
    check(model, feeds, oracle=by_onnxruntime, tolerance=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("mask", ["lowest", "causal", "microsoft"])
def test_a_text_has_the_same_bits_in_any_slice_and_beside_any_others(mask):
    feeds = texts("xxxxxxxxxxxxxxxxxxx", "xxx................", "...................", "..xxxxx.xxxxxxxxx..", "x" * 19)
    results = []
    for entries in (1, 2, 5):
        with slices_of(entries * 19 * 16):
            results += session(encoder(mask, "mean")).run(None, feeds)
    assert len({x.tobytes() for x in results}) == 1


def test_the_kernels_of_unwanted_outputs_do_not_run():
    net = Net()
    x = hidden(net)
    model = net.model(net.MatMul(x, floats(WIDTH, 2)), net.Softmax(net.MatMul(x, floats(WIDTH, 5))))
    own, right = session(model), by_onnxruntime(model, ids(10))
    kinds = [step["kind"] for step in own.variants.program({}).model["steps"]]
    idle = [[kind for kind, n in zip(kinds, turns(own, ids(10), bits), strict=True) if not n] for bits in (1, 2, 0)]
    assert idle == [["matmul"], ["matmul", "rows"], []]
    for output, values in zip(model.graph.output, right, strict=True):
        assert_close(own.run([output.name], ids(10)), [values])


@pytest.mark.thorough
def test_a_cache_and_a_check_do_not_wait_to_be_wanted():
    net = Net()
    x = hidden(net)
    present, other = net.Concat(net.input("past", ["p", WIDTH]), x, axis=0), net.Tanh(net.input("other", ["m"]))
    model = net.model(present, net.Neg(x), other, other)
    own, feeds = session(model), ids(4) | {"past": floats(2, WIDTH), "other": floats(3)}
    right = by_onnxruntime(model, feeds)
    for output, values in zip(model.graph.output, right, strict=True):
        assert_close(own.run([output.name], feeds), [values])
    with pytest.raises(ArgumentError, match="out of range"):
        own.run([other], feeds | {"ids": np.array([77])})
