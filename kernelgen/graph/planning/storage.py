"""Where tensors lie, and the steps so far. A stored tensor is a view of a dense buffer."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen.graph.folding import NUMPY_TYPES, is_symbolic, sizes_of
from kernelgen.graph.planning.indexing import Index, Loops, flatten
from kernelgen.graph.planning.steps import Address, Buffer, Fetch, Grow, Kind, Step
from kernelgen.graph.tensors import VIEWS, Graph, Tensor
from kernelgen.graph.views import inverse, permute, reshape_unchecked
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size


def item_bytes(dtype: str) -> int:
    return 1 if dtype == "bool" else DTYPES[dtype].bytes


class Element(NamedTuple):
    buffer: Buffer
    place: Size  # in elements
    dtype: str


class Layout(NamedTuple):
    address: Address
    strides: tuple[Size, ...]  # in elements; an axis of size 1 has the stride that it would have if it were dense


def dense_strides(shape: Shape) -> tuple[Size, ...]:
    return tuple(algebra.product(shape[axis + 1 :]) for axis in range(len(shape)))


class Storage:
    def __init__(self, graph: Graph, compute: Callable[[Tensor], None]) -> None:
        """`compute` adds the steps that store a tensor."""
        self.graph, self._compute = graph, compute
        self.views: dict[Tensor, Tensor] = {}
        self.load_steps: list[Step] = []
        self.steps: list[Step] = []  # of the call, or of the body that is being planned
        self.depth = 0  # of that body
        self.kernels: dict[tuple[str, bool], int] = {}  # the number of each distinct config, by its JSON

    def kernel(self, config: Mapping[str, Any], at_load: bool = False) -> int:
        """A product that runs at load is a kernel of its own, since a loader packs for it in another format."""
        return self.kernels.setdefault((json.dumps(config), at_load), len(self.kernels))

    def add(self, step: Step, dst: Buffer) -> None:
        (self.load_steps if dst.kind == "constant" else self.steps).append(step)

    def buffer(self, size: Size, constant: bool) -> Buffer:
        kind: Kind = "constant" if constant else "growing" if self.depth or "read" in algebra.kinds(size) else "work"
        buffer = Buffer(kind, size)
        if kind == "growing":
            self.steps.append(Grow(buffer, size))
        return buffer

    def view_of(self, buffer: Buffer, shape: Shape, dtype: str) -> Tensor:
        return self.graph.make("buffer", (), buffer, shape, dtype)

    def allocate(self, x: Tensor, sizes: Shape | None = None, order: Sequence[int] | None = None) -> Tensor:
        """A new place for a tensor, as a view of its shape. Seen with those sizes, its axes lie in that order."""
        sizes = x.shape if sizes is None else sizes
        order = range(len(sizes)) if order is None else order
        buffer = self.buffer(x.count * item_bytes(x.dtype), x.constant)
        dense = self.view_of(buffer, tuple(sizes[axis] for axis in order), x.dtype)
        return reshape_unchecked(permute(dense, inverse(order)), x.shape)

    def stored(self, x: Tensor) -> Tensor:
        """For a tensor that is no view: the view of a buffer that holds it."""
        if x.op == "buffer":
            return x
        if x not in self.views:
            self._store_leaf(x) if x.op in ("input", "weight", "literal") else self._compute(x)
        return self.views[x]

    def _store_leaf(self, x: Tensor) -> None:
        size, dtype = x.count * item_bytes(x.dtype), x.dtype
        if x.value is None:
            buffer = Buffer("input" if x.op == "input" else "constant", size, x.data)
            self.load_steps += [Fetch(x.data, buffer)] if x.op == "weight" else []
        elif is_symbolic(x.value):
            buffer, dtype = Buffer("sizes", 8 * x.count, sizes_of(x.value)), "s64"
        else:
            buffer = Buffer("literal", size, x.value.astype(NUMPY_TYPES[dtype]).tobytes())
        self.views[x] = self.view_of(buffer, x.shape, dtype)

    def element(self, x: Tensor, index: Index, loops: Loops) -> Element:
        while x.op != "buffer":
            x, index = (x.operands[0], loops.through(x, index)) if x.op in VIEWS else (self.stored(x), index)
        return Element(x.data, flatten(index, x.shape), x.dtype)

    def layout(self, x: Tensor) -> Layout | None:
        """None if no strides describe it."""
        loops = Loops({})
        buffer, index, dtype = self.element(x, loops.over(x.shape), loops)
        offset, by_loop, rest = loops.strides(index)
        if rest != 0 or dtype != x.dtype:
            return None
        strides: list[Size] = []
        for axis in reversed(range(x.rank)):
            dense = strides[0] * x.shape[axis + 1] if strides else 1
            strides.insert(0, dense if x.shape[axis] == 1 else by_loop.pop())
        return Layout(Address(buffer, offset * item_bytes(dtype)), tuple(strides))

    def if_dense(self, x: Tensor) -> Address | None:
        layout = self.layout(x)
        return layout.address if layout and layout.strides == dense_strides(x.shape) else None
