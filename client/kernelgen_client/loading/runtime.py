"""The generated runtime as this process has loaded it: its code, its state and the thread count.

Each client supplies the runtime that it has verified. Identical ones are loaded once, so normally there is one pool.
"""

import ctypes
import json
import operator
import os
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from numpy.typing import NDArray

from kernelgen_client import host
from kernelgen_client.errors import ArgumentError, LoadError
from kernelgen_client.loading import memory, thread_count

CONFIG = {"op": "runtime", "abi": 1}
VERSION = 3  # of the runtime's records: the latest whose fields this client can fill
Artifact = tuple[Mapping[str, Any], bytes]

_Execute = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_Checksum = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int64)
_loaded: dict[tuple[bytes, str], "Runtime"] = {}  # by its image, and the part of its manifest that says how to use it
_threads: int | None = None  # as `set_num_threads` gave it
_threads_from_variables = cache(thread_count.count_from_variables)  # read once, when first needed
_lock = threading.Lock()


class Runtime:
    """Its code and memory are never released, since its threads last as long as the process."""

    def __init__(self, manifest: Mapping[str, Any], image: bytes) -> None:
        host.require(manifest["target"])
        self.layout: Mapping[str, Any] = manifest["layout"]
        self.version = 1
        self._fields = {kind: list(fields) for kind, fields in self.layout["records"].items()}
        for added in self.layout.get("added", ()):
            if added["version"] <= VERSION:
                self.version = added["version"]
                for kind, fields in added["records"].items():
                    self._fields.setdefault(kind, []).extend(fields)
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
        if self.version < 3:
            functions["sigfillset"] = ctypes.cast(_native_fill, ctypes.c_void_p).value or 0
        numbers = {
            "pool": self._pool,
            "scratch_key": key.value,
            "threads": 1,
            "version": self.version,
            "fits_affinity": 0,
        }
        words = self.record("State", functions | numbers)
        self.state = memory.allocate(8 * len(words))  # a whole zeroed page, so the fields of later versions read as 0
        self._words = (ctypes.c_int64 * len(words)).from_address(self.state)
        self._words[:] = [*words]
        self._states: dict[int, int] = {}
        self._teams: dict[tuple[int, ...], ctypes.Array[ctypes.c_int64]] = {}

    def record(self, kind: str, values: Mapping[str, int]) -> list[int]:
        """The words of one of the runtime's records: the fields that both it and this client know."""
        return [values[field] for field in self._fields[kind]]

    def execute(self, kernel: int, block: int) -> int:
        """Plan and run a call without the GIL. Returns the plan's status, or -1 for want of memory."""
        return int(self._execute(self.state, kernel, block))

    def checksum(self, buffer: NDArray[Any]) -> str | None:
        """Of a buffer of packed weights, in hexadecimal. None from a runtime that has no such entry."""
        if "checksum" not in self.entries:
            return None
        return f"{_Checksum(self.entries['checksum'])(buffer.ctypes.data, buffer.nbytes):016x}"

    def set_threads(self, count: int | None) -> None:
        """With None, each call takes as many as there are CPUs for at the time."""
        self._limit(self._words, count)

    def _limit(self, words: "ctypes.Array[ctypes.c_int64]", count: int | None) -> None:
        fields, default = self._fields["State"], thread_count.usable_cpus
        if "fits_affinity" in fields:
            words[fields.index("fits_affinity")], default = count is None, thread_count.most_cpus
        words[fields.index("threads")] = min(count or default(), self.layout["max_threads"])

    def state_for(self, threads: int | None) -> int:
        """The address of a state with its own limit on threads, and the same pool. None follows `set_num_threads`."""
        if threads is None:
            return self.state
        with _lock:
            if threads not in self._states:
                state = self._states[threads] = memory.allocate(ctypes.sizeof(self._words))
                words = type(self._words).from_address(state)
                ctypes.memmove(state, self.state, ctypes.sizeof(words))
                self._limit(words, threads)
            return self._states[threads]

    def team(self, library: ctypes.CDLL) -> int:
        """The address of a record of the OpenMP functions that this library has, or links to."""
        if "Team" not in self._fields:
            raise LoadError("this runtime cannot use OpenMP's threads; upgrade the service")
        try:
            words = tuple(function_address(library, name) for name in self._fields["Team"])
        except AttributeError as error:
            raise LoadError(f"the library has no OpenMP runtime: {error}") from None
        return ctypes.addressof(self._teams.setdefault(words, (ctypes.c_int64 * len(words))(*words)))

    def forget_threads(self) -> None:
        ctypes.memset(self._pool, 0, self.layout["pool_bytes"])
        for team in self._teams.values():  # libgomp would wait for the parent's threads
            ctypes.memset(team, 0, ctypes.sizeof(team))


def _fill_without_bus_errors(signals: int) -> None:
    """`sigfillset` for the runtimes in stored files, whose workers would block SIGBUS and so die of a truncation."""
    memory.libc().sigfillset(ctypes.c_void_p(signals))
    memory.libc().sigdelset(ctypes.c_void_p(signals), memory.SIGBUS)


_native_fill = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_fill_without_bus_errors)


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def load(manifest: Mapping[str, Any], image: bytes) -> Runtime:
    """Exactly this runtime, which the caller has verified."""
    identity = image, json.dumps([manifest[part] for part in ("target", "entries", "layout")])
    with _lock:
        if identity not in _loaded:
            runtime = Runtime(manifest, image)
            runtime.set_threads(_chosen_threads())
            _loaded[identity] = runtime
        return _loaded[identity]


def set_num_threads(count: int) -> None:
    """Set the most threads that a call may use, the caller's included, for the whole process."""
    global _threads
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise ArgumentError(f"count: the number of threads must be a whole number of at least 1, not {count!r}")
    with _lock:
        _threads = operator.index(count)
        for runtime in _loaded.values():
            runtime.set_threads(_threads)


def get_num_threads() -> int:
    return _chosen_threads() or thread_count.usable_cpus()


def _chosen_threads() -> int | None:
    return _threads or _threads_from_variables()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for runtime in _loaded.values():
        runtime.forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
