"""Only code that is signed for the client's own request runs: from the network, the cache or a bundle."""

import base64
import contextlib

import httpx
import pytest

from kernelgen_client import Client, ServiceError, TrustError, __version__, host
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.bundle import write_bundle
from kernelgen_client.fetching.cache import AnswerCache
from kernelgen_client.fetching.protocol import Request, sha256
from support.services import Proxy, assert_multiplies, isolated, matmul, shared  # noqa: F401

CONFIG = matmul(3)
REQUEST = Request(CONFIG, "sse41", host.cpu_model())
STRANGER = base64.b64encode(bytes(range(32))).decode()


def fetch(request):
    return Client(shared().url).service.fetch(request)


def forged(kind):
    if kind == "config":
        return fetch(REQUEST._replace(config=matmul(4)))
    if kind == "target":
        return fetch(REQUEST._replace(target="avx"))
    answer = fetch(REQUEST)
    changes = {"code": {"artifact": answer.artifact[:-1] + b"\xcc"}, "unsigned": {"signature": None}}
    return answer._replace(**changes.get(kind, {"signature": "not base64"}))


FORGERIES = pytest.mark.parametrize("kind", ["config", "target", "code", "unsigned", "signature"])


def test_any_of_several_keys_will_do(monkeypatch):
    service = shared()
    assert_multiplies(Client(service.url, public_key=[STRANGER, service.public_key]).kernel(CONFIG))
    monkeypatch.setenv("KERNELGEN_PUBLIC_KEY", f"{STRANGER}, {service.public_key}\n")
    assert_multiplies(Client(service.url, offline=True).kernel(CONFIG))
    for offline in (False, True):
        with pytest.raises(TrustError, match="not signed for this request"):
            Client(service.url, public_key=STRANGER, offline=offline).kernel(CONFIG)


@pytest.mark.parametrize("key", ["", [], "abc", STRANGER[4:], "é" * 44, [None]])
def test_a_malformed_key_never_means_no_key(key):
    with pytest.raises(TrustError, match="public_key"):
        Client(public_key=key)


@FORGERIES
def test_forgeries_from_the_network(kind, tmp_path):
    answer = forged(kind)
    headers = {
        "Kernelgen-Version": __version__,
        "Kernelgen-Digest": sha256(answer.artifact),
        "Kernelgen-Signature": answer.signature or "",
    }
    with Proxy(shared()) as proxy:
        proxy.script.append(lambda _: httpx.Response(200, headers=headers, content=answer.artifact))
        with pytest.raises(TrustError, match="not signed"):
            Client(proxy.url, public_key=shared().public_key).artifact(CONFIG, "sse41")
    assert not (tmp_path / "cache").exists()


@FORGERIES
def test_forgeries_in_the_cache_are_refused_and_replaced(kind, tmp_path):
    url, key = shared().url, shared().public_key
    AnswerCache(str(tmp_path / "cache"), url).put(REQUEST, forged(kind))
    with pytest.raises(TrustError, match="not signed"):
        Client(url, public_key=key, offline=True).artifact(CONFIG, "sse41")
    for offline in (False, True):
        assert (
            Client(url, public_key=key, offline=offline).artifact(CONFIG, "sse41").encode() == fetch(REQUEST).artifact
        )


@FORGERIES
def test_forgeries_in_a_bundle(kind, tmp_path):
    write_bundle(tmp_path / "bundle", [(REQUEST, forged(kind))])
    with pytest.raises(TrustError, match="not signed"):
        Client(shared().url, bundle=tmp_path / "bundle", public_key=shared().public_key).artifact(CONFIG, "sse41")


@pytest.mark.parametrize("damage", ["flipped", "swapped", "empty", "writable by others"])
def test_without_a_key_a_damaged_entry_is_still_refused_and_replaced(damage, tmp_path):
    online, offline = Client(shared().url), Client(shared().url, offline=True)
    good, folder = online.artifact(CONFIG, "sse41"), tmp_path / "cache" / "client"
    [path] = folder.glob("?" * 64)
    assert (folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    online.artifact(matmul(4), "sse41")
    [other], entry = set(folder.glob("?" * 64)) - {path}, path.read_bytes()
    contents = {"flipped": entry[:-1] + bytes([entry[-1] ^ 1]), "swapped": other.read_bytes(), "empty": b""}
    path.write_bytes(contents.get(damage, entry))
    path.chmod(0o600 if damage in contents else 0o666)
    with pytest.raises(TrustError, match=path.name):
        offline.artifact(CONFIG, "sse41")
    assert online.artifact(CONFIG, "sse41") == offline.artifact(CONFIG, "sse41") == good


def test_without_a_key_only_safe_routes_are_accepted():
    """Making a client connects to nothing."""
    for url in ("http://kernels.invalid", "http://localhost.invalid", "http://127.0.0.1.invalid", "http://192.0.2.1"):
        with pytest.raises(TrustError, match="public_key"):
            Client(url, offline=True)
        assert Client(url, public_key=STRANGER, offline=True).url == url
    for url in ("https://kernels.invalid", "http://localhost:1", "http://127.0.0.2", "http://[::1]:1"):
        assert Client(url, offline=True).url == url


def test_loopback_never_goes_through_a_proxy(monkeypatch):
    with Proxy(shared()) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", "")
        proxy.down = True
        assert_multiplies(Client(shared().url).kernel(CONFIG))
        assert not proxy.requests


def test_a_key_rules_out_the_embedded_service():
    with pytest.raises(TrustError, match="embedded service does not sign"):
        Client(public_key=STRANGER).kernel(CONFIG)


def test_every_damaged_byte_of_a_bundle_is_caught_or_harmless(tmp_path):
    path, answer = tmp_path / "bundle", fetch(REQUEST)
    write_bundle(path, [(REQUEST, answer)])
    whole = path.read_bytes()
    for at in [*range(120), *range(120, len(whole), 50), *range(len(whole) - 160, len(whole))]:
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :]):
            path.write_bytes(content)
            with contextlib.suppress(TrustError, ServiceError):
                client = Client(shared().url, bundle=path, offline=True)
                assert client.artifact(CONFIG, "sse41").encode() == answer.artifact
    with pytest.raises(ServiceError, match="cannot read the bundle"):
        Client(bundle=tmp_path / "missing")


def test_artifacts_are_whole_and_of_this_version():
    artifact = Artifact({"name": "é\n"}, b"\x00\xc3")
    data = artifact.encode()
    assert Artifact.decode(data) == artifact
    for damaged, cause in (
        (data[:-1], "bytes"),
        (data + b"0", "bytes"),
        (b"", "not a"),
        (data[:4] + b"\2" + data[5:], "format 2"),
    ):
        with pytest.raises(ValueError, match=cause):
            Artifact.decode(damaged)
