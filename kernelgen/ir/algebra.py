"""Sizes and indices, for graphs and kernels alike: polynomials in a normal form, so that equal sizes compare equal.

A `Size` is a plain int or a `Polynomial` over *atoms*: the unknowns, and the quotients, minima and maxima that do not
simplify. Both have Python's integer operators and the functions below, so one formula serves fixed and runtime sizes.
Every size knows bounds on its value. `==` asks whether two sizes are provably equal. `fold` computes a size.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Literal, TypeVar, overload

from kernelgen.ir.polynomials import (
    Atom,
    Kind,
    Polynomial,
    Shape,
    Size,
    as_atom,
    bounds,
    divide_exactly,
    floor_divide,
    kinds,
    memoized,
    monomial,
    spell,
    terms,
)

# What is taken from `polynomials` and offered here too
__all__ = [
    "Atom", "Kind", "Polynomial", "Shape", "Size", "as_atom", "bounds",
    "divide_exactly", "kinds", "monomial", "spell", "terms",
]  # fmt: skip

T = TypeVar("T")

Operators = Mapping[str, Callable[[Any, Any], Any]]

# What `fold` needs, for Python's integers. Division rounds down.
OPERATORS: Operators = {
    "+": operator.add, "*": operator.mul, "//": operator.floordiv, "min": min, "max": max,
}  # fmt: skip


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


def product(sizes: Iterable[Size]) -> Size:
    fixed = 1  # apart, as each product with a polynomial is slow
    free: Size = 1
    for size in sizes:
        if isinstance(size, int):
            fixed *= size
        else:
            free *= size
    return free * fixed


def common_factor(size: Size) -> int:
    """A number that divides every value of the size."""
    return math.gcd(*(factor for _, factor in terms(size)))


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


@functools.lru_cache(maxsize=1024)
def _in_order(size: Size) -> list[Atom]:
    """The atoms of a kernel's size, each after its operands'. Schedules and kernels fold one size many times."""
    return list(_bottom_up(size, lambda atom: atom.operands))


def unknowns(size: Size) -> Iterator[Atom]:
    """Yields each of the size's unknowns once."""
    return (atom for atom in _bottom_up(size, lambda atom: atom.operands) if not atom.operands)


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
    is_plain = known is None and kinds(size) <= {"argument"}
    for atom in _in_order(size) if is_plain else _bottom_up(size, lambda x: () if x in values else x.operands):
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
    operators = {**OPERATORS, "//": floor_divide, "min": smaller, "max": larger, "broadcast": broadcast}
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


@memoized
def smaller(a: Size, b: Size) -> Size:
    return _extreme("min", a, b)


@memoized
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
    return (a + (b - 1)) // b if isinstance(a, int) else _ceil_div(a, b)


@memoized
def _ceil_div(a: Size, b: Size) -> Size:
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
