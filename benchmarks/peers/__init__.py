"""What a user would pick instead of kernelgen.

Each module has a `VERSION` and a `prepare`, which returns None for a problem that the library has no way to run.
Constant weights are packed and outputs allocated ahead, wherever its API allows.
"""

import importlib
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType

from benchmarks.problem import Contender, Problem

Peer = Callable[[Problem, int], Contender | None]  # given the number of threads

_MODULES = {
    "NumPy": "numpy",
    "PyTorch": "torch",
    "oneDNN": "onednn",
    "libxsmm": "libxsmm",
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
}


def installed() -> dict[str, Peer]:
    return {name: module.prepare for name in _MODULES if (module := _load(name))}


def versions() -> dict[str, str | None]:
    return {name: module.VERSION if (module := _load(name)) else None for name in _MODULES}


@cache
def _load(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(f"{__name__}.{_MODULES[name]}")
    except (ImportError, OSError) as error:
        print(f"{name} is left out: {error}", file=sys.stderr)
        return None
