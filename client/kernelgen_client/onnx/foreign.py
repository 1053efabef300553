"""Objects of the real ONNX Runtime, which programs pass to our sessions."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from kernelgen_client.onnx.options import Additions

# What was added to each of ONNX Runtime's `SessionOptions` that was made under `install`, which watches its methods.
watched: WeakKeyDictionary[Any, Additions] = WeakKeyDictionary()


def additions_of(options: Any) -> Additions | None:
    """None for options of ONNX Runtime's that were not watched."""
    if isinstance(options, Additions):
        return options
    with suppress(KeyError, TypeError):  # the latter for what has no weak references, such as None
        return watched[options]
    return None


@contextmanager
def set_meanwhile(options: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Sets these attributes of a `SessionOptions`, which cannot be copied, and then restores them."""
    kept = {name: getattr(options, name) for name, value in values.items() if getattr(options, name) != value}
    for name in kept:
        setattr(options, name, values[name])
    try:
        yield
    finally:
        for name, value in kept.items():
            setattr(options, name, value)


def open_unswitched(session_class: Any, *arguments: Any, **options: Any) -> Any:
    """Opens ONNX Runtime's own session, also under `install`."""
    session = object.__new__(session_class)
    inspect.unwrap(session_class.__init__)(session, *arguments, **options)
    return session
