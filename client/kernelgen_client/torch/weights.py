"""Keeps one copy of equal packed weights, and moves the parameters that calls do not read to a file."""

import ctypes
import hashlib
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.loading.memory import aligned_buffer
from kernelgen_client.models.program import Mapped
from kernelgen_client.torch import changes
from kernelgen_client.torch.changes import address

SMALLEST_OFFLOADED = 4 * mmap.PAGESIZE
_packed: weakref.WeakValueDictionary[bytes, Array] = weakref.WeakValueDictionary()


def write(tensor: Tensor, destination: int) -> None:
    dense = tensor.detach().contiguous()
    ctypes.memmove(destination, address(dense), dense.nbytes)


def shared(buffers: Sequence[Array]) -> tuple[Mapped, list[Array]]:
    """Replace packed weights by equal ones that exist. Return their places, and the arrays to keep alive."""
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


def _can_move(tensor: Tensor) -> bool:
    """True for a large tensor that fills memory which PyTorch allocated, or which was offloaded and written to."""
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.nbytes < SMALLEST_OFFLOADED:
        return False
    storage = tensor.untyped_storage()
    is_own = storage.resizable() or (changes.is_offloaded(tensor) and not changes.is_unwritten(tensor))
    return is_own and tensor.nbytes == storage.nbytes()


def move_to_file(tensors: Iterable[Tensor], folder: str) -> None:
    """Move the tensors to a mapped file with no name, which is read only where it is needed."""
    movable = list(filter(_can_move, tensors))
    if not movable:
        return
    os.makedirs(folder, exist_ok=True)
    starts = [0, *itertools.accumulate(x.nbytes + -x.nbytes % mmap.PAGESIZE for x in movable)]
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor, start in zip(movable, starts, strict=False):
            file.seek(start)
            file.write(changes.bytes_of(tensor))
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for tensor, start in zip(movable, starts, strict=False):
        digest = changes.digest(tensor)
        flat = torch.frombuffer(pages, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        tensor.data = flat.as_strided(tensor.shape, tensor.stride())
        changes.note_offloaded(tensor, digest)
