"""Small architectures from Transformers, with seeded weights, against eager PyTorch at several sizes."""

import pytest

from kernelgen_client import ConfigError
from kernelgen_client.onnx import InferenceSession
from support import needs
from support.machines import BEST

BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = BERT | {"vocab_size": 50}
NO_CACHE = {"use_cache": False}
SEQ2SEQ = {"vocab_size": 50, "d_model": 32, **NO_CACHE} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
LLAMA = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2}
GPT2 = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2, **TOKENS}


def text(torch):
    for shape in [(1, 7), (3, 11), (17, 2)]:
        yield {"input_ids": torch.randint(3, 50, shape), "attention_mask": torch.ones(shape, dtype=torch.long).tril(4)}


def two_texts(torch):
    for length, call in enumerate(text(torch), 3):
        yield call | {"decoder_input_ids": torch.randint(3, 50, (len(call["input_ids"]), length))}


def images(torch):
    return (torch.randn(batch, 3, *sides) for batch, *sides in [(1, 32, 32), (17, 32, 32), (2, 48, 40)])


def fixed_images(torch):
    return (torch.randn(batch, 3, 32, 32) for batch in (1, 3, 17))


def sound(torch):
    return (torch.randn(shape) for shape in [(1, 200), (3, 333)])


def spectra(torch):
    for batch, length in [(1, 3), (2, 5)]:
        yield {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": torch.randint(50, (batch, length))}


ARCHITECTURES = {
    "Bert": (text, TEXT),
    "ResNet": (images, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
    "Roberta": (text, TEXT),
    "DistilBert": (text, {"vocab_size": 50, "dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 48}),
    "MPNet": (text, TEXT),
    "GPT2": (text, GPT2 | NO_CACHE),
    "Llama": (text, LLAMA | NO_CACHE),
    "T5": (two_texts, T5 | NO_CACHE),
    "Bart": (two_texts, SEQ2SEQ),
    "Whisper": (spectra, SEQ2SEQ | TOKENS | {"num_mel_bins": 8, "max_source_positions": 10}),
    "Wav2Vec2": (sound, TEXT | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}),
    "ViT": (fixed_images, BERT | {"image_size": 32, "patch_size": 8}),
    "Dinov2": (images, BERT | {"image_size": 32, "patch_size": 8}),
    "Swin": (fixed_images, {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4}),
    "ConvNext": (images, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 1.0}),
}  # fmt: skip
BY_DEFAULT = ("Bert", "ResNet")


def seeded(torch, model):
    """Weights that keep values of a usual size, with no bias left at zero."""
    for tensor in model.parameters():
        tensor.data += torch.randn_like(tensor) * (tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1)
    return model.eval()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in BY_DEFAULT else pytest.mark.thorough) for name in ARCHITECTURES]
)
def test_one_graph_serves_several_sizes(torch, optimized, graphs, name):
    transformers, (calls, options) = needs.module("transformers"), ARCHITECTURES[name]
    model = seeded(torch, getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**options)))
    fast, report = optimized(model, *calls(torch), tolerance=3e-4)
    assert type(fast) is type(model) and not report.left
    # One has a branch for the size that it was trained on, and one a `reshape` that is a view only for a batch of 1.
    assert len(graphs) == 1 + (name in ("Dinov2", "Swin"))


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("LlamaForCausalLM", "LlamaConfig", LLAMA),
        pytest.param("GPT2LMHeadModel", "GPT2Config", GPT2, marks=pytest.mark.thorough),
        pytest.param("T5ForConditionalGeneration", "T5Config", T5, marks=pytest.mark.thorough),
    ],
)
def test_generate_gives_the_same_tokens(torch, client, graphs, name, config, options):
    from kernelgen_client.torch import optimize, report

    transformers = needs.module("transformers")
    model = seeded(torch, getattr(transformers, name)(getattr(transformers, config)(**options)))
    prompts = [torch.randint(3, 50, shape) for shape in [(1, 5), (3, 8)]]
    example = {"input_ids": prompts[0]} | ({"decoder_input_ids": prompts[0]} if name.startswith("T5") else {})
    fast, counts = optimize(model, example, client=client), []
    for ids in prompts:
        settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "min_new_tokens": 6, "pad_token_id": 0}
        assert fast.generate(ids, **settings).tolist() == model.generate(ids, **settings).tolist()
        counts.append(len(graphs))
    assert counts[0] == counts[1] and not report(fast).left


def with_poisoned_padding(torch, name):
    """A model whose embedding of the padding is NaN, a padded call, and its right result, with zeros at the padding."""
    transformers = needs.module("transformers")
    model = seeded(torch, getattr(transformers, name)(transformers.BertConfig(**TEXT)))
    mask = torch.ones((3, 11), dtype=torch.long).tril(4)
    call = {"input_ids": torch.randint(3, 50, mask.shape) * mask, "attention_mask": mask}
    with torch.no_grad():
        right = model(**call)[0]
        model.get_input_embeddings().weight[0] = torch.nan
        assert model(**call)[0].isnan().all()
    return model, call, right * mask[..., None] if right.ndim == 3 else right


@pytest.mark.parametrize(
    ("name", "padding"),
    [pytest.param("BertForSequenceClassification", None, marks=pytest.mark.thorough), ("BertModel", "skip")],
)
def test_padding_is_skipped(torch, client, name, padding):
    from kernelgen_client.torch import optimize, report

    model, call, right = with_poisoned_padding(torch, name)
    fast = optimize(model, call, weights="f16", padding=padding, client=client)
    torch.testing.assert_close(fast(**call)[0], right, atol=0.02, rtol=0)
    assert not [entry for entry in report(fast).left if "tokens" in entry.reason]


@pytest.mark.thorough
def test_a_file_and_the_backend_skip_padding(torch, client, tmp_path):
    from kernelgen_client.torch import export

    model, call, right = with_poisoned_padding(torch, "BertModel")
    export(model, call, tmp_path / "m.kgm", targets=BEST, padding="skip", client=client)
    session = InferenceSession(tmp_path / "m.kgm", client=client)
    hidden, _ = session.run(None, {name: x.numpy() for name, x in call.items()})
    torch.testing.assert_close(torch.from_numpy(hidden), right, atol=3e-4, rtol=0)
    compiled = torch.compile(model, backend="kernelgen", options={"padding": "skip", "client": client})
    with torch.no_grad():
        torch.testing.assert_close(compiled(**call)[0], right, atol=3e-4, rtol=0)


def test_a_mask_that_is_read_by_row_shares_the_batch(torch, nn, module, client, optimized, graphs, monkeypatch):
    """Only then can the compiler take the batch in slices. A call with more rows in the mask gets another graph."""

    def forward(self, x, mask):
        return self.layer(x) * mask[torch.arange(len(x))[:, None], torch.arange(4)[None]]

    configs, build = [], client.graph
    monkeypatch.setattr(client, "graph", lambda config: configs.append(config) or build(config))
    calls = [(torch.randn(batch, 4), torch.rand(rows, 4) > 0.5) for batch, rows in [(2, 2), (5, 5), (2, 3)]]
    optimized(module(forward, layer=nn.Linear(4, 4)), *calls)
    assert [len({x["shape"][0] for x in config["inputs"]}) for config in configs] == [1, 2] and len(graphs) == 2


def test_skipping_needs_a_mask_and_no_gradients(torch, nn, client):
    from kernelgen_client.torch import optimize

    model, x = nn.Linear(3, 4), torch.ones(2, 3)
    for padding, message in [("skip", "needs an attention mask"), ("skipp", 'expected "keep" or "skip"')]:
        with pytest.raises(ConfigError, match=message):
            optimize(model, x, padding=padding, client=client)
    compiled = torch.compile(model, backend="kernelgen", options={"padding": "skip", "client": client})
    with pytest.raises(Exception, match="is for inference"):
        compiled(x)
