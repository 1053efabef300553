"""Winograd's error at an output follows that output's own window, whatever else its tile holds."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from kernelgen.reference.formats import from_layout, to_layout
from support.kernels import bits, run, schedules
from support.machines import BEST, DISTINCT

ALGORITHMS = ["winograd_2x3", "winograd_4x3"]
CHANNELS, OUTPUTS, HEIGHT, WIDTH = 21, 27, 14, 23
OUTLIERS = [1e4, 1e9, -3.4e38, np.nan, np.inf]


def layer(algorithm, layout="nhwc", channels=CHANNELS, padding=1, **fields):
    shape = {"shape": [None, channels, HEIGHT, WIDTH], "out_channels": OUTPUTS, "kernel": 3, "padding": padding}
    return {"op": "conv2d", **shape, "algorithm": algorithm, "layout": layout, **fields}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def images(count, channels=CHANNELS):
    return normal(count, channels, HEIGHT, WIDTH)


def ordinary_weights(channels=CHANNELS):
    return normal(OUTPUTS, channels, 3, 3) / (9 * channels)


def convolved(config, x, weights, on=BEST, **options):
    src = to_layout(x, config["layout"])
    if config["layout"] not in ("nchw", "nhwc"):  # the channels that fill up the last block may hold anything
        src = np.where(to_layout(np.ones_like(x), config["layout"]) == 1, src, np.nan)
    dst = run(config, on, {"src": src, "weights": weights}, **options)["dst"]
    return from_layout(dst, config["layout"], OUTPUTS)


def exactly(x, weights, padding=1):
    windows = sliding_window_view(np.pad(x.astype(float), [(0, 0)] * 2 + [(padding, padding)] * 2), (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        return np.einsum("nchwij,ocij->nohw", windows, weights.astype(float))


def assert_right_in_every_window(y, x, weights, padding=1):
    """Within a small part of the sum of that output's own terms, so exact where they are all 0."""
    right, terms = exactly(x, weights, padding), exactly(abs(x), abs(weights), padding)
    finite = np.isfinite(right)
    np.testing.assert_array_equal(y[~finite], right[~finite])
    wrong = np.argwhere(finite & ~(abs(y - np.where(finite, right, 0)) <= 1e-4 * terms))
    assert not len(wrong), f"{len(wrong)} wrong, in the images {set(wrong[:, 0].tolist())}"


def uneven_images(channels=CHANNELS):
    """Outliers in one channel or all: at single pixels, at the image's edges, and over a region."""
    places = [np.s_[3, 5, 6], np.s_[:, 6, 9], np.s_[-1, -1, -1], np.s_[0, 0], np.s_[2, 5:, 9:], np.s_[:, :9, :7]]
    x = images(len(OUTLIERS) * len(places) + 3, channels)
    for image, (outlier, place) in zip(x, ((a, b) for a in OUTLIERS for b in places), strict=False):
        image[place] = outlier
    x[-3, :, 4:9, 5:11] *= 1e-9
    x[-2] *= normal(HEIGHT, WIDTH) > 1.5
    x[-1] = 0
    x[-1, 1, 7, 7] = 1e9
    return x


def check_outliers(config, on=BEST, schedule=None):
    x, weights = uneven_images(config["shape"][1]), ordinary_weights(config["shape"][1])
    y = convolved(config, x, weights, on, schedule=schedule)
    assert_right_in_every_window(y, x, weights, config["padding"])
    others_first = convolved(config, x[::-1][1:], weights, on, schedule=schedule, split=True)
    assert np.array_equal(bits(others_first[::-1]), bits(y[:-1])), "the batch or the threads changed a result"


@pytest.mark.parametrize(("algorithm", "layout"), [(ALGORITHMS[0], "nchw"), (ALGORITHMS[1], "nhwc")])
def test_an_outlier_stays_in_its_window(algorithm, layout):
    check_outliers(layer(algorithm, layout))


@pytest.mark.thorough
@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize(
    ("algorithm", "layout", "padding"),
    [(ALGORITHMS[1], "nchw", 0), (ALGORITHMS[1], "nChw4c", 4), (ALGORITHMS[0], "nChw16c", 2)],
)
def test_outliers_on_every_target(algorithm, layout, padding, on):
    config = layer(algorithm, layout, padding=padding)
    check_outliers(config | {"shape": [None, CHANNELS, None, None]} if padding == 4 else config, on)


@pytest.mark.thorough
def test_outliers_with_weights_that_stay_untransformed():
    one_tile = {"shape": [None, 501, None, None], "sizes": {"h": {"typical": 4}, "w": {"typical": 4}}}
    config = layer(ALGORITHMS[1]) | one_tile
    check_outliers(config, schedule=next(schedule for schedule in schedules(config) if schedule["chunk"]))


@pytest.mark.parametrize("odd", [1e9, np.inf, np.nan, "identity"])
def test_uneven_weights(odd):
    x, weights = np.maximum(images(2), 0), ordinary_weights()
    if odd == "identity":
        weights[:] = 0
        weights[:CHANNELS, :, 1, 1] = np.eye(CHANNELS) * 0.3
    else:
        weights[-1, 4, 0, 2] = odd
    assert_right_in_every_window(convolved(layer(ALGORITHMS[1]), x, weights), x, weights)


@pytest.mark.parametrize(("large", "factor"), [(1e9, 1e-9), (-3.4e38, 0)])
def test_a_large_channel_with_small_weights_hides_no_outlier(large, factor):
    x, weights = images(1), ordinary_weights()
    x[0, 0], x[0, 5, 6, 6] = large, 1e8
    weights[:, 0] *= factor
    assert_right_in_every_window(convolved(layer(ALGORITHMS[1]), x, weights), x, weights)


def test_sums_of_short_numbers_are_exact():
    x, weights = np.round(60 * images(2)), np.round(8 * normal(OUTPUTS, CHANNELS, 3, 3)) / 16
    np.testing.assert_array_equal(convolved(layer(ALGORITHMS[1]), x, weights), exactly(x, weights))


@pytest.mark.thorough
def test_a_residual_in_dst_is_added_once_to_every_kind_of_tile():
    x, weights, residual = uneven_images(), ordinary_weights(), normal(1, HEIGHT, WIDTH, OUTPUTS)
    arguments = {"src": to_layout(x, "nhwc"), "weights": weights, "dst": residual.repeat(len(x), 0)}
    y = run(layer(ALGORITHMS[1], post_ops=[{"op": "sum"}]), BEST, arguments)["dst"]
    np.testing.assert_array_equal(y, to_layout(convolved(layer(ALGORITHMS[1]), x, weights), "nhwc") + residual)


def test_ordinary_images_do_not_take_the_direct_sum():
    """A NaN in every tile's corner pixel sends the tile there. Its other outputs then show the direct sum's bits."""
    x, weights = np.maximum(images(4), 0), ordinary_weights()
    x[1, :, :5], x[1, :, :, -6:] = 0, 0
    x[2] *= normal(HEIGHT, WIDTH) > 1.5
    x[3] *= np.logspace(-1, 1, CHANNELS, dtype=np.float32)[:, None, None]
    spoiled = x.copy()
    spoiled[:, 0, ::4, ::4] = np.nan
    y, direct = (convolved(layer(ALGORITHMS[1]), each, weights) for each in (x, spoiled))
    compared = np.isfinite(direct).all(1) & y.any(1)
    agree = (y == direct).all(1) & compared
    assert compared.sum((1, 2)).min() > 20 and not agree.any()
