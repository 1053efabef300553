"""Checking that JSON has a shape, without a library whose import would take longer than opening a model."""

from typing import Any, NamedTuple


class Whole:
    """Stands for an integer that is not negative."""


class OneOf(NamedTuple):
    """`shape`, or one of the plain `types`."""

    shape: Any
    types: tuple[type, ...]


def optional(shape: Any) -> OneOf:
    return OneOf(shape, (type(None),))


def check_shape(value: Any, shape: Any, place: str) -> None:
    """Raises ValueError, which names the place.

    `[x]` is a list of any length, and `(x, y)` one of that length. `{str: x}` is an object with any keys, and
    `{"a": x}` one with at least those keys. A set holds the texts that are allowed, and a type stands for itself.
    """
    parts: list[tuple[Any, Any, Any]] = []
    if isinstance(shape, OneOf):
        return None if type(value) in shape.types else check_shape(value, shape.shape, place)
    if isinstance(shape, list | tuple):
        shapes = shape * len(value) if isinstance(shape, list) and isinstance(value, list) else shape
        if fits := isinstance(value, list) and len(value) == len(shapes):
            parts = list(zip(range(len(value)), value, shapes, strict=True))
    elif isinstance(shape, dict):
        named = dict.fromkeys(value, shape[str]) if str in shape and isinstance(value, dict) else shape
        if fits := isinstance(value, dict) and value.keys() >= named.keys():
            parts = [(name, value[name], each) for name, each in named.items()]
    elif isinstance(shape, set):
        fits = isinstance(value, str) and value in shape
    else:
        fits = type(value) is int and value >= 0 if shape is Whole else type(value) is shape
    if not fits:
        raise ValueError(f"{place} is not as the format has it")
    for name, part, each in parts:
        check_shape(part, each, f"{place}[{name!r:.40}]")
    return None
