"""The level of precision: PyTorch's own setting, unless the caller names one."""

import copy

import pytest

from kernelgen_client import ConfigError
from kernelgen_client.onnx import InferenceSession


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


def test_a_file_keeps_the_level_of_its_export(torch, nn, client, asked, tmp_path):
    from kernelgen_client.torch import export

    torch.backends.mkldnn.matmul.fp32_precision = "tf32"  # after which PyTorch refuses to name one level for all
    export(nn.Linear(32, 32), torch.randn(3, 32), tmp_path / "model.kgm", client=client)
    InferenceSession(tmp_path / "model.kgm", client=client, precision="high")
    with pytest.raises(ConfigError, match="was compiled with high"):
        InferenceSession(tmp_path / "model.kgm", client=client, precision="highest")
