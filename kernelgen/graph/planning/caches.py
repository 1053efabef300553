"""Caches: outputs that are an input with more joined to it, as a decoder's keys and values are.

Both lie with room for `CAPACITY` along that axis. In a plain call that is 0, so they are dense and the input is copied.
A stream gives a capacity and one buffer for both, and then only the new part is written.
Unused slots that the copy would have `cleared` then stay as they are.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelgen.graph.planning.steps import Buffer
from kernelgen.graph.planning.storage import Storage, item_bytes
from kernelgen.graph.slots import as_cleared
from kernelgen.graph.tensors import Tensor, in_order
from kernelgen.graph.views import narrow, replaced
from kernelgen.ir import algebra

CAPACITY = algebra.Atom("input", (), (0, 2**31 - 1), 0, "capacity", "capacity")
IS_COPIED = 1 - algebra.smaller(CAPACITY.size, 1)


class Cache(NamedTuple):
    past: Tensor
    joined: Tensor
    present: Tensor  # the same, or a scatter into it

    @property
    def axis(self) -> int:
        return int(self.joined.data)


def find_caches(outputs: Sequence[Tensor]) -> Iterator[Cache]:
    users = Counter([*outputs, *(operand for x in in_order(outputs) for operand in x.operands)])
    for present in outputs:
        joined = present.operands[0] if present.op == "scatter" else present
        if joined.op != "concat" or outputs.count(present) > 1 or (joined is not present and users[joined] > 1):
            continue
        first, axis = joined.operands[0], joined.data
        if users[first] == 1 and (parts := as_cleared(first)):
            first = parts.cache
        is_whole = first.op == "slice" and first.data == ((0,) * first.rank, (1,) * first.rank)
        past = first.operands[0] if is_whole else first  # a slice gives it the sizes that the other parts have
        is_free = past.op == "input" and algebra.as_atom(past.shape[axis]) and past.shape[axis] == first.shape[axis]
        if is_free and users[past] == users[first] == 1 and not any("read" in algebra.kinds(x) for x in joined.shape):
            yield Cache(past, joined, present)


def with_room(storage: Storage, x: Tensor, axis: int) -> Tensor:
    """A place for a cache's input or output."""
    shape = replaced(x.shape, axis, algebra.larger(x.shape[axis], CAPACITY.size))
    size = algebra.product(shape) * item_bytes(x.dtype)
    buffer = Buffer("input", size, x.data) if x.op == "input" else Buffer("output", size)
    return narrow(storage.view_of(buffer, shape, x.dtype), axis, 0, x.shape[axis])
