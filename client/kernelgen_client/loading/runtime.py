"""The generated runtime as this process has loaded it: its code, its state and the thread count.

Each client supplies the runtime that it has verified. Identical ones are loaded once, so normally there is one pool.
"""

import ctypes
import json
import operator
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from kernelgen_client import host, system
from kernelgen_client.errors import ArgumentError, LoadError
from kernelgen_client.loading import thread_count
from kernelgen_client.loading.memory import Code
from kernelgen_client.old_formats.runtimes import upgraded_layout

CONFIG = {"op": "runtime", "abi": 1}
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
        self.layout = upgraded_layout(manifest["layout"])
        code = Code(image)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
        self.entries = {name: code.address + offset for name, offset in manifest["entries"].items()}
        self._execute = _Execute(self.entries["execute"])
        self._pool = system.allocate(self.layout["pool_bytes"])
        self._common = {  # the fields that all of its states share
            "pool": self._pool,
            **system.runtime_table(self.layout["libc"]),
            **{name: system.function_address(ctypes.pythonapi, name) for name in self.layout["python"]},
            **self.layout.get("presets", {}),
        }
        self.state = self._new_state(_chosen_threads())
        self._states: dict[int, int] = {}  # the others, by their limit on threads
        self._teams: dict[tuple[int, ...], ctypes.Array[ctypes.c_int64]] = {}

    def record(self, kind: str, values: Mapping[str, int]) -> list[int]:
        """The words of one of the runtime's records, in the order that its manifest gives."""
        try:
            return [values[field] for field in self.layout["records"][kind]]
        except KeyError as error:
            raise LoadError(f"the runtime needs {error}, which this client does not know; upgrade the client") from None

    def execute(self, kernel: int, block: int) -> int:
        """Plans and runs a call without the GIL. Returns the plan's status, or -1 for want of memory."""
        return int(self._execute(self.state, kernel, block))

    def checksum(self, buffer: np.ndarray[Any, Any]) -> str | None:
        """The checksum of packed weights, in hexadecimal. A stored runtime may have no such entry, and gives None."""
        if "checksum" not in self.entries:
            return None
        return f"{_Checksum(self.entries['checksum'])(buffer.ctypes.data, buffer.nbytes):016x}"

    def state_for(self, threads: int | None) -> int:
        """The address of a state with its own limit on threads, and the same pool. None follows `set_num_threads`."""
        if threads is None:
            return self.state
        with _lock:
            if threads not in self._states:
                self._states[threads] = self._new_state(threads)
            return self._states[threads]

    def _new_state(self, threads: int | None) -> int:
        state = system.allocate(8 * len(self.layout["records"]["State"]))
        self.fill_state(state, threads)
        return state

    def fill_state(self, state: int, threads: int | None) -> None:
        """With no number of threads, each call takes as many as there are CPUs for at the time."""
        fits_affinity = not threads and "fits_affinity" in self.layout["records"]["State"]
        limit = thread_count.most_cpus() if fits_affinity else threads or thread_count.usable_cpus()
        own = {"threads": min(limit, self.layout["max_threads"]), "fits_affinity": fits_affinity}
        words = self.record("State", self._common | own)
        (ctypes.c_int64 * len(words)).from_address(state)[:] = [*words]

    def team(self, library: ctypes.CDLL) -> int:
        """The address of a record of the OpenMP functions that this library has, or links to."""
        try:
            words = tuple(system.function_address(library, name) for name in self.layout["records"]["Team"])
        except AttributeError as error:
            raise LoadError(f"the library has no OpenMP runtime: {error}") from None
        return ctypes.addressof(self._teams.setdefault(words, (ctypes.c_int64 * len(words))(*words)))

    def forget_threads(self) -> None:
        ctypes.memset(self._pool, 0, self.layout["pool_bytes"])
        for team in self._teams.values():  # libgomp would wait for the parent's threads
            ctypes.memset(team, 0, ctypes.sizeof(team))


def load(manifest: Mapping[str, Any], image: bytes) -> Runtime:
    """Loads exactly this runtime, which the caller has verified."""
    identity = image, json.dumps([manifest[part] for part in ("target", "entries", "layout")])
    with _lock:
        if identity not in _loaded:
            _loaded[identity] = Runtime(manifest, image)
        return _loaded[identity]


def set_num_threads(count: int) -> None:
    """Set the most threads that a call may use, the caller's included, for the whole process."""
    global _threads
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise ArgumentError(f"count: the number of threads must be a whole number of at least 1, not {count!r}")
    with _lock:
        _threads = operator.index(count)
        for runtime in _loaded.values():
            runtime.fill_state(runtime.state, _threads)


def get_num_threads() -> int:
    return _chosen_threads() or thread_count.usable_cpus()


def _chosen_threads() -> int | None:
    return _threads or _threads_from_variables()


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    for runtime in _loaded.values():
        runtime.forget_threads()


system.after_fork(_after_fork)
