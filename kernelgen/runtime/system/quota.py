"""The CPU quota of a C program's control groups.

The client's `system.cpu_quota` needs it before there is any code, and reads the same files in Python.
"""

from collections.abc import Iterator

from kernelgen.hardware.dtypes import POINTER, S64, U8
from kernelgen.lang import Function, Module, Value, View, ceil_div, minimum, select, store
from kernelgen.lang.system import text
from kernelgen.runtime.structs import WORD, is_null
from kernelgen.runtime.system.libc import libc
from kernelgen_client.contract import linux

_TEXT_BYTES = 4096  # of a path or a line


def define_quota(module: Module, most: int) -> Function:
    """`cpus quota()`: the tightest limit of the process's groups and their ancestors, rounded up, or else `most`."""
    limit_under = _define_limit_under(module, most)
    f = module.function("cpu_quota", [], S64)
    cpus = f.var(most)
    controllers, path, top, point = (f.stack(_TEXT_BYTES) for _ in range(4))
    for line in _lines(f, linux.OWN_GROUPS):
        version = f.var(0)
        for _ in f.when(libc(f, "sscanf", line, "%*[^:]::%[^\n]", path).eq(1)):
            version.value = 2
        for _ in f.when(libc(f, "sscanf", line, "%*[^:]:%[^:]:%[^\n]", controllers, path).eq(2)):
            for _ in f.when(_contains(_formatted(f, ",%s,", controllers), ",cpu,")):
                version.value = 1
        for _ in f.when(version.value > 0):
            group = _formatted(f, "%s/", path)
            for usual in linux.USUAL_GROUP_MOUNTS:
                limit = f.call(limit_under, text(f, b"/"), text(f, usual.encode()), group, version.value)
                cpus.value = minimum(cpus.value, limit)
            for mount in _lines(f, linux.OWN_MOUNTS):
                for _ in f.when(_contains(mount, linux.GROUP_MOUNT_MARK)):
                    for _ in f.when(libc(f, "sscanf", mount, "%*s %*s %*s %s %s", top, point).eq(2)):
                        cpus.value = minimum(cpus.value, f.call(limit_under, top, point, group, version.value))
    f.ret(cpus.value)
    return f


def _define_limit_under(module: Module, most: int) -> Function:
    """`cpus limit_under(top, point, path, version)`, in a mount of the group `top`. The path ends with a slash."""
    f = module.function("limit_under", [POINTER, POINTER, POINTER, S64], S64)
    top, point, path, version = f.args
    prefix = _formatted(f, "%s/", top)
    length = libc(f, "strlen", prefix)
    below = path + select(libc(f, "strncmp", path, prefix, length).eq(0), length, 0)
    folder = _formatted(f, "%s/%s", point, below)
    shortest = libc(f, "strlen", point)
    numbers = View(f.stack(2 * WORD), S64)
    cpus = f.var(most)
    for leave_if in f.repeat():
        slash = libc(f, "strrchr", folder + shortest, ord("/"))
        leave_if(is_null(slash))
        store(slash, f.const(0, U8))
        numbers.store(f.const(0, S64, 2))
        for case in f.switch(version, linux.QUOTA_FILES):
            for first, name in enumerate(linux.QUOTA_FILES[case]):
                places = [numbers.at(index).pointer for index in range(first, 2)]
                for line in _lines(f, _formatted(f, f"%s/{name}", folder)):
                    libc(f, "sscanf", line, "%ld" * len(places), *places)
        quota, period = numbers.get(0), numbers.get(1)
        for _ in f.when((quota > 0) & (period > 0)):
            cpus.value = minimum(cpus.value, ceil_div(quota, period))
    f.ret(cpus.value)
    return f


def _lines(f: Function, path: str | Value) -> Iterator[Value]:
    """A loop over a file's lines, which has no turn if the file cannot be opened."""
    file = libc(f, "fopen", path, "re")
    line = f.stack(_TEXT_BYTES)
    for _ in f.when(~is_null(file)):
        for _ in f.repeat(lambda: ~is_null(libc(f, "fgets", line, _TEXT_BYTES, file))):
            yield line
        libc(f, "fclose", file)


def _contains(string: Value, part: str) -> Value:
    return ~is_null(libc(string.f, "strstr", string, part))


def _formatted(f: Function, pattern: str, *strings: Value) -> Value:
    result = f.stack(_TEXT_BYTES)
    libc(f, "snprintf", result, _TEXT_BYTES, pattern, *strings)
    return result
