"""The memory that the runtime shares with its callers. The client fills its part from the lists in the manifest.

Any model runs on any runtime, and stored models depend on `State` up to the end of its `SystemTable`, and on all of
`KernelEntries`. Those never change. The rest may, since each runtime comes with its own manifest.
"""

from collections.abc import Iterator
from typing import Any

from kernelgen.hardware.dtypes import F64, POINTER, S32, S64, DType
from kernelgen.lang import Int, Numeric, Value, atomic_load, atomic_store, compare_exchange
from kernelgen.runtime.structs import Struct
from kernelgen.runtime.system.table import LIBC, SystemTable

MAX_THREADS = 512
LANES = 8  # the most calls that share the pool at a time
MAX_ARGUMENTS = 64
MAX_SLOTS = 256
APART = 128  # bytes between words that different threads write: cores fetch cache lines in pairs

# The functions of Python that the client hands over, and what each returns.
PYTHON: dict[str, DType | None] = {
    "PyEval_RestoreThread": None, "PyEval_SaveThread": POINTER, "PyFloat_AsDouble": F64,
    "PyLong_AsLongLongAndOverflow": S64, "PyObject_Vectorcall": POINTER, "PyTuple_New": POINTER,
    "PyTuple_SetItem": None, "PyUnicode_Compare": S32, "Py_DecRef": None, "Py_IncRef": None,
    "PyDict_GetItem": POINTER, "PyDict_Size": S64, "PyList_New": POINTER, "PyList_SetItem": None,
    "PyBool_FromLong": POINTER,
}  # fmt: skip


class State(Struct):
    """The settings of a call. `pool` points to POOL_BYTES that start as zeros, and are zeroed after a fork.

    With `fits_affinity`, a call takes no more of the `threads` than the pool has CPUs at the time.
    """

    fields = ("threads", "pool", *SystemTable.fields, *PYTHON, "fits_affinity")

    @property
    def system(self) -> SystemTable:
        return SystemTable(self.address(SystemTable.fields[0]))

    def python(self, name: str, *args: Numeric) -> Value:
        return self.f.call_pointer(self.pointer(name), PYTHON[name], *args)


class KernelEntries(Struct):
    """`team` is null, or the `Team` that runs the kernel in place of the pool."""

    fields = ("plan", "tasks", "run", "call", "team", "work")


class Team(Struct):
    """An OpenMP runtime's functions, under GNU's names, which LLVM's and Intel's export too. Zeroed after a fork."""

    fields = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


class PlanRecord(Struct):
    """The C ABI's `kernelgen_plan_t`."""

    fields = ("phases", "shared_bytes", "thread_bytes", "work")


class BoundCall(Struct):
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
        "size_steps",
        "size_step_count",
    )

    @property
    def state(self) -> State:
        return State(self.pointer("state"))

    def parameter(self, index: Int) -> "CallParameter":
        return CallParameter(self.pointer("parameters")).neighbour(index)


class CallParameter(Struct):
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


class Pair(Struct):
    fields = ("first", "second", "may_alias")


class SizeStep(Struct):
    """`result = operation(left, right)` on slots of the argument block. `operation` indexes SIZE_OPERATIONS."""

    fields = ("operation", "result", "left", "right")


SIZE_OPERATIONS = ("+", "-", "*", "//", "min", "max", "assign", "require_at_most")


class RepeatedCall(Struct):
    """A model's frame, and its inputs and then its outputs as `tensors`."""

    fields = ("state", "frame", "tensors", "inputs", "outputs", "none", "array_type", "PyArray_Empty")

    @property
    def state(self) -> State:
        return State(self.pointer("state"))

    def tensor(self, index: Int) -> "FrameTensor":
        return FrameTensor(self.pointer("tensors")).neighbour(index)


class FrameTensor(Struct):
    """Each of the `shape` is a size, or the complement of the register that holds it. `register` is for its address.

    An input's `bounds` are the lowest and the highest size of each axis.
    """

    fields = ("name", "dtype", "ndim", "shape", "bounds", "register")


class Seat(Struct):
    """A thread's place in a lane. Its first cache line is all that a thread needs to run a part of a phase.

    Only the first lane's seats have a `state`, an `index` and a `thread`.
    """

    fields = (
        "range", "run", "block", "phase", "shared", "tasks", "grain", "float_mode", "scratch", "state", "index",
        "thread",
    )  # fmt: skip

    @classmethod
    def size(cls) -> int:
        return APART


class _Spread(Struct):
    """Each of its words has its cache lines to itself."""

    def address(self, field: str) -> Value:
        return self.base + APART * self.fields.index(field)


class Lane(_Spread):
    """One call's part of the pool. Its seats follow these words."""

    fields = ("done", "counted", "passed_over")

    @classmethod
    def size(cls) -> int:
        return APART * (len(cls.fields) + MAX_THREADS)

    def seat(self, index: Int) -> Seat:
        return Seat(self.base + APART * len(self.fields)).neighbour(index)


class PoolState(_Spread):
    """The lanes follow these words. `lock` is held by whoever writes those after it."""

    fields = ("taken_lanes", "last_lane", "sleepers", "lock", "workers", "mask", "mask_version", "cpus", "looked")

    def lane(self, index: Int) -> Lane:
        return Lane(self.base + APART * len(self.fields)).neighbour(index)

    def if_unlocked(self) -> Iterator[None]:
        """Runs the body with the lock, or not at all. Nobody waits, since a fork may copy it while it is held."""
        lock = self.address("lock")
        for _ in self.f.when(compare_exchange(lock, self.f.const(0), 1).eq(0)):
            yield
            atomic_store(lock, self.f.const(0))

    def used_lanes(self) -> Iterator[Lane]:
        """A loop over those that a call has ever had, which is only the first until calls overlap."""
        for index in self.f.loop(atomic_load(self.address("last_lane"), S64, "seq_cst") + 1):
            yield self.lane(index)


POOL_BYTES = APART * len(PoolState.fields) + LANES * Lane.size()


def describe() -> dict[str, Any]:
    """The `layout` in the runtime's manifest."""
    records = {
        "State": State, "Kernel": KernelEntries, "Team": Team, "Call": BoundCall, "Parameter": CallParameter,
        "Pair": Pair, "SizeStep": SizeStep, "RepeatedCall": RepeatedCall, "FrameTensor": FrameTensor,
    }  # fmt: skip
    return {
        "records": {name: list(record.fields) for name, record in records.items()},
        "size_operations": list(SIZE_OPERATIONS),
        "libc": list(LIBC),
        "python": list(PYTHON),
        "pool_bytes": POOL_BYTES,
        "max_threads": MAX_THREADS,
        "max_arguments": MAX_ARGUMENTS,
        "max_slots": MAX_SLOTS,
    }
