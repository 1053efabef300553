"""The type of a node's attribute, and whether its value may go to the service.

Settings go, such as axes and modes. Data stays, such as a tokenizer's vocabulary: the service gets a placeholder, and
refuses the node if an output needs it. Only classical models need such data, which `classical/` makes weights of.
"""

import math
from typing import Any

from kernelgen_client.errors import ConfigError
from kernelgen_client.models.source import TRAVELLING_ELEMENTS
from kernelgen_client.onnx.messages import onnx

WITHHELD = "withheld by the client"
ONNX_DOMAINS = ("", "ai.onnx")
ML_DOMAIN = "ai.onnx.ml"
LONGEST_TEXT = 256
Kind = onnx.AttributeProto
_DOMAINS = (*ONNX_DOMAINS, "com.microsoft", "pytorch")  # those that have operators which can be built
_SETTING_LISTS = ("scales", "activations", "activation_alpha", "activation_beta", "activation_params")
_FIELDS: dict[int, str] = {
    Kind.FLOAT: "f", Kind.INT: "i", Kind.STRING: "s", Kind.TENSOR: "t", Kind.GRAPH: "g",
    Kind.FLOATS: "floats", Kind.INTS: "ints", Kind.STRINGS: "strings", Kind.TENSORS: "tensors", Kind.GRAPHS: "graphs",
    Kind.SPARSE_TENSOR: "sparse_tensor", Kind.SPARSE_TENSORS: "sparse_tensors",
    Kind.TYPE_PROTO: "tp", Kind.TYPE_PROTOS: "type_protos",
}  # fmt: skip
_KINDS = {field: kind for kind, field in _FIELDS.items()}


def typed_value(node: onnx.NodeProto, attribute: onnx.AttributeProto) -> tuple[int, Any]:
    """The attribute's type and value. One that states no type has that of the field which holds its value."""
    held = [_KINDS[field.name] for field, _ in attribute.ListFields() if field.name in _KINDS]
    kind = attribute.type or (held[0] if len(held) == 1 else None)
    if attribute.ref_attr_name:
        fault = "refers to a function's, outside any function"
    elif kind is None:
        fault = f"has no type, and {'several values' if held else 'no value'}"
    elif held and kind not in held:
        fault = f"has the type {Kind.AttributeType.Name(attribute.type).lower()}, and a value of another"
    else:
        return kind, getattr(attribute, _FIELDS[kind])
    raise ConfigError(f"the attribute {attribute.name!r} of the {node.op_type!r} node {node.name!r} {fault}")


def is_setting(node: onnx.NodeProto, name: str, kind: int, value: Any) -> bool:
    """Whether the value may leave the caller. A graph is examined node by node."""
    if node.domain not in _DOMAINS:
        return False
    if kind == Kind.TENSOR:
        return math.prod(value.dims) == 1
    if kind == Kind.STRING:
        return len(value) <= LONGEST_TEXT and node.op_type not in ("Constant", "EPContext")
    if kind == Kind.INTS:
        return len(value) <= TRAVELLING_ELEMENTS or node.op_type in ("Split", "Scan")  # one for each of its parts
    if kind in (Kind.FLOATS, Kind.STRINGS):
        return name in _SETTING_LISTS and len(value) <= TRAVELLING_ELEMENTS
    return kind in (Kind.INT, Kind.FLOAT, Kind.GRAPH)
