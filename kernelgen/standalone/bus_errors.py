"""Surviving the truncation of the mapped weights.

Linux answers a read past the file's new end with SIGBUS. The handler here puts zeros in place of the whole mapping, so
that the call ends, and finds afterwards that the file's header is gone. Any other SIGBUS goes where it went before.
"""

from collections.abc import Iterator

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import Function, Module, Value, atomic_store, compare_exchange, load, store
from kernelgen.lang.system import variable
from kernelgen.runtime import system
from kernelgen.runtime.layout import Record, is_null
from kernelgen.standalone.records import MAP_PRIVATE, PROT_READ, Mapping, libc

_SA_SIGINFO, _SA_ONSTACK, _SIG_IGN = 4, 0x08000000, 1
_MAP_FIXED_ANONYMOUS = 0x30
# Offsets in `siginfo_t`. The code is positive for a fault, as opposed to a signal that was sent.
_CODE, _ADDRESS = 8, 16


class Action(Record):
    """`struct sigaction`."""

    fields = ("handler", *(f"mask{word}" for word in range(16)), "flags", "restorer")


class Guard(Record):
    """The object's static memory: the action that its handler replaced, and a list of its mappings."""

    fields = (*Action.fields, "lock", "is_installed", "first")


class BusErrors:
    """Defines `guard(mapping)` and `release(mapping)`, for mappings of that size."""

    def __init__(self, module: Module, size: int) -> None:
        self._module, self._size = module, size
        self._guard = module.function("static_guard", [], POINTER)
        self._guard.ret(variable(self._guard, "guard", Guard.size()))
        self._handle = self._define_handle()
        self.guard, self.release = self._define_guard(), self._define_release()

    def _locked(self, f: Function) -> Iterator[Guard]:
        """The handler may take the lock, because no thread reads a mapping while it holds that."""
        guard = Guard(f.call(self._guard))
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
                    start = Mapping(load(link, POINTER))["address"]
                    offset = load(cause + _ADDRESS, S64) - start
                    for _ in f.when((offset >= 0) & (offset < self._size)):
                        flags = MAP_PRIVATE | _MAP_FIXED_ANONYMOUS
                        zeros = libc(f, "mmap", start, self._size, PROT_READ, flags, -1, 0)
                        is_handled.value = zeros.to(S64).eq(start)
        previous = Action(f.call(self._guard))
        for _ in f.when(~is_handled.value):
            for is_function in f.branch(previous["handler"] > _SIG_IGN):
                if is_function:
                    f.call_pointer(previous.pointer("handler"), None, *f.args)
                else:
                    libc(f, "sigaction", signal, previous.base, system.null(f))
                    libc(f, "raise", signal)
        return f

    def _define_guard(self) -> Function:
        f = self._module.function("guard_mapping", [POINTER])
        mapping, action = Mapping(f.args[0]), Action(f.stack(Action.size()))
        for field in Action.fields:
            action[field] = 0
        action["handler"], action["flags"] = f.address(self._handle), _SA_SIGINFO | _SA_ONSTACK
        for guard in self._locked(f):
            mapping["next"], guard["first"] = guard["first"], mapping.base
            for _ in f.when(~guard.flag("is_installed")):
                libc(f, "sigaction", system.SIGBUS, action.base, guard.base)
                guard["is_installed"] = 1
        return f

    def _define_release(self) -> Function:
        """The handler leaves with the last mapping, since its library may be closed next. It stays if a later handler
        has replaced it, as that one may pass signals on to it."""
        f = self._module.function("release_mapping", [POINTER])
        mapping, current = Mapping(f.args[0]), Action(f.stack(Action.size()))
        for guard in self._locked(f):
            own = f.var(system.null(f))
            for link in _links(guard):
                for _ in f.when(load(link, S64).eq(mapping.base.to(S64))):
                    own.value = link
            store(own.value, mapping["next"])
            libc(f, "sigaction", system.SIGBUS, system.null(f), current.base)
            for _ in f.when(~guard.flag("first") & current["handler"].eq(f.address(self._handle).to(S64))):
                libc(f, "sigaction", system.SIGBUS, guard.base, system.null(f))
                guard["is_installed"] = 0
        return f


def _links(guard: Guard) -> Iterator[Value]:
    """A loop over the addresses of the words that point to the mappings."""
    link = guard.f.var(guard.address("first"))
    for _ in guard.f.repeat(lambda: ~is_null(load(link.value, POINTER))):
        yield link.value
        link.value = Mapping(load(link.value, POINTER)).address("next")
