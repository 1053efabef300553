"""From a formula to a `nest` config: the order of its loops, the axis of its vectors, and its arguments."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from kernelgen.config.steps import Extent
from kernelgen.graph.planning.formula import Formula
from kernelgen.graph.planning.steps import Address, Block, Buffer, Run
from kernelgen.graph.planning.storage import item_bytes
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size

LANES = 16  # the choice of the vector axis is the same for every target
SCATTERED = 1.5  # the cost of an element that is loaded or stored alone, where a whole vector's is 1


class Arrangement:
    """A formula's loops as a kernel's axes. With `any_size` none is fixed, so that more steps share the code."""

    def __init__(self, formula: Formula, any_size: bool = False) -> None:
        self.formula, self.extents, self._any_size = formula, list(formula.loops.extents), any_size
        parts = {i: formula.loops.strides(term.size) for i, term in enumerate(formula.terms) if term.buffer}
        self.strides = {i: strides for i, (_, strides, _) in parts.items()}
        self._offsets = {i: offset for i, (offset, _, _) in parts.items()}
        self.parallel, self.row = sorted(formula.outer - formula.row), sorted(formula.row)
        self.vector: int | None = None
        self._reductions = {term.axes: list(term.axes) for term in formula.terms if term.op == "reduce"}
        self._reductions.pop(tuple(self.row), None)
        self._sizes: list[Size] = []
        self._arrays: dict[str, Address] = {}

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
        terms, stored = self.formula.terms, self.strides[len(self.formula.terms) - 1]
        ordered = {axis for term in terms if term.op == "scan" for axis in term.axes}
        if serial:  # several lanes must not write one element
            ordered = {
                loop for loop in self.row if stored[loop] == 0 or loop in self.formula.needs[terms[-1].operands[-1]]
            }
        self.vector = min((loop for loop in reversed(self._axes) if loop not in ordered), key=self._cost, default=None)

    @property
    def _axes(self) -> list[int]:
        return [*self.parallel, *self.row, *itertools.chain(*self._reductions.values())]

    def _continues(self, outer: int, inner: int) -> bool:
        counted = any(term.op == "index" and term.axes[0] in (outer, inner) for term in self.formula.terms)
        return not counted and all(s[outer] == s[inner] * self.extents[inner] for s in self.strides.values())

    def _cost(self, vector: int) -> float:
        total, axes, length = 0.0, set(self._axes), max(algebra.typical(self.extents[vector]), 1)
        for i, (term, needs) in enumerate(zip(self.formula.terms, self.formula.needs, strict=True)):
            needs = needs.union(term.axes) & axes
            turns = math.prod(max(algebra.typical(self.extents[loop]), 1) for loop in needs)
            offsets = term.operands[term.op == "store" :] if term.buffer else ()
            gathers = any(vector in self.formula.needs[offset] for offset in offsets)
            apart = gathers or (i in self.strides and algebra.typical(self.strides[i][vector]) != 1)
            each = 1 if vector not in needs else SCATTERED if apart else math.ceil(length / LANES) / length
            total += turns * (each + (8 / length if term.op == "reduce" and vector in term.axes else 0))
        return total

    def extent(self, size: Size) -> Extent:
        if isinstance(size, int) and (not self._any_size or size in (0, 1)):
            return size
        if self._any_size or size not in self._sizes:
            self._sizes.append(size)
            return f"s{len(self._sizes) - 1}"
        return f"s{self._sizes.index(size)}"

    def array(self, address: Address, name: str | None = None) -> str:
        name = name or next((x for x, known in self._arrays.items() if known == address), f"a{len(self._arrays)}")
        self._arrays[name] = address
        return name

    def fields(self, op: str) -> dict[str, Any]:
        """Call last, as this lists the arguments."""
        numbers = {loop: axis for axis, loop in enumerate(self._axes)}
        terms = []
        for i, draft in enumerate(self.formula.terms):
            term = {name: getattr(draft, name) for name in ("op", "dtype", "operands", "text", "alpha", "beta")}
            term["axes"] = sorted(numbers[loop] for loop in draft.axes if loop in numbers)
            if draft.op == "size":
                term["text"] = self.extent(draft.size)
            elif draft.buffer:
                term["text"] = self.array(Address(draft.buffer, self._offsets[i] * item_bytes(draft.dtype)))
                term["strides"] = [self.extent(self.strides[i][loop]) for loop in numbers]
            terms.append({name: value for name, value in term.items() if value})
        return {
            "op": op,
            "extents": [self.extent(self.extents[loop]) for loop in numbers],
            "parallel": [numbers[loop] for loop in self.parallel],
            "row": [numbers[loop] for loop in self.row],
            "vector": None if self.vector is None else numbers[self.vector],
            "terms": terms,
            "arrays": list(self._arrays),
            "runtime_sizes": [f"s{i}" for i in range(len(self._sizes))],
        }

    @property
    def block(self) -> Block:
        return [*self._arrays.values(), *self._sizes, 0]

    @property
    def traffic(self) -> Size:
        total: Size = 0
        for i in self.strides:
            count = algebra.product(self.formula.loops.extents[loop] for loop in self.formula.needs[i])
            buffer = self.formula.terms[i].buffer
            assert buffer
            total += algebra.smaller(count * item_bytes(self.formula.terms[i].dtype), buffer.size)
        return total

    def overwritable(self) -> Sequence[Buffer]:
        """The buffers of which only the element that is about to be stored is read."""
        *terms, store = self.formula.terms
        if self.row or self._reductions or len(store.operands) > 1:
            return ()
        differing = {
            x.buffer for x in terms if x.buffer and (x.operands or (x.size, x.dtype) != (store.size, store.dtype))
        }
        return [term.buffer for term in terms if term.buffer and term.buffer not in differing]


def emit(formula: Formula, serial: bool = False) -> None:
    """Adds the step for a formula whose last term is a store. A `serial` one keeps the order of its loops."""
    storage, dst, ops = formula.storage, formula.terms[-1].buffer, {term.op for term in formula.terms}
    assert dst
    loops = Arrangement(formula, any_size=dst.kind == "constant")
    loops.choose(serial)
    kernel = storage.kernel(loops.fields("nest"))
    kind = "rows" if formula.row else "reduce" if "reduce" in ops else "gather" if "inside" in ops else "map"
    kind = "scatter" if serial else "copy" if ops == {"load", "store"} else kind
    nodes, overwritable = sorted(formula.nodes), () if serial else loops.overwritable()
    storage.add(Run(kernel, loops.block, dst, kind, nodes, 0, loops.traffic, overwritable), dst)
