"""A call's runtime sizes: those that arrays show, those derived from them, and their bounds."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from kernelgen_client.errors import ArgumentError, LoadError

T = TypeVar("T")
Expression = Any  # as in a manifest: an integer, the name of a runtime size, or [operator, left, right]

_OPERATORS: Mapping[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "min": min, "max": max,
}  # fmt: skip
_LARGEST = 2**63 - 1  # what a slot holds


def fold(expression: Expression, leaf: Callable[[int | str], T], apply: Callable[[str, T, T], T]) -> T:
    """Computes an expression. `leaf` gives the value of a number or a name, and `apply` that of an operation."""
    if isinstance(expression, int | str):
        return leaf(expression)
    operation, *operands = expression
    if operation not in _OPERATORS:
        raise LoadError(f"the kernel's sizes use {operation!r}, which this client does not know; upgrade it")
    return apply(operation, *(fold(operand, leaf, apply) for operand in operands))


class KnownSize(NamedTuple):
    value: int
    argument: str  # the one whose shape showed the size or, for a derived size, completed what it follows from
    derivation: str = ""  # for a derived size, what it follows from: "h is 7 in src"

    def describe(self, name: str) -> str:
        origin = f"because {self.derivation}" if self.derivation else f"in {self.argument}"
        return f"{name} is {self.value} {origin}"


Sizes = dict[str, KnownSize]


def is_derived(name: str, sizes: Sizes) -> bool:
    """True if the size has been computed. Until then it may be known from the shape of an output."""
    return name in sizes and bool(sizes[name].derivation)


class SizeRules:
    """Applies a manifest's `derived` and `bounds`. Most manifests have neither."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self.derived: Mapping[str, Expression] = manifest.get("derived", {})
        self.bounds: Mapping[str, tuple[int, int]] = manifest.get("bounds", {})
        self.inputs = {name: _names_in(expression) for name, expression in self.derived.items()}

    def apply(self, sizes: Sizes, argument: str) -> None:
        """Add the derived sizes that `argument`'s shape has made known, and refuse it if it breaks a rule."""
        self._check_bounds(sizes, argument)  # first, since an expression may mean nothing outside its bounds
        for name, inputs in self.inputs.items():
            if all(size in sizes for size in inputs) and not is_derived(name, sizes):
                derivation = " and ".join(sizes[size].describe(size) for size in inputs) or "the config says so"
                sizes[name] = self._derive(name, sizes, argument, derivation)
        self._check_bounds(sizes, argument)

    def _derive(self, name: str, sizes: Sizes, argument: str, derivation: str) -> KnownSize:
        def value_of(leaf: int | str) -> int:
            return sizes[leaf].value if isinstance(leaf, str) else leaf

        try:
            value = fold(self.derived[name], value_of, lambda operation, a, b: _OPERATORS[operation](a, b))
        except ZeroDivisionError:
            raise ArgumentError(f"{argument}: {name} divides by zero because {derivation}") from None
        size = KnownSize(value, argument, derivation)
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


def _names_in(expression: Expression) -> list[str]:
    names = fold(expression, lambda leaf: [leaf] if isinstance(leaf, str) else [], lambda _, a, b: a + b)
    return list(dict.fromkeys(names))
