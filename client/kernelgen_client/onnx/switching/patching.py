"""The changes to the real ONNX Runtime's classes. They do nothing while no defaults are installed."""

import inspect
import os
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from kernelgen_client.kgm.layout import has_suffix, is_compiled
from kernelgen_client.onnx import process
from kernelgen_client.onnx.binding import IOBinding
from kernelgen_client.onnx.foreign import watched
from kernelgen_client.onnx.options import Additions
from kernelgen_client.onnx.session import SWITCH
from kernelgen_client.onnx.switching.defaulted import DefaultedSession, compiled_file_for
from kernelgen_client.onnx.switching.defaults import Defaults
from kernelgen_client.onnx.switching.peer import PeerSession
from kernelgen_client.onnx.switching.switch import (
    Switch,
    adapted,
    other_provider_of,
    their_value,
    wants_another_provider,
)

CurrentDefaults = Callable[[], Defaults | None]
_PATCHED = "_kernelgen_patched"
# The private attributes of ONNX Runtime's session. A program that reads one of these gets the peer's.
_PEERS_ATTRIBUTES = (
    "_sess", "_inputs_meta", "_outputs_meta", "_overridable_initializers", "_model_meta", "_providers",
    "_provider_options", "_fallback_providers", "_enable_fallback", "_read_config_from_model", "_sess_options_initial",
    "_profiling_start_time_ns", "_input_meminfos", "_output_meminfos", "_input_epdevices", "_from_model_package",
    "_captured_graph_bindings",
)  # fmt: skip


def patch(runtime: ModuleType, current: CurrentDefaults) -> None:
    session_class = runtime.InferenceSession
    if _PATCHED in vars(session_class):
        return
    setattr(session_class, _PATCHED, True)
    _patch_opening(runtime, session_class, current)
    for name, method in inspect.getmembers(session_class, inspect.isfunction):
        if not name.startswith("_") and name != "io_binding":  # which only makes an IOBinding
            setattr(session_class, name, _switched_run(method) if name == "run" else _switched(name, method))
    session_class.__getattr__ = _missing_attribute
    _patch_binding(runtime)

    _follow(runtime.SessionOptions, "__init__", lambda options: watched.setdefault(options, Additions()))
    for name, method in inspect.getmembers(Additions, inspect.isfunction):
        if not name.startswith("_"):
            _follow(runtime.SessionOptions, name, partial(_note_addition, method))
    _follow(runtime.RunOptions, "add_active_adapter", lambda options, _: adapted.add(options))
    _follow(runtime, "set_seed", process.set_seed)
    _follow(runtime, "set_global_thread_pool_sizes", process.set_global_thread_pool_sizes)


def _follow(owner: Any, name: str, follower: Callable[..., object]) -> None:
    """Has each call of that function, if this version has it, repeated to the follower."""
    if original := getattr(owner, name, None):

        @wraps(original)
        def followed(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            follower(*arguments, **options)
            return result

        setattr(owner, name, followed)


def _note_addition(method: Callable[..., None], options: Any, *arguments: Any, **named: Any) -> None:
    if additions := watched.get(options):
        method(additions, *arguments, **named)


def _switched(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(session: Any, *arguments: Any, **options: Any) -> Any:
        switch = session.__dict__.get(SWITCH)
        if switch is None:
            return original(session, *arguments, **options)
        return switch.method(name)(*arguments, **options)

    return method


def _switched_run(original: Callable[..., Any]) -> Callable[..., Any]:
    """As `_switched`, in a fraction of its time, which a small model's call would notice."""

    @wraps(original)
    def run(session: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        switch = session.__dict__.get(SWITCH)
        if switch is None:
            return original(session, output_names, input_feed, run_options)
        return switch.run(output_names, input_feed, run_options)

    return run


def _missing_attribute(session: Any, name: str) -> Any:
    """Gives the peer's private attributes, and our session's own methods, such as `stream`."""
    if switch := session.__dict__.get(SWITCH):
        if name in _PEERS_ATTRIBUTES and switch.peer.is_available():
            return getattr(switch.peer.open(), name)
        if not name.startswith("_") and hasattr(switch.own, name):
            return getattr(switch.own, name)
    return object.__getattribute__(session, name)  # which raises the usual error


def _patch_binding(runtime: Any) -> None:
    """A switched session's binding holds arrays, so that it serves whichever session answers."""
    binding_class = runtime.IOBinding
    original = binding_class.__init__

    def get_outputs(binding: IOBinding) -> list[Any]:
        return [their_value(runtime, value) for value in IOBinding.get_outputs(binding)]

    methods = {"get_outputs": get_outputs, "get_outputs_as_ortvaluevector": get_outputs}
    switched_class = type("IOBinding", (IOBinding, binding_class), methods)

    @wraps(original)
    def initialise(binding: Any, session: Any) -> None:
        switch = session.__dict__.get(SWITCH)
        if switch is None or switch.has_given_way or type(binding) is not binding_class:
            original(binding, session)
        else:
            binding.__class__ = switched_class
            IOBinding.__init__(binding)

    binding_class.__init__ = initialise


def _patch_opening(runtime: ModuleType, session_class: Any, current: CurrentDefaults) -> None:
    original = session_class.__init__

    @wraps(original)
    def initialise(
        session: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **more: Any,
    ) -> None:
        defaults = current()
        arguments = {"sess_options": sess_options, "providers": providers, "provider_options": provider_options, **more}
        vars(session).pop(SWITCH, None)
        is_file = isinstance(path_or_bytes, str | os.PathLike)
        if defaults is None or not (is_file or isinstance(path_or_bytes, bytes)):
            original(session, path_or_bytes, **arguments)
            return
        switch = Switch(PeerSession(runtime, session_class, path_or_bytes, arguments))
        options = sess_options or runtime.SessionOptions()
        if reason := _start(switch, path_or_bytes, options, arguments, defaults):
            vars(session).update(vars(switch.peer.open()))  # it is now ONNX Runtime's own session in every way
            switch.peer.announce(reason)
        else:
            vars(session).update({SWITCH: switch, "_sess_options": options})
            session._model_bytes = None if is_file else path_or_bytes
        session._model_path = os.fspath(path_or_bytes) if is_file else None

    session_class.__init__ = initialise


def _start(switch: Switch, model: Any, options: Any, arguments: dict[str, Any], defaults: Defaults) -> str | None:
    """Gives the switch our session, or else returns the reason why not."""
    peer = switch.peer

    def open_own(on_read: Callable[[], None] = lambda: None) -> DefaultedSession:
        own = object.__new__(DefaultedSession)
        own.open(model, options, arguments, defaults, on_read)
        return own

    if is_compiled(model):  # ONNX Runtime cannot open it
        switch.serve(open_own())
        return None
    if not hasattr(options, "get_session_config_entry"):
        return "sess_options is no SessionOptions"
    has_providers = hasattr(options, "has_providers") and options.has_providers()
    may_accelerate = has_providers or wants_another_provider(peer.runtime, arguments["providers"])
    if may_accelerate and (provider := other_provider_of(peer.open())):
        return f"it was asked to use {provider}"
    if options.optimized_model_filepath and not has_suffix(options.optimized_model_filepath):
        return "it is to save ONNX Runtime's optimised graph"
    is_built_later = arguments.get("background", defaults.get("background"))
    if is_built_later and not (options.enable_profiling or compiled_file_for(model, defaults)):
        switch.serve_when_built(open_own)
        return None
    try:
        own = open_own()
    except Exception as error:  # even a fault of ours must cost the program nothing
        return str(error) or repr(error)
    switch.serve(own)
    return None
