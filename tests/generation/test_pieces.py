"""The parts of generation that need no model: choosing tokens, writing text, settings and chat templates."""

import itertools
import json
import random

import numpy as np
import pytest

from kernelgen_client import ArgumentError, ConfigError, KernelgenError
from kernelgen_client.generation.assets import ModelAssets
from kernelgen_client.generation.drafts import Drafter
from kernelgen_client.generation.sampling import Sampler, largest
from kernelgen_client.generation.settings import GenerationSettings, model_defaults, overridden
from kernelgen_client.generation.text import TextWriter
from support import needs
from support.texts import byte_tokenizer, piece_tokenizer


@pytest.mark.parametrize("size", [5, 4096, 50_257])
@pytest.mark.parametrize("count", [1, 10, 700])
def test_the_largest_scores_come_with_their_ties(size, count):
    scores = np.random.default_rng(size).standard_normal(size, np.float32).round(2)
    scores[-1] = 9  # beyond the last whole row
    least = np.sort(scores)[-min(count, size)]
    assert largest(scores, count).tolist() == np.flatnonzero(scores >= least).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0, "temperature": 2.0},
        {"top_k": 4, "temperature": 0.7},
        {"top_k": 0, "top_p": 0.7},
        {"top_k": 6, "top_p": 0.8, "min_p": 0.3, "temperature": 1.5},
        {"top_k": 0, "min_p": 0.2},
    ],
    ids=str,
)
def test_sampling_has_the_distribution_of_transformers(settings):
    torch = needs.module("torch")
    warpers = needs.module("transformers.generation.logits_process")
    scores = np.full(2100, -np.inf, np.float32)
    scores[[2099, 0, 1023, 1024, 7, 1500, 2048, 9]] = np.linspace(2, -1, 8)
    expected = torch.tensor(scores)[None]
    kinds = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, kind in kinds.items():
        if settings.get(name):
            expected = getattr(warpers, f"{kind}LogitsWarper")(settings[name])(None, expected)
    chances = expected.softmax(1)[0].numpy()
    sampler = Sampler(GenerationSettings(do_sample=True, seed=0, **settings))
    draws = 1500
    counts = np.bincount([sampler.choose(scores) for _ in range(draws)], minlength=len(scores))
    assert ((counts > 0) == (chances > 0)).all()
    assert (abs(counts - draws * chances) <= 4 * np.sqrt(draws * chances * (1 - chances))).all()


@pytest.mark.parametrize(
    ("settings", "share"), [({}, 0.5), ({"top_p": 0.7}, 0.375), ({"top_p": 0.45}, 0), ({"min_p": 5e-5}, 0.375)], ids=str
)
def test_a_long_tail_of_unlikely_tokens_gets_its_share(settings, share):
    weights = np.repeat([1, 6e-5, 4e-5], [1, 10_000, 10_000])
    sampler = Sampler(GenerationSettings(do_sample=True, seed=0, top_k=0, temperature=2.0, **settings))
    scores = 2 * np.log(weights).astype(np.float32)
    tokens = np.array([sampler.choose(scores) for _ in range(1500)])
    assert np.mean(tokens > 0) == pytest.approx(share, rel=0.1)
    assert np.mean(tokens > 10_000) == pytest.approx(0 if settings else 0.2, rel=0.2)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "nan"), (np.inf, "inf"), (-np.inf, "rule out every token")])
def test_scores_without_a_best_one_are_an_error(value, message):
    with pytest.raises(KernelgenError, match=message):
        Sampler(GenerationSettings()).choose(np.array([-np.inf, value], np.float32))


def pieces_of(tokenizer, tokens, continued=(), **settings):
    writer = TextWriter(tokenizer, GenerationSettings(**settings), continued)
    pieces = []
    for token in tokens:
        pieces.append(writer.write(token))
        if writer.is_stopped:
            break
    return [*pieces, writer.flush()]


@pytest.mark.parametrize("make", [byte_tokenizer, piece_tokenizer])
def test_pieces_split_no_character_and_show_no_stop_string(make):
    tokenizer = make()
    draw = random.Random(0)
    for _ in range(200):
        text = "a" + "".join(draw.choices(["a", "b", " a", " ", "é", "語", "🙂"], k=12))
        stop = "".join(draw.choices(["a", "b", " ", "語"], k=draw.randint(1, 3)))
        tokens = tokenizer.encode(text).ids
        assert "".join(pieces_of(tokenizer, tokens)) == text
        assert "".join(pieces_of(tokenizer, tokens, stop_strings=(stop,))) == text.partition(stop)[0]


def test_a_continuation_keeps_its_leading_space():
    tokenizer = piece_tokenizer()
    words = tokenizer.encode("a a").ids
    assert "".join(pieces_of(tokenizer, words)) == "a a"
    assert "".join(pieces_of(tokenizer, words, tokenizer.encode("a語").ids)) == " a a"


def test_text_is_held_back_only_while_it_may_be_a_stop_string():
    tokenizer = byte_tokenizer()
    assert pieces_of(tokenizer, tokenizer.encode("x<<y<").ids, stop_strings=("<e>",)) == ["x", "", "<", "<y", "", "<"]
    assert pieces_of(tokenizer, tokenizer.encode("xé").ids[:-1]) == ["x", "", "\ufffd"]


def test_guesses_grow_with_the_match():
    drafter = Drafter([*range(20), 0, 1])
    counts = []
    for token in range(2, 12):
        drafter.append(token)
        guesses = drafter.guess(4)
        assert guesses == list(range(token + 1, token + 1 + len(guesses)))
        counts.append(len(guesses))
    assert counts == [1, 2, 2, 3, 3, 4, 4, 4, 4, 4]
    assert Drafter(itertools.islice(itertools.cycle([5, 6]), 14)).guess(5) == [5, 6, 5, 6, 5]
    assert Drafter([1, 2, 3, 4]).guess(4) == []


def test_a_stored_setting_that_would_be_ignored_is_an_error():
    harmless = {"typical_p": 1.0, "num_beam_groups": 1, "eta_cutoff": 0.0, "use_cache": True, "_from_model_config": 1}
    assert model_defaults(harmless | {"top_k": 20}, {}, False) == GenerationSettings(top_k=20)
    for name, value in {"typical_p": 0.9, "forced_decoder_ids": [[1, 5]], "cache_implementation": "quantized"}.items():
        with pytest.raises(ConfigError, match=f"pass {name}=None"):
            model_defaults({name: value}, {}, False)
        assert model_defaults({name: value}, {name: None}, False) == GenerationSettings()
    with pytest.raises(ConfigError, match="top_p: expected"):
        model_defaults({"top_p": 2}, {}, False)


def test_what_the_caller_gives_takes_effect():
    stored = GenerationSettings(max_new_tokens=9)
    assert overridden(stored, {"max_length": 5}, False) == GenerationSettings(max_length=5)
    assert overridden(stored, {"top_p": 0.5}, False).do_sample
    assert not overridden(stored, {"top_p": 0.5, "do_sample": False}, False).do_sample
    for greedy in ({"temperature": 0}, {"num_beams": 2}):
        assert not overridden(GenerationSettings(do_sample=True), greedy, False).do_sample


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"typical_p": 0.5}, "no such generation setting"),
        ({"temperature": float("nan")}, "temperature: expected"),
        ({"top_k": -1}, "top_k: expected"),
        ({"max_new_tokens": 2.5}, "whole number"),
        ({"do_sample": "false"}, "True or False"),
        ({"stop_strings": [""]}, "not empty"),
        ({"language": "en"}, "takes audio"),
    ],
)
def test_bad_settings(given, message):
    with pytest.raises(ArgumentError, match=message):
        overridden(GenerationSettings(), given, False)


def test_files_as_people_save_them():
    config = {"eos_token": {"content": "</s>"}, "add_bos_token": True}
    config["chat_template"] = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    assets = ModelAssets({"tokenizer_config.json": json.dumps(config).encode("utf-8-sig")})
    assert (assets.special_tokens(), assets.chat_template()) == ({"eos_token": "</s>"}, "yes")
    assert assets.settings(byte_tokenizer()) == {"eos_token_id": 2}


def rendered(source, messages=({"role": "user", "content": "hi"},), **variables):
    needs.module("jinja2")
    from kernelgen_client.generation.chat import ChatTemplate

    return ChatTemplate(source, {"bos_token": "<s>"}).render(messages, variables)


def test_templates_render_as_in_transformers():
    source = """{{ bos_token }}{% set seen = namespace(count=0) %}
    {% if tools is not none %}{{ tools | tojson(indent=1) }}{{ dict(a=1) }}{% endif %}
    {% for message in messages %}
        {% if message.role == 'system' %}{% continue %}{% endif %}
        {% set seen.count = seen.count + 1 %}
        {% generation %}
    [{{ message.content }}|{{ message.reasoning_content }}]
        {% endgeneration %}
    {% endfor %}
    {% if add_generation_prompt %}{{ seen.count }} {{ strftime_now('%%') }}{% endif %}
    """
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "{{ 1 }} <é>", "thinking": "hm"}]
    tools = [{"name": "<ü>", "description": "b"}]
    utilities = needs.module("transformers.utils.chat_template_utils")
    (expected,), _ = utilities.render_jinja_template(
        [messages], tools=tools, chat_template=source, add_generation_prompt=True, bos_token="<s>"
    )
    assert rendered(source, messages, tools=tools) == expected


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__base__ }}", "{{ messages.pop() }}", "{{ namespace(__html__=1) }}", "{% if %}"]
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(ConfigError, match="chat template"):
        rendered(source)


def test_a_template_may_refuse_the_messages():
    with pytest.raises(ArgumentError, match="roles must alternate"):
        rendered("{{ raise_exception('roles must alternate') }}")
