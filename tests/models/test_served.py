"""Sessions on real services."""

import pytest

from kernelgen_client import Client, ServiceError, TrustError
from kernelgen_client.onnx import InferenceSession
from support.graphs import Net, assert_close, floats
from support.services import Service, isolated, shared  # noqa: F401


def scaled(seed):
    net = Net()
    return net.model(net.Mul(net.input("x", ["n", 70]), floats(70, seed=seed)))


def assert_scales(seed, **options):
    own = InferenceSession(scaled(seed), **options)
    for x in (floats(3, 70), floats(9, 70)):
        assert_close(own.run(None, {"x": x}), [x * floats(70, seed=seed)])


def test_the_embedded_service_builds_once_for_all_weights():
    with pytest.raises(ServiceError, match="offline"):
        assert_scales(0, client=Client(offline=True))
    assert_scales(0)
    assert_scales(1, client=Client(offline=True))


def test_a_model_runs_only_with_the_right_signature(tmp_path):
    service = shared()
    assert_scales(0, client=Client(service.url, public_key=service.public_key))
    with Service(tmp_path) as other, pytest.raises(TrustError):
        assert_scales(0, client=Client(service.url, public_key=other.public_key))
