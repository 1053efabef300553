"""Loops, and indices as polynomials in their counters. Views become arithmetic on those."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import groups
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Shape, Size

Index = tuple[Size, ...]
Splits = dict[Hashable, list[Size]]  # for some axes, the extents of the loops that they are cut into
MOST_LOOPS = 24


class Split(Exception):
    """An index would need no division if one more loop were cut in two. That is noted, so start again."""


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

    def __init__(self, splits: Splits) -> None:
        self.extents: list[Size] = []
        self.limits: dict[Atom, Size] = {}  # an atom's values lie below this
        self._splits = splits
        self._origins: dict[int, tuple[Hashable, int]] = {}

    def over(self, shape: Shape, owner: Hashable = None) -> Index:
        """New loops over all of a shape."""
        return tuple(self._axis((owner, axis), size) for axis, size in enumerate(shape))

    def _axis(self, key: Hashable, size: Size) -> Size:
        index: Size = 0
        for place, extent in enumerate([] if size == 1 else self._splits.setdefault(key, [size])):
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

    def through(self, view: Tensor, index: Index) -> Index:
        """The index in a view's operand."""
        inner = view.operands[0].shape
        match view.op:
            case "permute":
                return tuple(index[view.data.index(axis)] for axis in range(len(inner)))
            case "expand":
                return tuple(0 if size == 1 else place for place, size in zip(index, inner, strict=True))
            case "slice":
                return tuple(start + step * place for start, step, place in zip(*view.data, index, strict=True))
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
        """Multiples of the divisor come out whole if the rest provably stays below it."""
        whole: Size = 0
        ends: list[Size] = [0, 0]
        for atoms, coefficient in linear(index).items():
            if (times := algebra.divide_exactly(coefficient, divisor)) is not None:
                whole += times * algebra.monomial(atoms)
            elif not atoms:
                ends = [end + coefficient for end in ends]
            elif len(atoms) == 1 and atoms[0] in self.limits:
                ends[algebra.terms(coefficient)[0][1] > 0] += coefficient * (self.limits[atoms[0]] - 1)
            else:
                break
        else:
            if algebra.at_least(ends[0], 0) and algebra.at_least(divisor - 1, ends[1]):
                return whole
        return whole + (index - whole * divisor) // (divisor if divisor != 0 else 1)

    def split_for(self, index: Size) -> None:
        """Raises `Split` if cutting a loop in two would remove a division from this index."""
        quotients = [atom for atoms in linear(index) for atom in atoms if atom.op == "//"]
        for atom in quotients if len(self.extents) < MOST_LOOPS else ():
            dividend, divisor = atom.operands
            self.split_for(dividend)
            for atoms, coefficient in linear(dividend).items():
                if len(atoms) != 1 or atoms[0].op != "loop" or atoms[0].of not in self._origins:
                    continue
                inner = algebra.divide_exactly(divisor, coefficient)
                outer = None if inner is None else algebra.divide_exactly(self.extents[atoms[0].of], inner)
                if inner is not None and outer is not None and 1 not in (inner, outer) and algebra.typical(inner) > 0:
                    key, place = self._origins[atoms[0].of]
                    self._splits[key][place : place + 1] = [outer, inner]
                    raise Split

    def strides(self, index: Size) -> tuple[Size, list[Size], Size]:
        """An index's constant, its coefficient for each loop, and what is left."""
        strides: list[Size] = [0] * len(self.extents)
        parts, rest = linear(index), index
        for atoms, coefficient in parts.items():
            if len(atoms) == 1 and atoms[0].op == "loop":
                strides[atoms[0].of] = coefficient
                rest -= coefficient * atoms[0].size
        return parts[()], strides, rest - parts[()]

    def dense_order(self, strides: Sequence[Size], loops: Iterable[int]) -> list[int] | None:
        """Those loops, outermost first, if with these strides they visit each element of a dense array once."""
        left, order = list(loops), list[int]()
        step: Size = 1
        while left:
            if (loop := next((loop for loop in reversed(left) if strides[loop] == step), None)) is None:
                return None
            left.remove(loop)
            order.insert(0, loop)
            step *= self.extents[loop]
        return order
