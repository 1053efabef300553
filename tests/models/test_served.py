"""Sessions on real services."""

import base64

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from kernelgen_client import Client, ServiceError, TrustError
from kernelgen_client.onnx import InferenceSession
from support.graphs import Net, assert_close, floats
from support.services import isolated, python, shared  # noqa: F401

STRANGER = base64.b64encode(Ed25519PrivateKey.generate().public_key().public_bytes_raw()).decode()
WARM_START = """
import sys
from kernelgen_client.onnx import InferenceSession
InferenceSession(sys.argv[1])
heavy = sorted({"onnx", "ml_dtypes"} & sys.modules.keys())
import onnx
print(heavy, InferenceSession(onnx.load(sys.argv[1])).get_inputs()[0].name == "x")
"""


def scaled(seed):
    net = Net()
    return net.model(net.Mul(net.input("x", ["n", 70]), floats(70, seed=seed)))


def assert_scales(seed, **options):
    own = InferenceSession(scaled(seed), **options)
    for x in (floats(3, 70), floats(9, 70)):
        assert_close(own.run(None, {"x": x}), [x * floats(70, seed=seed)])


def test_the_embedded_service_builds_once_for_all_weights(tmp_path):
    with pytest.raises(ServiceError, match="offline"):
        assert_scales(0, client=Client(offline=True))
    assert_scales(0)
    assert_scales(1, client=Client(offline=True))
    (path := tmp_path / "model.onnx").write_bytes(scaled(2).SerializeToString())
    assert python(WARM_START, path, KERNELGEN_CACHE_DIR=tmp_path / "cache") == "[] True"


def test_a_model_runs_only_with_the_right_signature():
    service = shared()
    assert_scales(0, client=Client(service.url, public_key=service.public_key))
    with pytest.raises(TrustError):
        assert_scales(0, client=Client(service.url, public_key=STRANGER))
