"""Which tensors hold texts, maps or doubles. The client infers no other types.

Functions are written out by now, and a graph inside a node sees the names around it, so tensors go by their names.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from kernelgen_client.onnx.attributes import ML_DOMAIN, ONNX_DOMAINS
from kernelgen_client.onnx.functions import all_nodes, inner_graphs
from kernelgen_client.onnx.messages import as_text, onnx

_TEXT, _DOUBLE = onnx.TensorProto.STRING, onnx.TensorProto.DOUBLE
# These only move the elements of their inputs, so they may as well move the texts' numbers.
_MOVERS = (
    "ArrayFeatureExtractor", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
    "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where",
)  # fmt: skip
_MEASURES = ("Shape", "Size")
_CLASSIFIERS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
_KEEP_THEIR_TYPE = ("ArrayFeatureExtractor", "Binarizer", "Imputer", "TreeEnsemble")  # among those of ai.onnx.ml


def described(node: onnx.NodeProto) -> str:
    return f"the {as_text(node.op_type)} node {as_text(node.name or next(iter(node.output), ''))!r:.120}"


def _has(node: onnx.NodeProto, *names: str) -> bool:
    """True if one of these attributes holds texts."""
    return any(x.name in names and (x.strings or x.t.data_type == _TEXT) for x in node.attribute)


def _names_type(node: onnx.NodeProto, number: int) -> bool:
    """True if the node holds a tensor of that type, or casts to it."""
    return any(x.t.data_type == number or (x.name in ("to", "dtype") and x.i == number) for x in node.attribute)


def is_cast_to_text(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and node.domain in ONNX_DOMAINS and _names_type(node, _TEXT)


def _moves_text(node: onnx.NodeProto) -> bool:
    return node.op_type in _MOVERS or is_cast_to_text(node)


def _has_text_keys(node: onnx.NodeProto) -> bool:
    return _has(node, "keys_strings", "keys_tensor") or (node.op_type == "OneHotEncoder" and _has(node, "cats_strings"))


def _goes_either_way(node: onnx.NodeProto) -> bool:
    """True for a node that turns texts into numbers, and numbers into texts."""
    return node.op_type == "CategoryMapper" or _has(node, "classes_strings")


def _passes_doubles(node: onnx.NodeProto) -> bool:
    return node.op_type in _KEEP_THEIR_TYPE if node.domain == ML_DOMAIN else node.op_type != "Cast"


class TypeFlow:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes = list(all_nodes(graph.node))
        self._inner = [inner for node in self.nodes for inner in inner_graphs(node)]
        self._graphs = [graph, *self._inner]
        self.users: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in filter(None, node.input):
                self.users[name].append(node)
        self.texts = self.spread(self._first_texts(), _moves_text)
        for node in filter(_goes_either_way, self.nodes):  # in the order of the file, which ONNX requires to be sorted
            if self.texts.isdisjoint(node.input):
                self.texts |= self.spread(node.output, _moves_text)
        self.doubles = self.spread(self._first_doubles(), _passes_doubles)  # and perhaps more

    def spread(self, names: Iterable[str], passes_on: Callable[[onnx.NodeProto], bool]) -> set[str]:
        """These tensors, and all that come from them through such nodes."""
        found: set[str] = set()
        pending = list(names)
        while pending:
            name = pending.pop()
            if name and name not in found:
                found.add(name)
                pending += [output for node in self.users.get(name, ()) if passes_on(node) for output in node.output]
        return found

    def _declared(self, number: int) -> Iterator[str]:
        for graph in self._graphs:
            yield from (x.name for x in graph.input if x.type.tensor_type.elem_type == number)
            yield from (x.name for x in graph.initializer if x.data_type == number)

    def _first_texts(self) -> Iterator[str]:
        yield from self._declared(_TEXT)
        for node in self.nodes:
            is_classifier = node.op_type in _CLASSIFIERS and _has(node, "classlabels_strings")
            if is_classifier or _has(node, "values_strings", "values_tensor", "value"):
                yield from node.output[:1]

    def _first_doubles(self) -> Iterator[str]:
        """What enters or leaves a graph inside a node is not followed, and so may be a double."""
        yield from self._declared(_DOUBLE)
        yield from (x.name for graph in self._inner for x in graph.input)
        for node in self.nodes:
            if _names_type(node, _DOUBLE) or inner_graphs(node):
                yield from node.output

    def problems(self, maps: Iterable[str]) -> Iterator[str]:
        """Says where texts or maps go that their numbers cannot stand for them."""
        maps = set(maps)
        for node in self.nodes:
            if not maps.isdisjoint(node.input) and node.op_type != "Identity":
                yield f"{described(node)} takes maps, which can only be outputs"
            elif not self._fits(node, [name in self.texts for name in node.input]):
                yield f"{described(node)} works on texts in a way that is not supported"
        for name in (x.name for graph in self._inner for x in graph.output):
            if name in self.texts or name in maps:
                yield f"the texts or maps {as_text(name)!r:.120} leave a graph inside a node"

    @staticmethod
    def _fits(node: onnx.NodeProto, are_texts: Sequence[bool]) -> bool:
        if _has_text_keys(node):
            return all(are_texts)
        if node.op_type in ("Concat", "Equal", "Where"):
            return len(set(are_texts[1:] if node.op_type == "Where" else are_texts)) < 2
        if _moves_text(node) or node.op_type in _MEASURES or _goes_either_way(node):
            return not any(are_texts[1:])
        return not any(are_texts)
