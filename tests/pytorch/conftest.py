import pytest

from kernelgen_client import Client
from support import needs


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    with Client(cache_dir=tmp_path_factory.mktemp("cache")) as client:
        yield client


@pytest.fixture(autouse=True)
def torch():
    torch = needs.module("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def nn(torch):
    return torch.nn


@pytest.fixture
def module(nn):
    """Makes a module from a function `forward(self, ...)` and its children."""

    def make(forward, **children):
        made = type("Model", (nn.Module,), {"forward": forward})()
        for name, child in children.items():
            setattr(made, name, child)
        for part in made.modules():
            if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d):
                for tensor in (part.running_mean, part.running_var, *part.parameters()):
                    tensor.data.uniform_(0.5, 1.5)
        return made.eval()

    return make


@pytest.fixture
def optimized(torch, client):
    """Optimises a model on the first of several calls, and holds each to eager PyTorch. Gives it and its report."""
    from kernelgen_client.torch import optimize, report

    def check(model, *calls, tolerance=1e-4, **options):
        fast = optimize(model, calls[0], client=client, **options)
        for call in calls:
            args, kwargs = ((), call) if isinstance(call, dict) else (call if type(call) is tuple else (call,), {})
            actual = fast(*args, **kwargs)
            with torch.no_grad():
                expected = model(*args, **kwargs)
            assert type(actual) is type(expected)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        return fast, report(fast)

    return check
