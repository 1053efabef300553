"""For each operator, the weights and settings that `kernelgen/graph/operators/ml/` takes."""

from collections.abc import Callable

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.onnx.attributes import Kind
from kernelgen_client.onnx.classical import ensembles, machines
from kernelgen_client.onnx.classical.reading import Learned, NodeData, room_for
from kernelgen_client.onnx.messages import as_text

_FEWEST_KEYS = 256  # of an encoder's table. An isolation forest has two tables for each tree


def _imputer(node: NodeData) -> Learned:
    imputed = node.array("imputed_value_floats", "imputed_value_int64s")
    if not imputed.size:
        raise node.fault("it has no imputed values")
    if imputed.dtype.kind == "f":
        replaced = node.value("replaced_value_float", Kind.FLOAT, 0)
    else:
        replaced = node.value("replaced_value_int64", Kind.INT, 0)
    return Learned([imputed, np.array([replaced], imputed.dtype)], {})


def _one_hot_encoder(node: NodeData) -> Learned:
    categories = node.array("cats_int64s", "cats_strings")
    if not categories.size:
        raise node.fault("it has no categories")
    return Learned([categories], {"zeros": node.value("zeros", Kind.INT, 1)})


def _keys_and_values(node: NodeData) -> tuple[Array, Array]:
    """`CategoryMapper`, and `LabelEncoder` before opset 2, go from texts to numbers or back, as their input decides."""
    texts = node.array("cats_strings", "classes_strings")
    if not texts.size:
        keys = node.array("keys_tensor", "keys_strings", "keys_int64s", "keys_floats")
        return keys, node.array("values_tensor", "values_strings", "values_int64s", "values_floats")
    numbers = node.integers("cats_int64s") if node.op == "CategoryMapper" else np.arange(texts.size)
    return (texts, numbers) if node.takes_text else (numbers, texts)


def _default(node: NodeData, values: Array) -> Array:
    given = node.array("default_tensor")
    if given.size:
        return given[:1]
    if node.gives_text:
        return node.vocabulary.encode([node.value("default_string", Kind.STRING, b"_Unused")])
    if values.dtype.kind == "f":
        return np.array([node.value("default_float", Kind.FLOAT, -0.0)])
    return np.array([node.value("default_int64", Kind.INT, -1)])


def _label_encoder(node: NodeData) -> Learned:
    """The keys are sorted, so that equal ones keep their order, and the last is repeated to fill the table."""
    keys, values = _keys_and_values(node)
    if not keys.size:
        raise node.fault("it has no keys")
    node.require_lengths(keys.size, values=values)
    order = np.argsort(keys, kind="stable")
    order = np.pad(order, (0, room_for(keys.size, _FEWEST_KEYS) - keys.size), "edge")
    return Learned([keys[order], np.append(values[order], _default(node, values).astype(values.dtype))], {})


def _linear_regressor(node: NodeData) -> Learned:
    coefficients = node.matrix("coefficients", node.value("targets", Kind.INT, 1))
    intercepts = node.floats("intercepts", 0)
    if intercepts.size > 1:
        node.require_lengths(len(coefficients), intercepts=intercepts)
    return Learned([coefficients.T, intercepts], node.transform())


def _linear_classifier(node: NodeData) -> Learned:
    labels = node.labels()
    intercepts = node.array("intercepts").astype(np.float32)
    if not intercepts.size:
        intercepts = np.zeros(labels.size, np.float32)
    return Learned([node.matrix("coefficients", intercepts.size).T, intercepts, labels], node.transform())


def map_keys(node: NodeData) -> list[int] | list[str]:
    """Those of the maps that a `ZipMap` makes."""
    texts = list(map(as_text, node.value("classlabels_strings", Kind.STRINGS, ())))
    return texts or node.labels().tolist()


TRANSLATIONS: dict[str, Callable[[NodeData], Learned]] = {
    "ArrayFeatureExtractor": lambda node: Learned([], {}),
    "Binarizer": lambda node: Learned([np.array([node.value("threshold", Kind.FLOAT, 0)], np.float32)], {}),
    "CategoryMapper": _label_encoder,
    "FeatureVectorizer": lambda node: Learned([], {"inputdimensions": node.integers("inputdimensions").tolist()}),
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": lambda node: Learned([], {"norm": node.choice("norm", ("MAX", "L1", "L2"), "MAX")}),
    "OneHotEncoder": _one_hot_encoder,
    "SVMClassifier": machines.classifier,
    "SVMRegressor": machines.regressor,
    "Scaler": lambda node: Learned([node.floats("offset", 0), node.floats("scale", 1)], {}),
    "TreeEnsemble": ensembles.ensemble,
    "TreeEnsembleClassifier": ensembles.classifier,
    "TreeEnsembleRegressor": ensembles.regressor,
    "ZipMap": lambda node: Learned([], {"keys": len(map_keys(node))}),
}
