"""The tables of translations, by the names of ATen's overloads, such as `add.Tensor`. `relu` is `relu.default`.

A rule takes the builder, and then all of the op's arguments in its schema's order. It gives a value, or the first few
of several. A value of another type than PyTorch's result is converted afterwards.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Rule = Callable[..., Any]
F = TypeVar("F", bound=Rule)
RULES: dict[str, Rule] = {}


def rules(table: Mapping[str, Rule]) -> None:
    """A key may have several names."""
    for names, function in table.items():
        RULES.update({name if "." in name else f"{name}.default": function for name in names.split()})


def rule(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        rules({names: function})
        return function

    return register
