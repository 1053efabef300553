"""Generating with compiled models, against Transformers' `generate` on tiny seeded ones."""

import gc
import json
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
import onnx
import pytest

from kernelgen_client import ArgumentError, ConfigError, KernelgenError
from kernelgen_client.generation import PromptCache, TextGenerator
from kernelgen_client.generation.calls import DecoderCalls
from kernelgen_client.hub import compile_pretrained
from support import compiled, graphs, needs, pretrained, streamed
from support.texts import byte_tokenizer

CONTEXT = 96
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
PROMPT = "one two, one two, one"
ENDS = [2, *range(40, 52)]  # so many that beams end at different lengths
SETTINGS = [
    {},
    {"repetition_penalty": 1.4, "suppress_tokens": list(range(100, 200)), "begin_suppress_tokens": list(range(99))},
    {"no_repeat_ngram_size": 2, "forced_eos_token_id": 2, "forced_bos_token_id": 7},
    {"eos_token_id": list(range(130)), "min_new_tokens": 4},
    {"num_beams": 3},
    {"num_beams": 4, "eos_token_id": ENDS, "length_penalty": 0.3},
    {"num_beams": 3, "eos_token_id": list(range(90)), "early_stopping": True},
    {"num_beams": 3, "eos_token_id": list(range(90)), "early_stopping": "never", "length_penalty": 2.0},
    {"num_beams": 2, "eos_token_id": list(range(90)), "min_new_tokens": 3, "renormalize_logits": True},
    {"num_beams": 3, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "forced_bos_token_id": 7},
]


class Pair(NamedTuple):
    ours: TextGenerator
    theirs: Any
    tokenizer: Any


def pair_of(model, folder):
    tokenizer = needs.module("transformers").PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    compile_pretrained(folder, folder / "model.kgm", client=compiled.Signing(), targets=compiled.BEST)
    return Pair(TextGenerator(compiled.opened(folder / "model.kgm")), model, tokenizer)


def tiny(family, **changes):
    kind, settings = (pretrained.DECODERS | pretrained.TRANSLATORS)[family]
    return pretrained.tiny(kind, settings | {"vocab_size": byte_tokenizer().get_vocab_size()} | changes)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    model = tiny("qwen2", num_hidden_layers=1, max_position_embeddings=CONTEXT, tie_word_embeddings=False)
    model.generation_config.max_new_tokens = 12
    return pair_of(model, tmp_path_factory.mktemp("decoder"))


@pytest.fixture
def calls(monkeypatch):
    """For each call of a model, how many tokens each of its streams was fed."""
    seen = []
    run = DecoderCalls.run

    def watched(self, calls):
        seen.append([len(call.tokens) for call in calls])
        return run(self, calls)

    monkeypatch.setattr(DecoderCalls, "run", watched)
    return seen


def check(pair, prompt, **settings):
    ids = pair.tokenizer(prompt, return_tensors="pt").input_ids
    start = 1 if pair.theirs.config.is_encoder_decoder else ids.shape[1]
    beams = settings.get("num_beams", 1)
    outputs = {"return_dict_in_generate": True, "output_scores": True, "num_return_sequences": beams}
    expected = pair.theirs.generate(ids, tokenizer=pair.tokenizer, **outputs, **settings)
    result = pair.ours.generate(prompt, **settings)
    if beams == 1:
        assert result.tokens == expected.sequences[0, start:].tolist()
        return result
    lengths = (expected.beam_indices >= 0).sum(1)
    tokens = [row[start : start + length].tolist() for row, length in zip(expected.sequences, lengths, strict=True)]
    assert [beam.tokens for beam in result.beams] == tokens and result.tokens == tokens[0]
    np.testing.assert_allclose([beam.score for beam in result.beams], expected.sequences_scores, rtol=1e-4)
    return result


@pytest.mark.parametrize("settings", SETTINGS, ids=" ".join)
def test_a_decoder_gives_the_tokens_of_transformers(decoder, settings):
    check(decoder, PROMPT, **settings)
    check(decoder, "x", **settings)


@pytest.mark.thorough
def test_an_encoder_decoder_gives_the_tokens_of_transformers(tmp_path):
    pair = pair_of(tiny("t5"), tmp_path)
    for settings in SETTINGS:
        check(pair, PROMPT, max_new_tokens=20, **settings)
    with pytest.raises(ArgumentError, match="reuse"):
        pair.ours.generate(PROMPT, reuse=PromptCache())


def test_bad_words(decoder):
    first, second, third, *_ = decoder.ours.generate(PROMPT).tokens
    assert check(decoder, PROMPT, bad_words_ids=[[second, third]]).tokens[:3] != [first, second, third]
    assert check(decoder, PROMPT, bad_words_ids=[[first]]).tokens[0] != first


def test_streamed_text_and_stop_strings(decoder):
    letters = set(decoder.tokenizer("abcdefghijklmnopqrstuvwxyz").input_ids)
    only_letters = {"suppress_tokens": sorted(set(range(260)) - letters)}
    whole = decoder.ours.generate(PROMPT, **only_letters)
    assert (whole.text, whole.finish_reason) == (decoder.tokenizer.decode(whole.tokens), "length")
    assert list(decoder.ours.stream(PROMPT, prompt_lookup_num_tokens=0, **only_letters)) == list(whole.text)
    stop = whole.text[5:8]
    cut = check(decoder, PROMPT, stop_strings=[stop], **only_letters)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    best = decoder.ours.generate(PROMPT, num_beams=3, **only_letters).text
    assert best[3:5] not in check(decoder, PROMPT, num_beams=3, stop_strings=[best[3:5]], **only_letters).text
    assert decoder.ours.generate("x", forced_bos_token_id=1, stop_strings="<s>").tokens == [1]


def test_a_chat_computes_only_its_new_tokens(decoder, calls):
    messages = [{"role": "user", "content": "hello"}]
    assert decoder.ours.render(messages) == decoder.tokenizer.apply_chat_template(messages, tokenize=False)
    cache = PromptCache()
    first = decoder.ours.generate(messages, reuse=cache)
    assert first.tokens == check(decoder, decoder.ours.render(messages)).tokens
    messages += [{"role": "other", "content": "yes"}, {"role": "user", "content": "why?"}]
    for beams in (1, 2, 1):
        alone = decoder.ours.generate(messages, num_beams=beams)
        calls.clear()
        assert decoder.ours.generate(messages, num_beams=beams, reuse=cache).tokens == alone.tokens
        assert calls[0][0] <= alone.prompt_length - first.prompt_length + 3


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.05, "seed": 1}], ids=["greedy", "sampled"])
def test_guesses_save_calls_and_change_nothing(decoder, calls, settings):
    settings = settings | {"max_new_tokens": 60, "suppress_tokens": list(range(255))}
    plain = decoder.ours.generate(PROMPT, prompt_lookup_num_tokens=0, **settings).tokens
    assert len(calls) == len(plain) == 60
    calls.clear()
    assert decoder.ours.generate(PROMPT, **settings).tokens == plain
    fed = sum(count for (count,) in calls)
    assert len(calls) < 55 and fed > len(PROMPT) + 59  # some guesses were right, and some wrong


def test_requests_join_and_leave_without_changing_each_other(decoder, calls):
    requests = [
        (PROMPT, {"seed": 1, "temperature": 1.5, "max_new_tokens": 20}),
        ("a long prompt, in chunks", {"prefill_chunk_size": 5}),
        ("b", {"num_beams": 3}),
        (PROMPT, {"seed": 2, "temperature": 1.5, "max_new_tokens": 20}),
        ("c", {"suppress_tokens": list(range(255)), "max_new_tokens": 30}),
        ("d", {"max_new_tokens": 0}),
    ]
    alone = [decoder.ours.generate(prompt, **settings) for prompt, settings in requests]
    assert alone[0].tokens != alone[3].tokens and alone[1].tokens == decoder.ours.generate(requests[1][0]).tokens
    calls.clear()
    batch = decoder.ours.batch(max_requests=3)
    texts = {}
    while batch or requests:
        if requests:
            prompt, settings = requests.pop(0)
            texts[batch.add(prompt, **settings)] = ""
        for completion, text in batch.step():
            texts[completion] += text
    assert [(x.tokens, text) for x, text in texts.items()] == [(x.tokens, x.text) for x in alone]
    assert max(map(len, calls)) == 5  # two texts and three beams


def test_a_request_that_fails_or_is_cancelled_leaves_alone(decoder, monkeypatch):
    streams = weakref.WeakSet()
    run = DecoderCalls.run

    def refusing(self, calls):
        streams.update(call.stream for call in calls)
        if any(list(call.tokens) == [9, 9] for call in calls):
            raise ArgumentError("refused")
        return run(self, calls)

    monkeypatch.setattr(DecoderCalls, "run", refusing)
    batch = decoder.ours.batch()
    good, refused, cancelled = (batch.add(prompt) for prompt in (PROMPT, [9, 9], "x"))
    impossible = batch.add("y", suppress_tokens=range(260))
    batch.step()
    cancelled.cancel()
    while batch:
        batch.step()
    assert [x.finish_reason for x in (refused, cancelled, impossible)] == ["error", "cancelled", "error"]
    assert (str(refused.error), len(cancelled.tokens)) == ("refused", 1)
    refused.error = impossible.error = None
    gc.collect()
    assert not streams
    assert good.tokens == decoder.ours.generate(PROMPT).tokens
    with pytest.raises(KernelgenError, match="refused"):
        decoder.ours.generate([9, 9])


def test_an_empty_batch_waits_for_another_threads_request(decoder):
    batch = decoder.ours.batch()
    assert batch.step() == []
    threading.Timer(0.01, batch.add, ["x"], {"max_new_tokens": 1}).start()
    ((completion, _),) = batch.step(wait=60)
    assert completion.done and not batch


def test_the_context_limits_the_text(decoder):
    result = decoder.ours.generate([5] * (CONTEXT - 3), eos_token_id=[])
    assert (len(result.tokens), result.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([5] * CONTEXT, {}, f"context of {CONTEXT}"),
        ([5, -1], {}, "no token -1"),
        ([260], {}, "no token 260"),
        (["two", "texts"], {}, "batch"),
        ("\ud800", {}, "surrogate"),
        ([{"content": "x"}], {}, r"prompt\[0\]"),
        ("long", {"max_length": 3}, "max_length"),
        ("x", {"num_beams": 2, "temperature": 0.5}, "does not sample"),
        ("x", {"bad_words_ids": [[999]]}, "bad_words_ids"),
    ],
)
def test_a_bad_request_is_refused_at_once(decoder, prompt, options, message):
    with pytest.raises(ArgumentError, match=message):
        decoder.ours.stream(prompt, **options)


@pytest.mark.parametrize("gives_all_logits", [graphs.thorough(False), True])
def test_an_onnx_decoder_with_its_files_beside_it(tmp_path, calls, gives_all_logits):
    model = streamed.counting()
    names = {"ids": "input_ids", "mask": "attention_mask"}
    for value in model.graph.input:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        if gives_all_logits and node.op_type == "Slice":
            node.op_type = "Identity"
            del node.input[1:]
    (tmp_path / "onnx").mkdir()
    onnx.save(model, tmp_path / "onnx/model.onnx")
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"context_length": 16}, "search": {"top_k": 9}}))
    generator = TextGenerator(graphs.session(tmp_path / "onnx/model.onnx"))
    tokens = byte_tokenizer().encode("123123").ids
    while len(tokens) < 16:
        tokens.append(int(streamed.expected(streamed.counting, np.array([tokens])).argmax()))
    result = generator.generate("123123", prefill_chunk_size=4)
    assert (result.tokens, result.text) == (tokens[6:], byte_tokenizer().decode(tokens[6:]))
    assert generator.settings.top_k == 9
    assert calls[0] == [4] and (calls[1][0] > 2) == gives_all_logits  # the prompt's end, with a guess after it
    with pytest.raises(ArgumentError, match="no chat template"):
        generator.generate([{"role": "user", "content": "1"}])
    with pytest.raises(ConfigError, match="no decoder"):
        TextGenerator(graphs.session(streamed.counting()))
