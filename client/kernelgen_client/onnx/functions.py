"""A model's own functions, written out at each of their calls.

The onnx package's inliner has no limit, overlooks the defaults of attributes, and refuses a function of another opset.
"""

import copy
import graphlib
import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping

from kernelgen_client.errors import ConfigError
from kernelgen_client.onnx.attributes import ONNX_DOMAINS
from kernelgen_client.onnx.messages import as_text, onnx

MAX_NODES = 50_000
MAX_CALLS = 4 * MAX_NODES
MAX_DEPTH = 100  # of calls and graphs inside each other
OWN_OPSET = "\0opset"  # the attribute that a node gets if its function has another opset than the model
_TOO_LARGE = f"with its functions written out, the model has more than {MAX_NODES:,} nodes"
Name = tuple[str, str, str]


def inner_graphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [x.g for x in node.attribute if x.HasField("g")]


def _all_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (x.name for x in (*graph.input, *graph.initializer, *graph.output))
    for node in graph.node:
        yield from (node.name, *node.input, *node.output)
        for inner in inner_graphs(node):
            yield from _all_names(inner)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in inner_graphs(node):
            yield from all_nodes(graph.node)


def _callee(node: onnx.NodeProto) -> Name:
    return node.domain, node.op_type, node.overload


def _check_size(graph: onnx.GraphProto, functions: Mapping[Name, onnx.FunctionProto]) -> None:
    """Counts the nodes before any is written. It cannot see those of graphs that are passed as attributes."""
    bodies = {None: graph.node} | {name: x.node for name, x in functions.items()}
    calls = {name: list(map(_callee, all_nodes(nodes))) for name, nodes in bodies.items()}
    counts: dict[Name | None, int] = {}
    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            count = sum(counts[callee] for callee in calls[name]) if name in calls else 1
            counts[name] = min(count, MAX_NODES + 1)
    except graphlib.CycleError as error:
        raise ConfigError(f"the function {error.args[1][0][1]!r} calls itself") from None
    if counts[None] > MAX_NODES:
        raise ConfigError(_TOO_LARGE)


def _onnx_opset(holder: onnx.ModelProto | onnx.FunctionProto) -> int | None:
    return next((x.version for x in holder.opset_import if x.domain in ONNX_DOMAINS), None)


class _Names:
    """Makes names that nothing else in the model has."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._taken = set(map(as_text, _all_names(graph)))
        self._numbers = itertools.count()

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers)}"
        self._taken.add(name)
        return name


class _FunctionCall:
    """One call of a function. `nodes` is a copy of its body, with the call's values and attributes."""

    def __init__(
        self, call: onnx.NodeProto, function: onnx.FunctionProto, names: _Names, number: int, opset: int | None
    ) -> None:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ConfigError(f"a call of the function {function.name!r} has more inputs or outputs than it takes")
        self._names = names
        self._suffix = f"__{number}"
        self._opset = opset
        self._given = {x.name: x for x in call.attribute}
        scope = ChainMap(dict(itertools.zip_longest(function.input, map(as_text, call.input), fillvalue="")))
        copies = []
        for formal, actual in itertools.zip_longest(function.output, map(as_text, call.output), fillvalue=""):
            if formal not in scope:
                scope[formal] = actual or self._new(formal)
            elif actual:  # the function returns an input, or one value twice
                copies.append(onnx.NodeProto(op_type="Identity", input=[scope[formal]], output=[actual]))
        self.nodes = [*map(copy.deepcopy, function.node)]
        self._bind(self.nodes, scope, {x.name: x for x in function.attribute_proto})
        self.nodes += copies

    def _new(self, name: str) -> str:
        return self._names.new(as_text(name) + self._suffix) if name else ""

    def _renamed(self, name: str, scope: ChainMap[str, str]) -> str:
        """Nodes may be in any order, so a name that is not known yet is one that a later node defines."""
        if name not in scope:
            scope.maps[-1][name] = self._new(name)
        return scope[name]

    def _bind(
        self, nodes: Iterable[onnx.NodeProto], scope: ChainMap[str, str], defaults: Mapping[str, onnx.AttributeProto]
    ) -> None:
        for node in nodes:
            node.name = self._new(node.name)
            node.input[:] = [self._renamed(name, scope) for name in node.input]
            node.output[:] = [self._renamed(name, scope) for name in node.output]
            for attribute in list(node.attribute):
                name = as_text(attribute.name)
                reference = attribute.ref_attr_name
                if not reference:
                    self._bind_graph(attribute, scope, defaults)
                elif reference in self._given:  # a graph in it has the caller's names already
                    attribute.CopyFrom(self._given[reference])
                elif reference in defaults:
                    attribute.CopyFrom(defaults[reference])
                    self._bind_graph(attribute, scope, {})
                else:  # the node's own default then holds
                    node.attribute.remove(attribute)
                attribute.name = name
            if self._opset is not None:
                node.attribute.add(name=OWN_OPSET, type="INT", i=self._opset)

    def _bind_graph(
        self, attribute: onnx.AttributeProto, scope: ChainMap[str, str], defaults: Mapping[str, onnx.AttributeProto]
    ) -> None:
        if not attribute.HasField("g"):
            return
        graph = attribute.g
        scope = scope.new_child()
        made = [name for node in graph.node for name in node.output]
        given = [x.name for x in (*graph.input, *graph.initializer)]
        for name in dict.fromkeys([*given, *made]):
            scope[name] = self._new(name)
        for value in (*graph.input, *graph.initializer, *graph.output):
            value.name = self._renamed(value.name, scope)
        self._bind(graph.node, scope, defaults)


class _Inliner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        _check_size(model.graph, self._functions)
        self._names = _Names(model.graph)
        self._opset = _onnx_opset(model)
        self._node_count = self._call_count = 0

    def expand(self, graph: onnx.GraphProto, depth: int) -> None:
        nodes = list(self._without_calls(graph.node, depth))
        del graph.node[:]
        graph.node.extend(nodes)

    def _without_calls(self, nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            if function := self._functions.get(_callee(node)):
                yield from self._without_calls(self._body(node, function, depth), depth + 1)
            else:
                self._node_count += 1
                for graph in inner_graphs(node):
                    self.expand(graph, depth + 1)
                yield node
            if self._node_count > MAX_NODES or self._call_count > MAX_CALLS:
                raise ConfigError(_TOO_LARGE)

    def _body(self, call: onnx.NodeProto, function: onnx.FunctionProto, depth: int) -> list[onnx.NodeProto]:
        if depth > MAX_DEPTH:
            raise ConfigError(f"the function {function.name!r} lies more than {MAX_DEPTH} calls deep")
        self._call_count += 1
        opset = _onnx_opset(function)
        own_opset = None if opset == self._opset else opset
        return _FunctionCall(call, function, self._names, self._call_count, own_opset).nodes


def write_out_functions(model: onnx.ModelProto) -> None:
    """Replaces each call of one of the model's functions with that function's nodes."""
    if model.functions:
        _Inliner(model).expand(model.graph, 0)
