"""Where tensors lie. The place of a stored tensor is a view of a dense array in a buffer. Nothing here adds a step."""

from typing import NamedTuple

from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Shape, Size
from kernelgen.ir.folding import NUMPY_TYPES, is_symbolic, sizes_of
from kernelgen.ir.nodes import Input, Weight
from kernelgen.ir.tensors import Leaf, Literal, Tensor, TensorView, primitive
from kernelgen.ir.views import narrow, replaced
from kernelgen.planning.indexing import Index, Loops, flatten
from kernelgen.planning.steps import Address, Buffer

# The length for which a stream's caches have room. A plain call gives 0, so that they are dense.
CAPACITY = Atom("input", (), (0, 2**31 - 1), 0, "capacity", "capacity")


@primitive
class InMemory(Leaf):
    """A dense array."""

    address: Address

    varies = True


class Element(NamedTuple):
    array: Address
    place: Size  # in elements
    dtype: str


class Layout(NamedTuple):
    address: Address
    strides: tuple[Size, ...] = ()  # in elements; an axis of size 1 has the stride that it would have if it were dense


def item_bytes(dtype: str) -> int:
    return 1 if dtype == "bool" else DTYPES[dtype].bytes


def bytes_of(x: Tensor) -> Size:
    return x.count * item_bytes(x.dtype)


def dense_strides(shape: Shape) -> tuple[Size, ...]:
    return tuple(algebra.product(shape[axis + 1 :]) for axis in range(len(shape)))


def in_memory(buffer: Buffer | Address, like: Tensor, shape: Shape | None = None) -> Tensor:
    """A dense array with the tensor's type, and by default with its shape."""
    address = Address(buffer) if isinstance(buffer, Buffer) else buffer
    return like.builder.add(InMemory(address, shape=like.shape if shape is None else shape, dtype=like.dtype))


def buffer_of(place: Tensor) -> Buffer:
    assert isinstance(place.base, InMemory)
    return place.base.address.buffer


def with_room(x: Tensor, axis: int, buffer: Buffer | None = None) -> Tensor:
    """A place for a cache's input or output, with room for the capacity along that axis."""
    shape = replaced(x.shape, axis, algebra.larger(x.shape[axis], CAPACITY.size))
    size = algebra.product(shape) * item_bytes(x.dtype)
    buffer = buffer or Buffer("input" if isinstance(x, Input) else "output", size)
    return narrow(in_memory(buffer, x, shape), axis, 0, x.shape[axis])


class Storage:
    def __init__(self) -> None:
        self.places: dict[Tensor, Tensor] = {}  # for the tensors that steps have written so far
        self.cache_buffers: dict[Tensor, Buffer] = {}  # of the caches that are results of a branch
        self._leaves: dict[Tensor, Tensor] = {}

    def __contains__(self, x: Tensor) -> bool:
        return x in self.places or isinstance(x, InMemory | Input | Weight | Literal)

    def place(self, x: Tensor) -> Tensor:
        """Of a tensor that is no view."""
        if x in self.places:
            return self.places[x]
        if x not in self._leaves:
            self._leaves[x] = _place_of_leaf(x)
        return self._leaves[x]

    def element(self, x: Tensor, index: Index, loops: Loops) -> Element:
        while not isinstance(x, InMemory):
            if isinstance(x, TensorView):
                index = loops.through(x, index)
                x = x.source
            else:
                x = self.place(x)
        return Element(x.address, flatten(index, x.shape), x.dtype)

    def layout(self, x: Tensor) -> Layout | None:
        """None if it is not in memory, or if no strides describe it."""
        if x.base not in self:
            return None
        place = self.places.get(x, x)
        if isinstance(place, InMemory):
            return Layout(place.address, dense_strides(x.shape))
        loops = Loops()
        (buffer, start), index, dtype = self.element(x, loops.over(x.shape), loops)
        offset, by_loop, rest = loops.strides(index)
        if rest != 0 or dtype != x.dtype:
            return None
        strides: list[Size] = []
        for axis in reversed(range(x.rank)):
            dense = strides[0] * x.shape[axis + 1] if strides else 1
            strides.insert(0, dense if x.shape[axis] == 1 else by_loop.pop())
        return Layout(Address(buffer, start + offset * item_bytes(dtype)), tuple(strides))

    def address(self, x: Tensor) -> Address:
        """Of the first element of a tensor whose layout the graph has required."""
        layout = self.layout(x)
        assert layout, f"{x!r} has no strides"
        return layout.address


def _place_of_leaf(x: Tensor) -> Tensor:
    match x:
        case Input():
            return in_memory(Buffer("input", bytes_of(x)), x)
        case Weight(name):
            return in_memory(Buffer("constant", bytes_of(x), weight=name), x)
    assert x.value is not None, f"{x!r} is not stored"
    if is_symbolic(x.value):
        registers = Address(Buffer("sizes", 8 * x.count, sizes=sizes_of(x.value)))
        return x.builder.add(InMemory(registers, shape=x.shape, dtype="s64"))
    return in_memory(Buffer("literal", bytes_of(x), data=x.value.astype(NUMPY_TYPES[x.dtype]).tobytes()), x)
