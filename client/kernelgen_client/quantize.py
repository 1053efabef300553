"""Turns float weights, or an ONNX MatMulNBits node's tensors, into a matmul config and its const arguments."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelgen_client.calling import dlpack
from kernelgen_client.contract.rounding import CODE_VALUES, INTEGER_RANGES, fit_grid
from kernelgen_client.errors import ArgumentError, ConfigError

Array = NDArray[Any]

_FLOATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_DTYPES = (*INTEGER_RANGES, *CODE_VALUES)
_FUNCTIONS: dict[str, Any] = {"min": np.minimum, "max": np.maximum, "add": np.add, "round": np.rint, "where": np.where}
_COARSEST = 0.125  # the relative error that a stored scale may have
_CHUNK = 1 << 16  # weights rounded at a time, so that the temporaries stay small


class _TooSmall(Exception):
    """A scale lies among the last few subnormals of f16, or below them."""


class Compressed(NamedTuple):
    """`client.kernel(config).bind(**arguments)` is the layer. Its `m` is left to the call."""

    config: dict[str, Any]
    arguments: dict[str, Array]


def compress(
    weights: Any,
    dtype: str = "u4",
    *,
    transposed: bool = False,
    group: int | None = 32,
    scale_dtype: str = "f16",
    quantize: int | None = None,
    clip: bool = False,
) -> Compressed:
    """Round float weights, `(k, n)` or if `transposed` `(n, k)`, to the nearest values of `dtype`.

    Each `group` rows of k share a scale, or with None each channel does. u4 and u8 also get zero points.
    `quantize` becomes the src field of that name. Weights that are too small for f16 scales get f32 ones.
    `clip` rounds as a session does: a group's largest weights may be clipped, where that lowers its error.
    """
    if dtype not in _DTYPES:
        raise ConfigError(f"dtype: expected one of {', '.join(_DTYPES)}, got {dtype!r}")
    if scale_dtype not in _FLOATS.values():
        raise ConfigError(f"scale_dtype: expected one of {', '.join(_FLOATS.values())}, got {scale_dtype!r}")
    group = None if group is None else _block_size("group", group)
    matrix = _array("weights", weights, "float64", *_FLOATS)
    if matrix.ndim != 2:
        raise ArgumentError(f"weights: expected a matrix, got the shape {matrix.shape}")
    matrix = matrix if transposed else matrix.T
    n, k = matrix.shape

    rows = max(_CHUNK // max(k, 1), 1)
    arithmetic = _NumpyArithmetic(scale_dtype, clip)
    try:
        chunks = [_round(matrix[row : row + rows], dtype, group, arithmetic) for row in range(0, max(n, 1), rows)]
    except _TooSmall:
        return compress(matrix, dtype, transposed=True, group=group, scale_dtype="f32", quantize=quantize, clip=clip)
    codes, scale, zero_point = (np.concatenate(parts) for parts in zip(*chunks, strict=True))

    kind = "group" if group else "channel"
    operand: dict[str, Any] = {"dtype": dtype, "scale": kind, "scale_dtype": scale_dtype}
    if group:
        operand["group"] = group
    arguments = {"weights": codes, "weights_scale": scale.T if group else scale[:, 0]}
    if dtype in ("u4", "u8"):
        operand["zero_point"] = kind
        arguments["weights_zero_point"] = zero_point.T if group else zero_point[:, 0]
    src = {} if quantize is None else {"src": {"quantize": _block_size("quantize", quantize)}}
    return _layer(n, k, operand, arguments, **src)


class _NumpyArithmetic:
    """With `clip` this computes as a session does. Otherwise it computes in f64, and rounds scales up."""

    def __init__(self, scale_dtype: str, clip: bool) -> None:
        self.clip = clip
        self.dtype = np.float32 if clip else np.float64
        self._scale_type = scale_dtype

    def constant(self, values: Any) -> Array:
        return np.array(values, self.dtype)

    def apply(self, function: str, x: Array, *others: Any) -> Any:
        return _FUNCTIONS[function](x, *others)

    def reduce(self, function: str, x: Array, axis: int) -> Any:
        return _FUNCTIONS[function].reduce(x, axis, keepdims=True)

    def look_up(self, table: Sequence[float], codes: Array) -> Any:
        return self.constant(table)[codes.astype(np.intp)]

    def stored(self, scale: Array) -> Array:
        name = next(name for name, short in _FLOATS.items() if short == self._scale_type)
        with np.errstate(over="ignore"):
            stored = abs(scale).astype(dlpack.numpy_type(name))
        if not self.clip:  # a scale that is exact but for the f64 arithmetic stays as it is
            stored.view(f"u{stored.itemsize}")[self.widened(stored) < scale * (1 - 2**-48)] += 1
        if not np.isfinite(stored).all():
            raise ArgumentError(
                f"weights: they need a scale of {scale.max():.3g}, which {self._scale_type} cannot hold"
            )
        if self._scale_type == "f16" and (abs(self.widened(stored) - scale) > scale * _COARSEST).any():
            raise _TooSmall
        return stored

    def widened(self, scale: Array) -> Array:
        return scale.astype(self.dtype)


def _round(matrix: Array, dtype: str, group: int | None, arithmetic: _NumpyArithmetic) -> tuple[Array, Array, Array]:
    """Return the stored codes of these channels, and their scales and zero points as `(channels, groups)`."""
    n, k = matrix.shape
    length = min(group or k, k) or 1
    count = -(-k // length) if group else 1
    groups = np.pad(matrix.astype(arithmetic.dtype), [(0, 0), (0, count * length - k)]).reshape(n, count, 1, length)
    if not np.isfinite(groups).all():
        raise ArgumentError("weights: NaN and infinity cannot be compressed")
    grid = fit_grid(arithmetic, groups, dtype, clip=arithmetic.clip)
    codes = grid.codes(groups).astype(np.int8 if dtype in ("s4", "s8") else np.uint8).reshape(n, count * length)[:, :k]
    if dtype not in ("u8", "s8"):
        codes = _pack_nibbles(codes)
    zero_point = np.zeros((n, count)) if grid.zero_point is None else grid.zero_point
    return codes, grid.scale.reshape(n, count), zero_point.reshape(n, count).astype(np.int32)


def from_matmul_nbits(
    b: Any,
    scales: Any,
    zero_points: Any = None,
    g_idx: Any = None,
    bias: Any = None,
    *,
    K: int,  # the attributes keep their ONNX names, so that a node's can be passed with **
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Compressed:
    """Take the inputs after A, in the node's order, and its attributes. src and dst have the type of `scales`."""
    if bits not in (2, 4, 8):
        raise ConfigError(f"bits: expected 2, 4 or 8, got {bits!r}")
    if weight_prepacked:
        raise ConfigError("weight_prepacked: weights in an execution provider's own layout cannot be read")
    k = _size("K", K)
    n = _size("N", N)
    group = _block_size("block_size", block_size)
    count = -(-k // group)
    if g_idx is not None and not np.array_equal(_array("g_idx", g_idx, "int32", "int64")[:k], np.arange(k) // group):
        raise ArgumentError("g_idx: reordered groups are not supported; sort the weights and src's columns by group")

    packed = _shaped("b", _array("b", b, "uint8"), n, count, group * bits // 8).reshape(n, count * group * bits // 8)
    codes = _pack_nibbles(_unpack(packed, 2)[:, :k]) if bits == 2 else packed[:, : -(-k * bits // 8)]
    scale = _shaped("scales", _array("scales", scales, *_FLOATS), n, count)
    zero_point = _zero_points(zero_points, n, count, bits)
    arguments = {"weights": codes, "weights_scale": scale.T, "weights_zero_point": zero_point}

    float_type = _FLOATS[scale.dtype.name]
    operand = {"dtype": "u8" if bits == 8 else "u4", "scale": "group", "group": group, "scale_dtype": float_type}
    operand["zero_point"] = "group" if zero_point.ndim else "tensor"
    src = {"dtype": float_type} | ({"quantize": group} if accuracy_level == 4 else {})
    fields = {"src": src, "dst": float_type}
    if bias is not None:
        arguments["bias"] = _shaped("bias", _array("bias", bias, *_FLOATS), n)
        fields["bias"] = _FLOATS[arguments["bias"].dtype.name]
    return _layer(n, k, operand, arguments, **fields)


def _zero_points(given: Any, n: int, count: int, bits: int) -> Array:
    if given is None:
        return np.array(1 << bits - 1, np.int32)
    array = _array("zero_points", given, "uint8", *_FLOATS)
    if array.dtype == np.uint8:
        return _unpack(_shaped("zero_points", array, n, -(-count * bits // 8)), bits)[:, :count].T.astype(np.int32)
    values = _shaped("zero_points", array, n, count).astype(np.float32)
    if not np.isin(values, np.arange(1 << bits)).all():
        raise ArgumentError(f"zero_points: only whole numbers from 0 to {(1 << bits) - 1} are supported")
    return values.T.astype(np.int32)


def _layer(n: int, k: int, weights: dict[str, Any], arguments: dict[str, Array], **fields: Any) -> Compressed:
    config = {"op": "matmul", "m": None, "n": n, "k": k, "weights": weights | {"transposed": True, "const": True}}
    return Compressed(config | fields, {name: np.asarray(array, order="C") for name, array in arguments.items()})


def _pack_nibbles(codes: Array) -> Array:
    nibbles = np.pad(codes.view(np.uint8) & 15, [(0, 0), (0, codes.shape[1] % 2)])
    return np.asarray(nibbles[:, 0::2] | nibbles[:, 1::2] << 4)


def _unpack(packed: Array, bits: int) -> Array:
    """Return each byte's codes, lowest bits first."""
    codes: Array = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return codes.reshape(len(packed), packed.shape[1] * 8 // bits)


def _array(name: str, value: Any, *dtypes: str) -> Array:
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        if foreign and value.__dlpack_device__()[0] not in (dlpack.CPU, dlpack.CUDA_HOST):
            raise BufferError("it is not in the CPU's memory")
        array = dlpack.view(value) if foreign else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name}: cannot use this {type(value).__name__}: {error}") from error
    if array.dtype.name not in dtypes:
        raise ArgumentError(f"{name}: expected the type {' or '.join(dtypes)}, got {array.dtype}")
    return array


def _shaped(name: str, array: Array, *shape: int) -> Array:
    """Older exporters flatten some of the axes."""
    if array.size != math.prod(shape) or (array.ndim > 1 and len(array) != shape[0]):
        raise ArgumentError(f"{name}: expected the shape {shape}, got {array.shape}")
    return array.reshape(shape)


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise ConfigError(f"{name}: expected a whole number that is not negative, got {value!r}")
    return int(value)


def _block_size(name: str, value: Any) -> int:
    size = _size(name, value)
    if size == 0 or size % 16:
        raise ConfigError(f"{name}: expected a positive multiple of 16, got {size}")
    return size
