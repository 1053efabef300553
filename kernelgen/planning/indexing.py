"""Loops, and indices as polynomials in their counters. Views become arithmetic on those."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Shape, Size
from kernelgen.ir.nodes import Permute, Slice, Stored
from kernelgen.ir.tensors import Expand, TensorView
from kernelgen.ir.views import groups, replaced

Index = tuple[Size, ...]
Cuts = Mapping[Hashable, Shape]  # for some axes, the extents of the loops that they are cut into
MOST_LOOPS = 24


def varies(atom: Atom) -> bool:
    return not atom.kinds.isdisjoint(("loop", "term"))


@functools.lru_cache(maxsize=4096)
def nesting(index: Size) -> int:
    """How many divisions of counters lie inside each other."""
    quotients = (atom for atoms, _ in algebra.terms(index) for atom in atoms if atom.op == "//" and varies(atom))
    return max((1 + nesting(atom.operands[0]) for atom in quotients), default=0)


def linear(index: Size) -> dict[tuple[Atom, ...], Size]:
    """The coefficient of each product of varying atoms. That of the empty product is the constant."""
    parts: dict[tuple[Atom, ...], Size] = defaultdict(int)
    for atoms, factor in algebra.terms(index):
        parts[tuple(filter(varies, atoms))] += algebra.monomial((x for x in atoms if not varies(x)), factor)
    return parts


def flatten(index: Iterable[Size], shape: Iterable[Size]) -> Size:
    total: Size = 0
    for place, size in zip(index, shape, strict=True):
        total = total * size + place
    return total


class Loops:
    """The loops of one kernel, numbered as they are made."""

    def __init__(self, cuts: Cuts | None = None) -> None:
        self.extents: list[Size] = []
        self.limits: dict[Atom, Size] = {}  # an atom's values lie below this
        self.finer_cuts: dict[Hashable, Shape] = {}  # with these, some index would have fewer divisions
        self._cuts = dict(cuts or {})
        self._origins: dict[int, tuple[Hashable, int]] = {}  # for a loop: its axis, and its place in that one's cut

    def over(self, shape: Shape, owner: Hashable = None) -> Index:
        """New loops over all of a shape. `owner` tells its axes from those of another shape."""
        return tuple(0 if size == 1 else self._axis((owner, axis), size) for axis, size in enumerate(shape))

    def _axis(self, key: Hashable, size: Size) -> Size:
        index: Size = 0
        for place, extent in enumerate(self._cuts.setdefault(key, (size,))):
            self._origins[len(self.extents)] = key, place
            index = index * extent + self.whole(extent)
        return index

    def whole(self, extent: Size) -> Size:
        """The counter of a new loop that is never cut."""
        number, highest = len(self.extents), max(algebra.bounds(extent)[1] - 1, 1)
        counter = Atom("loop", (), (0, highest), 0, str(number), number)
        self.extents.append(extent)
        self.limits[counter] = extent
        return counter.size

    def through(self, view: TensorView, index: Index) -> Index:
        """The index in a view's source."""
        inner = view.source.shape
        match view:
            case Stored():
                return index
            case Permute(_, axes):
                return tuple(index[axes.index(axis)] for axis in range(len(inner)))
            case Expand():
                return tuple(0 if size == 1 else place for place, size in zip(index, inner, strict=True))
            case Slice(_, starts, steps):
                return tuple(start + step * place for start, step, place in zip(starts, steps, index, strict=True))
        result: list[Size] = [0] * len(inner)
        for old, new in groups(inner, view.shape):
            flat = flatten((index[axis] for axis in new), (view.shape[axis] for axis in new))
            for axis, place in zip(old, self.unflatten(flat, [inner[axis] for axis in old]), strict=True):
                result[axis] = place
        return tuple(result)

    def unflatten(self, flat: Size, shape: Sequence[Size]) -> Index:
        index: list[Size] = []
        for size in reversed(shape[1:]):
            quotient = self._divide(flat, size)
            index.insert(0, flat - quotient * size)
            flat = quotient
        return (flat, *index)[: len(shape)]

    def _divide(self, index: Size, divisor: Size) -> Size:
        """Multiples of the divisor come out whole. The rest is dropped if it provably stays below the divisor."""
        whole: Size = 0
        lowest: Size = 0  # of the rest
        highest: Size = 0
        for atoms, coefficient in linear(index).items():
            if (times := algebra.divide_exactly(coefficient, divisor)) is not None:
                whole += times * algebra.monomial(atoms)
            elif not atoms:
                lowest += coefficient
                highest += coefficient
            elif len(atoms) != 1 or atoms[0] not in self.limits:
                break
            elif algebra.terms(coefficient)[0][1] > 0:
                highest += coefficient * (self.limits[atoms[0]] - 1)
            else:
                lowest += coefficient * (self.limits[atoms[0]] - 1)
        else:
            if algebra.at_least(lowest, 0) and algebra.at_least(divisor - 1, highest):
                return whole
        return whole + (index - whole * divisor) // (divisor if divisor != 0 else 1)

    def suggest_cut(self, index: Size) -> None:
        """Notes it in `finer_cuts` if cutting a loop in two would remove a division from this index."""
        if len(self.extents) + len(self.finer_cuts) < MOST_LOOPS and (found := self._cut_for(index)):
            loop, outer, inner = found
            key, place = self._origins[loop]
            self.finer_cuts.setdefault(key, replaced(self._cuts[key], place, outer, inner))

    def _cut_for(self, index: Size) -> tuple[int, Size, Size] | None:
        """Such a loop, and the extents of the two that it would become."""
        for quotient in (atom for atoms in linear(index) for atom in atoms if atom.op == "//"):
            dividend, divisor = quotient.operands
            if found := self._cut_for(dividend):
                return found
            for atoms, coefficient in linear(dividend).items():
                if len(atoms) != 1 or atoms[0].op != "loop" or atoms[0].of not in self._origins:
                    continue
                loop = atoms[0].of
                inner = algebra.divide_exactly(divisor, coefficient)
                outer = None if inner is None else algebra.divide_exactly(self.extents[loop], inner)
                if inner is not None and outer is not None and 1 not in (inner, outer) and algebra.typical(inner) > 0:
                    return loop, outer, inner
        return None

    def strides(self, index: Size) -> tuple[Size, list[Size], Size]:
        """An index's constant, its coefficient for each loop, and what is left."""
        strides: list[Size] = [0] * len(self.extents)
        constant: Size = 0
        rest: Size = 0
        for atoms, coefficient in linear(index).items():
            if not atoms:
                constant = coefficient
            elif len(atoms) == 1 and atoms[0].op == "loop":
                strides[atoms[0].of] = coefficient
            else:
                rest += coefficient * algebra.monomial(atoms)
        return constant, strides, rest

    def dense_order(self, strides: Sequence[Size], loops: Iterable[int]) -> list[int] | None:
        """Those loops, outermost first, if with these strides they visit each element of a dense array once."""
        left = list(loops)
        order: list[int] = []
        step: Size = 1
        while left:
            if (loop := next((loop for loop in reversed(left) if strides[loop] == step), None)) is None:
                return None
            left.remove(loop)
            order.insert(0, loop)
            step *= self.extents[loop]
        return order
