"""The memory plan, and the cost of planning."""

import cProfile
import itertools
import tracemalloc

import pytest

from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen.planning import plan as planning
from support.graphs import Net, config_of, floats, plan, thorough
from support.random_graphs import random_graph


def chain(net, x, layer):
    hidden = net.Relu(net.MatMul(x, floats(16, 16, seed=layer)))
    return net.LayerNormalization(net.Add(net.MatMul(hidden, floats(16, 16, seed=layer)), x), floats(16))


def branching(net, x, layer):
    yes, no = (Net(prefix=f"{side}{layer}_") for side in "yn")
    return net.If("flag", then_branch=yes.graph(yes.Softmax(x)), else_branch=no.graph(no.Neg(x)))


def maps(net, x, layer):
    return net.Tanh(net.Add(net.Mul(x, 1.5), floats(16, seed=layer)))


def views(net, x, layer):
    return net.Transpose(net.Reshape(net.Slice(x, [-1], [-(2**63)], [1], [-1]), [16, -1]))


def views_and_maps(net, x, layer):
    return net.Neg(net.Transpose(net.Reshape(x, [16, -1])))


def stack(make, layers, every_output=False):
    net = Net()
    results = [net.input("x", ["n", 16])]
    net.input("flag", [], bool)
    for layer in range(layers):
        results.append(make(net, results[-1], layer))
    return net.model(net.Concat(*results, axis=1) if every_output else results[-1])


def test_a_deep_model_needs_no_more_slots_than_a_shallow_one():
    shallow, deep = ({slot for slot, *_ in plan(stack(chain, n))["model"]["memory"]["buffers"]} for n in (3, 30))
    assert len(deep) == len(shallow) <= 3


def test_buffers_of_one_slot_never_live_together():
    """But for the one step in which a result overwrites its operand."""
    shared = 0
    for model in (stack(chain, 4), stack(chain, 4, True), *(random_graph(seed)[0] for seed in range(30))):
        for _, buffers in itertools.groupby(sorted(plan(model)["model"]["memory"]["buffers"]), lambda x: x[0]):
            for (_, _, last, size), (_, first, _, following) in itertools.pairwise(buffers):
                assert last < first or (last == first and size == following)
                shared += 1
    assert shared > 10


@pytest.mark.parametrize("make", [views, views_and_maps])
def test_indices_stay_short_through_long_chains_of_views(make):
    assert max(len(kernel["formula"]) for kernel in plan(stack(make, 24))["kernels"]) < 100


def cost(model):
    """The calls of functions, which stand in for time, and the peak of memory."""
    config = parse(config_of(model))
    tracemalloc.start()
    try:
        with cProfile.Profile() as profile:
            planning.plan(config, TARGETS["avx2"])
        return sum(entry.callcount for entry in profile.getstats()), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("make", "layers", "every_output"),
    [
        (chain, 1, True),
        thorough(views, 10, False),
        thorough(chain, 20, False),
        thorough(branching, 10, False),
        thorough(maps, 22, False),
        thorough(views_and_maps, 10, False),
    ],
)
def test_the_cost_of_a_plan_is_linear_in_the_nodes(make, layers, every_output):
    plan(stack(make, 1))
    for small, large in zip(*(cost(stack(make, n, every_output)) for n in (layers, 10 * layers)), strict=True):
        assert large < 13 * small
