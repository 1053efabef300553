"""Tokens, the signing key, TLS and the settings that govern them."""

import base64
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.requests import Request

from kernelgen_client import Client, ServiceError
from kernelgen_service.access import Access
from kernelgen_service.settings import Settings
from kernelgen_service.signing import Signer
from support import needs
from support.services import Service, assert_multiplies, environment, isolated, matmul, python, shared  # noqa: F401

REPORT = {"config": matmul(3), "target": "sse41", "cpu": "any", "schedule": None}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    env = {"KERNELGEN_TOKENS": "old-secret, new-secret", "KERNELGEN_WRITE_TOKENS": "pen-secret"}
    with Service(tmp_path_factory.mktemp("guarded"), env=env, log_level="debug") as service:
        yield service


def test_kernel_routes_need_a_token(guarded):
    key = guarded.post(matmul(3), headers=bearer("old-secret")).json()["key"]
    paths = ["/v1/kernels", *(f"/v1/kernels/{key}{form}" for form in ("", "/artifact", "/header"))]
    for headers in ({}, bearer("wrong"), bearer("old-secre"), {"Authorization": "Basic old-secret"}):
        refusals = [guarded.http.get(path, headers=headers) for path in paths]
        refusals += [guarded.http.post(path, headers=headers) for path in ("/v1/tuning", "/v1/tuning/candidates")]
        for refusal in (*refusals, guarded.post(matmul(3), headers=headers)):
            assert (refusal.status_code, refusal.headers["WWW-Authenticate"]) == (401, "Bearer")
    for token in ("new-secret", "pen-secret"):
        assert {guarded.http.get(path, headers=bearer(token)).status_code for path in paths} == {200}
    for path in ("/healthz", "/metrics", "/v1/targets", "/v1/public-key", "/"):
        assert guarded.http.get(path).status_code == 200
    assert "secret" not in "".join(guarded.lines)


def test_the_client_sends_its_token(guarded, monkeypatch):
    with pytest.raises(ServiceError, match=r"401.*token"):
        Client(guarded.url).kernel(matmul(3))
    monkeypatch.setenv("KERNELGEN_TOKEN", "new-secret\n")
    assert_multiplies(Client(guarded.url).kernel(matmul(3)))


def test_a_report_needs_write_access(guarded):
    assert guarded.http.post("/v1/tuning", json=REPORT, headers=bearer("old-secret")).status_code == 401
    assert guarded.http.post("/v1/tuning", json=REPORT, headers=bearer("pen-secret")).status_code == 200
    with pytest.raises(ServiceError, match="write access"):
        Client(guarded.url, token="old-secret").tune(matmul(3))


def test_a_foreign_web_page_cannot_report_to_an_open_service():
    post = shared().http.post
    assert post("/v1/tuning", json=REPORT, headers={"Origin": "https://example.invalid"}).status_code == 401
    assert post("/v1/tuning", json=REPORT, headers={"Origin": shared().url}).status_code == 200


def test_off_loopback_tokens_are_required_unless_waived_by_name():
    with pytest.raises(ValueError, match="allow-anonymous"):
        Settings(host="0.0.0.0")
    access, anonymous = Access(Settings(host="0.0.0.0", allow_anonymous=True)), Request({"type": "http", "headers": []})
    access.require_read(anonymous)
    assert not access.may_write(anonymous)


def test_the_key_is_made_once_and_kept_private(tmp_path):
    settings = Settings()
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: Signer.load(settings).public_key, range(8)))) == 1
    assert list(settings.key_file.parent.iterdir()) == [tmp_path / "config/kernelgen/signing.key"]
    assert settings.key_file.stat().st_mode & 0o777 == 0o600
    settings.key_file.chmod(0o644)
    with pytest.raises(ValueError, match="chmod 600"):
        Signer.load(settings)


def test_a_given_key(monkeypatch):
    """The first test vector of RFC 8032."""
    secret = bytes.fromhex("9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60")
    monkeypatch.setenv("KERNELGEN_SIGNING_KEY", base64.b64encode(secret).decode())
    assert base64.b64decode(Signer.load(Settings()).public_key).hex().startswith("d75a980182b10ab7d54bfed3c964073a")
    assert not Settings().key_file.exists()


def test_a_damaged_key_is_never_replaced(tmp_path):
    path = tmp_path / "key"
    path.touch(0o600)
    path.write_text("-----BEGIN PRIVATE KEY-----\nMC4C")
    with pytest.raises(ValueError, match="not an Ed25519 private key"):
        Signer.load(Settings(key_file=path))
    assert path.read_text().endswith("MC4C")


def test_https(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = [needs.program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-out", cert, "-keyout", key]
    subprocess.run([*make, *subject], check=True, capture_output=True)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Service(tmp_path, tls_cert=cert, tls_key=key) as service:
        with pytest.raises(ServiceError, match="CERTIFICATE_VERIFY_FAILED"):
            Client(service.url, timeout=5).kernel(matmul(3))
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert_multiplies(Client(service.url).kernel(matmul(3)))
        probe = "from kernelgen_service.probe import main; print(main())"
        assert python(probe, KERNELGEN_PORT=service.url.rpartition(":")[2], KERNELGEN_TLS_CERT=cert) == "0"
