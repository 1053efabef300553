"""What a thread does with its core: waiting on it, and setting its floating-point mode."""

from collections.abc import Callable

from kernelgen.hardware.dtypes import S32, S64
from kernelgen.lang import Function, Value, load, select, store
from kernelgen.runtime.system.table import SystemTable

_GIVE_WAY_AFTER_NS = 50_000
_SPINS_A_LOOK = 64  # between readings of the clock
_MXCSR_FLAGS = 0x3F


def spin_until(system: SystemTable, ready: Callable[[], Value], patience_ns: int | None = None) -> None:
    """Waits without sleeping, for at most `patience_ns`. A long wait gives way to other threads that want the core."""
    f = system.f
    spins = f.var(0)
    start = f.var(0)
    for leave_if in f.repeat(lambda: ~ready()):
        _pause(f)
        spins.value += 1
        for _ in f.when((spins.value % _SPINS_A_LOOK).eq(0)):
            now = system.nanoseconds()
            start.value = select(spins.value.eq(_SPINS_A_LOOK), now, start.value)
            if patience_ns is not None:
                leave_if(now - start.value > patience_ns)
            for _ in f.when(now - start.value > _GIVE_WAY_AFTER_NS):
                system.give_way()


def _pause(f: Function) -> None:
    if f.target.arch == "x86_64":
        f.intrinsic("llvm.x86.sse2.pause", None, 1)
    else:  # Arm's own `yield` does nothing on most cores
        f.intrinsic("llvm.aarch64.isb", None, 1, f.const(15, S32))


def float_mode(f: Function) -> Value:
    """This thread's rounding and flush-to-zero settings."""
    if f.target.arch != "x86_64":
        return f.intrinsic("llvm.aarch64.get.fpcr", S64, 1)
    word = f.stack(4)
    f.intrinsic("llvm.x86.sse.stmxcsr", None, 1, word)
    return (load(word, S32) & ~_MXCSR_FLAGS).to(S64)


def set_float_mode(mode: Value) -> None:
    f = mode.f
    for _ in f.when(float_mode(f).ne(mode)):
        if f.target.arch == "x86_64":
            word = f.stack(4)
            store(word, mode.to(S32))
            f.intrinsic("llvm.x86.sse.ldmxcsr", None, 1, word)
        else:
            f.intrinsic("llvm.aarch64.set.fpcr", None, 1, mode)
