"""The embedded service: the installed service package, started on a private socket at the first cache miss."""

import _thread
import atexit
import contextlib
import hashlib
import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from kernelgen_client.errors import KernelgenError, ServiceError
from kernelgen_client.fetching.protocol import Answer, Request
from kernelgen_client.fetching.transport import Transport, has_problem

if TYPE_CHECKING:
    import httpx

_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path has at most 107 bytes


def _package_folder(name: str) -> str | None:
    spec = find_spec(name)
    return os.path.dirname(spec.origin) if spec and spec.origin and spec.submodule_search_locations else None


def installed_compiler() -> str | None:
    """A digest of the compiler's source and llvmlite's version, found without importing either; None without them."""
    compiler, llvmlite = _package_folder("kernelgen"), _package_folder("llvmlite")
    if not (compiler and llvmlite):
        return None
    paths = [os.path.join(llvmlite, "_version.py")]
    for folder, subfolders, names in os.walk(compiler):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        paths += [os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")]
    digest = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            digest.update(os.path.basename(path).encode() + b"\0" + file.read())
    return digest.hexdigest()


class _Process:
    """One run of the service. It is listening on return: requests wait in the socket until it has started."""

    def __init__(self, cache_dir: str) -> None:
        import socket
        import subprocess
        import tempfile

        self.compiler = installed_compiler()
        if not (self.compiler and _package_folder("kernelgen_service")):
            raise ServiceError(
                "this kernel is in no cache or bundle, and only the thin client is installed: "
                "pass a service's URL, set KERNELGEN_URL, or install the full kernelgen package"
            )
        self._owner = os.getpid()
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        self._folder = tempfile.mkdtemp(prefix="kernelgen-", dir=None if short else "/tmp")
        self.socket = os.path.join(self._folder, "socket")
        self._log = os.path.join(self._folder, "log")
        with socket.socket(socket.AF_UNIX) as listener, open(self._log, "wb") as log:
            listener.bind(self.socket)
            listener.listen(socket.SOMAXCONN)
            arguments = [str(listener.fileno()), str(self._owner), cache_dir]
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "kernelgen_service.embedded", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the user's program
            )
        atexit.register(self.stop)

    def stop(self) -> None:
        """Kill the service, whose store survives that and whose workers exit with it. Only its starter may."""
        import shutil

        if os.getpid() == self._owner:
            self._child.kill()
            self._child.wait()
            shutil.rmtree(self._folder, ignore_errors=True)
            atexit.unregister(self.stop)

    def last_words(self) -> str:
        with contextlib.suppress(OSError), open(self._log, errors="replace") as log:
            return log.read()[-2000:].strip()
        return ""


# Clients with one cache folder share a service.
_processes: dict[str, _Process] = {}
_lock = _thread.allocate_lock()


def _renew_lock() -> None:
    global _lock
    _lock = _thread.allocate_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class Embedded(Transport):
    def __init__(self, cache_dir: str, timeout: float) -> None:
        super().__init__("http://embedded", None, timeout)
        self.origin = "the embedded service"
        self._cache_dir = cache_dir
        self._compiler = installed_compiler()
        self._process: _Process | None = None

    def is_current(self, answer: Answer) -> bool:
        """Whether the installed compiler built the answer. With none installed, any answer is the best there is."""
        return self._compiler in (answer.compiler, None)

    def fetch(self, request: Request, *, patient: bool = True) -> Answer:
        return super().fetch(request)._replace(compiler=self._compiler)

    def _connection(self) -> "httpx.Client":
        with _lock:
            if self._cache_dir not in _processes:
                try:
                    _processes[self._cache_dir] = _Process(self._cache_dir)
                except OSError as error:
                    raise ServiceError(f"cannot start the embedded service: {error}") from None
            if self._process is not _processes[self._cache_dir]:
                self._session = None  # not closed: another thread may be about to use it
                self._process = _processes[self._cache_dir]
                self._compiler = self._process.compiler
            return super()._connection()

    def _connect(self) -> "httpx.Client":
        import httpx

        assert self._process
        return httpx.Client(base_url=self.url, transport=httpx.HTTPTransport(uds=self._process.socket, verify=False))

    def _retire(self, process: _Process) -> None:
        """The next attempt starts a new service."""
        with _lock:
            if _processes.get(self._cache_dir) is process:
                del _processes[self._cache_dir]
                process.stop()

    def _unreachable(self, error: Exception) -> KernelgenError:
        import socket

        assert self._process
        process = self._process
        failure = ServiceError(f"{super()._unreachable(error)}\n{process.last_words()}".strip())
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(process.socket):  # it was killed, or left after idling or with its parent
                self._retire(process)
        return failure

    def _refused(self, response: "httpx.Response") -> KernelgenError:
        if self._process and has_problem(response, "compiler_changed"):
            self._retire(self._process)
        return super()._refused(response)
