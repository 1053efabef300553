"""Whether weights have changed since they were packed, and one copy of what was packed from equal ones.

A tensor's version misses a write through `.data`. So its storage is marked as copy-on-write, with no second owner:
PyTorch clears that mark, and copies nothing, when anything asks for an address to write to. A digest then tells whether
the values did change. Mapped and shared memory cannot be marked, and has only the version.
"""

import ctypes
import hashlib
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.loading.buffers import aligned_buffer
from kernelgen_client.models.program import Mapped

SMALLEST_OFFLOADED = 4 * mmap.PAGESIZE
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]
address: Callable[[Tensor], int] = Tensor.const_data_ptr  # type: ignore[attr-defined]  # which keeps the mark
_counter, _epoch = itertools.count(1), 0


def _next_epoch() -> None:
    """After a storage is marked anew, or an address may have a new owner, every stamp is out of date."""
    global _epoch
    _epoch = next(_counter)


class _Digests(dict[Any, tuple[int, bytes]]):
    """Of the tensors in one storage, by their places in it, each with its version."""

    can_be_marked = True

    def unmarked(self, storage: torch.UntypedStorage) -> None:
        self.can_be_marked = False
        weakref.finalize(storage, _next_epoch).atexit = False


_digests: weakref.WeakKeyDictionary[torch.UntypedStorage, _Digests] = weakref.WeakKeyDictionary()
_packed: weakref.WeakValueDictionary[bytes, Array] = weakref.WeakValueDictionary()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def stamp(tensors: Sequence[Tensor]) -> object:
    """It is quick to take, and differs if any of them may have changed."""
    marks = list(map(_is_marked, tensors))
    versions = None if all(marks) else list(map(_version, tensors))
    return _epoch, list(map(address, tensors)), marks, versions


def _place(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def digest(tensor: Tensor) -> bytes:
    """Of its values. From now on, `stamp` sees writes to it."""
    known = _digests.get(storage := tensor.untyped_storage())
    if known is None or (known.can_be_marked and not _is_marked(tensor)):
        known = _digests[storage] = _Digests()
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            known.unmarked(storage)
        _next_epoch()
    version, found = known.get(_place(tensor), (None, b""))
    if version != _version(tensor):
        dense = tensor.detach().contiguous()
        found = hashlib.sha256(_bytes(dense)).digest()
        known[_place(tensor)] = _version(tensor), found
    return found


def _bytes(dense: Tensor) -> Any:
    """The tensor must outlive them."""
    return (ctypes.c_char * dense.nbytes).from_address(address(dense))


def write(tensor: Tensor, destination: int) -> None:
    dense = tensor.detach().contiguous()
    ctypes.memmove(destination, address(dense), dense.nbytes)


def shared(buffers: Sequence[Array]) -> tuple[Mapped, list[Array]]:
    """A program's packed weights, with those that another program has already in place of its own; and their owners."""
    keys = [hashlib.sha256(buffer.data).digest() for buffer in buffers]
    found = {key: other for key in keys if (other := _packed.get(key)) is not None}
    new = {key: buffer for key, buffer in zip(keys, buffers, strict=True) if key not in found}
    if 8 * sum(x.size for x in found.values()) > sum(x.size for x in new.values()):
        starts = [0, *itertools.accumulate(x.size + -x.size % 64 for x in new.values())]
        memory = aligned_buffer(starts[-1])
        for (key, buffer), start in zip(list(new.items()), starts, strict=False):
            new[key] = memory[start : start + buffer.size]
            new[key][:] = buffer
        kept = [found[key] if key in found else new[key] for key in keys]
    else:  # too little to gain by leaving the program's own memory
        kept = list(buffers)
    _packed.update({key: x for key, x in zip(keys, kept, strict=True) if key not in found})
    base = np.empty(0, np.uint8)
    return Mapped("a packed weight", base, [(address_of(x) - address_of(base), x.size) for x in kept]), kept


def move_to_file(tensors: Iterable[Tensor], folder: str) -> None:
    """A file with no name, which is mapped, and is read only where it is needed."""
    large = [
        x for x in tensors if x.device.type == "cpu" and x.layout == torch.strided and x.nbytes >= SMALLEST_OFFLOADED
    ]
    movable = [x for x in large if x.nbytes == x.untyped_storage().nbytes() and x.untyped_storage().resizable()]
    if not movable:
        return
    os.makedirs(folder, exist_ok=True)
    starts = [0, *itertools.accumulate(x.nbytes + -x.nbytes % mmap.PAGESIZE for x in movable)]
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor, start in zip(movable, starts, strict=False):
            file.seek(start)
            file.write(_bytes(tensor))
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for tensor, start in zip(movable, starts, strict=False):
        values, flat = digest(tensor), torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        tensor.data = flat.as_strided(tensor.shape, tensor.stride())
        known = _digests[tensor.untyped_storage()] = _Digests({_place(tensor): (_version(tensor), values)})
        known.unmarked(tensor.untyped_storage())
