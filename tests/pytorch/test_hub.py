"""From a Transformers folder to a model file, which is held to Transformers."""

import io
import json
import re

import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.hardware.targets import TARGETS
from kernelgen.planning.plan import plan
from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.hub import compile_pretrained, read_pretrained
from kernelgen_client.onnx import InferenceSession, verify_model
from kernelgen_service.cli import main
from support import needs
from support.machines import BEST
from support.pretrained import DECODERS, TRANSLATORS, VOCABULARY, WINDOW, tiny

LENGTH = 3 * WINDOW + 2
TEMPLATE = "{% for x in messages %}{{ x.content }}{{ eos_token }}{% endfor %}"


def thorough(names):
    return [pytest.param(name, marks=pytest.mark.thorough) for name in names]


@pytest.fixture
def compiled(client, tmp_path):
    def make(**options):
        compile_pretrained(tmp_path, tmp_path / "model.kgm", client=client, **{"targets": BEST, **options})
        return InferenceSession(tmp_path / "model.kgm", client=client)

    return make


@pytest.fixture
def agrees(torch):
    """Holds a prompt, single tokens past any window, and several tokens at once to one call of Transformers."""

    def check(session, model, source=None, tolerance=2e-5):
        ids = torch.randint(3, VOCABULARY, (1, LENGTH))
        with torch.no_grad():
            result = model(ids) if source is None else model(source, decoder_input_ids=ids)
        expected = result.logits.numpy()
        more = {} if source is None else {session.get_inputs()[2].name: source.numpy()}
        for prompt in (1, WINDOW + 1):
            stream = session.stream()
            pieces = [(prompt, [-1]), *[(1, [0])] * (LENGTH - prompt - 6), (2, []), (4, [3, 0, 1])]
            for count, kept in pieces:
                new = slice(stream.length, stream.length + count)
                feed = {"input_ids": ids[:, new].numpy(), "logits_to_keep": np.array(kept, np.int64), **more}
                (logits,) = stream.run(["logits"], feed)
                np.testing.assert_allclose(logits, expected[:, new][:, kept], rtol=0, atol=tolerance * expected.max())
            assert stream.length == LENGTH

    return check


def manifest_of(session):
    (program,) = session.variants.programs.values()
    return program.model


def attentions(session):
    """The configs of the fused attention kernels."""
    (program,) = session.variants.programs.values()
    kernels = plan(parse(program.manifest["config"]), TARGETS[BEST])["kernels"]
    return [x for x in kernels if x["op"] == "attention"]


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_the_command_writes_a_decoder_from_bf16_shards_with_its_attachments(torch, client, tmp_path, agrees):
    transformers, tokenizers = needs.module("transformers"), needs.module("tokenizers")
    folder = tmp_path / "tiny-1.5"
    model = tiny(*DECODERS["llama"])
    model.generation_config.update(do_sample=True, top_k=7)
    frequencies = model.model.rotary_emb.inv_freq
    model.bfloat16().save_pretrained(folder, max_shard_size="20kB")
    model.float().model.rotary_emb.inv_freq = frequencies
    assert len(list(folder.glob("*.safetensors"))) > 1
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "</s>": 2}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    (folder / "own.py").write_text("raise SystemExit('its own code ran')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})

    path = tmp_path / "model.kgm"
    assert main(["compile", str(folder), "--target", BEST, "--cache-dir", str(client.cache_dir), "-o", str(path)]) == 0
    session = InferenceSession(path, client=client)
    agrees(session, model)
    assert len(manifest_of(session)["caches"]) == 4
    assert {"last_key" in x for x in attentions(session)} == {True}

    files = session.attachments
    assert tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).encode("a").ids == [1]
    assert files["chat_template.jinja"].decode() == TEMPLATE
    assert json.loads(files["special_tokens_map.json"]) == {"eos_token": "</s>"}
    assert json.loads(files["generation_config.json"]).items() >= {"top_k": 7, "eos_token_id": 2}.items()
    assert session.get_modelmeta().custom_metadata_map == {"context_length": "2048"}

    damaged = tmp_path / "damaged.kgm"
    damaged.write_bytes(path.read_bytes().replace(b"{% endfor %}", b"{% endif  %}"))
    with pytest.raises(ConfigError, match=r"its chat_template\.jinja does not match"):
        InferenceSession(damaged, client=client).attachments["chat_template.jinja"]
    with pytest.raises(ConfigError, match="attachments"):
        verify_model(damaged, client=client)


@pytest.mark.parametrize("family", thorough(DECODERS))
def test_a_decoder(family, tmp_path, compiled, agrees):
    model = tiny(*DECODERS[family])
    model.save_pretrained(tmp_path)
    session = compiled()
    agrees(session, model)
    assert len(manifest_of(session)["caches"]) == 2 * model.config.num_hidden_layers
    if family not in ("bloom", "gpt_neo"):
        assert {"last_key" in x for x in attentions(session)} == {True}


@pytest.mark.parametrize("family", thorough(TRANSLATORS))
def test_an_encoder_decoder(torch, family, tmp_path, compiled, agrees):
    model = tiny(*TRANSLATORS[family])
    model.save_pretrained(tmp_path)
    if family == "whisper":
        extractor = needs.module("transformers").WhisperFeatureExtractor(feature_size=8)
        extractor.save_pretrained(tmp_path)
    session = compiled()
    if family == "whisper":
        sources = [torch.randn(1, 8, 40)]
        assert json.loads(session.attachments["preprocessor_config.json"])["hop_length"] == extractor.hop_length
        filters = np.load(io.BytesIO(session.attachments["mel_filters.npy"]))
        np.testing.assert_array_equal(filters, np.float32(extractor.mel_filters))
    else:
        sources = [torch.randint(3, VOCABULARY, (1, length)) for length in (1, 11)]
    for source in sources:
        agrees(session, model, source)
    assert len(manifest_of(session)["caches"]) == len(manifest_of(session)["stream"]["kept"]) == 4

    stream = session.stream()  # only its first call runs the encoder
    name = session.get_inputs()[2].name
    feed = {"input_ids": [[1]], "logits_to_keep": [0], name: source.numpy()}
    stream.run(None, feed)
    np.testing.assert_array_equal(stream.fork().run(None, feed | {name: feed[name] * 0}), stream.run(None, feed))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"weights": "s8"}, 0.1),
        ({"precision": "high"}, 0.005),
        ({"cache": "f16"}, 0.005),
        ({"cache": "s8"}, 0.1),
        ({"targets": [BEST, "neon"]}, 2e-5),
    ],
    ids=str,
)
def test_build_options(tmp_path, compiled, agrees, options, tolerance):
    model = tiny(*DECODERS["qwen3"])
    model.save_pretrained(tmp_path)
    session = compiled(**options)
    agrees(session, model, tolerance=tolerance)
    if "targets" not in options:
        with pytest.raises(AssertionError):
            agrees(session, model, tolerance=2e-6)


@pytest.mark.thorough
def test_angles_that_change_with_the_length_limit_it(tmp_path, compiled, agrees):
    kind, settings = DECODERS["phi3"]
    scaling = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [4.0] * 4}
    model = tiny(kind, settings | {"original_max_position_embeddings": LENGTH, "rope_parameters": scaling})
    model.save_pretrained(tmp_path)
    session = compiled()
    agrees(session, model)
    assert session.get_modelmeta().custom_metadata_map == {"context_length": str(LENGTH)}
    stream = session.stream()
    feed = {"input_ids": [[3] * (LENGTH // 2 + 1)], "logits_to_keep": [-1]}
    stream.run(None, feed)
    with pytest.raises(ArgumentError, match=f"<= {LENGTH}"):
        stream.run(None, feed)


@pytest.mark.thorough
def test_checkpoints_as_people_save_them(torch, tmp_path):
    """A pickle, with mixed types, no prefix, and the tied table twice or with another head."""
    model = tiny(*DECODERS["gpt2"])
    model.config.save_pretrained(tmp_path)
    tensors = {name: x.clone() for name, x in model.transformer.state_dict().items()}
    tensors["wte.weight"] = table = tensors["wte.weight"].half()
    other = table.clone()
    other[50] += 1
    for head, count in [(table.clone(), 1), (other, 2)]:
        torch.save(tensors | {"lm_head.weight": head}, tmp_path / "pytorch_model.bin")
        weights = read_pretrained(tmp_path).weights
        tables = [x.array() for x in weights.values() if x.shape == table.shape and x.dtype == "f16"]
        assert [x.tobytes() for x in tables] == [x.numpy().tobytes() for x in (table, head)[:count]]
        np.testing.assert_array_equal(weights["transformer.wpe.weight"].array(), tensors["wpe.weight"])


@pytest.mark.thorough
def test_matrices_that_transformers_joins_are_read(torch, tmp_path):
    from kernelgen_client.hub.checkpoint import Checkpoint

    model = tiny("mixtral", DECODERS["qwen2"][1] | {"num_local_experts": 2})
    model.save_pretrained(tmp_path)
    checkpoint = Checkpoint(str(tmp_path))
    held = checkpoint.model.state_dict()
    stored = {name: torch.from_numpy(x.array()) for name in held if (x := checkpoint.initializer(held[name]))}
    assert stored and not any("experts" in name for name in stored)
    torch.testing.assert_close({**held, **stored}, dict(model.state_dict()), rtol=0, atol=0)


def test_a_folder_that_cannot_be_compiled_is_refused_with_the_cause(tmp_path):
    def refused(message):
        with pytest.raises(ConfigError, match=message):
            read_pretrained(tmp_path)

    refused("no config.json")
    model = tiny(*DECODERS["llama"])
    model.config.save_pretrained(tmp_path)
    refused("has no weights")
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    refused("git lfs pull")
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=3)
    refused(r"lacks model\.layers\.2\.")
    edit_config(tmp_path, num_hidden_layers=2, intermediate_size=64)
    refused(re.escape("is [32, 48], and config.json makes it [32, 64]"))
    edit_config(tmp_path, quantization_config={"quant_method": "gptq"})
    refused("quantised.*--weights")
    edit_config(tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config"})
    refused("own code is never run")
    edit_config(tmp_path, model_type="vit", quantization_config=None)
    refused("does not generate text.*export")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mixtral", {"num_local_experts": 2}, r"model\.layers\.0\.mlp.* \(Mixtral\w+\).*optimize"),
        ("lfm2", {"layer_types": ["full_attention", "conv"]}, "layer 1 keeps a.*optimize"),
    ],
)
def test_a_layer_that_cannot_be_exported_is_named(tmp_path, kind, settings, message):
    tiny(kind, DECODERS["qwen2"][1] | settings).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        read_pretrained(tmp_path)
