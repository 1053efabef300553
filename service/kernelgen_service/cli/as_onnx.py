"""Writes a graph config and its weights as an ONNX model, for other runtimes to run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from kernelgen_client.calling.arguments import Array
from kernelgen_client.models.tensors import dtype_of

_IR_VERSION = 10  # runtimes refuse one that is newer than they are


def as_onnx(config: Mapping[str, Any], weights: Mapping[str, Array]) -> bytes:
    """`config` is in canonical form."""
    graph = _graph({**config, "inputs": ()})
    for x in config.get("inputs", ()):
        kind = helper.np_dtype_to_tensor_dtype(dtype_of(x.get("dtype", "f32")))
        graph.input.append(helper.make_tensor_value_info(x["name"], kind, x["shape"]))
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    versions = config["opset"] if isinstance(config["opset"], Mapping) else {"": config["opset"]}
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    return bytes(helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets).SerializeToString())


def _graph(body: Mapping[str, Any]) -> Any:
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in body.get(side, ())] for side in ("inputs", "outputs")
    )
    constants = list(map(_tensor, body.get("constants", ())))
    return helper.make_graph(list(map(_node, body["nodes"])), "graph", inputs, outputs, constants)


def _tensor(x: Mapping[str, Any]) -> Any:
    values = [float(value) if isinstance(value, str) else value for value in x["values"]]
    return numpy_helper.from_array(np.array(values, dtype_of(x.get("dtype", "f32"))).reshape(x["shape"]), x.get("name"))


def _node(node: Mapping[str, Any]) -> Any:
    """JSON does not tell 1 from 1.0, so the operator's schema does."""
    op, domain = node["op"], node.get("domain", "")
    made = helper.make_node(op, node.get("inputs", ()), node["outputs"], node.get("name"), domain=domain)
    known = onnx.defs.get_schema(op, domain=domain).attributes if onnx.defs.has(op, domain) else {}
    for name, value in node.get("attributes", {}).items():
        kind = AttributeProto.INTS if value == [] else None
        if name in known:
            kind = int(known[name].type)
        if isinstance(value, Mapping):
            value = _graph(value) if "nodes" in value else _tensor(value)
        elif kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            value = list(map(float, value)) if isinstance(value, list) else float(value)
        made.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return made
