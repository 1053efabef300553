"""ONNX's own node tests: a seeded sample, or all of them with --all.

Importing the module of an operator makes its cases, so only the modules in the sample are imported.
"""

import importlib
import pkgutil
import random
import warnings

import numpy as np
import onnx.backend.test.case.node as node_tests
from onnx import TensorProto, numpy_helper

from kernelgen.graph.operators.call import TYPES
from support.graphs import run_guarded

SAMPLE = 30
SLOW = {"attention", "lppool", "maxpool"}  # to import
RANDOM = ("bernoulli", "random")
NOT_SUPPORTED = (
    "training_dropout", "dequantizepacked", "test_det_", "image_decoder", "melweightmatrix", "tfidfvectorizer",
    "test_scan_sum",
)  # fmt: skip


def cases_of(module):
    """Those of the standard domain, on dense tensors of ordinary types."""
    before = len(node_tests._NodeTestCases)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module(f"{node_tests.__name__}.{module}")
    return [
        case
        for case in node_tests._NodeTestCases[before:]
        if {x.type.tensor_type.elem_type for x in (*case.model.graph.input, *case.model.graph.output)} <= TYPES.keys()
        and not any(node.domain for node in case.model.graph.node)
        and not any(word in case.name for word in (*RANDOM, *NOT_SUPPORTED))
    ]


def pytest_generate_tests(metafunc):
    rng, modules = random.Random(0), sorted(x.name for x in pkgutil.iter_modules(node_tests.__path__) if not x.ispkg)
    if metafunc.config.getoption("all"):
        cases = [case for module in modules for case in cases_of(module)]
    else:
        chosen = rng.sample([module for module in modules if module not in SLOW], SAMPLE)
        cases = [rng.choice(each) for each in map(cases_of, chosen) if each]
    assert len(cases) > SAMPLE / 2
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
