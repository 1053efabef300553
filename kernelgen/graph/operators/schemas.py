"""What the onnx package knows of an operator: its inputs, its attributes, and the body that may define it.

The package imports ml_dtypes, which can take a second. So only a node that runs by its body imports all of it.
"""

import importlib.util
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelgen.config.base import quoted
from kernelgen.config.graph import Body, Node, Values
from kernelgen.graph.operators.call import TYPES, Item
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor


def _module_of_onnx(name: str) -> Any:
    """Imports one module of the package, which must import no other, and not the package itself."""
    name = f"onnx.{name}"
    if name not in sys.modules:
        package = importlib.util.find_spec("onnx")
        spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
        assert spec and spec.loader, f"{name} is not installed"
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


if TYPE_CHECKING:
    import onnx
    from onnx import defs
else:
    onnx = _module_of_onnx("onnx_ml_pb2")
    defs = _module_of_onnx("onnx_cpp2py_export").defs

OLDEST_OPSET, NEWEST_OPSET = 7, defs.schema_version_map()[""][1]
_NUMBERS = {dtype: number for number, dtype in TYPES.items()}
_SCALARS: Mapping[str, Any] = {"INT": int, "FLOAT": float, "STRING": str, "TENSOR": Values, "GRAPH": Body}
_FIELDS = {
    "INT": "i", "FLOAT": "f", "STRING": "s", "TENSOR": "t", "GRAPH": "g",
    "INTS": "ints", "FLOATS": "floats", "STRINGS": "strings",
}  # fmt: skip


@cache
def find(op: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(op, opset) if op.isascii() and defs.has_schema(op, opset) else None


def is_as_in_oldest(op: str, opset: int) -> bool:
    """True if an operator of an earlier opset has not changed up to the oldest supported one."""
    own, oldest = (find(op, version) for version in (min(opset, OLDEST_OPSET), OLDEST_OPSET))
    return opset < OLDEST_OPSET and own is not None and oldest is not None and own.since_version == oldest.since_version


def has_body(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _plain(attribute: onnx.AttributeProto, outer: Mapping[str, Any]) -> Any:
    """Converts an attribute to a config's form. `outer` has the attributes that a function's body may refer to."""
    if attribute.ref_attr_name:
        return outer.get(attribute.ref_attr_name)
    value = getattr(attribute, _FIELDS[onnx.AttributeProto.AttributeType.Name(attribute.type)])
    if isinstance(value, onnx.GraphProto):
        constants = [{"name": tensor.name, **_values(tensor)} for tensor in value.initializer]
        names = {"inputs": [x.name for x in value.input], "outputs": [x.name for x in value.output]}
        return Body.model_validate({"constants": constants, "nodes": _nodes(value.node, outer), **names})
    if isinstance(value, onnx.TensorProto):
        return Values.model_validate(_values(value))
    if not isinstance(value, int | float | bytes):
        return tuple(x.decode() if isinstance(x, bytes) else x for x in value)
    return value.decode() if isinstance(value, bytes) else value


def _values(tensor: onnx.TensorProto) -> dict[str, Any]:
    from onnx import numpy_helper

    array = numpy_helper.to_array(tensor)
    dtype = TYPES[tensor.data_type]
    number = float if "f" in dtype else int
    return {"dtype": dtype, "shape": array.shape, "values": [number(x) for x in array.flat]}


def _nodes(nodes: Sequence[onnx.NodeProto], outer: Mapping[str, Any]) -> list[dict[str, Any]]:
    def attributes(node: onnx.NodeProto) -> dict[str, Any]:
        values = {x.name: _plain(x, outer) for x in node.attribute}
        return {name: value for name, value in values.items() if value is not None}

    return [{"op": x.op_type, "inputs": [*x.input], "outputs": [*x.output], "attributes": attributes(x)} for x in nodes]


@cache
def _declared(op: str, opset: int) -> tuple[dict[str, str], dict[str, Any], set[str]]:
    """The type of each attribute, the defaults, and the names of those that are required."""
    declared = defs.get_schema(op, opset).attributes
    stated = {name: onnx.AttributeProto.FromString(x._default_value) for name, x in declared.items()}
    defaults = {name: _plain(x, {}) for name, x in stated.items() if x.type}
    return {name: x.type.name for name, x in declared.items()}, defaults, {n for n, x in declared.items() if x.required}


def _typed(name: str, value: Any, kind: str) -> Any:
    """`kind` is ONNX's name for the attribute's type."""
    if kind == "SPARSE_TENSOR":
        raise Refused(f"its {name} is a sparse tensor, which is not supported; store it as a dense one")
    if kind.endswith("S") and isinstance(value, tuple):
        return tuple(_typed(name, item, kind[:-1]) for item in value)
    if kind == "FLOAT" and (isinstance(value, int) or value in ("inf", "-inf", "nan")):
        return float(value)
    if kind == "INT" and isinstance(value, float) and math.isfinite(value) and value.is_integer():
        value = int(value)
    if not isinstance(value, _SCALARS.get(kind, ())) or (kind == "INT" and value >= 2**63):
        raise Refused(f"its attribute {name} must be of type {kind.lower()}, and is {quoted(value)}")
    return value


def checked(
    given: Mapping[str, Any], kinds: Mapping[str, str], required: Iterable[str], where: str = ""
) -> dict[str, Any]:
    """Refuses unknown and missing attributes, and gives each of the others its declared type."""
    if unknown := given.keys() - kinds.keys():
        valid = ", ".join(sorted(kinds)) or "none"
        raise Refused(f"it has no attribute {quoted(min(unknown))}{where}; it has: {valid}")
    for name in required:
        if name not in given:
            raise Refused(f"it lacks the attribute {name}")
    return {name: _typed(name, value, kinds[name]) for name, value in given.items()}


def attributes_of(node: Node, opset: int) -> dict[str, Any]:
    kinds, defaults, required = _declared(node.op, opset)
    return defaults | checked(node.attributes, kinds, sorted(required), f" in opset {opset}")


class _Formal(NamedTuple):
    """An input of an operator."""

    name: str
    is_optional: bool
    kinds: set[str]  # such as "tensor" and "seq"


@cache
def _formals(schema: defs.OpSchema) -> list[_Formal]:
    allowed = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
    formals = []
    for x in schema.inputs:
        kinds = {kind.partition("(")[0] for kind in allowed.get(x.type_str, [x.type_str])}
        formals.append(_Formal(x.name, x.option.name == "Optional", kinds))
    return formals


def check_inputs(schema: defs.OpSchema, names: Sequence[str], inputs: Sequence[Item]) -> None:
    formals = _formals(schema)
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise Refused(f"it has {len(inputs)} inputs, and takes: {', '.join(x.name for x in formals) or 'none'}")
    for place, (name, given) in enumerate(zip(names, inputs, strict=True)):
        formal, is_optional, kinds = formals[min(place, len(formals) - 1)]
        if not name and not is_optional:
            raise Refused(f"it lacks the input {formal}")
        if name and "optional" not in kinds and ("tensor" if isinstance(given, Tensor) else "seq") not in kinds:
            raise Refused(f"its input {formal} must be a {' or '.join(sorted(kinds))}")


def body_of(node: Node, attributes: Mapping[str, Any], inputs: Sequence[Item], opset: int) -> tuple[Body, int]:
    """The function that defines the node, for the inputs and outputs that it has, and the opset of that."""
    from onnx import helper, shape_inference

    schema: Any = find(node.op, opset)
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.has_function:
        data = schema.get_function_with_opset_version(version)
    else:
        names = ([f"x{i}" if name else "" for i, name in enumerate(side)] for side in (node.inputs, node.outputs))
        given = {name: value for name, value in attributes.items() if name in node.attributes and value != ()}
        proto = helper.make_node(node.op, *names, **given)
        types = [_type(x).SerializeToString() for x in inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
        except shape_inference.InferenceError as error:
            raise Refused(f"ONNX does not define it for these inputs and attributes: {quoted(str(error))}") from None
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise Refused("ONNX does not define it for these inputs and attributes")
    outputs = [name for name, wanted in zip(function.output, node.outputs, strict=False) if wanted]
    fields = {"inputs": [*function.input], "outputs": outputs, "nodes": _nodes(function.node, attributes)}
    own = next((each.version for each in function.opset_import if not each.domain), version)
    return Body.model_validate(fields), own


def _type(x: Item) -> onnx.TypeProto:
    from onnx import helper

    if not isinstance(x, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_type_proto(_NUMBERS[x.dtype], shape)
