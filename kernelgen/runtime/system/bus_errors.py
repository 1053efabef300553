"""Surviving the truncation of a mapped file.

Linux answers a read past the file's new end with SIGBUS. The handler here puts zeros in place of the whole mapping, so
that the call ends, and finds afterwards that the file's header is gone. Any other SIGBUS goes where it went before.
"""

from collections.abc import Iterator

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Module, Value, atomic_store, compare_exchange, load, store
from kernelgen.lang.system import variable
from kernelgen.runtime.structs import Struct, is_null, null
from kernelgen.runtime.system.libc import MAP_PRIVATE, PROT_READ, libc
from kernelgen_client.contract.linux import MAP_FIXED, SA_SIGINFO, SIG_IGN, SIGBUS

_SA_ONSTACK = 0x08000000
_MAP_ANONYMOUS = 0x20
# Offsets in `siginfo_t`. The code is positive for a fault, as opposed to a signal that was sent.
_CODE, _ADDRESS = 8, 16


class GuardedPages(Struct):
    """An item of the list of mappings."""

    fields = ("address", "next")


class _Action(Struct):
    """`struct sigaction`."""

    fields = ("handler", *(f"mask{word}" for word in range(16)), "flags", "restorer")


class _Guard(Struct):
    """The object's static memory: the action that its handler replaced, and the list of its mappings."""

    fields = (*_Action.fields, "lock", "is_installed", "first")


class BusErrors:
    """Defines `guard(pages)` and `release(pages)`, for mappings of that size."""

    def __init__(self, module: Module, size: int) -> None:
        self._module = module
        self._size = size
        self._static = module.function("static_guard", [], POINTER)
        self._static.ret(variable(self._static, "guard", _Guard.size()))
        self._handle = self._define_handle()
        self.guard = self._define_guard()
        self.release = self._define_release()

    def _locked(self, f: Function) -> Iterator[_Guard]:
        """The handler may take the lock, because no thread reads a mapping while it holds that."""
        guard = _Guard(f.call(self._static))
        for _ in f.repeat(lambda: compare_exchange(guard.address("lock"), f.const(0), 1).ne(0)):
            libc(f, "sched_yield")
        yield guard
        atomic_store(guard.address("lock"), f.const(0))

    def _define_handle(self) -> Function:
        f = self._module.function("on_bus_error", [S32, POINTER, POINTER])
        signal, cause, _context = f.args
        is_handled = f.var(False)
        for _ in f.when(load(cause + _CODE, S32) > 0):
            for guard in self._locked(f):
                for link in _links(guard):
                    start = GuardedPages(load(link, POINTER))["address"]
                    offset = load(cause + _ADDRESS, S64) - start
                    for _ in f.when((offset >= 0) & (offset < self._size)):
                        flags = MAP_PRIVATE | MAP_FIXED | _MAP_ANONYMOUS
                        zeros = libc(f, "mmap", start, self._size, PROT_READ, flags, -1, 0)
                        is_handled.value = zeros.to(S64).eq(start)
        previous = _Action(f.call(self._static))
        for _ in f.when(~is_handled.value):
            for is_function in f.branch(previous["handler"] > SIG_IGN):
                if is_function:
                    f.call_pointer(previous.pointer("handler"), None, *f.args)
                else:
                    libc(f, "sigaction", signal, previous.base, null(f))
                    libc(f, "raise", signal)
        return f

    def _define_guard(self) -> Function:
        f = self._module.function("guard_mapping", [POINTER])
        pages = GuardedPages(f.args[0])
        action = _Action.on_stack(f, **dict.fromkeys(_Action.fields, 0))
        action["handler"] = f.address(self._handle)
        action["flags"] = SA_SIGINFO | _SA_ONSTACK
        for guard in self._locked(f):
            pages["next"] = guard["first"]
            guard["first"] = pages.base
            for _ in f.when(~guard.flag("is_installed")):
                libc(f, "sigaction", SIGBUS, action.base, guard.base)
                guard["is_installed"] = 1
        return f

    def _define_release(self) -> Function:
        """The handler leaves with the last mapping, since its library may be closed next. It stays if a later handler
        has replaced it, as that one may pass signals on to it."""
        f = self._module.function("release_mapping", [POINTER])
        pages = GuardedPages(f.args[0])
        current = _Action.on_stack(f)
        for guard in self._locked(f):
            own = f.var(null(f))
            for link in _links(guard):
                for _ in f.when(load(link, S64).eq(pages.base.to(S64))):
                    own.value = link
            store(own.value, pages["next"])
            libc(f, "sigaction", SIGBUS, null(f), current.base)
            for _ in f.when(~guard.flag("first") & current["handler"].eq(f.address(self._handle).to(S64))):
                libc(f, "sigaction", SIGBUS, guard.base, null(f))
                guard["is_installed"] = 0
        return f


def _links(guard: _Guard) -> Iterator[Value]:
    """A loop over the addresses of the words that point to the mappings."""
    link = guard.f.var(guard.address("first"))
    for _ in guard.f.repeat(lambda: ~is_null(load(link.value, POINTER))):
        yield link.value
        link.value = GuardedPages(load(link.value, POINTER)).address("next")
