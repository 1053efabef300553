"""A node's attributes as arrays, and what its translation is made of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ConfigError
from kernelgen_client.onnx.attributes import Kind, typed_value
from kernelgen_client.onnx.classical.flow import TypeFlow, described
from kernelgen_client.onnx.messages import as_text, onnx

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_LISTS = {Kind.FLOATS: np.float32, Kind.INTS: np.int64}


class Learned(NamedTuple):
    """A node as the service gets it."""

    weights: Sequence[Array | None]  # its further inputs
    settings: dict[str, Any]  # its attributes. Nothing that is learned belongs here


class Vocabulary:
    """The model's texts, numbered in the order in which they appear."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}

    def encode(self, texts: Sequence[bytes]) -> Array:
        return np.array([self.numbers.setdefault(as_text(text), len(self.numbers)) for text in texts], np.int64)


class NodeData:
    def __init__(
        self,
        node: onnx.NodeProto,
        types: TypeFlow,
        vocabulary: Vocabulary,
        read_tensor: Callable[[onnx.TensorProto], Array],
    ) -> None:
        self.op = node.op_type
        self.vocabulary = vocabulary
        self.may_take_doubles = not types.doubles.isdisjoint(node.input)
        self.takes_text = not types.texts.isdisjoint(node.input)
        self.gives_text = not types.texts.isdisjoint(node.output)
        self._node = node
        self._read_tensor = read_tensor
        self._attributes = {as_text(x.name): typed_value(node, x) for x in node.attribute}

    def fault(self, cause: str) -> ConfigError:
        return ConfigError(f"{described(self._node)} is malformed: {cause}")

    def require_at_most(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise ConfigError(f"{described(self._node)} is too large: it needs more than {limit:,} {what}")

    def value(self, name: str, kind: int, default: Any) -> Any:
        """The attribute as protobuf holds it."""
        found, value = self._attributes.get(name, (kind, default))
        if found != kind:
            kinds = (Kind.AttributeType.Name(each).lower() for each in (found, kind))
            raise self.fault("its {} has the type {}, and not {}".format(name, *kinds))
        return value

    def choice(self, name: str, options: Sequence[str], default: str) -> str:
        """One of the options, which the attribute names or, from opset 5 on, numbers."""
        kind, value = self._attributes.get(name, (Kind.STRING, default))
        if kind == Kind.INT and 0 <= value < len(options):
            return str(options[value])
        if kind != Kind.STRING or as_text(value) not in options:
            raise self.fault(f"its {name} is none of {', '.join(options)}")
        return as_text(value)

    def array(self, *names: str) -> Array:
        """The first of these lists or tensors that has elements, as a vector. Texts are given as their numbers."""
        for name in names:
            kind, value = self._attributes.get(name, (Kind.INTS, ()))
            if kind == Kind.TENSOR:
                array = self._read_tensor(value).ravel()
            elif kind == Kind.STRINGS:
                array = self.vocabulary.encode(value)
            elif kind in _LISTS:
                array = np.array(value, _LISTS[kind])
            else:
                raise self.fault(f"its {name} is neither a list nor a tensor")
            if array.size:
                return array
        return np.zeros(0, np.int64)

    def integers(self, name: str) -> Array:
        array = self.array(name)
        if array.dtype.kind not in "iu":
            raise self.fault(f"its {name} are not integers")
        return array.astype(np.int64, copy=False)

    def floats(self, name: str, default: float | None = None) -> Array:
        """A list of f32 that is not empty, unless the attribute has a default."""
        array = self.array(name).astype(np.float32)
        if not array.size and default is None:
            raise self.fault(f"it has no {name}")
        return array if array.size else np.array([default], np.float32)

    def labels(self) -> Array:
        labels = self.array("classlabels_strings", "classlabels_int64s", "classlabels_ints")
        if not labels.size:
            raise self.fault("it has no class labels")
        return labels.astype(np.int64)

    def transform(self) -> dict[str, Any]:
        return {"post_transform": self.choice("post_transform", TRANSFORMS, "NONE")}

    def matrix(self, name: str, rows: int) -> Array:
        array = self.floats(name)
        if rows < 1 or array.size % rows:
            raise self.fault(f"its {array.size} {name} do not make {rows} equal rows")
        return array.reshape(rows, -1)

    def require_lengths(self, length: int, **arrays: Array) -> None:
        for name, array in arrays.items():
            if array.size != length:
                raise self.fault(f"it has {array.size:,} {name}, and needs {length:,}")


def room_for(count: int, least: int) -> int:
    """A power of two."""
    return max(1 << (count - 1).bit_length(), least)


def padded(array: Array, length: int) -> Array:
    """With zeros at the end of its first axis."""
    result = np.zeros((length, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result
