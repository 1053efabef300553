"""ONNX Runtime's own session on the same model, which is opened only if it is needed."""

import logging
import os
import threading
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from kernelgen_client.fetching.files import absolute
from kernelgen_client.kgm.layout import has_suffix, is_compiled
from kernelgen_client.onnx.foreign import additions_of, open_unswitched, set_meanwhile

_LONGEST_REASON = 400
# A program may change these after it has opened a session, to use the same options for its next one.
_SETTINGS = (
    "optimized_model_filepath", "enable_profiling", "profile_file_prefix", "intra_op_num_threads",
    "graph_optimization_level",
)  # fmt: skip


def _identity(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _additions(options: Any) -> object:
    """A value that changes if the options are given something that changes a model."""
    added = additions_of(options)
    if not added:
        return None
    supplied = [{name: id(x) for name, x in each.items()} for each in (added.tensors, added.files)]
    return dict(added.sizes), dict(added.denoted_sizes), supplied


class PeerSession:
    def __init__(self, runtime: ModuleType, session_class: type, model: Any, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of ONNX Runtime's session, apart from the model."""
        self.runtime = runtime
        self.session: Any = None
        self._class = session_class
        self._is_file = isinstance(model, str | os.PathLike)
        self._model = absolute(model) if self._is_file else model
        self._identity = _identity(self._model) if self._is_file else None
        self._is_onnx = not is_compiled(model)
        self._arguments = arguments
        self._options = options = arguments["sess_options"]
        self._additions = _additions(options)
        self._settings = {name: getattr(options, name) for name in _SETTINGS if hasattr(options, name)}
        if has_suffix(self._settings.get("optimized_model_filepath")):  # it would write ONNX over the compiled file
            self._settings["optimized_model_filepath"] = ""
        self._opened_by = 0
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held

    def is_available(self) -> bool:
        """False for a compiled file, and if the ONNX file or its options no longer give the model that was opened."""
        is_same = not self._is_file or _identity(self._model) == self._identity
        return self.session is not None or (self._is_onnx and is_same and _additions(self._options) == self._additions)

    def open(self) -> Any:
        if session := self.session:
            return session
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if session := self.session:
                return session
            if not self.is_available():
                raise self.error("Fail", "this needs ONNX Runtime, but the model is compiled, or has changed since")
            with set_meanwhile(self._options, self._settings):
                self.session = session = open_unswitched(self._class, self._model, **self._arguments)
            self._opened_by = os.getpid()
            return session

    def close(self) -> None:
        """Frees it, except in a forked child, where ONNX Runtime would wait for its parent's threads."""
        if self._opened_by == os.getpid():
            self.session = None

    def error(self, kind: str, message: object) -> Exception:
        """An error of ONNX Runtime's own class, which is what the program catches."""
        error: Exception = getattr(self.runtime.capi.onnxruntime_pybind11_state, kind)(str(message))
        return error

    def announce(self, reason: object) -> None:
        """Logs one line, whatever the model's names hold."""
        name = os.fsdecode(self._model) if self._is_file else "a model in memory"
        line = f"kernelgen: {name} stays on ONNX Runtime: {' '.join(str(reason).split()):.{_LONGEST_REASON}}"
        logging.getLogger("kernelgen").warning("%s", "".join(x if x.isprintable() else "?" for x in line))
