"""What the translation of a model needs to know of its classical nodes and their texts."""

import math
from collections.abc import Callable

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ConfigError
from kernelgen_client.models.labels import Labels
from kernelgen_client.onnx.attributes import ML_DOMAIN
from kernelgen_client.onnx.classical.flow import TypeFlow, is_cast_to_text
from kernelgen_client.onnx.classical.operators import TRANSLATIONS, map_keys
from kernelgen_client.onnx.classical.reading import Learned, NodeData, Vocabulary
from kernelgen_client.onnx.messages import as_text, onnx


class ClassicalNodes:
    def __init__(self, graph: onnx.GraphProto, read_tensor: Callable[[onnx.TensorProto], Array]) -> None:
        self._read_tensor = read_tensor
        self._types = TypeFlow(graph)
        self._vocabulary = Vocabulary()
        self._maps: dict[str, list[int] | list[str]] = {}

    def translate(self, node: onnx.NodeProto) -> Learned | None:
        """None for a node of another domain, or of an operator that is not supported."""
        if node.domain != ML_DOMAIN or node.op_type not in TRANSLATIONS:
            return None
        data = NodeData(node, self._types, self._vocabulary, self._read_tensor)
        if node.op_type == "ZipMap":
            copies = self._types.spread(node.output, lambda user: user.op_type == "Identity")
            self._maps |= dict.fromkeys(copies, map_keys(data))
        with np.errstate(all="ignore"):
            return TRANSLATIONS[node.op_type](data)

    def is_idle_cast(self, node: onnx.NodeProto) -> bool:
        """True for a cast of texts to texts."""
        return is_cast_to_text(node) and self._types.texts.issuperset(node.input)

    def numbers_of(self, texts: onnx.TensorProto) -> Array:
        if len(texts.string_data) != math.prod(texts.dims):
            raise ConfigError(f"the data of {texts.name!r} does not fit its shape {list(texts.dims)}")
        return self._vocabulary.encode(texts.string_data).reshape(texts.dims)

    def is_table(self, name: str, tensor: onnx.TensorProto) -> bool:
        """True for labels or selected features that a converter has stored as a tensor, and not in an attribute."""
        is_for_these = all(user.domain == ML_DOMAIN for user in self._types.users.get(name, ()))
        return tensor.data_type == onnx.TensorProto.STRING or (is_for_these and math.prod(tensor.dims) > 1)

    def problems(self) -> list[str]:
        return list(self._types.problems(self._maps))

    def labels(self) -> Labels:
        maps = {as_text(name): keys for name, keys in self._maps.items()}
        return Labels(list(self._vocabulary.numbers), sorted(map(as_text, self._types.texts)), maps)
