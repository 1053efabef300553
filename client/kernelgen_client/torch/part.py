"""A piece of an ATen graph as one native call. It is built at its first call, when the weights are real."""

import os
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from kernelgen_client.errors import ArgumentError, ConfigError, ServiceError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.torch.changes import Stamp
from kernelgen_client.torch.nodes import SYMBOLIC, example, is_view, memory_order, shape_of
from kernelgen_client.torch.partition import Piece, ancestors
from kernelgen_client.torch.reports import Reporter
from kernelgen_client.torch.runner import Runner
from kernelgen_client.torch.settings import Settings
from kernelgen_client.torch.translation import NUMBER_TYPES, Translation

MOST_CHANGES = 2  # of a weight at calls in a row. After that it is an input, and is no longer packed in advance
OUTAGE_PAUSE = 60.0  # after the service has failed, PyTorch runs the part for this many seconds
_aten = torch.ops.aten


class _Code(NamedTuple):
    artifact: Artifact
    runtime: Runtime
    weights: list[int]  # their places among the part's arguments
    inputs: list[tuple[int, Callable[[Any], Tensor]]]  # the same, each with what makes it contiguous


class _Binding:
    """The code with one set of weights. Dynamo gives one graph to all layers of a kind, so a part may have several."""

    def __init__(self, runner: Runner, tensors: Sequence[Tensor], stamp: Stamp) -> None:
        self.runner: Runner | None = runner
        self.stamp, self.calls = stamp, 0
        own = weakref.ref(self)
        self._owners = [weakref.ref(x, lambda _: setattr(own() or _Binding, "runner", None)) for x in tensors]


def _feeder(node: Node) -> tuple[list[int] | None, Callable[[Any], Tensor]]:
    """The order of an input's axes, and how it is brought into that."""
    if isinstance(given := example(node), SYMBOLIC):
        return None, lambda number: torch.scalar_tensor(number, dtype=NUMBER_TYPES[type(given)], device="cpu")
    order = memory_order(given)
    return order, Tensor.contiguous if order == sorted(order) else lambda x: x.permute(order).contiguous()


def _needs_exact_zeros(piece: Piece, arguments: Sequence[Any]) -> bool:
    """The compiler cannot see a root or a comparison that follows outside the part. A bias hides zeros anyway."""
    given = dict[object, Any](zip(piece.inputs, arguments, strict=True))
    elementwise = {x for x in piece.nodes if is_view(x) or torch.Tag.pointwise in getattr(x.target, "tags", ())}
    last = ancestors(elementwise.intersection(piece.outputs), elementwise)
    exposed = {*piece.outputs, *(operand for node in last for operand in node.all_input_nodes)} - given.keys()
    return any(
        shape_of(example(node.all_input_nodes[1]))[2:] == (3, 3)
        and ((bias := node.args[2]) is None or (bias in given and not given[bias].all()))
        for node in exposed
        if node.target is _aten.convolution.default
    )


class Part:
    def __init__(self, piece: Piece, static: Collection[Node], settings: Settings, reporter: Reporter) -> None:
        self._piece, self._settings, self._reporter = piece, settings, reporter
        self._static = {node for node in piece.inputs if node in static}
        self._orders = [memory_order(example(node)) for node in piece.outputs]
        self._state: tuple[_Code, dict[tuple[int, ...], _Binding]] | None = None
        self._changes: Counter[int] = Counter()
        self._paused_until = 0.0
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held

    @cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        return self._piece.in_pytorch().forward

    def run(self, *arguments: Any) -> Any:
        if not (found := self._find(arguments) or self._prepare(arguments)):
            return self._in_pytorch(*arguments)
        code, runner = found
        try:
            return runner([feed(arguments[place]) for place, feed in code.inputs])
        except ArgumentError as error:
            results = self._in_pytorch(*arguments)  # which raises PyTorch's own error, if the fault is the arguments'
            self._reporter.left(self._piece.nodes[-1:], f"its part ran in PyTorch for some sizes: {error}")
            return results

    def _find(self, arguments: Sequence[Any]) -> tuple[_Code, Runner] | None:
        if not self._state:
            return None
        code, bindings = self._state
        tensors = [arguments[place] for place in code.weights]
        binding = bindings.get(tuple(map(id, tensors)))
        if not binding or not (runner := binding.runner) or not binding.stamp.holds(tensors):
            return None
        binding.calls += 1
        return code, runner

    def _prepare(self, arguments: Sequence[Any]) -> tuple[_Code, Runner] | None:
        """None leaves the call to PyTorch."""
        with self._locks.setdefault(os.getpid(), threading.Lock()), torch.no_grad():
            if time.monotonic() < self._paused_until:
                return None
            try:
                return self._bind(arguments)
            except (ConfigError, ServiceError) as error:
                if isinstance(error, ServiceError) and self._settings.needs_service:
                    raise
                self._paused_until = time.monotonic() + (OUTAGE_PAUSE if isinstance(error, ServiceError) else 1e18)
                reason = f"it cannot be built: {' '.join(str(error).split())}"
                self._reporter.left((node for node in self._piece.nodes if _computes(node)), reason)
                warnings.warn(f"kernelgen leaves a part of the model to PyTorch, as {reason}", stacklevel=1)
                return None

    def _bind(self, arguments: Sequence[Any]) -> tuple[_Code, Runner]:
        code, bindings = self._state = self._state or (self._build(arguments), {})
        tensors = [arguments[place] for place in code.weights]
        key, stamp = tuple(map(id, tensors)), Stamp(tensors, code.runtime)
        digests = stamp.digests
        if (binding := bindings.get(key)) and (runner := binding.runner) and binding.stamp.digests == digests:
            binding.stamp = stamp
            binding.calls += 1
            return code, runner
        runner = binding = None  # so that the old packed weights go before the new ones come
        for old in [bindings.pop(other) for other, x in list(bindings.items()) if other == key or not x.runner]:
            changed = (place for place, a, b in zip(code.weights, old.stamp.digests, digests, strict=True) if a != b)
            self._changes = Counter({place: 1 if old.calls else self._changes[place] + 1 for place in changed})
            old.runner = None
        if restless := {self._piece.inputs[place] for place, count in self._changes.items() if count > MOST_CHANGES}:
            self._static, self._state, self._changes = self._static - restless, None, Counter()
            return self._bind(arguments)
        identity = code.artifact.manifest["key"], repr(self._orders), *digests
        if not (runner := self._settings.runners.get(identity)):
            named = {f"weight{number}": tensor for number, tensor in enumerate(tensors)}
            runner = self._settings.runners[identity] = Runner(code.artifact, code.runtime, named, self._orders)
        bindings[key] = _Binding(runner, tensors, stamp)
        return code, runner

    def _build(self, arguments: Sequence[Any]) -> _Code:
        piece, translation = self._piece, Translation()
        static, inputs = list[int](), list[tuple[int, Callable[[Any], Tensor]]]()
        tables = {node.args[0] for node in piece.nodes if node.target is _aten.embedding.default}
        # Numbers come last, as most turn out to be sizes of the tensors.
        for place, node in sorted(enumerate(piece.inputs), key=lambda x: not isinstance(example(x[1]), Tensor)):
            is_weight = node in self._static and None not in shape_of(example(node))
            if is_weight and not all(user.target is _aten.embedding.default for user in node.users):
                translation.weight(node, f"weight{len(static)}", arguments[place].shape)
                static.append(place)
            if node in tables or not (is_weight or translation.is_implied(node)):  # a table is read where it lies
                order, feed = _feeder(node)
                translation.tables[node] = translation.input(node, f"input{len(inputs)}", order)
                inputs.append((place, feed))
        for node in piece.nodes:
            translation.add(node)
        config = translation.config({f"output{i}": translation.as_stored(node) for i, node in enumerate(piece.outputs)})
        config |= self._settings.fields | ({"winograd": False} if _needs_exact_zeros(piece, arguments) else {})
        artifact, runtime = self._settings.client.graph(config)
        if "model" not in artifact.manifest:
            raise ConfigError("the values of small tensors decide its sizes")
        compressed = {piece.inputs[place] for place in static} if self._settings.fields else None
        self._reporter.replaced(artifact.manifest["model"], translation.origins, compressed)
        return _Code(artifact, runtime, static, inputs)


def _computes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not is_view(node) and "sym_" not in str(node.target)
