import pytest

from support import needs


@pytest.fixture
def ort():
    return needs.module("onnxruntime")
