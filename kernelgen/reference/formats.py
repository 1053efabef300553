"""Element types and memory layouts, in NumPy."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from kernelgen.config import Operand
from kernelgen.config.layout import CHANNEL_BLOCKS
from kernelgen.hardware.dtypes import CODE_VALUES, DTYPES, S4, U4

Array = NDArray[Any]
Arguments = Mapping[str, Any]  # arrays, numbers for shape (), and lists of arrays

NUMPY_TYPES: dict[str, Any] = {
    "f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16,
    "f8_e4m3": ml_dtypes.float8_e4m3fn, "f8_e5m2": ml_dtypes.float8_e5m2,
    "s64": np.int64, "s32": np.int32, "s8": np.int8, "u8": np.uint8,
}  # fmt: skip
_FP8_LARGEST = {"f8_e4m3": 448, "f8_e5m2": 57344}
_NIBBLE_VALUES = {U4: tuple(range(16)), S4: (*range(8), *range(-8, 0)), **CODE_VALUES}


def store(values: Array, dtype: str) -> Array:
    """Round to nearest even; integers and fp8 saturate, and NaN is 0 in an integer."""
    kind = DTYPES[dtype]
    if kind.is_integer:
        exact = np.asarray(values, np.float64) if kind.bits == 32 else values  # 2**31 - 1 is not an f32
        return np.asarray(np.rint(np.clip(np.nan_to_num(exact), kind.low, kind.high)), NUMPY_TYPES[dtype])
    if largest := _FP8_LARGEST.get(dtype):
        values = np.clip(values, -largest, largest)
    return np.asarray(values, np.float32).astype(NUMPY_TYPES[dtype], copy=False)


def oriented(array: Array, operand: Operand) -> Array:
    """Converts between the stored and the logical order of axes, in either direction."""
    return np.swapaxes(array, -1, -2) if operand.transposed else array


def load(array: Array, operand: Operand, shape: tuple[int | None, int | None], dtype: DTypeLike) -> Array:
    """An operand's stored values in logical order. `shape` is that of a matrix, and tells 4-bit rows' lengths."""
    if values := _NIBBLE_VALUES.get(DTYPES[operand.dtype]):
        codes = np.stack([array & 15, array >> 4], -1).reshape(*array.shape[:-1], 2 * array.shape[-1])
        array = np.array(values, dtype)[codes[..., : shape[0 if operand.transposed else 1]]]
    return oriented(np.asarray(array, dtype), operand)


def to_layout(image: Array, layout: str, fill: float = 0) -> Array:
    """Converts the logical `(n, c, ...)` to a layout. Lanes past c get `fill`."""
    if block := CHANNEL_BLOCKS.get(layout):
        n, channels, *spatial = image.shape
        spare = np.full((n, -channels % block, *spatial), fill).astype(image.dtype)
        blocks = np.concatenate([image, spare], 1).reshape(n, -(-channels // block), block, *spatial)
        return np.moveaxis(blocks, 2, -1)
    return np.moveaxis(image, 1, -1) if layout == "nhwc" else image


def from_layout(image: Array, layout: str, channels: int) -> Array:
    """Converts a layout to the logical `(n, c, ...)`."""
    if layout in CHANNEL_BLOCKS:
        n, blocks, *spatial, block = image.shape
        return np.moveaxis(image, -1, 2).reshape(n, blocks * block, *spatial)[:, :channels]
    return np.moveaxis(image, -1, 1) if layout == "nhwc" else image
