"""Sizes and indices, for graphs and kernels alike: polynomials in a normal form, so that equal sizes compare equal.

A `Size` is a plain int or a `Polynomial` over *atoms*: the unknowns, and the quotients, minima and maxima that do not
simplify. Both have Python's integer operators and the functions below, so one formula serves fixed and runtime sizes.
Every size knows bounds on its value. `==` asks whether two sizes are provably equal. `fold` computes a size.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, TypeVar, overload

from kernelgen.ir.errors import Refused

T = TypeVar("T")

MAX_TERMS = 512
MAX_DEGREE = 256
MAX_BOUND = 2**65536  # squaring a size again and again would make its bounds too long to compute

Kind = Literal[
    "argument",  # a runtime size in a kernel's argument block
    "input",  # the length of an axis of a model's input
    "packed",  # the bytes of a kernel's packed weights
    "read",  # a number that is read from a tensor during the call
    "loop",  # a kernel's loop counter
    "term",  # a value that a kernel computes
]
Operation = Literal["//", "min", "max", "broadcast"]

Operators = Mapping[str, Callable[[Any, Any], Any]]

# What `fold` needs, for Python's integers. Division rounds down.
OPERATORS: Operators = {
    "+": operator.add, "*": operator.mul, "//": operator.floordiv, "min": min, "max": max,
}  # fmt: skip


class Atom:
    """An unknown of the kind `op`, or the operation `op` on `operands`.

    `name` tells an unknown from the others of its kind, and `of` is what it stands for. It has the typical value of
    the size `usual`.
    """

    def __init__(
        self,
        op: Kind | Operation,
        operands: "tuple[Size, ...]",
        bounds: tuple[int, int],
        usual: "Size | None" = None,
        name: str = "",
        of: Any = None,
    ) -> None:
        self.op = op
        self.operands = operands
        self.low, self.high = bounds
        self.name = name
        self.of = of
        if max(-self.low, self.high) > MAX_BOUND:
            raise Refused("a size's formula is too long")
        self.usual = usual
        self.estimate: int | None = None  # its typical value, once that has been asked for
        self.kinds: frozenset[str] = frozenset().union(*map(kinds, operands)) if operands else frozenset([op])
        spelling = repr((op, name, [x if isinstance(x, int) else x.key for x in operands]))
        self.key: str = hashlib.blake2s(spelling.encode(), digest_size=12).hexdigest()  # the same in every process

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: "Atom") -> bool:
        return self.key < other.key

    @property
    def size(self) -> "Size":
        return self.low if self.low == self.high else Polynomial([((self,), 1)])


Monomial = tuple[Atom, ...]
Terms = Sequence[tuple[Monomial, int]]


class Polynomial:
    __array_priority__ = 1  # so that NumPy's integers defer to it

    def __init__(self, terms: Terms) -> None:
        if len(terms) > MAX_TERMS or max(len(atoms) for atoms, _ in terms) > MAX_DEGREE:
            raise Refused("a size's formula is too long")
        # The highest degree comes first. No two terms have the same keys, so the sort looks no further.
        ranked = [(len(atoms), tuple([atom.key for atom in atoms]), factor, atoms) for atoms, factor in terms]
        ranked.sort(reverse=True)
        self.terms = tuple([(atoms, factor) for _, _, factor, atoms in ranked])
        self.key = tuple([(keys, factor) for _, keys, factor, _ in ranked])
        self.kinds: frozenset[str] = frozenset().union(*[atom.kinds for atoms, _ in terms for atom in atoms])
        self.bounds: tuple[int, int] | None = None  # once they have been asked for
        self._hash = hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time")

    def __add__(self, other: "Size") -> "Size":
        return _add(self, other) if isinstance(other, int | Polynomial) else NotImplemented

    def __mul__(self, other: "Size") -> "Size":
        return _multiply(self, other) if isinstance(other, int | Polynomial) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other if isinstance(other, int | Polynomial) else NotImplemented

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return _floor_divide(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self

    def __repr__(self) -> str:
        return spell(self)


Size = int | Polynomial
Shape = tuple[Size, ...]


def unknown(kind: Kind, name: str, bounds: tuple[int, int], usual: Size | None, of: Any = None) -> Size:
    """Makes an unknown, or gives the one value that its bounds allow."""
    return Atom(kind, (), bounds, usual, name, of).size


@functools.cache
def argument(name: str) -> Size:
    """A kernel's runtime size. It has no bounds but its slot's, since the kernel's own checks are made from it."""
    return unknown("argument", name, (0, 2**63 - 1), None, name)


def size_of(fixed: int | None, name: str) -> Size:
    """The size that a config's field stands for. The field is null if each call passes the size."""
    return argument(name) if fixed is None else fixed


def terms(size: Size) -> Terms:
    """Lists each product of atoms with its factor, the highest degree first."""
    if isinstance(size, Polynomial):
        return size.terms
    return (((), size),) if size else ()


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for atoms, factor in parts:
        total[atoms] = total.get(atoms, 0) + factor
    left = [term for term in total.items() if term[1]]
    return Polynomial(left) if any(atoms for atoms, _ in left) else total.get((), 0)


_ARGUMENTS = frozenset(["argument"])


def _memoized(operation: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    """Caches results for kernels' sizes, whose formulas every candidate schedule repeats.

    Graphs' sizes are not cached, since unknowns of two graphs may have one name and differ in their bounds.
    """
    cached = functools.lru_cache(maxsize=4096, typed=True)(operation)

    def apply(a: Size, b: Size) -> Size:
        is_kernels = (isinstance(a, int) or kinds(a) == _ARGUMENTS) and (isinstance(b, int) or kinds(b) == _ARGUMENTS)
        return cached(a, b) if is_kernels else operation(a, b)

    return apply


@_memoized
def _add(a: Size, b: Size) -> Size:
    return a if b == 0 else _collect([*terms(a), *terms(b)])


@_memoized
def _multiply(a: Size, b: Size) -> Size:
    if len(terms(a)) * len(terms(b)) > 16 * MAX_TERMS:
        raise Refused("a size's formula is too long")
    return a if b == 1 else _collect((tuple(sorted(p + q)), x * y) for p, x in terms(a) for q, y in terms(b))


def monomial(atoms: Iterable[Atom], factor: int = 1) -> Size:
    return _collect([(tuple(sorted(atoms)), factor)])


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def as_atom(size: Size) -> Atom | None:
    match terms(size):
        case [((atom,), 1)]:
            return atom
    return None


def _atoms(sizes: Iterable[Size]) -> list[Atom]:
    return [atom for size in sizes if isinstance(size, Polynomial) for atoms, _ in size.terms for atom in atoms]


def _bottom_up(size: Size, sources: Callable[[Atom], Iterable[Size]]) -> Iterator[Atom]:
    """Yields each atom once, after those of its sources. It does not recurse, as chains of atoms can be long."""
    seen = set[Atom]()
    pending = [(atom, False) for atom in _atoms([size])]
    while pending:
        atom, is_ready = pending.pop()
        if is_ready:
            yield atom
        elif atom not in seen:
            seen.add(atom)
            pending.append((atom, True))
            pending += [(inner, False) for inner in _atoms(sources(atom))]


def unknowns(size: Size) -> Iterator[Atom]:
    """Yields each of the size's unknowns once."""
    return (atom for atom in _bottom_up(size, lambda atom: atom.operands) if not atom.operands)


def kinds(size: Size) -> frozenset[str]:
    return size.kinds if isinstance(size, Polynomial) else frozenset()


def fold(
    size: Size,
    value_of: Callable[[Atom], T],
    operators: Mapping[str, Callable[[T, T], T]] = OPERATORS,
    number: Callable[[int], Any] = int,
    known: MutableMapping[Atom, T] | None = None,
) -> T:
    """Computes a size from its unknowns' values, which may be ints, generated code, registers, JSON or other sizes.

    `operators` has the keys of OPERATORS, and may have "broadcast". `number` makes a constant. Each atom is computed
    once and added to `known`, and one that is already there is not looked into.
    """
    values = {} if known is None else known

    def polynomial(part: Size) -> T:
        products: list[T] = []
        for atoms, factor in terms(part):
            factors = [values[atom] for atom in atoms]
            if factor != 1 or not atoms:
                factors.append(number(factor))
            products.append(functools.reduce(operators["*"], factors))
        return functools.reduce(operators["+"], products or [number(0)])

    def spelled_out_broadcast(a: T, b: T) -> T:
        is_not_empty = operators["min"](operators["min"](a, b), number(1))
        return operators["*"](is_not_empty, operators["max"](a, b))

    operations = {"broadcast": spelled_out_broadcast, **operators}
    for atom in _bottom_up(size, lambda atom: () if atom in values else atom.operands):
        if atom in values:
            continue
        if atom.operands:
            values[atom] = functools.reduce(operations[atom.op], map(polynomial, atom.operands))
        else:
            values[atom] = value_of(atom)
    return polynomial(size)


def evaluate(size: Size, value_of: Callable[[str], T], operators: Operators = OPERATORS) -> T | int:
    """Folds a size whose unknowns are given by name."""
    return size if isinstance(size, int) else fold(size, lambda atom: value_of(atom.name), operators)


def to_json(size: Size) -> Any:
    """Writes a size as a manifest has it: a number, a name, or `[operator, left, right]`."""
    return evaluate(size, str, {op: functools.partial(lambda *parts: list(parts), op) for op in OPERATORS})


def from_json(size: int | str) -> Size:
    """Reads a size of a kernel's config, which is a number or the name of an argument."""
    return argument(size) if isinstance(size, str) else size


def substitute(size: Size, replacements: Mapping[Atom, Size]) -> Size:
    """Rebuilds `size` with some of its atoms replaced, and simplifies it again. A replacement is taken as it is."""
    if not any(atom in replacements for atom in _bottom_up(size, lambda atom: atom.operands)):
        return size
    operators = {**OPERATORS, "//": _floor_divide, "min": smaller, "max": larger, "broadcast": broadcast}
    return fold(size, lambda atom: atom.size, operators, known=dict(replacements))


_ESTIMATORS: Operators = {**OPERATORS, "//": lambda a, b: a // (b or 1), "broadcast": max}


def typical(size: Size) -> int:
    """An estimate with which planning chooses among plans that all give the same results.

    The inputs' sizes get their typical values only after lowering, so none can decide a value, a rank or an error.
    """
    if isinstance(size, int):
        return size
    estimates: dict[Atom, int] = {}

    def sources(atom: Atom) -> Shape:
        if atom.estimate is not None:
            return ()
        return atom.operands if atom.usual is None else (atom.usual,)

    def usual(atom: Atom) -> int:
        assert atom.usual is not None, "an input's size has no typical value during lowering"
        return fold(atom.usual, usual, known=estimates)

    for atom in _bottom_up(size, sources):
        if atom.estimate is None:
            value = fold(monomial([atom]), usual, _ESTIMATORS, known=estimates)
            atom.estimate = min(max(value, atom.low), atom.high)
        estimates[atom] = atom.estimate
    return fold(size, usual, known=estimates)


def bounds(size: Size) -> tuple[int, int]:
    if not isinstance(size, Polynomial):
        return size, size
    if size.bounds is None:
        lowest = highest = 0
        for atoms, factor in size.terms:
            low = high = factor
            for atom in atoms:
                corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
                low, high = min(corners), max(corners)
            lowest += low
            highest += high
        size.bounds = lowest, highest
    return size.bounds


def at_least(a: Size, b: Size) -> bool:
    """True if a ≥ b is provable."""
    if _exceeds(a, b):
        return True
    most, least = as_atom(a), as_atom(b)
    if least and least.op == "min" and any(_exceeds(a, x) for x in least.operands):
        return True
    return most is not None and most.op == "max" and any(_exceeds(x, b) for x in most.operands)


def _exceeds(a: Size, b: Size) -> bool:
    """True if the bounds of a - b show that a ≥ b."""
    if isinstance(a, int) or isinstance(b, int):  # nothing can cancel, so there is no need to subtract
        return bounds(a)[0] >= bounds(b)[1]
    return bounds(a - b)[0] >= 0


def _ordered(sizes: Iterable[Size]) -> Shape:
    return tuple(sorted(set(sizes), key=lambda size: repr(size if isinstance(size, int) else size.key)))


def _extreme(op: Literal["min", "max"], a: Size, b: Size) -> Size:
    for large, small in ((a, b), (b, a)):
        if at_least(large, small):
            return small if op == "min" else large
    low, high = map(OPERATORS[op], bounds(a), bounds(b))
    return Atom(op, _ordered((a, b)), (low, high)).size


@_memoized
def smaller(a: Size, b: Size) -> Size:
    return _extreme("min", a, b)


@_memoized
def larger(a: Size, b: Size) -> Size:
    return _extreme("max", a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return smaller(larger(size, low), high)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Size, b: Size) -> Size: ...
def ceil_div(a: Size, b: Size) -> Size:
    """The divisor must be positive."""
    return (a + (b - 1)) // b


@overload
def round_up(size: int, unit: int) -> int: ...
@overload
def round_up(size: Size, unit: Size) -> Size: ...
def round_up(size: Size, unit: Size) -> Size:
    return ceil_div(size, unit) * unit


@overload
def evenly(size: int, most: int, unit: int = 1) -> int: ...
@overload
def evenly(size: Size, most: Size, unit: int = 1) -> Size: ...
def evenly(size: Size, most: Size, unit: int = 1) -> Size:
    """The length, a multiple of `unit`, of the fewest nearly equal pieces of `size` that are about `most` or less."""
    size = larger(size, 1)
    count = ceil_div(size, larger(most // unit, 1) * unit)
    return ceil_div(size, count * unit) * unit


def less(a: Size, b: Size) -> Size:
    """1 if a < b, and else 0."""
    return clamp(b - a, 0, 1)


def differs(a: Size, b: Size) -> Size:
    return less(a, b) + less(b, a)


def choose(condition: Size, yes: Size, no: Size) -> Size:
    """`condition` is 0 or 1."""
    return no + condition * (yes - no)


def broadcast_members(size: Size) -> Shape:
    atom = as_atom(size)
    return atom.operands if atom and atom.op == "broadcast" else (size,)


def broadcast(a: Size, b: Size) -> Size:
    """The length to which two axes broadcast, given that they are equal or one is 1."""
    members = _ordered(size for size in (*broadcast_members(a), *broadcast_members(b)) if size != 1)
    if len(members) < 2:
        return members[0] if members else 1
    for member in sorted(members, key=lambda size: not isinstance(size, int)):
        if differs(member, 1) == 1:
            return member
    lows, highs = zip(*map(bounds, members), strict=True)
    return Atom("broadcast", members, (max(min(lows), 0), max(highs))).size


def divide_exactly(a: Size, b: Size) -> Size | None:
    """The polynomial that gives `a` when it is multiplied by `b`, if there is one."""
    if b == 0:
        return None
    quotient: Size = 0
    leading, divisor = terms(b)[0]
    for _ in range(MAX_TERMS):
        if a == 0:
            return quotient
        atoms, factor = terms(a)[0]
        rest = list(atoms)
        for atom in leading:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % divisor:
            return None
        part = monomial(rest, factor // divisor)
        quotient, a = quotient + part, a - part * b
    return None


@_memoized
def _floor_divide(a: Size, b: Size) -> Size:
    """During a call, a division by 0 gives 0."""
    if b == 0:
        raise Refused("a size is divided by 0")
    if (exact := divide_exactly(a, b)) is not None:
        return exact
    if not isinstance(b, int):
        low, high = bounds(a)
        reach = max(high, -low)
        positive = low >= 0 and bounds(b)[0] >= 0
        return Atom("//", (a, b), (0 if positive else -reach, reach)).size
    if b < 0:
        return -a // -b
    whole = _collect((atoms, factor // b) for atoms, factor in terms(a))
    rest = a - whole * b
    common = math.gcd(b, *(factor for atoms, factor in terms(rest) if atoms))
    rest, b = _collect((atoms, factor // common) for atoms, factor in terms(rest)), b // common
    constant = dict(terms(rest)).get((), 0)
    if (inner := as_atom(rest - constant)) and inner.op == "//" and isinstance(by := inner.operands[1], int):
        return whole + (inner.operands[0] + constant * by) // (by * b)
    low, high = bounds(rest)
    return whole + Atom("//", (rest, b), (low // b, high // b)).size


def spell(size: Size, depth: int = 3) -> str:
    """Writes a size for people, as Python reads it. What is nested more than `depth` deep is left out."""

    def of(atom: Atom, is_alone: bool) -> str:
        if not atom.operands:
            return str(atom.of) if atom.op in ("input", "argument") else "?"
        inner = [spell(x, depth - 1) if depth else "…" for x in atom.operands]
        if atom.op != "//":
            return f"{atom.op}({', '.join(inner)})"
        quotient = "//".join(part if part.isalnum() else f"({part})" for part in inner)
        return quotient if is_alone else f"({quotient})"

    parts = []
    for atoms, factor in terms(size):
        factors = [of(atom, is_alone=factor == 1 and len(atoms) == 1) for atom in atoms]
        if factor != 1 or not atoms:
            factors.insert(0, str(factor))
        parts.append("*".join(factors))
    return "+".join(parts).replace("+-", "-") or "0"
