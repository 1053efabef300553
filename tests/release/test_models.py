"""Models that the first release with a graph compiler built, and its service with today's client."""

import ctypes

import numpy as np
import pytest
from onnx import parser

from kernelgen_client import Client, ServiceError
from kernelgen_client.onnx import InferenceSession, compile_model
from kernelgen_service.cli import main
from release import frozen
from support.c_model import Library, tensors
from support.services import Service, isolated  # noqa: F401

COMMIT = "d971f4e"
X = np.zeros(64, np.float32)
UNSEEDED = """If(go) <
    then_branch = a () => (r) { r = RandomUniformLike(x) },
    else_branch = b () => (r) { r = Neg(x) }
>"""
SEEDED = "RandomUniformLike<seed = 0.0>(x)"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with Service(folder, env={"PYTHONPATH": frozen.unpack_source(folder, COMMIT)}) as service:
        yield Client(service.url, cache_dir=folder / "cache")


def model(nodes, functions=""):
    return parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18, "own": 1]>
        net (float[64] x) => (float[64] y) {{ top = ReduceMax<keepdims = 0>(x)  go = Equal(top, top)  {nodes} }}
        {functions}
    """)


def first_result(path):
    return InferenceSession(path).run(None, {"x": X})[0].tobytes()


def first_result_in_c(library):
    loaded, outputs = library.handle("load", library.weights, None), np.zeros(18, np.int64)
    context = library.handle("open", loaded)
    assert library.run(context, tensors([X]), outputs, None, 0) == 0
    result = ctypes.string_at(int(outputs[0]), X.nbytes)
    library.close(context)
    library.unload(loaded)
    return result


def test_its_unseeded_random_numbers_are_new_in_python_and_c(client, tmp_path):
    compile_model(model(f"y = {UNSEEDED}"), path := tmp_path / "net.kgm", client=client)
    assert main(["build", str(path), "--prefix=net", f"-o{tmp_path}/net.o"]) == 0
    library = Library(tmp_path)
    assert len({first_result(path), first_result(path), first_result_in_c(library), first_result_in_c(library)}) == 4


def test_its_seeded_random_numbers_repeat(client, tmp_path):
    compile_model(model(f"y = {SEEDED}"), path := tmp_path / "net.kgm", client=client)
    assert first_result(path) == first_result(path)


def test_its_model_with_both_kinds_warns(client):
    with pytest.warns(UserWarning, match="build it again"):
        InferenceSession(model(f"s = {SEEDED}  u = {UNSEEDED}  y = Add(s, u)"), client=client)


def test_its_service_is_too_old_for_a_function_with_its_own_opset(client):
    function = '<domain: "own", opset_import: ["": 16]> F (p) => (q) { q = Relu(p) }'
    with pytest.raises(ServiceError, match=r"too old .* upgrade it"):
        InferenceSession(model("y = own.F(x)", function), client=client)
