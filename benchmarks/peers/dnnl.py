"""As much of oneDNN 3's C API as the comparisons use. The numbers are those of dnnl_types.h."""

import ctypes
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from benchmarks import native
from benchmarks.problem import Contender, aligned
from kernelgen.reference.formats import Array

Handle = ctypes.c_void_p

SRC, DST, WEIGHTS, BIAS = 1, 17, 33, 41  # an RNN's states and recurrent weights follow each
INFERENCE, DIRECT, LEFT_TO_RIGHT = 96, 1, 1
ELTWISE = {"relu": 0x20, "tanh": 0x21, "gelu_erf": 0x31}
_TYPES = {
    np.dtype(dtype): code
    for code, dtype in enumerate((np.float16, ml_dtypes.bfloat16, np.float32, np.int32, np.int8, np.uint8), 1)
}
_LAYOUTS = {"any": 1, "nchw": 5, "nhwc": 22, "nChw16c": 78, "nChw8c": 102}
_QUANTIZATION = {"scale": 4096, "zero_point": 8192}
_CPU, _IN_ORDER, _UNIMPLEMENTED, _QUERY_IMPLEMENTATION, _QUERY_ARGUMENT = 1, 1, 3, 8, 255

_library = ctypes.CDLL(str(native.library("libdnnl.so.3")))
_library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int)
_library.dnnl_status2str.restype = ctypes.c_char_p
_library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
_library.dnnl_primitive_desc_query_md.restype = Handle
VERSION = ".".join(map(str, _library.dnnl_version()[:3]))


class Unimplemented(Exception):
    """oneDNN cannot run this problem on this CPU."""


class _Argument(ctypes.Structure):
    _fields_ = (("index", ctypes.c_int), ("memory", Handle))


def call(name: str, *args: Any) -> None:
    if status := _library[f"dnnl_{name}"](*args):
        error = Unimplemented if status == _UNIMPLEMENTED else RuntimeError
        raise error(f"dnnl_{name}: {_library.dnnl_status2str(status).decode()}")


def _new(kind: str, constructor: str, *args: Any) -> Handle:
    """The object lives as long as the returned handle."""
    handle = Handle()
    call(constructor, ctypes.byref(handle), *args)
    weakref.finalize(handle, _library[f"dnnl_{kind}_destroy"], Handle(handle.value)).atexit = False
    return handle


_engine = _new("engine", "engine_create", _CPU, ctypes.c_size_t(0))
_stream = _new("stream", "stream_create", _engine, _IN_ORDER)


def dims(values: Iterable[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * 12)(*values)


def _describe(shape: Sequence[int], dtype: DTypeLike, layout: str | None = None) -> Handle:
    """Describe a tensor, which is row-major unless a layout is named."""
    how, last = ("tag", _LAYOUTS[layout]) if layout else ("strides", None)
    return _new("memory_desc", f"memory_desc_create_with_{how}", len(shape), dims(shape), _TYPES[np.dtype(dtype)], last)


class _Memory:
    def __init__(self, descriptor: Handle) -> None:
        self.descriptor = descriptor
        self.bytes = aligned(np.zeros(_library.dnnl_memory_desc_get_size(descriptor), np.uint8))
        self.handle = _new("memory", "memory_create", descriptor, _engine, Handle(self.bytes.ctypes.data))

    @staticmethod
    def holding(array: Array, descriptor: Handle) -> "_Memory":
        plain = _Memory(_describe(array.shape, array.dtype))
        plain.bytes[:] = array.ravel().view(np.uint8)
        return plain.reordered(descriptor)

    def reordered(self, descriptor: Handle) -> "_Memory":
        if _library.dnnl_memory_desc_equal(self.descriptor, descriptor):
            return self
        other = _Memory(descriptor)
        ends = (self.descriptor, _engine, descriptor, _engine)
        chosen = _new("primitive_desc", "reorder_primitive_desc_create", *ends, None)
        call("primitive_execute", *_execution(chosen, {SRC: self, DST: other}))
        return other


def _execution(chosen: Handle, memories: Mapping[int, _Memory]) -> tuple[Any, ...]:
    """Return the arguments of dnnl_primitive_execute."""
    table = (_Argument * len(memories))(*(_Argument(index, memory.handle) for index, memory in memories.items()))
    return _new("primitive", "primitive_create", chosen), _stream, len(memories), table


class Primitive:
    """Collects arguments and attributes. Each argument's method returns the descriptor that `build` takes."""

    def __init__(self) -> None:
        self.attributes = _new("primitive_attr", "primitive_attr_create")
        self.implementation = ""
        self._arrays: dict[int, Array] = {}
        self._descriptors: dict[int, Handle] = {}  # of those whose layout is not left to oneDNN
        self._memories: dict[int, _Memory] = {}

    def argument(self, index: int, array: Array | None, layout: str | None = None) -> Handle | None:
        """`array` has its axes in logical order, and is copied into the layout. With "any", oneDNN chooses one."""
        if array is None:
            return None
        self._arrays[index] = array
        descriptor = _describe(array.shape, array.dtype, layout)
        if layout != "any":
            self._descriptors[index] = descriptor
        return descriptor

    def activate(self, names: Iterable[str]) -> None:
        chain = _new("post_ops", "post_ops_create")
        for name in names:
            call("post_ops_append_eltwise", chain, ELTWISE[name], ctypes.c_float(), ctypes.c_float())
        call("primitive_attr_set_post_ops", self.attributes, chain)

    def quantize(self, kind: str, index: int, values: Array, axes: int) -> None:
        """A `scale` or `zero_point`: one, or one for each place along the axes whose bits are set."""
        call(f"primitive_attr_set_{kind}s_mask", self.attributes, index, axes if values.ndim else 0)
        self.argument(_QUANTIZATION[kind] | index, values.reshape(-1))

    def build(self, kind: str, *args: Any) -> Contender:
        """Its result is DST, with the axes in logical order."""
        chosen = _new("primitive_desc", f"{kind}_primitive_desc_create", _engine, *args, self.attributes)
        name = ctypes.c_char_p()
        call("primitive_desc_query", chosen, _QUERY_IMPLEMENTATION, 0, ctypes.byref(name))
        self.implementation = (name.value or b"").decode()
        for index, array in self._arrays.items():
            preferred = Handle(_library.dnnl_primitive_desc_query_md(chosen, _QUERY_ARGUMENT, index))
            self._memories[index] = _Memory.holding(array, self._descriptors.get(index, preferred))
        run = partial(_library.dnnl_primitive_execute, *_execution(chosen, self._memories))
        return Contender(run, self._result)

    def _result(self) -> Array:
        like = self._arrays[DST]
        return (
            self._memories[DST].reordered(_describe(like.shape, like.dtype)).bytes.view(like.dtype).reshape(like.shape)
        )
