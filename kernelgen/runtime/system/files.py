"""A file that a C program's object maps, read-only, so that all processes share the page cache's copy."""

from typing import NamedTuple

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Module, Value, load, select, store
from kernelgen.runtime.structs import WORD, Struct, null
from kernelgen.runtime.system.bus_errors import BusErrors, GuardedPages
from kernelgen.runtime.system.libc import MAP_PRIVATE, O_CLOEXEC, PROT_READ, libc
from kernelgen.runtime.system.table import MADV_HUGEPAGE, in_nanoseconds
from kernelgen_client.contract.linux import FILE_CLOCK_TICK_NS

_O_NONBLOCK = 0o4000
_STAT_BYTES = 144
_SIZE, _MTIME, _CTIME = 48, 88, 104  # offsets in `struct stat`, which are the same on both architectures
_CLOCK_REALTIME = 0


class FileStatus(NamedTuple):
    size: Value  # -1 if the system does not say
    mtime: Value  # in nanoseconds
    ctime: Value


class OpenFile(Struct):
    fields = (*GuardedPages.fields, "descriptor")

    def status(self) -> FileStatus:
        """A write may leave a recent ctime as it is, so the present time takes its place: no later one equals that."""
        f = self.f
        status = f.stack(_STAT_BYTES)
        libc(f, "memset", status, -1, _STAT_BYTES)
        libc(f, "fstat", self["descriptor"], status)
        clock = f.stack(2 * WORD)
        libc(f, "clock_gettime", _CLOCK_REALTIME, clock)
        now = in_nanoseconds(clock)
        ctime = in_nanoseconds(status + _CTIME)
        is_recent = (ctime > now - FILE_CLOCK_TICK_NS) & (ctime < now + FILE_CLOCK_TICK_NS)
        return FileStatus(load(status + _SIZE, S64), in_nanoseconds(status + _MTIME), select(is_recent, now, ctime))


class FileMapper:
    """Defines `error map(file, path)`, which fills an `OpenFile` and gives 0, and `unmap(file)`.

    Where the file is or becomes shorter than `size`, a read past its end turns the whole mapping into zeros.
    """

    def __init__(self, module: Module, size: int) -> None:
        self._module = module
        self._size = size
        self._bus_errors = BusErrors(module, size)
        self.map = self._define_map()
        self.unmap = self._define_unmap()

    def _define_map(self) -> Function:
        f = self._module.function("map_file", [POINTER, POINTER], S32)
        file, path = OpenFile(f.args[0]), f.args[1]
        file["descriptor"] = libc(f, "open", path, _O_NONBLOCK | O_CLOEXEC).to(S64)
        for _ in f.when(file["descriptor"] < 0):
            f.ret(_errno(f))
        file["address"] = libc(f, "mmap", null(f), self._size, PROT_READ, MAP_PRIVATE, file["descriptor"], 0)
        for _ in f.when(file["address"].eq(-1)):
            cause = _errno(f)
            libc(f, "close", file["descriptor"])
            f.ret(cause)
        f.call(self._bus_errors.guard, file.base)
        libc(f, "madvise", file["address"], self._size, MADV_HUGEPAGE)
        f.ret(0)
        return f

    def _define_unmap(self) -> Function:
        f = self._module.function("unmap_file", [POINTER])
        file = OpenFile(f.args[0])
        f.call(self._bus_errors.release, file.base)
        libc(f, "munmap", file["address"], self._size)
        libc(f, "close", file["descriptor"])
        return f


def _errno(f: Function) -> Value:
    return load(libc(f, "__errno_location"), S32)


def set_errno(error: Value) -> None:
    store(libc(error.f, "__errno_location"), error)
