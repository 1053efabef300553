"""Memory for code, and for packed weights and workspaces."""

import weakref
from typing import Any

import numpy as np

from kernelgen_client import system
from kernelgen_client.errors import LoadError
from kernelgen_client.system import HUGE_PAGE

_CACHE_LINE = 64


class Code:
    """A flat image, mapped for as long as this object lives."""

    def __init__(self, image: bytes) -> None:
        try:
            self.address = system.map_code(image)
        except OSError as error:
            raise LoadError(f"this host does not let the process map code: {error}") from error
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, system.unmap, self.address, len(image)).atexit = False


def aligned_buffer(size: int) -> np.ndarray[Any, Any]:
    """At least that many zeros, which begin at a cache line. From half a huge page up, huge pages spare the TLB."""
    huge_bytes = (size + HUGE_PAGE // 2) // HUGE_PAGE * HUGE_PAGE
    if not huge_bytes:
        room = np.zeros(size + _CACHE_LINE, np.uint8)
        return room[-room.ctypes.data % _CACHE_LINE :]
    try:
        pages = system.new_pages(max(size, huge_bytes) + HUGE_PAGE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    room = np.frombuffer(pages, np.uint8)
    start = -room.ctypes.data % HUGE_PAGE
    system.prefer_huge_pages(pages, start, huge_bytes)
    return room[start:]
