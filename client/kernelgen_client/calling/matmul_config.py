"""The config that multiplies the arrays at hand, for `Client.matmul`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling import dlpack
from kernelgen_client.calling.arguments import NUMPY_NAMES, Array
from kernelgen_client.errors import ArgumentError

_TYPES = {numpy_name: name for name, numpy_name in NUMPY_NAMES.items() if name != "s64"}


def matmul_config(src: Any, weights: Any, bias: Any, post_ops: Sequence[Any]) -> dict[str, Any]:
    """The rows and the batch are runtime sizes, so that one kernel serves a layer."""
    left, right = _array("src", src), _array("weights", weights)
    if left.ndim not in (2, 3):
        raise ArgumentError(f"src: expected the shape (m, k) or (batch, m, k), got {left.shape}")
    leading = (*left.shape[:-2], left.shape[-1]) if right.ndim > 2 else left.shape[-1:]
    if right.shape[:-1] != leading:
        raise ArgumentError(f"weights: expected the shape ({', '.join(map(str, leading))}, n), got {right.shape}")
    src_type, weights_type = _TYPES[left.dtype.name], _TYPES[right.dtype.name]
    dst_type = src_type if src_type in ("bf16", "f16") else "f32"
    if src_type in ("s8", "u8") and bias is None and not post_ops:
        dst_type = "s32"  # the exact sums
    return {
        "op": "matmul",
        **({"batch": None} if left.ndim == 3 else {}),
        "m": None,
        "n": right.shape[-1],
        "k": right.shape[-2],
        "src": src_type,
        "weights": {"dtype": weights_type, "const": right.ndim < left.ndim},  # only const ones serve a whole batch
        "dst": dst_type,
        **({} if bias is None else {"bias": _TYPES[_array("bias", bias).dtype.name]}),
        "post_ops": [post_ops] if isinstance(post_ops, str) else post_ops,
    }


def _array(name: str, value: Any) -> Array:
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(f"{name}: expected an array, got {type(value).__name__}")
    array = value if isinstance(value, np.ndarray) else dlpack.host_view(name, value)
    if array.dtype.name not in _TYPES:
        raise ArgumentError(f"{name}: there is no kernel for {array.dtype}; convert it, for example to float32")
    return array
