"""What a kernel is called with, and where each part lies in the argument block: an array of 64-bit slots."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

from kernelgen.ir.algebra import Size, evaluate, to_json

Role = Literal["input", "const", "output", "inout"]


@dataclass(frozen=True)
class Argument:
    name: str
    role: Role
    dtype: str  # of the array as passed: u8 for the 4-bit types, whose shape then counts bytes
    shape: tuple[int | str, ...]  # as stored; a string names a runtime size
    strided: bool = False  # the slots after the pointer hold every stride but the last, in elements
    list: bool = False  # the first axis is a list of arrays, and the slot points to their addresses
    may_alias: tuple[str, ...] = ()  # on an output: the inputs that may be this very array

    @property
    def slots(self) -> int:
        return len(self.shape) if self.strided else 1


@dataclass(frozen=True)
class Signature:
    """The block holds the arguments in order, then the runtime sizes, then the address of the packed constants."""

    arguments: tuple[Argument, ...]
    # The runtime sizes that follow from the others. The caller computes them, and they have slots like any size.
    derived: Mapping[str, Size] = field(default_factory=dict, hash=False)
    # The lowest and highest value of those runtime sizes that are restricted.
    bounds: Mapping[str, tuple[int, int]] = field(default_factory=dict, hash=False)

    def __getitem__(self, name: str) -> Argument:
        return {argument.name: argument for argument in self.arguments}[name]

    @cached_property
    def slots(self) -> dict[str, int]:
        """Each argument's first slot."""
        firsts = accumulate((argument.slots for argument in self.arguments), initial=0)
        return {argument.name: slot for argument, slot in zip(self.arguments, firsts, strict=False)}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Each runtime size's slot."""
        names = dict.fromkeys(size for a in self.arguments for size in a.shape if isinstance(size, str))
        return {name: slot for slot, name in enumerate(names, sum(a.slots for a in self.arguments))}

    @property
    def packed_slot(self) -> int:
        return sum(argument.slots for argument in self.arguments) + len(self.sizes)

    def with_derived(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Adds the derived sizes to these values of the other runtime sizes."""
        return {**sizes, **{name: evaluate(size, sizes.__getitem__) for name, size in self.derived.items()}}

    def describe(self) -> dict[str, Any]:
        """Writes the signature's part of a manifest."""
        optional = {
            "derived": {name: to_json(size) for name, size in self.derived.items()},
            "bounds": {name: list(ends) for name, ends in self.bounds.items()},
        }
        return {
            "arguments": [
                asdict(a) | {"shape": list(a.shape), "may_alias": list(a.may_alias), "slot": self.slots[a.name]}
                for a in self.arguments
            ],
            "sizes": self.sizes,
            **{name: part for name, part in optional.items() if part},
            "packed_slot": self.packed_slot,
            "slots": self.packed_slot + 1,
        }
