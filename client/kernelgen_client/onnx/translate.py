"""From an ONNX model to a graph config and a table of weights. It knows only Constant, and what may read 4 bits."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from kernelgen_client.errors import ConfigError
from kernelgen_client.models.source import ModelMetadata, NodeArg, Source, Weight, as_values, travels
from kernelgen_client.models.tensors import TYPES, type_text
from kernelgen_client.onnx.files import ModelFile
from kernelgen_client.onnx.functions import expanded
from kernelgen_client.onnx.messages import onnx
from kernelgen_client.onnx.narrow import NARROW, READERS, widened

MAX_NESTING = 8
_Kind = onnx.AttributeProto
_SCALARS = {_Kind.INT: "i", _Kind.FLOAT: "f", _Kind.STRING: "s"}  # the field for each kind of attribute
_LISTS = {_Kind.INTS: "ints", _Kind.FLOATS: "floats", _Kind.STRINGS: "strings"}


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _described(value: onnx.ValueInfoProto) -> NodeArg:
    tensor = value.type.tensor_type
    sizes = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else _text(x.dim_param) or None
        for x in tensor.shape.dim
    ]
    dtype = type_text(TYPES[tensor.elem_type][0]) if tensor.elem_type in TYPES else ""
    return NodeArg(_text(value.name), dtype, sizes)


def _holds_a_tensor(node: onnx.NodeProto) -> bool:
    is_constant = node.op_type == "Constant" and not node.domain
    return is_constant and len(node.output) == 1 == len(node.attribute) and bool(node.attribute[0].HasField("t"))


class _Translation:
    def __init__(self, file: ModelFile) -> None:
        self.file, self.weights, self.problems = file, dict[str, Weight](), list[str]()
        self.narrow: dict[str, int] = {}  # the types of the tensors that were widened

    def dtype(self, number: int, what: str) -> str:
        if number not in TYPES:
            known = number in onnx.TensorProto.DataType.values()
            self.problems.append(
                f"{what} has the type {onnx.TensorProto.DataType.Name(number).lower() if known else number}"
            )
        return TYPES.get(number, TYPES[1])[0]

    def weight(self, tensor: onnx.TensorProto, name: str, *, is_named: bool = True) -> Weight:
        if min(tensor.dims, default=0) < 0:
            raise ConfigError(f"{self.file.name} is damaged: the tensor {name!r} has the shape {list(tensor.dims)}")
        if tensor.data_type in NARROW and is_named:
            return widened(self.file, tensor)
        dtype = self.dtype(tensor.data_type, f"the tensor {name!r}")
        if tensor.data_type in TYPES:
            self.file.check(tensor)
        return Weight(dtype, tuple(tensor.dims), partial(self.file.write, tensor))

    def graph(self, graph: onnx.GraphProto, renamed: dict[str, str], depth: int) -> dict[str, Any]:
        """The weights of a graph inside a node join the model's, under a new name if theirs is taken."""
        if depth > MAX_NESTING:
            raise ConfigError(f"graphs are nested more than {MAX_NESTING} deep")
        self.problems += [f"the tensor {x.values.name!r} is sparse" for x in graph.sparse_initializer]
        held = list(filter(_holds_a_tensor, graph.node))
        tensors = [*((x.name, x) for x in graph.initializer), *((x.output[0], x.attribute[0].t) for x in held)]
        own = {
            _text(name) for name in (*(x.name for x in graph.input), *(name for x in graph.node for name in x.output))
        }
        renamed, constants = {name: new for name, new in renamed.items() if name not in own}, []
        for name, tensor in ((_text(name), tensor) for name, tensor in tensors):
            weight = self.weight(tensor, name)
            renamed.pop(name, None)
            if depth and travels(weight) and tensor.data_type in TYPES:
                constants.append({"name": name, **as_values(weight.array(), weight.dtype)})
            else:
                renamed[name] = f"{name} (inner weight {len(self.weights)})" if depth else name
                self.weights[renamed[name]] = weight
                self.narrow |= {renamed[name]: tensor.data_type} if tensor.data_type in NARROW else {}

        def names(given: Iterable[str]) -> list[str]:
            return [renamed.get(_text(name), _text(name)) for name in given]

        nodes = []
        for node in (x for x in graph.node if not _holds_a_tensor(x)):
            fields = {"name": _text(node.name), "domain": _text(node.domain), "inputs": names(node.input)}
            attributes = {
                _text(x.name): value for x in node.attribute if (value := self.attribute(x, renamed, depth)) is not None
            }
            optional = {name: value for name, value in (*fields.items(), ("attributes", attributes)) if value}
            nodes.append({"op": _text(node.op_type), **optional, "outputs": names(node.output)})
        others = (name for x in graph.node if x.op_type not in READERS for name in x.input)
        for name in sorted(self.narrow.keys() & names([*others, *(x.name for x in graph.output)])):
            self.dtype(self.narrow[name], f"the tensor {name!r}, which is not only dequantised,")
        defined = {name for name, _ in tensors}
        inputs = [_text(x.name) for x in graph.input if x.name not in defined]
        return {
            "inputs": inputs,
            "constants": constants,
            "nodes": nodes,
            "outputs": names(x.name for x in graph.output),
        }

    def attribute(self, attribute: onnx.AttributeProto, renamed: dict[str, str], depth: int) -> Any:
        kind = attribute.type
        if attribute.ref_attr_name:
            raise ConfigError(f"the attribute {attribute.name!r} refers to a function's, outside any function")
        if kind == _Kind.GRAPH:
            return self.graph(attribute.g, renamed, depth + 1)
        if kind == _Kind.TENSOR:
            weight = self.weight(attribute.t, attribute.name, is_named=False)
            return as_values(weight.array(), weight.dtype) if attribute.t.data_type in TYPES else None
        if kind in _SCALARS:
            return _scalar(getattr(attribute, _SCALARS[kind]))
        if kind in _LISTS:
            return list(map(_scalar, getattr(attribute, _LISTS[kind])))
        return None  # a type or a sparse tensor: an operator that needs it says so


def _scalar(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else _text(value)


def read_model(given: Any) -> Source:
    file = ModelFile(given)
    model, translation = expanded(file.model) if file.model.functions else file.model, _Translation(file)
    graph, inputs = translation.graph(model.graph, {}, 0), []
    for value in model.graph.input:
        name, kind = _text(value.name), value.type.WhichOneof("value")
        if kind != "tensor_type":
            translation.problems.append(f"the input {name!r} is a {str(kind).removesuffix('_type')}, and not a tensor")
            continue
        dtype, has_rank = (
            translation.dtype(value.type.tensor_type.elem_type, f"the input {name!r}"),
            value.type.tensor_type.HasField("shape"),
        )
        inputs.append({"name": name, "dtype": dtype, "shape": _described(value).shape if has_rank else None})
    opset = {_text(x.domain): x.version for x in model.opset_import}
    config = {"op": "graph", "opset": opset, "inputs": inputs, "nodes": graph["nodes"], "outputs": graph["outputs"]}
    custom = {_text(x.key): _text(x.value) for x in model.metadata_props}
    texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
    metadata = ModelMetadata(custom, model.model_version, *map(_text, texts))
    declared = {x.name: x for x in map(_described, (*model.graph.value_info, *model.graph.input, *model.graph.output))}
    return Source(config, translation.weights, declared, metadata, translation.problems)
