"""The HTTP contract, against a real server."""

import base64
import hashlib
import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from kernelgen.hardware.targets import TARGETS
from kernelgen_client.fetching.artifact import Artifact
from support.services import ARTIFACT, eventually, matmul, shared


@pytest.fixture(scope="module")
def service():
    return shared()


@pytest.fixture(scope="module")
def key(service):
    return service.post(matmul(3), "avx2").json()["key"]


def problem(response, status):
    assert response.status_code == status, response.text
    first = response.json()["detail"][0]
    assert first.keys() == {"loc", "msg", "type"}
    return first


def test_a_kernel_is_built_once_however_it_is_spelled(service):
    config = matmul()
    first = service.post(config)
    again = service.post({**config, "op": "MatMul", "m": 2.0, "src": "float32", "post_ops": []}, "SSE41")
    assert (first.status_code, first.json()["cached"], again.status_code) == (201, False, 200)
    assert again.json() == first.json() | {"cached": True}
    assert service.http.get(first.headers["Location"]).json() | {"cached": False} == first.json()
    assert service.post(config, "neon").json()["key"] != first.json()["key"]


def test_simultaneous_equal_requests_build_once(service):
    config, before = matmul(), service.builds()
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda _: service.post(config, headers=ARTIFACT), range(12)))
    assert sorted(answer.status_code for answer in answers) == [200] * 11 + [201]
    assert len({answer.content for answer in answers}) == 1
    assert service.builds() == before + 1


def test_the_artifact_is_immutable(service, key):
    got = service.http.get(f"/v1/kernels/{key}/artifact")
    manifest, image = Artifact.decode(got.content)
    assert (manifest["key"], manifest["code_size"]) == (key, len(image))
    assert got.content == service.post(matmul(3), "avx2", ARTIFACT).content
    assert "immutable" in got.headers["Cache-Control"]
    for tag, status in ((got.headers["ETag"], 304), (f'"x", W/{got.headers["ETag"]}', 304), ('"x"', 200)):
        assert service.http.get(got.url, headers={"If-None-Match": tag}).status_code == status


def test_the_signature_is_as_documented(service):
    request = {"target": "sse41", "config": matmul(3), "cpu": "Ünicode"}
    answer = service.http.post("/v1/kernels", content=json.dumps(request, indent=2), headers=ARTIFACT)
    compact = json.dumps(request, sort_keys=True, separators=(",", ":")).encode()
    digests = [hashlib.sha256(data).hexdigest() for data in (compact, answer.content)]
    assert answer.headers["Kernelgen-Digest"] == digests[1]
    public_key = base64.b64decode(service.http.get("/v1/public-key").json()["public_key"])
    Ed25519PublicKey.from_public_bytes(public_key).verify(
        base64.b64decode(answer.headers["Kernelgen-Signature"]), "\n".join(["kernelgen-answer-1", *digests]).encode()
    )


@pytest.mark.parametrize(
    ("form", "mark"), [("object", b"\x7fELF"), ("header", b"#include"), ("asm", b"vfmadd"), ("ir", b"define ")]
)
def test_forms_take_a_prefix(service, key, form, mark):
    content = service.http.get(f"/v1/kernels/{key}/{form}", params={"prefix": "tiny"}).content
    assert mark in content
    assert b"tiny_call" in content


def test_a_prefix_must_be_a_c_name(service, key):
    for prefix in ("a b", "1a", "", "a\n"):
        refusal = problem(service.http.get(f"/v1/kernels/{key}/header", params={"prefix": prefix}), 422)
        assert refusal["loc"] == ["query", "prefix"]


def test_a_gpu_kernel_has_ptx_but_no_object(service):
    path = f"/v1/kernels/{service.post(matmul(3), 'sm_80').json()['key']}"
    assert ".target sm_80" in service.http.get(f"{path}/asm").text
    for form in ("object", "header"):
        refusal = problem(service.http.get(f"{path}/{form}"), 422)
        assert refusal["loc"] == ["path", "key"]
        assert f"has no {form}" in refusal["msg"]


def test_targets_health_and_docs(service):
    assert [target["name"] for target in service.http.get("/v1/targets").json()["targets"]] == list(TARGETS)
    assert service.http.get("/healthz").json() == {"status": "ok"}
    assert "openapi.json" in service.http.get("/docs").text


def test_hits_and_misses_are_counted_and_listed(service):
    config, before = matmul(), service.http.get("/v1/kernels").json()
    keys = [service.post(config).json()["key"] for _ in range(3)]
    after = service.http.get("/v1/kernels", params={"limit": 1}).json()
    assert [after[name] - before[name] for name in ("hits", "misses", "count")] == [2, 1, 1]
    assert [kernel["key"] for kernel in after["kernels"]] == keys[:1]
    assert service.metric("requests_total", route="/v1/kernels", status="201") >= 1


def test_the_list_is_searched_and_paged(service):
    keys = [service.post(matmul() | {"n": 4321}, target).json()["key"] for target in ("neon", "sse41", "neon")]

    def listed(**query):
        answer = service.http.get("/v1/kernels", params=query).json()
        return [keys.index(kernel["key"]) for kernel in answer["kernels"]], answer["matches"]

    assert listed(search="n=4321") == ([2, 1, 0], 3)
    assert listed(search="n=4321", offset=1, limit=1) == ([1], 3)
    assert listed(search=" NEON  matmul n=4321") == ([2, 0], 2)
    assert listed(search=keys[1][:12]) == ([1], 1)
    assert listed(offset=10**30)[0] == []


@pytest.mark.parametrize("path", ["0" * 64, "0" * 64 + "/artifact", "x/asm", "x/y", "%00", "%ff/ir"])
def test_unknown_keys(service, path):
    assert problem(service.http.get(f"/v1/kernels/{path}"), 404)["type"] == "not_found"


@pytest.mark.parametrize(
    ("body", "loc", "said"),
    [
        ({"config": matmul(3)}, ["target"], "required"),
        ({"config": matmul(3), "target": "avx3"}, ["target"], "avx2"),
        ({"config": matmul(3), "target": "avx2", "tagret": 1}, ["tagret"], "did you mean 'target'"),
        (matmul(3), ["op"], "valid: config, target"),
        ({"config": matmul(3) | {"bais": "f32"}, "target": "avx2"}, ["config", "bais"], "bias"),
        ({"config": matmul(-1), "target": "avx2"}, ["config", "k"], "0"),
        ({"config": matmul(10**30), "target": "avx2"}, ["config", "k"], ""),
        ({"config": matmul(3), "target": "avx2", "schedule": {"x": 1}}, ["schedule"], "candidate"),
        ([], [], "expected an object"),
        (b"", [], "JSON"),
        (b'{"config": {"op": "matmul",}}', [], "line 1"),
        (b"\xff\xfe\xfd", [], "JSON"),
        (b'{"target": "avx2", "target": "neon"}', [], "repeated"),
        (b'{"target": "\\ud800"}', [], "surrogate"),
        (b"1" * 5000, [], "JSON"),
        (b"[" * 9 + b"]" * 9, [], "nested"),
        (b"[" * 900 + b"]" * 900, [], "nested"),
        (b"[" * 60000, [], "nested"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_name_the_field_and_the_cause(service, body, loc, said):
    content = body if isinstance(body, bytes) else json.dumps(body)
    refusal = problem(service.http.post("/v1/kernels", content=content), 422)
    assert refusal["loc"] == ["body", *loc]
    assert said in refusal["msg"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it(service, key, encoding):
    text = json.dumps({"config": matmul(3), "target": "avx2"}, indent=1).replace("\n", "\r\n")
    assert service.http.post("/v1/kernels", content=text.encode(encoding)).json()["key"] == key


def test_a_large_body_is_refused_unread(service):
    chunked = (b" " * 4096 for _ in range(17))
    assert problem(service.http.post("/v1/kernels", content=chunked), 413)["type"] == "too_large"
    with socket.create_connection(("127.0.0.1", service.http.base_url.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/kernels HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(("kibibytes", "status"), [(60, b"200"), (65, b"400")])
def test_the_limit_on_headers(service, kibibytes, status):
    with socket.create_connection(("127.0.0.1", service.http.base_url.port), timeout=30) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\nPadding: " + b"x" * (kibibytes << 10))
        if not select.select([connection], [], [], 0.1 if status == b"200" else 30)[0]:
            connection.sendall(b"\r\n\r\n")
        assert connection.recv(100).split()[1] == status


def test_logs_are_json_and_keep_text_as_text(service):
    service.post(matmul())
    service.http.get("/nowhere%0A%7B%22event%22%3A%22forged%22%7D")
    eventually(lambda: any(event["path"].startswith("/nowhere\n") for event in service.events("request")))
    assert not service.events("forged")
    assert {"key", "op", "target", "seconds", "time", "level"} <= service.events("built")[-1].keys()
