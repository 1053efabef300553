"""The memory and the threads of a C program's object."""

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Int, Value, load, select, store
from kernelgen.lang.system import external, text
from kernelgen.runtime.structs import WORD, is_null, null
from kernelgen.runtime.system.libc import MAP_ANONYMOUS, MAP_PRIVATE, O_CLOEXEC, PROT_READ, PROT_WRITE, libc
from kernelgen.runtime.system.table import LIBC, SystemTable
from kernelgen_client.contract import linux

_RLIMIT_DATA, _RLIMIT_AS, _RLIM_INFINITY = 2, 9, -1
_SC_PAGESIZE, _SC_PHYS_PAGES = 30, 85


def fill_table(table: SystemTable) -> None:
    """Scratch is not kept for each thread here, but in the word whose address is the table's `scratch_key`."""
    module = table.f.module
    get = module.function("get_scratch", [POINTER], POINTER)
    get.ret(load(get.args[0], POINTER))
    put = module.function("set_scratch", [POINTER, POINTER], S32)
    store(*put.args)
    put.ret(0)
    own = {"pthread_getspecific": get, "pthread_setspecific": put}
    for name in LIBC:
        table[name] = table.f.address(own[name]) if name in own else external(table.f, name)


def allocate_zeros(f: Function, alignment: int, size: int) -> Value:
    """Gives null if there is no memory."""
    size += -size % alignment
    memory = libc(f, "aligned_alloc", alignment, size)
    for _ in f.when(~is_null(memory)):
        clear(memory, size)
    return memory


def allocate(alignment: int, size: Value) -> Value:
    """Gives null if there is no memory. The size is a multiple of the alignment."""
    return libc(size.f, "aligned_alloc", alignment, size)


def clear(memory: Value, size: int) -> None:
    libc(memory.f, "memset", memory, memory.f.const(0, S32), size)


def copy(dst: Value, src: Value, size: Int) -> None:
    libc(dst.f, "memcpy", dst, src, size)


def reservable_bytes(f: Function) -> Value:
    """The most address space that is worth reserving at once. It is 0 where unused address space counts as memory."""
    words = f.stack(2 * WORD)
    store(words, f.const(0))
    descriptor = libc(f, "open", linux.OVERCOMMIT, O_CLOEXEC)
    for _ in f.when(descriptor >= 0):
        libc(f, "read", descriptor, words, 1)
        libc(f, "close", descriptor)
    is_free = load(words, S64).ne(ord(linux.STRICT_OVERCOMMIT))
    for kind in (_RLIMIT_AS, _RLIMIT_DATA):
        libc(f, "getrlimit", kind, words)
        is_free &= load(words, S64).eq(_RLIM_INFINITY)
    return select(is_free, libc(f, "sysconf", _SC_PHYS_PAGES) * libc(f, "sysconf", _SC_PAGESIZE), 0)


def reserve(size: Value) -> Value:
    """Address space of which only the small pages that are written take memory, or null."""
    f = size.f
    flags = MAP_PRIVATE | MAP_ANONYMOUS | linux.MAP_NORESERVE
    address = libc(f, "mmap", null(f), size, PROT_READ | PROT_WRITE, flags, -1, 0)
    libc(f, "madvise", address, size, linux.MADV_NOHUGEPAGE)
    return select(address.to(S64).eq(-1), 0, address.to(S64)).to(POINTER)


def release(memory: Value, size: Value) -> None:
    """Ends a reservation. Null is allowed."""
    for _ in memory.f.when(~is_null(memory)):
        libc(memory.f, "munmap", memory, size)


def free(memory: Value) -> None:
    libc(memory.f, "free", memory)


def is_text(string: Value, expected: str) -> Value:
    return libc(string.f, "strcmp", string, expected).eq(0)


def begins_with(memory: Value, expected: bytes) -> Value:
    return libc(memory.f, "memcmp", memory, text(memory.f, expected), len(expected)).eq(0)


def process_id(f: Function) -> Value:
    return libc(f, "getpid").to(S64)


def join(thread: Value) -> None:
    libc(thread.f, "pthread_join", thread, null(thread.f))
