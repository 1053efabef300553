"""Random graphs against ONNX's reference evaluator. See support/random_graphs.py and random_texts.py."""

from dataclasses import replace
from functools import partial

import pytest

from kernelgen_client.onnx.translate import read_model
from support.dial import PROMISES
from support.graphs import assert_close, run_guarded, session, slices_of, thorough
from support.kernels import threads
from support.machines import DISTINCT, HOST
from support.random_graphs import random_graph
from support.random_texts import random_text_graph

TARGETS = [name for name in DISTINCT if name in HOST]


def seeds(usual, most):
    return pytest.mark.parametrize("seed", [*range(usual), *map(thorough, range(usual, most))])


def assert_as_in_f32(results, expected):
    assert_close(results, expected, 1e-4)


def assert_within(promise, results, expected):
    """A comparison or a pole may turn a rounding into any error, so a tenth of the elements are not held to it."""
    for result, right in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (right.dtype, right.shape)
        is_near = abs(result - right) <= promise * abs(right).max(initial=1)
        assert is_near.sum() >= 0.9 * is_near.size


def check_twice(seed, model, all_feeds, expected, assert_right=assert_as_in_f32, **options):
    """Once in small slices between guard pages, and once whole on more threads: the bits are the same."""
    target = TARGETS[seed % len(TARGETS)]
    with threads(1), slices_of(10 ** (seed % 3 + 1)):
        guarded = run_guarded(model, all_feeds, at_end=seed % 4 > 0, target=target, **options)
    planned = session(model, target=target, **options)
    for feeds, results, right in zip(all_feeds, guarded, expected, strict=True):
        assert_right(results, right)
        with threads(3):
            assert [x.tobytes() for x in planned.run(None, feeds)] == [x.tobytes() for x in results]
            assert_right(planned.run([model.graph.output[0].name], feeds), right[:1])


@seeds(24, 600)
def test_a_random_graph(seed):
    check_twice(seed, *random_graph(seed))


@seeds(2, 200)
def test_a_random_graph_over_padded_texts(seed):
    check_twice(seed, *random_text_graph(seed))


@seeds(3, 150)
def test_a_random_graph_at_a_lower_precision(seed):
    level, promise = list(PROMISES.items())[seed % 3]
    check_twice(seed, *random_graph(seed, is_wide=True), partial(assert_within, promise), precision=level)


@seeds(1, 60)
def test_a_probe_of_a_random_graph_is_exact_until_a_layer_is_named(seed):
    model, all_feeds, expected = random_graph(seed, is_wide=True)
    source = read_model(model)
    inputs = [*source.config["inputs"], {"name": "layer", "dtype": "s64", "shape": []}]
    probe = session(replace(source, config=source.config | {"inputs": inputs, "probe": "layer", "precision": "low"}))
    assert_as_in_f32(probe.run(None, all_feeds[0] | {"layer": -1}), expected[0])
    for nodes in probe.variants.serving(all_feeds[0] | {"layer": -1}).model["layers"]:
        assert_within(PROMISES["low"], probe.run(None, all_feeds[0] | {"layer": nodes[-1]}), expected[0])
