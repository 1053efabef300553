"""Arrays that touch a no-access page, so that reading or writing one byte too far crashes."""

import ctypes
import mmap
from dataclasses import dataclass

import numpy as np

PAGE = mmap.PAGESIZE
GAP = 5  # spare elements along each inner axis of a strided array
FILL = 0xFF  # a NaN in every float type


@dataclass
class Fenced:
    array: np.ndarray
    room: np.ndarray  # the whole pages that hold it, as bytes

    def spilled(self):
        """Whether any byte around or between the elements has changed."""
        room = self.room.copy()
        offset = self.array.ctypes.data - self.room.ctypes.data if self.array.size else 0
        shape, strides = (*self.array.shape, self.array.itemsize), (*self.array.strides, 1)
        np.ndarray(shape, np.uint8, room, offset, strides)[...] = FILL
        return bool((room != FILL).any())


def blank(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full(int(np.prod(shape)) * dtype.itemsize, FILL, np.uint8).view(dtype).reshape(shape)


def fence(values, *, at_end, strided=False, writable=False, slack=0):
    """A copy of `values` that ends, or else starts, `slack` bytes from a no-access page."""
    values = np.asarray(values)
    strides, size = None, values.nbytes
    if strided and values.size:
        strides = np.empty((1, *(n + GAP for n in values.shape[1:])), values.dtype).strides
        size = sum((n - 1) * stride for n, stride in zip(values.shape, strides, strict=True)) + values.itemsize
    length = ((size + slack) // PAGE + 1) * PAGE
    pages = np.frombuffer(mmap.mmap(-1, length + 2 * PAGE), np.uint8)
    room = pages[PAGE:-PAGE]
    room[:] = FILL
    array = np.ndarray(values.shape, values.dtype, room, length - size - slack if at_end else slack, strides)
    array[...] = values
    array.flags.writeable = writable
    _protect(pages, 0)
    _protect(room, mmap.PROT_READ | mmap.PROT_WRITE * writable)
    return Fenced(array, room)


def refill(array, values):
    """Writes to a fenced array, and leaves it read-only."""
    if array.size:
        start = array.ctypes.data // PAGE * PAGE
        pages = np.ctypeslib.as_array((ctypes.c_uint8 * (array.ctypes.data + array.nbytes - start)).from_address(start))
        _protect(pages, mmap.PROT_READ | mmap.PROT_WRITE)
        array[...] = values
        _protect(pages, mmap.PROT_READ)


def _protect(pages, access):
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), access):
        raise OSError("mprotect failed")
