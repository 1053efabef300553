"""The inputs and attributes of operators for which the onnx package has no schema."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelgen.graph.operators.call import Call, Item
from kernelgen.graph.operators.schemas import checked
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor

ANY_NUMBER = "..."  # of further inputs


class Field(NamedTuple):
    name: str
    detail: str  # the ranks that an input may have, or the type of an attribute that is no int
    is_required: bool


class Schema(NamedTuple):
    """Each field is spelled `name`, `name:detail`, or either with `?` if it is optional.

    The translation gets an argument for every input, which is None for one that is absent.
    """

    translate: Callable[..., Any]
    inputs: str
    attributes: str = ""


@functools.cache
def fields(spelling: str) -> tuple[Field, ...]:
    parts = ((word.removesuffix("?").partition(":"), word.endswith("?")) for word in spelling.split())
    return tuple(Field(name, detail, not is_optional) for (name, _, detail), is_optional in parts)


def _inputs(given: Sequence[Item], known: Sequence[Field]) -> list[Item]:
    if not all(x is None or isinstance(x, Tensor) for x in given):
        raise Refused("its inputs must be tensors")
    if known[-1].name == ANY_NUMBER:
        known = [*known[:-1], *(Field(f"number {place}", "", True) for place in range(len(known) - 1, len(given)))]
    if any(given[len(known) :]):
        raise Refused(f"it has {len(given)} inputs, and takes: {', '.join(field.name for field in known)}")
    inputs = [given[place] if place < len(given) else None for place in range(len(known))]
    for field, x in zip(known, inputs, strict=True):
        if field.is_required and not x:
            raise Refused(f"it lacks the input {field.name}")
        if x and field.detail and x.rank not in map(int, field.detail):
            raise Refused(f"its input {field.name} must have {' or '.join(field.detail)} axes, and is {x!r}")
    return inputs


def prepare(call: Call, schema: Schema, inputs: Sequence[Item], where: str = "") -> Sequence[Item]:
    """Checks the node against its schema, fills in its attributes, and gives an argument for each input."""
    known = fields(schema.attributes)
    kinds = {field.name: field.detail.upper() or "INT" for field in known}
    required = [field.name for field in known if field.is_required]
    call.attributes = checked(call.node.attributes, kinds, required, where)
    return _inputs(inputs, fields(schema.inputs))
