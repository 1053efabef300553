"""A graph as text, one statement a line.

    %1: f32[rows, 64] = MatMul(x, w)
    %2: f32[rows, 64] = max(%1, 0.0)
    return %2

Inputs and weights go by their names, and numbers by their values. A broadcast is written as its source. `?1` is a
size that only the call decides.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Atom, Polynomial, Size
from kernelgen.ir.checks import Check
from kernelgen.ir.graphs import Control, Graph
from kernelgen.ir.nodes import Input, InSlices, Map, ReadSize, Reduce, Scan, StreamState, Weight
from kernelgen.ir.products import Coding, Window
from kernelgen.ir.tensors import Expand, Literal, Tensor

_MOST_VALUES = 8  # of a literal
_INDENT = "    "


def text_of(graph: Graph) -> str:
    return "\n".join(_Printer().lines(graph))


def _printable(text: str) -> str:
    """Sizes and messages hold users' names, which must not break a line or steer a terminal."""
    return text if text.isprintable() else ascii(text)


def _name_of(x: Tensor) -> str:
    """The class, by which a reader finds the primitive. A map goes by its function."""
    if isinstance(x, Map):
        return x.function
    return f"{type(x).__name__}<{x.function}>" if isinstance(x, Reduce | Scan) else type(x).__name__


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[Tensor, int] = {}
        self._unknowns: dict[Atom, Size] = {}  # stand-ins that have names

    def lines(self, graph: Graph) -> Iterator[str]:
        for statement in graph.statements:
            match statement:
                case Check(message=message):
                    yield f"check, or fail with: {''.join(map(self._text, message))}"
                case Input():
                    yield f"input {self._text(statement)}: {self._type(statement)}"
                case Weight():
                    yield f"weight {self._text(statement)}: {self._type(statement)}"
                case ReadSize(source, index, atom):
                    yield f"size {self._text(atom.size)} = {self._text(source)}[{index}]"
                case InSlices(batch, most):
                    yield f"slices of {self._text(batch.size)}, each of at most {self._text(most)}"
                case StreamState(kept, flag, first_written):
                    yield f"streams write from slot {self._text(first_written)}, keep {list(kept)}, flag {flag}"
                case Control():
                    yield from self._control(statement)
                case Expand() | Literal():
                    pass
                case _:
                    call = f"{_name_of(statement)}({', '.join(self._arguments(statement))})"
                    yield f"{self._text(statement)}: {self._type(statement)} = {call}"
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
        if isinstance(x, Map | Reduce | Scan):
            del fields["function"]
        for name in {"arguments", "parts"} & fields.keys():
            yield self._list(fields.pop(name))
        defaults = {field.name: field.default for field in dataclasses.fields(x)}
        for name, value in list(fields.items()):
            if not isinstance(value, Tensor) or defaults[name] is None:
                break
            yield self._text(fields.pop(name))
        yield from self._named(fields, defaults)

    def _named(self, fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> Iterator[str]:
        """Those that differ from their defaults. A record's fields are listed in its place."""
        for name, value in fields.items():
            if isinstance(value, Coding | Window):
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
                listed = self._list(array.flat[:_MOST_VALUES])
                if array.size == 1:
                    return listed
                return f"[{listed}, …]" if array.size > _MOST_VALUES else f"[{listed}]"
            case Tensor():
                return f"%{self._numbers.setdefault(value, len(self._numbers) + 1)}"
            case tuple():
                return f"[{self._list(value)}]"
        return _printable(str(self._with_names(value) if isinstance(value, Polynomial) else value))

    def _type(self, x: Tensor) -> str:
        return f"{x.dtype}[{self._list(x.shape)}]"

    def _with_names(self, size: Size) -> Size:
        for atom in algebra.unknowns(size):
            if atom.op == "read" and atom not in self._unknowns:
                name = f"?{len(self._unknowns) + 1}"
                self._unknowns[atom] = algebra.unknown("input", name, (atom.low, atom.high), None, name)
        return algebra.substitute(size, self._unknowns)
