"""A whole model: ONNX's operators as JSON. `kernelgen.graph` decides whether its nodes can be built.

A model has no argument block: its manifest describes a frame instead.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator, Strict

from kernelgen.config.base import TYPE_ALIASES, WHOLE, Dimension, Flag, Model, OpConfig, quoted, refuse, spelled
from kernelgen.config.operand import BlockSize, from_type_name
from kernelgen.config.precision import PRECISIONS, PrecisionField
from kernelgen.config.sized import SizeHint
from kernelgen.hardware.dtypes import BOOL, DTYPES

MAX_NODES = 50_000
MAX_NESTING = 8  # of graphs inside nodes
MAX_RANK = 16
MAX_NAME = 65_536  # a converter may join the names of all the nodes that it has fused
MAX_VALUES = 4096  # in a constant or an attribute

_TensorType = Literal["f32", "f16", "bf16", "f64", "bool", "s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64"]
_ALIASES = TYPE_ALIASES | {
    "float": "f32", "double": "f64", "float64": "f64", "int16": "s16", "int64": "s64",
    "uint16": "u16", "uint32": "u32", "uint64": "u64",
}  # fmt: skip
TensorType = Annotated[_TensorType, spelled(_TensorType, _ALIASES)]
Name = Annotated[str, Strict(), Field(min_length=1, max_length=MAX_NAME)]
OptionalName = Annotated[str, Strict(), Field(max_length=MAX_NAME)]
FixedShape = Annotated[tuple[Dimension, ...], Field(max_length=MAX_RANK)]
Version = Annotated[int, Field(ge=1, le=2**31), WHOLE]
_NOT_FINITE = ("inf", "-inf", "nan")

EXAMPLES: list[Any] = [
    {
        "op": "graph", "opset": 17,
        "inputs": [{"name": "x", "shape": ["rows", 384]}],
        "weights": [{"name": "scale", "shape": [384]}, {"name": "bias", "shape": [384]}],
        "nodes": [{"op": "LayerNormalization", "inputs": ["x", "scale", "bias"], "outputs": ["y"]}],
        "outputs": ["y"],
    },
]  # fmt: skip


def _number(value: object) -> int | float | str:
    """JSON has no infinities, so they are text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return int(value)
    if isinstance(value, str) and value in _NOT_FINITE:
        return value
    refuse((), f'expected a number of at most 64 bits, "inf", "-inf" or "nan", got {quoted(value)}', "float_type")


def _declared_size(value: object) -> object:
    if value is None or (isinstance(value, str) and 0 < len(value) <= MAX_NAME):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**31 and value % 1 == 0:
        return int(value)
    refuse((), f"expected a size below 2**31, a name or null, got {quoted(value)}", "int_type")


Element = Annotated[int | float | str, PlainValidator(_number, json_schema_input_type=float | Literal[_NOT_FINITE])]
DeclaredSize = Annotated[int | str | None, PlainValidator(_declared_size, json_schema_input_type=int | str | None)]


def _node_reference(value: object) -> int | str:
    if isinstance(value, int | str) and not isinstance(value, bool) and value != "":
        return value
    refuse((), f"expected a node's name or its place among the nodes, got {quoted(value)}", "int_type")


NodeReference = Annotated[int | str, PlainValidator(_node_reference, json_schema_input_type=int | str)]


class DeclaredInput(Model):
    """A tensor that each call supplies."""

    name: Name
    dtype: TensorType = "f32"
    shape: Annotated[tuple[DeclaredSize, ...], Field(max_length=MAX_RANK)]
    """A name or null leaves a size to each call. Sizes of one name are taken to be equal where they meet."""


class DeclaredWeight(Model):
    """A tensor that the caller supplies once. Its values are no part of the config."""

    name: Name
    dtype: TensorType = "f32"
    shape: FixedShape


class Values(Model):
    """A small tensor with its values."""

    model_config = ConfigDict(title="Tensor")

    dtype: TensorType = "f32"
    shape: FixedShape
    """If left out: that of the values, a list or one number."""
    values: Annotated[tuple[Element, ...], Field(max_length=MAX_VALUES)]
    """In row-major order, or one for all elements."""

    @classmethod
    def _complete(cls, data: dict[str, Any]) -> dict[str, Any]:
        values = data.get("values")
        if isinstance(values, list | tuple):
            return {"shape": [len(values)], **data}
        return {"shape": [], **data, "values": [values]} if "values" in data else data

    def _check(self) -> None:
        if len(self.values) not in (1, math.prod(self.shape)):
            refuse(("values",), f"{len(self.values)} values do not fill the shape {list(self.shape)}", "wrong_length")
        dtype = DTYPES.get(self.dtype, BOOL)
        for value in self.values:
            if not dtype.is_float and (isinstance(value, str) or value % 1 or not dtype.low <= value <= dtype.high):
                refuse(("values",), f"{value} is not a value of type {self.dtype}", "int_type")
        number = float if dtype.is_float else int
        normal = [x if isinstance(x, str) else number(x) for x in self.values]
        object.__setattr__(self, "values", tuple(normal))  # the model is frozen


class Constant(Values):
    """A small tensor whose values are part of the config."""

    model_config = ConfigDict(title="Constant")

    name: Name


def _text_or_number(value: object) -> int | float | str:
    if not isinstance(value, str):
        return _number(value)
    if len(value) > MAX_NAME or value.encode(errors="replace").decode() != value:
        refuse((), f"expected Unicode text of at most {MAX_NAME:,} characters, got {quoted(value)}", "string_type")
    return value


def _attribute(value: object) -> object:
    if isinstance(value, Model):
        return value
    if isinstance(value, Mapping):
        return Body.model_validate(value) if "nodes" in value else Values.model_validate(value)
    if isinstance(value, list | tuple):
        if len(value) > MAX_VALUES:
            refuse((), f"an attribute has at most {MAX_VALUES} values", "too_long")
        return tuple(map(_text_or_number, value))
    return _text_or_number(value)


class Node(Model):
    """One use of an operator."""

    op: Name
    """The name of one of ONNX's operators."""
    name: OptionalName = ""
    domain: Annotated[OptionalName, AfterValidator(lambda domain: "" if domain == "ai.onnx" else domain)] = ""
    inputs: tuple[OptionalName, ...] = ()
    """An empty name leaves out an optional input."""
    outputs: tuple[OptionalName, ...]
    attributes: dict[Name, Annotated[Any, BeforeValidator(_attribute)]] = Field(default_factory=dict)
    """Numbers, text, lists of either, tensors as `{dtype, shape, values}`, and graphs."""
    opset: Version | None = None
    """The version of ONNX's operators for this node alone, if it is not the graph's."""

    def opsets(self, around: Mapping[str, int]) -> Mapping[str, int]:
        """The version of each domain for this node, given those of its graph."""
        return {**around, "": self.opset} if self.opset else around


class Body(Model):
    """A graph inside a node. It may use the values of the graphs around it."""

    inputs: tuple[Name, ...] = ()
    constants: tuple[Constant, ...] = ()
    nodes: tuple[Node, ...]
    outputs: tuple[Name, ...]


def _opsets(value: object) -> object:
    versions = value if isinstance(value, Mapping) else {"": value}
    return {"" if domain == "ai.onnx" else domain: version for domain, version in versions.items()}


def all_nodes(nodes: tuple[Node, ...]) -> Iterator[Node]:
    """Yields the nodes, and those of the graphs inside them."""
    for node in nodes:
        yield node
        for value in node.attributes.values():
            if isinstance(value, Body):
                yield from all_nodes(value.nodes)


def _check_limits(graph: Mapping[str, Any]) -> None:
    """Walks the JSON a level at a time, so that too large a graph is refused before any of it is validated."""
    graphs = [graph]
    count = 0
    for _ in range(MAX_NESTING + 1):
        nodes = [node for each in graphs if isinstance(each.get("nodes"), list | tuple) for node in each["nodes"]]
        count += len(nodes)
        if count > MAX_NODES:
            break
        tables = (node.get("attributes") for node in nodes if isinstance(node, Mapping))
        values = (value for table in tables if isinstance(table, Mapping) for value in table.values())
        graphs = [value for value in values if isinstance(value, Mapping) and "nodes" in value]
        if not graphs:
            return
    refuse(("nodes",), f"the limits are {MAX_NODES:,} nodes, and graphs nested {MAX_NESTING} deep", "too_long")


_Padding = Literal["keep", "skip"]
_CacheType = Literal["f32", "f16", "s8"]
_CompressedType = Literal["s8", "u8", "u4", "s4", "nf4", "f4_e2m1", "bf16", "f16"]
_TYPED = TYPE_ALIASES | {"int4": "u4", "fp16": "f16", "half": "f16"}  # u4 is the better way to 4-bit integers


def _switch(value: object) -> object:
    if isinstance(value, bool):
        return "auto" if value else None
    return value


class Compression(Model):
    """How the float weights of linear layers are stored. A type's name alone stands for `{dtype}`."""

    dtype: Annotated[_CompressedType, spelled(_CompressedType, _TYPED)]
    group: BlockSize | Literal["auto"] | None = "auto"
    """The inputs that share a scale, or null for all. By default 32 for the 4-bit types, and all for the others."""
    quantize: Annotated[BlockSize | Literal["auto"] | None, BeforeValidator(_switch)] = "auto"
    """With integer weights, activations are rounded to 8 bits in blocks of this many. Null or false keeps them."""
    mixed: Flag = True
    """Whether a 4-bit type leaves the most sensitive layers at 8 bits."""

    def _check(self) -> None:
        if isinstance(self.quantize, int) and self.group_size and self.group_size % self.quantize:
            refuse(("quantize",), f"{self.quantize} does not divide the weights' group of {self.group_size}")

    @property
    def group_size(self) -> int | None:
        if self.group != "auto":
            return self.group
        return 32 if DTYPES[self.dtype].bits == 4 else None


class GraphConfig(OpConfig):
    """A model, or any other graph of ONNX's operators, as one piece of code."""

    model_config = ConfigDict(title="Graph", json_schema_extra={"examples": EXAMPLES})

    op: Literal["graph"]
    opset: Annotated[
        dict[OptionalName, Version], BeforeValidator(_opsets, json_schema_input_type=Version | dict[str, Version])
    ]
    """The version of ONNX's operators, or an object with the version of each domain."""
    inputs: tuple[DeclaredInput, ...] = ()
    weights: tuple[DeclaredWeight, ...] = ()
    constants: tuple[Constant, ...] = ()
    nodes: Annotated[tuple[Node, ...], Field(max_length=MAX_NODES)]
    """In any order that has no cycle."""
    outputs: Annotated[tuple[Name, ...], Field(min_length=1)]
    sizes: dict[Name, SizeHint] = Field(default_factory=dict)
    """Bounds and typical values of the inputs' named sizes."""
    cases: dict[Name, Flag] = Field(default_factory=dict)
    """Outcomes of the conditions that decide a rank, under the names that a manifest's checks give them.

    With `"peers": false`, a text's tokens and mask may differ in shape."""
    winograd: Flag = True
    """Whether convolutions may use Winograd's algorithm."""
    padding: Annotated[_Padding, spelled(_Padding, {})] = "keep"
    """With `skip`, positions that the attention mask hides are not computed, and are 0 in the outputs."""
    cache: Annotated[_CacheType, spelled(_CacheType, TYPE_ALIASES)] | None = None
    """The type in which a decoder's KV cache is stored. By default it is the model's own."""
    compress: Annotated[Compression, BeforeValidator(from_type_name)] | None = None
    """Stores the float weights of linear layers in a narrower type."""
    precision: PrecisionField = "highest"
    """How far products may round their operands: not at all, or about as TF32, bf16 or 8 bits would."""
    mix: dict[PrecisionField, tuple[NodeReference, ...]] = Field(default_factory=dict)
    """The nodes whose products have another level than `precision`, by their names or their places in `nodes`."""
    probe: Name | None = None
    """An input, a scalar of s64, whose value is the one node that has `precision` in a call. The others keep f32."""

    @cached_property
    def _canonical(self) -> dict[str, Any]:
        fields = super().canonical()
        return fields | {"opset": self.opset[""]} if list(self.opset) == [""] else fields

    def canonical(self) -> dict[str, Any]:
        return dict(self._canonical)

    @classmethod
    def _complete(cls, data: dict[str, Any]) -> dict[str, Any]:
        _check_limits(data)
        return data

    def _check(self) -> None:
        declared = {size for given in self.inputs for size in given.shape if isinstance(size, str)}
        if unknown := self.sizes.keys() - declared:
            known = ", ".join(map(quoted, sorted(declared))) or "none"
            reason = f"{quoted(min(unknown))} is no size of an input; the named sizes are: {known}"
            refuse(("sizes",), reason, "extra_forbidden")
        seen = set()
        for field in ("inputs", "weights", "constants"):
            for index, tensor in enumerate(getattr(self, field)):
                if tensor.name in seen:
                    refuse((field, index, "name"), f"{quoted(tensor.name)} is defined twice")
                seen.add(tensor.name)
        if self.probe and DeclaredInput(name=self.probe, dtype="s64", shape=()) not in self.inputs:
            refuse(("probe",), f"expected the name of an input that is a scalar of s64, got {quoted(self.probe)}")
        if self.probe and self.mix:
            refuse(("probe",), "a probe has one level, so it takes no `mix`")
        object.__setattr__(self, "mix", self._normal_mix())  # the model is frozen

    def _normal_mix(self) -> dict[str, tuple[int, ...]]:
        """The mix with each node by its number, in order. Nodes inside bodies are numbered after the graph's own."""
        if not self.mix:
            return {}
        named: dict[int | str, list[int]] = {number: [number] for number, _ in enumerate(all_nodes(self.nodes))}
        for place, node in enumerate(self.nodes):
            named.setdefault(node.name, []).append(place)
        levels: dict[int, str] = {}
        for level, references in self.mix.items():
            for index, reference in enumerate(references):
                if reference not in named:
                    refuse(("mix", level, index), f"the graph has no node {quoted(reference)}", "unknown_value")
                for place in named[reference]:
                    if levels.setdefault(place, level) != level:
                        refuse(("mix", level, index), f"{quoted(reference)} is listed under {levels[place]!r} too")
        needed = [place for place in sorted(levels) if levels[place] != self.precision or place >= len(self.nodes)]
        mix = {level: tuple(place for place in needed if levels[place] == level) for level in PRECISIONS}
        return {level: places for level, places in mix.items() if places}
