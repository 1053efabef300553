"""What the client asks of the libraries whose arrays live on a GPU. It never imports one itself."""

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, cast

from kernelgen_client.calling import dlpack
from kernelgen_client.calling.arguments import Array, Parameter

LEGACY_STREAM = 1  # the default stream, as both DLPack and the driver spell it


def device_of(value: Any) -> int | None:
    """The ordinal of the GPU that holds the value, if one does."""
    if not hasattr(value, "__dlpack_device__"):
        return None
    kind, ordinal = value.__dlpack_device__()
    return int(ordinal) if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else None


def identity(value: Any) -> Hashable | None:
    """Return all that an argument's checks depend on, or None unless it is a plain PyTorch or CuPy array on a GPU."""
    kind = type(value)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and kind in (torch.Tensor, torch.nn.Parameter) and value.is_cuda and value.layout is torch.strided:
        is_plain = not (value.requires_grad or value.is_neg() or value.is_nested)
        return (value.data_ptr(), value.shape, value.stride(), value.dtype, value.get_device()) if is_plain else None
    if cupy and kind is cupy.ndarray:
        return value.data.ptr, value.shape, value.strides, value.dtype, value.data.device_id, "cupy"
    return None


def current_streams(ordinal: int) -> list[int]:
    """This thread's current stream on that GPU in each library that may be using it."""
    libraries: list[Library] = []
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        libraries.append(_PyTorch(ordinal))
    if sys.modules.get("cupy"):
        libraries.append(_CuPy(ordinal))
    return [library.stream() for library in libraries]


class Library:
    """The library of a device array. This base class serves unknown ones: no copies, and the default stream."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal

    @staticmethod
    def of(value: Any, ordinal: int) -> "Library":
        packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
        if "torch" in packages:
            return _PyTorch(ordinal)
        return _CuPy(ordinal) if "cupy" in packages else Library(ordinal)

    def stream(self) -> int:
        """The library's current stream on this thread."""
        return LEGACY_STREAM

    def on_device(self) -> AbstractContextManager[Any]:
        """Makes the GPU the library's current one, which is the only one whose arrays it exports."""
        return nullcontext()

    def contiguous(self, value: Any) -> Any:
        return value

    def empty(self, parameter: Parameter, shape: tuple[int, ...]) -> Any:
        raise parameter.error("missing; it is allocated only beside PyTorch or CuPy arrays")

    def view(self, parameter: Parameter, value: Any, stream: int) -> Array:
        """A NumPy array with the device array's address and layout. Its elements must not be touched.

        The library makes `stream` wait for the work that it has queued on the array.
        """
        try:
            with self.on_device():
                return dlpack.view(value, stream=stream)
        except dlpack.REFUSALS as error:
            raise parameter.error(f"cannot use this {type(value).__name__}: {error}") from error


@cache
def _name_of(dtype: Any) -> str:
    """This is cached because NumPy takes microseconds to spell a type's name."""
    return str(dtype.name)


class _PyTorch(Library):
    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.ordinal).cuda_stream) or LEGACY_STREAM

    def on_device(self) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], sys.modules["torch"].cuda.device(self.ordinal))

    def contiguous(self, value: Any) -> Any:
        return value.contiguous()

    def empty(self, parameter: Parameter, shape: tuple[int, ...]) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, _name_of(parameter.dtype)), device=self.ordinal)


class _CuPy(Library):
    def stream(self) -> int:
        with self.on_device():
            return int(sys.modules["cupy"].cuda.get_current_stream().ptr) or LEGACY_STREAM

    def on_device(self) -> AbstractContextManager[Any]:
        return cast(AbstractContextManager[Any], sys.modules["cupy"].cuda.Device(self.ordinal))

    def contiguous(self, value: Any) -> Any:
        with self.on_device():
            return value.copy(order="C")

    def empty(self, parameter: Parameter, shape: tuple[int, ...]) -> Any:
        with self.on_device():
            return sys.modules["cupy"].empty(shape, parameter.dtype)
