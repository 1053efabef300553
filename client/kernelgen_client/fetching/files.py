"""Private folders, open model files, whole-file writes, and how far a file's times can be trusted."""

import contextlib
import os
import stat
import time
import weakref
from collections.abc import Iterator
from typing import BinaryIO

from kernelgen_client import system
from kernelgen_client.contract.linux import FILE_CLOCK_TICK_NS
from kernelgen_client.errors import ConfigError

StrPath = str | os.PathLike[str]
_DESCRIPTORS = "/proc/self/fd"


def default_cache_dir() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("KERNELGEN_CACHE_DIR") or os.path.join(base, "kernelgen")


def absolute(path: StrPath) -> str:
    """Unlike `os.path.abspath`, it keeps a `..`, which may follow a link."""
    return os.fsdecode(path) if os.path.isabs(path) else os.path.join(os.getcwd(), os.fsdecode(path))


def make_private(folder: StrPath) -> None:
    """Ensure a folder that only this user can enter. Raises OSError if it cannot be made or is another user's."""
    os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.stat(folder)
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{os.fspath(folder)} belongs to another user")
    if status.st_mode & 0o077:
        os.chmod(folder, 0o700)


def open_for(owner: object, path: StrPath) -> tuple[int, os.stat_result]:
    """Opens a model's file for reading, for as long as the owner lives. Returns its descriptor and its status."""
    try:
        descriptor = system.open_without_waiting(path)
    except OSError as error:
        raise ConfigError(f"{os.fsdecode(path)}: {error.strerror}") from None
    weakref.finalize(owner, os.close, descriptor).atexit = False
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise ConfigError(f"{os.fsdecode(path)} is {kind}, and not a model's file")
    return descriptor, status


def is_recent(ctime_ns: int) -> bool:
    """Whether another write to a file with that time of change might leave its times as they are."""
    return abs(time.time_ns() - ctime_ns) < FILE_CLOCK_TICK_NS


def write_whole(path: StrPath, data: bytes, mode: int = 0o600) -> None:
    with replacing(path, mode) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: StrPath, mode: int, *, lasting: bool = False) -> Iterator[BinaryIO]:
    """An empty file that takes the path's place at the end. Readers see the old file or the new one, never a part.

    A `lasting` one keeps the old file's permissions, and reaches the disk before it takes the name. Where the file
    system allows, it has no name at all until then, so that a process that is killed leaves nothing behind.
    """
    partial = f"{os.fspath(path)}.{os.urandom(6).hex()}.part"
    try:
        unnamed = _open_unnamed(os.path.dirname(partial) or ".", mode) if lasting else None
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) if unnamed is None else unnamed
        with open(descriptor, "wb") as file:
            if lasting:
                with contextlib.suppress(OSError):
                    os.fchmod(file.fileno(), os.stat(path).st_mode & 0o777)
            yield file
            if lasting:
                file.flush()
                os.fsync(file.fileno())
            if unnamed is not None:
                # Python follows the link in /proc only if it is given a `src_dir_fd`, which an absolute path overrides.
                os.link(f"{_DESCRIPTORS}/{unnamed}", partial, src_dir_fd=unnamed)
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if lasting and isinstance(error, OSError) and error.errno and error.filename in (None, partial):
            error.filename = os.fspath(path)
        raise


def _open_unnamed(folder: str, mode: int) -> int | None:
    with contextlib.suppress(OSError, AttributeError):
        if os.path.isdir(_DESCRIPTORS):
            return os.open(folder, os.O_WRONLY | os.O_TMPFILE, mode)
    return None
