"""The memory and the threads of a C program's object."""

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Value, load, store
from kernelgen.lang.system import external, text
from kernelgen.runtime.structs import is_null, null
from kernelgen.runtime.system.libc import libc
from kernelgen.runtime.system.table import LIBC, SystemTable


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
        libc(f, "memset", memory, f.const(0, S32), size)
    return memory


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
