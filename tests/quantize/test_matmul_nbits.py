import os

import numpy as np
import pytest

from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.quantize import from_matmul_nbits
from support import needs
from support.kernels import check


def node_tensors(k, n, block_size, bits, zero_points, dtype=np.float32):
    """Random bytes throughout, so the padding of the last block and of the zero points holds rubbish."""
    rng, count = np.random.default_rng(k), -(-k // block_size)
    return {
        "b": rng.integers(0, 256, (n, count, block_size * bits // 8), np.uint8),
        "scales": (rng.uniform(-1, 1, (n, count)) / 2**bits).astype(dtype),
        "zero_points": {
            "default": None,
            "packed": rng.integers(0, 256, (n, -(-count * bits // 8)), np.uint8),
            "float": rng.integers(0, 2**bits, (n, count)).astype(dtype),
        }[zero_points],
        "g_idx": None,
        "bias": rng.standard_normal(n).astype(dtype),
    }


def onnx_runtime(src, tensors, attributes):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    onnx, runtime = needs.module("onnx"), needs.module("onnxruntime")
    helper, names = onnx.helper, [name if value is not None else "" for name, value in tensors.items()]
    node = helper.make_node("MatMulNBits", ["a", *names], ["y"], domain="com.microsoft", **attributes)
    a, y = (helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(src.dtype), None) for name in "ay")
    constants = [onnx.numpy_helper.from_array(tensors[name], name) for name in names if name]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], "g", [a], [y], constants), opset_imports=opsets, ir_version=10)
    return runtime.InferenceSession(model.SerializeToString()).run(None, {"a": src})[0]


@pytest.mark.parametrize(
    ("k", "block_size", "bits", "zero_points", "accuracy_level", "dtype", "tolerance"),
    [
        (128, 32, 4, "default", 0, np.float32, 1e-5),
        (75, 16, 4, "packed", 0, np.float32, 1e-5),
        (200, 128, 4, "float", 0, np.float32, 1e-5),
        (75, 32, 8, "default", 0, np.float32, 1e-5),
        (75, 32, 8, "packed", 0, np.float32, 1e-5),
        (80, 16, 2, "packed", 0, np.float32, 1e-5),
        (96, 32, 4, "packed", 0, np.float16, 1e-2),
        (96, 32, 4, "packed", 4, np.float32, 1e-2),
    ],
)
def test_a_node_gives_what_onnx_runtime_gives(k, block_size, bits, zero_points, accuracy_level, dtype, tolerance):
    tensors = node_tensors(k, 19, block_size, bits, zero_points, dtype)
    attributes = {"K": k, "N": 19, "block_size": block_size, "bits": bits, "accuracy_level": accuracy_level}
    src = np.random.default_rng(1).standard_normal((5, k)).astype(dtype)
    expected = onnx_runtime(src, tensors, attributes)
    config, arguments = from_matmul_nbits(*tensors.values(), **attributes)
    dst = check(config, arguments=arguments | {"src": src})["dst"]
    assert ("quantize" in config["src"]) == (accuracy_level == 4)
    assert dst.dtype == expected.dtype
    np.testing.assert_allclose(dst, expected, rtol=0, atol=tolerance * abs(expected).max())


def test_flat_tensors_and_ordered_groups_change_nothing():
    tensors, attributes = node_tensors(75, 6, 16, 4, "packed"), {"K": 75, "N": 6, "block_size": 16}
    flat = {name: tensors[name].ravel() for name in ("scales", "zero_points")} | {"g_idx": np.arange(75) // 16}
    np.testing.assert_equal(
        from_matmul_nbits(**tensors | flat, **attributes), from_matmul_nbits(**tensors, **attributes)
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 3}, ConfigError, "bits"),
        ({"weight_prepacked": 1}, ConfigError, "weight_prepacked"),
        ({"K": 200}, ArgumentError, r"b: expected the shape \(6, 13, 8\)"),
        ({"scales": np.ones((4, 6), np.float32)}, ArgumentError, r"scales: expected the shape \(6, 4\)"),
        ({"zero_points": np.full((6, 4), 7.5, np.float32)}, ArgumentError, "zero_points: only whole numbers"),
        ({"g_idx": np.arange(64) % 4}, ArgumentError, "g_idx: reordered"),
    ],
)
def test_what_cannot_be_expressed_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        from_matmul_nbits(**node_tensors(64, 6, 16, 4, "default") | {"K": 64, "N": 6, "block_size": 16} | change)
