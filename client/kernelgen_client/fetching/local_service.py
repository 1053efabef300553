"""The embedded service's process, which all of a user's processes with the same installation and cache share.

It lives in a private temporary folder with its socket, its log and the file `users`. Each process that uses the service
holds a shared lock on that file, and the service leaves when it can take the lock for itself. The locks are POSIX ones:
they end with their process, however that ends, and a forked child does not inherit them.
"""

import atexit
import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from kernelgen_client.fetching.files import make_private
from kernelgen_client.fetching.protocol import serialise, sha256

USERS = "users"
_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path has at most 107 bytes
_SECRETS = ("KERNELGEN_SIGNING_KEY", "KERNELGEN_TOKEN", "KERNELGEN_WRITE_TOKEN", "KERNELGEN_REDIS_URL")


def service_environment() -> dict[str, str]:
    """The variables of a process that builds: this one's, without its secrets."""
    inherited = {name: value for name, value in os.environ.items() if not name.upper().startswith(_SECRETS)}
    return inherited | {
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spin, and take most of a worker's address space
        "PYDANTIC_DISABLE_PLUGINS": "1",  # looking for them reads every installed package's metadata
    }


class LocalService:
    def __init__(self, folder: str, compiler: str) -> None:
        self.compiler = compiler
        self.socket = os.path.join(folder, "socket")
        self._folder = folder
        self._log = os.path.join(folder, "log")
        self._users = os.open(os.path.join(folder, USERS), os.O_RDWR | os.O_CREAT, 0o600)
        self._child: subprocess.Popen[bytes] | None = None
        self._starter: int | None = None
        atexit.register(self._leave)

    @classmethod
    def join_or_start(cls, cache_dir: str, compiler: str, import_path: list[str]) -> Self:
        """Join the service that the cache folder names, if it is the same as a new one would be. Else start one."""
        environment = service_environment() | {"PYTHONPATH": os.pathsep.join(import_path)}
        settings = {name: value for name, value in os.environ.items() if name.startswith("KERNELGEN_")}
        identity = sha256(serialise([compiler, sys.executable, import_path, settings])).encode()
        with contextlib.ExitStack() as stack:
            try:
                make_private(Path(cache_dir, "embedded"))
                record = stack.enter_context(open(Path(cache_dir, "embedded", "running"), "a+b", buffering=0))
                fcntl.lockf(record, fcntl.LOCK_EX)
                record.seek(0)
                recorded_identity, _, folder = record.read().partition(b" ")
            except OSError:  # without a writable cache folder, each process has a service of its own
                return cls._start(cache_dir, compiler, environment)
            if recorded_identity == identity and _is_private(os.fsdecode(folder)):
                with contextlib.suppress(FileNotFoundError):
                    service = cls(os.fsdecode(folder), compiler)
                    if service.hold():
                        return service
                    service.stop()
            service = cls._start(cache_dir, compiler, environment)
            with contextlib.suppress(OSError):
                record.truncate(0)
                record.write(identity + b" " + os.fsencode(service._folder))
            return service

    @classmethod
    def _start(cls, cache_dir: str, compiler: str, environment: Mapping[str, str]) -> Self:
        """Start a service. Its socket listens at once, and holds requests until the service is ready."""
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        service = cls(tempfile.mkdtemp(prefix="kernelgen-", dir=None if short else "/tmp"), compiler)
        try:
            fcntl.lockf(service._users, fcntl.LOCK_SH)
            with socket.socket(socket.AF_UNIX) as listener, open(service._log, "wb") as log:
                listener.bind(service.socket)
                listener.listen(socket.SOMAXCONN)
                service._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", "kernelgen_service.embedded", str(listener.fileno()), cache_dir],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,  # Ctrl-C is for the user's program
                )
        except OSError:
            service.stop()
            raise
        service._starter = os.getpid()
        return service

    def hold(self) -> bool:
        """Count this process among the users. False if the service has left, or is leaving."""
        return self._users >= 0 and _is_private(self._folder) and try_lock(self._users, fcntl.LOCK_SH)

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return not probe.connect_ex(self.socket)

    def has_failed(self) -> bool:
        """Whether it ended with an error of its own, as opposed to a signal. Only its starter can tell."""
        status = self._child.poll() if self._child else None
        return status is not None and status > 0

    def end_of_log(self) -> str:
        with contextlib.suppress(OSError), open(self._log, errors="replace") as log:
            return log.read()[-2000:].strip()
        return ""

    def stop(self) -> None:
        """Put the service out of use. Its starter also kills it: the store survives that, and the workers exit."""
        atexit.unregister(self._leave)
        shutil.rmtree(self._folder, ignore_errors=True)  # first, since a killed service cannot if we are killed too
        users, self._users = self._users, -1
        if users >= 0:
            os.close(users)
        if self._child and os.getpid() == self._starter:
            self._child.kill()
            self._child.wait()

    def _leave(self) -> None:
        """At exit, the starter stops the service unless others use it."""
        if os.getpid() == self._starter and try_lock(self._users, fcntl.LOCK_EX):
            self.stop()


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.lockf(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_private(folder: str) -> bool:
    """Whether only this user can enter it. Once a service has removed its folder, anyone can reuse the name."""
    try:
        status = os.lstat(folder)
    except (OSError, ValueError):
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077
