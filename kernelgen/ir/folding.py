"""Elementwise functions of small tensors whose values are known while compiling.

A value is a NumPy array. If any element is a size that only a call decides, it is an array of objects.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size, choose, differs, larger, less, smaller

Array = NDArray[Any]


class _NumpyTypes(dict[str, Any]):
    """bf16 is looked up when a model first needs it, since importing ml_dtypes can take a second."""

    def __missing__(self, dtype: str) -> Any:
        import ml_dtypes

        return {"bf16": ml_dtypes.bfloat16}[dtype]


NUMPY_TYPES: Mapping[str, Any] = _NumpyTypes({
    "f64": np.float64, "f32": np.float32, "f16": np.float16, "bool": np.bool_,
    **{f"{letter}{bits}": np.dtype(f"{kind}int{bits}").type for letter, kind in (("s", ""), ("u", "u"))
       for bits in (8, 16, 32, 64)},
})  # fmt: skip


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _castable(a: Array, dtype: str) -> Array:
    """Floats that no integer can hold become what they do in generated code, and not what NumPy's CPU makes of them."""
    if a.dtype.kind in "biu" or dtype[0] not in "su":
        return a
    wide = np.iinfo(np.uint64 if dtype == "u64" else np.int64 if dtype in ("s64", "u32") else np.int32)
    floats = a if a.dtype == np.float64 else a.astype(np.float32)
    highest = np.nextafter(floats.dtype.type(wide.max + 1), floats.dtype.type(0))
    return np.asarray(np.clip(np.where(np.isnan(floats), 0, floats), wide.min, highest)).astype(wide.dtype)


def _divide_sizes(a: Size, b: Size) -> Size | None:
    if b == 0:
        return None
    if (exact := algebra.divide_exactly(a, b)) is not None:
        return exact
    sign = (1 - 2 * less(a, 0)) * (1 - 2 * less(b, 0))
    return a // b if sign == 1 else larger(a, -a) // larger(b, -b) * sign


# Each function on arrays and, where that is possible, on sizes. Other functions are left to generated code.
_FUNCTIONS: Mapping[str, tuple[Callable[..., Any], Callable[..., Size | None] | None]] = {
    "add": (np.add, operator.add),
    "sub": (np.subtract, operator.sub),
    "mul": (np.multiply, operator.mul),
    "div": (_divide, _divide_sizes),
    "mod": (np.mod, lambda a, b: None if b == 0 else a % b),
    "neg": (np.negative, operator.neg),
    "abs": (np.abs, lambda a: larger(a, -a)),
    "min": (np.minimum, smaller),
    "max": (np.maximum, larger),
    "equal": (np.equal, lambda a, b: 1 - differs(a, b)),
    "less": (np.less, less),
    "at_most": (np.less_equal, lambda a, b: 1 - less(b, a)),
    "where": (np.where, choose),
    "not": (np.invert, None),
    "and": (np.bitwise_and, None),
    "or": (np.bitwise_or, None),
    "floor": (np.floor, None),
    "ceil": (np.ceil, None),
    "sqrt": (np.sqrt, None),
}
_LOGIC: Mapping[str, Callable[..., Size]] = {"not": lambda a: 1 - a, "and": smaller, "or": larger}


def is_symbolic(value: Array) -> bool:
    return value.dtype.kind == "O"


def sizes_of(value: Array) -> list[Size]:
    return [x if isinstance(x, algebra.Polynomial) else int(x) for x in value.flat]


def from_sizes(sizes: Sequence[Size], shape: tuple[int, ...], dtype: str) -> Array:
    if all(isinstance(size, int) for size in sizes):
        wrapped = [size % 2**64 for size in sizes]
        return np.array(wrapped, np.uint64).astype(NUMPY_TYPES[dtype]).reshape(shape)
    value = np.empty(len(sizes), object)
    value[:] = [(size + 2**63) % 2**64 - 2**63 if isinstance(size, int) else size for size in sizes]
    return value.reshape(shape)


def fold(function: str, values: Sequence[Array], dtype: str) -> Array | None:
    """The operands have one shape, and `dtype` is the result's. None if generated code must compute it."""
    on_arrays, on_sizes = _FUNCTIONS.get(function, (None, None))
    if not any(map(is_symbolic, values)):
        with np.errstate(all="ignore"):
            result = _castable(values[0], dtype) if function == "cast" else on_arrays and on_arrays(*values)
            return None if result is None else np.asarray(result).astype(NUMPY_TYPES[dtype])
    if function == "cast":
        on_sizes = {"bool": lambda a: differs(a, 0), "s64": lambda a: a, "s32": lambda a: a}.get(dtype)
    elif dtype == "bool" and function in _LOGIC:
        on_sizes = _LOGIC[function]
    if on_sizes is None or dtype not in ("s64", "s32", "bool"):
        return None
    results = [on_sizes(*each) for each in zip(*map(sizes_of, values), strict=True)]
    known = [size for size in results if size is not None]
    return from_sizes(known, values[0].shape, dtype) if len(known) == len(results) else None
