"""NumPy views of DLPack tensors. NumPy's own import refuses bf16 and fp8, and tensors on a device."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

from kernelgen_client.errors import ArgumentError

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13  # DLDeviceType

REFUSALS = AttributeError, BufferError, RuntimeError, TypeError, ValueError  # how producers say no
_KINDS = {
    0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool",
    10: "float8_e4m3fn", 12: "float8_e5m2",
}  # fmt: skip
_READ_ONLY, _IS_COPY = 1, 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


class _Memory:
    """The base of a view, which keeps the memory's owner alive."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def numpy_type(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        name = getattr(ml_dtypes, name)
    return np.dtype(name)


def host_view(name: str, producer: Any) -> np.ndarray[Any, Any]:
    """An array over a tensor in the CPU's memory, which is the argument of that name."""
    try:
        if producer.__dlpack_device__()[0] not in (CPU, CUDA_HOST):
            raise BufferError("it is not in the CPU's memory")
        return view(producer)
    except REFUSALS as error:
        raise ArgumentError(f"{name}: cannot use this {type(producer).__name__}: {error}") from error


def view(producer: Any, **options: Any) -> np.ndarray[Any, Any]:
    """An array over the tensor's memory. Of a tensor on a device, only the address and the layout may be used."""
    if hasattr(producer, "is_neg") and producer.is_neg():  # PyTorch would export it without the sign
        raise BufferError("its negation is still pending; use tensor.resolve_neg()")
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1
        capsule = producer.__dlpack__(**options)
    # The capsule is left unconsumed, so it frees the tensor when the view lets go of it.
    name = capsule_name(capsule)
    if name == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(capsule_pointer(capsule, name))
        if managed.major != 1:
            raise BufferError(f"DLPack {managed.major} is not supported")
        tensor = managed.tensor
        read_only = bool(managed.flags & (_READ_ONLY | _IS_COPY))
    else:
        tensor = _DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
        read_only = False
    if tensor.code not in _KINDS or tensor.lanes != 1:
        raise BufferError(f"its element type (DLPack code {tensor.code}) is not supported")
    dtype = numpy_type(_KINDS[tensor.code].format(tensor.bits))
    shape = tuple(tensor.shape[: tensor.ndim])
    if 0 in shape:  # its address may be null
        return np.empty(shape, dtype)
    if not tensor.data:
        raise BufferError("it has no memory")
    interface = {
        "version": 3,
        "data": (tensor.data + tensor.byte_offset, read_only),
        "typestr": f"|V{dtype.itemsize}",
        "shape": shape,
        "strides": tuple(s * dtype.itemsize for s in tensor.strides[: tensor.ndim]) if tensor.strides else None,
    }
    return np.asarray(_Memory(capsule, interface)).view(dtype)
