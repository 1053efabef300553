"""Runs a subgraph of an ATen graph as one native call. It is built at its first call, when the weights are real."""

import math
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
from kernelgen_client.torch.partition import Subgraph, ancestors
from kernelgen_client.torch.reports import Reporter
from kernelgen_client.torch.runner import Runner
from kernelgen_client.torch.settings import SharedSettings
from kernelgen_client.torch.translation import NUMBER_TYPES, Translation

MOST_CHANGES = 2  # of a weight at calls in a row. After that it is an input, and is no longer packed in advance
OUTAGE_PAUSE = 60.0  # after the service has failed, PyTorch runs the part for this many seconds
_aten = torch.ops.aten


class _Code(NamedTuple):
    artifact: Artifact
    runtime: Runtime
    weights: list[int]  # their places among the part's arguments
    inputs: list[tuple[str, int, Callable[[Any], Tensor]]]  # each one's name, place, and what makes it contiguous
    precision: str


class _Binding:
    """The code with one set of weights. Dynamo gives one graph to all layers of a kind, so a part may have several."""

    def __init__(self, runner: Runner, tensors: Sequence[Tensor], stamp: Stamp) -> None:
        self.runner: Runner | None = runner
        self.stamp = stamp
        self.calls = 0
        own = weakref.ref(self)

        def release(_: object) -> None:
            """Let the packed weights go with any of their tensors."""
            if binding := own():
                binding.runner = None

        self._owners = [weakref.ref(tensor, release) for tensor in tensors]


def _feeder(node: Node) -> tuple[list[int] | None, Callable[[Any], Tensor]]:
    """Return the order of an input's axes in memory, and a function that makes it contiguous in that order."""
    given = example(node)
    if isinstance(given, SYMBOLIC):
        return None, lambda number: torch.scalar_tensor(number, dtype=NUMBER_TYPES[type(given)], device="cpu")
    order = memory_order(given)
    if order == sorted(order):
        return order, Tensor.contiguous
    return order, lambda x: x.permute(order).contiguous()


def _needs_exact_zeros(subgraph: Subgraph, arguments: Sequence[Any]) -> bool:
    """True if a 3×3 or 1-D convolution's zeros leave the part, so that Winograd must not blur them.

    The compiler cannot see a root or a comparison that follows outside the part. A bias hides zeros anyway.
    """
    given = dict[object, Any](zip(subgraph.inputs, arguments, strict=True))
    elementwise = {x for x in subgraph.nodes if is_view(x) or torch.Tag.pointwise in getattr(x.target, "tags", ())}
    last = ancestors(elementwise.intersection(subgraph.outputs), elementwise)
    exposed = {*subgraph.outputs, *(operand for node in last for operand in node.all_input_nodes)} - given.keys()
    for node in exposed:
        if node.target is not _aten.convolution.default:
            continue
        *rows, taps = shape_of(example(node.all_input_nodes[1]))[2:]
        if (rows, taps) == ([3], 3) or (rows in ([], [1]) and taps != 1):
            bias = node.args[2]
            if bias is None or (bias in given and not given[bias].all()):
                return True
    return False


class CompiledPart:
    def __init__(
        self, subgraph: Subgraph, static: Collection[Node], settings: SharedSettings, reporter: Reporter
    ) -> None:
        self._subgraph = subgraph
        self._settings = settings
        self._reporter = reporter
        self._static = {node for node in subgraph.inputs if node in static}
        self._orders = [memory_order(example(node)) for node in subgraph.outputs]
        self._state: tuple[_Code, dict[tuple[int, ...], _Binding]] | None = None
        self._changes: Counter[int] = Counter()
        self._paused_until = 0.0
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held

    @cached_property
    def _in_pytorch(self) -> Callable[..., Any]:
        return self._subgraph.in_pytorch().forward

    def run(self, *arguments: Any) -> Any:
        found = self._find(arguments) or self._prepare(arguments)
        if not found:
            return self._in_pytorch(*arguments)
        code, runner = found
        try:
            return runner.run({name: feed(arguments[place]) for name, place, feed in code.inputs})
        except ArgumentError as error:
            results = self._in_pytorch(*arguments)  # which raises PyTorch's own error, if the fault is the arguments'
            self._reporter.left(self._subgraph.nodes[-1:], f"its part ran in PyTorch for some sizes: {error}")
            return results

    def _find(self, arguments: Sequence[Any]) -> tuple[_Code, Runner] | None:
        if not self._state:
            return None
        code, bindings = self._state
        if code.precision != self._settings.precision:
            return None
        tensors = [arguments[place] for place in code.weights]
        binding = bindings.get(tuple(map(id, tensors)))
        runner = binding.runner if binding else None
        if not binding or not runner or not binding.stamp.holds(tensors):
            return None
        binding.calls += 1
        return code, runner

    def _prepare(self, arguments: Sequence[Any]) -> tuple[_Code, Runner] | None:
        """Build the code and pack the weights as needed. Return None to leave the call to PyTorch."""
        with self._locks.setdefault(os.getpid(), threading.Lock()), torch.no_grad():
            if time.monotonic() < self._paused_until:
                return None
            try:
                return self._bind(arguments)
            except (ConfigError, ServiceError) as error:
                if isinstance(error, ServiceError) and self._settings.needs_service:
                    raise
                self._paused_until = time.monotonic() + (OUTAGE_PAUSE if isinstance(error, ServiceError) else math.inf)
                reason = f"it cannot be built: {' '.join(str(error).split())}"
                self._reporter.left((node for node in self._subgraph.nodes if _computes(node)), reason)
                warnings.warn(f"kernelgen leaves a part of the model to PyTorch, as {reason}", stacklevel=1)
                return None

    def _bind(self, arguments: Sequence[Any]) -> tuple[_Code, Runner]:
        if not self._state or self._state[0].precision != self._settings.precision:
            self._state = self._build(arguments), {}
        code, bindings = self._state
        tensors = [arguments[place] for place in code.weights]
        key = tuple(map(id, tensors))
        stamp = Stamp(tensors, code.runtime)
        digests = stamp.digests
        binding = bindings.get(key)
        runner = binding.runner if binding else None
        if binding and runner and binding.stamp.digests == digests:
            binding.stamp = stamp
            binding.calls += 1
            return code, runner
        runner = binding = None  # so that the old packed weights go before the new ones come
        for stale in [other for other, x in bindings.items() if other == key or not x.runner]:
            old = bindings.pop(stale)
            changed = (place for place, a, b in zip(code.weights, old.stamp.digests, digests, strict=True) if a != b)
            self._changes = Counter({place: 1 if old.calls else self._changes[place] + 1 for place in changed})
            old.runner = None
        if restless := {self._subgraph.inputs[place] for place, count in self._changes.items() if count > MOST_CHANGES}:
            self._static -= restless
            self._state = None
            self._changes.clear()
            return self._bind(arguments)
        identity = code.artifact.manifest["key"], repr(self._orders), *digests
        if not (runner := self._settings.runners.get(identity)):
            named = {f"weight{number}": tensor for number, tensor in enumerate(tensors)}
            runner = self._settings.runners[identity] = Runner(code.artifact, code.runtime, named, self._orders)
        bindings[key] = _Binding(runner, tensors, stamp)
        return code, runner

    def _build(self, arguments: Sequence[Any]) -> _Code:
        subgraph = self._subgraph
        translation = Translation()
        static: list[int] = []
        inputs: list[tuple[str, int, Callable[[Any], Tensor]]] = []
        tables = {node.args[0] for node in subgraph.nodes if node.target is _aten.embedding.default}
        # Numbers come last, as most turn out to be sizes of the tensors.
        for place, node in sorted(enumerate(subgraph.inputs), key=lambda x: not isinstance(example(x[1]), Tensor)):
            is_weight = node in self._static and None not in shape_of(example(node))
            if is_weight and not all(user.target is _aten.embedding.default for user in node.users):
                translation.weight(node, f"weight{len(static)}", arguments[place].shape)
                static.append(place)
            if node in tables or not (is_weight or translation.is_implied(node)):  # a table is read where it lies
                order, feed = _feeder(node)
                name = f"input{len(inputs)}"
                translation.tables[node] = translation.input(node, name, order)
                inputs.append((name, place, feed))
        for node in subgraph.nodes:
            translation.add(node)
        config = translation.config(
            {f"output{i}": translation.as_stored(node) for i, node in enumerate(subgraph.outputs)}
        )
        if _needs_exact_zeros(subgraph, arguments):
            config["winograd"] = False
        precision = self._settings.precision
        artifact, runtime = self._settings.graph(config, precision)
        if "model" not in artifact.manifest:
            raise ConfigError("the values of small tensors decide its sizes")
        compressed = {subgraph.inputs[place] for place in static} if self._settings.fields else None
        self._reporter.replaced(artifact.manifest["model"], translation.origins, compressed)
        return _Code(artifact, runtime, static, inputs, precision)


def _computes(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not is_view(node) and "sym_" not in str(node.target)
