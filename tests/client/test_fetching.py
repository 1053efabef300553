"""The client against a service that is slow, wrong or gone."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import ml_dtypes
import numpy as np
import pytest

from kernelgen_client import Client, ConfigError, LoadError, ServiceError, TrustError, host, host_targets
from kernelgen_client.fetching import deadline, transport
from kernelgen_client.fetching.bundle import write_bundle
from kernelgen_client.fetching.cache import AnswerCache
from kernelgen_client.fetching.protocol import Answer, Request
from kernelgen_client.loading import runtime
from support import needs
from support.services import Proxy, assert_multiplies, isolated, matmul, python, shared, unprivileged  # noqa: F401

CONFIG = matmul(3)


@pytest.fixture
def proxy():
    with Proxy(shared()) as proxy:
        yield proxy


@pytest.fixture
def pauses(monkeypatch):
    """Retries do not really wait."""
    pauses = []
    monkeypatch.setattr(transport.time, "sleep", pauses.append)
    return pauses


def refuse(status, **headers):
    return lambda _: httpx.Response(status, headers={name.replace("_", "-"): value for name, value in headers.items()})


def expire(answer):
    answer.headers["Cache-Control"] = "max-age=0"
    return answer


def test_a_cached_kernel_needs_no_service(proxy):
    kernel = Client(proxy.url).kernel(CONFIG)
    assert kernel.target == host_targets()[0]
    assert proxy.requests[0] == {"config": CONFIG, "target": kernel.target, "cpu": host.cpu_model()}
    proxy.requests.clear()
    assert_multiplies(Client(proxy.url + "/").kernel(dict(reversed(CONFIG.items()))))
    assert not proxy.requests


def test_a_warm_process_imports_next_to_nothing(tmp_path):
    Client(shared().url).kernel(CONFIG)
    (tmp_path / "cache" / "client").chmod(0o500)
    code = f"""if True:
        import sys, numpy as np
        from kernelgen_client import Client
        print(Client().kernel({CONFIG})(np.ones((2, 3), "f4"), np.ones((3, 4), "f4")).sum(), *sys.modules)
    """
    result = python(code, prefix=unprivileged(), KERNELGEN_URL=shared().url, KERNELGEN_CACHE_DIR=tmp_path / "cache")
    total, *modules = result.split()
    heavy = {"httpx", "ssl", "cryptography", "diskcache", "pydantic", "ml_dtypes", "llvmlite", "kernelgen", "tqdm"}
    assert (total, heavy & set(modules)) == ("24.0", set())


def test_a_client_that_outlives_its_modules_leaves_quietly(tmp_path):
    code = f"""if True:
        import os, kernelgen_client
        os.keep = kernelgen_client.Client()
        print(os.keep.artifact({CONFIG}, "sse41").manifest["target"])
    """
    assert python(code, KERNELGEN_URL=shared().url, KERNELGEN_CACHE_DIR=tmp_path) == "sse41"


def test_configs_as_python_programs_hold_them():
    client = Client(shared().url)
    key = client.kernel(CONFIG).key
    for config in (
        "\ufeff" + json.dumps(CONFIG),
        json.dumps(CONFIG).encode("utf-16"),
        CONFIG | {"k": np.int64(3), "src": np.float32, "dst": np.dtype("f4"), "post_ops": ()},
    ):
        assert client.kernel(config, host_targets()[0].upper()).key == key
    assert json.loads(Request({"src": ml_dtypes.bfloat16}, "avx2").body())["config"] == {"src": "bfloat16"}


@pytest.mark.parametrize(
    ("config", "target", "message"),
    [
        (CONFIG | {"post_ops": [{"op": "rleu"}]}, None, r"^post_ops\[0\]\.op: .*relu"),
        (CONFIG | {"k": {1, 2}}, None, "set has no JSON form"),
        (CONFIG | {"k": float("nan")}, None, "^k: "),
        (CONFIG | {"note": "x" * 70000}, None, "more than 65536 bytes"),
        ("matmul", None, "not valid JSON"),
        (None, None, "^config: "),
        (CONFIG, "avx3", "^target: unknown target"),
        (CONFIG, 2, "^target: "),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_configs(config, target, message):
    with pytest.raises(ConfigError, match=message):
        Client(shared().url).kernel(config, target)


def test_a_foreign_target_is_fetched_but_not_loaded():
    client, foreign = Client(shared().url), "neon" if host.base_target() == "sse41" else "sse41"
    assert client.artifact(CONFIG, foreign).manifest["target"] == foreign
    with pytest.raises(LoadError, match=foreign):
        client.kernel(CONFIG, foreign)


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://", "http://[", "http://a:b@localhost"])
def test_bad_urls(url):
    with pytest.raises(ServiceError, match="URL"):
        Client(url)


def test_retries_back_off_and_honour_retry_after(proxy, pauses):
    proxy.script += [refuse(502), refuse(503), *[refuse(429, Retry_After="7")] * transport.ATTEMPTS]
    Client(proxy.url).artifact(CONFIG, "sse41")
    assert 0 < pauses[0] <= pauses[1] < 7 < pauses[2]


def test_retries_end(proxy, pauses):
    proxy.script += [refuse(503)] * transport.ATTEMPTS + [refuse(429, Retry_After="9999"), refuse(500), refuse(302)]
    for status in (503, 429, 500, 302):
        with pytest.raises(ServiceError, match=f"answered {status}"):
            Client(proxy.url).artifact(CONFIG, "sse41")
    assert len(pauses) == transport.ATTEMPTS - 1


def test_a_cut_off_or_garbled_download_is_fetched_again(proxy, pauses):
    def cut_off(answer):
        return httpx.Response(200, headers=answer.headers, content=answer.content[:500])

    def garbled(answer):
        return httpx.Response(
            200, headers=answer.headers, content=answer.content[:-1] + bytes([answer.content[-1] ^ 1])
        )

    proxy.script += [garbled] * transport.ATTEMPTS + [cut_off, garbled]
    with pytest.raises(TrustError, match="digest"):
        Client(proxy.url).kernel(CONFIG)
    assert_multiplies(Client(proxy.url).kernel(CONFIG))
    assert not proxy.script


def test_an_expired_answer_is_renewed_or_else_used(proxy):
    proxy.script += [expire, expire]
    first = Client(proxy.url).artifact(CONFIG, "sse41")
    assert (Client(proxy.url).artifact(CONFIG, "sse41"), len(proxy.requests)) == (first, 2)
    assert (Client(proxy.url, offline=True).artifact(CONFIG, "sse41"), len(proxy.requests)) == (first, 2)
    proxy.down, client = True, Client(proxy.url)
    assert [client.artifact(CONFIG, "sse41") for _ in range(3)] == [first] * 3
    assert len(proxy.requests) == 3  # one try, and none for a while after it


@pytest.mark.parametrize("drip_from", [0, 1000], ids=["headers", "body"])
def test_the_timeouts_are_deadlines(proxy, drip_from, monkeypatch):
    monkeypatch.setattr(transport, "REFRESH_TIMEOUT", 0.1)
    proxy.script.append(expire)
    first = Client(proxy.url).artifact(CONFIG, "sse41")
    shared().post(matmul(4))
    proxy.drip_from, start = drip_from, time.monotonic()
    assert Client(proxy.url).artifact(CONFIG, "sse41") == first
    with pytest.raises(ServiceError, match="timed out"):
        Client(proxy.url, timeout=0.1).artifact(matmul(4), "sse41")
    assert time.monotonic() - start < Proxy.DRIP_SECONDS


def test_each_request_on_a_connection_has_its_own_deadline():
    client = Client(shared().url)
    client.artifact(CONFIG, "sse41")
    with pytest.raises(httpx.TimeoutException):
        deadline.request_by(time.monotonic(), client.service._connection(), "GET", "/healthz")
    assert client.service.public_key() == shared().public_key


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NO_PROXY", "[::1]:x"),
        ("no_proxy", "::1/128,http://localhost:port"),
        ("ALL_PROXY", "socks4://127.0.0.1"),
        ("https_proxy", "127.0.0.1:port"),
        ("SSL_CERT_FILE", "missing.pem"),
        ("SSL_CERT_FILE", __file__),
        ("SSLKEYLOGFILE", "missing/keys"),
    ],
    ids=lambda value: value[-15:],
)
def test_an_unusable_variable_is_named(proxy, name, value, monkeypatch):
    for other in [other for other in os.environ if other.upper().endswith("_PROXY")]:
        monkeypatch.delenv(other)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv(name, value)
    with pytest.raises(ServiceError, match=f": {name} is unusable: "):
        Client(proxy.url.replace("http", "https")).artifact(CONFIG, "sse41")


def test_a_miss_names_what_the_bundle_has(tmp_path):
    service, path = Client(shared().url).service, tmp_path / "bundle"
    requests = [Request(CONFIG, "neon"), Request(CONFIG, "avx2"), Request(runtime.CONFIG, "sse41")]
    write_bundle(path, [(request, service.fetch(request)) for request in requests])
    with pytest.raises(ServiceError, match=r"has this config only for avx2, neon$"):
        Client(bundle=path, offline=True).artifact(CONFIG, "sse41")
    with pytest.raises(TrustError, match=r"only other configs, or other spellings, for avx2, neon$"):
        Client(bundle=path, public_key=shared().public_key).artifact(matmul(4), "avx2")


def test_a_cache_from_another_cpu_model_serves_until_the_service_can_be_asked(proxy, monkeypatch):
    first = Client(proxy.url, public_key=shared().public_key).artifact(CONFIG, "sse41")
    monkeypatch.setattr(host, "cpu_model", lambda: "another")
    assert Client(proxy.url, public_key=shared().public_key, offline=True).artifact(CONFIG, "sse41") == first
    Client(proxy.url).artifact(CONFIG, "sse41")
    assert proxy.requests[-1]["cpu"] == "another"


def test_misses_offline_and_with_the_service_down(proxy, pauses):
    Client(shared().url).artifact(CONFIG, "sse41")  # another service's answer is not this one's
    with pytest.raises(ServiceError, match="offline"):
        Client(proxy.url, offline=True).artifact(CONFIG, "sse41")
    assert not proxy.requests
    proxy.down = True
    with pytest.raises(ServiceError, match=f"no answer from the service at {proxy.url}"):
        Client(proxy.url).artifact(CONFIG, "sse41")


def test_a_failure_without_a_message_is_named(monkeypatch, pauses):
    def fail(*_, **__):
        raise httpx.ReadError("")

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", fail)
    with pytest.raises(ServiceError, match=r": ReadError$"):
        Client("http://127.0.0.1:1").artifact(CONFIG, "sse41")


def test_a_cache_that_cannot_be_written_costs_only_the_entry(tmp_path):
    (tmp_path / "file").touch()
    assert_multiplies(Client(shared().url, cache_dir=tmp_path / "file").kernel(CONFIG))


def test_the_cache_evicts_the_least_recently_used(tmp_path):
    cache, requests = AnswerCache(str(tmp_path), limit=50_000), [Request(index, "avx2") for index in range(30)]
    for request in requests:
        cache.put(request, Answer(bytes(9_000), None, None))
        for path, _ in cache.entries():  # file times are coarser than this loop
            os.utime(path, (os.stat(path).st_mtime - 1,) * 2)
        assert cache.get(requests[0])
        assert sum(size for _, size in cache.entries()) <= 50_000
    assert [request.config for request in requests if cache.get(request)] == [0, 26, 27, 28, 29]


def test_a_full_cache_is_seldom_measured_even_by_new_clients(tmp_path, monkeypatch):
    limit, scans, entries = 200_000, [], AnswerCache.entries
    monkeypatch.setattr(AnswerCache, "entries", lambda cache: scans.append(cache) or entries(cache))
    for index in range(300):
        AnswerCache(str(tmp_path), limit=limit).put(Request(index, "avx2"), Answer(bytes(900), None, None))
    assert len(scans) < 15
    assert 0.9 * limit < sum(size for _, size in AnswerCache(str(tmp_path)).entries()) <= limit


def test_one_client_in_many_threads():
    client, configs = Client(shared().url), [matmul(), matmul()] * 8
    with ThreadPoolExecutor(8) as pool:
        for config, kernel in zip(configs, pool.map(client.kernel, configs), strict=True):
            assert kernel.manifest["config"]["k"] == config["k"]
            assert_multiplies(kernel)


def test_a_host_that_forbids_making_writable_pages_executable(tmp_path):
    code = f"""if True:
        import ctypes, sys
        set_mdwe, refuse_exec_gain = 65, 1  # what systemd's MemoryDenyWriteExecute sets
        if ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (set_mdwe, refuse_exec_gain, 0, 0, 0))):
            sys.exit(print("unknown to this kernel"))
        import numpy as np
        from kernelgen_client import Client
        print(Client().kernel({CONFIG})(np.ones((2, 3), "f4"), np.ones((3, 4), "f4")).sum())
        print("/memfd:kernelgen" in open("/proc/self/maps").read())
    """
    result = python(code, KERNELGEN_URL=shared().url, KERNELGEN_CACHE_DIR=tmp_path)
    if "unknown" in result:
        needs.missing("PR_SET_MDWE needs Linux 6.3")
    assert result.split() == ["24.0", "True"]
