"""The few calls of the CUDA driver that a kernel needs. No toolkit is used: the driver compiles the PTX itself."""

import ctypes
import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from kernelgen_client.cuda.device_arrays import LEGACY_STREAM, current_streams
from kernelgen_client.errors import LoadError

LIBRARY = "libcuda.so.1"
# Each target's compute capability, and the CUDA version of the first driver with its PTX and stream-ordered memory.
# As in NVIDIA's own names, a target that ends in "a" runs on that capability alone.
TARGETS = {"sm_80": ((8, 0), (11, 2)), "sm_90": ((9, 0), (11, 8)), "sm_90a": ((9, 0), (12, 4))}

_OUT_OF_MEMORY = 2
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MEMORY_POOLS_SUPPORTED = 16, 75, 76, 115
_MAX_DYNAMIC_SHARED_BYTES = 8
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (c_void_p,),
    "cuGetErrorString": (c_int, c_void_p),
    "cuDeviceGetCount": (c_void_p,),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuModuleLoadData": (c_void_p, c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemAllocAsync": (c_void_p, c_size_t, c_void_p),
    "cuMemFreeAsync": (c_uint64, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuStreamIsCapturing": (c_void_p, c_void_p),
    "cuStreamSynchronize": (c_void_p,),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}
_SINCE_CUDA_12: dict[str, tuple[Any, ...]] = {
    "cuLaunchKernelEx": (c_void_p, c_void_p, c_void_p, c_void_p),
    "cuTensorMapEncodeTiled": (c_void_p, c_int, c_uint, c_uint64, *[c_void_p] * 4, *[c_int] * 4),
}


class LaunchAttribute(ctypes.Structure):
    """`CUlaunchAttribute`, whose value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int), ("rest", c_int * 15))


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        *((name, c_uint) for name in ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared_bytes")),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class Driver:
    def __init__(self, library: str) -> None:
        try:
            self._library = ctypes.CDLL(library)
            self._functions = self._declare(_SIGNATURES)
        except OSError as error:
            raise LoadError(f"a GPU target needs NVIDIA's CUDA driver, and there is none: {error}") from error
        except AttributeError as error:
            raise LoadError(f"the CUDA driver is older than CUDA 11.2: {error}") from error
        self.call("cuInit", 0)
        version = self.get(c_int, "cuDriverGetVersion")
        self.version = version // 1000, version % 1000 // 10
        if self.version >= (12, 0):
            self._functions |= self._declare(_SINCE_CUDA_12)
        self.devices = [Device(self, ordinal) for ordinal in range(self.get(c_int, "cuDeviceGetCount"))]

    def _declare(self, signatures: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
        functions = {name: self._library[name] for name in signatures}
        for name, function in functions.items():
            function.argtypes = signatures[name]
        return functions

    def call(self, name: str, *args: Any) -> None:
        if status := self._functions[name](*args):
            text = c_char_p()
            self._functions["cuGetErrorString"](status, byref(text))
            message = f"the CUDA driver's {name} failed: {(text.value or b'unknown error').decode()} ({status})"
            raise MemoryError(message) if status == _OUT_OF_MEMORY else LoadError(message)

    def get(self, kind: Any, name: str, *args: Any) -> int:
        """Call a function that returns its result through its first argument."""
        result = kind()
        self.call(name, byref(result), *args)
        return result.value or 0


_driver = cache(Driver)


def devices_for(target: str) -> dict[int, "Device"]:
    """The devices that can run the target, by ordinal. Raises LoadError if there is none."""
    driver = _driver(LIBRARY)
    capability, version = TARGETS[target]
    if driver.version < version:
        raise LoadError(f"{target} needs a driver for CUDA {_dotted(version)}; this one has {_dotted(driver.version)}")
    suits = operator.eq if target.endswith("a") else operator.ge
    if able := {device.ordinal: device for device in driver.devices if suits(device.capability, capability)}:
        return able
    wanted = f"exactly {_dotted(capability)}" if target.endswith("a") else f"{_dotted(capability)} or later"
    found = ", ".join(_dotted(device.capability) for device in driver.devices) or "no device"
    raise LoadError(f"{target} needs a GPU of compute capability {wanted}; found {found}")


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


class Device:
    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver = driver
        self.ordinal = ordinal
        self._handle = driver.get(c_int, "cuDeviceGet", ordinal)
        self._context = 0
        self.capability = self._attribute(_CAPABILITY_MAJOR), self._attribute(_CAPABILITY_MINOR)
        self.multiprocessors = self._attribute(_MULTIPROCESSORS)
        self._has_pools = bool(self._attribute(_MEMORY_POOLS_SUPPORTED))  # some virtual GPUs have none
        self._unused: deque[Callable[[], None]] = deque()  # each frees a resource whose owner is gone

    def _attribute(self, number: int) -> int:
        return self.driver.get(c_int, "cuDeviceGetAttribute", number, self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Enter the device's primary context, which PyTorch and CuPy use too. It is made at first use, and kept."""
        self._context = self._context or self.driver.get(c_void_p, "cuDevicePrimaryCtxRetain", self._handle)
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def call(self, name: str, *args: Any) -> None:
        """Call the driver in the context. A thread that uses PyTorch or CuPy is there already, which is quicker."""
        if self._context and self.driver.get(c_void_p, "cuCtxGetCurrent") == self._context:
            self.driver.call(name, *args)
            return
        with self.current():
            self.driver.call(name, *args)

    def is_capturing(self, stream: int) -> bool:
        """True if the stream's work is being recorded into a graph. Like the next two, call it in the context."""
        if stream == LEGACY_STREAM:  # it cannot be captured, and asking fails while another stream is
            return False
        status = c_int()
        self.driver.call("cuStreamIsCapturing", stream, byref(status))
        return bool(status.value)

    def allocate(self, size: int, stream: int) -> int:
        if self._has_pools:
            return self.driver.get(c_uint64, "cuMemAllocAsync", size, stream)
        return self.driver.get(c_uint64, "cuMemAlloc_v2", size)

    def free(self, address: int, stream: int = LEGACY_STREAM) -> None:
        """Free the memory once the stream has done the work that it has now."""
        if self._has_pools:
            self.driver.call("cuMemFreeAsync", address, stream)
        else:
            self.driver.call("cuStreamSynchronize", stream)
            self.driver.call("cuMemFree_v2", address)

    def release_with(self, owner: object, release: Callable[[], None]) -> None:
        """Call `release` in the context, once `owner` is collected and the device is idle."""

        def finalise() -> None:
            self._unused.append(release)
            self.release_unused()

        weakref.finalize(owner, finalise).atexit = False

    def release_unused(self) -> None:
        """Waiting for the device would break a graph's capture, so during one this is left to a later call."""
        if not self._unused:
            return
        # A failed or forked context can free nothing, and another thread may empty the queue.
        with suppress(LoadError, IndexError), self.current():
            while self._unused and not any(map(self.is_capturing, current_streams(self.ordinal))):
                release = self._unused.popleft()
                self.driver.call("cuCtxSynchronize")
                release()


class LoadedPtx:
    """Holds the functions of a PTX module, as the driver compiled them for one device."""

    def __init__(self, device: Device, ptx: bytes, launches: Sequence[Mapping[str, Any]]) -> None:
        self.functions: dict[str, int] = {}
        driver = device.driver
        with device.current():
            module = driver.get(c_void_p, "cuModuleLoadData", ptx)
            device.release_with(self, lambda: driver.call("cuModuleUnload", module))
            for launch in launches:
                function = driver.get(c_void_p, "cuModuleGetFunction", module, launch["entry"].encode())
                driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, launch["shared_bytes"])
                self.functions[launch["entry"]] = function
