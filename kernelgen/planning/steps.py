"""A plan's records: buffers, and the steps that read and write them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.checks import Check

BufferKind = Literal[
    "input",
    "output",
    "work",  # in the workspace, for its lifetime
    "constant",  # written at load, and kept if a call reads it
    "literal",  # in the image
    "sizes",  # registers of the frame
    "growing",  # allocated during the call, as its size is not known before
    "carried",  # the same, for a result of a branch or a loop. It shares its allocation with no other
]


@dataclass(eq=False)
class Buffer:
    kind: BufferKind
    size: Size  # in bytes
    weight: str | None = None  # the name of the weight that the caller puts here
    data: bytes = b""  # of a literal
    sizes: Sequence[Size] = ()  # the values of those registers


class Address(NamedTuple):
    buffer: Buffer
    offset: Size = 0  # in bytes


Arguments = Sequence[Address | Size]  # a kernel's argument block


class Joinable(NamedTuple):
    """How several streams share one call of a product. Slots are those of its argument block."""

    packed: Buffer
    constants: tuple[Address | Size, ...]  # its other arguments that all streams have in common
    rows: int  # the slot of their number
    arrays: tuple[tuple[int, int, int], ...]  # as the runtime's `RowArray`, with dst last


@dataclass(eq=False)
class RunKernel:
    kernel: int
    arguments: Arguments
    dst: Buffer
    kind: str  # as `explain` shows it
    nodes: Sequence[int]
    flops: Size | None = 0  # None if only the kernel knows
    traffic: Size = 0  # the bytes that it must read and write
    may_overwrite: Sequence[Buffer] = ()  # each element of these is read just before that of dst is written
    joinable: Joinable | None = None


class Pack(NamedTuple):
    """A kernel packs its weights."""

    kernel: int
    arguments: Arguments
    dst: Buffer


class Fetch(NamedTuple):
    """The caller supplies a weight."""

    dst: Buffer


class LoadSize(NamedTuple):
    """An s64 in memory becomes a size."""

    atom: Atom
    address: Address


class Assign(NamedTuple):
    """Sets sizes that control flow decides. All values are taken before any is set."""

    values: dict[Atom, Size]


class Grow(NamedTuple):
    """Gives a buffer room for so many bytes, and keeps the first of those that it has."""

    buffer: Buffer
    size: Size
    kept: Size = 0


class Swap(NamedTuple):
    """Two carried buffers change places."""

    first: Buffer
    second: Buffer


class Resize:
    """Evaluates the sizes and the checks again, for the next slice of a batch."""


@dataclass(eq=False)
class Choose:
    condition: Size
    yes: list["Step"] = field(default_factory=list)
    no: list["Step"] = field(default_factory=list)


@dataclass(eq=False)
class Repeat:
    """Runs the body for as long as the condition is not 0."""

    condition: Size
    body: list["Step"] = field(default_factory=list)


Step = RunKernel | Pack | Fetch | LoadSize | Check | Assign | Grow | Swap | Resize | Choose | Repeat


def bodies_of(step: Step) -> list[list[Step]]:
    match step:
        case Choose(_, yes, no):
            return [yes, no]
        case Repeat(_, body):
            return [body]
    return []


def nested(step: Step) -> Iterator[Step]:
    """The step, and all inside it."""
    yield step
    for body in bodies_of(step):
        for inner in body:
            yield from nested(inner)


def buffers_of(step: Step) -> Iterator[Buffer]:
    for each in nested(step):
        match each:
            case RunKernel(_, arguments, dst) | Pack(_, arguments, dst):
                yield from (part.buffer for part in arguments if isinstance(part, Address))
                yield dst
            case Fetch(buffer) | Grow(buffer) | LoadSize(_, Address(buffer)):
                yield buffer
