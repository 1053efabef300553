"""From an ONNX model to a graph config and a table of weights.

It knows only Constant and what may read 4 bits, and leaves the nodes of `ai.onnx.ml` to `classical/`.
"""

import math
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ConfigError
from kernelgen_client.models.source import Initializer, ModelMetadata, NodeArg, Source, as_values, travels
from kernelgen_client.models.tensors import TYPES, type_text
from kernelgen_client.onnx.attributes import ML_DOMAIN, ONNX_DOMAINS, WITHHELD, Kind, is_setting, typed_value
from kernelgen_client.onnx.files import ModelFile
from kernelgen_client.onnx.functions import OWN_OPSET, all_nodes, write_out_functions
from kernelgen_client.onnx.messages import as_text, onnx
from kernelgen_client.onnx.narrow import NARROW, READERS, widened

if TYPE_CHECKING:
    from kernelgen_client.onnx.classical.reading import Learned

MAX_NESTING = 8
_TEXT = onnx.TensorProto.STRING
_DTYPES = {in_numpy: name for name, in_numpy, _ in TYPES.values()}


def _size(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if axis.HasField("dim_value") and axis.dim_value >= 0:
        return int(axis.dim_value)
    return as_text(axis.dim_param) or None


def _described(value: onnx.ValueInfoProto) -> NodeArg:
    tensor = value.type.tensor_type
    dtype = type_text(TYPES[tensor.elem_type][0]) if tensor.elem_type in TYPES else ""
    return NodeArg(as_text(value.name), dtype, list(map(_size, tensor.shape.dim)))


def _held_tensor(node: onnx.NodeProto) -> onnx.TensorProto | None:
    """A Constant's value, if it is to be treated as an initializer. Numbers that would travel anyway stay a node."""
    if node.op_type != "Constant" or node.domain not in ONNX_DOMAINS or len(node.output) != 1:
        return None
    attributes = [x for x in node.attribute if x.name != OWN_OPSET]
    if len(attributes) != 1:
        return None
    name = attributes[0].name
    kind, value = typed_value(node, attributes[0])
    if kind == Kind.TENSOR:
        return cast(onnx.TensorProto, value)
    if (name, kind) == ("value_floats", Kind.FLOATS):
        return onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=[len(value)], float_data=value)
    if (name, kind) == ("value_ints", Kind.INTS) and not is_setting(node, name, kind, value):
        return onnx.TensorProto(data_type=onnx.TensorProto.INT64, dims=[len(value)], int64_data=value)
    return None


class _OnnxTranslation:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.weights: dict[str, Initializer] = {}
        self.problems: list[str] = []
        self.narrow: dict[str, int] = {}  # the types of the tensors that were widened
        self.private: set[str] = set()  # the weights that hold what classical nodes have learned
        graph = file.model.graph
        self.classical = None
        if any(node.domain == ML_DOMAIN for node in all_nodes(graph.node)):
            from kernelgen_client.onnx.classical.translating import ClassicalNodes  # other models start sooner without

            self.classical = ClassicalNodes(graph, self._array)

    def _array(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_type not in TYPES and tensor.data_type != _TEXT:
            raise ConfigError(f"the tensor {tensor.name!r} in an attribute has a type that is not supported")
        return self.weight(tensor, tensor.name).array()

    def dtype(self, number: int, what: str) -> str:
        """A config's name for the type. One that it lacks is noted as a problem, and another takes its place."""
        if number in TYPES:
            return TYPES[number][0]
        types = onnx.TensorProto.DataType
        self.problems.append(
            f"{what} has the type {types.Name(number).lower() if number in types.values() else number}"
        )
        return "s64" if number == _TEXT and self.classical else "f32"

    def weight(self, tensor: onnx.TensorProto, name: str, *, is_named: bool = True) -> Initializer:
        if min(tensor.dims, default=0) < 0:
            raise ConfigError(f"{self.file.name} is damaged: the tensor {name!r} has the shape {list(tensor.dims)}")
        if tensor.data_type in NARROW and is_named:
            return widened(self.file, tensor)
        if tensor.data_type == _TEXT and is_named and self.classical:
            return Initializer.of(self.classical.numbers_of(tensor), "s64")
        dtype = self.dtype(tensor.data_type, f"the tensor {name!r}")
        place = None
        if tensor.data_type in TYPES:
            self.file.check(tensor)
            place = self.file.mappable_place(tensor)
        return Initializer(dtype, tuple(tensor.dims), partial(self.file.write, tensor), place)

    def graph(self, graph: onnx.GraphProto, renamed: dict[str, str], depth: int) -> dict[str, Any]:
        """Translate a graph. The weights of one inside a node join the model's, under new names."""
        if depth > MAX_NESTING:
            raise ConfigError(f"graphs are nested more than {MAX_NESTING} deep")
        self.problems += [f"the tensor {x.values.name!r} is sparse" for x in graph.sparse_initializer]
        held = [(node, _held_tensor(node)) for node in graph.node]
        tensors = [(x.name, x) for x in graph.initializer]
        tensors += [(node.output[0], tensor) for node, tensor in held if tensor is not None]
        own = {as_text(x.name) for x in graph.input} | {as_text(name) for node in graph.node for name in node.output}
        renamed = {name: new for name, new in renamed.items() if name not in own}
        constants = []
        for given_name, tensor in tensors:
            name = as_text(given_name)
            weight = self.weight(tensor, name)
            renamed.pop(name, None)
            is_private = self.classical is not None and self.classical.is_table(given_name, tensor)
            if depth and travels(weight) and tensor.data_type in TYPES and not is_private:
                constants.append({"name": name, **as_values(weight.array(), weight.dtype)})
            else:
                renamed[name] = f"{name} (inner weight {len(self.weights)})" if depth else name
                self.weights[renamed[name]] = weight
                if is_private:
                    self.private.add(renamed[name])
                if tensor.data_type in NARROW:
                    self.narrow[renamed[name]] = tensor.data_type

        nodes = [self.node(node, renamed, depth) for node, tensor in held if tensor is None]
        outputs = _names((x.name for x in graph.output), renamed)
        used_otherwise = _names((name for x in graph.node if x.op_type not in READERS for name in x.input), renamed)
        for name in sorted(self.narrow.keys() & [*used_otherwise, *outputs]):
            self.dtype(self.narrow[name], f"the tensor {name!r}, which is not only dequantised,")
        defined = {name for name, _ in tensors}
        inputs = [as_text(x.name) for x in graph.input if x.name not in defined]
        return {"inputs": inputs, "constants": constants, "nodes": nodes, "outputs": outputs}

    def node(self, node: onnx.NodeProto, renamed: dict[str, str], depth: int) -> dict[str, Any]:
        op = as_text(node.op_type)
        inputs = _names(node.input, renamed)
        if self.classical and (learned := self.classical.translate(node)):
            attributes = learned.settings
            inputs += self._learned_weights(learned)
        elif self.classical and self.classical.is_idle_cast(node):
            op = "Identity"
            attributes = {}
        else:
            attributes = self.attributes(node, renamed, depth)
        optional = {
            "name": as_text(node.name),
            "domain": as_text(node.domain),
            "inputs": inputs,
            "opset": attributes.pop(OWN_OPSET, None),
            "attributes": attributes,
        }
        present = {field: value for field, value in optional.items() if value}
        return {"op": op, **present, "outputs": _names(node.output, renamed)}

    def _learned_weights(self, learned: "Learned") -> list[str]:
        """Adds them to the model's, and gives their names."""
        names = []
        for array in learned.weights:
            name = "" if array is None else f"(learned weight {len(self.weights)})"
            if array is not None:
                self.weights[name] = Initializer.of(np.ascontiguousarray(array), _DTYPES[array.dtype.name])
                self.private.add(name)
            names.append(name)
        return names

    def attributes(self, node: onnx.NodeProto, renamed: dict[str, str], depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for attribute in node.attribute:
            name = as_text(attribute.name)
            kind, value = typed_value(node, attribute)
            if name in found:
                raise ConfigError(f"the {node.op_type!r} node {node.name!r} has the attribute {name!r} twice")
            if name == OWN_OPSET and kind == Kind.INT:
                found[name] = value
            elif (node.op_type, kind) == ("Optional", Kind.TYPE_PROTO):
                continue  # an absent value needs no type
            elif not is_setting(node, name, kind, value):
                found[name] = [WITHHELD] if kind == Kind.STRINGS else WITHHELD
            elif kind == Kind.GRAPH:
                found[name] = self.graph(value, renamed, depth + 1)
            elif kind == Kind.TENSOR:
                weight = self.weight(value, name, is_named=False)
                found[name] = as_values(weight.array(), weight.dtype) if value.data_type in TYPES else WITHHELD
            elif kind in (Kind.INTS, Kind.FLOATS, Kind.STRINGS):
                found[name] = list(map(_scalar, value))
            else:
                found[name] = _scalar(value)
        return found


def _names(given: Iterable[str], renamed: dict[str, str]) -> list[str]:
    return [renamed.get(name, name) for name in map(as_text, given)]


def _scalar(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else as_text(value)


def read_model(given: Any) -> Source:
    file = given if isinstance(given, ModelFile) else ModelFile(given)
    model = file.model
    write_out_functions(model)
    translation = _OnnxTranslation(file)
    graph = translation.graph(model.graph, {}, 0)
    inputs = []
    for value in model.graph.input:
        name = as_text(value.name)
        kind = value.type.WhichOneof("value")
        if name in translation.private and (model.ir_version < 4 or value.type.tensor_type.elem_type == _TEXT):
            continue  # old files list every initializer as an input
        if kind != "tensor_type":
            translation.problems.append(f"the input {name!r} is a {str(kind).removesuffix('_type')}, and not a tensor")
            continue
        dtype = translation.dtype(value.type.tensor_type.elem_type, f"the input {name!r}")
        has_rank = value.type.tensor_type.HasField("shape")
        inputs.append({"name": name, "dtype": dtype, "shape": _described(value).shape if has_rank else None})
    opset = {as_text(x.domain): x.version for x in model.opset_import}
    config = {"op": "graph", "opset": opset, "inputs": inputs, "nodes": graph["nodes"], "outputs": graph["outputs"]}
    metadata = ModelMetadata(
        custom_metadata_map={as_text(x.key): as_text(x.value) for x in model.metadata_props},
        version=model.model_version,
        producer_name=as_text(model.producer_name),
        graph_name=as_text(model.graph.name),
        domain=as_text(model.domain),
        description=as_text(model.doc_string),
        graph_description=as_text(model.graph.doc_string),
    )
    declared = {x.name: x for x in map(_described, (*model.graph.value_info, *model.graph.input, *model.graph.output))}
    name = os.path.basename(file.path) if file.path else ""
    source = Source(config, translation.weights, declared, metadata, translation.problems, name=name)
    if classical := translation.classical:
        problems = [*source.problems, *classical.problems()]
        return replace(source, problems=problems, private=translation.private, labels=classical.labels())
    return source
