"""Loads and stores of the narrow types against ml_dtypes and NumPy."""

import numpy as np
import pytest

from kernelgen.reference import NUMPY_TYPES
from support.kernels import run
from support.machines import CONVERTING

NARROW_FLOATS = ["bf16", "f16", "f8_e4m3", "f8_e5m2"]
LARGEST = {"f8_e4m3": 448, "f8_e5m2": 57344}
TINY = 2.0**-126


def every_value(dtype):
    size = np.dtype(NUMPY_TYPES[dtype]).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(NUMPY_TYPES[dtype])


def assert_same(got, expected, given):
    with np.errstate(invalid="ignore"):
        got, expected, given = (array.ravel().astype(np.float64) for array in (got, expected, given))
    flushed = (abs(given) < TINY) & (got == 0)
    np.testing.assert_array_equal(np.where(flushed, expected, got), expected)


def stored(x, dtype, on):
    config = {"op": "matmul", "m": 1, "n": None, "k": 0, "dst": dtype, "post_ops": [{"op": "add", "arg": "x"}]}
    return run(config, on, {"src": np.empty((1, 0)), "weights": np.empty((0, x.size)), "x": x[None]})["dst"]


def with_neighbours(x):
    x = x.astype(np.float32)
    extremes = np.float32([np.inf, -np.inf, 3.4028235e38, -3.4028235e38, 1e10, -1e10])
    nans = np.uint32([0x7FC0_0000, 0xFFC0_0000, 0x7FFF_FFFF, 0xFFFF_FFFF, 0x7F80_0001]).view(np.float32)
    return np.concatenate(
        [x, np.nextafter(x, np.float32(np.inf)), np.nextafter(x, np.float32(-np.inf)), extremes, nans]
    )


@pytest.mark.covering
@pytest.mark.parametrize("on", CONVERTING)
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_every_pattern_is_read_as_src_as_weights_and_by_a_post_op(dtype, on):
    values, one = every_value(dtype), np.ones((1, 1), NUMPY_TYPES[dtype])
    config = {"op": "matmul", "m": None, "n": None, "k": 1, "src": dtype, "weights": dtype}
    config["post_ops"] = [{"op": "add", "arg": "x", "dtype": dtype}]
    row, column, zeros = values[None], values[:, None], np.zeros((1, values.size))
    for src, weights, x in [(column, one, zeros.T), (one, row, zeros), (one, zeros, row)]:
        assert_same(run(config, on, {"src": src, "weights": weights, "x": x})["dst"], values, values)


@pytest.mark.parametrize("on", CONVERTING)
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_float_stores_at_every_value_and_every_tie(dtype, on):
    with np.errstate(all="ignore"):
        values = every_value(dtype).astype(np.float64)
        values = np.unique(values[np.isfinite(values)])
        beyond = 2 * values[-1] - values[-2]  # the tie on the way to it decides overflow
        values = np.concatenate([[-beyond], values, [beyond]])
        x = with_neighbours(np.concatenate([values, (values[1:] + values[:-1]) / 2]))
        largest = LARGEST.get(dtype, np.inf)
        expected = np.clip(x, -largest, largest).astype(NUMPY_TYPES[dtype])
    assert_same(stored(x, dtype, on), expected, x)


@pytest.mark.parametrize("on", CONVERTING)
@pytest.mark.parametrize("dtype", ["s8", "u8", "s32"])
def test_integer_stores_round_to_even_and_saturate(dtype, on):
    powers = 2.0 ** np.arange(8, 34)
    x = with_neighbours(np.concatenate([np.arange(-300, 300, 0.5), powers, -powers]))
    limits = np.iinfo(NUMPY_TYPES[dtype])
    with np.errstate(invalid="ignore"):
        expected = np.clip(np.rint(np.nan_to_num(x.astype(np.float64))), limits.min, limits.max)
    assert_same(stored(x, dtype, on), expected, x)
