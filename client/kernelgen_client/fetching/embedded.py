"""The embedded service: the installed service package, started on a private socket at the first cache miss."""

import contextlib
import hashlib
import itertools
import os
import sys
import threading
from importlib.util import find_spec
from typing import TYPE_CHECKING

from kernelgen_client import contract, system
from kernelgen_client.errors import KernelgenError, ServiceError
from kernelgen_client.fetching.protocol import Answer, Request
from kernelgen_client.fetching.transport import Transport, has_problem

if TYPE_CHECKING:
    import httpx

    from kernelgen_client.fetching.local_service import LocalService

_CONTRACT = os.path.dirname(contract.__file__)  # the part of the client that the compiler imports


def _package_folder(name: str) -> str | None:
    spec = find_spec(name)
    return os.path.dirname(spec.origin) if spec and spec.origin and spec.submodule_search_locations else None


def installed_compiler() -> str | None:
    """A digest of the compiler's source and llvmlite's version, found without importing either; None without them."""
    compiler, llvmlite = _package_folder("kernelgen"), _package_folder("llvmlite")
    if not (compiler and llvmlite):
        return None
    paths = [os.path.join(llvmlite, "_version.py")]
    for folder, subfolders, names in itertools.chain(os.walk(compiler), os.walk(_CONTRACT)):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        paths += [os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")]
    digest = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            digest.update(os.path.basename(path).encode() + b"\0" + file.read())
    return digest.hexdigest()


def _import_path() -> list[str]:
    """The service's `sys.path`: this process's, without the program's own folders unless kernelgen is there.

    Those folders may hold modules with any name.
    """
    own = {os.path.realpath(os.curdir)}
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        own.add(os.path.dirname(os.path.realpath(script)))
    for name in ("kernelgen", "kernelgen_service", "kernelgen_client"):
        if folder := _package_folder(name):
            own.discard(os.path.realpath(os.path.dirname(folder)))
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and os.pathsep not in entry]
    return [entry for entry in entries if os.path.realpath(entry) not in own]


def _join_or_start(cache_dir: str) -> "LocalService":
    compiler = installed_compiler()
    if not (compiler and _package_folder("kernelgen_service")):
        raise ServiceError(
            "this kernel is in no cache or bundle, and only the thin client is installed: "
            "pass a service's URL, set KERNELGEN_URL, or install the full kernelgen package"
        )
    from kernelgen_client.fetching.local_service import LocalService

    try:
        return LocalService.join_or_start(cache_dir, compiler, _import_path())
    except OSError as error:
        raise ServiceError(f"cannot start the embedded service: {error}") from None


# Clients with one cache folder share a service.
_processes: dict[str, "LocalService"] = {}
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


system.after_fork(_renew_lock)


class Embedded(Transport):
    SECONDS_A_HIT = 0.2

    def __init__(self, cache_dir: str, timeout: float) -> None:
        super().__init__("http://embedded", None, timeout, must_be_own=True)
        self.origin = "the embedded service"
        self._cache_dir = cache_dir
        self._compiler = installed_compiler()
        self._process: LocalService | None = None

    def is_current(self, answer: Answer) -> bool:
        """Whether the installed compiler built the answer. With none installed, any answer is the best there is."""
        return self._compiler in (answer.compiler, None)

    def fetch(self, request: Request, *, patient: bool = True) -> Answer:
        self.start()  # before httpx is imported
        return super().fetch(request)._replace(compiler=self._compiler)

    def start(self) -> None:
        """Starts the service or joins it, and does not wait for it to be ready."""
        with _lock:
            self._hold_process()

    def _connection(self) -> "httpx.Client":
        with _lock:
            self._hold_process()
            return super()._connection()

    def _hold_process(self) -> None:
        if self._cache_dir in _processes and not _processes[self._cache_dir].hold():
            _processes.pop(self._cache_dir).stop()
        if self._cache_dir not in _processes:
            _processes[self._cache_dir] = _join_or_start(self._cache_dir)
        if self._process is not _processes[self._cache_dir]:
            self._session = None  # not closed: another thread may be about to use it
            self._process = _processes[self._cache_dir]
            self._compiler = self._process.compiler

    def _connect(self) -> "httpx.Client":
        import httpx

        assert self._process
        return httpx.Client(base_url=self.url, transport=httpx.HTTPTransport(uds=self._process.socket, verify=False))

    def _retire(self, process: "LocalService") -> None:
        """Stop using this service, so that the next attempt starts a new one."""
        with _lock:
            if _processes.get(self._cache_dir) is process:
                del _processes[self._cache_dir]
                process.stop()

    def _unreachable(self, error: Exception) -> KernelgenError:
        assert self._process
        process = self._process
        failure = ServiceError(f"{super()._unreachable(error)}\n{process.end_of_log()}".strip())
        if not process.is_listening():  # it failed, was killed, or left after idling
            self._retire(process)
            if process.has_failed():  # another would fail in the same way
                raise failure from None
        return failure

    def _refused(self, response: "httpx.Response") -> KernelgenError:
        if self._process and has_problem(response, "compiler_changed"):
            self._retire(self._process)
        return super()._refused(response)
