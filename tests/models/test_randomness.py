"""Random operators without a seed never repeat, and those with one always do."""

import ctypes
import os
import pickle

import numpy as np
import onnx
import pytest

from kernelgen_client.onnx import InferenceSession
from kernelgen_client.tuning.model import _Build
from kernelgen_service.cli import main
from support.c_model import Library, tensors
from support.compiled import compiled
from support.graphs import Net, session
from support.services import isolated  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
X = np.full((1, 64), 0.5, np.float32)
KINDS = 4


def model():
    """Its output has a row for each kind of operator without a seed, and then for each with one."""
    net, rows = Net(), []
    x = net.input("x", [1, 64])
    for seed in ({}, {"seed": 7.0}):
        body = Net(prefix=f"body{len(seed)}")
        body.input("turn", [], np.int64)
        graph = body.graph(body.Identity(body.input("go", [], bool)), body.RandomUniform(shape=[64], **seed))
        drawn = net.Cast(net.Multinomial(x, sample_size=64, **seed), to=onnx.TensorProto.FLOAT)
        rows += [net.RandomNormal(shape=[1, 64], **seed), net.Bernoulli(x, **seed), drawn]
        rows.append(net.Loop(np.int64(1), np.True_, body=graph))
    return net.model(net.Concat(*rows, axis=0))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return compiled(model(), tmp_path_factory.mktemp("random") / "net.kgm")


def in_python(own):
    return lambda: own.run(None, {"x": X})[0]


def in_c(library):
    context, outputs = library.handle("open", library.handle("load", library.weights, None)), np.zeros(18, np.int64)

    def call():
        assert library.run(context, tensors([X]), outputs, None, 0) == 0
        return np.frombuffer(ctypes.string_at(int(outputs[0]), 2 * KINDS * X.nbytes), np.float32)

    return lambda: call().reshape(-1, 64)


def forked(call):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, pickle.dumps(call()))
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading, "rb") as pipe:
        return pickle.load(pipe)


def test_only_seeded_operators_repeat_in_other_sessions_processes_and_c(path):
    assert main(["build", str(path), "--prefix=net", f"-o{path.parent}/net.o"]) == 0
    library = Library(path.parent)
    calls = [in_python(session(model())), in_python(InferenceSession(path)), in_python(InferenceSession(path))]
    calls += [in_c(library), in_c(library)]
    results = np.array([result for call in calls for result in (forked(call), forked(call), call())])
    distinct = [len(np.unique(results[:, row], axis=0)) for row in range(2 * KINDS)]
    assert distinct == [len(results)] * KINDS + [1] * KINDS


def test_tuning_can_compare_the_builds_of_a_random_model():
    first, second = (_Build(session(model()), [{"x": X}] * 2).outputs for _ in range(2))
    np.testing.assert_array_equal(first, second)
