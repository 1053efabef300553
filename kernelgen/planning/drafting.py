"""From a group of tensors to the terms of one kernel's formula.

A draft never fails. It reports what would make it better or complete: finer cuts of its loops, and a tensor that must
be stored first.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

import numpy as np

from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Size
from kernelgen.ir.folding import sizes_of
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
from kernelgen.ir.nodes import Indices, Iota, Map, Reduce, Requantize, Scan, Take
from kernelgen.ir.patterns import Cast, Sub
from kernelgen.ir.products import Scores
from kernelgen.ir.tensors import Expand, Literal, Tensor, TensorView
from kernelgen.planning.indexing import Cuts, Index, Loops, flatten, linear, nesting, varies
from kernelgen.planning.steps import Address, Buffer
from kernelgen.planning.storage import Element, Storage, item_bytes

T = TypeVar("T")
MOST_TERMS = 400
MOST_NESTING = 3  # of the divisions in an index, whose length doubles with each


class Draft:
    """A formula in the making. Its terms' axes are the loops as they were made, and their strides are expressions."""

    def __init__(self, storage: Storage, cuts: Cuts, own: Collection[Tensor], unstorable: Collection[Tensor]) -> None:
        """It computes the tensors in `own` that are not yet stored, and loads all others."""
        self.storage = storage
        self.loops = Loops(cuts)
        self.terms: list[Term] = []  # in the order in which they were made
        self.arrays: dict[str, Address] = {}
        self.missing: Tensor | None = None  # the first tensor that it must load, and that is not in memory
        self.loads_numbers = False  # f32 numbers become arguments, so that layers with other scales share the code
        self.row: frozenset[int] = frozenset()  # the result's loops that reductions run over too
        self.key: Size = 0  # in attention, the index along the row
        self.product: Tensor | None = None  # the one whose sums are at hand
        self.product_indices: set[Index] = set()
        self.nodes: set[int] = set()
        self._own = own
        self._unstorable = unstorable
        self._by_content: dict[Hashable, Term] = {}
        self._literals: dict[bytes, Buffer] = {}
        self._values: dict[tuple[Tensor, Index], Term] = {}
        self._scopes: list[frozenset[int]] = []  # the result's loops, then those of each reduction on the way here
        self._broadcasts: list[tuple[Size, Size]] = []  # the flat indices that broadcasts dropped, and their counts

    def over(self, x: Tensor) -> Index:
        """Makes the result's loops."""
        index = self.loops.over(x.shape)
        self.begin()
        return index

    def begin(self) -> None:
        """The loops so far are the result's."""
        self._scopes = [frozenset(range(len(self.loops.extents)))]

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
        return self.load(Element(Address(self._literals.setdefault(data, Buffer("literal", 4, data=data))), 0, dtype))

    def _size(self, size: Size) -> Term:
        return self._number(size, "s64") if isinstance(size, int) else self.add(SizeValue(size))

    def _cast(self, term: Term, dtype: str) -> Term:
        return term if term.dtype == dtype else self.apply("cast", dtype, term)

    def integer(self, size: Size) -> Term:
        """An index or a size, as an s64 term."""
        self.loops.suggest_cut(size)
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
        address = Address(element.array.buffer, element.array.offset + start * item_bytes(element.dtype))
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
        while isinstance(x, TensorView) and x.number is None:
            if isinstance(x, Expand):
                axes = [axis for axis, size in enumerate(x.source.shape) if size != x.shape[axis]]
                sizes = [x.shape[axis] for axis in axes]
                self._broadcasts.append((flatten((index[axis] for axis in axes), sizes), algebra.product(sizes)))
            index = self.loops.through(x, index)
            x = x.source
        if (x, index) not in self._values:
            self._values[x, index] = self._term(x, index)
        return self._values[x, index]

    def _term(self, x: Tensor, index: Index) -> Term:
        if x.number is not None:
            return self._number(x.number, x.dtype)
        if isinstance(x, Iota):
            return self.integer(index[0])
        if isinstance(x, Literal) and x.value is not None and x.count == 1:
            return self._cast(self.integer(sizes_of(x.value)[0]), x.dtype)
        if x is self.product:
            self.product_indices.add(index)
            return self._at_hand(x, index)
        if x in self.storage:
            return self._cast(self.load(self.storage.element(x, index, self.loops)), x.dtype)
        computed = self._computed(x, index) if x in self._own and self._has_room(x, index) else None
        if computed is None:
            return self._stand_in(x, x, index)
        self.nodes.add(x.node)
        return computed

    def _at_hand(self, x: Tensor, index: Index) -> Term:
        return self.add(Result(x.dtype, tuple(sorted(self.loops_of(index)))))

    def _stand_in(self, unstored: Tensor, x: Tensor, index: Index) -> Term:
        """A stand-in for an element of `x`. It lets the draft go on, and find all the cuts that it wants."""
        self.missing = self.missing or unstored
        return self._at_hand(x, index)

    def _has_room(self, x: Tensor, index: Index) -> bool:
        tangled = [place for place in index if nesting(place) > MOST_NESTING]
        for place in tangled:
            self.loops.suggest_cut(place)
        return x in self._unstorable or (not tangled and len(self.terms) <= MOST_TERMS)

    def _computed(self, x: Tensor, index: Index) -> Term | None:
        match x:
            case Sub(Cast(Requantize() as codes, dtype="f32") as widened, zero) if (
                zero.number == codes.zero_point and self._fuses(widened, codes)
            ):
                return self._without_zero_point(codes, index)
            case Cast(Requantize(zero_point=0) as codes, dtype="f32") if self._fuses(codes):
                return self._without_zero_point(codes, index)
            case Requantize(source, zero_point):
                value = self.value(source, index)
                if zero_point:
                    value = self.apply("add", "f32", self.apply("round", "f32", value), self._number(zero_point, "f32"))
                return self.apply("saturate", x.dtype, value)
            case Map():
                return self._map(x, index)
            case Take(source) if source.base not in self.storage:
                return self._stand_in(source.base, x, index)
            case Take(source, indices):
                return self._cast(self.load(self.taken(source, indices, index)), x.dtype)
            case Scan(function, source, axis):
                self.row = self.loops_of([index[axis]])
                return self.add(Cumulative(function, self.value(source, index), tuple(sorted(self.row)), x.dtype))
            case Reduce():
                return self._reduce(x, index)
        return None

    def _fuses(self, *tensors: Tensor) -> bool:
        return all(x in self._own and x not in self.storage for x in tensors)

    def _without_zero_point(self, codes: Requantize, index: Index) -> Term:
        """Sums that are quantised, and at once lose their zero point again, are only clipped and rounded."""
        limits = DTYPES[codes.dtype]
        low = self._number(limits.low - codes.zero_point, "f32")
        high = self._number(limits.high - codes.zero_point, "f32")
        above = self.apply("larger", "f32", self.value(codes.source, index), low)
        self.nodes.add(codes.node)
        return self.apply("round", "f32", self.apply("smaller", "f32", above, high))

    def _map(self, x: Map, index: Index) -> Term:
        function, arguments = x.function, x.arguments
        if function in ("min", "max") and any(map(_is_number, arguments)):
            function = "smaller" if function == "min" else "larger"  # one instruction, as only the first can be NaN
            arguments = tuple(sorted(arguments, key=_is_number))
        terms = tuple(self.value(argument, index) for argument in arguments)
        return self.add(Apply("div" if function == "mean" else function, terms, x.dtype, x.alpha, x.beta))

    def taken(self, source: Tensor, indices: Indices, index: Index) -> Element:
        """The element of `source` that a take or a scatter names at this index."""
        places = tuple(
            index[each] if isinstance(each, int) else self._clamped(each, size, index)
            for each, size in zip(indices, source.shape, strict=True)
        )
        return self.storage.element(source, places, self.loops)

    def _clamped(self, x: Tensor, size: Size, index: Index) -> Size:
        """An element of a tensor of indices, as an index into an axis of that size."""
        return self.as_index(self.apply("inside", "s64", self.value(x, index), self.integer(size)), size)

    def as_index(self, term: Term, size: Size) -> Size:
        """An s64 term, which lies below that size, as a part of an index."""
        atom = Atom("term", (), (0, max(algebra.bounds(size)[1] - 1, 1)), 0, str(self.terms.index(term)), term)
        self.loops.limits[atom] = size
        return atom.size

    def _reduce(self, x: Reduce, index: Index) -> Term | None:
        """Over loops of its own or, where its result is broadcast back over a row, over that row's."""
        sizes = tuple(x.source.shape[axis] for axis in x.axes)
        for place in index:
            self.loops.suggest_cut(place)
        if x in self._unstorable:
            row = self.row
        else:
            row = frozenset().union(*self._scopes) - self.loops_of(index)
            if row and isinstance(self.product, Scores):
                return None  # attention may skip keys, and this reduction needs them all
        if row:
            flat = self.key if x in self._unstorable else self._row_index(row, algebra.product(sizes))
            if flat is None:
                return None
            inner = self.loops.unflatten(flat, sizes)
        else:
            before = len(self.loops.extents)
            inner = self.loops.over(sizes, x)
            self._scopes.append(frozenset(range(before, len(self.loops.extents))))
        places = dict(zip(x.axes, inner, strict=True))
        term = self.value(x.source, tuple(places.get(axis, place) for axis, place in enumerate(index)))
        return self.add(Reduction(x.function, term, tuple(sorted(row or self._scopes.pop())), x.dtype))

    def _row_index(self, row: frozenset[int], count: Size) -> Size | None:
        """The row must lie in the innermost loops. Inside further ones, each of its elements would reduce it anew."""
        is_outermost = len(self._scopes) == 1
        if row != ((self.row or row) if is_outermost else self._scopes[-1]):
            return None
        for flat, size in reversed(self._broadcasts):
            offset, strides, rest = self.loops.strides(flat)
            is_whole = size == count == algebra.product(self.loops.extents[loop] for loop in row)
            if (
                is_whole
                and offset == rest == 0
                and self.loops_of([flat]) == row
                and self.loops.dense_order(strides, row)
            ):
                self.row = row if is_outermost else self.row
                return flat
        return None


def _is_number(x: Tensor) -> bool:
    return x.number is not None and not math.isnan(x.number)


def drafted(
    write: Callable[[Draft], T], storage: Storage, own: Collection[Tensor], unstorable: Collection[Tensor]
) -> tuple[Draft, T]:
    """What `write` makes and gives, with the loops cut as finely as removes divisions."""
    cuts: Cuts = {}
    while True:
        draft = Draft(storage, cuts, own, unstorable)
        result = write(draft)
        if not draft.loops.finer_cuts:
            return draft, result
        cuts = {**cuts, **draft.loops.finer_cuts}
