import ctypes

import pytest

from kernelgen_client.cuda import driver
from support import gpu


@pytest.fixture
def mock_driver(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", gpu.library())
    faults = gpu.variable("ptx_faults", ctypes.c_long)
    faults.value = 0
    yield
    assert not faults.value, "an instruction was misused; see stderr"
