"""The memory of KV caches: address space that takes pages as tokens come, and snapshots whose pages forks share.

Every mapping is private, and a snapshot's tokens never change. So the system copies a page before anyone writes it,
and neither another stream nor another process can see the write.
"""

import ctypes
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client import system
from kernelgen_client.calling.arguments import Array
from kernelgen_client.contract.frames import RESERVED_TOKENS, TOKENS_UNIT


class CacheForm(NamedTuple):
    """A cache's type, and its sizes before and after the axis of its tokens."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def rows(self) -> int:
        """A row is the tokens of one head."""
        return math.prod(self.outer)

    @property
    def width(self) -> int:
        """The bytes of a token in one row."""
        return math.prod(self.inner) * self.dtype.itemsize


class CacheLayout:
    """Where a stream's caches lie in one mapping. Those of one width are neighbours, so one copy serves them all."""

    def __init__(self, forms: Sequence[CacheForm], tokens: int) -> None:
        """It has room for at least so many tokens, and for all that are ever likely to come."""
        self.forms = forms
        token_bytes = sum(form.rows * form.width for form in forms)
        likely = min(RESERVED_TOKENS, system.reservable_bytes() // max(token_bytes, 1))
        self.capacity = (max(likely, 2 * tokens, 1) + TOKENS_UNIT - 1) // TOKENS_UNIT * TOKENS_UNIT
        self.offsets = [0] * len(forms)
        self.groups: list[tuple[int, int, int]] = []  # the offset, the rows and the width of each
        self.size = 0
        for width in sorted({form.width for form in forms}):
            members = [number for number, form in enumerate(forms) if form.width == width]
            self.groups.append((self.size, sum(forms[number].rows for number in members), width))
            for number in members:
                self.offsets[number] = self.size
                self.size += forms[number].rows * self.capacity * width

    def stretches(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The offset and the size of these tokens in each row."""
        for offset, rows, width in self.groups:
            for row in range(rows):
                yield offset + (row * self.capacity + start) * width, (stop - start) * width


class Snapshot:
    """A file in memory with the first `length` tokens. Only the process that made it adds more."""

    def __init__(self, layout: CacheLayout) -> None:
        self.descriptor = system.memory_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, layout.size)
        self.length = 0
        self._layout = layout
        self._process = os.getpid()

    @property
    def is_ours(self) -> bool:
        return self._process == os.getpid()

    def extend(self, source: "CachePages", length: int) -> None:
        for offset, size in self._layout.stretches(self.length, length):
            system.write_at(self.descriptor, source.memory[offset : offset + size].data, offset)
        self.length = length

    def trim(self, length: int) -> None:
        """A private write beyond the tokens first fills that page of the file with zeros. This frees those pages."""
        if self.is_ours and length > self.length:
            for offset, size in self._layout.stretches(self.length, length):
                system.discard_from_file(self.descriptor, offset, size)


class CachePages:
    """One stream's mapping. Its first `shared` tokens are the snapshot's."""

    def __init__(self, layout: CacheLayout, snapshot: Snapshot | None = None) -> None:
        size = max(layout.size, 1)
        try:
            self.address = system.reserve(size, snapshot.descriptor if snapshot else None)
        except OSError:
            raise MemoryError(f"cannot reserve {size:,} bytes of address space for a stream's cache") from None
        owner = (ctypes.c_uint8 * size).from_address(self.address)
        weakref.finalize(owner, system.unmap, self.address, size).atexit = False
        self.memory: Array = np.frombuffer(memoryview(owner), np.uint8)
        self.addresses = np.add(layout.offsets, self.address)  # of each cache
        self.layout = layout
        self.snapshot = snapshot
        self.shared = 0
        # For each token, the number of the call that wrote it. Pages that agree on a token agree on all before it.
        self.marks: list[int] = []
        self._groups = [
            self.memory[offset : offset + rows * layout.capacity * width].reshape(rows, layout.capacity, width)
            for offset, rows, width in layout.groups
        ]

    def tokens(self, number: int, length: int) -> Array:
        """A view of the first tokens of the cache with this number."""
        form = self.layout.forms[number]
        shape = (*form.outer, self.layout.capacity, *form.inner)
        whole: Array = np.ndarray(shape, form.dtype, self.memory.data, self.layout.offsets[number])
        return whole[(*[slice(None)] * len(form.outer), slice(length))]

    def follow(self, source: "CachePages", start: int) -> None:
        """Becomes a copy of pages with which it has the first `start` tokens in common."""
        self.forget(start)
        stop = len(source.marks)
        for own, other in zip(self._groups, source._groups, strict=True):
            own[:, start:stop] = other[:, start:stop]
        self.marks += source.marks[start:]

    def forget(self, start: int) -> None:
        """Notes that the tokens from this one on are gone, or will be overwritten."""
        del self.marks[start:]
        self.shared = min(self.shared, start)

    def discard(self, start: int, stop: int) -> None:
        """Frees its own pages of these tokens. They then read as the snapshot's, or as zeros."""
        for offset, size in self.layout.stretches(start, stop):
            system.discard_pages(self.address + offset, size)
