"""Elementwise expressions, from the planner down to a nest of loops or a product's epilogue.

A term points to the terms that it reads, so a formula is a graph in which a shared term is computed once. Terms
compare by identity. Loops are named by number, as *axes*.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, get_args

from kernelgen.hardware.dtypes import DTYPES
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Size

CONVERSIONS = ("cast", "bitcast", "saturate")
ROW, COLUMN = 0, 1  # the axes of a product's result
_BROADCAST_AXES = {"tensor": (), "row": (ROW,), "channel": (COLUMN,), "full": (ROW, COLUMN)}


class _Term:
    inputs: tuple["Term", ...]  # the terms that this one reads
    axes: frozenset[int]  # those along which its value changes

    def _link(self, inputs: Sequence["Term | None"] = (), along: Sequence[int] = (), over: Sequence[int] = ()) -> None:
        present = tuple(x for x in inputs if x is not None)
        object.__setattr__(self, "inputs", present)
        object.__setattr__(self, "axes", frozenset(along).union(*(x.axes for x in present)).difference(over))

    def __post_init__(self) -> None:
        self._link()


@dataclass(frozen=True, eq=False)
class Number(_Term):
    value: float  # an int if the type is no float
    dtype: str


@dataclass(frozen=True, eq=False)
class SizeValue(_Term):
    """A size that is known only at run time."""

    size: Size
    dtype: str = "s64"


@dataclass(frozen=True, eq=False)
class Counter(_Term):
    """The current index along an axis."""

    axis: int
    dtype: str = "s64"

    def __post_init__(self) -> None:
        self._link(along=[self.axis])


@dataclass(frozen=True, eq=False)
class Result(_Term):
    """The sum that a product has just made."""

    dtype: str
    along: tuple[int, ...] = (ROW, COLUMN)

    def __post_init__(self) -> None:
        self._link(along=self.along)


@dataclass(frozen=True)
class Read(_Term):
    """An element of an argument of a product, which knows the layout. Reads with equal fields are the same term."""

    array: str
    broadcast: str  # the array has one element for each: tensor, row, channel (a column), or full
    dtype: str

    def __post_init__(self) -> None:
        self._link(along=_BROADCAST_AXES[self.broadcast])


@dataclass(frozen=True, eq=False)
class ArrayAccess(_Term):
    """The element of an array at the sum of each counter times its stride, plus the offset."""

    array: str
    dtype: str
    strides: tuple[Size, ...]  # in elements, by axis. Those that are left out at the end are 0
    offset: "Term | None" = None

    def __post_init__(self) -> None:
        self._link([self.offset], self.strided_axes)

    @property
    def strided_axes(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if stride != 0]

    def stride(self, axis: int | None) -> Size:
        return 0 if axis is None or axis >= len(self.strides) else self.strides[axis]

    def is_indexed_along(self, axis: int | None) -> bool:
        """True if the offset changes along the axis, so that a vector is gathered or scattered."""
        return self.offset is not None and axis in self.offset.axes


class Load(ArrayAccess):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class Store(ArrayAccess):
    operand: "Term"

    def __post_init__(self) -> None:
        self._link([self.operand, self.offset], self.strided_axes)


@dataclass(frozen=True, eq=False)
class Apply(_Term):
    """A function of `kernelgen.maths.functions` with its parameters, or one of the `CONVERSIONS` to `dtype`."""

    function: str
    operands: tuple["Term", ...]
    dtype: str
    alpha: float = 0
    beta: float = 0

    def __post_init__(self) -> None:
        self._link(self.operands)


@dataclass(frozen=True, eq=False)
class Reduction(_Term):
    """The operand's values over some axes, combined by a function of two operands."""

    function: str
    operand: "Term"
    over: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        self._link([self.operand], over=self.over)


@dataclass(frozen=True, eq=False)
class Cumulative(_Term):
    """The operand's values so far along some axes, combined as in a cumulative sum."""

    function: str
    operand: "Term"
    along: tuple[int, ...]
    dtype: str

    def __post_init__(self) -> None:
        self._link([self.operand], self.along)


Term = Number | SizeValue | Counter | Result | Read | Load | Store | Apply | Reduction | Cumulative
_KINDS: dict[str, type[Term]] = {kind.__name__: kind for kind in get_args(Term)}
_DEFAULTS = {kind: {field.name: field.default for field in dataclasses.fields(kind)} for kind in _KINDS.values()}
T = TypeVar("T")


def number(value: float, dtype: str) -> Number:
    is_float = dtype != "bool" and DTYPES[dtype].is_float
    return Number(float(value) if is_float else int(value), dtype)


def identity(function: str, dtype: str) -> float:
    """The value from which a reduction by this function starts."""
    low, high = (0, 1) if dtype == "bool" else (-math.inf, math.inf)
    if dtype[0] in "su":
        low, high = DTYPES[dtype].low, DTYPES[dtype].high
    return {"add": 0, "or": 0, "mul": 1, "and": 1, "min": high, "smaller": high, "max": low, "larger": low}[function]


def _fields(term: Term) -> dict[str, Any]:
    """Those that differ from their defaults."""
    values = vars(term)
    return {name: values[name] for name, default in _DEFAULTS[type(term)].items() if values[name] != default}


def _relinked(fields: Mapping[str, Any], link: Callable[[Any], Any]) -> dict[str, Any]:
    """A term's fields, with `link` applied to each reference to another term."""
    linked = {name: link(fields[name]) for name in ("operand", "offset") if name in fields}
    if "operands" in fields:
        linked["operands"] = tuple(map(link, fields["operands"]))
    return {**fields, **linked}


def _with_sizes(fields: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """A term's fields, with `convert` applied to each size."""
    converted = dict(fields)
    if "size" in fields:
        converted["size"] = convert(fields["size"])
    if "strides" in fields:
        converted["strides"] = tuple(map(convert, fields["strides"]))
    return converted


def content(term: Term) -> Hashable:
    """Equal for terms of one kind with the same fields and the very same inputs, so one can stand for the other."""
    if isinstance(term, Number):  # `==` would confuse the two zeros, and tell NaN from NaN
        return repr(term.value), term.dtype
    return type(term).__name__, tuple(_fields(term).items())


class Formula:
    """A term with all that it reads. Two formulas are equal if their JSON is."""

    def __init__(self, root: Term) -> None:
        self.root = root

    @cached_property
    def terms(self) -> list[Term]:
        """Each once, after its inputs."""
        done: dict[Term, None] = {}
        pending = [self.root]
        while pending:
            missing = [x for x in pending[-1].inputs if x not in done]
            if missing:
                pending.append(missing[0])
            else:
                done[pending.pop()] = None
        return list(done)

    def of_kind(self, kind: type[T]) -> list[T]:
        return [term for term in self.terms if isinstance(term, kind)]

    def rewritten(self, change: Callable[[Term], Term]) -> "Formula":
        """A copy in which `change` replaces each term. It is given terms whose inputs are replaced already."""
        new: dict[Term, Term] = {}
        for term in self.terms:
            new[term] = change(type(term)(**_relinked(_fields(term), new.__getitem__)))
        return Formula(new[self.root])

    def to_json(self) -> list[dict[str, Any]]:
        """The terms in order. Each has its class as `op`, and names its inputs by their places in the list."""
        places = {term: place for place, term in enumerate(self.terms)}
        records = []
        for term in self.terms:
            fields = _with_sizes(_relinked(_fields(term), places.__getitem__), algebra.to_json)
            if isinstance(term, Number):
                fields["value"] = repr(term.value)  # JSON has no infinity, and its readers round 64-bit integers
            lists = {name: list(value) for name, value in fields.items() if isinstance(value, tuple)}
            records.append({"op": type(term).__name__, **fields, **lists})
        return records

    @classmethod
    def from_json(cls, records: Sequence[Mapping[str, Any]]) -> "Formula":
        terms: list[Term] = []
        for record in records:
            fields: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in record.items()}
            kind = _KINDS.get(fields.pop("op"))
            if kind is None:  # as in a manifest that an earlier release stored
                raise ValueError(f"{record['op']!r} is no kind of term")
            if kind is Number:
                text = fields["value"]
                fields["value"] = int(text) if text.removeprefix("-").isdigit() else float(text)
            terms.append(kind(**_with_sizes(_relinked(fields, terms.__getitem__), algebra.from_json)))
        return cls(terms[-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(len(self.terms))

    def __str__(self) -> str:
        """For people: one line for each term that is shared, reduces or is long, and then the root."""
        uses = collections.Counter(x for term in self.terms for x in term.inputs)
        texts: dict[Term, str] = {}
        lines: list[str] = []
        for term in self.terms[:-1]:
            text = _spell(term, texts)
            is_shared = uses[term] > 1 and not isinstance(term, Number | SizeValue | Counter | Result)
            if is_shared or isinstance(term, Reduction) or len(text) > _LONGEST_INLINE:
                texts[term] = f"t{len(lines)}"
                lines.append(f"{texts[term]} = {text}")
            else:
                texts[term] = text
        return "\n".join([*lines, _spell(self.root, texts)])


_LONGEST_INLINE = 50
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "floor_div": "//", "less": "<", "at_most": "<="}


def _spell(term: Term, texts: Mapping[Term, str]) -> str:
    """One term, given the texts of its inputs. The counter of axis 0 is `i0`."""
    match term:
        case Number(value):
            return repr(value)
        case SizeValue(size):
            return _factor(size)
        case Counter(axis):
            return f"i{axis}"
        case Result():
            return "result"
        case Read(array, broadcast):
            return f"{array}[{broadcast}]"
        case Load():
            return _element(term, texts)
        case Store():
            return f"{_element(term, texts)} = {texts[term.operand]}"
        case Apply(function, (left, right)) if function in _INFIX:
            return f"{_bracketed(left, texts)} {_INFIX[function]} {_bracketed(right, texts)}"
        case Apply(function, operands, dtype, alpha, beta):
            name = f"{function}<{dtype}>" if function in CONVERSIONS else function
            parameters = [f"{label}={value}" for label, value in (("alpha", alpha), ("beta", beta)) if value]
            return f"{name}({', '.join([*(texts[x] for x in operands), *parameters])})"
        case Reduction(function, operand, axes) | Cumulative(function, operand, axes):
            kind = "reduce" if isinstance(term, Reduction) else "scan"
            return f"{kind}<{function}>({texts[operand]} for {', '.join(f'i{axis}' for axis in axes)})"


def _bracketed(term: Term, texts: Mapping[Term, str]) -> str:
    is_infix = isinstance(term, Apply) and term.function in _INFIX and not texts[term].isalnum()
    return f"({texts[term]})" if is_infix else texts[term]


def _factor(size: Size) -> str:
    text = str(size)
    return text if text.isalnum() else f"({text})"


def _element(access: ArrayAccess, texts: Mapping[Term, str]) -> str:
    strides = {axis: access.strides[axis] for axis in access.strided_axes}
    parts = [f"i{axis}" if stride == 1 else f"{_factor(stride)}*i{axis}" for axis, stride in strides.items()]
    if access.offset is not None:
        parts.append(texts[access.offset])
    return f"{access.array}[{' + '.join(parts) or 0}]"
