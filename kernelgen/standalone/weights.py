"""The compiled file, of which a C program uses only the packed weights. The object knows where each buffer lies."""

from kernelgen.dtypes import S32, S64
from kernelgen.lang import Value, load, store
from kernelgen.lang.system import text
from kernelgen.runtime import system
from kernelgen.standalone.records import File, Status, fail_if, libc

_READ_ONLY_NO_WAIT_CLOSE_ON_EXEC = 0o4000 | 0o2000000
_SEEK_END, _PROT_READ, _MAP_PRIVATE = 2, 1, 2


def mapped(path: Value, file: File) -> Value:
    """Its address, or else the function fails. All processes share the page cache's copy."""
    f = path.f
    descriptor = libc(f, "open", path, f.const(_READ_ONLY_NO_WAIT_CLOSE_ON_EXEC, S32))
    fail_if(descriptor < 0, Status.CANNOT_READ)
    size = libc(f, "lseek", descriptor, 0, f.const(_SEEK_END, S32))
    flags = f.const(_PROT_READ, S32), f.const(_MAP_PRIVATE, S32)
    memory, errno = libc(f, "mmap", system.null(f), file.size, *flags, descriptor, 0), libc(f, "__errno_location")
    cause = load(errno, S32)
    libc(f, "close", descriptor)
    store(errno, cause)
    fail_if(memory.to(S64).eq(-1), Status.CANNOT_READ)
    for _ in f.when(size.ne(file.size)):
        libc(f, "munmap", memory, file.size)
        f.ret(int(Status.WRONG_WEIGHTS))
    libc(f, "madvise", memory, file.size, system.MADV_HUGEPAGE)
    return memory


def check(memory: Value, size: Value, file: File) -> None:
    f = memory.f
    fail_if(size.ne(file.size), Status.WRONG_WEIGHTS)
    fail_if(libc(f, "memcmp", memory, text(f, file.header), len(file.header)).ne(0), Status.WRONG_WEIGHTS)
