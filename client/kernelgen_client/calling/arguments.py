"""Check arguments against a manifest, and turn them into the slots of an argument block."""

import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling import dlpack
from kernelgen_client.calling.sizes import KnownSize, Sizes
from kernelgen_client.errors import ArgumentError

Array = np.ndarray[Any, np.dtype[Any]]  # importing numpy.typing would take 0.6 ms

NUMPY_NAMES = {
    "f32": "float32", "f16": "float16", "bf16": "bfloat16", "f8_e4m3": "float8_e4m3fn", "f8_e5m2": "float8_e5m2",
    "s64": "int64", "s32": "int32", "s8": "int8", "u8": "uint8",
}  # fmt: skip
_OVERLAP_EFFORT = 100_000  # candidate solutions that NumPy may try before two views count as overlapping


class Parameter:
    """Describes one of a kernel's arguments, as its manifest does."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.name: str = sys.intern(description["name"])
        self.role: str = description["role"]
        self.dtype = dlpack.numpy_type(NUMPY_NAMES[description["dtype"]])
        self.shape: tuple[int | str, ...] = tuple(description["shape"])
        self.strided: bool = description["strided"]
        self.is_list: bool = description["list"]
        self.may_alias: Sequence[str] = description["may_alias"]
        self.slot: int = description["slot"]
        self.written = self.role in ("output", "inout")

    def error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.name}: {problem}")

    def concrete_shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[size].value if isinstance(size, str) else size for size in self.shape)


class CheckedArgument(NamedTuple):
    """An argument that fits its parameter, with what goes into the argument block for it."""

    parameter: Parameter
    given: Any  # the caller's own object, which a call returns if it is an output
    views: Sequence[Array]  # arrays over the caller's memory: one, or one for each item of a list
    slots: Sequence[int]  # the address, then any strides
    storage: object  # keeps alive what the address points into, which may be a copy


def address_of(array: Array) -> int:
    return array.ctypes.data


def host_array(parameter: Parameter, value: Any) -> Array:
    """View the value as an array, without a copy."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not parameter.shape and isinstance(value, numbers.Real | np.generic):
        return _number(parameter, value)
    if not hasattr(value, "__dlpack__"):
        wanted = "an array" if parameter.shape else "a number"
        raise parameter.error(f"expected {wanted} of type {parameter.dtype}, got {type(value).__name__}")
    return dlpack.host_view(parameter.name, value)


def _number(parameter: Parameter, value: Any) -> Array:
    dtype = parameter.dtype
    if isinstance(value, np.generic) and value.dtype == dtype:
        return np.array(value)
    try:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise ValueError
        if dtype.kind in "iu":
            if int(float(value)) != value:
                raise ValueError
            limits = np.iinfo(dtype)
            if not limits.min <= int(float(value)) <= limits.max:
                raise OverflowError
        with np.errstate(over="ignore"):
            return np.array(float(value)).astype(dtype)
    except (OverflowError, ValueError):
        raise parameter.error(f"{value!r} is not a value of type {dtype}") from None


def check(
    parameter: Parameter,
    value: Any,
    sizes: Sizes,
    *,
    no_copy: str = "",
    as_array: Callable[[Parameter, Any], Array] = host_array,
) -> CheckedArgument:
    """Check a value against its parameter, and add the runtime sizes in its shape to `sizes`.

    An input in the wrong layout is copied, unless `no_copy` gives a reason to refuse it instead.
    """
    if parameter.is_list:
        return _check_list(parameter, value, sizes, no_copy)
    array = as_array(parameter, value)
    _check_type_and_shape(parameter, array.dtype, array.shape, sizes)
    if parameter.written:
        if not array.flags.writeable:
            raise parameter.error("an output must be writable, and this array is read-only")
        if _overlaps_itself(array):
            raise parameter.error(f"an output's elements must not overlap, and its strides are {array.strides}")
        no_copy = "an output is written in place"
    used = _in_layout(parameter, array, no_copy)
    return CheckedArgument(parameter, value, [array], slots_of(parameter, used), used)


def _check_list(parameter: Parameter, value: Any, sizes: Sizes, no_copy: str) -> CheckedArgument:
    if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 1)):
        raise parameter.error(f"expected a list of arrays, got {type(value).__name__}")
    arrays = [host_array(parameter, item) for item in value]
    forms = {(a.dtype, a.shape) for a in arrays} if arrays else {(parameter.dtype, parameter.shape[1:])}
    for dtype, shape in forms:
        _check_type_and_shape(parameter, dtype, (len(arrays), *shape), sizes)
    used = [_in_layout(parameter, array, no_copy) for array in arrays]
    addresses = np.array([address_of(array) for array in used], np.uint64)
    return CheckedArgument(parameter, value, arrays, [address_of(addresses)], (addresses, used))


def _in_layout(parameter: Parameter, array: Array, no_copy: str) -> Array:
    fault = layout_fault(array, parameter.strided)
    if fault and no_copy:
        raise parameter.error(f"{fault}, and {no_copy}")
    return array.copy(order="C") if fault else array


def _check_type_and_shape(parameter: Parameter, dtype: np.dtype[Any], shape: tuple[Any, ...], sizes: Sizes) -> None:
    if dtype != parameter.dtype:
        raise parameter.error(f"expected the type {parameter.dtype}, got {dtype}")
    if len(shape) == len(parameter.shape):
        for size, found in zip(parameter.shape, shape, strict=True):
            if isinstance(size, str):
                sizes.setdefault(size, KnownSize(found, parameter.name))
        if shape == parameter.concrete_shape(sizes):
            return
    expected = ", ".join(map(str, parameter.shape))
    if len(parameter.shape) == 1:
        expected += ","
    origins = "".join(
        f"; {size.describe(name)}"
        for name, size in sizes.items()
        if name in parameter.shape and size.argument != parameter.name
    )
    raise parameter.error(f"expected the shape ({expected}), got {shape}{origins}")


def layout_fault(array: Array, strided: bool) -> str | None:
    if not array.flags.aligned:
        return "the array is not aligned to its elements"
    if array.flags.c_contiguous:
        return None
    if not strided:
        return "the array is not C-contiguous"
    return "the last axis is not contiguous" if array.shape[-1] > 1 and array.strides[-1] != array.itemsize else None


def slots_of(parameter: Parameter, array: Array) -> list[int]:
    """The address and, for a strided parameter, the strides in elements of every axis but the last.

    NumPy's strides are arbitrary for an empty array and for an axis of size 1, so those are passed as 0.
    """
    if not parameter.strided:
        return [address_of(array)]
    axes = zip(array.shape[:-1], array.strides[:-1], strict=True)
    return [address_of(array), *(stride // array.itemsize if size > 1 and array.size else 0 for size, stride in axes)]


def extent_of(array: Array) -> tuple[int, int]:
    """The addresses of the array's lowest byte, and of the byte after its highest."""
    start = address_of(array)
    if not array.size:
        return start, start
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return start + sum(min(r, 0) for r in reaches), start + sum(max(r, 0) for r in reaches) + array.itemsize


def _overlaps_itself(array: Array) -> bool:
    """True unless each axis steps over everything that the axes with shorter strides span."""
    if array.flags.c_contiguous:
        return False
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def check_overlaps(new: Sequence[CheckedArgument], old: Sequence[CheckedArgument]) -> None:
    """Refuse an output that shares memory with another argument. Pairs of `old` ones were checked before."""
    for index, first in enumerate(new):
        for second in (*old, *new[:index]):
            output, other = (first, second) if first.parameter.written else (second, first)
            if output.parameter.written:
                _check_overlap(output, other)


def _check_overlap(output: CheckedArgument, other: CheckedArgument) -> None:
    (written,) = output.views
    name = other.parameter.name
    for array in other.views:
        try:
            if not np.shares_memory(written, array, _OVERLAP_EFFORT):  # type: ignore[arg-type,unused-ignore]
                continue
        except np.exceptions.TooHardError:
            pass
        if name not in output.parameter.may_alias:
            raise output.parameter.error(f"overlaps {name}")
        if _placement(written) != _placement(array):
            raise output.parameter.error(f"overlaps {name} without being the same array")


def _placement(array: Array) -> tuple[Any, ...]:
    strides = [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    return address_of(array), array.itemsize, array.shape, strides
