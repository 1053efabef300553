"""The examples' models against transformers', on small random weights, and the embedding example on real ones."""

import importlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kernelgen_client import Client
from support import needs

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 6, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def client(cache_dir):
    with Client(cache_dir=cache_dir) as client:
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


def test_the_encoder(torch, client):
    transformers = needs.module("transformers")
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    encoder = importlib.import_module("bert").Encoder(client, model.config.to_dict(), tensors(torch, model))
    sentences = [torch.randint(99, (length,)) for length in (1, 7, 40)]
    expected = torch.nn.functional.normalize(torch.cat([model(ids[None])[0].mean(1) for ids in sentences]))
    np.testing.assert_allclose(encoder([ids.tolist() for ids in sentences]), expected.numpy(), rtol=0, atol=1e-5)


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


def test_embedding_with_the_real_model(cache_dir):
    needs.module("transformers")
    try:
        needs.module("huggingface_hub").hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        needs.missing(f"the model cannot be downloaded: {error}")
    sentences = ["A dog barks.", "A puppy is noisy.", "Tax is due in April."]
    command = [sys.executable, EXAMPLES / "embed.py", "--threads=1", *sentences]  # threads spin on a busy machine
    done = subprocess.run(
        command, env=os.environ | {"KERNELGEN_CACHE_DIR": str(cache_dir)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "'A dog barks.' is nearest to 'A puppy is noisy.'" in done.stdout
