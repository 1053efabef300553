"""What the pool needs of the CPU and of Linux: waiting, the floating-point mode, scratch memory."""

from collections.abc import Callable

from kernelgen.hardware.dtypes import POINTER, S32, S64
from kernelgen.lang import CACHE_LINE, Function, Numeric, Value, load, round_up, select, store
from kernelgen.runtime.layout import WORD, State, is_null

YIELD_AFTER_NS = 50_000
KEPT_SCRATCH = 32 << 20
_SPINS_A_LOOK = 64  # between readings of the clock
_HUGE_PAGE, _HUGE_FROM = 2 << 20, 256 << 10
_CLOCK_MONOTONIC, MADV_HUGEPAGE = 1, 14
_SYSTEM_CALLS = {  # their numbers on x86-64 and on AArch64
    "futex": (202, 98),
    "getpid": (39, 172),
    "getrandom": (318, 278),
    "sched_getaffinity": (204, 123),
    "sched_setaffinity": (203, 122),
}
_GRND_NONBLOCK = 1
FUTEX_WAIT_BITSET, FUTEX_WAKE_BITSET = 128 + 9, 128 + 10  # private to the process
SIGBUS, SIGSEGV = 7, 11
_MXCSR_FLAGS = 0x3F


def spin_until(state: State, ready: Callable[[], Value], patience_ns: int | None = None) -> None:
    """Wait without sleeping, for at most `patience_ns`. A long wait gives way to other threads that want the core."""
    f = state.f
    spins, start = f.var(0), f.var(0)
    for leave_if in f.repeat(lambda: ~ready()):
        _pause(f)
        spins.value += 1
        for _ in f.when((spins.value % _SPINS_A_LOOK).eq(0)):
            now = nanoseconds(state)
            start.value = select(spins.value.eq(_SPINS_A_LOOK), now, start.value)
            if patience_ns is not None:
                leave_if(now - start.value > patience_ns)
            for _ in f.when(now - start.value > YIELD_AFTER_NS):
                state.call("sched_yield")


def _pause(f: Function) -> None:
    if f.target.arch == "x86_64":
        f.intrinsic("llvm.x86.sse2.pause", None, 1)
    else:  # Arm's own `yield` does nothing on most cores
        f.intrinsic("llvm.aarch64.isb", None, 1, f.const(15, S32))


def nanoseconds(state: State) -> Value:
    time = state.f.stack(2 * WORD)
    state.call("clock_gettime", _CLOCK_MONOTONIC, time)
    return in_nanoseconds(time)


def in_nanoseconds(timespec: Value) -> Value:
    return load(timespec, S64) * 1_000_000_000 + load(timespec + WORD, S64)


def system_call(state: State, name: str, *args: Numeric) -> Value:
    """By number, since every client hands over `syscall`. Gives -1 for a failure."""
    number = _SYSTEM_CALLS[name][state.f.target.arch == "aarch64"]
    return state.f.call_pointer(state.pointer("syscall"), S64, number, *args)


def random_word(state: State) -> Value:
    """64 bits from Linux. The clock is mixed in, so that they still vary where a sandbox forbids the call."""
    word = state.f.stack(WORD)
    store(word, state.f.const(0))
    system_call(state, "getrandom", word, WORD, _GRND_NONBLOCK)
    return load(word, S64) ^ nanoseconds(state)


def futex(state: State, word: Value, operation: int, value: Value | int, bits: Value) -> None:
    system_call(state, "futex", word, operation, state.f.value(value).to(S64), 0, 0, bits)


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
            store(word := f.stack(4), mode.to(S32))
            f.intrinsic("llvm.x86.sse.ldmxcsr", None, 1, word)
        else:
            f.intrinsic("llvm.aarch64.set.fpcr", None, 1, mode)


# A scratch buffer is null, or one cache line that holds its capacity and then that many bytes.


def capacity(buffer: Value) -> Value:
    size = buffer.f.var(0)
    for _ in buffer.f.when(~is_null(buffer)):
        size.value = load(buffer, S64)
    return size.value


def contents(buffer: Value) -> Value:
    return buffer + CACHE_LINE


def buffer_around(memory: Value) -> Value:
    """What `contents` turns back into `memory`. It has no capacity to read."""
    return memory - CACHE_LINE


def allocate(state: State, size: Value) -> Value:
    """A buffer, or null. A large one is on huge pages, where its lines spread evenly over the sets of the L2 cache."""
    f, is_huge = state.f, size >= _HUGE_FROM
    alignment = select(is_huge, _HUGE_PAGE, 2 * CACHE_LINE)
    total = f.value(round_up(size + CACHE_LINE, alignment))
    buffer = state.call("aligned_alloc", alignment, total)
    for _ in f.when(~is_null(buffer)):
        for _ in f.when(is_huge):
            state.call("madvise", buffer, total, MADV_HUGEPAGE)
        store(buffer, total - CACHE_LINE)
    return buffer


def thread_scratch(state: State, size: Value) -> Value:
    """The calling thread's own buffer, grown to that size. Null for no bytes, and for want of memory."""
    f, key = state.f, state["scratch_key"]
    buffer = f.var(null(f))
    for _ in f.when(size > 0):
        kept = buffer.value = state.call("pthread_getspecific", key)
        for _ in f.when(capacity(kept) < size):
            fresh = buffer.value = allocate(state, size)
            for _ in f.when(~is_null(fresh)):
                refused = state.call("pthread_setspecific", key, fresh).ne(0)
                state.call("free", select(refused, fresh, kept))
                buffer.value = select(refused, null(f), fresh)
    return buffer.value


def release_scratch(state: State, buffer: Value, size: Value) -> None:
    """After a call. A thread keeps its buffer unless that is very large."""
    for _ in state.f.when((size > KEPT_SCRATCH) & ~is_null(buffer)):
        state.call("pthread_setspecific", state["scratch_key"], null(state.f))
        state.call("free", buffer)


def null(f: Function) -> Value:
    return f.const(0, POINTER)
