"""The package `onnxruntime`, where the real one is not installed."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from kernelgen_client.onnx.capi import onnxruntime_pybind11_state as errors
from kernelgen_client.onnx.switching.defaulted import DefaultedSession
from kernelgen_client.onnx.switching.patching import CurrentDefaults

_INNER_MODULES = ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")


def _submodule(parent: ModuleType, name: str, contents: dict[str, Any]) -> ModuleType:
    module = module_from_spec(ModuleSpec(f"{parent.__name__}.{name}", None, is_package=True))
    vars(module).update(contents)
    setattr(parent, name, module)
    sys.modules[module.__name__] = module
    return module


def fill(module: ModuleType, current: CurrentDefaults) -> None:
    """Gives an empty module our names, and the inner modules from which programs import them."""

    def initialise(
        session: DefaultedSession,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **more: Any,
    ) -> None:
        DefaultedSession.open(session, path_or_bytes, sess_options, more, current() or {})

    package = sys.modules["kernelgen_client.onnx"]
    names = {name: getattr(package, name) for name in package.__all__}
    members = {"__init__": initialise, "__module__": module.__name__}
    names["InferenceSession"] = type("InferenceSession", (DefaultedSession,), members)
    vars(module).update(names, __all__=list(names), __version__=package.__version__)
    error_names = {name: value for name, value in vars(errors).items() if not name.startswith("_")}
    capi = _submodule(module, "capi", {})
    for name in _INNER_MODULES:
        _submodule(capi, name, names | error_names)
