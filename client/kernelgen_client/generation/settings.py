"""The settings of a request, under Transformers' names, and how a model's file and the caller give them."""

import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from kernelgen_client.errors import ArgumentError, ConfigError

# These say how Transformers computes or returns a text, and do not change it.
_WITHOUT_EFFECT = frozenset({
    "alignment_heads", "assistant_confidence_threshold", "assistant_lookbehind", "cache_config", "cache_implementation",
    "compile_config", "disable_compile", "is_multilingual", "low_memory", "max_cache_len", "max_matching_ngram_size",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "output_attentions", "output_hidden_states",
    "output_logits", "output_scores", "pad_token_id", "past_present_share_buffer", "prev_sot_token_id",
    "return_dict_in_generate", "target_lookbehind", "transformers_version", "use_cache",
})  # fmt: skip
# Settings that are not implemented are accepted at the value that turns them off. For the others that is 0 or False.
_OFF_AT_ONE = ("encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "num_return_sequences", "typical_p")
_OF_SAMPLING = frozenset({"temperature", "top_k", "top_p", "min_p"})
_OF_SPEECH = frozenset({"language", "task", "return_timestamps"})
_RIVALS = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}  # the second wins where both are set


def _whole(value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"a whole number from {least} up")
    return int(value)


def _count(value: Any) -> int:
    return _whole(value, 1)


def _real(wanted: str, holds: Callable[[float], bool]) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        if isinstance(value, bool) or not (isinstance(value, Real) and math.isfinite(value) and holds(float(value))):
            raise ValueError(wanted)
        return float(value)

    return read


_fraction = _real("a number from 0 to 1", lambda x: 0 <= x <= 1)


def _flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def _text(value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError("a text that is not empty")
    return value


def _some(read: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Reads one value, or a list of them."""
    return lambda x: tuple(map(read, x)) if isinstance(x, Iterable) and not isinstance(x, str) else (read(x),)


_tokens = _some(_whole)


def _suppressed(value: Any) -> tuple[int, ...]:
    """Some of Whisper's files have -1 among these, which stands for no token."""
    return _tokens([x for x in value if x != -1] if isinstance(value, list) else value)


def _early_stopping(value: Any) -> bool | str:
    if value not in (True, False, "never"):
        raise ValueError('True, False or "never"')
    return "never" if value == "never" else bool(value)


def _table(value: Any) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise ValueError("a dict of names and tokens")
    return {_text(name): _whole(token) for name, token in value.items()}


def _forced(value: Any) -> tuple[int | None, ...]:
    """Reads pairs of a place and its token, which is None where the model chooses it."""
    try:
        tokens = dict(value)
        return tuple(None if tokens[i] is None else _whole(tokens[i]) for i in range(1, len(tokens) + 1))
    except (TypeError, ValueError, KeyError):
        raise ValueError("pairs of a place and a token, for each place from 1 up") from None


def _setting(read: Callable[[Any], Any], default: Any = None) -> Any:
    return field(default=default, metadata={"read": read})


@dataclass(frozen=True)
class GenerationSettings:
    max_new_tokens: int | None = _setting(_whole)
    max_length: int | None = _setting(_count)
    min_new_tokens: int | None = _setting(_whole)
    min_length: int = _setting(_whole, 0)
    eos_token_id: tuple[int, ...] = _setting(_tokens, ())
    stop_strings: tuple[str, ...] = _setting(_some(_text), ())
    skip_special_tokens: bool = _setting(_flag, True)

    do_sample: bool = _setting(_flag, False)
    seed: int | None = _setting(_whole)
    temperature: float = _setting(_real("a number from 0 up", lambda x: x >= 0), 1.0)
    top_k: int = _setting(_whole, 50)
    top_p: float = _setting(_fraction, 1.0)
    min_p: float = _setting(_fraction, 0.0)

    num_beams: int = _setting(_count, 1)
    length_penalty: float = _setting(_real("a number from -20 to 20", lambda x: abs(x) <= 20), 1.0)
    early_stopping: bool | str = _setting(_early_stopping, False)
    renormalize_logits: bool = _setting(_flag, False)

    repetition_penalty: float = _setting(_real("a number above 0", lambda x: x > 0), 1.0)
    no_repeat_ngram_size: int = _setting(_whole, 0)
    bad_words_ids: tuple[tuple[int, ...], ...] = _setting(_some(_tokens), ())
    suppress_tokens: tuple[int, ...] = _setting(_suppressed, ())
    begin_suppress_tokens: tuple[int, ...] = _setting(_suppressed, ())
    forced_bos_token_id: int | None = _setting(_whole)
    forced_eos_token_id: tuple[int, ...] = _setting(_tokens, ())
    bos_token_id: int | None = _setting(_whole)
    decoder_start_token_id: int | None = _setting(_whole)

    prompt_lookup_num_tokens: int = _setting(_whole, 7)
    prefill_chunk_size: int = _setting(_count, 512)

    language: str | None = _setting(_text)
    task: str | None = _setting(_text)
    return_timestamps: bool = _setting(_flag, False)
    lang_to_id: Mapping[str, int] | None = _setting(_table)
    task_to_id: Mapping[str, int] | None = _setting(_table)
    forced_decoder_ids: tuple[int | None, ...] = _setting(_forced, ())
    no_timestamps_token_id: int | None = _setting(_whole)
    max_initial_timestamp_index: int | None = _setting(_whole)


_FIELDS = {each.name: each for each in fields(GenerationSettings)}


def _is_ignorable(name: str, value: Any) -> bool:
    if name in _OFF_AT_ONE:
        return value in (None, 1)
    return not value or name.startswith("_") or (name in _WITHOUT_EFFECT and value != "quantized")


def _read(name: str, value: Any) -> Any:
    """None stands for the default."""
    if value is None:
        return _FIELDS[name].default
    try:
        return _FIELDS[name].metadata["read"](value)
    except ValueError as wanted:
        raise ArgumentError(f"{name}: expected {wanted}, got {value!r:.80}") from None


def model_defaults(stored: Mapping[str, Any], given: Mapping[str, Any], is_speech: bool) -> GenerationSettings:
    """The model's stored settings, and over them the caller's. Giving None drops a stored one."""
    kept = {name: value for name, value in stored.items() if name not in given}
    for name, value in kept.items():
        is_implemented = name in _FIELDS and (is_speech or name != "forced_decoder_ids")
        if not (is_implemented or _is_ignorable(name, value)):
            raise ConfigError(
                f"the model's generation settings have {name}={value!r:.80}, which is not implemented. "
                f"To generate without it, pass {name}=None to TextGenerator"
            )
    try:
        settings = GenerationSettings(**{name: _read(name, value) for name, value in kept.items() if name in _FIELDS})
    except ArgumentError as error:
        raise ConfigError(f"the model's generation settings: {error}") from None
    dropped = {name for name in stored.keys() - _FIELDS.keys() if given.get(name) is None}
    return overridden(settings, {name: value for name, value in given.items() if name not in dropped}, is_speech)


def overridden(settings: GenerationSettings, given: Mapping[str, Any], is_speech: bool) -> GenerationSettings:
    """What the caller asks for takes effect, even where another of the old settings would have hidden it."""
    changes = {}
    for name, value in given.items():
        if name in _FIELDS:
            changes[name] = _read(name, value)
        elif not (name in _WITHOUT_EFFECT or name in _OFF_AT_ONE) or not _is_ignorable(name, value):
            similar = difflib.get_close_matches(name, _FIELDS, 1)
            hint = f"did you mean {similar[0]}?" if similar else "docs/generation.md lists them"
            raise ArgumentError(f"{name}: there is no such generation setting; {hint}")
    asked = {name for name in changes if given[name] is not None}
    if not is_speech and (misplaced := asked & {*_OF_SPEECH, "forced_decoder_ids"}):
        raise ArgumentError(f"{min(misplaced)}: only a model that takes audio has this setting")
    implied: dict[str, Any] = {rival: None for name, rival in _RIVALS.items() if name in asked}
    if asked & _OF_SAMPLING:
        implied["do_sample"] = True
    elif changes.get("num_beams", 1) > 1:
        implied["do_sample"] = False
    values = vars(settings) | implied | changes
    if values["temperature"] == 0:
        values["do_sample"] = False
    return GenerationSettings(**values)


def check_request(settings: GenerationSettings, vocabulary: int | None) -> None:
    if settings.do_sample and settings.num_beams > 1:
        raise ArgumentError("num_beams: beam search does not sample; pass do_sample=False or num_beams=1")
    singles = ("forced_bos_token_id", "decoder_start_token_id", "no_timestamps_token_id")
    used = {name: [getattr(settings, name) or 0] for name in singles}
    used["forced_eos_token_id"] = list(settings.forced_eos_token_id)
    used["bad_words_ids"] = [token for word in settings.bad_words_ids for token in word]
    for name, tokens in used.items():
        if vocabulary and max(tokens, default=0) >= vocabulary:
            raise ArgumentError(f"{name}: the model has no token {max(tokens)}, as its vocabulary has {vocabulary}")
