"""The CPU quota of a C program's control groups, read as the client's `thread_count.cpu_quota` reads it."""

from collections.abc import Iterator

from kernelgen.hardware.dtypes import POINTER, S64, U8
from kernelgen.lang import Function, Module, Numeric, Value, View, ceil_div, load, minimum, select, store
from kernelgen.lang.system import text
from kernelgen.runtime.layout import MAX_THREADS, WORD, is_null
from kernelgen.standalone.records import libc

_TEXT_BYTES = 4096  # of a path or a line
_USUAL_MOUNTS = [f"/sys/fs/cgroup/{name}" for name in ("", "cpu", "cpu,cpuacct", "cpuacct,cpu")]


def define_quota(module: Module) -> Function:
    """`cpus quota()`: the tightest limit of the process's groups and their ancestors, rounded up, or MAX_THREADS."""
    limit_under = _define_limit_under(module)
    f = module.function("cpu_quota", [], S64)
    cpus, top, point = f.var(MAX_THREADS), f.stack(_TEXT_BYTES), f.stack(_TEXT_BYTES)
    for line in _lines(f, "/proc/self/cgroup"):
        controllers, path = f.stack(_TEXT_BYTES), f.stack(_TEXT_BYTES)
        is_v2 = _call(f, "sscanf", line, "%*[^:]::%[^\n]", path).eq(1)
        is_v1 = f.var(_call(f, "sscanf", line, "%*[^:]:%[^:]:%[^\n]", controllers, path).eq(2))
        for _ in f.when(is_v1.value):
            is_v1.value = ~is_null(_call(f, "strstr", _formatted(f, ",%s,", controllers), ",cpu,"))
        for _ in f.when(is_v2 | is_v1.value):
            group = _formatted(f, "%s/", path), is_v2.to(S64)
            for usual in _USUAL_MOUNTS:
                cpus.value = minimum(cpus.value, f.call(limit_under, _text(f, "/"), _text(f, usual), *group))
            for mount in _lines(f, "/proc/self/mountinfo"):
                for _ in f.when(~is_null(_call(f, "strstr", mount, " - cgroup"))):
                    for _ in f.when(_call(f, "sscanf", mount, "%*s %*s %*s %s %s", top, point).eq(2)):
                        cpus.value = minimum(cpus.value, f.call(limit_under, top, point, *group))
    f.ret(cpus.value)
    return f


def _define_limit_under(module: Module) -> Function:
    """`cpus limit_under(top, point, path, is_v2)`, in a mount of the group `top`. The path ends with a slash."""
    f = module.function("limit_under", [POINTER, POINTER, POINTER, S64], S64)
    top, point, path, is_v2 = f.args
    length = libc(f, "strlen", prefix := _formatted(f, "%s/", top))
    below = path + select(libc(f, "strncmp", path, prefix, length).eq(0), length, 0)
    folder, cpus = _formatted(f, "%s/%s", point, below), f.var(MAX_THREADS)
    shortest, numbers = libc(f, "strlen", point), View(f.stack(2 * WORD), S64)
    for leave_if in f.repeat():
        slash = libc(f, "strrchr", folder + shortest, ord("/"))
        leave_if(is_null(slash))
        store(slash, f.const(0, U8))
        numbers.store(f.const(0, S64, 2))
        for has_one_file in f.branch(is_v2.ne(0)):
            if has_one_file:
                _scan(folder, "cpu.max", numbers.pointer, numbers.pointer + WORD)
            else:
                _scan(folder, "cpu.cfs_quota_us", numbers.pointer)
                _scan(folder, "cpu.cfs_period_us", numbers.pointer + WORD)
        quota, period = load(numbers.pointer, S64), load(numbers.pointer + WORD, S64)
        for _ in f.when((quota > 0) & (period > 0)):
            cpus.value = minimum(cpus.value, ceil_div(quota, period))
    f.ret(cpus.value)
    return f


def _scan(folder: Value, name: str, *places: Value) -> None:
    """Reads a number from that file into each place, as far as there are any."""
    f = folder.f
    for line in _lines(f, _formatted(f, f"%s/{name}", folder)):
        _call(f, "sscanf", line, "%ld" * len(places), *places)


def _lines(f: Function, path: str | Value) -> Iterator[Value]:
    """A loop over a file's lines, which has no turn if the file cannot be opened."""
    file, line = _call(f, "fopen", path, "re"), f.stack(_TEXT_BYTES)
    for _ in f.when(~is_null(file)):
        for _ in f.repeat(lambda: ~is_null(libc(f, "fgets", line, _TEXT_BYTES, file))):
            yield line
        libc(f, "fclose", file)


def _formatted(f: Function, pattern: str, *texts: Value) -> Value:
    result = f.stack(_TEXT_BYTES)
    _call(f, "snprintf", result, _TEXT_BYTES, pattern, *texts)
    return result


def _text(f: Function, content: str) -> Value:
    return text(f, content.encode())


def _call(f: Function, name: str, *args: str | Numeric) -> Value:
    return libc(f, name, *(_text(f, x) if isinstance(x, str) else x for x in args))
