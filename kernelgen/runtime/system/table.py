"""What the runtime and the walker ask of the system, through the table of functions that their host hands over."""

from kernelgen.hardware.dtypes import POINTER, S32, S64, DType
from kernelgen.lang import Numeric, Value, View, load, store
from kernelgen.runtime.structs import WORD, Struct, null
from kernelgen_client.contract import linux

# The functions, and what each returns. A stored model's walker finds five of them by their places, which therefore
# never change: aligned_alloc, madvise, free, clock_gettime, and syscall for getrandom.
LIBC: dict[str, DType | None] = {
    "aligned_alloc": POINTER, "clock_gettime": None, "free": None, "madvise": None, "pthread_create": S32,
    "pthread_detach": None, "pthread_getspecific": POINTER, "pthread_setspecific": S32, "pthread_sigmask": None,
    "sched_yield": None, "sigfillset": None, "syscall": S64,
}  # fmt: skip
CPU_SET_BYTES = 128  # for 1,024 CPUs. Linux refuses it on a larger machine, and the set then reads as empty
MADV_HUGEPAGE = 14
_CLOCK_MONOTONIC, _CLOCK_MONOTONIC_COARSE = 1, 6
_GRND_NONBLOCK = 1
_FUTEX_WAIT_BITSET, _FUTEX_WAKE_BITSET = 128 + 9, 128 + 10  # private to the process
_SIG_SETMASK = 2
_SIGNAL_SET_BYTES = 128


class SystemTable(Struct):
    fields = ("scratch_key", *LIBC)

    def _call(self, name: str, *args: Numeric) -> Value:
        return self.f.call_pointer(self.pointer(name), LIBC[name], *args)

    def _system_call(self, name: str, *args: Numeric) -> Value:
        return self._call("syscall", linux.SYSTEM_CALLS[self.f.target.arch][name], *args)

    # Memory

    def allocate(self, alignment: Value, size: Value) -> Value:
        """Gives null if there is no memory. The size is a multiple of the alignment."""
        return self._call("aligned_alloc", alignment, size)

    def free(self, memory: Value) -> None:
        self._call("free", memory)

    def prefer_huge_pages(self, memory: Value, size: Value) -> None:
        self._call("madvise", memory, size, MADV_HUGEPAGE)

    def kept_scratch(self) -> Value:
        """The memory that this thread keeps between calls, or null. It is freed when the thread ends."""
        return self._call("pthread_getspecific", self["scratch_key"])

    def keep_scratch(self, memory: Value) -> Value:
        """Gives false if the system refuses."""
        return self._call("pthread_setspecific", self["scratch_key"], memory).eq(0)

    # Time and randomness

    def nanoseconds(self) -> Value:
        """A clock that never goes back."""
        return self._clock(_CLOCK_MONOTONIC)

    def coarse_nanoseconds(self) -> Value:
        """The same clock, to within a few milliseconds. Reading it never needs a system call."""
        return self._clock(_CLOCK_MONOTONIC_COARSE)

    def _clock(self, number: int) -> Value:
        time = self.f.stack(2 * WORD)
        self._call("clock_gettime", number, time)
        return in_nanoseconds(time)

    def random_word(self) -> Value:
        """64 random bits. The clock is mixed in, so that they still vary where a sandbox forbids the call."""
        word = self.f.stack(WORD)
        store(word, self.f.const(0))
        self._system_call("getrandom", word, WORD, _GRND_NONBLOCK)
        return load(word, S64) ^ self.nanoseconds()

    # Threads

    def start_thread(self, handle: Value, body: Value, argument: Value) -> Value:
        """Writes the new thread's handle to that address, or gives false.

        Signals belong to the program's own threads. The new one takes only those of its own faults, which would kill
        the process if they were blocked.
        """
        blocked = self.f.stack(_SIGNAL_SET_BYTES)
        before = self.f.stack(_SIGNAL_SET_BYTES)
        faults = sum(1 << (number - 1) for number in (linux.SIGBUS, linux.SIGSEGV))
        self._call("sigfillset", blocked)
        store(blocked, load(blocked, S64) & ~faults)
        self._call("pthread_sigmask", _SIG_SETMASK, blocked, before)
        error = self._call("pthread_create", handle, null(self.f), body, argument)
        self._call("pthread_sigmask", _SIG_SETMASK, before, null(self.f))
        return error.eq(0)

    def detach(self, thread: Value) -> None:
        """Says that nobody will wait for this thread to end."""
        self._call("pthread_detach", thread)

    def give_way(self) -> None:
        self._call("sched_yield")

    def sleep(self, word: Value, expected: Value, bits: Value) -> None:
        """If the 32 bits at `word` are as expected, sleeps until `wake` names one of these bits. It may end sooner."""
        self._system_call("futex", word, _FUTEX_WAIT_BITSET, expected.to(S64), 0, 0, bits.to(S64))

    def wake(self, word: Value, bits: Value) -> None:
        self._system_call("futex", word, _FUTEX_WAKE_BITSET, 2**31 - 1, 0, 0, bits.to(S64))

    def own_cpus(self) -> View:
        """The set of CPUs that this thread may run on, with a bit for each."""
        return self._cpus_of(self.f.const(0))

    def main_threads_cpus(self) -> View:
        return self._cpus_of(self._system_call("getpid"))

    def _cpus_of(self, thread: Value) -> View:
        cpus = View(self.f.stack(CPU_SET_BYTES), S64)
        cpus.store(self.f.const(0, S64, CPU_SET_BYTES // WORD))
        self._system_call("sched_getaffinity", thread, CPU_SET_BYTES, cpus.pointer)
        return cpus

    def move_to(self, cpus: Value) -> None:
        """Confines this thread to the set of CPUs at that address."""
        self._system_call("sched_setaffinity", 0, CPU_SET_BYTES, cpus)


def in_nanoseconds(timespec: Value) -> Value:
    return load(timespec, S64) * 1_000_000_000 + load(timespec + WORD, S64)
