"""A graph's sizes and indices: polynomials in a normal form, so that equal sizes compare equal.

A `Size` is a plain int or a `Polynomial` over *atoms*: the unknowns, and the quotients, minima and maxima that do not
simplify. Every size knows bounds on its value. `==` asks whether two sizes are provably equal.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

from kernelgen.ir.errors import Refused

MAX_TERMS, MAX_DEGREE = 512, 256
MAX_BOUND = 2**65536  # squaring a size again and again would make its bounds too long to compute

# An input's size; the bytes of packed weights; a number read from a tensor during the call; a kernel's loop counter; or
# a value computed in a kernel
Kind = Literal["input", "packed", "read", "loop", "term"]


class Atom:
    """`op` is a `Kind`, or one of `//`, `min`, `max` and `broadcast` applied to `operands`.

    An unknown's `usual` is the size whose typical value it shares.
    """

    def __init__(
        self,
        op: str,
        operands: "tuple[Size, ...]",
        bounds: tuple[int, int],
        usual: "Size | None" = None,
        name: str = "",
        of: Any = None,
    ) -> None:
        self.op, self.operands, (self.low, self.high), self.name, self.of = op, operands, bounds, name, of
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
        return self.low if self.low == self.high else Polynomial({(self,): 1})


Monomial = tuple[Atom, ...]


class Polynomial:
    __array_priority__ = 1  # so that NumPy's integers defer to it

    def __init__(self, terms: dict[Monomial, int]) -> None:
        if len(terms) > MAX_TERMS or max(map(len, terms)) > MAX_DEGREE:
            raise Refused("a size's formula is too long")
        self.terms = dict(sorted(terms.items(), key=lambda term: (len(term[0]), term[0]), reverse=True))
        self.key: tuple[Any, ...] = tuple(
            (tuple(atom.key for atom in atoms), factor) for atoms, factor in self.terms.items()
        )
        self._hash = hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        raise TypeError("this size is known only at run time")

    def __add__(self, other: "Size") -> "Size":
        if not isinstance(other, int | Polynomial):
            return NotImplemented
        return _collect([*self.terms.items(), *terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        if not isinstance(other, int | Polynomial):
            return NotImplemented
        if len(self.terms) * len(terms(other)) > 16 * MAX_TERMS:
            raise Refused("a size's formula is too long")
        return _collect((tuple(sorted(a + b)), x * y) for a, x in self.terms.items() for b, y in terms(other))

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
    """`name` tells it from the other unknowns of its kind, and `of` is what it stands for."""
    return Atom(kind, (), bounds, usual, name, of).size


def terms(size: Size) -> list[tuple[Monomial, int]]:
    """The highest degree first."""
    return list(size.terms.items()) if isinstance(size, Polynomial) else [((), size)] if size else []


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for atoms, factor in parts:
        total[atoms] = total.get(atoms, 0) + factor
    total = {atoms: factor for atoms, factor in total.items() if factor}
    return Polynomial(total) if any(total) else total.get((), 0)


def monomial(atoms: Iterable[Atom], factor: int = 1) -> Size:
    return _collect([(tuple(sorted(atoms)), factor)])


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def as_atom(size: Size) -> Atom | None:
    match terms(size):
        case [((atom,), 1)]:
            return atom
    return None


def unknowns(size: Size) -> Iterator[Atom]:
    """Each once."""
    seen, pending = set[Atom](), [size]
    while pending:
        for atom in (atom for atoms, _ in terms(pending.pop()) for atom in atoms if atom not in seen):
            seen.add(atom)
            pending += atom.operands
            if not atom.operands:
                yield atom


def kinds(size: Size) -> frozenset[str]:
    return frozenset().union(*(atom.kinds for atoms, _ in terms(size) for atom in atoms))


def evaluate(size: Size, value_of: Callable[[Atom], int]) -> int:
    return sum(factor * math.prod(map(value_of, atoms)) for atoms, factor in terms(size))


def typical(size: Size) -> int:
    """An estimate with which planning chooses among plans that all give the same results.

    The inputs' sizes get their typical values only after lowering, so none can decide a value, a rank or an error.
    """
    return evaluate(size, _estimate)


def _estimate(root: Atom) -> int:
    """It keeps its own stack, since a deep network's sizes are long chains of atoms."""
    pending = [root]
    while root.estimate is None:
        atom = pending[-1]
        sources = atom.operands if atom.usual is None else (atom.usual,)
        assert sources, "an input's size has no typical value during lowering"
        if missing := [x for size in sources for atoms, _ in terms(size) for x in atoms if x.estimate is None]:
            pending.append(missing[0])
            continue
        values = list(map(typical, sources))
        value = values[0] // (values[1] or 1) if atom.op == "//" else min(values) if atom.op == "min" else max(values)
        pending.pop().estimate = min(max(value, atom.low), atom.high)
    return root.estimate


def bounds(size: Size) -> tuple[int, int]:
    lowest = highest = 0
    for atoms, factor in terms(size):
        low = high = factor
        for atom in atoms:
            corners = [x * y for x in (low, high) for y in (atom.low, atom.high)]
            low, high = min(corners), max(corners)
        lowest, highest = lowest + low, highest + high
    return lowest, highest


def at_least(a: Size, b: Size) -> bool:
    """Whether a ≥ b is provable."""
    if bounds(a - b)[0] >= 0:
        return True
    most, least = as_atom(a), as_atom(b)
    return bool(
        (least and least.op == "min" and any(bounds(a - x)[0] >= 0 for x in least.operands))
        or (most and most.op == "max" and any(bounds(x - b)[0] >= 0 for x in most.operands))
    )


def _ordered(sizes: Iterable[Size]) -> Shape:
    return tuple(sorted(set(sizes), key=lambda size: repr(size if isinstance(size, int) else size.key)))


def _extreme(op: Literal["min", "max"], a: Size, b: Size) -> Size:
    for large, small in ((a, b), (b, a)):
        if at_least(large, small):
            return small if op == "min" else large
    pick = min if op == "min" else max
    low, high = map(pick, bounds(a), bounds(b))
    return Atom(op, _ordered((a, b)), (low, high)).size


def smaller(a: Size, b: Size) -> Size:
    return _extreme("min", a, b)


def larger(a: Size, b: Size) -> Size:
    return _extreme("max", a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return smaller(larger(size, low), high)


def ceil_div(a: Size, b: Size) -> Size:
    """For a positive divisor."""
    return (a + b - 1) // b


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
    """Of sizes that are equal, apart from those that are 1: 0 if any is, and else the largest."""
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


def _bottom_up(size: Size) -> Iterator[Atom]:
    """Yields each atom once, after those of its operands. It does not recurse, as chains of atoms can be long."""
    seen = set[Atom]()
    pending = [(atom, False) for atoms, _ in terms(size) for atom in atoms]
    while pending:
        atom, is_ready = pending.pop()
        if is_ready:
            yield atom
        elif atom not in seen:
            seen.add(atom)
            pending.append((atom, True))
            pending += [(inner, False) for operand in atom.operands for atoms, _ in terms(operand) for inner in atoms]


def substitute(size: Size, replacements: Mapping[Atom, Size]) -> Size:
    """Rebuilds `size` with some of its atoms replaced, and simplifies it again. A replacement is taken as it is."""
    builders: dict[str, Callable[[Size, Size], Size]] = {
        "//": _floor_divide, "min": smaller, "max": larger, "broadcast": broadcast,
    }  # fmt: skip
    changed: dict[Atom, Size] = {}

    def rebuild(part: Size) -> Size:
        if not any(atom in changed for atoms, _ in terms(part) for atom in atoms):
            return part
        return sum(product(changed.get(x, monomial([x])) for x in atoms) * factor for atoms, factor in terms(part))

    for atom in _bottom_up(size):
        if atom in replacements:
            changed[atom] = replacements[atom]
        elif (operands := tuple(map(rebuild, atom.operands))) != atom.operands:
            changed[atom] = functools.reduce(builders[atom.op], operands)
    return rebuild(size)


def spell(size: Size, depth: int = 3) -> str:
    """For people. Deep parts are left out."""

    def of(atom: Atom, is_alone: bool) -> str:
        if not atom.operands:
            return str(atom.of) if atom.op == "input" else "?"
        inner = [spell(x, depth - 1) if depth else "…" for x in atom.operands]
        if atom.op != "//":
            return f"{atom.op}({', '.join(inner)})"
        quotient = "//".join(part if part.isalnum() else f"({part})" for part in inner)
        return quotient if is_alone else f"({quotient})"

    parts = []
    for atoms, factor in terms(size):
        number = [str(factor)] * (factor != 1 or not atoms)
        parts.append("*".join([*number, *(of(atom, len(number) + len(atoms) == 1) for atom in atoms)]))
    return "+".join(parts).replace("+-", "-") or "0"
