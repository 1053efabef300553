"""Whether memory that is mapped privately from a file has been written to. Linux tells that without reading it."""

import bisect
import mmap
import os
import resource
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import numpy as np

_ENTRY = 8  # bytes of /proc/self/pagemap for each page
# An entry's top three bits: the page is present, it is swapped out, and it is the file's own.
_SHIFT, _WRITTEN = 61, (0b100, 0b010)


class Mappings:
    """The process's, which are read when they are first needed."""

    @cached_property
    def _private(self) -> list[tuple[int, int]]:
        with suppress(OSError), open("/proc/self/maps", "rb") as file:
            rows = [line.split(maxsplit=2) for line in file]
            spans = (span.split(b"-") for span, permissions, _ in rows if permissions.endswith(b"p"))
            return [(int(start, 16), int(end, 16)) for start, end in spans]
        return []

    def is_private(self, span: range) -> bool:
        """Whether a write to these addresses gives the process its own copy of the page."""
        place = bisect.bisect(self._private, span.start, key=lambda mapping: mapping[0])
        return place > 0 and span.stop <= self._private[place - 1][1]


def pages_of(spans: Iterable[range]) -> list[range]:
    """The numbers of the pages that hold these addresses, as few ranges."""
    merged: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        first, end = span.start // mmap.PAGESIZE, -(-span.stop // mmap.PAGESIZE)
        if merged and first <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, end))
        else:
            merged.append(range(first, end))
    return merged


def are_unwritten(pages: Iterable[range]) -> bool:
    """For private mappings. False also if the system does not tell."""
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        for each in pages:
            entries = os.pread(file.fileno(), _ENTRY * len(each), _ENTRY * each.start)
            flags = np.frombuffer(entries, np.uint64) >> np.uint64(_SHIFT)
            if len(flags) != len(each) or any((flags == state).any() for state in _WRITTEN):
                return False
        return True
    return False


def faults() -> tuple[int, int]:
    """It differs after any first write to a privately mapped page, since that is a page fault."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt + usage.ru_majflt
