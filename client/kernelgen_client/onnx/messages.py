"""ONNX's protobuf classes without the rest of the onnx package, which takes longer to import than a model to load."""

import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["as_text", "onnx"]


def as_text(value: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _generated_module() -> Any:
    """Protobuf has one class for each message, so these are the same that the package has or will have."""
    if "onnx" not in sys.modules and (package := importlib.util.find_spec("onnx")) and package.origin:
        path = os.path.join(os.path.dirname(package.origin), "onnx_ml_pb2.py")
        if os.path.isfile(path) and (spec := importlib.util.spec_from_file_location("onnx_ml_pb2", path)):
            module = importlib.util.module_from_spec(spec)
            assert spec.loader
            spec.loader.exec_module(module)
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    import onnx
else:
    onnx = _generated_module()
