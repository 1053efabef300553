"""Scratch memory. A *buffer* is null, or one cache line that holds its capacity and then that many bytes."""

from kernelgen.hardware.dtypes import S64
from kernelgen.lang import CACHE_LINE, Value, load, round_up, select, store
from kernelgen.runtime.structs import is_null, null
from kernelgen.runtime.system.table import SystemTable

MOST_KEPT = 32 << 20  # between calls, by one thread
_HUGE_PAGE = 2 << 20
_HUGE_FROM = 256 << 10


def capacity(buffer: Value) -> Value:
    size = buffer.f.var(0)
    for _ in buffer.f.when(~is_null(buffer)):
        size.value = load(buffer, S64)
    return size.value


def contents(buffer: Value) -> Value:
    return buffer + CACHE_LINE


def buffer_around(memory: Value) -> Value:
    """What `contents` turns back into `memory`. It has no capacity to read."""
    return memory - CACHE_LINE


def allocate(system: SystemTable, size: Value) -> Value:
    """A buffer, or null. A large one is on huge pages, where its lines spread evenly over the sets of the L2 cache."""
    f = system.f
    is_huge = size >= _HUGE_FROM
    alignment = select(is_huge, _HUGE_PAGE, 2 * CACHE_LINE)
    total = f.value(round_up(size + CACHE_LINE, alignment))
    buffer = system.allocate(alignment, total)
    for _ in f.when(~is_null(buffer)):
        for _ in f.when(is_huge):
            system.prefer_huge_pages(buffer, total)
        store(buffer, total - CACHE_LINE)
    return buffer


def acquire(system: SystemTable, size: Value) -> Value:
    """The calling thread's own buffer, grown to that size. It is null for no bytes, and for want of memory."""
    f = system.f
    buffer = f.var(null(f))
    for _ in f.when(size > 0):
        kept = system.kept_scratch()
        buffer.value = kept
        for _ in f.when(capacity(kept) < size):
            fresh = allocate(system, size)
            buffer.value = fresh
            for _ in f.when(~is_null(fresh)):
                is_kept = system.keep_scratch(fresh)
                system.free(select(is_kept, kept, fresh))
                buffer.value = select(is_kept, fresh, null(f))
    return buffer.value


def release(system: SystemTable, buffer: Value, size: Value) -> None:
    """Ends a call's use of what `acquire` gave. The thread keeps its buffer unless that is very large."""
    for _ in system.f.when((size > MOST_KEPT) & ~is_null(buffer)):
        system.keep_scratch(null(system.f))
        system.free(buffer)
