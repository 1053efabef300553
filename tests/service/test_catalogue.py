"""The list of cached code: models' names, what belongs to which model, and the search."""

import json

import onnx
import pytest

from kernelgen_client import Client
from kernelgen_client.fetching.protocol import MODEL_HEADER, NamedConfig, Request, model_header, model_name
from kernelgen_client.onnx import InferenceSession
from kernelgen_service.cli.inputs import read_source
from kernelgen_service.models import Summary
from kernelgen_service.searching import Query, searched_text
from support.graphs import Net, config_of, floats
from support.services import Service, isolated, shared  # noqa: F401


def layer(width):
    net = Net()
    return net.model(net.MatMul(net.input("x", [2, 4]), floats(4, width)))


def listed(service, **parameters):
    return service.http.get("/v1/kernels", params=parameters).raise_for_status().json()["kernels"]


def test_a_model_is_listed_under_its_files_name_which_changes_nothing_else(tmp_path, monkeypatch):
    service = shared()
    folder = tmp_path / "private folder"
    folder.mkdir()

    def opened(name):
        onnx.save(layer(7), folder / name)
        with Client(service.url, cache_dir=tmp_path / name) as client:
            return InferenceSession(folder / name, client=client).variants.program({}).manifest

    manifest = opened("first.onnx")
    builds = service.builds()
    assert opened("zweites Modell ü.onnx") == manifest
    monkeypatch.setenv("KERNELGEN_MODEL_NAME", "chosen")
    assert opened("secret.onnx") == manifest
    monkeypatch.setenv("KERNELGEN_MODEL_NAME", "")
    assert opened("nameless.onnx") == manifest
    assert service.builds() == builds

    [model] = listed(service, search="Zweites ü", kind="model")
    assert (model["key"], model["names"]) == (manifest["key"], ["chosen", "zweites Modell ü.onnx", "first.onnx"])
    assert listed(service, search="private") == listed(service, search="secret.onnx") == []
    [kernel] = listed(service, search=manifest["model"]["kernels"][0]["key"])
    assert kernel["models"] == [{name: model[name] for name in ("key", "target", "names")}]


def test_a_configs_file_names_it_too_and_a_probe_is_no_model(tmp_path):
    config = {"op": "graph", "opset": 17, "inputs": [{"name": "x", "shape": [2]}], "nodes": [], "outputs": ["x"]}
    (tmp_path / "nothing.json").write_text(json.dumps(config))
    with Client(shared().url, cache_dir=tmp_path) as client:
        InferenceSession(read_source(str(tmp_path / "nothing.json")), client=client)
    config["inputs"].append({"name": "layer", "dtype": "s64", "shape": []})
    shared().post(config | {"probe": "layer"}, headers={MODEL_HEADER: "nothing.json"})
    kinds = [x["kind"] for x in listed(shared(), search="nothing.json op=graph")]
    assert (kinds[0], set(kinds[1:])) == ("probe", {"model"})


def test_a_name_is_no_part_of_a_request():
    config = config_of(layer(7))
    assert Request(NamedConfig(config, "a.onnx"), "avx2").digest() == Request(config, "avx2").digest()


@pytest.mark.parametrize(
    ("given", "shown"),
    [("100%41 é.onnx", "100%41 é.onnx"), ("a\r\nb: c", "a b: c"), ("\x1b\u202e\udcff", "��?"), ("x" * 300, "x" * 100)],
)
def test_any_name_becomes_a_line_of_text(given, shown):
    assert model_name(model_header(NamedConfig({}, given))[MODEL_HEADER]) == shown


def test_names_outlast_the_service_and_a_loader_is_no_model(tmp_path):
    config = config_of(layer(5)) | {"compress": "f16"}
    with Service(tmp_path) as service:
        for number in range(10):
            key = service.post(config, "neon", {MODEL_HEADER: f"é{number}".encode()}).json()["key"]
        loader = service.post(config, "neon@sse41").json()
    with Service(tmp_path) as service:
        [model] = listed(service, kind="model")
        assert (model["key"], model["names"]) == (key, [f"é{number}" for number in range(9, 1, -1)])
        assert listed(service, search="weights=f16 neon", kind="model") == [model]
        assert [x["key"] for x in listed(service, kind="loader")] == [loader["key"]]
        others = [x for x in listed(service, kind=["part", "loader"]) if x["config"]["op"] != "walker"]
        assert {x["target"] for x in others} >= {"neon", "neon@sse41"}
        assert all([link["key"] for link in x["models"]] == [key] for x in others)
        assert service.http.get("/v1/kernels").json()["unusable"] == 0


ENTRIES = {
    "row": ("avx2", {"op": "matmul", "m": 1, "k": 768, "weights": {"dtype": "u4", "group": 128}}),
    "rows": ("avx2", {"op": "matmul", "m": 128, "k": 7680, "post_ops": [{"op": "gelu_erf"}]}),
    "vnni": ("avx2_vnni", {"op": "matmul", "m": 1, "k": 76, "alpha": 1.5}),
    "conv": ("neon@avx2", {"op": "conv2d", "shape": [1, 7], "kernel": [3, 5], "dim": 1}),
}


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("m=1 avx2", "row"),
        ('"m": 1, AVX2', "row"),
        ("m = 1", "row vnni"),
        ("avx2_vnni", "vnni"),
        ("vnni", "vnni"),
        ("neon", ""),
        ("neon@avx2", "conv"),
        ("768", "row"),
        ("alpha=1", ""),
        ("m=", "row rows vnni"),
        ("gelu mat", "rows"),
        ("op=gelu_erf", "rows"),
        ("weights=u4 group=128", "row"),
        ("weights={dtype:u4,group:128}", "row"),
        ("shape=[1, 7] kernel=5", "conv"),
        ("abcd", "row rows vnni conv"),
        ("resnet 50", "row rows vnni conv"),
        ("(.* \\ [ ²", ""),
    ],
)
def test_a_search_matches_targets_and_values_whole(search, found):
    def matches(target, config):
        summary = Summary(key="abcd" * 16, kind="kernel", config=config, target=target, code_size=0)
        return Query(search).matches(summary.key, searched_text(summary), ["ResNet50.onnx"])

    assert [name for name, entry in ENTRIES.items() if matches(*entry)] == found.split()
