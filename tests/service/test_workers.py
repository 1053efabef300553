"""Workers that die, hang or run out of room, and a service that is told to stop."""

import os
import resource
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import kernelgen
from support.services import Service, alive, eventually, matmul


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("workers"), max_queue=1) as service:
        yield service


def stall(service):
    """Stop the one worker, once it is ready."""
    assert service.post(matmul()).status_code == 201
    [worker] = service.workers()
    os.kill(worker, signal.SIGSTOP)
    return worker


def submit(pool, service, pending):
    future = pool.submit(service.post, matmul())
    eventually(lambda: service.metric("builds_pending") == pending)
    return future


def test_hits_are_served_and_misses_refused_while_builds_are_stuck(service):
    service.post(matmul(3))
    worker = stall(service)
    with ThreadPoolExecutor() as pool:
        waiting = [submit(pool, service, 1), submit(pool, service, 2)]
        refused, hit = service.post(matmul()), service.post(matmul(3))
        os.kill(worker, signal.SIGCONT)
    assert (refused.status_code, refused.headers["Retry-After"], hit.status_code) == (429, "1", 200)
    assert [future.result().status_code for future in waiting] == [201, 201]


def test_a_build_outlives_its_worker_and_its_time_leaves_out_the_next_ones_start(service):
    old, before = stall(service), service.metric("build_seconds_sum")
    with ThreadPoolExecutor() as pool:
        build = submit(pool, service, 1)
        os.kill(service.fork_server(), signal.SIGSTOP)
        os.kill(old, signal.SIGKILL)
        time.sleep(0.2)
        resumed = time.monotonic()
        os.kill(service.fork_server(), signal.SIGCONT)
        assert build.result().status_code == 201
    assert 0 < service.metric("build_seconds_sum") - before < time.monotonic() - resumed


def test_a_build_outlives_the_fork_server_and_its_workers_go_with_that(service):
    worker = stall(service)
    with ThreadPoolExecutor() as pool:
        build = submit(pool, service, 1)
        os.kill(service.fork_server(), signal.SIGKILL)
        assert build.result().status_code == 201
    assert not alive(worker)


def test_a_build_outlives_its_caller(service):
    worker, config = stall(service), matmul()
    with pytest.raises(httpx.ReadTimeout):
        service.http.post("/v1/kernels", json={"config": config, "target": "sse41"}, timeout=0.1)
    eventually(lambda: service.metric("builds_pending") == 1)
    os.kill(worker, signal.SIGCONT)
    assert service.post(config).status_code == 200


def test_workers_have_a_memory_limit(service):
    service.post(matmul())
    assert resource.prlimit(service.workers()[0], resource.RLIMIT_AS) == (4 << 30, 4 << 30)


def test_a_slow_start_is_borne_and_a_hung_worker_is_killed_and_replaced(tmp_path):
    with Service(tmp_path, build_seconds=1) as service, ThreadPoolExecutor() as pool:
        assert service.http.get("/healthz").is_success
        [worker], config = service.workers(), matmul()
        os.kill(service.fork_server(), signal.SIGSTOP)
        os.kill(worker, signal.SIGKILL)
        first = submit(pool, service, 1)
        time.sleep(1.1)
        assert not first.done()
        os.kill(service.fork_server(), signal.SIGCONT)
        eventually(lambda: first.result().is_success or service.post(matmul(3)).is_success)
        [worker] = service.workers()
        os.kill(worker, signal.SIGSTOP)
        refused = service.post(config)
        assert (refused.status_code, refused.json()["detail"][0]["type"]) == (503, "build_timeout")
        assert not alive(worker)
        eventually(lambda: service.post(config).is_success)


def test_too_little_memory_is_a_refusal(tmp_path):
    with Service(tmp_path, build_memory="40MB") as service:
        refused = service.post(matmul())
        assert (refused.status_code, refused.json()["detail"][0]["type"]) == (503, "build_crashed")
        assert service.http.get("/healthz").status_code == 200


def test_a_compiler_that_fails_aborts_or_changes(tmp_path):
    copy = shutil.copytree(Path(kernelgen.__file__).parent, tmp_path / "path" / "kernelgen")
    with (copy / "building" / "compiler.py").open("a") as source:
        source.write(
            "\ndef build(recipe, build=build):\n"
            "    if recipe.config.k == 2:\n"
            "        import os; os.write(2, b'LLVM ERROR: Cannot select'); os.abort()\n"
            "    return 1 / 0 if recipe.config.k == 1 else build(recipe)\n"
        )
    with (copy / "schedules" / "__init__.py").open("a") as source:
        source.write("\ndef candidates(c, t, real=candidates): return [][0] if c.k == 4 else real(c, t)\n")
    with Service(tmp_path, env={"PYTHONPATH": copy.parent}) as service:
        failed, aborted = service.post(matmul(1)), service.post(matmul(2))
        assert (failed.status_code, aborted.status_code) == (422, 503)
        assert failed.json()["detail"][0]["msg"] == "the compiler failed: ZeroDivisionError: division by zero"
        assert "Cannot select" in aborted.text
        assert "Traceback" in service.events("compiler failed")[0]["trace"]
        assert service.post(matmul(4)).json()["detail"][0]["type"] == "build_failed"

        (copy / "upgrade.py").touch()
        assert service.post(matmul(5)).status_code == 201  # by a new worker, with the compiler that was loaded
        os.kill(service.fork_server(), signal.SIGKILL)  # the next would put another compiler's code under these keys
        assert service.post(matmul(3)).json()["detail"][0]["type"] == "compiler_changed"
        assert service.http.get("/healthz").status_code == 503


def test_shutdown_finishes_requests_and_leaves_no_worker(tmp_path):
    with Service(tmp_path) as service, ThreadPoolExecutor() as pool:
        worker = stall(service)
        build = submit(pool, service, 1)
        service.process.terminate()

        def closed():
            try:
                httpx.get(f"{service.url}/healthz", trust_env=False, timeout=1)
            except httpx.TransportError as error:
                return isinstance(error, httpx.ConnectError)

        eventually(closed)
        os.kill(worker, signal.SIGCONT)
        assert build.result().status_code == 201
        assert service.process.wait(30) == 0
        assert not alive(worker)
        assert service.events("stopped")
