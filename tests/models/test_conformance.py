"""ONNX's own node tests: a seeded one for each operator, or all of them with --all."""

import functools
import importlib
import pkgutil
import random
import warnings
from unittest import mock

import numpy as np
import onnx.backend.test.case.base
import onnx.backend.test.case.node as node_tests
from onnx import TensorProto, numpy_helper

from kernelgen.graph.operators.call import TYPES
from support.graphs import run_guarded

SLOW_TO_MAKE = "3d_default"  # the poolings' references take seconds
SLOW_TO_BUILD = "test_stft"  # its length is an input, which takes 45 kernels
CLASSICAL = ("array_feature_extractor", "binarizer", "tree_ensemble")  # every LabelEncoder case takes texts
RANDOM = ("bernoulli", "random")
NOT_SUPPORTED = (
    "training_dropout", "dequantizepacked", "test_det_", "image_decoder", "melweightmatrix", "tfidfvectorizer",
    "test_scan_sum",
)  # fmt: skip


@functools.cache
def makers():
    """For each class of ONNX's cases, the functions that make them. Its base class would call them all at import."""
    names = sorted(f"{node_tests.__name__}.{x.name}" for x in pkgutil.iter_modules(node_tests.__path__) if not x.ispkg)
    names += [f"{node_tests.__name__}.ai_onnx_ml.{name}" for name in CLASSICAL]
    base = type("Base", (), {})
    with mock.patch.object(onnx.backend.test.case.base, "Base", base):
        for name in names:
            importlib.import_module(name)
    return [[getattr(cls, name) for name in vars(cls) if name.startswith("export")] for cls in base.__subclasses__()]


def cases_of(maker):
    """Those of the standard domain and of ai.onnx.ml, on dense tensors of ordinary types."""
    np.random.seed(0)
    with warnings.catch_warnings(), mock.patch.object(node_tests, "_NodeTestCases", []) as made:
        warnings.simplefilter("ignore")
        maker()
    return [
        case
        for case in made
        if {x.type.tensor_type.elem_type for x in (*case.model.graph.input, *case.model.graph.output)} <= TYPES.keys()
        and {node.domain for node in case.model.graph.node} <= {"", "ai.onnx.ml"}
        and not any(word in case.name for word in (*RANDOM, *NOT_SUPPORTED))
    ]


def sample():
    """One case of each class. An expanded case has the operator's function body in its place."""
    rng = random.Random(0)
    for own in makers():
        quick = [maker for maker in own if SLOW_TO_MAKE not in maker.__name__]
        for maker in rng.sample(quick, len(quick)):
            cases = [case for case in cases_of(maker) if "_expanded" not in case.name and case.name != SLOW_TO_BUILD]
            if cases:
                yield rng.choice(cases)
                break


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("all"):
        cases = [case for own in makers() for maker in own for case in cases_of(maker)]
    else:
        cases = list(sample())
    operators = {node.op_type for case in cases for node in case.model.graph.node}
    assert len(operators) > 170 and {"Attention", "MaxPool", "Conv", "LSTM"} <= operators
    metafunc.parametrize("case", cases, ids=lambda case: case.name)


def as_array(x):
    return numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)


def test_a_node_test(case):
    ((inputs, outputs),) = case.data_sets
    feeds = {given.name: as_array(x) for given, x in zip(case.model.graph.input, inputs, strict=False)}
    for result, right in zip(run_guarded(case.model, [feeds])[0], map(as_array, outputs), strict=True):
        assert (result.dtype, result.shape) == (right.dtype, right.shape)
        if right.dtype.kind in "biu":
            np.testing.assert_array_equal(result, right)
            continue
        # The expected values of narrow types were rounded at other steps, and a sum near 0 has its terms' error.
        rounding = {"float16": 4e-3, "bfloat16": 3e-2}.get(right.dtype.name, 0)
        result, right = result.astype(float), right.astype(float)
        scale = np.abs(right[np.abs(right) < 1e4]).max(initial=1)
        np.testing.assert_allclose(result, right, max(case.rtol, rounding), max(case.atol, 2e-6 * scale, rounding / 10))
