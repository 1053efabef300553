"""Real `kernelgen serve` processes on loopback, and a proxy that can stand in front of one and misbehave."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import needs

COMMAND = [sys.executable, "-P", "-m", "kernelgen_service"]
ARTIFACT = {"Accept": "application/octet-stream"}
PATIENCE = 60
BUILD_LINES = ("kernelgen: building ", "kernelgen: built ")
_serial = itertools.count(1)


def matmul(k=None):
    """A tiny config; without `k`, one that no other test has asked for."""
    return {"op": "matmul", "m": 2, "n": 4, "k": k or 100 + next(_serial)}


def assert_multiplies(kernel):
    config = kernel.manifest["config"]
    rng = np.random.default_rng(0)
    src, weights = (rng.integers(-4, 5, (config[a], config[b])).astype(np.float32) for a, b in ("mk", "kn"))
    np.testing.assert_array_equal(kernel(src, weights), src @ weights)


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KERNELGEN_")}
    return inherited | {name: str(value) for name, value in more.items()}


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Import this into a test module to keep it from the user's settings, cache and key."""
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("KERNELGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def unprivileged():
    """A command prefix under which file permissions bind root too."""
    return [needs.program("setpriv"), "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []


def python(code, *arguments, prefix=(), **env):
    """The output of a new interpreter, which must succeed and log nothing but its builds."""
    command = [*prefix, sys.executable, "-P", "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**env), capture_output=True, text=True, timeout=PATIENCE)
    complaints = [line for line in done.stderr.splitlines() if not line.startswith(BUILD_LINES)]
    assert (done.returncode, complaints) == (0, []), done.stderr
    return done.stdout.strip()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def _status(pid):
    """A process's state and parent."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    return ["X", "0"]


def alive(pid):
    return _status(pid)[0] not in "XZ"


def children(parent):
    return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _status(pid)[1] == str(parent) and alive(pid)]


class Service:
    """Keeps its cache and key under `folder`. Options are `kernelgen serve`'s flags."""

    def __init__(self, folder, *, prefix=(), env=None, **options):
        self.cache_dir = Path(options.pop("cache_dir", folder / "served"))
        options = {"port": 0, "cache_dir": self.cache_dir, "key_file": folder / "signing.key", "workers": 1} | options
        flags = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()]
        self.process = subprocess.Popen(
            [*prefix, *COMMAND, "serve", *flags], env=environment(**env or {}), stderr=subprocess.PIPE, text=True
        )
        self.lines = []
        self._first = queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stderr as lines:
            for line in lines:
                self.lines.append(line)
                self._first.put(line)
        self._first.put("")

    @functools.cached_property
    def _greeting(self):
        line = self._first.get(timeout=PATIENCE)
        assert '"listening"' in line, "".join(self.lines)
        return json.loads(line)

    @property
    def url(self):
        return self._greeting["url"]

    @property
    def public_key(self):
        return self._greeting["public_key"]

    @functools.cached_property
    def http(self):
        return httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def post(self, config, target="sse41", headers=None, **more):
        return self.http.post("/v1/kernels", json={"config": config, "target": target, **more}, headers=headers)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"kernelgen_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def builds(self):
        return self.metric("builds_total", outcome="built")

    def events(self, name):
        return [event for event in map(json.loads, list(self.lines)) if event["event"] == name]

    def fork_server(self):
        [pid] = eventually(lambda: children(self.process.pid))
        return pid

    def workers(self):
        return eventually(lambda: children(self.fork_server()))

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.join()
        if "http" in vars(self):
            self.http.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


@functools.cache
def shared():
    """One service for all the tests that do it no harm."""
    folder = Path(tempfile.mkdtemp(prefix="kernelgen-test-"))
    service = Service(folder, workers=2)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(service.kill)
    return service


class Proxy:
    """Forwards to a service. Each function in `script` rewrites one answer: it gets and returns an httpx.Response.

    With `drip_from`, an answer's bytes from that offset on come one at a time, for DRIP_SECONDS.
    """

    DRIP_SECONDS = 3

    def __init__(self, service):
        self.script, self.requests, self.down, self.drip_from = [], [], False, None
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                proxy.requests.append(json.loads(body))
                if proxy.down:
                    return
                passed_on = {name: self.headers[name] for name in ("Accept", "Kernelgen-Version")}
                answer = service.http.post(self.path, content=body, headers=passed_on)
                answer = proxy.script.pop(0)(answer) if proxy.script else answer
                headers = "".join(f"{name}: {value}\r\n" for name, value in answer.headers.items())
                whole = (
                    f"HTTP/1.0 {answer.status_code} {answer.reason_phrase}\r\n{headers}\r\n".encode() + answer.content
                )
                sent, slow = 0, () if proxy.drip_from is None else range(Proxy.DRIP_SECONDS * 50)
                with contextlib.suppress(ConnectionError):
                    for step in slow:
                        sent += self.wfile.write(whole[sent : proxy.drip_from + step + 1])
                        time.sleep(0.02)
                    self.wfile.write(whole[sent:])

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
