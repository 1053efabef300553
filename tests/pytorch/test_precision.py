"""The level of precision: PyTorch's own setting, unless the caller names one."""

import copy

import pytest

from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.onnx import InferenceSession
from support.dial import rounding


@pytest.fixture
def asked(client, torch, monkeypatch):
    """The level of each model that was asked for."""
    levels, graph = [], client.graph

    def noting(config, *more):
        levels.append(config.get("precision", "highest"))
        return graph(config, *more)

    monkeypatch.setattr(client, "graph", noting)
    yield levels
    torch.set_float32_matmul_precision("highest")
    torch.backends.mkldnn.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"


def test_calls_follow_pytorchs_setting_as_it_changes(torch, nn, client, asked):
    from kernelgen_client.torch import optimize

    model, x = nn.Linear(32, 32), torch.randn(3, 32)
    fast = optimize(model, x, client=client)
    exact = fast(x)
    for level in ("high", "medium"):
        torch.set_float32_matmul_precision(level)
        assert torch.equal(fast(x), fast(x))
    assert asked == ["highest", "high", "medium"]
    torch.set_float32_matmul_precision("highest")
    assert torch.equal(fast(x), exact)


@pytest.mark.thorough
def test_a_named_level_holds_whatever_pytorchs_is(torch, nn, client, asked):
    from kernelgen_client.torch import optimize

    model, x = nn.Linear(32, 32), torch.randn(3, 32)
    torch.set_float32_matmul_precision("medium")
    copy.deepcopy(optimize(model, x, precision="Highest", client=client))(x)
    with torch.no_grad():
        torch.compile(model, backend="kernelgen", options={"precision": "high", "client": client})(x)
    assert asked == ["highest", "highest", "high"]
    with pytest.raises(ConfigError, match='precision: expected "highest", "high", "medium" or "low"'):
        optimize(model, x, precision="tf32", client=client)


@pytest.mark.thorough
def test_a_file_keeps_the_level_of_its_export(torch, nn, client, asked, tmp_path):
    from kernelgen_client.torch import export

    torch.backends.mkldnn.matmul.fp32_precision = "tf32"  # after which PyTorch refuses to name one level for all
    export(nn.Linear(32, 32), torch.randn(3, 32), tmp_path / "model.kgm", client=client)
    InferenceSession(tmp_path / "model.kgm", client=client, precision="high")
    with pytest.raises(ConfigError, match="was compiled with high"):
        InferenceSession(tmp_path / "model.kgm", client=client, precision="highest")


@pytest.mark.thorough
@rounding
def test_a_tolerance_chooses_the_level(torch, nn, client, tmp_path):
    from kernelgen_client.torch import export, optimize, report

    model, (x, *samples) = nn.Linear(128, 128), torch.randn(4, 20, 128)
    samples[0] = model(samples[0])  # which has a gradient's graph
    fast = optimize(model, x, tolerance=0.002, samples=samples, client=client)
    choice = report(fast).choice
    assert choice.precision in ("high", "medium") and str(choice) in str(report(fast))
    assert 1e-6 < (fast(x) - model(x)).norm() / model(x).norm() < 0.002
    exported = export(model, x, tmp_path / "model.kgm", tolerance=0.002, samples=samples, client=client)
    assert (exported.precision, exported.error) == (choice.precision, pytest.approx(choice.error))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": [1]}, "they need a `tolerance`"),
        ({"tolerance": 0.01, "precision": "high"}, "give either it or those"),
        ({"tolerance": 0.01, "samples": {"x": 1}}, "expected a list of calls"),
        ({"tolerance": 0.01, "samples": []}, "the list is empty"),
    ],
)
def test_misuse_of_a_tolerance_is_named(torch, nn, client, options, message):
    from kernelgen_client.torch import optimize

    with pytest.raises(ArgumentError, match=message):
        optimize(nn.Linear(2, 2), torch.ones(2), client=client, **options)
