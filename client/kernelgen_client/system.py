"""All that the client asks of the operating system to load and run code. A port to another system replaces this file.

It imports on any system. `kernelgen/runtime/system/` does the same job for generated code.
"""

import ctypes
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache

from kernelgen_client.contract import linux
from kernelgen_client.errors import LoadError

Pages = mmap.mmap
HUGE_PAGE = 2 << 20
_MAP_FAILED = ctypes.c_void_p(-1).value
_MFD_CLOEXEC = 1
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE
_AT_HWCAP, _HWCAP_CPUID = 16, 1 << 11
_ARM_CORE_ID = "/sys/devices/system/cpu/cpu0/regs/identification/midr_el1"


def architecture() -> str:
    """Raises LoadError on a system that cannot run kernels."""
    machine = os.uname().machine if sys.platform == "linux" else sys.platform
    if machine not in linux.SYSTEM_CALLS or sys.maxsize < 2**32:
        raise LoadError(f"kernels run on 64-bit Linux, on x86-64 and AArch64; this is {machine}")
    return machine


@cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes = address, size, number, number, number, ctypes.c_long
    library.mmap.restype = address
    library.mprotect.argtypes = address, size, number
    library.munmap.argtypes = address, size
    library.madvise.argtypes = address, size, number
    library.fallocate.argtypes = number, number, ctypes.c_long, ctypes.c_long
    library.free.argtypes = (address,)
    library.getauxval.argtypes = (ctypes.c_ulong,)
    library.getauxval.restype = ctypes.c_ulong
    return library


def _system_call(name: str, *arguments: int | bytes) -> int:
    words = (linux.SYSTEM_CALLS[architecture()][name], *arguments)
    return int(_libc().syscall(*(ctypes.c_long(word) if isinstance(word, int) else word for word in words)))


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _read_text(*names: str) -> str:
    """Gives "" for a file that cannot be read. Importing pathlib would take longer than opening a compiled model."""
    with suppress(OSError), open(os.path.join(*names), "rb") as file:
        return os.fsdecode(file.read())
    return ""


# What the runtime is given


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


def runtime_table(functions: Iterable[str]) -> dict[str, int]:
    """The fields of a runtime's `System`: these functions of the C library, and a key for each thread's scratch."""
    key = ctypes.c_uint()
    if _libc().pthread_key_create(ctypes.byref(key), _libc().free):
        raise LoadError("the process has no thread-specific key left")
    return {"scratch_key": key.value} | {name: function_address(_libc(), name) for name in functions}


def fill_without_bus_errors(signals: int) -> None:
    """Puts every signal but SIGBUS into the set at that address."""
    _libc().sigfillset(ctypes.c_void_p(signals))
    _libc().sigdelset(ctypes.c_void_p(signals), linux.SIGBUS)


def after_fork(in_child: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def before_fork(in_parent: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=in_parent)


def replace_process(command: list[str]) -> None:
    """Becomes that program. Windows cannot do that, so there it is a child whose status becomes ours."""
    if os.name == "nt":
        import subprocess

        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


# Memory


def allocate(size: int) -> int:
    """The address of zeroed pages, which last until `unmap`."""
    return _map(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def unmap(address: int, size: int) -> None:
    _libc().munmap(address, size)


def free(address: int) -> None:
    """Frees memory that generated code has allocated. Null is allowed."""
    _libc().free(address)


def new_pages(size: int) -> Pages:
    """Zeroed pages that last as long as the object."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def prefer_huge_pages(pages: Pages, start: int, size: int) -> None:
    with suppress(OSError):  # a system without transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, size)


def discard_pages(address: int, size: int) -> None:
    """Gives back the whole pages in that stretch of private memory. They then read as zeros, or as their file."""
    _libc().madvise(*_whole_pages(address, size), mmap.MADV_DONTNEED)


def _whole_pages(start: int, size: int) -> tuple[int, int]:
    """The start and the size of those inside a stretch."""
    first = start + -start % mmap.PAGESIZE
    return first, max(start + size - first, 0) // mmap.PAGESIZE * mmap.PAGESIZE


def reservable_bytes() -> int:
    """The most address space that is worth reserving at once. It is 0 where unused address space counts as memory."""
    import resource

    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    if limits != {resource.RLIM_INFINITY} or _read_text(linux.OVERCOMMIT).strip() == linux.STRICT_OVERCOMMIT:
        return 0
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def reserve(size: int, descriptor: int | None) -> int:
    """The address of a private copy of that file, or of zeros. Only the small pages that are written take memory."""
    flags = mmap.MAP_PRIVATE | linux.MAP_NORESERVE | (mmap.MAP_ANONYMOUS if descriptor is None else 0)
    address = _map(size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1 if descriptor is None else descriptor)
    _libc().madvise(address, size, linux.MADV_NOHUGEPAGE)
    return address


def memory_file() -> int:
    """The descriptor of a new file in memory."""
    # A Python that was built against an old C library, as conda's are, has no `os.memfd_create`.
    descriptor = _system_call("memfd_create", b"kernelgen", _MFD_CLOEXEC)
    if descriptor < 0:
        raise _last_error()
    return descriptor


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, data[written:], offset + written)


def discard_from_file(descriptor: int, offset: int, size: int) -> None:
    """Gives back the whole pages in that stretch of a file in memory. A mapping keeps its private copies of them."""
    _libc().fallocate(descriptor, _PUNCH_HOLE, *_whole_pages(offset, size))


def map_code(image: bytes) -> int:
    """The address of an executable copy, which lasts until `unmap`. No page is ever writable and executable at once."""
    return _map_by_protecting(image) or _map_from_file(image)


def _map(size: int, protection: int, flags: int, descriptor: int = -1) -> int:
    address: int = _libc().mmap(None, size, protection, flags, descriptor, 0)
    if address == _MAP_FAILED:
        raise _last_error()
    return address


def _map_by_protecting(image: bytes) -> int | None:
    """None where writable pages may not become executable, as under SELinux or systemd's MemoryDenyWriteExecute."""
    flush = _instruction_cache_flush()
    if not flush:
        return None
    address = allocate(len(image))
    ctypes.memmove(address, image, len(image))
    if _libc().mprotect(address, len(image), mmap.PROT_READ | mmap.PROT_EXEC):
        unmap(address, len(image))
        return None
    flush(address, address + len(image))
    return address


def _map_from_file(image: bytes) -> int:
    """Needs no flush of the instruction cache: Linux does that for a mapped file, as for any library."""
    descriptor = memory_file()
    with open(descriptor, "wb") as file:
        file.write(image)
        file.flush()
        return _map(len(image), mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE, descriptor)


@cache
def _instruction_cache_flush() -> Callable[[int, int], None] | None:
    if architecture() == "x86_64":
        return lambda start, end: None
    try:
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
        return prototype(("__clear_cache", ctypes.CDLL("libgcc_s.so.1")))
    except (OSError, AttributeError):
        return None


# CPUs


def own_cpus() -> set[int]:
    """The CPUs that this thread may run on."""
    return os.sched_getaffinity(0)


def main_threads_cpus() -> set[int]:
    return os.sched_getaffinity(os.getpid())


def machines_cpus() -> int:
    return os.sysconf("SC_NPROCESSORS_CONF")


def cpu_quota(root: str = "") -> float:
    """The tightest limit, in CPUs, of this process's control groups and their ancestors. Tests move the `root`."""
    # Each mount is the group at its top, which in a container is the container's own, and its mount point.
    mounts = {("/", point) for point in linux.USUAL_GROUP_MOUNTS}
    for line in _read_text(root + linux.OWN_MOUNTS).splitlines():
        if linux.GROUP_MOUNT_MARK in line:
            fields = line.split()
            mounts.add((fields[3], fields[4]))
    tightest = math.inf
    for line in _read_text(root + linux.OWN_GROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = linux.QUOTA_FILES[1 if controllers else 2]
        for top, point in mounts:
            names = [name for name in f"{path}/".removeprefix(f"{top}/").split("/") if name]
            for depth in range(len(names) + 1):
                text = " ".join(_read_text(root + point, *names[:depth], file) for file in files)
                with suppress(ValueError):  # no such group here, or no limit
                    quota, period = map(int, text.split())
                    if quota > 0 and period > 0:
                        tightest = min(tightest, quota / period)
    return tightest


def may_read_cpu_registers() -> bool:
    """Arm's identification registers are privileged. Linux has emulated their reading since 4.11."""
    return architecture() == "x86_64" or bool(_libc().getauxval(_AT_HWCAP) & _HWCAP_CPUID)


def arm_core_id() -> int | None:
    """The first core's MIDR_EL1. Reading the register itself would describe whichever core this thread is on."""
    with suppress(ValueError):
        return int(_read_text(_ARM_CORE_ID), 16)
    return None


@cache
def request_tiles() -> bool:
    """Asks for AMX's registers, and says whether the process may use them."""
    return _system_call("arch_prctl", *linux.REQUEST_TILES) == 0


def call_without_subnormals(call: Callable[[], None]) -> None:
    """Makes the call while this thread, and so each of the pool's that helps it, takes subnormal numbers as zero."""
    offset, bits = linux.FLUSH_TO_ZERO[architecture()]
    before = (ctypes.c_uint32 * 16)()
    _libc().fegetenv(before)
    flushing = type(before).from_buffer_copy(before)
    flushing[offset // 4] |= bits
    try:
        _libc().fesetenv(flushing)
        call()
    finally:
        _libc().fesetenv(before)


# Mapped files


def open_without_waiting(path: str | os.PathLike[str]) -> int:
    """Opens a file for reading. A named pipe does not wait for a writer."""
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)


def map_file(descriptor: int, size: int, *, huge_pages: bool = True) -> Pages:
    """Read-only pages, which `survive_truncation` should be told of. A size of 0 stands for the whole file."""
    pages = mmap.mmap(descriptor, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    if huge_pages:
        prefer_huge_pages(pages, 0, len(pages))
    return pages


def survive_truncation(pages: Pages, address: int) -> None:
    """If the file that is mapped at this address becomes shorter, the whole mapping turns into zeros.

    Linux answers a read past the new end with SIGBUS. The handler maps the zeros, so the reader goes on, and finds
    afterwards that the file's header is gone. Any other SIGBUS goes where it went before. The handler may be Python
    because the signal interrupts only the code that read the mapping, which holds no lock.
    """
    _handle_bus_errors()
    addresses = range(address, address + len(pages))
    _guarded.append(addresses)
    weakref.finalize(pages, _guarded.remove, addresses).atexit = False


class _SignalAction(ctypes.Structure):
    """`struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_size_t),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _SignalCause(ctypes.Structure):
    """The start of `siginfo_t`. The code is positive for a fault, as opposed to a signal that was sent."""

    _fields_ = (("signal", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


_SignalHandler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_guarded: list[range] = []


@cache
def _handle_bus_errors() -> None:
    previous = _SignalAction()

    def handle(signal: int, details: int, context: int) -> None:
        if _replace_with_zeros(_SignalCause.from_address(details)):
            return
        if previous.handler > linux.SIG_IGN:
            _SignalHandler(previous.handler)(signal, details, context)
        else:
            _libc().sigaction(signal, ctypes.byref(previous), None)
            _libc()["raise"](signal)

    handler = _SignalHandler(handle)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))  # it is never removed
    action = _SignalAction(handler=ctypes.cast(handler, ctypes.c_void_p).value, flags=linux.SA_SIGINFO)
    _libc().sigaction(linux.SIGBUS, ctypes.byref(action), ctypes.byref(previous))


def _replace_with_zeros(cause: _SignalCause) -> bool:
    """False unless this is a fault in a guarded mapping."""
    for addresses in _guarded.copy():
        if cause.code > 0 and cause.address in addresses:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | linux.MAP_FIXED
            return bool(_libc().mmap(addresses.start, len(addresses), mmap.PROT_READ, flags, -1, 0) == addresses.start)
    return False
