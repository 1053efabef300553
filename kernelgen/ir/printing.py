"""A graph as text, one statement a line.

    %1: f32[rows, 64] = matmul(x, w)
    %2: f32[rows, 64] = max(%1, 0.0)
    return %2

Inputs and weights go by their names, and numbers by their values. A broadcast is written as its source.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kernelgen.ir.checks import Check
from kernelgen.ir.graphs import Control, Graph
from kernelgen.ir.nodes import Input, Map, ReadSize, Weight
from kernelgen.ir.tensors import Expand, Literal, Tensor

_MOST_VALUES = 8  # of a literal
_INDENT = "    "


def text_of(graph: Graph) -> str:
    return "\n".join(_Printer().lines(graph))


def type_of(x: Tensor) -> str:
    return f"{x.dtype}[{_printable(', '.join(map(str, x.shape)))}]"


def _printable(text: str) -> str:
    """Sizes and messages hold users' names, which must not break a line or steer a terminal."""
    return text if text.isprintable() else ascii(text)


def _name_of(x: Tensor) -> str:
    if isinstance(x, Map):
        return x.function
    return re.sub(r"(?<=[A-Za-z])(?=[A-Z][a-z])", "_", type(x).__name__).lower().replace("mat_mul", "matmul")


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[Tensor, int] = {}

    def lines(self, graph: Graph) -> Iterator[str]:
        for statement in graph.statements:
            match statement:
                case Check(size, must_be_zero):
                    yield f"check {_printable(str(size))} {'==' if must_be_zero else '>='} 0"
                case Input():
                    yield f"input {self._text(statement)}: {type_of(statement)}"
                case Weight():
                    yield f"weight {self._text(statement)}: {type_of(statement)}"
                case ReadSize(source, index, atom):
                    yield f"size {atom.size} = {self._text(source)}[{index}]"
                case Control():
                    yield from self._control(statement)
                case Expand() | Literal():
                    pass
                case _:
                    call = f"{_name_of(statement)}({', '.join(self._arguments(statement))})"
                    yield f"{self._text(statement)}: {type_of(statement)} = {call}"
        yield f"return {self._list(graph.results)}"

    def _control(self, x: Control) -> Iterator[str]:
        shown = {
            name: value for name, value in x.fields().items() if name in ("condition", "initial", "first", "again")
        }
        yield f"{self._text(x)} = {_name_of(x)}({', '.join(self._named(shown, {}))})"
        for name, body in x.fields().items():
            if isinstance(body, Graph):
                yield f"{_INDENT}{name}:"
                yield from (2 * _INDENT + line for line in self.lines(body))

    def _arguments(self, x: Tensor) -> Iterator[str]:
        """The leading operands by position, and then the other fields by name."""
        fields = x.fields()
        if isinstance(x, Map):
            del fields["function"]
            yield self._list(fields.pop("arguments"))
        defaults = {field.name: field.default for field in dataclasses.fields(x)}
        for name, value in list(fields.items()):
            if not isinstance(value, Tensor) or defaults[name] is None:
                break
            yield self._text(fields.pop(name))
        yield from self._named(fields, defaults)

    def _named(self, fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> Iterator[str]:
        """Those that differ from their defaults. A record's fields are listed in its place."""
        for name, value in fields.items():
            if hasattr(value, "_asdict"):
                yield from self._named(value._asdict(), value._field_defaults)
            elif name not in defaults or value != defaults[name]:
                yield f"{name}={self._text(value)}"

    def _list(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self._text, values))

    def _text(self, value: Any) -> str:
        match value:
            case Expand(source):
                return self._text(source)
            case Input(name) | Weight(name):
                return name if name.isidentifier() and name.isascii() else ascii(name)
            case Literal(value=array) if array is not None:
                listed = _printable(", ".join(map(str, array.flat[:_MOST_VALUES])))
                if array.size == 1:
                    return listed
                return f"[{listed}, …]" if array.size > _MOST_VALUES else f"[{listed}]"
            case Tensor():
                return f"%{self._numbers.setdefault(value, len(self._numbers) + 1)}"
            case tuple():
                return f"[{self._list(value)}]"
        return _printable(str(value))
