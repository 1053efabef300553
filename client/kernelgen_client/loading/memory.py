"""Executable memory. No page is ever writable and executable at once."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from functools import cache

from kernelgen_client.errors import LoadError

SIGBUS = 7  # the `signal` module takes a millisecond to import
_FAILED = ctypes.c_void_p(-1).value
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_MFD_CLOEXEC = 1


@cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes, library.mmap.restype = (address, size, number, number, number, ctypes.c_long), address
    library.mprotect.argtypes = address, size, number
    library.free.argtypes = (address,)
    library.munmap.argtypes = address, size
    library.getauxval.argtypes, library.getauxval.restype = (ctypes.c_ulong,), ctypes.c_ulong
    return library


class Code:
    """A flat image, mapped for as long as this object lives."""

    def __init__(self, image: bytes) -> None:
        try:
            self.address = _map_by_protecting(image) or _map_from_file(image)
        except OSError as error:
            raise LoadError(f"this host does not let the process map code: {error}") from error
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, libc().munmap, self.address, len(image)).atexit = False


def allocate(size: int) -> int:
    """The address of zeroed pages that are never freed."""
    return _map(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def _map(size: int, protection: int, flags: int, descriptor: int = -1) -> int:
    address: int = libc().mmap(None, size, protection, flags, descriptor, 0)
    if address == _FAILED:
        raise _last_error()
    return address


def _map_by_protecting(image: bytes) -> int | None:
    """None where writable pages may not become executable, as under SELinux or systemd's MemoryDenyWriteExecute."""
    if not (flush := _instruction_cache_flush()):
        return None
    address = allocate(len(image))
    ctypes.memmove(address, image, len(image))
    if libc().mprotect(address, len(image), mmap.PROT_READ | mmap.PROT_EXEC):
        libc().munmap(address, len(image))
        return None
    flush(address, address + len(image))
    return address


def _map_from_file(image: bytes) -> int:
    """Needs no flush of the instruction cache: Linux does that for a mapped file, as for any library."""
    with open(_memory_file(), "wb") as file:
        file.write(image)
        file.flush()
        return _map(len(image), mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE, file.fileno())


def _memory_file() -> int:
    """By system call, since a Python built against an old C library, as conda's are, has no `os.memfd_create`."""
    number = ctypes.c_long(_SYS_MEMFD_CREATE[os.uname().machine])
    descriptor: int = libc().syscall(number, b"kernelgen", ctypes.c_long(_MFD_CLOEXEC))
    if descriptor < 0:
        raise _last_error()
    return descriptor


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@cache
def _instruction_cache_flush() -> Callable[[int, int], None] | None:
    if os.uname().machine == "x86_64":
        return lambda start, end: None
    try:
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        return prototype(("__clear_cache", ctypes.CDLL("libgcc_s.so.1")))
    except (OSError, AttributeError):
        return None
