"""From a module to a model file."""

from types import SimpleNamespace

import pytest

from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.onnx import InferenceSession
from support import needs
from support.machines import BEST


@pytest.fixture
def exported(client, tmp_path):
    from kernelgen_client.torch import export

    def make(model, example, **options):
        export(model, example, tmp_path / "model.kgm", client=client, **{"targets": BEST, **options})
        return InferenceSession(tmp_path / "model.kgm", client=client)

    return make


def test_a_file_has_free_sizes_but_for_the_branch_that_was_taken(torch, nn, module, exported):
    def forward(self, x, more):
        h = self.rnn(nn.functional.dropout(x, training=self.training))[0]
        return {"y": h + more["shift"], "rest": (h.sum(1) if x.shape[1] % 2 else h.amax(1), None)}

    model = module(forward, rnn=nn.GRU(4, 6, batch_first=True)).train()
    session = exported(model, (torch.randn(1, 5, 4), {"shift": torch.randn(6)}))
    assert [x.name for x in session.get_outputs()] == ["y", "rest.0"] and model.training
    x, shift = torch.randn(3, 7, 4), torch.randn(6)
    y, rest = map(torch.from_numpy, session.run(None, {"x": x.numpy(), "more.shift": shift.numpy()}))
    torch.testing.assert_close({"y": y, "rest": (rest, None)}, model.eval()(x, {"shift": shift}))
    with pytest.raises(ArgumentError, match=r"the model was exported for .*x_1"):
        session.run(None, {"x": x[:, :6].numpy(), "more.shift": shift.numpy()})


def test_what_a_file_cannot_hold_is_named(torch, module, exported, tmp_path):
    for forward, message in [
        (lambda self, x: x.sort().values.digamma(), "digamma.*; .*sort"),
        (lambda self, x: x if x.sum() > 0 else -x, "cannot make it of Model.*optimize"),
        (lambda self, x: x.add_(1), "changes its arguments"),
    ]:
        with pytest.raises(ConfigError, match=message):
            exported(module(forward), torch.ones(3))
    assert not list(tmp_path.iterdir())


def test_a_cache_is_not_dropped_in_silence(torch, nn, module, exported):
    class Cache:
        def __init__(self, keys):
            self.layers = [SimpleNamespace(keys=keys)]

    model = module(lambda self, x, past=None: {"y": x + 1, "cache": Cache(x), "note": SimpleNamespace(size=1)})
    x = torch.ones(3)
    with pytest.raises(ConfigError, match=r"'past' is a Cache.*kernelgen compile"):
        exported(model, (x, Cache(x)))
    with pytest.warns(UserWarning, match="'cache' is a Cache, which the file leaves out.*kernelgen compile") as seen:
        session = exported(model, x)
    assert [x.name for x in session.get_outputs()] == ["y"]
    assert [x.filename for x in seen if "leaves out" in str(x.message)] == [__file__]


@pytest.mark.thorough
@pytest.mark.parametrize(("weights", "tolerance"), [(None, 1e-4), ("s8", 0.05)])
def test_an_encoder_from_transformers(torch, exported, weights, tolerance):
    transformers = needs.module("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    first, second = (
        {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape, dtype=torch.long).tril(2)}
        for shape in [(1, 7), (3, 11)]
    )
    session = exported(model, first, weights=weights)
    (hidden,) = session.run(["last_hidden_state"], {name: x.numpy() for name, x in second.items()})
    torch.testing.assert_close(torch.from_numpy(hidden), model(**second)[0], atol=tolerance, rtol=0)
