"""What is logged of a build, off a terminal."""

import re
import subprocess
import sys
import threading

import pytest

from kernelgen_client.fetching import progress
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.protocol import Answer, Request
from support.graphs import Net
from support.services import PATIENCE, environment

GRAPH = Request({"op": "graph"}, "neon")


@pytest.fixture
def logged(monkeypatch, caplog):
    """Gives what is logged while a service goes through those states, without the times."""
    monkeypatch.setattr(progress, "FIRST_PAUSE", 0.0)

    def fetch(states, image):
        caplog.clear()
        reports = iter(states)
        exhausted = threading.Event()

        def kernels(watch):
            for state in reports:
                return state
            exhausted.set()
            watch.finished.wait()

        class Service:
            SECONDS_A_HIT, origin = 0.0, "the service"

            def fetch(self, request):
                assert exhausted.wait(PATIENCE)
                return Answer(Artifact({}, image).encode(), None, None)

        monkeypatch.setattr(progress._BuildWatch, "_kernels", kernels)
        progress.fetch_with_progress(Service(), GRAPH)
        return [re.sub(r"[\d.]+ s\b", "N s", message) for message in caplog.messages]

    return fetch


def test_a_build_is_announced_once_and_then_followed(logged):
    assert logged([], b"") == ["kernelgen: building a model for neon with the service; the cache will keep it"]
    assert logged([None, (0, 0), (3, 7)], b"code") == [
        "kernelgen: building a model for neon, N s so far: the service has not answered",
        "kernelgen: building a model for neon, N s so far: planning",
        "kernelgen: building a model for neon, N s so far: 3 of 7 kernels",
        "kernelgen: built a model for neon in N s",
    ]


def test_a_first_start_is_heard_by_default_and_a_warm_one_is_not(tmp_path):
    net = Net()
    (path := tmp_path / "m.onnx").write_bytes(net.model(net.Neg(net.input("x", [3]))).SerializeToString())
    code = """if True:
        import os, sys
        from kernelgen_client.fetching import embedded
        from kernelgen_client.onnx import InferenceSession
        assert not embedded._processes
        embedded.Embedded.SECONDS_A_HIT = 0
        InferenceSession(sys.argv[1])
        print(len(embedded._processes), end="")
    """

    def start():
        env = environment(KERNELGEN_CACHE_DIR=tmp_path / "cache")
        done = subprocess.run([sys.executable, "-c", code, path], env=env, capture_output=True, text=True, check=True)
        return done.stdout, done.stderr.splitlines()

    started, (first, *_, last) = start()
    assert (
        started == "1"
        and first.startswith("kernelgen: building 'm.onnx' for ")
        and last.startswith("kernelgen: built ")
    )
    assert start() == ("0", [])
