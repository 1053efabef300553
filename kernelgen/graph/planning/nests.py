"""From a formula to a `nest` config: the order of its loops, the axis of its vectors, and its arguments."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kernelgen.graph.planning.formula import FormulaBuilder
from kernelgen.graph.planning.steps import Block, Buffer, Run
from kernelgen.graph.planning.storage import item_bytes
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size
from kernelgen.ir.formulas import (
    Apply,
    ArrayAccess,
    Counter,
    Cumulative,
    Formula,
    Load,
    Reduction,
    Result,
    SizeValue,
    Store,
    Term,
)

LANES = 16  # the choice of the vector axis is the same for every target
SCATTERED = 1.5  # the cost of an element that is loaded or stored alone, where a whole vector's is 1


class Arrangement:
    """A formula's loops as a kernel's axes. With `any_size` none is fixed, so that more steps share the code."""

    def __init__(self, formula: FormulaBuilder, any_size: bool = False) -> None:
        self.formula, self.extents, self._any_size = formula, list(formula.loops.extents), any_size
        self.strides = {access: formula.strides(access) for access in formula.accesses}
        self.parallel, self.row = sorted(formula.outer - formula.row), sorted(formula.row)
        self.vector: int | None = None
        self._reductions = {term.over: list(term.over) for term in formula.terms if isinstance(term, Reduction)}
        self._reductions.pop(tuple(self.row), None)
        self._sizes: list[Size] = []
        self.arrays = dict(formula.arrays)

    def choose(self, serial: bool = False) -> None:
        """Loops follow the result in memory, and neighbours that walk on evenly become one."""
        if serial:
            self.parallel, self.row = [], self.parallel
        for loops in (self.parallel, self.row, *self._reductions.values()):
            guide = next((s for s in reversed(self.strides.values()) if all(s[loop] != 0 for loop in loops)), None)
            if guide and not serial:
                loops.sort(key=lambda loop: -abs(algebra.typical(guide[loop])))
            for outer, inner in list(itertools.pairwise(loops)):
                if self._continues(outer, inner):
                    self.extents[inner] *= self.extents[outer]
                    loops.remove(outer)
        store = self.formula.accesses[-1]
        ordered = {axis for term in self.formula.terms if isinstance(term, Cumulative) for axis in term.along}
        if serial:  # several lanes must not write one element
            ordered = {loop for loop in self.row if store.stride(loop) == 0 or loop in store.inputs[-1].axes}
        self.vector = min((loop for loop in reversed(self._axes) if loop not in ordered), key=self._cost, default=None)

    @property
    def _axes(self) -> list[int]:
        return [*self.parallel, *self.row, *itertools.chain(*self._reductions.values())]

    def _continues(self, outer: int, inner: int) -> bool:
        counted = any(isinstance(term, Counter) and term.axis in (outer, inner) for term in self.formula.terms)
        return not counted and all(s[outer] == s[inner] * self.extents[inner] for s in self.strides.values())

    def _cost(self, vector: int) -> float:
        total, axes, length = 0.0, set(self._axes), max(algebra.typical(self.extents[vector]), 1)
        for term in self.formula.terms:
            reduced = term.over if isinstance(term, Reduction) else ()
            needs = term.axes.union(reduced) & axes
            turns = math.prod(max(algebra.typical(self.extents[loop]), 1) for loop in needs)
            apart = isinstance(term, ArrayAccess) and (
                term.is_indexed_along(vector) or algebra.typical(self.strides[term][vector]) != 1
            )
            each = 1 if vector not in needs else SCATTERED if apart else math.ceil(length / LANES) / length
            total += turns * (each + (8 / length if vector in reduced else 0))
        return total

    def extent(self, size: Size) -> Any:
        """The size in a config's JSON."""
        return algebra.to_json(self._passed(size))

    def _passed(self, size: Size) -> Size:
        """The size as the kernel sees it: a number, or one of its arguments."""
        if isinstance(size, int) and (not self._any_size or size in (0, 1)):
            return size
        if self._any_size or size not in self._sizes:
            self._sizes.append(size)
            return algebra.argument(f"s{len(self._sizes) - 1}")
        return algebra.argument(f"s{self._sizes.index(size)}")

    def arranged(self, root: Term) -> list[dict[str, Any]]:
        """A term as a config holds it: with the kernel's axes in place of loops, and with names for sizes."""
        numbers = {loop: axis for axis, loop in enumerate(self._axes)}

        def axes(loops: Sequence[int]) -> tuple[int, ...]:
            return tuple(sorted(numbers[loop] for loop in loops if loop in numbers))

        def arrange(term: Term) -> Term:
            match term:
                case SizeValue(size):
                    return SizeValue(self._passed(size))
                case Counter(loop):
                    return Counter(numbers[loop])
                case Load() | Store():
                    strides = self.formula.strides(term)
                    return replace(term, strides=tuple(self._passed(strides[loop]) for loop in numbers))
                case Reduction():
                    return replace(term, over=axes(term.over))
                case Result() | Cumulative():
                    return replace(term, along=axes(term.along))
            return term

        return Formula(root).rewritten(arrange).to_json()

    def fields(self, op: str, root: Term) -> dict[str, Any]:
        """Call last, as this lists the arguments."""
        numbers = {loop: axis for axis, loop in enumerate(self._axes)}
        formula = self.arranged(root)
        return {
            "op": op,
            "extents": [self.extent(self.extents[loop]) for loop in numbers],
            "parallel": [numbers[loop] for loop in self.parallel],
            "row": [numbers[loop] for loop in self.row],
            "vector": None if self.vector is None else numbers[self.vector],
            "formula": formula,
            "arrays": list(self.arrays),
            "runtime_sizes": [f"s{i}" for i in range(len(self._sizes))],
        }

    @property
    def block(self) -> Block:
        return [*self.arrays.values(), *self._sizes, 0]

    @property
    def traffic(self) -> Size:
        total: Size = 0
        for access in self.strides:
            count = algebra.product(self.formula.loops.extents[loop] for loop in access.axes)
            total += algebra.smaller(count * item_bytes(access.dtype), self.arrays[access.array].buffer.size)
        return total

    def overwritable(self) -> Sequence[Buffer]:
        """The buffers of which only the element that is about to be stored is read."""
        *loads, store = self.formula.accesses
        if self.row or self._reductions or store.offset:
            return ()
        place = self.arrays[store.array].offset, store.strides, store.dtype
        differing = {
            self.arrays[x.array].buffer
            for x in loads
            if x.offset or (self.arrays[x.array].offset, x.strides, x.dtype) != place
        }
        return [buffer for x in loads if (buffer := self.arrays[x.array].buffer) not in differing]


def _kind(formula: FormulaBuilder) -> str:
    """The name that `explain` shows for a nest."""
    if formula.row:
        return "rows"
    if any(isinstance(term, Reduction) for term in formula.terms):
        return "reduce"
    if any(isinstance(term, Apply) and term.function == "inside" for term in formula.terms):
        return "gather"
    return "copy" if {type(term) for term in formula.terms} == {Load, Store} else "map"


def emit(formula: FormulaBuilder, serial: bool = False) -> None:
    """Adds the step for a formula whose last term is a store. A `serial` one keeps the order of its loops."""
    storage, store = formula.storage, formula.terms[-1]
    assert isinstance(store, Store)
    dst = formula.arrays[store.array].buffer
    loops = Arrangement(formula, any_size=dst.kind == "constant")
    loops.choose(serial)
    kernel = storage.kernel(loops.fields("nest", store))
    kind = "scatter" if serial else _kind(formula)
    nodes, overwritable = sorted(formula.nodes), () if serial else loops.overwritable()
    storage.add(Run(kernel, loops.block, dst, kind, nodes, 0, loops.traffic, overwritable), dst)
