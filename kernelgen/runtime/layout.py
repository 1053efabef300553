"""The runtime's records: arrays of 64-bit words with names. The client fills its share from the manifest's lists."""

from typing import Any, ClassVar, Self

from kernelgen.dtypes import F64, POINTER, S32, S64, DType
from kernelgen.lang import Int, Operand, Value, load, store

WORD = 8
MAX_THREADS, MAX_ARGUMENTS, MAX_SLOTS = 512, 64, 256
APART = 128  # bytes between words that different threads write: cores fetch cache lines in pairs

# The functions that the client hands over, and what each returns.
LIBC: dict[str, DType | None] = {
    "aligned_alloc": POINTER, "clock_gettime": None, "free": None, "madvise": None, "pthread_create": S32,
    "pthread_detach": None, "pthread_getspecific": POINTER, "pthread_setspecific": S32, "pthread_sigmask": None,
    "sched_yield": None, "sigfillset": None, "syscall": None,
}  # fmt: skip
PYTHON: dict[str, DType | None] = {
    "PyEval_RestoreThread": None, "PyEval_SaveThread": POINTER, "PyFloat_AsDouble": F64,
    "PyLong_AsLongLongAndOverflow": S64, "PyObject_Vectorcall": POINTER, "PyTuple_New": POINTER,
    "PyTuple_SetItem": None, "PyUnicode_Compare": S32, "Py_DecRef": None, "Py_IncRef": None,
}  # fmt: skip


class Record:
    fields: ClassVar[tuple[str, ...]]

    def __init__(self, base: Value) -> None:
        self.base, self.f = base, base.f

    @classmethod
    def size(cls) -> int:
        return WORD * len(cls.fields)

    def neighbour(self, index: Int) -> Self:
        """In an array of records, the one that many further on."""
        return type(self)(self.base + index * self.size())

    def address(self, field: str) -> Value:
        return self.base + WORD * self.fields.index(field)

    def __getitem__(self, field: str) -> Value:
        return load(self.address(field), S64)

    def __setitem__(self, field: str, value: Operand) -> None:
        store(self.address(field), self.f.value(value))

    def pointer(self, field: str) -> Value:
        return load(self.address(field), POINTER)

    def flag(self, field: str) -> Value:
        return self[field].ne(0)


class State(Record):
    """One for the process. `pool` points to POOL_BYTES that start as zeros, and are zeroed again after a fork."""

    fields = ("threads", "pool", "scratch_key", *LIBC, *PYTHON)

    def call(self, name: str, *args: Operand) -> Value:
        return self.f.call_pointer(self.pointer(name), (LIBC | PYTHON)[name], *args)


class Kernel(Record):
    """A kernel's entries, and null or the `Team` that runs it in place of the pool."""

    fields = ("plan", "tasks", "run", "call", "team")


class Team(Record):
    """An OpenMP runtime's functions, under GNU's names, which LLVM's and Intel's export too. Zeroed after a fork."""

    fields = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


class Plan(Record):
    fields = ("phases", "shared_bytes", "thread_bytes", "work")


class Call(Record):
    """A kernel with some arguments bound."""

    fields = (
        "state",
        "kernel",
        "fallback",  # the Python function that takes the calls that the entry does not
        "block",  # the argument block so far; a size that is not yet known is negative
        "slots",
        "parameters",  # first the positional ones, then the other free ones, then the bound ones
        "positional",
        "free",
        "known",
        "pairs",  # the parameters that must not overlap
        "pair_count",
        "outputs",  # indices of parameters, in the order of the result
        "output_count",
        "array_type",
        "float_type",
        "int_type",
        "tuple_items",  # where a tuple's items start
        "PyArray_Empty",
    )


class Parameter(Record):
    fields = (
        "name",
        "dtype",
        "scalar_type",
        "is_f32",
        "is_s32",
        "item_shift",  # log2 of an element's bytes
        "ndim",
        "shape",  # each a size, or the complement of a runtime size's slot
        "slot",
        "strided",
        "written",
        "optional",
        "object",  # of a bound parameter: the argument, and the bytes that it spans
        "low",
        "high",
    )


class Pair(Record):
    fields = ("first", "second", "may_alias")


class Seat(Record):
    """A thread's place in the pool. Its first cache line is all that a thread needs to run a part of a phase."""

    fields = ("range", "run", "block", "phase", "shared", "tasks", "grain", "float_mode", "scratch", "state", "index")

    @classmethod
    def size(cls) -> int:
        return APART


class Pool(Record):
    """The seats follow these words, each of which has its cache lines to itself."""

    fields = ("lock", "workers", "sleepers", "done", "counted", "passed_over")

    def address(self, field: str) -> Value:
        return self.base + APART * self.fields.index(field)

    def seat(self, index: Int) -> Seat:
        return Seat(self.base + APART * len(self.fields)).neighbour(index)


POOL_BYTES = APART * (len(Pool.fields) + MAX_THREADS)


def describe() -> dict[str, Any]:
    """The `layout` in the runtime's manifest."""
    return {
        "records": {record.__name__: list(record.fields) for record in (State, Kernel, Team, Call, Parameter, Pair)},
        "libc": list(LIBC),
        "python": list(PYTHON),
        "pool_bytes": POOL_BYTES,
        "max_threads": MAX_THREADS,
        "max_arguments": MAX_ARGUMENTS,
        "max_slots": MAX_SLOTS,
    }


def is_null(pointer: Value) -> Value:
    return pointer.to(S64).eq(0)
