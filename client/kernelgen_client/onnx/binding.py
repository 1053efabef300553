"""ONNX Runtime's `OrtValue` and `IOBinding`, for tensors on the CPU.

They serve programs that use them, and save no time: a bound output gets a copy of the result.
"""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.calling.dlpack import host_view
from kernelgen_client.errors import ArgumentError, MissingInputError, TensorError
from kernelgen_client.models.tensors import TYPES, dtype_of, type_text


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise TensorError(f"device_type: a session runs on the 'cpu', and not on {device_type!r}")


def _type_number(element_type: Any) -> int:
    """ONNX's number for a type that is given as that number or as a NumPy type."""
    wanted = element_type if isinstance(element_type, int) else np.dtype(element_type).name
    for number, (_, name, _) in TYPES.items():
        if wanted in (number, name):
            return number
    raise TensorError(f"element_type: {element_type!r} is not a type of a model's tensors")


def _dtype(element_type: Any) -> np.dtype[Any]:
    return dtype_of(TYPES[_type_number(element_type)][0])


def _at(name: str, element_type: Any, shape: Sequence[int] | None, address: int | None, owner: Any = None) -> Array:
    """An array over the memory at the address. Without an `owner` to keep alive, the caller answers for that memory."""
    if element_type is None or shape is None or min(shape, default=0) < 0 or not (address or 0 in shape):
        raise MissingInputError(f"{name!r}: a buffer needs an element_type, a shape and an address")
    dtype = _dtype(element_type)
    if not address:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    vars(memory)["owner"] = owner
    return np.ndarray(tuple(shape), dtype, memoryview(memory))


class OrtValue:
    """A tensor. One that is made from a contiguous array shares that array's memory."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        _require_cpu(device_type)
        return cls(np.require(array, _dtype(np.asarray(array).dtype), ["C", "A"]))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> "OrtValue":
        """Takes the same bytes as another type of their size, such as bf16."""
        dtype = _dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise TensorError(f"data: the elements of {data.dtype} and of {dtype} differ in size")
        return cls(np.require(data, requirements=["C", "A"]).view(dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        return cls.ortvalue_from_numpy(host_view("data", data))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        _require_cpu(device_type)
        return cls(np.zeros(tuple(shape), _dtype(element_type)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return _type_number(self._array.dtype)

    def data_type(self) -> str:
        return type_text(TYPES[self.element_type()][0])

    def data_ptr(self) -> int:
        return address_of(self._array)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def has_value(self) -> bool:
        return True

    def update_inplace(self, data: Any) -> None:
        array = np.asarray(data)
        _check_fits("the value", self._array, array)
        self._array[...] = array


def array_of(value: Any) -> Array:
    """An array over the memory of an OrtValue: ours, or ONNX Runtime's."""
    if isinstance(value, OrtValue):
        return value.numpy()
    if not hasattr(value, "element_type"):
        raise TensorError(f"expected an OrtValue, got a {type(value).__name__}")
    _require_cpu(value.device_name())
    return _at("the value", value.element_type(), value.shape(), value.data_ptr(), owner=value)


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: Any = None) -> None:
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def _check_fits(what: str, room: Array, array: Array) -> None:
    if (room.dtype, room.shape) != (array.dtype, array.shape):
        raise TensorError(f"{what} is {room.dtype}{list(room.shape)}, and cannot take {array.dtype}{list(array.shape)}")


class IOBinding:
    """The inputs and outputs of calls, for one thread at a time."""

    def __init__(self, session: Any = None) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | None] = {}  # None: each call makes a new one
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = array_of(ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _at(name, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        self._outputs[name] = None if buffer_ptr is None else OrtValue(_at(name, element_type, shape, buffer_ptr))

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs = {}
        self._results = []

    def synchronize_inputs(self) -> None:
        """A call is over when it returns."""

    synchronize_outputs = synchronize_inputs

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._results]

    def run(self, run: Callable[[Sequence[str], Mapping[str, Any]], list[Array]]) -> None:
        """Make a call with the session's `run`. No bound output is written unless all fit."""
        if not self._outputs:
            raise TensorError("no output is bound")
        try:
            results = dict(zip(self._outputs, run(list(self._outputs), self._inputs), strict=True))
        except ArgumentError as error:
            raise TensorError(str(error)) from None
        bound = {name: array_of(value) for name, value in self._outputs.items() if value}
        for name, room in bound.items():
            _check_fits(f"the output bound to {name!r}", room, results[name])
        for name, room in bound.items():
            room[...] = results[name]
        self._results = [value or OrtValue(results[name]) for name, value in self._outputs.items()]
