"""What a model's object keeps and is given, and the C library as it calls it."""

from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

from kernelgen.config.graph import MAX_RANK
from kernelgen.hardware.dtypes import POINTER, S32, S64, DType
from kernelgen.hardware.targets import Target
from kernelgen.lang import Function, Numeric, Value
from kernelgen.lang.system import external
from kernelgen.runtime.layout import APART, LIBC, Record, State, is_null

MESSAGE_BYTES = 512
PROT_READ, MAP_PRIVATE = 1, 2
_LIBC: dict[str, DType | None] = LIBC | {
    "__errno_location": POINTER, "close": None, "fstat": None, "getpid": S32, "memcmp": S32, "memset": None,
    "mmap": POINTER, "munmap": None, "open": S32, "pthread_join": None, "raise": None, "sigaction": None,
    "fclose": None, "fgets": POINTER, "fopen": POINTER, "snprintf": None, "sscanf": S32,
    "strcmp": S32, "strlen": S64, "strncmp": S32, "strrchr": POINTER, "strstr": POINTER,
}  # fmt: skip


class Status(IntEnum):
    OK = 0
    NO_MEMORY = 1
    BAD_ARGUMENT = 2
    UNSUPPORTED_CPU = 3
    CANNOT_READ = 4
    WRONG_WEIGHTS = 5
    BAD_INPUT = 6
    SMALL_WORKSPACE = 7


MEANINGS = {
    Status.OK: "no error",
    Status.NO_MEMORY: "cannot allocate the memory that the model needs",
    Status.BAD_ARGUMENT: "an argument is null, misaligned or out of range",
    Status.UNSUPPORTED_CPU: "this CPU runs none of the targets that were built and allowed",
    Status.CANNOT_READ: "cannot open or map the weights; errno says why",
    Status.WRONG_WEIGHTS: "the weights are damaged or overwritten, or not the file that this object was built with",
    Status.BAD_INPUT: "the inputs do not fit the model",
    Status.SMALL_WORKSPACE: "the workspace is too small for these inputs",
}


class Packed(NamedTuple):
    """A buffer in the file of weights."""

    offset: int
    size: int
    checksum: int


class Code(NamedTuple):
    """A model for one target."""

    target: Target
    manifest: dict[str, Any]
    image: bytes
    buffers: list[Packed]  # one for each entry of the manifest's `arena`
    needs_random_calls: bool  # whether it draws no seed of its own, and takes a random number as that of the call


class File(NamedTuple):
    """That of the weights. Its header holds a hash of the checksums of all that follows."""

    header: bytes
    size: int


class Options(Record):
    fields = ("target", "threads", "parallel", "pool")


class Tensor(Record):
    fields = ("data", "rank", *(f"size{axis}" for axis in range(MAX_RANK)))


class Mapping(Record):
    """The mapped file of weights, and its times when the weights were last found sound. `next` links an object's."""

    fields = ("address", "descriptor", "mtime", "ctime", "next")


class _WithState(Record):
    """It begins with the runtime's state, so the `execute` that the walker calls finds the rest from that."""

    own: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def all_fields(cls) -> tuple[str, ...]:
        return State.all_fields() + cls.own

    @property
    def state(self) -> State:
        return State(self.base)

    @property
    def tail(self) -> Value:
        """The memory that was allocated after it."""
        return self.base + self.padded_size()

    @classmethod
    def padded_size(cls) -> int:
        return cls.size() + -cls.size() % APART


class Model(_WithState):
    """The included pool follows it. Nothing but `calls` changes once it is loaded."""

    own = ("code", "weights", "mapping", "execute", "parallel", "callers_pool", "process", "calls")


class Context(_WithState):
    """Its message follows it, and then the frame."""

    own = ("model", "scratch", "workspace", "needed", "status")  # `needed` is -1 while the frame's sizes are not valid

    @property
    def model(self) -> Model:
        return Model(self.pointer("model"))

    @property
    def message(self) -> Value:
        return self.tail

    @property
    def frame(self) -> Value:
        return self.tail + MESSAGE_BYTES


def libc(f: Function, name: str, *args: Numeric) -> Value:
    return f.call_pointer(external(f, name), _LIBC[name], *args)


def fail_if(condition: Value, status: Status) -> None:
    for _ in condition.f.when(condition):
        condition.f.ret(int(status))


def zeroed(f: Function, size: Numeric) -> Value:
    """New memory, or else the function fails."""
    size = (f.value(size) + (APART - 1)) & -APART
    memory = libc(f, "aligned_alloc", APART, size)
    fail_if(is_null(memory), Status.NO_MEMORY)
    libc(f, "memset", memory, f.const(0, S32), size)
    return memory
