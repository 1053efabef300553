"""The process's one copy of the generated runtime: its code, its state and the thread count."""

import ctypes
import operator
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from kernelgen_client import host
from kernelgen_client.errors import ArgumentError, LoadError
from kernelgen_client.loading import memory

CONFIG = {"op": "runtime", "abi": 1}
Artifact = tuple[Mapping[str, Any], bytes]

_Execute = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_runtime: "Runtime | None" = None
_threads: int | None = None
_lock = threading.Lock()


class Runtime:
    """Its code and memory are never released, since its threads last as long as the process."""

    def __init__(self, manifest: Mapping[str, Any], image: bytes) -> None:
        host.require(manifest["target"])
        self.layout: Mapping[str, Any] = manifest["layout"]
        self._code = memory.Code(image)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._code))
        self.entries = {name: self._code.address + offset for name, offset in manifest["entries"].items()}
        self._execute = _Execute(self.entries["execute"])
        self._pool = memory.allocate(self.layout["pool_bytes"])

        libc, key = memory.libc(), ctypes.c_uint()
        if libc.pthread_key_create(ctypes.byref(key), libc.free):
            raise LoadError("the process has no thread-specific key left")
        functions = {name: function_address(libc, name) for name in self.layout["libc"]}
        functions |= {name: function_address(ctypes.pythonapi, name) for name in self.layout["python"]}
        words = self.record("State", functions | {"pool": self._pool, "scratch_key": key.value, "threads": 1})
        self.state = memory.allocate(8 * len(words))
        self._words = (ctypes.c_int64 * len(words)).from_address(self.state)
        self._words[:] = [*words]
        self._teams: dict[tuple[int, ...], ctypes.Array[ctypes.c_int64]] = {}

    def record(self, kind: str, values: Mapping[str, int]) -> list[int]:
        """The words of one of the runtime's records, whose fields its manifest lists."""
        return [values[field] for field in self.layout["records"][kind]]

    def execute(self, kernel: int, block: int) -> int:
        """Plan and run a call without the GIL. Returns the plan's status, or -1 for want of memory."""
        return int(self._execute(self.state, kernel, block))

    def set_threads(self, count: int) -> None:
        self._words[self.layout["records"]["State"].index("threads")] = min(count, self.layout["max_threads"])

    def team(self, library: ctypes.CDLL) -> int:
        """The address of a record of the OpenMP functions that this library has, or links to."""
        if "Team" not in self.layout["records"]:
            raise LoadError("this runtime cannot use OpenMP's threads; upgrade the service")
        try:
            words = tuple(function_address(library, name) for name in self.layout["records"]["Team"])
        except AttributeError as error:
            raise LoadError(f"the library has no OpenMP runtime: {error}") from None
        return ctypes.addressof(self._teams.setdefault(words, (ctypes.c_int64 * len(words))(*words)))

    def forget_threads(self) -> None:
        ctypes.memset(self._pool, 0, self.layout["pool_bytes"])
        for team in self._teams.values():  # libgomp would wait for the parent's threads
            ctypes.memset(team, 0, ctypes.sizeof(team))


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def get(fetch: Callable[[], Artifact]) -> Runtime:
    global _runtime
    if _runtime is None:
        get_num_threads()
        manifest, image = fetch()  # outside the lock: one client's slow service must not hold up another's
        with _lock:
            if _runtime is None:
                loaded = Runtime(manifest, image)
                loaded.set_threads(_threads or 1)
                _runtime = loaded
    return _runtime


def set_num_threads(count: int) -> None:
    """Set the most threads that a call may use, the caller's included, for the whole process."""
    global _threads
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise ArgumentError(f"count: the number of threads must be a whole number of at least 1, not {count!r}")
    with _lock:
        _threads = operator.index(count)
        if _runtime:
            _runtime.set_threads(_threads)


def get_num_threads() -> int:
    global _threads
    with _lock:
        if _threads is None:
            from kernelgen_client.loading.thread_count import default_count

            _threads = default_count()
        return _threads


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _runtime:
        _runtime.forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
