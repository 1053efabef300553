"""Asks Linux whether memory that is mapped privately from a file has changed, without reading it.

A page changes when the process writes to it, and until then also when anyone writes to the file.
"""

import bisect
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernelgen_client.fetching.files import is_recent

_ENTRY = 8  # bytes of /proc/self/pagemap for each page
# An entry's top three bits: the page is present, it is swapped out, and it is the file's own.
_SHIFT = 61
_WRITTEN = (0b100, 0b010)


class _Mapping(NamedTuple):
    start: int
    end: int
    permissions: bytes  # such as `rw-p`, where the last letter stands for private or shared
    path: bytes


class Mappings:
    """The process's memory mappings, which are read when they are first needed."""

    @cached_property
    def _all(self) -> list[_Mapping]:
        found = []
        with suppress(OSError), open("/proc/self/maps", "rb") as file:
            for line in file:
                span, permissions, _, _, _, *path = line.rstrip(b"\n").split(maxsplit=5)
                start, end = (int(x, 16) for x in span.split(b"-"))
                found.append(_Mapping(start, end, permissions, b"".join(path)))
        return found

    @cached_property
    def _written_through_memory(self) -> set[bytes]:
        """Find the files that have a shared, writable mapping. A write to that does not always change their times."""
        return {x.path for x in self._all if x.permissions[1:2] == b"w" and x.permissions.endswith(b"s")}

    def private_file(self, span: range) -> bytes | None:
        """Return the path of the file that is mapped privately here, if its times will show a write to it."""
        place = bisect.bisect(self._all, span.start, key=lambda mapping: mapping.start)
        if not place:
            return None
        _, end, permissions, path = self._all[place - 1]
        is_private = span.stop <= end and permissions.endswith(b"p")
        has_name = path.startswith(b"/") and not path.endswith(b" (deleted)")
        return path if is_private and has_name and path not in self._written_through_memory else None


def revision(path: bytes) -> object:
    """Return a token that differs from all earlier ones if the file may have changed, or None if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return object() if is_recent(status.st_ctime_ns) else (status.st_ino, status.st_size, status.st_ctime_ns)


def pages_of(spans: Iterable[range]) -> list[range]:
    """Return the numbers of the pages that hold these addresses, as few ranges."""
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        first, end = span.start // mmap.PAGESIZE, -(-span.stop // mmap.PAGESIZE)
        if merged and first <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, end))
        else:
            merged.append(range(first, end))
    return merged


def are_unwritten(pages: Iterable[range]) -> bool:
    """True if the system confirms that no page of these private mappings has been written to."""
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        for each in pages:
            entries = os.pread(file.fileno(), _ENTRY * len(each), _ENTRY * each.start)
            flags = np.frombuffer(entries, np.uint64) >> np.uint64(_SHIFT)
            if len(flags) != len(each) or any((flags == state).any() for state in _WRITTEN):
                return False
        return True
    return False


def faults() -> tuple[int, int]:
    """Return a token that changes at any first write to a privately mapped page, since that is a page fault."""
    import resource  # which Windows lacks

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt + usage.ru_majflt
