"""Detects whether weights have changed since they were packed.

A tensor's version misses most writes, so each storage is watched in the cheapest way that sees them all:

- It is marked as copy-on-write, with no second owner. PyTorch clears that mark, and copies nothing, when anything asks
  for an address to write to. That is enough unless an array or another tensor may hold such an address already.
- A file that is mapped privately cannot be marked, but the system knows whether it or its pages have been written to.
- Any other weight is read at each call, for a checksum.

A digest then tells whether the values did change.
"""

import ctypes
import hashlib
import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.torch import pages

_CACHE_LINE = 64
_MARKED = "marked"  # stands in for the checksum of a storage whose mark is enough
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
address: Callable[[Tensor], int] = Tensor.const_data_ptr  # type: ignore[attr-defined]  # which keeps the mark
_counter = itertools.count(1)
_epoch = 0


def _next_epoch() -> None:
    """After a storage is marked anew, or an address may have a new owner, every stamp is out of date."""
    global _epoch
    _epoch = next(_counter)


class _Unwritten(NamedTuple):
    """Stands in for the checksum of a privately mapped file. An offloaded one has no path, so only we write to it."""

    path: bytes | None = None
    revision: object = None


class _Seen(NamedTuple):
    """A tensor's digest, which holds while its version and its checksum stay the same."""

    version: int
    checksum: object
    digest: bytes


class _Storage:
    """What is known of a storage. A marked storage gets a new record whenever it has lost its mark."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensors: dict[object, _Seen] = {}  # by their places in it
        self.is_offloaded = False
        self.is_exposed = True  # it can be written to without losing its mark
        self.can_be_marked = True
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            self.can_be_marked = False
            weakref.finalize(tensor.untyped_storage(), _next_epoch).atexit = False
        _next_epoch()


_storages: weakref.WeakKeyDictionary[torch.UntypedStorage, _Storage] = weakref.WeakKeyDictionary()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _place(tensor: Tensor) -> object:
    return address(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _span(tensor: Tensor) -> range:
    """Return the addresses from the tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(address(tensor), address(tensor) + (last + 1 if tensor.numel() else 0) * tensor.itemsize)


def _bytes_at(span: range) -> Any:
    return (ctypes.c_char * len(span)).from_address(span.start)


def bytes_of(tensor: Tensor) -> Any:
    """View the tensor's bytes as they lie in memory. The tensor must outlive them."""
    return _bytes_at(_span(tensor))


def digest(tensor: Tensor) -> bytes:
    """Hash the tensor's values. They are not read again if the mark shows that they are the same."""
    known = _storages.get(tensor.untyped_storage()) if _is_marked(tensor) else None
    if known and (seen := known.tensors.get(_place(tensor))) and seen[:2] == (_version(tensor), _MARKED):
        return seen.digest
    dense = tensor.detach().contiguous()
    return hashlib.sha256(bytes_of(dense)).digest()


def is_offloaded(tensor: Tensor) -> bool:
    known = _storages.get(tensor.untyped_storage())
    return known is not None and known.is_offloaded


def is_unwritten(tensor: Tensor) -> bool:
    """True if this process has not written to the tensor, which is mapped privately."""
    return pages.are_unwritten(pages.pages_of([_span(tensor)]))


def _has_other_owners(tensor: Tensor) -> bool:
    """True if a NumPy array, a DLPack capsule or a view may share the memory. The storage's own object is no owner."""
    owners = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1
    return bool(owners > 1 or tensor._use_count() > 1)  # type: ignore[attr-defined]


def _checksum(span: range, runtime: Runtime) -> object:
    """Sum whole cache lines with the runtime's checksum, which is the fastest, and the rest with a CRC."""
    data = np.frombuffer(_bytes_at(span), np.uint8)
    lines = runtime.checksum(data)
    return lines, zlib.crc32((data if lines is None else data[len(span) - len(span) % _CACHE_LINE :]).data)


def _private_file(tensor: Tensor, mappings: pages.Mappings) -> _Unwritten | None:
    """Return None unless the tensor is mapped privately from a file that can be watched."""
    if is_offloaded(tensor):
        return _Unwritten()
    path = mappings.private_file(_span(tensor))
    revision = pages.revision(path) if path else None
    return _Unwritten(path, revision) if revision else None


def _look_at(tensor: Tensor, runtime: Runtime, mappings: pages.Mappings) -> _Seen:
    storage = tensor.untyped_storage()
    known = _storages.get(storage)
    if known is None or (known.can_be_marked and not _is_marked(tensor)):
        known = _storages[storage] = _Storage(tensor)
    if known.can_be_marked and not _has_other_owners(tensor):
        known.is_exposed = False
    checksum: object = _MARKED
    if not known.can_be_marked and (file := _private_file(tensor, mappings)) and is_unwritten(tensor):
        checksum = file
    elif known.is_exposed:
        checksum = _checksum(_span(tensor), runtime)
    seen = known.tensors.get(_place(tensor))
    if not seen or (seen.version, seen.checksum) != (_version(tensor), checksum):
        seen = known.tensors[_place(tensor)] = _Seen(_version(tensor), checksum, digest(tensor))
    return seen


def note_offloaded(tensor: Tensor, values: bytes) -> None:
    """Record the digest of a tensor that has just moved to a private mapping, so that it need not be read again."""
    known = _storages[tensor.untyped_storage()] = _Storage(tensor)
    known.is_offloaded = True
    known.tensors[_place(tensor)] = _Seen(_version(tensor), _Unwritten(), values)


def _outline(tensors: Sequence[Tensor]) -> object:
    marks = list(map(_is_marked, tensors))
    versions = None if all(marks) else list(map(_version, tensors))
    return _epoch, list(map(address, tensors)), marks, versions


class Stamp:
    """The `digests` of some tensors' values, and a quick test that they still hold. It keeps no tensor alive."""

    def __init__(self, tensors: Sequence[Tensor], runtime: Runtime) -> None:
        mappings = pages.Mappings()
        seen = [_look_at(tensor, runtime, mappings) for tensor in tensors]
        self.digests = [x.digest for x in seen]
        self._outline = _outline(tensors)
        self._runtime = runtime
        unwritten = {index: x.checksum for index, x in enumerate(seen) if isinstance(x.checksum, _Unwritten)}
        self._pages = pages.pages_of(_span(tensors[index]) for index in unwritten)
        self._files = {(path, revision) for path, revision in unwritten.values() if path}
        self._faults: object = None  # when those pages were last found unwritten
        self._summed = [
            (index, _span(tensors[index]), x.checksum)
            for index, x in enumerate(seen)
            if x.checksum != _MARKED and index not in unwritten
        ]

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """False if any of the same tensors may have changed, or can now be watched in a cheaper way."""
        if _outline(tensors) != self._outline:
            return False
        for path, revision in self._files:
            if pages.revision(path) != revision:
                return False
        if self._pages and (faults := pages.faults()) != self._faults:
            if not pages.are_unwritten(self._pages):
                return False
            self._faults = faults
        for index, span, checksum in self._summed:
            can_rely_on_mark = _is_marked(tensors[index]) and not _has_other_owners(tensors[index])
            if can_rely_on_mark or _checksum(span, self._runtime) != checksum:
                return False
        return True
