"""Graphs over HTTP: their limits, their progress, what they need, and how they are listed."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kernelgen_client import Client
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.onnx import InferenceSession
from support.services import Service, eventually, isolated, matmul  # noqa: F401

LIMIT = 300_000


def graph(width, name="layer", unused=0):
    """`unused` nodes make the config large, and cost no build."""
    nodes = [
        {"op": "MatMul", "name": name, "inputs": ["x", "w"], "outputs": ["product"]},
        {"op": "Relu", "inputs": ["product"], "outputs": ["positive"]},
        {"op": "ReduceMax", "inputs": ["positive"], "outputs": ["y"], "attributes": {"axes": [1]}},
        *({"op": "Neg", "inputs": ["x"], "outputs": [f"unused{number}"]} for number in range(unused)),
    ]
    tensors = {"inputs": [{"name": "x", "shape": [2, 4]}], "weights": [{"name": "w", "shape": [4, width]}]}
    return {"op": "graph", "opset": 17, **tensors, "nodes": nodes, "outputs": ["y"]}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("graphs"), max_graph_body=LIMIT) as service:
        yield service


def test_progress_counts_the_kernels_of_a_model_that_is_being_built(service):
    request = Request(graph(5), "neon")
    path, seen = f"/v1/progress/{request.digest()}", set()

    def is_finished():
        seen.add(tuple(service.http.get(path).json().values()))
        return answer.done()

    assert service.http.get(path).json() == {"done": 0, "total": 0}
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(service.post, request.config, request.target)
        eventually(is_finished)
    total = len(answer.result().json()["model"]["kernels"]) + 1  # with the walker
    assert {(0, 0)} < seen <= {(0, 0), *((done, total) for done in range(total + 1))}
    assert service.http.get(path).json() == {"done": 0, "total": 0}


def test_only_a_graph_may_have_a_large_body(service):
    def post(config, size):
        return service.http.post("/v1/kernels", content=json.dumps({"config": config, "target": "neon"}).ljust(size))

    assert post(graph(5), LIMIT).is_success
    for config, size, limit in ((graph(5), LIMIT + 1, LIMIT), (matmul() | {"graph": 1}, 70_000, 65536)):
        answer = post(config, size)
        flag = "--max-graph-body" if limit == LIMIT else "--max-body"
        assert answer.status_code == 413
        assert f"more than {limit} bytes; to allow more, raise the service's {flag}" in answer.text


def test_a_graph_names_the_values_that_it_needs(service):
    node = {"op": "ReduceSum", "inputs": ["x", "axes"], "outputs": ["y"]}
    config = {"op": "graph", "opset": 17, "inputs": [{"name": "x", "shape": [2, 4]}], "nodes": [node], "outputs": ["y"]}
    axes = {"name": "axes", "dtype": "s64", "shape": [1]}
    first = service.post(config | {"weights": [axes]}, "neon").json()
    assert (first["needs"], first["code_size"], "model" in first) == (["axes"], 0, False)
    [listed] = service.http.get("/v1/kernels", params={"search": first["key"]}).json()["kernels"]
    assert (listed["kind"], listed["config"]["needs"]) == ("incomplete", ["axes"])
    second = service.post(config | {"constants": [axes | {"values": [1]}]}, "neon").json()
    assert "needs" not in second and second["model"]["outputs"][0]["shape"] == [2, 1]


def test_a_second_model_of_the_same_architecture_builds_nothing(service, tmp_path):
    random, builds = np.random.default_rng(0), []
    for owner in "ab":
        x, w = (random.integers(-4, 5, shape).astype("f4") for shape in ((2, 4), (4, 5)))
        with Client(service.url, cache_dir=tmp_path / owner) as client:
            (y,) = InferenceSession(graph(5), client=client, initializers={"w": w}).run(None, {"x": x})
            target = client.graph(graph(5))[0].manifest["target"]
        np.testing.assert_array_equal(y, np.maximum(x @ w, 0).max(1, keepdims=True))
        builds.append(service.builds())
    assert builds[1] == builds[0] > 0
    assert service.post(graph(5, "another name"), target).status_code == 201
    assert service.builds() == builds[0] + 1  # its plan, and no kernel


def test_a_model_and_its_kernels_are_listed_in_brief(service):
    manifest = service.post(graph(5, unused=2000), "neon").json()
    answer = service.http.get("/v1/kernels", params={"search": "neon"})
    listed = {kernel["key"]: kernel for kernel in answer.json()["kernels"]}
    assert len(answer.content) < 500 * len(listed)
    brief = {"op": "graph", "nodes": 2003, "steps": 2, "inputs": ["x"], "outputs": ["y"]}
    assert (listed[manifest["key"]]["kind"], listed[manifest["key"]]["config"]) == ("model", brief)
    assert service.http.get("/v1/kernels", params={"search": "graph nodes=2003"}).json()["matches"] == 1

    product, reduction = (listed[kernel["key"]] for kernel in manifest["model"]["kernels"])
    assert (product["kind"], product["config"]["n"], reduction["kind"]) == ("part", 5, "part")
    assert "reduce" in reduction["config"]["functions"]
    assert "fmla" in service.http.get(f"/v1/kernels/{product['key']}/asm").text
    refusal = service.http.get(f"/v1/kernels/{manifest['key']}/asm")
    assert refusal.status_code == 422 and "the key of each kernel" in refusal.text
