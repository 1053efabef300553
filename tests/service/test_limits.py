"""A limit that is passed is named and not tried again, and the others leave room for the largest graph."""

import asyncio

import numpy as np
import pytest

from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.config.graph import MAX_NODES
from kernelgen_client import Client, ConfigError, ServiceError
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.onnx import InferenceSession
from kernelgen_service import bodies
from kernelgen_service.pool import WorkerPool
from kernelgen_service.settings import Settings
from support.graphs import Net
from support.services import Proxy, Service, isolated, matmul, shared  # noqa: F401

SLOWEST_SECONDS_A_NODE = 0.006  # of planning a chain of LayerNormalization


def chain(count):
    nodes = [{"op": "Neg", "inputs": [f"x{i}"], "outputs": [f"x{i + 1}"]} for i in range(count)]
    return {"op": "graph", "opset": 17, "inputs": [{"name": "x0", "shape": [2]}], "nodes": nodes, "outputs": ["x1"]}


def test_a_build_that_timed_out_is_tried_once_and_names_the_setting(tmp_path):
    with Service(tmp_path, build_seconds=0.001) as service:
        with pytest.raises(ServiceError, match=r"took over 0.001 s.*--build-seconds or KERNELGEN_BUILD_SECONDS"):
            Client(service.url).kernel(matmul(3))
        assert service.metric("builds_total") == 1


def test_the_clients_own_timeout_is_named():
    with Proxy(shared()) as proxy, pytest.raises(ServiceError, match=r"the client's `timeout` allowed 0.1 s"):
        proxy.drip_from = 0
        Client(proxy.url, timeout=0.1).artifact(matmul(3), "sse41")


def test_the_embedded_service_reads_the_limit_on_a_graphs_body(monkeypatch):
    monkeypatch.setenv("KERNELGEN_MAX_GRAPH_BODY", "70000")
    with pytest.raises(ConfigError, match=r"more than 70000 bytes.*KERNELGEN_MAX_GRAPH_BODY"):
        Client().artifact(chain(2000), "sse41")


def test_the_default_times_leave_room_for_the_most_nodes():
    config, pool = chain(MAX_NODES), WorkerPool(Settings())
    planning = pool._seconds_for(Recipe.of(parse(config), "sse41"))
    assert planning >= 4 * SLOWEST_SECONDS_A_NODE * MAX_NODES
    assert pool._seconds_for(Recipe.of(parse(chain(10)), "sse41")) == 60
    body, url = Request(config, "sse41").body(), "http://127.0.0.1:1"  # making a client connects to nothing
    assert Client(url).service._timeout_for(body) > 2 * planning
    assert Client(url, timeout=120).service._timeout_for(body) == 120
    assert Client(url).service._timeout_for(Request(matmul(3), "sse41").body()) == 120


def test_a_large_body_may_take_the_time_that_it_needs(monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.1)

    class Arriving:
        def __init__(self, piece):
            self.headers, self._pieces = {}, [piece] * 8

        async def receive(self):
            await asyncio.sleep(0.03 if len(self._pieces) < 8 else 0)
            return {"type": "http.request", "body": self._pieces.pop(), "more_body": bool(self._pieces)}

    assert len(asyncio.run(bodies.read(Arriving(b"graph" * 50_000), Settings()))) == 2_000_000
    with pytest.raises(bodies.Refusal, match="did not arrive in time"):
        asyncio.run(bodies.read(Arriving(b"graph"), Settings()))


@pytest.mark.thorough
def test_a_model_of_the_most_nodes_builds_with_the_defaults():
    """Its layers are the slowest to plan and the richest in primitives, and its Adds make one long affine chain."""
    net, ones = Net(), np.ones(64, np.float32)
    y, scale = net.input("x", ["n", 64]), net.constant(ones)
    for _ in range(MAX_NODES // 2):
        y = net.LayerNormalization(y, scale)
    for _ in range(MAX_NODES // 2):
        y = net.Add(y, scale)
    (result,) = InferenceSession(net.model(y), client=Client()).run(None, {"x": np.float32([[1, -1] * 32])})
    np.testing.assert_allclose(result[0, :2], [MAX_NODES // 2 + 1, MAX_NODES // 2 - 1], atol=0.1)
