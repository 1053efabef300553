"""The object that users call."""

import ctypes
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kernelgen_client import host
from kernelgen_client.calling import native_entry
from kernelgen_client.calling.binding import Binding
from kernelgen_client.calling.cpu_binding import CpuBinding
from kernelgen_client.errors import LoadError
from kernelgen_client.loading import runtime

ABI = 1


class Kernel:
    """A loaded kernel, and any arguments bound to it. Call it with the others; it returns its output or outputs."""

    # Holding the native entry as `__call__` keeps every Python frame out of a call.
    __slots__ = ("__call__", "__weakref__", "_binding")

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        function = native_entry.function(binding) if isinstance(binding, CpuBinding) else binding.function()
        self.__call__ = function  # type: ignore[method-assign]

    def bind(self, /, **arguments: Any) -> "Kernel":
        """A kernel with these arguments filled in. Const ones are repacked now; the others are read at every call."""
        return Kernel(self._binding.bind(arguments))

    def on_openmp(self, library: ctypes.CDLL) -> "Kernel":
        """This kernel on the threads of the OpenMP runtime that `library` uses, in place of kernelgen's own."""
        if not isinstance(self._binding, CpuBinding):
            raise LoadError(f"a kernel for {self.target} does not run on the CPU's threads")
        return Kernel(self._binding.on_openmp(library))

    @property
    def manifest(self) -> Mapping[str, Any]:
        return self._binding.manifest

    @property
    def key(self) -> str:
        return str(self.manifest["key"])

    @property
    def target(self) -> str:
        return str(self.manifest["target"])

    def __repr__(self) -> str:
        takes = ", ".join(self._binding.free)
        return f"<Kernel {self.manifest['config']['op']}({takes}) for {self.target}, key {self.key[:12]}>"

    def __reduce__(self) -> Any:
        raise TypeError("a kernel cannot be pickled or copied; pass its config, and ask a Client for it again")


def load(manifest: Mapping[str, Any], image: bytes, fetch_runtime: Callable[[], runtime.Artifact]) -> Kernel:
    """Map a verified artifact. `fetch_runtime` gives the verified runtime, which only a CPU kernel needs."""
    if manifest["abi"] != ABI:
        raise LoadError(f"the kernel has ABI {manifest['abi']} and this client knows ABI {ABI}; upgrade the client")
    if manifest["config"]["op"] == "graph":
        raise LoadError("a graph runs as a session: pass its config to kernelgen_client.onnx.InferenceSession")
    if not manifest["arguments"]:
        raise LoadError("the runtime is not a kernel; the client loads it by itself")
    if "launches" in manifest:
        from kernelgen_client.cuda.gpu_binding import GpuBinding

        return Kernel(GpuBinding(manifest, image))
    host.require(manifest["target"])
    return Kernel(CpuBinding(manifest, image, runtime.load(*fetch_runtime())))
