"""From a draft to a `nest` step: the order of its loops, the axis of its vectors, and its arguments."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.formulas import (
    Apply,
    ArrayAccess,
    Counter,
    Cumulative,
    Formula,
    Load,
    Number,
    Reduction,
    Result,
    SizeValue,
    Store,
    Term,
)
from kernelgen.ir.nodes import Scatter
from kernelgen.ir.tensors import Tensor
from kernelgen.planning.drafting import Draft
from kernelgen.planning.steps import Arguments, Buffer, RunKernel
from kernelgen.planning.storage import item_bytes
from kernelgen.planning.writer import StepWriter

SCATTERED = 1.5  # the cost of an element that is loaded or stored alone, where a whole vector's is 1
ACROSS_LANES = 8  # and that of reducing a vector to one number


def draft_store(draft: Draft, dst: Tensor, x: Tensor) -> None:
    """dst = x, where dst is a place."""
    index = draft.over(x)
    draft.loads_numbers = x.constant
    draft.store(draft.storage.element(dst, index, draft.loops), draft.value(x, index))


def draft_scatter(draft: Draft, dst: Tensor, x: Scatter) -> None:
    """Writes the updates into a place that holds the target."""
    index = draft.over(x.updates)
    element = draft.taken(dst, x.indices, index)
    value = draft.value(x.updates, index)
    if x.function and not draft.outer <= draft.loops_of([element.place]):
        # A term is computed outside the loops that it does not depend on, but each update must see the one before.
        zero = draft.apply("mul", "s64", draft.integer(sum(index)), draft.integer(0))
        element = element._replace(place=element.place + draft.as_index(zero, 1))
    if x.function:
        value = draft.apply(x.function, x.dtype, draft.load(element), value)
    draft.store(element, value)
    draft.nodes.add(x.node)


def draft_value(draft: Draft, x: Tensor) -> Sequence[Size]:
    """Only computes the tensor, to see what that loads. Gives the index."""
    index = draft.over(x)
    draft.value(x, index)
    return index


def contiguous_axis(draft: Draft, index: Sequence[Size]) -> int | None:
    """The axis of the index along which the largest array that the draft loads is contiguous."""
    if not draft.accesses:
        return None
    extents = draft.loops.extents
    largest = max(draft.accesses, key=lambda x: algebra.typical(algebra.product(extents[loop] for loop in x.axes)))
    contiguous = {loop for loop, stride in enumerate(largest.strides) if stride == 1}
    return next((axis for axis, place in enumerate(index) if draft.loops_of([place]) & contiguous), None)


class Arrangement:
    """A draft's loops as a kernel's axes. With `any_size` none is fixed, so that more steps share the code."""

    def __init__(self, draft: Draft, any_size: bool = False) -> None:
        self.arrays = dict(draft.arrays)
        self.vector: int | None = None
        self._draft = draft
        self._any_size = any_size
        self._extents = list(draft.loops.extents)
        self._strides = {access: draft.strides(access) for access in draft.accesses}
        self._parallel = sorted(draft.outer - draft.row)
        self._row = sorted(draft.row)
        self._reductions = {term.over: list(term.over) for term in draft.terms if isinstance(term, Reduction)}
        self._reductions.pop(tuple(self._row), None)
        self._sizes: list[Size] = []

    def choose(self, lanes: int, serial: bool) -> None:
        """Loops follow the result in memory, and neighbours that walk on evenly become one."""
        if serial:
            self._parallel, self._row = [], self._parallel
        for loops in (self._parallel, self._row, *self._reductions.values()):
            if not serial:
                self._sort(loops)
            for outer, inner in list(itertools.pairwise(loops)):
                if self._continues(outer, inner):
                    self._extents[inner] *= self._extents[outer]
                    loops.remove(outer)
        store = self._draft.accesses[-1]
        ordered = {axis for term in self._draft.terms if isinstance(term, Cumulative) for axis in term.along}
        if serial:  # several lanes must not write one element
            ordered = {loop for loop in self._row if store.stride(loop) == 0 or loop in store.inputs[-1].axes}
        candidates = [loop for loop in reversed(self._axes) if loop not in ordered]
        self.vector = min(candidates, key=lambda loop: self._cost(loop, lanes), default=None)

    def _sort(self, loops: list[int]) -> None:
        """By the strides of the last access that moves along all of them, the largest first."""
        for strides in reversed(self._strides.values()):
            if all(strides[loop] != 0 for loop in loops):
                loops.sort(key=lambda loop: -abs(algebra.typical(strides[loop])))
                return

    @property
    def _axes(self) -> list[int]:
        return [*self._parallel, *self._row, *itertools.chain(*self._reductions.values())]

    def _continues(self, outer: int, inner: int) -> bool:
        if any(isinstance(term, Counter) and term.axis in (outer, inner) for term in self._draft.terms):
            return False
        return all(strides[outer] == strides[inner] * self._extents[inner] for strides in self._strides.values())

    def _cost(self, vector: int, lanes: int) -> float:
        """Of the whole nest, with vectors along that loop."""
        turns = {loop: max(algebra.typical(self._extents[loop]), 1) for loop in self._axes}
        total = 0.0
        for term in self._draft.terms:
            reduced = term.over if isinstance(term, Reduction) else ()
            loops = term.axes.union(reduced) & turns.keys()
            if vector not in loops:
                each = 1.0
            elif isinstance(term, ArrayAccess) and not self._is_contiguous(term, vector):
                each = SCATTERED
            else:
                each = math.ceil(turns[vector] / lanes) / turns[vector]
            if vector in reduced:
                each += ACROSS_LANES / turns[vector]
            total += math.prod(turns[loop] for loop in loops) * each
        return total

    def _is_contiguous(self, access: ArrayAccess, loop: int) -> bool:
        return not access.is_indexed_along(loop) and algebra.typical(self._strides[access][loop]) == 1

    def extent(self, size: Size) -> Any:
        """The size in a config's JSON."""
        return algebra.to_json(self._passed(size))

    def _passed(self, size: Size) -> Size:
        """The size as the kernel sees it: a number, or one of its arguments."""
        if isinstance(size, int) and (not self._any_size or size in (0, 1)):
            return size
        if self._any_size or size not in self._sizes:
            return self._new_argument(size)
        return algebra.argument(f"s{self._sizes.index(size)}")

    def _new_argument(self, size: Size) -> Size:
        self._sizes.append(size)
        return algebra.argument(f"s{len(self._sizes) - 1}")

    def arranged(self, root: Term) -> list[dict[str, Any]]:
        """A term as a config holds it: with the kernel's axes in place of loops, and with arguments for sizes."""
        numbers = {loop: axis for axis, loop in enumerate(self._axes)}
        # The checks of all gathers' indices differ only in their limits, and so share a kernel.
        is_check = not self._parallel and not self._row and root.dtype == "s64"

        def axes(loops: Iterable[int]) -> tuple[int, ...]:
            return tuple(sorted(numbers[loop] for loop in loops if loop in numbers))

        def arrange(term: Term) -> Term:
            match term:
                case SizeValue(size):
                    return SizeValue(self._passed(size))
                case Apply("add" | "sub", (x, Number(int(offset))), "s64") if is_check:
                    return replace(term, operands=(x, SizeValue(self._new_argument(offset))))
                case Counter(loop):
                    return Counter(numbers[loop])
                case Load() | Store():
                    return replace(term, strides=tuple(self._passed(term.stride(loop)) for loop in numbers))
                case Reduction():
                    return replace(term, over=axes(term.over))
                case Result() | Cumulative():
                    return replace(term, along=axes(term.along))
            return term

        return Formula(root).rewritten(arrange).to_json()

    def config(self, op: str, root: Term) -> dict[str, Any]:
        """Call it last, as it lists the arguments."""
        axes = self._axes
        formula = self.arranged(root)
        return {
            "op": op,
            "extents": [self.extent(self._extents[loop]) for loop in axes],
            "parallel": [axes.index(loop) for loop in self._parallel],
            "row": [axes.index(loop) for loop in self._row],
            "vector": None if self.vector is None else axes.index(self.vector),
            "formula": formula,
            "arrays": list(self.arrays),
            "runtime_sizes": [f"s{i}" for i in range(len(self._sizes))],
        }

    @property
    def arguments(self) -> Arguments:
        return [*self.arrays.values(), *self._sizes, 0]

    @property
    def traffic(self) -> Size:
        total: Size = 0
        for access in self._strides:
            count = algebra.product(self._draft.loops.extents[loop] for loop in access.axes)
            total += algebra.smaller(count * item_bytes(access.dtype), self.arrays[access.array].buffer.size)
        return total

    def overwritable(self) -> Sequence[Buffer]:
        """The buffers of which only the element that is about to be stored is read."""
        *loads, store = self._draft.accesses
        if self._row or self._reductions or store.offset:
            return ()
        place = self.arrays[store.array].offset, store.strides, store.dtype
        differing = {
            self.arrays[x.array].buffer
            for x in loads
            if x.offset or (self.arrays[x.array].offset, x.strides, x.dtype) != place
        }
        return [self.arrays[x.array].buffer for x in loads if self.arrays[x.array].buffer not in differing]


def _kind(draft: Draft) -> str:
    """The name that `explain` shows for a nest."""
    if draft.row:
        return "rows"
    if any(isinstance(term, Reduction) for term in draft.terms):
        return "reduce"
    if any(isinstance(term, Apply) and term.function == "inside" for term in draft.terms):
        return "gather"
    return "copy" if {type(term) for term in draft.terms} == {Load, Store} else "map"


def write_nest(writer: StepWriter, draft: Draft, lanes: int, node: int, serial: bool = False) -> None:
    """Adds the step for a draft whose last term is a store. A `serial` one keeps the order of its loops.

    A copy computes no node's result, so it is credited to `node`.
    """
    store = draft.terms[-1]
    assert isinstance(store, Store)
    dst = draft.arrays[store.array].buffer
    loops = Arrangement(draft, any_size=dst.kind == "constant")
    loops.choose(lanes, serial)
    kernel = writer.kernel(loops.config("nest", store))
    kind, overwritable = ("scatter", ()) if serial else (_kind(draft), loops.overwritable())
    nodes = sorted(draft.nodes) or [node]
    writer.add(RunKernel(kernel, loops.arguments, dst, kind, nodes, 0, loops.traffic, overwritable))
