"""The decoder of the chat example against transformers', on small random weights."""

import importlib
import itertools
from pathlib import Path

import numpy as np
import pytest

from support import needs
from support.graphs import Local, thorough

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.1}


@pytest.mark.parametrize(("weights", "tolerance"), [(None, 1e-5), thorough("s8", 0.05)])
def test_the_decoder(monkeypatch, tmp_path, weights, tolerance):
    monkeypatch.syspath_prepend(EXAMPLES)
    torch, transformers = needs.module("torch"), needs.module("transformers")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval().requires_grad_(False)
    for parameter in model.parameters():  # gains start at 1
        parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    stream = importlib.import_module("llama").load(tmp_path, weights=weights, client=Local()).stream()
    text, ends = torch.randint(99, (1, 24)), [9, 10, 11, 20, 21, 24]  # a prompt, tokens, and a prompt onto a cache
    logits = [stream.run(None, {"input_ids": text[:, a:b].numpy()})[0][0] for a, b in itertools.pairwise([0, *ends])]
    expected = model(text).logits[0, [end - 1 for end in ends]].numpy()
    assert np.linalg.norm(logits - expected) < tolerance * np.linalg.norm(expected)
