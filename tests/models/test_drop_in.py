"""Packages that were written for ONNX Runtime, unchanged, on models that the tests make."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import kernelgen_client.onnx
from support import needs
from support.graphs import Local, Net, assert_close, by_reference, floats

TABLE = floats(8, 16)


@pytest.fixture(autouse=True)
def switched(monkeypatch):
    """The one line, and an end to its effects."""

    def loaded():
        return [name for name in sys.modules if name.partition(".")[0] in ("onnxruntime", "fastembed", "piper")]

    for name in loaded():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(kernelgen_client.onnx.session, "default_client", Local)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    sys.modules["onnxruntime"] = kernelgen_client.onnx
    yield
    for name in loaded():
        del sys.modules[name]


def test_fastembed(tmp_path):
    fastembed, tokenizers = needs.module("fastembed"), needs.module("tokenizers")
    from fastembed.common.model_description import ModelSource, PoolingType

    net = Net()
    ids, _ = (net.input(name, ["batch", "length"], np.int64) for name in ("input_ids", "attention_mask"))
    onnx.save(net.model(net.Tanh(net.Gather(TABLE, ids))), tmp_path / "model.onnx")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "a": 1, "b": 2, "c": 3}, "pad"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 9, "pad_token": "pad"}')
    (tmp_path / "special_tokens_map.json").write_text("{}")
    fastembed.TextEmbedding.add_custom_model("own", PoolingType.MEAN, False, ModelSource(hf="own"), 16, "model.onnx")

    embedder = fastembed.TextEmbedding("own", cache_dir=tmp_path, specific_model_path=tmp_path, threads=2)
    assert isinstance(embedder.model.model, kernelgen_client.onnx.InferenceSession)
    expected = [np.tanh(TABLE[rows]).mean(0) for rows in ([1, 2, 3, 1], [3])]
    assert_close([x.astype(np.float32) for x in embedder.embed(["a b c a", "c"])], expected)


def test_piper(tmp_path):
    piper, net = needs.module("piper"), Net()
    ids, scales = net.input("input", ["batch", "phonemes"], np.int64), net.input("scales", [3])
    length = net.Cast(net.input("input_lengths", ["batch"], np.int64), to=TensorProto.FLOAT)
    sound = net.Div(net.Mul(net.Flatten(net.Tanh(net.Gather(TABLE, ids))), net.Gather(scales, [1])), length)
    onnx.save(model := net.model(sound), tmp_path / "voice.onnx")
    config = {"num_symbols": 8, "num_speakers": 1, "audio": {"sample_rate": 8000}, "espeak": {"voice": "en"}}
    config |= {"phoneme_type": "text", "phoneme_id_map": {letter: [i] for i, letter in enumerate("_^$abc")}}
    (tmp_path / "voice.onnx.json").write_text(json.dumps(config))

    voice = piper.PiperVoice.load(tmp_path / "voice.onnx")
    assert isinstance(voice.session, kernelgen_client.onnx.InferenceSession)
    (chunk,) = voice.synthesize("cab", piper.SynthesisConfig(length_scale=2.0, normalize_audio=False))
    feeds = {"input": np.array([chunk.phoneme_ids]), "input_lengths": np.array([9]), "scales": np.float32([0, 2, 0])}
    assert_close([chunk.audio_float_array], by_reference(model, feeds)[0])
