"""A model before it is built: its graph, its weights, and what it declares."""

import ctypes
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.labels import Labels
from kernelgen_client.models.tensors import as_feed, dtype_of, type_text
from kernelgen_client.models.weight_files import FilePlace
from kernelgen_client.tolerance.choice import PrecisionChoice

TRAVELLING_ELEMENTS = 64
MOST_ZERO_POINTS = 65_536


@dataclass
class NodeArg:
    """An input or an output, as ONNX Runtime describes it."""

    name: str
    type: str = ""
    shape: list[int | str | None] = field(default_factory=list)

    def copy(self) -> "NodeArg":
        """Programs fill in the shape that they get, since ONNX Runtime gives a new list each time."""
        return NodeArg(self.name, self.type, list(self.shape))


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
    version: int = 0
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""


@dataclass(frozen=True)
class Initializer:
    dtype: str
    shape: tuple[int, ...]
    write: Callable[[int], object]  # writes its bytes to that address
    place: FilePlace | None = None

    @classmethod
    def of(cls, array: Array, dtype: str) -> "Initializer":
        return cls(dtype, array.shape, lambda address: ctypes.memmove(address, address_of(array), array.nbytes))

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return math.prod(self.shape) * dtype_of(self.dtype).itemsize

    def array(self) -> Array:
        array = np.empty(self.shape, dtype_of(self.dtype))
        self.write(address_of(array))
        return array


def travels(weight: Initializer) -> bool:
    """Whether its values go into the config unasked: it is a scalar, or looks like a shape, axes or a flag."""
    return not weight.shape or (weight.dtype in ("s64", "bool") and math.prod(weight.shape) <= TRAVELLING_ELEMENTS)


def _as_one_value(weight: Initializer) -> dict[str, Any] | None:
    """Bytes that are all equal, as the zero points of symmetric weights are, travel as that one number."""
    if weight.dtype not in ("s8", "u8") or not 0 < math.prod(weight.shape) <= MOST_ZERO_POINTS:
        return None
    array = weight.array().ravel()
    return as_values(array[:1], weight.dtype) | {"shape": list(weight.shape)} if (array == array[0]).all() else None


def as_values(array: Array, dtype: str) -> dict[str, Any]:
    """The array as a constant of a graph config. JSON has no infinity or NaN, so those become text."""
    if "f" in dtype:
        array = array.astype(np.float64)
    elif dtype == "bool":
        array = array.astype(np.uint8)
    numbers = array.ravel().tolist()
    return {"dtype": dtype, "shape": list(array.shape), "values": [x if math.isfinite(x) else str(x) for x in numbers]}


@dataclass
class Source:
    config: dict[str, Any]  # with no weights. An input's shape is None if its rank is not known
    weights: dict[str, Initializer]
    declared: Mapping[str, NodeArg]
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    problems: Sequence[str] = ()  # the parts that no config can express
    choice: PrecisionChoice | None = None  # of the config's precision and mix, if they were chosen for a tolerance
    is_borrowed: bool = False  # whether the weights are the caller's arrays, which may change with no sign of it
    name: str = ""  # of the model's file, without its folder. The service lists the model under it
    private: Collection[str] = ()  # the weights whose values are never sent, however small they are
    labels: Labels = field(default_factory=Labels)
    attachments: Mapping[str, bytes] = field(default_factory=dict)  # files for its user, such as a tokenizer

    @classmethod
    def of_config(cls, manifest: Mapping[str, Any], arrays: Mapping[str, Any]) -> "Source":
        """Join a graph config, in its canonical form, with the arrays of its weights."""
        config = dict(manifest)
        config["inputs"] = [{"dtype": "f32", **x} for x in config.get("inputs", ())]
        wanted = {x["name"]: x for x in config.pop("weights", ())}
        if unmatched := wanted.keys() ^ arrays.keys():
            name = min(unmatched)
            fault = "missing" if name in wanted else "no weight of the graph"
            raise ArgumentError(f"initializers: {name!r} is {fault}")
        weights = {}
        for name, declared in wanted.items():
            dtype = declared.get("dtype", "f32")
            array = as_feed(name, arrays[name], dtype_of(dtype))
            if array.shape != tuple(declared["shape"]):
                raise ArgumentError(
                    f"initializers: {name!r} has the shape {list(array.shape)}, not {declared['shape']}"
                )
            weights[name] = Initializer.of(array, dtype)
        return cls(
            config,
            weights,
            {x["name"]: NodeArg(x["name"], type_text(x["dtype"]), x["shape"]) for x in config["inputs"]},
            is_borrowed=True,
        )

    def supply(self, name: str, address: int) -> None:
        self.weights[name].write(address)

    def completed(
        self, inputs: Sequence[Mapping[str, Any]], known: Collection[str], given: Mapping[str, Initializer]
    ) -> dict[str, Any]:
        """The config with these inputs. The `known` weights are constants in it, and so are the inputs in `given`."""
        fed = {x["name"] for x in inputs}
        constants = list(self.config.get("constants", ()))
        weights = []
        for name, weight in {**self.weights, **given}.items():
            if name in fed and name not in given:
                continue
            is_public = name not in self.private
            if name in given or name in known or (is_public and travels(weight)):
                constants.append({"name": name, **as_values(weight.array(), weight.dtype)})
            elif is_public and (uniform := _as_one_value(weight)):
                constants.append({"name": name, **uniform})
            else:
                weights.append({"name": name, "dtype": weight.dtype, "shape": list(weight.shape)})
        return self.config | {
            "inputs": [x for x in inputs if x["name"] not in given],
            "weights": weights,
            "constants": constants,
        }
