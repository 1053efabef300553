"""What the first release with whole models stored still works: .kgm files, bundles, caches and tuning records."""

import ctypes
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import parser

from kernelgen_client import Client, host
from kernelgen_client.onnx import InferenceSession
from kernelgen_service.cli import main
from release import frozen
from support.c_model import Library, tensors
from support.graphs import Net
from support.services import Service, isolated, python  # noqa: F401

X = np.zeros(64, np.float32)
UNSEEDED = """If(go) <
    then_branch = a () => (r) { r = RandomUniformLike(x) },
    else_branch = b () => (r) { r = Neg(x) }
>"""
SEEDED = "RandomUniformLike<seed = 0.0>(x)"


def model(nodes):
    return parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[64] x) => (float[64] y) {{ top = ReduceMax<keepdims = 0>(x)  go = Equal(top, top)  {nodes} }}
    """)


def convolution():
    net = Net()
    return net.model(net.Conv(net.input("x", [1, 3, 6, 6]), np.ones((16, 3, 2, 2), np.float32)))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder with all that the release stored. Its service has gone."""
    folder = tmp_path_factory.mktemp("released")
    onnx.save(model(f"y = {UNSEEDED}"), folder / "unseeded.onnx")
    onnx.save(model(f"y = {SEEDED}"), folder / "seeded.onnx")
    onnx.save(model(f"s = {SEEDED}  u = {UNSEEDED}  y = Add(s, u)"), folder / "both.onnx")
    onnx.save(convolution(), folder / "conv.onnx")
    release = {"PYTHONPATH": frozen.unpack_source(folder, frozen.MODELS_COMMIT)}
    with Service(folder, env=release) as service:
        script = Path(__file__).with_name("store_models.py").read_text()
        python(
            script, folder, KERNELGEN_URL=service.url, KERNELGEN_CACHE_DIR=folder / "cache", TQDM_DISABLE=1, **release
        )
        (folder / "url").write_text(service.url)
    return folder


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


def test_its_unseeded_random_numbers_are_new_in_python_and_c(stored, tmp_path):
    path = shutil.copy(stored / "unseeded.kgm", tmp_path / "net.kgm")
    assert main(["build", str(path), "--prefix=net", f"-o{tmp_path}/net.o"]) == 0
    library = Library(tmp_path)
    assert len({first_result(path), first_result(path), first_result_in_c(library), first_result_in_c(library)}) == 4


def test_its_seeded_random_numbers_repeat(stored):
    assert first_result(stored / "seeded.kgm") == first_result(stored / "seeded.kgm")


def test_its_model_with_both_kinds_warns(stored):
    with pytest.warns(UserWarning, match="build it again"):
        InferenceSession(stored / "both.kgm")


def test_its_bundle_and_its_clients_cache(stored):
    bundled = Client(bundle=stored / "conv.bundle", offline=True)
    cached = Client((stored / "url").read_text(), cache_dir=stored / "cache", offline=True)
    for client in (bundled, cached):
        session = InferenceSession(stored / "conv.onnx", client=client, target=host.base_target())
        (y,) = session.run(None, {"x": np.ones((1, 3, 6, 6), np.float32)})
        np.testing.assert_array_equal(y, np.full((1, 16, 5, 5), 12))


def test_its_tuning_record(stored):
    tuned = json.loads((stored / "tuned.json").read_text())
    (winner,) = tuned["winners"]
    with Service(stored) as service:
        manifest = service.http.post("/v1/kernels", json=tuned["asked"]).json()
    assert any(winner.items() <= kernel["schedule"].items() for kernel in manifest["model"]["kernels"])
