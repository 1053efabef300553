"""The C library by name, which only an object for a C program can call."""

from kernelgen.hardware.dtypes import POINTER, S32, S64, DType
from kernelgen.lang import Function, Numeric, Value
from kernelgen.lang.system import external, text
from kernelgen.runtime.system.table import LIBC

_RETURNS: dict[str, DType | None] = LIBC | {
    "__errno_location": POINTER, "close": None, "fclose": None, "fgets": POINTER, "fopen": POINTER, "fstat": None,
    "getpid": S32, "memcmp": S32, "memset": None, "mmap": POINTER, "munmap": None, "open": S32, "pthread_join": None,
    "raise": None, "sigaction": None, "snprintf": None, "sscanf": S32, "strcmp": S32, "strlen": S64, "strncmp": S32,
    "strrchr": POINTER, "strstr": POINTER, "getrlimit": None, "memcpy": None, "read": None, "sysconf": S64,
}  # fmt: skip
PROT_READ, PROT_WRITE = 1, 2
MAP_PRIVATE, MAP_ANONYMOUS = 2, 0x20
O_CLOEXEC = 0o2000000


def libc(f: Function, name: str, *args: Numeric | str) -> Value:
    """A `str` is passed as a constant C string."""
    values = [text(f, x.encode()) if isinstance(x, str) else x for x in args]
    return f.call_pointer(external(f, name), _RETURNS[name], *values)
