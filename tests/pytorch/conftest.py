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
def agree(torch):
    """Holds a call of one model to that of another in eager PyTorch: values, types and strides."""
    from torch.utils._pytree import tree_leaves

    def strides(result):
        tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return [
            [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()] for x in tensors
        ]

    def check(fast, model, call, tolerance=1e-4):
        args, kwargs = ((), call) if isinstance(call, dict) else (call if type(call) is tuple else (call,), {})
        results = []
        for each in (fast, model):
            with torch.no_grad():
                results.append(each(*args, **kwargs))
        actual, expected = results
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert strides(actual) == strides(expected)
        return actual

    return check


@pytest.fixture
def optimized(client, agree):
    """Optimises a model on the first of several calls, and holds each to eager PyTorch. Gives it and its report."""
    from kernelgen_client.torch import optimize, report

    def check(model, *calls, tolerance=1e-4, **options):
        fast = optimize(model, calls[0], client=client, **options)
        for call in calls:
            agree(fast, model, call, tolerance)
        return fast, report(fast)

    return check


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that Dynamo has traced for optimised models."""
    from kernelgen_client.torch import model

    traced, compile_graph = [], model.compile_graph
    monkeypatch.setattr(
        model, "compile_graph", lambda graph, *more: traced.append(graph) or compile_graph(graph, *more)
    )
    return traced
