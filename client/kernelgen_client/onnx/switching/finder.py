"""Waits for `import onnxruntime`, since importing it sooner would miss the variables that the program sets first.

It imports only the standard library, because `startup/sitecustomize.py` loads it into every child process.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "onnxruntime"
OnImport = Callable[[ModuleType], None]  # it gets the real package, or an empty module with no `__file__`


class ImportWatcher:
    """A finder for `sys.meta_path`. It finds the package even where none is installed."""

    is_kernelgens = True  # a process may have loaded this file twice

    def __init__(self, on_import: OnImport) -> None:
        self._on_import = on_import

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name != NAME:
            return None
        spec = self._real_spec() or ModuleSpec(NAME, None, is_package=True)
        spec.loader = _ReportingLoader(spec.loader, self._on_import)  # type: ignore[assignment]
        return spec

    def _real_spec(self) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                with suppress(ModuleNotFoundError):
                    spec = finder.find_spec(NAME, None)
                    if spec and spec.origin:  # a folder that an uninstall left behind has none
                        return spec
        return None


class _ReportingLoader:
    def __init__(self, loader: Any, on_import: OnImport) -> None:
        self._loader = loader
        self._on_import = on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec) if self._loader else None

    def exec_module(self, module: ModuleType) -> None:
        if self._loader:
            assert module.__spec__
            module.__loader__ = module.__spec__.loader = self._loader
            self._loader.exec_module(module)
        self._on_import(module)


def stop_watching() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not hasattr(finder, "is_kernelgens")]


def watch(on_import: OnImport) -> None:
    stop_watching()
    sys.meta_path.insert(0, ImportWatcher(on_import))
