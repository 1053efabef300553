"""Sizes as expressions of the sizes that a call decides.

A `Size` is a plain int or an `Expression`. Both have Python's integer operators and the functions below, and ints
fold, so one formula serves fixed and runtime sizes.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

T = TypeVar("T")

# Division rounds down, as Python's does.
OPERATORS: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "min": min, "max": max,
}  # fmt: skip
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "//": 1}  # on the right


class Expression:
    def __add__(self, other: "Size") -> "Size":
        return _combine("+", self, other)

    def __mul__(self, other: "Size") -> "Size":
        return _combine("*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Size") -> "Size":
        return self + -other if isinstance(other, int) else _combine("-", self, other)

    def __rsub__(self, other: int) -> "Size":
        return _combine("-", other, self)

    def __floordiv__(self, other: "Size") -> "Size":
        return _combine("//", self, other)

    def __rfloordiv__(self, other: int) -> "Size":
        return _combine("//", other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is known only at run time")


@dataclass(frozen=True)
class Named(Expression):
    """A runtime size."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Operation(Expression):
    op: str
    left: "Size"
    right: "Size"

    def __str__(self) -> str:
        if self.op.isalpha():
            return f"{self.op}({self.left}, {self.right})"
        if self.op == "+" and isinstance(self.right, int) and self.right < 0:
            return f"({self.left} - {-self.right})"
        return f"({self.left} {self.op} {self.right})"


Size = int | Expression


def _combine(op: str, left: Size, right: Size) -> Size:
    if not isinstance(right, int):
        return Operation(op, left, right)
    if isinstance(left, int):
        return int(OPERATORS[op](left, right))
    if op in ("+", "*") and isinstance(left, Operation) and left.op == op and isinstance(left.right, int):
        return _combine(op, left.left, _combine(op, left.right, right))
    return left if _NEUTRAL.get(op) == right else Operation(op, left, right)


def size_of(fixed: int | None, name: str) -> Size:
    """A config's field, which is null if the call decides it."""
    return Named(name) if fixed is None else fixed


def smaller(a: Size, b: Size) -> Size:
    return _combine("min", a, b)


def larger(a: Size, b: Size) -> Size:
    return _combine("max", a, b)


@overload
def ceil_div(size: int, unit: int) -> int: ...
@overload
def ceil_div(size: Size, unit: Size) -> Size: ...
def ceil_div(size: Size, unit: Size) -> Size:
    return (size + (unit - 1)) // unit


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
    count = ceil_div(larger(size, 1), larger(most // unit, 1) * unit)
    return ceil_div(larger(size, 1), count * unit) * unit


def evaluate(
    size: Size, value_of: Callable[[str], T], operators: Mapping[str, Callable[[Any, Any], Any]] = OPERATORS
) -> T | int:
    """With other `operators`, this can also give code that computes the size."""
    done: dict[int, T | int] = {}

    def visit(part: Size) -> T | int:
        if isinstance(part, Operation):
            if id(part) not in done:
                done[id(part)] = operators[part.op](visit(part.left), visit(part.right))
            return done[id(part)]
        return value_of(part.name) if isinstance(part, Named) else operator.index(part)  # type: ignore[arg-type]

    return visit(size)


def to_json(size: Size) -> Any:
    """As a manifest has it: a number, a name, or `[operator, left, right]`."""
    if isinstance(size, Operation):
        return [size.op, to_json(size.left), to_json(size.right)]
    return size.name if isinstance(size, Named) else size
