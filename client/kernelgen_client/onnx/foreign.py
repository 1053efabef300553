"""Objects of the real ONNX Runtime, which programs pass to our sessions."""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

from kernelgen_client.onnx.options import Additions

# What was added to each of ONNX Runtime's `SessionOptions` that was made under `install`, which watches its methods.
watched: WeakKeyDictionary[Any, Additions] = WeakKeyDictionary()


def additions_of(options: Any) -> Additions | None:
    """None for options of ONNX Runtime's that were not watched."""
    return options if isinstance(options, Additions) else watched.get(options)


def open_unswitched(session_class: Any, *arguments: Any, **options: Any) -> Any:
    """Opens ONNX Runtime's own session, also under `install`."""
    session = object.__new__(session_class)
    inspect.unwrap(session_class.__init__)(session, *arguments, **options)
    return session
