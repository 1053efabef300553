"""Fixtures that the tests of calls share."""

import pytest

from kernelgen_client.calling import cpu_binding


@pytest.fixture
def slow_calls(monkeypatch):
    """The calls that the native entry handed to Python."""
    calls, original = [], cpu_binding.CpuBinding.name_arguments
    monkeypatch.setattr(cpu_binding.CpuBinding, "name_arguments", lambda *args: calls.append(args) or original(*args))
    return calls
