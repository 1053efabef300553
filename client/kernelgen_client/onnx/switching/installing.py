"""`install` and `uninstall`, for this process and for the Python processes that it starts."""

import json
import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from kernelgen_client.errors import KernelgenError
from kernelgen_client.onnx.switching import finder
from kernelgen_client.onnx.switching.defaults import OF_FILES, Defaults, checked_defaults

INHERITED = "KERNELGEN_SWITCH"  # the defaults, as JSON
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_LONGEST_VALUE = 16_000  # characters. With a variable of 128 KiB, Linux would start no process at all
_defaults: Defaults | None = None


def install(**defaults: Any) -> None:
    """From now on, `onnxruntime.InferenceSession` gives our sessions, here and in child processes.

    The defaults are any of a session's options, and KERNELGEN_* variables give those that are left out. One that a
    model has no use for is passed over. A model that we cannot run gets ONNX Runtime's session, with one logged line.
    With `background=True`, ONNX Runtime also answers until a model is built. `compiled` maps the ends of ONNX files'
    paths to compiled files that run in their place. Another call replaces the defaults, for later sessions.
    """
    global _defaults
    _defaults = checked_defaults(defaults)
    hand_down({name: _defaults.get(name) for name in defaults.keys() | (_defaults.keys() & OF_FILES)})
    if finder.NAME not in sys.modules:
        finder.watch(_on_import)
        return
    if sys.modules[finder.NAME] in (None, sys.modules["kernelgen_client.onnx"]):  # the real one is kept out
        sys.modules[finder.NAME] = module_from_spec(ModuleSpec(finder.NAME, None, is_package=True))
    _on_import(sys.modules[finder.NAME])


def uninstall() -> None:
    """Later sessions and child processes are ONNX Runtime's own again. Open sessions stay as they are."""
    global _defaults
    _defaults = None
    finder.stop_watching()
    os.environ.pop(INHERITED, None)
    _set_python_path(_python_path())


def inherit(module: ModuleType) -> None:
    """Switches a child process, which has just imported ONNX Runtime."""
    global _defaults
    try:
        _defaults = checked_defaults(json.loads(os.environ.get(INHERITED) or "{}"), is_inherited=True)
    except KernelgenError as error:  # such as a file that has gone since, which must not fail the import
        if not hasattr(module, "InferenceSession"):
            raise
        import logging

        logging.getLogger("kernelgen").warning("kernelgen: this process stays on ONNX Runtime: %s", error)
    _on_import(module)


def hand_down(defaults: Defaults) -> None:
    """Sets the variables by which new interpreters are switched. They get the defaults that JSON can hold."""
    plain = {}
    for name, value in defaults.items():
        with suppress(TypeError):
            if len(json.dumps(value)) <= _LONGEST_VALUE:
                plain[name] = value
    os.environ[INHERITED] = json.dumps(plain)
    _set_python_path([_STARTUP, *_python_path()])


def _python_path() -> list[str]:
    entries = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return [entry for entry in entries if entry != _STARTUP]


def _set_python_path(entries: list[str]) -> None:
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)


def _on_import(module: ModuleType) -> None:
    from kernelgen_client.onnx.session import InferenceSession
    from kernelgen_client.onnx.switching import patching, stand_in

    if not hasattr(module, "InferenceSession"):
        stand_in.fill(module, lambda: _defaults)
    elif not issubclass(module.InferenceSession, InferenceSession):
        patching.patch(module, lambda: _defaults)
