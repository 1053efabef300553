"""A model's own functions, written out at each of their calls."""

import graphlib
from collections.abc import Iterable, Iterator

from kernelgen_client.errors import ConfigError
from kernelgen_client.onnx.messages import onnx

MAX_NODES = 50_000
Name = tuple[str, str, str]


def _all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _callee(node: onnx.NodeProto) -> Name:
    return node.domain, node.op_type, node.overload


def expanded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The onnx package's inliner has no limit, and overlooks the defaults of attributes. So both come first."""
    from onnx import checker, inliner

    functions: dict[Name | None, onnx.FunctionProto] = {(x.domain, x.name, x.overload): x for x in model.functions}
    bodies = {name: list(_all_nodes(x.node)) for name, x in (functions | {None: model.graph}).items()}
    calls = {name: [_callee(node) for node in nodes] for name, nodes in bodies.items()}
    counts: dict[Name | None, int] = {}
    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            counts[name] = min(sum(counts[callee] for callee in calls[name]), MAX_NODES + 1) if name in calls else 1
    except graphlib.CycleError as error:
        raise ConfigError(f"the function {error.args[1][0][1]!r} calls itself") from None
    if counts[None] > MAX_NODES:
        raise ConfigError(f"with its functions written out, the model has more than {MAX_NODES:,} nodes")
    for node in (node for nodes in bodies.values() for node in nodes if _callee(node) in functions):
        given = {attribute.name for attribute in node.attribute}
        node.attribute.extend(x for x in functions[_callee(node)].attribute_proto if x.name not in given)
    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, checker.ValidationError) as error:
        raise ConfigError(f"the model's functions cannot be written out: {error}") from None
