"""The decoder of the text generation example against transformers', on small random weights."""

import importlib
import itertools
from pathlib import Path

import numpy as np
import pytest

from kernelgen_client import Client
from support import needs

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 6, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Client(cache_dir=tmp_path_factory.mktemp("cache")) as client:
        yield client


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    torch = needs.module("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch


def tensors(torch, model):
    """With noise on every parameter, since biases start at 0 and gains at 1."""
    for parameter in model.eval().parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("s8", 0.05)])
def test_the_decoder(torch, client, dtype, tolerance):
    transformers = needs.module("transformers")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=2))
    settings = model.config.to_dict() | {"rope_theta": 10000.0}
    decoder = importlib.import_module("llama").Decoder(client, settings, tensors(torch, model), dtype)
    text, append = torch.randint(99, (24,)).tolist(), decoder.start(24)
    ends = [9, 10, 11, 20, 21, 24]  # prefill, decoding, and prefill onto a cache
    logits = np.stack([append(text[start:end]) for start, end in itertools.pairwise([0, *ends])])
    expected = model(torch.tensor([text])).logits[0, [end - 1 for end in ends]].numpy()
    assert np.linalg.norm(logits - expected) < tolerance * np.linalg.norm(expected)
