"""Carries `install` into a new interpreter, which finds this file through PYTHONPATH and runs it as it starts.

It imports nothing of kernelgen until the program imports ONNX Runtime. A Python with another kernelgen, or with none,
is left as it is.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.realpath(__file__))


def _on_import(module: ModuleType) -> None:
    importlib.import_module("kernelgen_client.onnx.switching.installing").inherit(module)


def _watch() -> None:
    package = importlib.util.find_spec("kernelgen_client")
    if not (package and package.origin and _HERE.startswith(os.path.dirname(os.path.realpath(package.origin)))):
        return
    spec = importlib.util.spec_from_file_location("kernelgen_finder", os.path.join(os.path.dirname(_HERE), "finder.py"))
    assert spec and spec.loader
    finder = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(finder)
    finder.watch(_on_import)


def _run_hidden_namesake() -> None:
    """Runs the `sitecustomize` that Python would have found without this one."""
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = own


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _HERE]
    if os.environ.get("KERNELGEN_SWITCH"):
        _watch()
    _run_hidden_namesake()
