"""The compiled file, of which a C program uses only the packed weights.

The object knows where each buffer lies, and its checksum. It checks them as it loads, and again whenever the file may
have changed.
"""

from collections.abc import Sequence

from kernelgen.hardware.dtypes import POINTER, S32, S64, U64
from kernelgen.lang import Function, Module, Value, View, atomic_load, atomic_store, load, select, store
from kernelgen.lang.system import text
from kernelgen.runtime import system
from kernelgen.runtime.checksum import define_checksum
from kernelgen.runtime.layout import WORD, is_null
from kernelgen.standalone.bus_errors import BusErrors
from kernelgen.standalone.records import (
    MAP_PRIVATE,
    PROT_READ,
    Code,
    File,
    Mapping,
    Model,
    Status,
    fail_if,
    libc,
    zeroed,
)

OVERWRITTEN = -(2**63)  # in place of a time
_READ_ONLY_NO_WAIT_CLOSE_ON_EXEC = 0o4000 | 0o2000000
_STAT_BYTES, _SIZE, _MTIME, _CTIME = 144, 48, 88, 104  # the offsets in `struct stat` are the same on both architectures
_CLOCK_REALTIME = 0
_TICK_NS = 20_000_000  # twice the longest tick of the clock from which Linux takes a file's times


class Weights:
    """Defines `unmap(mapping)`, `status check(memory, code)` for the number of a target's code, and `written(model)`.

    The last gives the file's mtime, 0 for weights that are no file, or OVERWRITTEN.
    """

    def __init__(self, module: Module, codes: Sequence[Code], file: File) -> None:
        self._module, self._codes, self._file = module, codes, file
        self._bus_errors = BusErrors(module, file.size)
        self.unmap, self.check = self._define_unmap(), self._define_check()
        self.written = self._define_written()

    def map(self, path: Value) -> Mapping:
        """Or else the function fails. All processes share the page cache's copy."""
        f, size = path.f, self._file.size
        mapping = Mapping(zeroed(f, Mapping.size()))
        mapping["descriptor"] = libc(f, "open", path, _READ_ONLY_NO_WAIT_CLOSE_ON_EXEC).to(S64)
        _give_up_if(mapping["descriptor"] < 0, mapping)
        mapping["address"] = libc(f, "mmap", system.null(f), size, PROT_READ, MAP_PRIVATE, mapping["descriptor"], 0)
        _give_up_if(mapping["address"].eq(-1), mapping)
        found, mapping["mtime"], mapping["ctime"] = _size_and_times(mapping)
        f.call(self._bus_errors.guard, mapping.base)
        for _ in f.when(found.ne(size)):
            f.call(self.unmap, mapping.base)
            f.ret(int(Status.WRONG_WEIGHTS))
        libc(f, "madvise", mapping["address"], size, system.MADV_HUGEPAGE)
        return mapping

    def is_other_file(self, memory: Value, size: Value) -> Value:
        """Whether the size or the header differs."""
        f, header = memory.f, self._file.header
        differs = f.var(size.ne(self._file.size))
        for _ in f.when(~differs.value):
            differs.value = libc(f, "memcmp", memory, text(f, header), len(header)).ne(0)
        return differs.value

    def _define_unmap(self) -> Function:
        f = self._module.function("unmap", [POINTER])
        mapping = Mapping(f.args[0])
        f.call(self._bus_errors.release, mapping.base)
        libc(f, "munmap", mapping["address"], self._file.size)
        libc(f, "close", mapping["descriptor"])
        libc(f, "free", mapping.base)
        return f

    def _define_check(self) -> Function:
        checksum = define_checksum(self._module, "checksum", export=False)
        f = self._module.function("check_weights", [POINTER, S64], S32)
        for number in f.switch(f.args[1], range(len(self._codes))):
            buffers = sorted(set(self._codes[number].buffers))
            table = View(f.table([word for buffer in buffers for word in buffer], U64), U64, (3, 1))
            for row in f.loop(len(buffers)):
                offset, size, expected = (table.get(row, column) for column in range(3))
                fail_if(f.call(checksum, f.args[0] + offset, size.to(S64)).ne(expected), Status.WRONG_WEIGHTS)
        f.ret(0)
        return f

    def _define_written(self) -> Function:
        """Renaming, `chmod` and `touch` change a file's times too, so the bytes decide."""
        f = self._module.function("written", [POINTER], S64)
        model = Model(f.args[0])
        mapping = Mapping(model.pointer("mapping"))
        for _ in f.when(is_null(mapping.base)):
            f.ret(0)
        size, mtime, ctime = _size_and_times(mapping)
        for _ in f.when(self.is_other_file(model.pointer("weights"), size)):
            f.ret(OVERWRITTEN)
        sound_mtime, sound_ctime = (atomic_load(mapping.address(field), S64) for field in ("mtime", "ctime"))
        for _ in f.when(mtime.ne(sound_mtime) | ctime.ne(sound_ctime)):
            for _ in f.when(f.call(self.check, model.pointer("weights"), model["code"]).ne(0)):
                f.ret(OVERWRITTEN)
            atomic_store(mapping.address("mtime"), mtime)
            atomic_store(mapping.address("ctime"), ctime)
        f.ret(mtime)
        return f


def _size_and_times(mapping: Mapping) -> tuple[Value, Value, Value]:
    """The file's size, which is -1 if `fstat` fails, and its mtime and ctime in nanoseconds.

    A write may leave a recent ctime as it is. The present time then takes its place, so that it equals no later one.
    """
    f = mapping.f
    status, clock = f.stack(_STAT_BYTES), f.stack(2 * WORD)
    libc(f, "memset", status, -1, _STAT_BYTES)
    libc(f, "fstat", mapping["descriptor"], status)
    mtime, ctime = (system.in_nanoseconds(status + offset) for offset in (_MTIME, _CTIME))
    libc(f, "clock_gettime", _CLOCK_REALTIME, clock)
    now = system.in_nanoseconds(clock)
    is_recent = (ctime > now - _TICK_NS) & (ctime < now + _TICK_NS)
    return load(status + _SIZE, S64), mtime, select(is_recent, now, ctime)


def _give_up_if(has_failed: Value, mapping: Mapping) -> None:
    """Frees a mapping that has no memory yet, and fails with the `errno` that the failure left."""
    f = mapping.f
    for _ in f.when(has_failed):
        errno = libc(f, "__errno_location")
        cause = load(errno, S32)
        libc(f, "close", mapping["descriptor"])
        libc(f, "free", mapping.base)
        store(errno, cause)
        f.ret(int(Status.CANNOT_READ))
