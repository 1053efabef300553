"""What the client asks of the libraries whose arrays live on a GPU. It never imports one itself."""

import sys
from typing import Any

from kernelgen_client.calling import dlpack
from kernelgen_client.calling.arguments import Array, Parameter

LEGACY_STREAM = 1  # the default stream, as both DLPack and the driver spell it


def device_of(value: Any) -> int | None:
    """The ordinal of the GPU that holds the value, if one does."""
    kind, ordinal = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (dlpack.CPU, 0)
    return int(ordinal) if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else None


class Library:
    """The library of a device array. This base class serves unknown ones: no copies, and the default stream."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal

    @staticmethod
    def of(value: Any, ordinal: int) -> "Library":
        packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
        return (_PyTorch if "torch" in packages else _CuPy if "cupy" in packages else Library)(ordinal)

    def stream(self) -> int:
        """The library's current stream on this thread."""
        return LEGACY_STREAM

    def contiguous(self, value: Any) -> Any:
        return value

    def empty(self, parameter: Parameter, shape: tuple[int, ...]) -> Any:
        raise parameter.error("missing; it is allocated only beside PyTorch or CuPy arrays")

    def view(self, parameter: Parameter, value: Any) -> Array:
        """A NumPy array with the device array's address and layout. Its elements must not be touched."""
        try:
            return dlpack.view(value, stream=self.stream())
        except dlpack.REFUSALS as error:
            raise parameter.error(f"cannot use this {type(value).__name__}: {error}") from error


class _PyTorch(Library):
    def stream(self) -> int:
        return int(sys.modules["torch"].cuda.current_stream(self.ordinal).cuda_stream) or LEGACY_STREAM

    def contiguous(self, value: Any) -> Any:
        return value.contiguous()

    def empty(self, parameter: Parameter, shape: tuple[int, ...]) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, parameter.dtype.name), device=f"cuda:{self.ordinal}")


class _CuPy(Library):
    def stream(self) -> int:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(self.ordinal):
            return int(cuda.get_current_stream().ptr) or LEGACY_STREAM

    def contiguous(self, value: Any) -> Any:
        return value.copy(order="C")

    def empty(self, parameter: Parameter, shape: tuple[int, ...]) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self.ordinal):
            return cupy.empty(shape, parameter.dtype)
