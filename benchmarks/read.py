"""The fastest plain read of a buffer that we know how to write: the ceiling for a product that is bound by memory."""

import ctypes
import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import product

import numpy as np

from kernelgen.backend.emit import to_object
from kernelgen.backend.link import link
from kernelgen.building.recipe import find_target
from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import CACHE_LINE, Module, load, prefetch, reduce
from kernelgen.reference.formats import Array
from kernelgen_client import host_targets
from kernelgen_client.loading.memory import Code
from kernelgen_client.timing import in_turns

STREAMS = (1, 2, 4, 8)
PREFETCH_BYTES = (0, 1024, 4096)
LINES_A_STEP = 8
_HUGE_PAGE = 2 << 20


class Reader:
    """Sums 32-bit words with the host's widest loads, in several streams that each go through their own stretch."""

    def __init__(self, streams: int, ahead: int) -> None:
        target = find_target(host_targets()[0])
        module = Module(target)
        f = module.function("read", [POINTER, S64], S32, export=True)
        start, size = f.args
        stretch = size // streams
        step = LINES_A_STEP // streams * CACHE_LINE
        totals = [f.var(f.const(0, S32, target.lanes)) for _ in range(LINES_A_STEP)]
        for offset in f.loop(0, stretch, step):
            for total, (stream, line) in zip(totals, product(range(streams), range(0, step, CACHE_LINE)), strict=True):
                address = start + stream * stretch + offset + line
                if ahead:
                    prefetch(address + ahead)
                for part in range(0, CACHE_LINE, 4 * target.lanes):
                    total.value += load(address + part, S32, target.lanes, aligned=True)
        f.ret(reduce(sum((total.value for total in totals[1:]), totals[0].value)))
        image, symbols = link(to_object(module.text(), target))
        self._code = Code(image)
        self.read = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)(
            self._code.address + symbols["read"]
        )


@cache
def readers() -> dict[str, Reader]:
    return {f"{streams}, {ahead}": Reader(streams, ahead) for streams, ahead in product(STREAMS, PREFETCH_BYTES)}


def buffer(size: int) -> Array:
    """Allocate whole steps of words that differ, on huge pages as packed weights are."""
    pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    room = np.frombuffer(pages, np.uint8)
    words = room[-room.ctypes.data % _HUGE_PAGE :][: size - size % (LINES_A_STEP * CACHE_LINE)].view(np.int32)
    words[:] = np.arange(len(words), dtype=np.int32)
    return words


def fastest(words: Array) -> Callable[[], object]:
    """Find the quickest reader of this buffer, which the caller keeps alive."""
    runs = {name: partial(reader.read, words.ctypes.data, words.nbytes) for name, reader in readers().items()}
    if {run() for run in runs.values()} != {words.sum(dtype=np.int32)}:
        raise RuntimeError("a reader's sum is wrong")
    times = in_turns(runs, rounds=2)
    return runs[min(times, key=times.__getitem__)]
