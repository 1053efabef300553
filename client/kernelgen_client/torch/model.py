"""The optimised model: a copy of the module tree in which each `forward` finds the best way to serve a call.

That is one graph for the module and all below it if possible. If not, the module's own code runs between graphs and
calls its children, which try the same.
"""

import inspect
import threading
import types
import weakref
from collections.abc import Callable
from functools import cached_property, partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException, Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule, Node
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from kernelgen_client.errors import ArgumentError
from kernelgen_client.torch import encoder, guards, patches, recurrent
from kernelgen_client.torch.backend import compile_graph
from kernelgen_client.torch.copying import copy_model
from kernelgen_client.torch.reports import Entry
from kernelgen_client.torch.settings import SharedSettings
from kernelgen_client.torch.watching import ModuleWatch

M = TypeVar("M", bound=nn.Module)
MOST_GRAPHS = 12  # of one module
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# The ways to trace, best first: one graph in which sizes of 1 are free, one in which they are not, and several.
# A module that has its fill of graphs is FULL.
FREE, WHOLE, BROKEN, FULL = range(4)


class _Thread(threading.local):
    is_plain = False  # whether every `forward` is to run as it was written
    is_asking = False  # whether a call is only for the graphs that exist
    integers: dict[int | str, int]  # the first value of each such argument, for the module that is being traced


_thread = _Thread()
_NO_GRAPH = object()


def _enter(forward: "Forward", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """This is the frame that Dynamo compiles."""
    if not torch.compiler.is_dynamo_compiling():
        if _thread.is_asking:
            return _NO_GRAPH
        return forward.without_graph(args, kwargs)
    for name, argument in (*enumerate(args), *kwargs.items()):  # noqa: B007  (`_fix_argument` reads it)
        if isinstance(argument, Tensor | int):
            comptime(_fix_argument)
    return forward.traced(*args, **kwargs)


def _fix_argument(context: ComptimeContext) -> None:
    """An integer is a constant until it has had a second value."""
    variable: Any = context.get_local("argument")
    if not variable.is_python_constant():
        name = context.get_local("name").as_python_constant()
        value = variable.as_fake()
        if isinstance(value, Tensor):
            guards.fix_ones(value)
        elif _thread.integers.setdefault(name, value.node.hint) == value.node.hint:
            int(value)  # which guards it


class Forward:
    """Takes the place of one module's `forward`."""

    def __init__(self, module: nn.Module, path: str, settings: SharedSettings) -> None:
        self.module = module
        self.path = path
        self.settings = settings
        self.__wrapped__ = module.forward  # which also shows its signature to `inspect`

    def __getstate__(self) -> dict[str, Any]:
        """A bound method would be pickled by its name, which is now this object's."""
        own = getattr(self.__wrapped__, "__func__", None) is type(self.module).forward
        state = {"module": self.module, "path": self.path, "settings": self.settings}
        return state if own else state | {"__wrapped__": self.__wrapped__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"__wrapped__": types.MethodType(type(state["module"]).forward, state["module"])} | state)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.traced(*args, **kwargs)
        return _run(self, args, kwargs)

    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def note(self, reason: str) -> None:
        self.settings.report.add(Entry(self.path, f"{type(self.module).__name__}.forward", reason=reason))

    def obstacle(self, /, *args: Any, **kwargs: Any) -> str | None:
        """Return the reason, if any, why the module's own code must run and only its children can have graphs."""
        return "a module in it has hooks" if any(self._hooks) else None

    @cached_property
    def _hooks(self) -> list[dict[int, Any]]:
        """List the tables of hooks that run inside a call. Dynamo's guards see those of modules added later."""
        tables = [x for part in list(self.module.modules())[1:] for x in (part._forward_hooks, part._forward_pre_hooks)]
        return [*tables, _global_forward_hooks, _global_forward_pre_hooks] if tables else []

    @cached_property
    def _graphs(self) -> "_Graphs":
        return _Graphs(self)

    def without_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.note(f"its calls need over {MOST_GRAPHS} graphs")
        return self.__wrapped__(*args, **kwargs)

    def plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _thread.is_plain = True
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _thread.is_plain = False


class Recurrent(Forward):
    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        if recurrent.obstacle(self.module, *args, **kwargs):
            return _run(self, args, kwargs)  # which ends the graph
        return recurrent.forward(self.module, *args, **kwargs)

    def obstacle(self, /, *args: Any, **kwargs: Any) -> str | None:
        return recurrent.obstacle(self.module, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _thread.is_plain or torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined, no-untyped-call]
        is_ours = patches.is_ours() and torch.compiler.is_exporting() and not forward.obstacle(*args, **kwargs)
        return forward.traced(*args, **kwargs) if is_ours else forward.__wrapped__(*args, **kwargs)
    with torch.no_grad():
        if not (reason := forward.obstacle(*args, **kwargs)):
            return forward._graphs.run(args, kwargs)
        result = forward.__wrapped__(*args, **kwargs)
        forward.note(reason)
        return result


for _method in (Forward.__call__, Forward.traced, Recurrent.traced):  # between graphs, a child gets graphs of its own
    skip_code(_method.__code__)


def _compile(reference: Callable[[], Any], traced: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Dynamo keeps its backend where the garbage collector cannot see it, so that must not hold the module."""
    forward: Forward = reference()
    paths = {str(id(module)): path for path, module in forward.module.named_modules(prefix=forward.path)}

    def layer(node: Node) -> str:
        identities = (key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack") or {}))
        return next((paths[key] for key in identities if key in paths), forward.path)

    compiled = compile_graph(traced, inputs, forward.settings, layer)
    if InstructionTranslator.current_tx().f_locals.get("forward") is forward:
        watch = ModuleWatch(forward, "forward")
        forward._graphs.watches.append(watch)
        watch.take_guards()
    return compiled


def _compiled(function: Callable[..., Any], backend: Callable[..., Any], way: int) -> Callable[..., Any]:
    """Compile with Dynamo. Its callback runs only when a frame must be traced, so the setup for a trace goes there."""
    may_break = way == BROKEN
    context: Any = torch._dynamo.optimize(
        backend,
        dynamic=True,
        recompile_limit=MOST_GRAPHS,
        error_on_graph_break=not may_break,
        isolate_recompiles=may_break,
    )
    if callback := getattr(context, "callback", None):  # it has none if Dynamo is disabled

        @wraps(callback)
        def trace(*args: Any) -> Any:
            with guards.tracing(ones_are_free=way == FREE, may_break=may_break), encoder.masked_in_dynamo():
                return callback(*args)

        context.callback = trace
    compiled: Callable[..., Any] = context(function)
    return compiled


class _Graphs:
    """The graphs of one module. Dynamo files them under a function's code, so each module has its own copy of that."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._way = FREE
        self._has_whole = False  # whether some call was traced as one graph
        self._integers: dict[int | str, int] = {}
        self.watches: list[ModuleWatch] = []
        function = types.FunctionType(_enter.__code__.replace(), globals())
        backend = partial(_compile, weakref.ref(forward))
        self._functions = [_compiled(function, backend, way) for way in (FREE, WHOLE, BROKEN)]
        self._existing = torch._dynamo.run(function)
        parameters = inspect.signature(forward.__wrapped__).parameters
        self._places = {name: place for place, name in enumerate(parameters)}

    def _ask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Try the whole graphs that exist, so that one untraceable call does not take theirs from the others."""
        _thread.is_asking = True
        try:
            return self._existing(self._forward, args, kwargs)
        finally:
            _thread.is_asking = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A way is given up only if a later one serves the call, since otherwise the fault is the arguments'."""
        forward = self._forward
        kwargs = dict(sorted(kwargs.items(), key=lambda item: self._places.get(item[0], len(self._places))))
        if self._way >= BROKEN and self._has_whole:
            result = self._ask(args, kwargs)
            if result is not _NO_GRAPH:
                return result
        reason = None
        for way in range(self._way, BROKEN + 1):
            _thread.integers = self._integers
            try:
                result = self._functions[way](forward, args, kwargs)
            except TorchDynamoException as error:
                if way == BROKEN:
                    raise
                reason = cause_of(error)
                if "recompile limit" in reason:
                    self._way = FULL
                    break
                if way == WHOLE and not isinstance(error, Unsupported):  # it may be the caller's mistake
                    break
            else:
                self._way = max(self._way, way)
                if way < BROKEN:
                    self._has_whole = True
                elif reason:
                    forward.note(f"it is not one graph: {reason}")
                return result
        if self._way == FULL:
            return forward.without_graph(args, kwargs)
        result = forward.plainly(args, kwargs)
        self._way = BROKEN
        forward.note(f"it cannot be traced: {reason}")
        return result


def cause_of(error: Exception) -> str:
    """Return the first line of a tracer's error."""
    cause = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
    return (str(cause).strip() or repr(cause)).splitlines()[0]


def _has_layers(module: nn.Module) -> bool:
    return any(
        isinstance(part, nn.ChannelShuffle)
        or (not isinstance(part, nn.Embedding) and any(weights.ndim > 1 for weights in part.parameters(recurse=False)))
        for part in module.modules()
    )


def optimised(model: M, settings: SharedSettings) -> M:
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("model: it is TorchScript; pass the module that it was made from")
    for path, module in model.named_modules():
        if isinstance(vars(module).get("forward"), Forward):
            raise ArgumentError(f"model: {path or 'it'} is already optimised")
    result = copy_model(model)
    result.eval()
    for path, module in result.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            settings.report.add(Entry(path, "TorchScript", reason="only Python modules are traced"))
        elif module is result or _has_layers(module):
            kind = Recurrent if isinstance(module, nn.RNNBase) else Forward
            module.forward = kind(module, path, settings)
    return result
