"""Arrays of 64-bit words that have names."""

from typing import ClassVar, Self

from kernelgen.hardware.dtypes import POINTER, S64
from kernelgen.lang import Function, Int, Numeric, Value, load, store

WORD = 8


class Struct:
    fields: ClassVar[tuple[str, ...]]

    def __init__(self, base: Value) -> None:
        self.base = base
        self.f = base.f

    @classmethod
    def size(cls) -> int:
        return WORD * len(cls.fields)

    @classmethod
    def on_stack(cls, f: Function, **values: Numeric) -> Self:
        """A new one in the function's frame. The fields that are not given are undefined."""
        new = cls(f.stack(cls.size()))
        for field, value in values.items():
            new[field] = value
        return new

    def neighbour(self, index: Int) -> Self:
        """In an array of them, the one that many further on."""
        return type(self)(self.base + index * self.size())

    def address(self, field: str) -> Value:
        return self.base + WORD * self.fields.index(field)

    def __getitem__(self, field: str) -> Value:
        return load(self.address(field), S64)

    def __setitem__(self, field: str, value: Numeric) -> None:
        store(self.address(field), self.f.value(value))

    def pointer(self, field: str) -> Value:
        return load(self.address(field), POINTER)

    def flag(self, field: str) -> Value:
        return self[field].ne(0)


def null(f: Function) -> Value:
    return f.const(0, POINTER)


def is_null(pointer: Value) -> Value:
    return pointer.to(S64).eq(0)
