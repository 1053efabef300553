"""From a group of tensors to the terms of one kernel's formula."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

import numpy as np

from kernelgen.graph.codes import BYTES
from kernelgen.graph.folding import sizes_of
from kernelgen.graph.planning.groups import Groups
from kernelgen.graph.planning.indexing import Index, Loops, Split, Splits, flatten, linear, nesting, varies
from kernelgen.graph.planning.steps import Address, Buffer
from kernelgen.graph.planning.storage import Element, Storage, item_bytes
from kernelgen.graph.rewrites import close_reciprocal, is_affine_in_sums
from kernelgen.graph.tensors import VIEWS, Tensor
from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.formulas import (
    Apply,
    ArrayAccess,
    Counter,
    Cumulative,
    Load,
    Reduction,
    Result,
    SizeValue,
    Store,
    Term,
    content,
    number,
)

T = TypeVar("T")
MOST_TERMS = 400
MOST_NESTING = 3  # of the divisions in an index, whose length doubles with each


class Cut(Exception):
    """This tensor does not fit into the formula, and must be stored first."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class FormulaBuilder:
    """Its terms' axes are the loops as they were made, and their strides are still expressions."""

    def __init__(self, storage: Storage, splits: Splits, own: Collection[Tensor]) -> None:
        """It computes the tensors in `own` that are not yet stored, and loads all others."""
        self.storage, self.loops = storage, Loops(splits)
        self.terms: list[Term] = []  # in the order in which they were made
        self.arrays: dict[str, Address] = {}
        self.loads_numbers = False  # f32 numbers become arguments, so that layers with other scales share the code
        self.row: frozenset[int] = frozenset()  # the result's loops that reductions run over too
        self.product: Tensor | None = None  # the one whose sums are at hand
        self.is_loose = False  # the last bits of its result do not matter
        self.product_indices: set[Index] = set()
        self.nodes: set[int] = set()
        self._own = own
        self._by_content: dict[Hashable, Term] = {}
        self._literals: dict[bytes, Buffer] = {}
        self._values: dict[tuple[Tensor, Index], Term] = {}
        self._scopes: list[frozenset[int]] = []  # the result's loops, then those of each reduction on the way here
        self._broadcasts = list[tuple[Size, Size]]()  # the flat indices that broadcasts have dropped, and their counts

    def over(self, x: Tensor) -> Index:
        """The result's loops."""
        index = self.loops.over(x.shape)
        self.begin(self.product)
        return index

    def begin(self, product: Tensor | None) -> None:
        """The loops so far are the result's."""
        self.product, self._scopes = product, [frozenset(range(len(self.loops.extents)))]

    @property
    def outer(self) -> frozenset[int]:
        return self._scopes[0]

    def add(self, term: Term) -> Term:
        """The term, or an earlier one that computes the same."""
        first = self._by_content.setdefault(content(term), term)
        if first is term:
            self.terms.append(term)
        return first

    def apply(self, function: str, dtype: str, *operands: Term) -> Term:
        return self.add(Apply(function, operands, dtype))

    @property
    def accesses(self) -> list[ArrayAccess]:
        return [term for term in self.terms if isinstance(term, ArrayAccess)]

    def strides(self, access: ArrayAccess) -> list[Size]:
        """For every loop."""
        return [stride for stride in map(access.stride, range(len(self.loops.extents))) if not isinstance(stride, str)]

    def loops_of(self, index: Iterable[Size]) -> frozenset[int]:
        atoms = [atom for size in index for atom in algebra.unknowns(size) if varies(atom)]
        return frozenset().union(*([atom.of] if atom.op == "loop" else atom.of.axes for atom in atoms))

    def _number(self, value: float, dtype: str) -> Term:
        if not (self.loads_numbers and dtype == "f32"):
            return self.add(number(value, dtype))
        data = np.float32(value).tobytes()
        return self.load(Element(self._literals.setdefault(data, Buffer("literal", 4, data)), 0, dtype))

    def _size(self, size: Size) -> Term:
        return self._number(size, "s64") if isinstance(size, int) else self.add(SizeValue(size))

    def _cast(self, term: Term, dtype: str) -> Term:
        return term if term.dtype == dtype else self.apply("cast", dtype, term)

    def integer(self, size: Size) -> Term:
        """An index or a size, as an s64 term."""
        self.loops.split_for(size)
        total = None
        for atoms, coefficient in linear(size).items() or [((), 0)]:
            factors = [self._atom(atom) for atom in atoms]
            if coefficient != 1 or not atoms:
                factors.append(self._size(coefficient))
            part = factors[0]
            for factor in factors[1:]:
                part = self.apply("mul", "s64", part, factor)
            total = part if total is None else self.apply("add", "s64", total, part)
        assert total is not None
        return total

    def _atom(self, atom: Atom) -> Term:
        if atom.op == "//":
            return self.apply("floor_div", "s64", *map(self.integer, atom.operands))
        return self.add(Counter(atom.of) if atom.op == "loop" else atom.of)

    def _locate(self, element: Element) -> tuple[str, tuple[Size, ...], Term | None]:
        """An access's array, strides and offset. The constant part of the index goes into the array's address."""
        start, strides, rest = self.loops.strides(element.place)
        while strides and strides[-1] == 0:  # so that equal accesses stay equal when loops are added
            strides.pop()
        offset = None if rest == 0 else self.integer(rest)
        address = Address(element.buffer, start * item_bytes(element.dtype))
        name = next((name for name, known in self.arrays.items() if known == address), f"a{len(self.arrays)}")
        self.arrays[name] = address
        return name, tuple(strides), offset

    def load(self, element: Element) -> Term:
        array, strides, offset = self._locate(element)
        return self.add(Load(array, element.dtype, strides, offset))

    def store(self, element: Element, value: Term) -> None:
        array, strides, offset = self._locate(element)
        self.add(Store(array, element.dtype, strides, offset, operand=value))

    def value(self, x: Tensor, index: Index) -> Term:
        while x.op in VIEWS and x.number is None:
            if x.op == "expand":
                axes = [axis for axis, size in enumerate(x.core.shape) if size != x.shape[axis]]
                sizes = [x.shape[axis] for axis in axes]
                self._broadcasts.append((flatten((index[axis] for axis in axes), sizes), algebra.product(sizes)))
            x, index = x.operands[0], self.loops.through(x, index)
        if (x, index) not in self._values:
            self._values[x, index] = self._compute(x, index)
        return self._values[x, index]

    def _computes(self, x: Tensor) -> bool:
        return x in self._own and x not in self.storage.views and x.op in ("map", "reduce", "take", "scan")

    def _compute(self, x: Tensor, index: Index) -> Term:
        if x.number is not None:
            return self._number(x.number, x.dtype)
        if x.op == "iota":
            return self.integer(index[0])
        if x.op == "literal" and x.value is not None and x.count == 1:
            return self._cast(self.integer(sizes_of(x.value)[0]), x.dtype)
        if x is self.product:
            self.product_indices.add(index)
            return self.add(Result(x.dtype, tuple(sorted(self.loops_of(index)))))
        if not self._computes(x):
            return self._cast(self.load(self.storage.element(x, index, self.loops)), x.dtype)
        if len(self.terms) > MOST_TERMS or self._is_tangled(index):
            raise Cut(x)
        self.nodes.add(x.node)
        if x.op == "take":
            source, *indices = x.operands
            return self._cast(self.load(self.taken(source, indices, x.data[0], index)), x.dtype)
        if x.op == "scan":
            self.row = self.loops_of([index[x.data[1][0]]])
            return self.add(Cumulative(x.data[0], self.value(x.operands[0], index), tuple(sorted(self.row)), x.dtype))
        return self._map(x, index) if x.op == "map" else self._reduce(x, index)

    def _is_tangled(self, index: Index) -> bool:
        tangled = [place for place in index if nesting(place) > MOST_NESTING]
        for place in tangled:
            self.loops.split_for(place)
        return bool(tangled)

    def _map(self, x: Tensor, index: Index) -> Term:
        (function, alpha, beta), operands = x.data, x.operands
        if function in ("sub", "cast") and (requantised := self._requantised(x, index)) is not None:
            return requantised
        if function == "div" and self.is_loose and (reciprocal := close_reciprocal(operands[1])):
            return self.apply("mul", x.dtype, self.value(operands[0], index), self._number(reciprocal, x.dtype))
        if function in ("min", "max") and any(map(_is_number, operands)):
            function = "smaller" if function == "min" else "larger"  # one instruction, as only the first can be NaN
            operands = tuple(sorted(operands, key=_is_number))
        terms = tuple(self.value(operand, index) for operand in operands)
        return self.add(Apply("div" if function == "mean" else function, terms, x.dtype, alpha, beta))

    def _requantised(self, x: Tensor, index: Index) -> Term | None:
        """Sums that are quantised, and at once lose their zero point again, are only clipped and rounded."""
        zero, dtype, codes = x.operands[1].number if x.data[0] == "sub" else 0, x.dtype, ""
        for function in ("sub", "cast", "saturate", "add", "round") if zero else ("cast", "saturate"):
            if not (self._computes(x) and x.op == "map" and x.data[0] == function):
                return None
            if function == "add" and x.operands[1].number != zero:
                return None
            codes, x = x.dtype if function == "saturate" else codes, x.operands[0]
        if dtype != "f32" or zero % 1 or codes not in BYTES or not is_affine_in_sums(x):
            return None
        low, high = (self._number(limit - zero, dtype) for limit in (DTYPES[codes].low, DTYPES[codes].high))
        above = self.apply("larger", dtype, self.value(x, index), low)
        return self.apply("round", dtype, self.apply("smaller", dtype, above, high))

    def taken(self, source: Tensor, tensors: Iterable[Tensor], follows: Iterable[int | None], index: Index) -> Element:
        """The element of `source` that a take or a scatter names at this index."""
        indices, places = iter(tensors), list[Size]()
        for axis, size in zip(follows, source.shape, strict=True):
            places.append(self._clamped(next(indices), size, index) if axis is None else index[axis])
        return self.storage.element(source, tuple(places), self.loops)

    def _clamped(self, x: Tensor, size: Size, index: Index) -> Size:
        """An element of a tensor of indices, as an index into an axis of that size."""
        term = self.apply("inside", "s64", self.value(x, index), self.integer(size))
        atom = Atom("term", (), (0, max(algebra.bounds(size)[1] - 1, 1)), 0, str(self.terms.index(term)), term)
        self.loops.limits[atom] = size
        return atom.size

    def _reduce(self, x: Tensor, index: Index) -> Term:
        """Over loops of its own or, where its result is broadcast back over a row, over that row's."""
        (function, axes), source = x.data, x.operands[0]
        sizes = tuple(source.shape[axis] for axis in axes)
        for place in index:
            self.loops.split_for(place)
        row = frozenset().union(*self._scopes) - self.loops_of(index)
        if row:
            inner = self.loops.unflatten(self._row_index(x, row, algebra.product(sizes)), sizes)
        else:
            before = len(self.loops.extents)
            inner, row = self.loops.over(sizes, x), frozenset()
            self._scopes.append(frozenset(range(before, len(self.loops.extents))))
        places = dict(zip(axes, inner, strict=True))
        term = self.value(source, tuple(places.get(axis, place) for axis, place in enumerate(index)))
        return self.add(Reduction(function, term, tuple(sorted(row or self._scopes.pop())), x.dtype))

    def _row_index(self, x: Tensor, row: frozenset[int], count: Size) -> Size:
        """The row must lie in the innermost loops. Inside further ones, each of its elements would reduce it anew."""
        if len(self._scopes) == 1 and self.row in (row, frozenset()):
            self.row = row
        elif len(self._scopes) == 1 or row != self._scopes[-1]:
            raise Cut(x)
        for flat, size in reversed(self._broadcasts):
            offset, strides, rest = self.loops.strides(flat)
            whole = size == count == algebra.product(self.loops.extents[loop] for loop in row)
            if whole and offset == rest == 0 and self.loops_of([flat]) == row and self.loops.dense_order(strides, row):
                return flat
        raise Cut(x)


def _is_number(x: Tensor) -> bool:
    return x.number is not None and not math.isnan(x.number)


def drafted(storage: Storage, groups: Groups, root: Tensor, write: Callable[[FormulaBuilder], T]) -> T:
    """`write` with a fresh formula for the root's group, as often as it takes."""
    splits: Splits = {}
    own = {root, *groups.members.get(root, ())}
    while True:
        try:
            return write(FormulaBuilder(storage, splits, own))
        except Split:
            pass
        except Cut as cut:
            groups.members[cut.tensor] = [
                member for member in groups.members[root] if member.serial < cut.tensor.serial
            ]
            storage.stored(cut.tensor)
