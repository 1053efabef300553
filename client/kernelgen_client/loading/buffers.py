"""Memory for packed weights and workspaces."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20


def aligned_buffer(size: int) -> NDArray[Any]:
    """Zeros that begin at a cache line. From half a huge page up, huge pages spare the TLB."""
    huge = (size + _HUGE_PAGE // 2) // _HUGE_PAGE * _HUGE_PAGE
    if not huge:
        room = np.zeros(size + _CACHE_LINE, np.uint8)
        return room[-room.ctypes.data % _CACHE_LINE :]
    try:
        pages = mmap.mmap(-1, max(size, huge) + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    room = np.frombuffer(pages, np.uint8)
    start = -room.ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # a system without transparent huge pages
        pages.madvise(mmap.MADV_HUGEPAGE, start, huge)
    return room[start:]
