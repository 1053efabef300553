"""The operators of ai.onnx.ml apart from trees, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper

from kernelgen.graph.operators import ml
from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.onnx.classical.operators import TRANSLATIONS
from support.classical import ML, WIDTH, Pipeline, one_node
from support.graphs import Local, by_onnxruntime, check, config_of, floats, plan, session, thorough

X = floats(19, WIDTH)
HOLES = np.where(X > 0.5, np.nan, X.round())
WHOLE = (X * 2).astype(np.int64)
THREE = {"classlabels_ints": [7, -2, 2**40]}


def svm(classes, kernel, counts=None, seed=0, probabilities=False):
    counts = counts or [3, 9, 4, 1][:classes]
    pairs = classes * (classes - 1) // 2
    attributes = {
        "kernel_type": kernel, "kernel_params": [0.25, 0.5, 3.0], "vectors_per_class": counts,
        "support_vectors": floats(sum(counts) * WIDTH, seed=seed), "rho": floats(pairs, seed=seed) / 4,
        "coefficients": floats((classes - 1) * sum(counts), seed=seed), "classlabels_ints": range(3, 3 + classes),
    }  # fmt: skip
    return attributes | ({"prob_a": -abs(floats(pairs)) - 1, "prob_b": floats(pairs) / 4} if probabilities else {})


def svr(kernel, degree=2.0, **more):
    attributes = {"kernel_type": kernel, "kernel_params": [0.25, 9.0, degree], "n_supports": 7, "rho": [0.125]}
    return attributes | {"support_vectors": floats(7 * WIDTH), "coefficients": floats(7)} | more


def linear(rows, **more):
    return {"coefficients": floats(rows * WIDTH), "intercepts": floats(rows)} | more


def tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


CASES = [
    ("Scaler", X, {"offset": floats(WIDTH), "scale": floats(WIDTH, seed=1)}),
    thorough("Scaler", WHOLE, {"offset": [1.5], "scale": [3.0]}),
    thorough("Scaler", X.astype("f8") + 1e6, {"offset": [1e6], "scale": [3.0]}),
    ("Imputer", HOLES, {"imputed_value_floats": floats(WIDTH), "replaced_value_float": np.nan}),
    ("Imputer", HOLES, {"imputed_value_floats": floats(WIDTH), "replaced_value_float": -1.0}),
    thorough("Imputer", WHOLE, {"imputed_value_int64s": [2**40], "replaced_value_int64": 1}),
    ("Normalizer", np.vstack([X, 0 * X[:1]]), {"norm": "L2"}),
    ("Normalizer", X, {"norm": "MAX"}),
    thorough("Normalizer", WHOLE, {"norm": "L1"}),
    thorough("Normalizer", X[0], {"norm": "L1"}),
    ("Binarizer", X.round(), {"threshold": -1.0}),
    ("OneHotEncoder", HOLES * 1.5, {"cats_int64s": [0, -3, 5]}),
    thorough("OneHotEncoder", WHOLE, {"cats_int64s": np.unique(WHOLE), "zeros": 0}),
    ("LabelEncoder", HOLES, {"keys_floats": [np.nan, -1.0, 0.0], "values_int64s": [1, 2**40, 3], "default_int64": 9}),
    ("LabelEncoder", WHOLE, {"keys_int64s": range(600, -3, -2), "values_floats": floats(302)}),
    thorough(
        "LabelEncoder",
        X.astype("f8"),
        {"keys_tensor": tensor(X[0], "f8"), "values_tensor": tensor(X[1], "f8"), "default_tensor": tensor([7], "f8")},
    ),
    ("FeatureVectorizer", WHOLE, {"inputdimensions": [7]}),
    thorough("FeatureVectorizer", X[0], {"inputdimensions": [2]}),
    ("LinearRegressor", X, linear(1, post_transform="LOGISTIC")),
    thorough("LinearRegressor", X[0], linear(3, targets=3, post_transform="SOFTMAX")),
    ("LinearClassifier", X, linear(3, post_transform="SOFTMAX", **THREE)),
    thorough("LinearClassifier", WHOLE, linear(3, **THREE)),
    ("LinearClassifier", X, linear(1, post_transform="LOGISTIC", classlabels_ints=[4, 2])),
    thorough("LinearClassifier", X.astype("f8"), linear(1, classlabels_ints=[4, 2])),
    ("SVMRegressor", X, svr("RBF")),
    ("SVMRegressor", X, svr("POLY")),
    thorough("SVMRegressor", X, svr("POLY", 2.5)),
    thorough("SVMRegressor", X, svr("LINEAR", one_class=1)),
    thorough("SVMRegressor", X, svr("RBF", n_supports=0, coefficients=floats(WIDTH))),
    ("SVMClassifier", X, svm(2, "RBF")),
    ("SVMClassifier", X, svm(2, "RBF", probabilities=True)),
    ("SVMClassifier", X, svm(4, "LINEAR", probabilities=True)),
    thorough("SVMClassifier", X, svm(4, "SIGMOID")),
    thorough("SVMClassifier", WHOLE, svm(3, "POLY", [300, 0, 41]) | {"kernel_params": [0.05, 0.5, 2.0]}),
    thorough("SVMClassifier", X, svm(2, "LINEAR") | {"post_transform": "LOGISTIC"}),
    thorough("SVMClassifier", X, svm(3, "RBF") | {"vectors_per_class": None, "coefficients": floats(3 * WIDTH)}),
]


@pytest.mark.parametrize(("op", "x", "attributes"), CASES, ids=lambda x: x if isinstance(x, str) else "")
def test_an_operator_agrees_with_onnx_runtime(op, x, attributes):
    shape = ["rows", WIDTH][2 - x.ndim :]
    feeds = [{"x": x}, {"x": x[:1]}] if x.ndim == 2 else [{"x": x}]
    check(one_node(op, x.dtype, shape, **attributes), *feeds, oracle=by_onnxruntime)


def test_the_client_and_the_compiler_know_the_same_operators():
    assert TRANSLATIONS.keys() == ml.SCHEMAS.keys()


def test_features_are_extracted_by_fixed_and_by_computed_indices():
    net = Pipeline()
    x = net.input("x", ["rows", WIDTH])
    best = net.ml("ArrayFeatureExtractor", floats(WIDTH), net.ArgMax(x, axis=1))
    parts = [net.ml("ArrayFeatureExtractor", x, indices) for indices in ([3, 0, 3], np.int64(4))]
    joined = net.ml("FeatureVectorizer", *parts, inputdimensions=[2, 2])
    check(net.model(best, joined), {"x": X}, oracle=by_onnxruntime)


def test_a_large_offset_costs_an_svm_no_precision():
    attributes = svr("RBF")
    attributes["support_vectors"] += 4096
    check(one_node("SVMRegressor", **attributes), {"x": X + 4096}, oracle=by_onnxruntime)


@pytest.mark.parametrize(("classes", "kernel"), [(2, "RBF"), (4, "LINEAR")])
def test_a_row_has_the_same_bits_alone_as_in_a_batch(classes, kernel):
    own, x = session(one_node("SVMClassifier", **svm(classes, kernel, probabilities=True))), floats(101, WIDTH)
    alone = [own.run(None, {"x": row[None]})[1] for row in x]
    assert np.concatenate(alone).tobytes() == own.run(None, {"x": x})[1].tobytes()


def test_products_in_and_before_a_classical_model_stay_in_f32():
    net = Pipeline()
    reduced = net.MatMul(net.input("x", ["rows", 64]), floats(64, WIDTH))
    model = net.model(*net.ml("SVMClassifier", net.ml("Scaler", reduced), outputs=2, **svm(3, "POLY")))
    assert plan(model, precision="low")["kernels"] == plan(model)["kernels"]


def test_the_last_of_equal_keys_wins():
    model = one_node("LabelEncoder", np.int64, [2], keys_int64s=[1, 1], values_int64s=[5, 6])
    assert session(model).run(None, {"x": [1, 2]})[0].tolist() == [6, -1]


def test_a_retrained_model_is_the_same_graph():
    first, second = (svm(2, "RBF", counts, counts[0], True) for counts in ([300, 300], [290, 330]))
    second |= {"classlabels_ints": [8, 9], "kernel_params": [0.125, 0.0, 3.0]}
    assert config_of(one_node("SVMClassifier", **first)) == config_of(one_node("SVMClassifier", **second))


@pytest.mark.parametrize(
    ("op", "x", "attributes", "message"),
    [
        ("OneHotEncoder", WHOLE, {"cats_int64s": [0, 1], "zeros": 0}, "a value that is none of its categories"),
        ("Binarizer", HOLES, {}, "has a NaN"),
    ],
)
def test_a_value_that_ends_the_call(op, x, attributes, message):
    with pytest.raises(ArgumentError, match=f"{op} 'it': its input .*{message}"):
        session(one_node(op, x.dtype, **attributes)).run(None, {"x": x})


@pytest.mark.parametrize(
    ("op", "attributes", "message"),
    [
        ("Scaler", {"scale": [1.0, 2.0]}, "a number for each feature: 5 is not 2"),
        ("Imputer", {}, "no imputed values"),
        ("Imputer", {"imputed_value_int64s": [1]}, "its input is f32, and its imputed values are s64"),
        ("Normalizer", {"norm": "L3"}, "its norm is none of MAX, L1, L2"),
        ("Binarizer", {"threshold": 1}, "its threshold has the type int, and not float"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, "2 values, and needs 1"),
        ("LabelEncoder", {"keys_int64s": [1], "values_int64s": [1]}, "its input is f32, and its keys are s64"),
        ("LinearRegressor", {"coefficients": floats(4)}, "another number of features than it takes: 5 is not 4"),
        ("LinearRegressor", linear(1, targets=2), "5 coefficients do not make 2 equal rows"),
        ("LinearClassifier", linear(2, **THREE), "a score for each label: 2 is not 3"),
        ("LinearClassifier", linear(2), "no class labels"),
        ("SVMClassifier", svm(3, "RBF") | {"vectors_per_class": [20, -8, 4]}, "vectors_per_class do not add up"),
        ("SVMClassifier", svm(3, "RBF") | {"rho": [0.0]}, "1 rho, and needs 3"),
        ("SVMClassifier", svm(3, "RBF") | {"prob_a": floats(3)}, "no prob_b"),
        ("SVMClassifier", svm(600, "RBF", [1] + [0] * 599), "is too large: it needs more than 67,108,864 coeff"),
        ("SVMRegressor", svr("RBF", n_supports=2**40), "7 coefficients, and needs"),
        ("ZipMap", {"classlabels_int64s": [1, 2]}, "a column for each label: 5 is not 2"),
        ("CastMap", {}, "CastMap of the domain 'ai.onnx.ml' is not supported"),
    ],
)
def test_a_malformed_node_is_refused(op, attributes, message):
    with pytest.raises(ConfigError, match=f"(?s)'it'.*{message}"):
        session(one_node(op, **attributes))


def test_a_config_with_the_attributes_of_a_file_is_told_so():
    node = {"op": "Scaler", "domain": ML, "inputs": ["x"], "outputs": ["y"], "attributes": {"scale": [2.0]}}
    config = {"op": "graph", "opset": 17, "inputs": [{"name": "x", "shape": [1]}], "nodes": [node], "outputs": ["y"]}
    with pytest.raises(ConfigError, match="its learned numbers are inputs; load the model from its ONNX file"):
        Local().graph(config)
