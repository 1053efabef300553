"""A kernel's parameters and the arguments given so far, on any device."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from kernelgen_client.calling.arguments import Array, CheckedArgument, Parameter, check_overlaps
from kernelgen_client.calling.sizes import SizeRules, Sizes
from kernelgen_client.errors import ArgumentError

POSITIONAL = ("src", "weights")
BOUND_IN_PLACE = "bind would have to copy it, and so would miss later changes"


class Binding:
    """`bind` returns a new binding and never changes this one, so any number of threads may use it."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self.manifest = manifest
        self.parameters = {p.name: p for p in map(Parameter, manifest["arguments"])}
        self.outputs = [p for p in self.parameters.values() if p.written]
        self.free = self.parameters  # those that have no argument yet
        self.checked: dict[str, CheckedArgument] = {}
        self.sizes: Sizes = {}
        self.size_rules = SizeRules(manifest)

    def check(self, parameter: Parameter, value: Any, sizes: Sizes, lasting: bool) -> CheckedArgument:
        """`lasting` says that the argument is being bound, not passed to one call."""
        raise NotImplementedError

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def function(self) -> Callable[..., Any]:
        """Return `call`, or a faster equivalent."""
        return self.call

    def bind(self, arguments: Mapping[str, Any], lasting: bool = True) -> Self:
        for name in arguments:
            if name not in self.free:
                raise ArgumentError(f"{name}: {self._why_not(name)}")
        bound = copy.copy(self)
        bound.sizes = dict(self.sizes)
        bound.free = {name: p for name, p in self.free.items() if name not in arguments}
        new = {}
        for name, parameter in self.free.items():
            if name in arguments:
                new[name] = self.check(parameter, arguments[name], bound.sizes, lasting)
                self.size_rules.apply(bound.sizes, name)
        check_overlaps(list(new.values()), list(self.checked.values()))
        bound.checked = self.checked | new
        return bound

    def _why_not(self, name: str) -> str:
        from difflib import get_close_matches

        if name in self.parameters:
            return "already bound"
        nearest = "".join(f"; did you mean {match}?" for match in get_close_matches(name, self.free, 1))
        return f"not an argument of this kernel, which takes {', '.join(self.free) or 'no more'}{nearest}"

    @property
    def positional(self) -> list[str]:
        return [name for name in POSITIONAL if name in self.free]

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name. Only outputs may be missing."""
        if len(args) > len(self.positional):
            allowed = f"only {' and '.join(self.positional)}" if self.positional else "no argument"
            raise ArgumentError(f"{allowed} may be positional, and {len(args)} were; pass the others by name")
        named = dict(zip(self.positional, args, strict=False))
        for name, value in kwargs.items():
            if name in named:
                raise ArgumentError(f"{name}: given both by position and by name")
            if name not in self.free:
                raise ArgumentError(f"{name}: {self._why_not(name)}")
            if value is not None or self.free[name].role != "output":
                named[name] = value
        for name, parameter in self.free.items():
            if name not in named and parameter.role != "output":
                reason = "; the kernel reads it before it writes it" if parameter.written else ""
                raise ArgumentError(f"{name}: missing{reason}")
        return named

    def block(self) -> Array:
        """Fill an argument block, with -1 for each size that is not yet known."""
        block = np.zeros(self.manifest["slots"], np.int64)
        for argument in self.checked.values():
            block[argument.parameter.slot : argument.parameter.slot + len(argument.slots)] = argument.slots
        for name, slot in self.manifest["sizes"].items():
            block[slot] = self.sizes[name].value if name in self.sizes else -1
        return block

    def result(self) -> Any:
        results = tuple(self.checked[parameter.name].given for parameter in self.outputs)
        return results[0] if len(results) == 1 else results
