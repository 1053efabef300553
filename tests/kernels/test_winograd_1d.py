"""Winograd along one row: its tiles, segments and lines, and the same guard as in two dimensions."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from kernelgen.config import parse
from support.kernels import bits, check, run, schedules
from support.machines import BEST, DISTINCT

CHANNELS, OUTPUTS, WIDTH = 21, 27, 97
OUTLIERS = [1e4, 1e9, -3.4e38, np.nan, np.inf]


def layer(taps, dilation=1, points=10, shape=(None, CHANNELS, 1, None), outputs=OUTPUTS, **fields):
    window = {"kernel": [1, taps], "dilation": [1, dilation], "padding": [0, dilation * (taps // 2)]}
    sizes = {"shape": list(shape), "out_channels": outputs}
    return {"op": "conv2d", **sizes, **window, "layout": "nhwc", "algorithm": f"winograd_1d_{points}", **fields}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def convolved(config, x, weights, on=BEST, **options):
    """`x` is by row, pixel and channel, and so is the result."""
    return run(config, on, {"src": x[:, None], "weights": weights[:, :, None]}, **options)["dst"][:, 0]


def exactly(config, x, weights):
    dilation, padding = config["dilation"][1], config["padding"][1]
    padded = np.pad(x.astype(float), [(0, 0), (padding, padding), (0, 0)])
    windows = sliding_window_view(padded, (weights.shape[2] - 1) * dilation + 1, 1)[..., ::dilation]
    with np.errstate(invalid="ignore"):
        return np.einsum("nwct,oct->nwo", windows, weights.astype(float))


def uneven_rows():
    places = [np.s_[40, 3], np.s_[51], np.s_[-1, -1], np.s_[0, 0], np.s_[60:, 2], np.s_[:33]]
    x = normal(len(OUTLIERS) * len(places) + 4, WIDTH, CHANNELS)
    for row, (outlier, place) in zip(x, ((a, b) for a in OUTLIERS for b in places), strict=False):
        row[place] = outlier
    x[-4] *= np.logspace(-20, 20, WIDTH, dtype=np.float32)[:, None]
    x[-3, 30:70] *= 1e-9
    x[-2] *= normal(WIDTH, 1) > 1.5
    x[-1] = 0
    x[-1, 47, 1] = 1e9
    return x


def check_outliers(config, on=BEST):
    """Each output's error follows its own pixels, each times the largest tap. So it is 0 where they are all 0."""
    x, weights = uneven_rows(), normal(OUTPUTS, CHANNELS, config["kernel"][1]) / (11 * CHANNELS)
    y, right = convolved(config, x, weights, on), exactly(config, x, weights)
    finite = np.isfinite(right)
    np.testing.assert_array_equal(y[~finite], right[~finite])
    terms = exactly(config, abs(x), np.broadcast_to(abs(weights).max(2, keepdims=True), weights.shape))
    assert (abs(y[finite] - right[finite]) <= 2e-5 * terms[finite]).all()
    others_first = convolved(config, x[::-1][1:], weights, on, split=True)
    assert np.array_equal(bits(others_first[::-1]), bits(y[:-1])), "the batch or the threads changed a result"


@pytest.mark.parametrize("config", [layer(3), layer(11, 3)])
def test_an_outlier_stays_in_its_window(config):
    check_outliers(config)


@pytest.mark.thorough
@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize("config", [layer(2), layer(7, 2), layer(7, 2, 8), layer(13, 1, 6)])
def test_outliers_on_every_target(config, on):
    check_outliers(config, on)


def test_rows_of_any_length():
    for width in (1, 2, 3, 4, 14, 15, 16, 31, 300):
        check(layer(11, 3), n=2, w=width)
    for width in (0, 1, 40):
        check(layer(3, padding=[0, 9, 0, 2], src="f16", post_ops=[{"op": "sum"}, {"op": "tanh"}]), n=3, w=width)
    check(layer(11, 3), n=0, w=5)


@pytest.mark.thorough
@pytest.mark.parametrize("points", [6, 8, 10])
@pytest.mark.parametrize("taps", [2, 4, 5, 7, 9, 12, 32])
def test_every_way_to_cut_a_window(taps, points):
    check(layer(taps, 1 + taps % 3, points, shape=(2, 40, 3, 131), outputs=50, bias="f32"))


@pytest.mark.thorough
def test_rows_that_outgrow_the_cache_on_every_schedule():
    config = layer(11, 2, shape=(1, 32, 1, 9001), outputs=40, post_ops=[{"op": "sum"}])
    for schedule in schedules(config):
        check(config, schedule=schedule)


def test_sums_of_short_numbers_are_exact():
    x, weights = np.round(60 * normal(2, WIDTH, CHANNELS)), np.round(8 * normal(OUTPUTS, CHANNELS, 3)) / 16
    np.testing.assert_array_equal(convolved(layer(3), x, weights), exactly(layer(3), x, weights))


def test_ordinary_rows_do_not_take_the_direct_sum():
    """A NaN in every tile's first pixel sends the tile there. Its other outputs then show the direct sum's bits."""
    x, weights = np.maximum(normal(3, WIDTH, CHANNELS), 0), normal(OUTPUTS, CHANNELS, 3)
    x[1, 20:50] = 0
    x[2] *= np.logspace(-2, 2, WIDTH, dtype=np.float32)[:, None]
    spoiled = x.copy()
    spoiled[:, ::8, 0] = np.nan
    y, direct = (convolved(layer(3), each, weights) for each in (x, spoiled))
    compared = np.isfinite(direct).all(2) & y.any(2)
    assert compared.sum(1).min() > 20 and not ((y == direct).all(2) & compared).any()


@pytest.mark.parametrize(("channels", "width", "is_fast"), [(128, 5000, True), (512, 2, False), (1, 5000, False)])
def test_auto_takes_it_for_long_rows_of_many_channels(channels, width, is_fast):
    config = layer(7, shape=(1, channels, 1, width), outputs=channels, algorithm="auto")
    found = schedules(config)
    assert found[0]["algorithm"].startswith("winograd_1d") == is_fast
    offered = [each | {"reason": ""} for each in found]
    assert all(each | {"reason": ""} in offered for each in schedules(config | {"algorithm": "direct"}))


@pytest.mark.parametrize("wrong", [{"kernel": 1}, {"kernel": [1, 33]}, {"layout": "nchw"}, {"padding": 1}])
def test_what_it_cannot_take_is_named(wrong):
    with pytest.raises(ValueError, match=f"winograd_1d_10 needs {next(iter(wrong))}"):
        parse(layer(3) | wrong)
