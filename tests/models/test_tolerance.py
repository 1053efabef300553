"""`tolerance=` with `samples=`: the mix that it picks, its measure of error, and its refusals."""

import math

import numpy as np
import pytest

from kernelgen_client import ArgumentError
from kernelgen_client.tolerance import search
from kernelgen_client.tolerance.measures import output_errors, relative_error
from support.dial import QUIET, SIDE, rounding, samples, three_layers
from support.graphs import Local, Net, floats, plan, session

pytestmark = rounding
MODEL, SAMPLES = three_layers(), samples()


def error(own, feed, model=MODEL):
    return relative_error(own.run(None, feed)[0], session(model).run(None, feed)[0])


def test_the_layers_that_hardly_show_get_the_faster_level():
    own = session(MODEL, tolerance=2e-06, samples=SAMPLES)
    choice = own.choice
    assert list(choice.mix.values()) == [QUIET] and (choice.layers, choice.work) == (2, pytest.approx(2 / 3))
    assert choice.error == max(error(own, feed) for feed in SAMPLES) > 0
    assert max(error(own, feed) for feed in samples(10, seed=50)) < 2e-06
    assert f'chose "{choice.precision}", with 2 layer(s)' in str(choice)
    assert session(MODEL, **choice.options).source.config == own.source.config


def test_a_loose_and_a_tight_tolerance_give_whole_levels():
    loose, tight = (session(MODEL, tolerance=x, samples=SAMPLES[0]).choice for x in (0.1, 1e-12))
    assert (loose.precision, loose.mix, tight.precision, tight.mix, tight.error) == ("low", {}, "highest", {}, 0)


def test_a_search_runs_once_for_the_same_weights_and_samples():
    client = Local()

    def requests(model=MODEL, tolerance=2e-06, samples=SAMPLES):
        before = client.requests
        session(model, client=client, tolerance=tolerance, samples=samples)
        return client.requests - before

    assert 1 < requests() <= 7
    assert requests(samples=iter(samples())) == 1
    assert min(requests(three_layers(seed=5)), requests(samples=samples(seed=3)), requests(tolerance=3e-06)) > 1


def test_no_sample_is_sent():
    sent = []

    class Listening(Local):
        def graph(self, config, target=None):
            sent.append(config)
            return super().graph(config, target)

    for seed in (1, 7):
        session(MODEL, client=Listening(), tolerance=2e-06, samples=samples(seed=seed))
    assert sent[: len(sent) // 2] == sent[len(sent) // 2 :]


def test_a_mix_that_turns_out_too_coarse_is_taken_back(monkeypatch):
    """Here every share is underestimated, so the first mixes have the loud layer too."""
    scaled = search._scaled
    monkeypatch.setattr(search, "_scaled", lambda layers, total: scaled(layers, total * 1e-9))
    choice = session(MODEL, tolerance=2e-06, samples=SAMPLES).choice
    assert list(choice.mix.values()) == [QUIET] and choice.error < 2e-06


@pytest.mark.thorough
def test_the_error_of_compressed_weights_counts():
    with pytest.raises(ArgumentError, match="`weights` alone gives an error of"):
        session(MODEL, weights="bf16", tolerance=1e-4, samples=SAMPLES)


@pytest.mark.thorough
def test_random_numbers_are_no_error():
    noisy = three_layers(lambda net, y: [net.Add(y, net.RandomNormalLike(y))])
    assert list(session(noisy, tolerance=2e-06, samples=SAMPLES).choice.mix.values()) == [QUIET]


def test_a_probe_has_attention_as_one_layer_and_leaves_out_what_must_stay_in_f32():
    net = Net()
    x = net.input("x", ["batch", 9, SIDE])
    net.input("chosen", [], np.int64)
    q = net.MatMul(x, floats(SIDE, SIDE))
    mixed = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(x, perm=[0, 2, 1])), axis=-1), x)
    planned = plan(net.model(mixed, net.Sin(net.MatMul(x, floats(SIDE, 8)))), precision="high", probe="chosen")
    assert planned["model"]["layers"] == [[0], [2, 4]]
    assert [x.get("precision") for x in planned["kernels"] if x["op"] == "attention"] == [None, "high"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0.01}, "it needs `samples`"),
        ({"samples": SAMPLES}, "they need a `tolerance`"),
        *(({"tolerance": x, "samples": SAMPLES}, "a positive number") for x in (0, -1, "1%", True, math.nan, math.inf)),
        ({"tolerance": 0.01, "samples": SAMPLES, "precision": "high"}, "give either it or those"),
        ({"tolerance": 0.01, "samples": []}, "the list is empty"),
        ({"tolerance": 0.01, "samples": SAMPLES[0]["x"]}, "expected a list of feeds"),
        ({"tolerance": 0.01, "samples": [SAMPLES[0]["x"]]}, r"samples\[0\]: expected a dict"),
        ({"tolerance": 0.01, "samples": [*SAMPLES, {}]}, r"samples\[3\]: the feed lacks 'x'"),
        ({"tolerance": 0.01, "samples": {"x": np.ones((1, SIDE))}}, r"samples\[0\]: .*expected float32"),
        ({"tolerance": 0.01, "samples": [SAMPLES[0], {"x": floats(2, 3)}]}, r"samples\[1\]: .*'x'"),
        ({"tolerance": 0.01, "samples": "absent.npz"}, "absent.npz: No such file"),
        ({"tolerance": 0.01, "samples": __file__}, "is not an .npz file"),
        ({"tolerance": 0.01, "samples": {"x": 0 * floats(2, SIDE)}}, "every output is 0, NaN"),
        ({"tolerance": 0.01, "samples": {"x": np.nan * floats(2, SIDE)}}, "every output is 0, NaN"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(ArgumentError, match=message):
        session(MODEL, **options)


def test_too_few_labels_cannot_show_a_tolerance():
    labels = three_layers(lambda net, y: [net.ArgMax(y, axis=1)])
    with pytest.raises(ArgumentError, match="60 are too few"):
        session(labels, tolerance=0.01, samples=SAMPLES)


ONES = np.ones(8)


@pytest.mark.parametrize(
    ("results", "expected", "wanted"),
    [
        ([ONES * 1.01, ONES * 100], [ONES, ONES * 100], 0.01),  # the worst sample counts
        ([ONES * 1.01e300], [ONES * 1e300], 0.01),
        ([[0.03], [3], [3], [3], [3]], [[0.0], [3.0], [3.0], [3.0], [3.0]], 0.03 / math.sqrt(7.2)),  # a score near 0
        ([[1, 2], [3, 9]], [[1, 2], [3, 4]], 0.25),  # labels
        ([np.uint8(ONES * 101)], [np.uint8(ONES * 100)], 0.01),  # pixels
        ([[np.nan, -np.inf, 1.01]], [[np.nan, -np.inf, 1]], 0.01),
        ([[np.nan, 1]], [[1.0, 1]], math.inf),
        ([[1.0, 1]], [[np.nan, 1]], math.inf),
        ([0 * ONES], [0 * ONES], 0),
        ([1e-30 * ONES], [0 * ONES], math.inf),
        ([ONES], [ONES[1:]], math.inf),
        ([ONES[:0]], [ONES[:0]], 0),
    ],
)
def test_the_error_of_an_output(results, expected, wanted):
    found = output_errors(*([[np.asarray(x)] for x in each] for each in (results, expected)))
    assert found.tolist() == [pytest.approx(wanted)]
