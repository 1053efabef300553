"""The runtime's records: arrays of 64-bit words with names. The client fills its share from the manifest's lists.

Clients and runtimes of any age meet, so the records that clients fill have versions:

- `fields` is version 1, and never changes. Nor do LIBC and PYTHON, which are part of it.
- A later version appends fields, in `added`. The manifest lists them apart, so a client never sees one that it does not
  know. It fills the versions that both sides know, and writes the last of those into `State.version`.
- The runtime reads an added field through `State.read_added`, which gives 0 if the client did not fill it.
- A record that clients lay out in arrays cannot grow, since its stride would change.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from kernelgen.hardware.dtypes import F64, POINTER, S32, S64, DType
from kernelgen.lang import Int, Numeric, Value, load, store

VERSION = 3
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
    fields: ClassVar[tuple[str, ...]] = ()
    added: ClassVar[Mapping[int, tuple[str, ...]]] = {}  # by version

    def __init__(self, base: Value) -> None:
        self.base, self.f = base, base.f

    @classmethod
    def all_fields(cls) -> tuple[str, ...]:
        return cls.fields + tuple(field for fields in cls.added.values() for field in fields)

    @classmethod
    def size(cls) -> int:
        return WORD * len(cls.all_fields())

    def neighbour(self, index: Int) -> Self:
        """In an array of records, the one that many further on."""
        return type(self)(self.base + index * self.size())

    def address(self, field: str) -> Value:
        return self.base + WORD * self.all_fields().index(field)

    def __getitem__(self, field: str) -> Value:
        return load(self.address(field), S64)

    def __setitem__(self, field: str, value: Numeric) -> None:
        store(self.address(field), self.f.value(value))

    def pointer(self, field: str) -> Value:
        return load(self.address(field), POINTER)

    def flag(self, field: str) -> Value:
        return self[field].ne(0)


class State(Record):
    """One for each loaded runtime. `pool` points to POOL_BYTES that start as zeros, and are zeroed after a fork.

    Clients put it at the start of a zeroed page, so `version` reads as 0 where a client of version 1 filled it.
    With `fits_affinity`, a call takes no more of the `threads` than the pool has CPUs at the time.
    """

    fields = ("threads", "pool", "scratch_key", *LIBC, *PYTHON)
    added: ClassVar = {2: ("version",), 3: ("fits_affinity",)}

    def read_added(self, record: Record, field: str, dtype: DType = S64) -> Value:
        """A field that is younger than version 1, or 0 if the client is older than the field."""
        (version,) = (version for version, fields in record.added.items() if field in fields)
        value = self.f.var(self.f.const(0, dtype))
        for _ in self.f.when(self["version"] >= version):
            value.value = load(record.address(field), dtype)
        return value.value

    def call(self, name: str, *args: Numeric) -> Value:
        return self.f.call_pointer(self.pointer(name), (LIBC | PYTHON)[name], *args)


class Kernel(Record):
    """A kernel's entries, and null or the `Team` that runs it in place of the pool."""

    fields = ("plan", "tasks", "run", "call", "team")
    added: ClassVar = {2: ("work",)}  # null for a kernel that lacks this entry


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
    added: ClassVar = {2: ("size_steps", "size_step_count")}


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


class SizeStep(Record):
    """`result = operation(left, right)` on slots of the argument block. `operation` indexes SIZE_OPERATIONS."""

    added: ClassVar = {2: ("operation", "result", "left", "right")}


SIZE_OPERATIONS = ("+", "-", "*", "//", "min", "max", "assign", "require_at_most")


class Seat(Record):
    """A thread's place in the pool. Its first cache line is all that a thread needs to run a part of a phase."""

    fields = (
        "range", "run", "block", "phase", "shared", "tasks", "grain", "float_mode", "scratch", "state", "index",
        "thread",
    )  # fmt: skip

    @classmethod
    def size(cls) -> int:
        return APART


class Pool(Record):
    """The seats follow these words, each of which has its cache lines to itself."""

    fields = ("lock", "workers", "sleepers", "done", "counted", "passed_over", "mask", "mask_version", "cpus", "looked")

    def address(self, field: str) -> Value:
        return self.base + APART * self.fields.index(field)

    def seat(self, index: Int) -> Seat:
        return Seat(self.base + APART * len(self.fields)).neighbour(index)


POOL_BYTES = APART * (len(Pool.fields) + MAX_THREADS)


def describe() -> dict[str, Any]:
    """The `layout` in the runtime's manifest."""
    records = State, Kernel, Team, Call, Parameter, Pair, SizeStep
    return {
        "records": {record.__name__: list(record.fields) for record in records if record.fields},
        "added": [
            {"version": version, "records": {r.__name__: list(r.added[version]) for r in records if version in r.added}}
            for version in range(2, VERSION + 1)
        ],
        "size_operations": list(SIZE_OPERATIONS),
        "libc": list(LIBC),
        "python": list(PYTHON),
        "pool_bytes": POOL_BYTES,
        "max_threads": MAX_THREADS,
        "max_arguments": MAX_ARGUMENTS,
        "max_slots": MAX_SLOTS,
    }


def is_null(pointer: Value) -> Value:
    return pointer.to(S64).eq(0)
