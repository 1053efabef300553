"""What a model's object is built from, what it is given, and what it keeps."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from kernelgen.config.graph import MAX_RANK
from kernelgen.hardware.dtypes import S64
from kernelgen.hardware.targets import Target
from kernelgen.lang import Function, Int, Value, View
from kernelgen.runtime.layout import APART, State
from kernelgen.runtime.structs import Struct, is_null
from kernelgen.runtime.system import process

MESSAGE_BYTES = 512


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


class TargetCode(NamedTuple):
    """A model for one target."""

    target: Target
    manifest: dict[str, Any]
    image: bytes
    buffers: list[Packed]  # one for each entry of the manifest's `arena`
    needs_random_calls: bool  # whether it draws no seed of its own, and takes a random number as that of the call


class WeightsFile(NamedTuple):
    header: bytes  # it holds a hash of the checksums of all that follows
    size: int


class LoadOptions(Struct):
    """The header's `kernelgen_options_t`."""

    fields = ("target", "threads", "parallel", "pool")


class CTensor(Struct):
    """The header's `kernelgen_tensor_t`."""

    fields = ("data", "rank", *(f"size{axis}" for axis in range(MAX_RANK)))

    @property
    def shape(self) -> View:
        return View(self.address("size0"), S64)

    def assign(self, other: "CTensor") -> None:
        process.copy(self.base, other.base, self.size())

    def describe(self, data: Value, sizes: Sequence[Int]) -> None:
        self["data"] = data
        self["rank"] = len(sizes)
        for axis, size in enumerate(sizes):
            self.shape.set(axis, size)


class StreamHandle(Struct):
    """Its inputs follow it. `memory` has so many `bytes`, and `has_past` is the data of a merged decoder's flag."""

    fields = ("model", "memory", "bytes", "capacity", "kept", "is_started", "has_past")

    def input(self, place: Int) -> CTensor:
        return CTensor(self.base + self.size()).neighbour(place)


class _Handle(Struct):
    """It begins with the runtime's state, so the `execute` that the walker calls finds the rest from that."""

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


class ModelHandle(_Handle):
    """The included pool follows it. Nothing but `calls` changes once it is loaded."""

    fields = (*State.fields, "code", "weights", "mapping", "execute", "parallel", "callers_pool", "process", "calls")


class ContextHandle(_Handle):
    """Its message follows it, and then the frame. `needed` is -1 while the frame's sizes are not valid."""

    fields = (*State.fields, "model", "scratch", "workspace", "needed", "status")

    @property
    def model(self) -> ModelHandle:
        return ModelHandle(self.pointer("model"))

    @property
    def message(self) -> Value:
        return self.tail

    @property
    def frame(self) -> View:
        return View(self.tail + MESSAGE_BYTES, S64)


def zeroed(f: Function, size: int) -> Value:
    """New memory. If there is none, the function fails."""
    memory = process.allocate_zeros(f, APART, size)
    f.ret_if(is_null(memory), Status.NO_MEMORY)
    return memory
