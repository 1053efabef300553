"""A client and a service of different versions say which of them to upgrade, and REST users need name no version."""

import json
import zipfile

import pytest

from kernelgen_client import Client, ServiceError, TrustError, __version__, host
from kernelgen_client.fetching import transport
from kernelgen_client.version import mismatch
from kernelgen_service.cli import main
from release import frozen
from support.compiled import compiled
from support.graphs import Net
from support.services import ARTIFACT, Proxy, Service, isolated, matmul, python, shared  # noqa: F401

CONFIG = matmul(3)


@pytest.fixture(scope="module", params=[frozen.COMMIT, frozen.MODELS_COMMIT])
def release(request, tmp_path_factory):
    """The environment in which a new interpreter runs that release."""
    return {"PYTHONPATH": frozen.unpack_source(tmp_path_factory.mktemp("release"), request.param)}


def error_of(call, **env):
    script = f"""if True:
        import kernelgen_client
        try:
            {call}
        except kernelgen_client.KernelgenError as error:
            print(error)
    """
    return python(script, **env)


def test_a_released_client_is_told_to_upgrade(release, tmp_path):
    call = f"kernelgen_client.Client('{shared().url}', cache_dir='{tmp_path}').kernel({CONFIG})"
    assert error_of(call, **release) == mismatch("0.1.0", __version__)


def test_a_released_service_must_be_upgraded(release, tmp_path):
    with Service(tmp_path, env=release) as service:
        for config in (CONFIG, CONFIG | {"a later field": 1}):  # one that it builds, and one that it refuses
            with pytest.raises(ServiceError, match=r"the service is 0\.1; upgrade the service$"):
                Client(service.url).kernel(config)


def test_a_released_client_refuses_a_bundle_of_today(release, tmp_path):
    bundle = tmp_path / "bundle"
    assert (
        main(["bundle", json.dumps(CONFIG), f"--target={host.base_target()}", f"--url={shared().url}", f"-o{bundle}"])
        == 0
    )
    assert "is not marked 'kernelgen bundle 1'" in error_of(f"kernelgen_client.Client(bundle='{bundle}')", **release)


@pytest.mark.parametrize("release", [frozen.MODELS_COMMIT], indirect=True)
def test_a_released_client_refuses_a_model_of_today(release, tmp_path):
    net, path = Net(), tmp_path / "net.kgm"
    compiled(net.model(net.Neg(net.input("x", [1]))), path)
    call = f"import kernelgen_client.onnx; kernelgen_client.onnx.InferenceSession('{path}')"
    assert error_of(call, **release).endswith("upgrade kernelgen-client")


def test_a_bundle_of_a_later_format(tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle", "w") as archive:
        archive.comment = b"kernelgen bundle 3"
    with pytest.raises(TrustError, match=r"upgrade kernelgen-client$"):
        Client(bundle=tmp_path / "bundle")


@pytest.mark.parametrize(("version", "older"), [("0.1.9", "client"), ("0.100.0", "service"), ("99.0", "service")])
def test_a_client_of_another_version_gets_no_build(version, older, monkeypatch):
    monkeypatch.setattr(transport, "__version__", version)
    config = matmul()
    with pytest.raises(ServiceError, match=f"upgrade the {older}$"):
        Client(shared().url).artifact(config, "sse41")
    assert shared().post(config).status_code == 201


def test_only_the_first_two_numbers_must_agree():
    assert mismatch("1.2.0", "1.2.7.dev1") is None


def test_the_cache_serves_while_the_versions_differ():
    def expire(answer):
        answer.headers["Cache-Control"] = "max-age=0"
        return answer

    def upgrade(answer):
        answer.headers["Kernelgen-Version"] = "99.0.0"
        return answer

    with Proxy(shared()) as proxy:
        proxy.script += [expire, upgrade]
        first = Client(proxy.url).artifact(CONFIG, "sse41")
        assert Client(proxy.url).artifact(CONFIG, "sse41") == first
        assert not proxy.script


def test_a_rest_user_names_no_version():
    response = shared().post(CONFIG, headers=ARTIFACT, cpu="model")
    assert response.is_success
    assert response.headers["Kernelgen-Version"] == __version__
