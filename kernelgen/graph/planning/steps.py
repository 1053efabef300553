"""A plan's records: buffers, and the steps that read and write them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kernelgen.graph.tensors import Check
from kernelgen.ir.algebra import Atom, Size

# work: in the workspace, for its lifetime. constant: written at load, and kept if a call reads it. literal: in the
# image. sizes: registers of the frame. growing: allocated during the call, as its size is not known before
Kind = Literal["input", "output", "work", "constant", "literal", "sizes", "growing"]


@dataclass(eq=False)
class Buffer:
    kind: Kind
    size: Size  # in bytes
    content: Any = None  # an input's name, a literal's bytes, the sizes, or a mark on a buffer that is never shared


class Address(NamedTuple):
    buffer: Buffer
    offset: Size = 0  # in bytes


Block = Sequence[Address | Size]


@dataclass(eq=False)
class Run:
    """A call of a kernel."""

    kernel: int
    block: Block
    dst: Buffer
    kind: str
    nodes: Sequence[int]
    flops: Size = 0
    traffic: Size = 0  # the bytes that it must read and write
    may_overwrite: Sequence[Buffer] = ()  # each element of these is read just before that of dst is written


class Pack(NamedTuple):
    kernel: int
    block: Block
    dst: Buffer


class Fetch(NamedTuple):
    """The caller supplies a weight."""

    name: str
    dst: Buffer


class Read(NamedTuple):
    """An s64 in memory becomes a size."""

    atom: Atom
    address: Address


class Assign(NamedTuple):
    """Sizes that control flow decides. All values are taken before any is set."""

    atoms: Sequence[Atom]
    values: Sequence[Size]


class Grow(NamedTuple):
    buffer: Buffer
    size: Size
    kept: Size = 0


class Swap(NamedTuple):
    """Two growing buffers change places."""

    first: Buffer
    second: Buffer


@dataclass(eq=False)
class Branch:
    condition: Size
    yes: list["Step"] = field(default_factory=list)
    no: list["Step"] = field(default_factory=list)


@dataclass(eq=False)
class Repeat:
    """Runs the body for as long as the condition is not 0."""

    condition: Size
    body: list["Step"] = field(default_factory=list)


Step = Run | Pack | Fetch | Read | Check | Assign | Grow | Swap | Branch | Repeat


def nested(step: Step) -> Iterator[Step]:
    """The step, and all inside it."""
    yield step
    inner = [*step.yes, *step.no] if isinstance(step, Branch) else step.body if isinstance(step, Repeat) else ()
    for each in inner:
        yield from nested(each)


def buffers_of(step: Step) -> Iterator[Buffer]:
    for each in nested(step):
        if isinstance(each, Run | Pack):
            yield from (part.buffer for part in each.block if isinstance(part, Address))
        if isinstance(each, Run | Pack | Fetch):
            yield each.dst
        if isinstance(each, Grow):
            yield each.buffer
        if isinstance(each, Read):
            yield each.address.buffer
