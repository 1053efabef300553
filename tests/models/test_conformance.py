"""ONNX's own node tests: a seeded sample, or all of them with --all."""

import importlib
import pkgutil
import random
import warnings

import numpy as np
import onnx.backend.test.case.node as node_tests
from onnx import TensorProto, numpy_helper

from kernelgen.graph.operators.call import TYPES
from support.graphs import run_guarded

MODULES, CASES_OF_EACH = 40, 1
# Making their cases takes seconds, since the expected values come from loops in Python.
SLOW = set()
NOT_SUPPORTED = ()


def pytest_generate_tests(metafunc):
    names = sorted(module.name for module in pkgutil.iter_modules(node_tests.__path__) if not module.ispkg)
    every = metafunc.config.getoption("all")
    metafunc.parametrize("module", names if every else random.Random(0).sample(sorted(set(names) - SLOW), MODULES))
