"""The normal form of a size, with its sum, product and quotient. Other modules take these from `algebra`."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from kernelgen.ir.errors import Refused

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
        # The highest degree comes first. No two terms have the same keys, so the sort looks no further.
        ranked = [(len(atoms), tuple([atom.key for atom in atoms]), factor, atoms) for atoms, factor in terms]
        ranked.sort(reverse=True)
        degree = ranked[0][0]
        if len(terms) > MAX_TERMS or degree > MAX_DEGREE:
            raise Refused("a size's formula is too long")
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
        if not isinstance(other, Size):
            return NotImplemented
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: "Size") -> "Size":
        if not isinstance(other, Size):
            return NotImplemented
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other if isinstance(other, Size) else NotImplemented

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    def __floordiv__(self, other: "Size") -> "Size":
        return floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return floor_divide(other, self)

    def __mod__(self, other: "Size") -> "Size":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Size":
        return other - other // self * self

    def __repr__(self) -> str:
        return spell(self)


Size = int | Polynomial
Shape = tuple[Size, ...]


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


def memoized(operation: Callable[[Size, Size], Size]) -> Callable[[Size, Size], Size]:
    """Caches results for kernels' sizes, whose formulas every candidate schedule repeats.

    Graphs' sizes are not cached, since unknowns of two graphs may have one name and differ in their bounds.
    """
    cached = functools.lru_cache(maxsize=4096, typed=True)(operation)

    def apply(a: Size, b: Size) -> Size:
        for size in (a, b):
            if isinstance(size, Polynomial) and size.kinds != _ARGUMENTS:
                return operation(a, b)
        return cached(a, b)

    return apply


@memoized
def _add(a: Size, b: Size) -> Size:
    return _collect([*terms(a), *terms(b)])


@memoized
def _multiply(a: Size, b: Size) -> Size:
    if isinstance(b, int):
        return Polynomial([(atoms, factor * b) for atoms, factor in terms(a)])
    if len(terms(a)) * len(terms(b)) > 16 * MAX_TERMS:
        raise Refused("a size's formula is too long")
    return _collect((tuple(sorted(p + q)), x * y) for p, x in terms(a) for q, y in terms(b))


def monomial(atoms: Iterable[Atom], factor: int = 1) -> Size:
    ordered = tuple(sorted(atoms))
    return Polynomial([(ordered, factor)]) if ordered and factor else factor


def as_atom(size: Size) -> Atom | None:
    match terms(size):
        case [((atom,), 1)]:
            return atom
    return None


def kinds(size: Size) -> frozenset[str]:
    return size.kinds if isinstance(size, Polynomial) else frozenset()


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
        quotient += part
        a -= part * b
    return None


@memoized
def floor_divide(a: Size, b: Size) -> Size:
    """During a call, a division by 0 gives 0."""
    if b == 0:
        raise Refused("a size is divided by 0")
    exact = divide_exactly(a, b)
    if exact is not None:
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
    rest = _collect((atoms, factor // common) for atoms, factor in terms(rest))
    b //= common
    constant = dict(terms(rest)).get((), 0)
    inner = as_atom(rest - constant)
    if inner and inner.op == "//" and isinstance(inner.operands[1], int):  # a quotient of a quotient is one division
        dividend, divisor = inner.operands
        return whole + (dividend + constant * divisor) // (divisor * b)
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
