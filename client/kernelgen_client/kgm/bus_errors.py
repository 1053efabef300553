"""Surviving the truncation of a mapped file.

Linux answers a read past the file's new end with SIGBUS. The handler here puts zeros in place of the whole mapping, so
that the reader goes on, and finds afterwards that the file's header is gone. Any other SIGBUS goes where it went
before. `kernelgen/standalone/bus_errors.py` does the same for C programs.

The handler may be Python because the signal interrupts only the code that read the mapping, which holds no lock.
"""

import ctypes
import mmap
import weakref
from functools import cache

from kernelgen_client.loading.memory import SIGBUS, libc

_SA_SIGINFO, _MAP_FIXED = 4, 0x10
_SIG_DFL, _SIG_IGN = 0, 1
_guarded: list[range] = []


class _Action(ctypes.Structure):
    """`struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_size_t),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Cause(ctypes.Structure):
    """The start of `siginfo_t`. The code is positive for a fault, as opposed to a signal that was sent."""

    _fields_ = (("signal", ctypes.c_int), ("errno", ctypes.c_int), ("code", ctypes.c_int), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def guard(pages: mmap.mmap, address: int) -> None:
    """For as long as the mapping at that address lives."""
    _install()
    _guarded.append(addresses := range(address, address + len(pages)))
    weakref.finalize(pages, _guarded.remove, addresses).atexit = False


@cache
def _install() -> None:
    previous = _Action()

    def handle(signal: int, details: int, context: int) -> None:
        if _replace_with_zeros(_Cause.from_address(details)):
            return
        if previous.handler in (_SIG_DFL, _SIG_IGN):
            libc().sigaction(SIGBUS, ctypes.byref(previous), None)
            libc()["raise"](SIGBUS)
        else:
            _Handler(previous.handler)(signal, details, context)

    handler = _Handler(handle)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))  # it is never removed
    action = _Action(handler=ctypes.cast(handler, ctypes.c_void_p).value, flags=_SA_SIGINFO)
    libc().sigaction(SIGBUS, ctypes.byref(action), ctypes.byref(previous))


def _replace_with_zeros(cause: _Cause) -> bool:
    """False unless this is a fault in a guarded mapping."""
    for addresses in _guarded.copy():
        if cause.code > 0 and cause.address in addresses:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            return bool(libc().mmap(addresses.start, len(addresses), mmap.PROT_READ, flags, -1, 0) == addresses.start)
    return False
