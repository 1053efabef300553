"""Checking that JSON has a shape, without a library whose import would take longer than opening a model."""

from typing import Any, NamedTuple


class Whole:
    """Stands for an integer that is not negative."""


class OneOf(NamedTuple):
    """Stands for a value that has `shape`, or one of the plain `types`."""

    shape: Any
    types: tuple[type, ...]


def optional(shape: Any) -> OneOf:
    return OneOf(shape, (type(None),))


def check_shape(value: Any, shape: Any, place: str) -> None:
    """Raise a ValueError that names the place, unless the value has this shape.

    `[x]` is a list of any length, and `(x, y)` one of that length. `{str: x}` is an object with any keys, and
    `{"a": x}` one with at least those keys. A set holds the texts that are allowed, and a type stands for itself.
    """
    if isinstance(shape, OneOf):
        if type(value) not in shape.types:
            check_shape(value, shape.shape, place)
        return
    parts = _parts(value, shape)
    if parts is None:
        raise ValueError(f"{place} is not as the format has it")
    for key, each in parts.items():
        check_shape(value[key], each, f"{place}[{key!r:.40}]")


def _parts(value: Any, shape: Any) -> dict[Any, Any] | None:
    """The shape of each of the value's items, by its key or index. None if the value itself does not fit."""
    match shape, value:
        case list(), list():
            return dict.fromkeys(range(len(value)), shape[0])
        case tuple(), list() if len(value) == len(shape):
            return dict(enumerate(shape))
        case dict(), dict() if str in shape:
            return dict.fromkeys(value, shape[str])
        case dict(), dict() if value.keys() >= shape.keys():
            return dict(shape)
        case set(), str() if value in shape:
            return {}
    is_whole = shape is Whole and type(value) is int and value >= 0
    return {} if is_whole or type(value) is shape else None
