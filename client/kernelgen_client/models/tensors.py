"""A graph's element types, and feeds as people pass them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.calling.dlpack import numpy_type
from kernelgen_client.errors import ArgumentError, TensorError

# By ONNX's number for it: a type's name in a config, in NumPy, and in ONNX Runtime's descriptions.
TYPES: Mapping[int, tuple[str, str, str]] = {
    1: ("f32", "float32", "float"), 2: ("u8", "uint8", "uint8"), 3: ("s8", "int8", "int8"),
    4: ("u16", "uint16", "uint16"), 5: ("s16", "int16", "int16"), 6: ("s32", "int32", "int32"),
    7: ("s64", "int64", "int64"), 9: ("bool", "bool", "bool"), 10: ("f16", "float16", "float16"),
    11: ("f64", "float64", "double"), 12: ("u32", "uint32", "uint32"), 13: ("u64", "uint64", "uint64"),
    16: ("bf16", "bfloat16", "bfloat16"),
}  # fmt: skip
_BY_NAME = {names[0]: names for names in TYPES.values()}


@cache
def dtype_of(name: str) -> np.dtype[Any]:
    return numpy_type(_BY_NAME[name][1])


def type_text(name: str) -> str:
    return f"tensor({_BY_NAME[name][2]})"


def as_feed(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """Make a contiguous array of the type. Only lists and Python's numbers are converted, and only without loss."""
    try:
        is_old_ort_value = hasattr(value, "is_sparse_tensor") and not hasattr(value, "__array__")
        array = np.asarray(value.numpy() if is_old_ort_value else value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TensorError(f"input {name!r}: it is not an array: {error}") from None
    if array.dtype.newbyteorder("=") != dtype:
        if not isinstance(value, list | tuple | int | float) or array.dtype.kind not in "biuf":
            error_kind = TensorError if array.dtype == object else ArgumentError
            raise error_kind(f"input {name!r}: expected {dtype}, got {array.dtype}")
        with np.errstate(invalid="ignore", over="ignore"):
            if dtype.kind in "biu" and not np.array_equal(array.astype(dtype), array):
                raise ArgumentError(f"input {name!r}: not all of its values are {dtype}")
    return np.require(array, dtype, ["C", "A"])
