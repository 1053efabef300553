"""`Client.matmul`, which makes its config from the arrays."""

import ml_dtypes
import numpy as np
import pytest

from kernelgen_client import ArgumentError, Client, ConfigError
from support.services import isolated, shared  # noqa: F401


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def test_one_kernel_serves_any_number_of_rows(monkeypatch):
    client, weights, bias = Client(shared().url), numbers(4, 3).T, numbers(4)
    for rows in (2, 5):
        src, skip = numbers(rows, 3), numbers(rows, 4)
        dst = client.matmul(src, weights, bias=bias, post_ops=["relu", {"op": "add", "arg": "skip"}], skip=skip)
        np.testing.assert_array_equal(dst, np.maximum(src @ weights + bias, 0) + skip)
        monkeypatch.setattr(client, "kernel", None)


@pytest.mark.parametrize(
    ("src_batch", "weights_batch", "dtype", "result"),
    [((), (), np.int8, np.int32), ((2,), (2,), *[ml_dtypes.bfloat16] * 2), ((2,), (), np.float32, np.float32)],
)
def test_types_and_batches(src_batch, weights_batch, dtype, result):
    src, weights = numbers(*src_batch, 2, 3), numbers(*weights_batch, 3, 4)
    dst = Client(shared().url).matmul(src.astype(dtype), weights.astype(dtype))
    np.testing.assert_array_equal(dst, (src @ weights).astype(result), strict=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"src": np.ones((2, 3))}, ArgumentError, "src: there is no kernel for float64"),
        ({"src": numbers(3)}, ArgumentError, r"src: expected the shape \(m, k\)"),
        ({"weights": numbers(4, 3)}, ArgumentError, r"weights: expected the shape \(3, n\), got \(4, 3\)"),
        ({"bias": [1, 2, 3, 4]}, ArgumentError, "bias: expected an array, got list"),
        ({"post_ops": "rleu"}, ConfigError, r"post_ops\[0\].*relu"),
    ],
)
def test_mistakes_are_named(change, error, message):
    with pytest.raises(error, match=f"^{message}"):
        Client(shared().url).matmul(**{"src": numbers(2, 3), "weights": numbers(3, 4)} | change)
