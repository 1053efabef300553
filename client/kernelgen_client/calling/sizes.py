"""A call's runtime sizes: those that arrays show, those derived from them, and their bounds."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kernelgen_client.errors import ArgumentError, LoadError

Expression = Any  # as in a manifest: an integer, the name of a runtime size, or [operator, left, right]

_OPERATORS: Mapping[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "min": min, "max": max,
}  # fmt: skip
_LARGEST = 2**63 - 1  # what a slot holds


class KnownSize(NamedTuple):
    value: int
    argument: str  # the one whose shape showed the size or, for a derived size, completed what it follows from
    derivation: str = ""  # for a derived size, what it follows from: "h is 7 in src"

    def describe(self, name: str) -> str:
        origin = f"because {self.derivation}" if self.derivation else f"in {self.argument}"
        return f"{name} is {self.value} {origin}"


Sizes = dict[str, KnownSize]


def is_derived(name: str, sizes: Sizes) -> bool:
    """Whether the size has been computed. Until then it may be known from the shape of an output."""
    return name in sizes and bool(sizes[name].derivation)


class SizeRules:
    """A manifest's `derived` and `bounds`. Most have neither."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self.derived: Mapping[str, Expression] = manifest.get("derived", {})
        self.bounds: Mapping[str, tuple[int, int]] = manifest.get("bounds", {})
        self.inputs = {name: list(dict.fromkeys(_names(expression))) for name, expression in self.derived.items()}

    def apply(self, sizes: Sizes, argument: str) -> None:
        """Add the derived sizes that `argument`'s shape has made known, and refuse it if it breaks a rule."""
        self._check_bounds(sizes, argument)  # first, since an expression may mean nothing outside its bounds
        for name, inputs in self.inputs.items():
            if all(size in sizes for size in inputs) and not is_derived(name, sizes):
                derivation = " and ".join(sizes[size].describe(size) for size in inputs) or "the config says so"
                sizes[name] = self._derive(name, sizes, argument, derivation)
        self._check_bounds(sizes, argument)

    def _derive(self, name: str, sizes: Sizes, argument: str, derivation: str) -> KnownSize:
        try:
            size = KnownSize(_evaluate(self.derived[name], sizes), argument, derivation)
        except ZeroDivisionError:
            raise ArgumentError(f"{argument}: {name} divides by zero because {derivation}") from None
        if not 0 <= size.value <= _LARGEST:
            raise ArgumentError(f"{argument}: {size.describe(name)}, and no array has such a size")
        if name in sizes and sizes[name].value != size.value:
            raise ArgumentError(f"{argument}: {size.describe(name)}, but {sizes[name].describe(name)}")
        return size

    def _check_bounds(self, sizes: Sizes, argument: str) -> None:
        for name, (low, high) in self.bounds.items():
            if name in sizes and not low <= sizes[name].value <= high:
                needed = f"at least {low}" if sizes[name].value < low else f"at most {high}"
                raise ArgumentError(f"{argument}: {sizes[name].describe(name)}, and this kernel needs {needed}")


def _names(expression: Expression) -> Iterator[str]:
    if isinstance(expression, str):
        yield expression
    elif not isinstance(expression, int):
        operation, *operands = expression
        if operation not in _OPERATORS:
            raise LoadError(f"the kernel's sizes use {operation!r}, which this client does not know; upgrade it")
        for operand in operands:
            yield from _names(operand)


def _evaluate(expression: Expression, sizes: Sizes) -> int:
    if isinstance(expression, int):
        return expression
    if isinstance(expression, str):
        return sizes[expression].value
    operation, left, right = expression
    return _OPERATORS[operation](_evaluate(left, sizes), _evaluate(right, sizes))
