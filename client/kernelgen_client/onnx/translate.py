"""From an ONNX model to a graph config and a table of weights. It knows only Constant, and what may read 4 bits."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

from kernelgen_client.errors import ConfigError
from kernelgen_client.models.source import Initializer, ModelMetadata, NodeArg, Source, as_values, travels
from kernelgen_client.models.tensors import TYPES, type_text
from kernelgen_client.onnx.attributes import ONNX_DOMAINS, WITHHELD, Kind, is_setting, typed_value
from kernelgen_client.onnx.files import ModelFile
from kernelgen_client.onnx.functions import OWN_OPSET, write_out_functions
from kernelgen_client.onnx.messages import as_text, onnx
from kernelgen_client.onnx.narrow import NARROW, READERS, widened

MAX_NESTING = 8


def _described(value: onnx.ValueInfoProto) -> NodeArg:
    tensor = value.type.tensor_type
    sizes = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else as_text(x.dim_param) or None
        for x in tensor.shape.dim
    ]
    dtype = type_text(TYPES[tensor.elem_type][0]) if tensor.elem_type in TYPES else ""
    return NodeArg(as_text(value.name), dtype, sizes)


def _held_tensor(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """A Constant's value, if it is to be treated as an initializer. Numbers that would travel anyway stay a node."""
    attributes = [x for x in node.attribute if x.name != OWN_OPSET] if node.op_type == "Constant" else []
    if node.domain not in ONNX_DOMAINS or len(node.output) != 1 or len(attributes) != 1:
        return None
    name, (kind, value) = attributes[0].name, typed_value(node, attributes[0])
    if kind == Kind.TENSOR:
        return cast(onnx.TensorProto, value)
    if (name, kind) == ("value_floats", Kind.FLOATS):
        return onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=[len(value)], float_data=value)
    if (name, kind) == ("value_ints", Kind.INTS) and not is_setting(node, name, kind, value):
        return onnx.TensorProto(data_type=onnx.TensorProto.INT64, dims=[len(value)], int64_data=value)
    return None


class _Translation:
    def __init__(self, file: ModelFile) -> None:
        self.file, self.weights, self.problems = file, dict[str, Initializer](), list[str]()
        self.narrow: dict[str, int] = {}  # the types of the tensors that were widened

    def dtype(self, number: int, what: str) -> str:
        if number not in TYPES:
            known = number in onnx.TensorProto.DataType.values()
            self.problems.append(
                f"{what} has the type {onnx.TensorProto.DataType.Name(number).lower() if known else number}"
            )
        return TYPES.get(number, TYPES[1])[0]

    def weight(self, tensor: onnx.TensorProto, name: str, *, is_named: bool = True) -> Initializer:
        if min(tensor.dims, default=0) < 0:
            raise ConfigError(f"{self.file.name} is damaged: the tensor {name!r} has the shape {list(tensor.dims)}")
        if tensor.data_type in NARROW and is_named:
            return widened(self.file, tensor)
        dtype = self.dtype(tensor.data_type, f"the tensor {name!r}")
        if tensor.data_type in TYPES:
            self.file.check(tensor)
        return Initializer(dtype, tuple(tensor.dims), partial(self.file.write, tensor))

    def graph(self, graph: onnx.GraphProto, renamed: dict[str, str], depth: int) -> dict[str, Any]:
        """The weights of a graph inside a node join the model's, under a new name if theirs is taken."""
        if depth > MAX_NESTING:
            raise ConfigError(f"graphs are nested more than {MAX_NESTING} deep")
        self.problems += [f"the tensor {x.values.name!r} is sparse" for x in graph.sparse_initializer]
        held = [(node, _held_tensor(node)) for node in graph.node]
        tensors = [(x.name, x) for x in graph.initializer]
        tensors += [(node.output[0], tensor) for node, tensor in held if tensor is not None]
        own = {
            as_text(name) for name in (*(x.name for x in graph.input), *(name for x in graph.node for name in x.output))
        }
        renamed, constants = {name: new for name, new in renamed.items() if name not in own}, []
        for name, tensor in ((as_text(name), tensor) for name, tensor in tensors):
            weight = self.weight(tensor, name)
            renamed.pop(name, None)
            if depth and travels(weight) and tensor.data_type in TYPES:
                constants.append({"name": name, **as_values(weight.array(), weight.dtype)})
            else:
                renamed[name] = f"{name} (inner weight {len(self.weights)})" if depth else name
                self.weights[renamed[name]] = weight
                self.narrow |= {renamed[name]: tensor.data_type} if tensor.data_type in NARROW else {}

        def names(given: Iterable[str]) -> list[str]:
            return [renamed.get(as_text(name), as_text(name)) for name in given]

        nodes = []
        for node in (node for node, tensor in held if tensor is None):
            attributes = self.attributes(node, renamed, depth)
            fields = {"name": as_text(node.name), "domain": as_text(node.domain), "inputs": names(node.input)}
            fields["opset"] = attributes.pop(OWN_OPSET, None)
            optional = {name: value for name, value in (*fields.items(), ("attributes", attributes)) if value}
            nodes.append({"op": as_text(node.op_type), **optional, "outputs": names(node.output)})
        others = (name for x in graph.node if x.op_type not in READERS for name in x.input)
        for name in sorted(self.narrow.keys() & names([*others, *(x.name for x in graph.output)])):
            self.dtype(self.narrow[name], f"the tensor {name!r}, which is not only dequantised,")
        defined = {name for name, _ in tensors}
        inputs = [as_text(x.name) for x in graph.input if x.name not in defined]
        return {
            "inputs": inputs,
            "constants": constants,
            "nodes": nodes,
            "outputs": names(x.name for x in graph.output),
        }

    def attributes(self, node: onnx.NodeProto, renamed: dict[str, str], depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for attribute in node.attribute:
            name, (kind, value) = as_text(attribute.name), typed_value(node, attribute)
            if name in found:
                raise ConfigError(f"the {node.op_type!r} node {node.name!r} has the attribute {name!r} twice")
            if name == OWN_OPSET and kind == Kind.INT:
                found[name] = value
            elif (node.op_type, kind) == ("Optional", Kind.TYPE_PROTO):
                continue  # an absent value needs no type
            elif not is_setting(node, name, kind, value):
                found[name] = WITHHELD
            elif kind == Kind.GRAPH:
                found[name] = self.graph(value, renamed, depth + 1)
            elif kind == Kind.TENSOR:
                weight = self.weight(value, name, is_named=False)
                found[name] = as_values(weight.array(), weight.dtype) if value.data_type in TYPES else WITHHELD
            else:
                is_list = kind in (Kind.INTS, Kind.FLOATS, Kind.STRINGS)
                found[name] = list(map(_scalar, value)) if is_list else _scalar(value)
        return found


def _scalar(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else as_text(value)


def read_model(given: Any) -> Source:
    file = ModelFile(given)
    model, translation = file.model, _Translation(file)
    write_out_functions(model)
    graph, inputs = translation.graph(model.graph, {}, 0), []
    for value in model.graph.input:
        name, kind = as_text(value.name), value.type.WhichOneof("value")
        if kind != "tensor_type":
            translation.problems.append(f"the input {name!r} is a {str(kind).removesuffix('_type')}, and not a tensor")
            continue
        dtype, has_rank = (
            translation.dtype(value.type.tensor_type.elem_type, f"the input {name!r}"),
            value.type.tensor_type.HasField("shape"),
        )
        inputs.append({"name": name, "dtype": dtype, "shape": _described(value).shape if has_rank else None})
    opset = {as_text(x.domain): x.version for x in model.opset_import}
    config = {"op": "graph", "opset": opset, "inputs": inputs, "nodes": graph["nodes"], "outputs": graph["outputs"]}
    custom = {as_text(x.key): as_text(x.value) for x in model.metadata_props}
    texts = model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string
    metadata = ModelMetadata(custom, model.model_version, *map(as_text, texts))
    declared = {x.name: x for x in map(_described, (*model.graph.value_info, *model.graph.input, *model.graph.output))}
    return Source(config, translation.weights, declared, metadata, translation.problems)
