"""A model with its tokenizer and settings, and the way from a caller's prompt to a job."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.fetching.files import StrPath
from kernelgen_client.generation.assets import EXTRA, ModelAssets, files_beside, files_in
from kernelgen_client.generation.batch import Batch, RequestJob
from kernelgen_client.generation.calls import Calling, DecoderCalls
from kernelgen_client.generation.completion import Completion, FinishReason
from kernelgen_client.generation.drafts import Drafter
from kernelgen_client.generation.rules import ScoreRules
from kernelgen_client.generation.search import TokenSequence
from kernelgen_client.generation.settings import GenerationSettings, check_request, model_defaults, overridden
from kernelgen_client.generation.spectrogram import Spectrogram
from kernelgen_client.generation.speech import Transcription
from kernelgen_client.generation.writing import CompletionWriter
from kernelgen_client.onnx import InferenceSession


class PromptCache:
    """Keeps the KV cache of the last request that used it. The next one computes only the tokens that differ."""

    def __init__(self) -> None:
        self._kept: tuple[InferenceSession, TokenSequence] | None = None

    def _resume(self, session: InferenceSession, prompt: Sequence[int]) -> TokenSequence | None:
        if not self._kept:
            return None
        owner, kept = self._kept
        if owner is not session:
            raise ArgumentError("reuse: this PromptCache belongs to another model")
        most = min(kept.fed, len(prompt) - 1)  # the last token is fed again, for its logits
        shared = next((place for place in range(most) if kept.tokens[place] != prompt[place]), most)
        if not shared:
            return None
        stream = kept.stream.fork()
        stream.truncate(shared)
        return TokenSequence(stream, prompt, {}, shared)


class TextGenerator:
    """`model` is a .kgm file from Transformers, an ONNX decoder, or a session of either. Threads may share it.

    `folder` has the tokenizer and the settings. By default they come from the .kgm file, or from beside the model.
    `defaults` replace the model's generation settings.
    """

    def __init__(self, model: InferenceSession | StrPath, *, folder: StrPath | None = None, **defaults: Any) -> None:
        if isinstance(model, str | os.PathLike):
            if os.path.isdir(model):
                raise ConfigError(
                    f"{model} is a folder; name its ONNX decoder, or write a file with `kernelgen compile`"
                )
            model = InferenceSession(model)
        if not isinstance(model, InferenceSession):
            raise ArgumentError(f"model: expected a path or an InferenceSession, got a {type(model).__name__}")
        self.session = model
        self._calls = DecoderCalls(model)
        self._assets = assets = ModelAssets(_files_of(model, folder))
        self.tokenizer = assets.tokenizer()
        stated = model.get_modelmeta().custom_metadata_map.get("context_length", "")
        self.context_length = int(stated) if stated.isdecimal() else assets.context_length()
        self._spectrogram = Spectrogram(assets) if self._calls.encoder_input == "input_features" else None
        self.sampling_rate = self._spectrogram.sampling_rate if self._spectrogram else None
        self.settings = model_defaults(assets.settings(self.tokenizer), defaults, bool(self._spectrogram))

    def generate(self, prompt: Any, **options: Any) -> Completion:
        """`prompt` is a text, a list of messages, a list of tokens, or a speech model's audio.

        The options are generation settings, `reuse` for a PromptCache, and `chat_template_kwargs`.
        """
        batch = self.batch()
        completion = batch.add(prompt, **options)
        for _ in _pieces(batch):
            pass
        return completion

    def stream(self, prompt: Any, **options: Any) -> Iterator[str]:
        """Yields the text of `generate` in pieces, as it comes."""
        batch = self.batch()
        batch.add(prompt, **options)
        return _pieces(batch)

    def batch(self, max_requests: int | None = None) -> Batch:
        """Requests beyond `max_requests` wait for others to leave."""
        return Batch(self._calls, self._job_for, max_requests)

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The chat template's text for these messages. The variables may be `tools`, for instance."""
        return str(self._template.render(messages, variables))

    @functools.cached_property
    def _template(self) -> Any:
        source = self._assets.chat_template()
        if source is None:
            raise ArgumentError("prompt: the model has no chat template, so give it a text and not messages")
        try:
            from kernelgen_client.generation.chat import ChatTemplate
        except ModuleNotFoundError:
            raise ConfigError(f"a chat template {EXTRA}") from None
        return ChatTemplate(source, self._assets.special_tokens())

    def _job_for(
        self,
        prompt: Any,
        *,
        reuse: PromptCache | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **given: Any,
    ) -> RequestJob:
        calls = self._calls
        settings = overridden(self.settings, given, bool(self._spectrogram))
        check_request(settings, calls.vocabulary)
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt[:1])
        if chat_template_kwargs and not is_chat:
            raise ArgumentError("chat_template_kwargs: the prompt is not a list of messages")
        if settings.stop_strings and not self.tokenizer:
            raise ArgumentError("stop_strings: the model has no tokenizer")
        if reuse is not None and not isinstance(reuse, PromptCache):
            raise ArgumentError(f"reuse: expected a PromptCache, got a {type(reuse).__name__}")
        if reuse and (calls.encoder_input or not calls.can_rewind):
            raise ArgumentError("reuse: this needs a decoder without an encoder, whose cache keeps every token")
        if calls.encoder_input and settings.decoder_start_token_id is None:
            if settings.bos_token_id is None:
                raise ArgumentError("decoder_start_token_id: the model's settings lack it, so give it")
            settings = overridden(settings, {"decoder_start_token_id": settings.bos_token_id}, False)
        if self._spectrogram:
            speech = Transcription(calls, self._spectrogram, self.tokenizer, settings, self.context_length, prompt)
            return RequestJob(speech.completion, speech.run())

        if is_chat:  # the template writes the special tokens
            prompt = self._encode(self.render(prompt, **chat_template_kwargs or {}), add_special_tokens=False)
        tokens = self._tokens_of(prompt, settings)
        writer = CompletionWriter(self.tokenizer, settings, () if is_chat or calls.encoder_input else tokens)
        writer.completion.prompt_length = len(tokens)
        rules = ScoreRules(settings, 1 if calls.encoder_input else len(tokens), self.context_length)
        if self.context_length and rules.start >= self.context_length:
            raise ArgumentError(f"prompt: its {len(tokens)} tokens fill the model's context of {self.context_length}")
        if rules.start >= rules.end and settings.max_new_tokens is None:
            raise ArgumentError(f"max_length: the prompt's {rules.start} tokens reach {rules.end}; give max_new_tokens")
        return RequestJob(writer.completion, self._continue(tokens, writer, rules, reuse))

    def _continue(
        self, tokens: list[int], writer: CompletionWriter, rules: ScoreRules, reuse: PromptCache | None
    ) -> Calling[FinishReason]:
        settings = rules.settings
        if self._calls.encoder_input:
            source = {self._calls.encoder_input: np.array([tokens], np.int64)}
            sequence = TokenSequence(self.session.stream(), [settings.decoder_start_token_id or 0], source)
        else:
            resumed = reuse._resume(self.session, tokens) if reuse else None
            sequence = resumed or TokenSequence(self.session.stream(), tokens, {})
        is_guessing = self._calls.can_check_guesses and settings.prompt_lookup_num_tokens and settings.num_beams == 1
        reason = yield from writer.generate(sequence, rules, Drafter(tokens) if is_guessing else None)
        if reuse:
            reuse._kept = self.session, sequence
        return reason

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not self.tokenizer:
            raise ArgumentError("prompt: the model has no tokenizer.json; give tokens, or name its `folder`")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"prompt: character {error.start} is half of a surrogate pair") from None
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _tokens_of(self, prompt: Any, settings: GenerationSettings) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._encode(prompt, add_special_tokens=True)
        tokens = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not (isinstance(tokens, list | tuple) and all(isinstance(x, int | np.integer) for x in tokens)):
            raise ArgumentError(
                f"prompt: expected a text, a list of messages or a list of tokens, got {prompt!r:.80}. "
                "Several prompts go into a `batch()`"
            )
        if not tokens and settings.bos_token_id is None:
            raise ArgumentError("prompt: it is empty, and the model has no token to begin with")
        tokens = [int(token) for token in tokens or [settings.bos_token_id or 0]]
        vocabulary = self._calls.vocabulary or 2**31
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < vocabulary:
                raise ArgumentError(f"prompt: the model has no token {token}, as its vocabulary has {vocabulary}")
        return tokens


def _files_of(session: InferenceSession, folder: StrPath | None) -> Mapping[str, bytes]:
    if folder is not None:
        return {**session.attachments, **files_in(Path(folder))}
    if session.attachments or not session._model_path:
        return session.attachments
    return files_beside(Path(session._model_path))


def _pieces(batch: Batch) -> Iterator[str]:
    while batch:
        for completion, text in batch.step():
            if text:
                yield text
            if completion.error:
                raise completion.error
