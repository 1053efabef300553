"""The optimised model: a copy of the module tree in which each `forward` finds the best way to serve a call.

That is one graph for the module and all below it if possible. If not, the module's own code runs and calls its
children, which try the same.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kernelgen_client.errors import ArgumentError
from kernelgen_client.torch import layers, recurrent
from kernelgen_client.torch.kernels import TYPES, Kernels, refusal
from kernelgen_client.torch.reports import Entry, Report
from kernelgen_client.torch.tracing import Call, Trace, Untraceable

M = TypeVar("M", bound=nn.Module)
MOST_TRACES = 6  # of one module
_TRACING = threading.RLock()  # torch.export keeps state in the process


def copy_tree(module: M, copies: dict[nn.Module, Any]) -> M:
    """In evaluation mode, with the same tensors. `copies` gets each module's copy."""
    if isinstance(module, torch.jit.ScriptModule):  # it stays as it is
        return copy.deepcopy(module).eval() if module.training else module
    if module not in copies:
        twin = copies[module] = object.__new__(type(module))
        twin.__dict__ = {name: copy.copy(x) if isinstance(x, dict | set) else x for name, x in vars(module).items()}
        twin.training = False
        twin._modules = {
            name: child if child is None else copy_tree(child, copies) for name, child in module._modules.items()
        }
    result: M = copies[module]
    return result


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _has_layers(module: nn.Module) -> bool:
    return any(
        isinstance(part, nn.ChannelShuffle)
        or (not isinstance(part, nn.Embedding) and any(weights.ndim > 1 for weights in part.parameters(recurse=False)))
        for part in module.modules()
    )


class Forward:
    """Takes the place of one module's `forward`."""

    def __init__(self, module: nn.Module, path: str, kernels: Kernels, report: Report) -> None:
        self.module, self.path, self.kernels, self.report = module, path, kernels, report
        self.__wrapped__ = module.forward  # which also shows its signature to `inspect`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        raise TypeError("an optimised model cannot be pickled or copied; keep the original, and optimise it again")


class Direct(Forward):
    """For one of PyTorch's own layers, which needs no tracing. Its kernels are made at its first call."""

    _layer: Callable[..., Any] | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self._layer is None:
            self._layer = self._build()
        result = None if torch.is_autocast_enabled("cpu") else self._layer(*args, **kwargs)
        if result is not None:
            return result
        result = self.__wrapped__(*args, **kwargs)
        self._record("no kernel takes its arguments: a PackedSequence, an empty tensor, or autocast")
        return result

    def _record(self, reason: str | None) -> None:
        self.report.add(Entry(self.path, type(self.module).__name__.lower(), reason=reason))

    def _build(self) -> Callable[..., Any]:
        module = self.module
        if isinstance(module, nn.Linear):
            reason = refusal(module.weight, *TYPES) if module.weight.numel() else "it is empty"
            layer = self.__wrapped__ if reason else _linear(module, self.kernels)
        else:
            assert isinstance(module, nn.RNNBase | nn.RNNCellBase)
            reason = recurrent.why_not(module)
            layer = self.__wrapped__ if reason else recurrent.Recurrent(self.kernels, module)
        self._record(reason)
        return layer


def _linear(module: nn.Linear, kernels: Kernels) -> Callable[[Tensor], Tensor | None]:
    layer, dtype = layers.Linear(kernels, module.weight, module.bias, layers.Fusion()), module.weight.dtype
    return lambda input: None if refusal(input, dtype) or input.shape[-1:] != (layer.k,) else layer.forward(input)


class Traced(Forward):
    def __init__(self, module: nn.Module, path: str, kernels: Kernels, report: Report) -> None:
        super().__init__(module, path, kernels, report)
        self._below = list(module.modules())[1:]
        self._recurrent = any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in self._below)
        self._scripted = any(isinstance(part, torch.jit.ScriptModule) for part in self._below)
        self._traces: list[Trace] = []
        self._failed: list[object] = []

    def run(self, *args: Any, **kwargs: Any) -> Any:
        kind, trace = None, None
        try:
            self._check()
            call = Call(args, kwargs)
            if not (trace := self._find(call)) and call.kind not in self._failed:
                kind = call.kind
                trace = self._trace(call)
            reason = None
        except Untraceable as error:
            reason = f"{error}; its children are replaced one by one"
        if trace:
            return trace(call)
        result = self.__wrapped__(*args, **kwargs)  # if this raises too, the fault was the arguments'
        if kind and len(self._failed) < MOST_TRACES:
            self._failed.append(kind)
        if reason:
            self.report.add(Entry(self.path, f"{type(self.module).__name__}.forward", reason=reason))
        return result

    def _check(self) -> None:
        if self.module._forward_pre_hooks and any(True for _ in self.module.parameters(recurse=False)):
            raise Untraceable("a hook may change its weights before each call")
        if self._scripted:
            raise Untraceable("a module in it is TorchScript")
        if self._recurrent:
            raise Untraceable("a graph would fix the length of its sequences")
        if any(map(_has_hooks, self._below)):
            raise Untraceable("a module in it has hooks")

    def _find(self, call: Call) -> Trace | None:
        shapes = tuple(tensor.shape for tensor in call.tensors)
        return next((trace for trace in self._traces if trace.kind == call.kind and trace.serves(shapes)), None)

    def _plain(self) -> nn.Module:
        """A copy with every `forward` as it was, and without the hooks that run around this call."""
        plain = copy_tree(self.module, {})
        for part in plain.modules():
            if isinstance(vars(part).get("forward"), Forward):
                del part.forward
        plain._forward_hooks.clear()
        plain._forward_pre_hooks.clear()
        return plain

    def _trace(self, call: Call) -> Trace:
        with _TRACING:
            if trace := self._find(call):
                return trace
            if len(self._traces) + len(self._failed) >= MOST_TRACES:
                raise Untraceable(f"its calls need over {MOST_TRACES} graphs")
            trace = Trace(self._plain(), call, self.kernels, self.path)
            self._traces.append(trace)
        self.report.add(*trace.entries)
        return trace


def optimised(model: M, kernels: Kernels, report: Report) -> M:
    result = copy_tree(model, {})
    forwards: dict[nn.Module, Forward] = {}
    for path, module in result.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            if module is result:
                raise ArgumentError("model: it is TorchScript; pass the module that it was made from")
            report.add(Entry(path, "TorchScript", reason="only Python modules are rewritten"))
            continue
        if "forward" in vars(module):
            raise ArgumentError(f"model: {path or 'it'} has a forward of its own, as when it is already optimised")
        if type(module) in recurrent.CELLS or (type(module) is nn.Linear and not module._forward_pre_hooks):
            forwards[module] = Direct(module, path, kernels, report)
        elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
            report.add(Entry(path, type(module).__name__, reason="it is a subclass of a recurrent layer"))
        elif module is result or _has_layers(module):
            forwards[module] = Traced(module, path, kernels, report)
    for module, forward in forwards.items():
        module.forward = forward
    return result
