"""Transcription as Whisper does it: its prompt, its language, its timestamps, and audio of many windows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, ConfigError
from kernelgen_client.generation.calls import Calling, DecoderCalls
from kernelgen_client.generation.completion import FinishReason, TimedText
from kernelgen_client.generation.drafts import Drafter
from kernelgen_client.generation.rules import ScoreRules
from kernelgen_client.generation.sampling import log_sum_exp
from kernelgen_client.generation.search import TokenSequence
from kernelgen_client.generation.settings import GenerationSettings
from kernelgen_client.generation.spectrogram import Spectrogram
from kernelgen_client.generation.writing import CompletionWriter

_FRAMES_PER_TIMESTAMP = 2  # the stride of the encoder's convolutions
_NO_TOKEN = 2**62


class Transcription:
    def __init__(
        self,
        calls: DecoderCalls,
        spectrogram: Spectrogram,
        tokenizer: Any,
        settings: GenerationSettings,
        context_length: int | None,
        audio: Any,
    ) -> None:
        self._calls = calls
        self._spectrogram = spectrogram
        self._settings = settings
        self._context_length = context_length
        samples = spectrogram.samples_of(audio)
        self._seconds = len(samples) / spectrogram.sampling_rate
        self._mels = spectrogram.of(samples)
        self._has_timestamps = settings.return_timestamps or self._mels.shape[1] > spectrogram.window_frames
        if self._has_timestamps and settings.no_timestamps_token_id is None:
            raise ConfigError("timestamps and long audio need no_timestamps_token_id, which the model's settings lack")
        self._first_timestamp = (settings.no_timestamps_token_id or _NO_TOKEN) + 1
        self._prompt = _prompt(settings, self._has_timestamps)
        self._writer = CompletionWriter(tokenizer, settings, first_hidden=self._first_timestamp)
        self.completion = self._writer.completion
        self.completion.prompt_length = len(self._prompt)

    def run(self) -> Calling[FinishReason]:
        if not self._seconds:
            return "stop"
        sequence = self._window(0)
        prompt = yield from self._prompt_with_language(sequence)
        settings = self._settings
        if settings.max_length:  # for Whisper, Transformers does not count the prompt
            settings = replace(settings, max_length=settings.max_length + len(prompt))
        extra = self._rule_of_timestamps if self._has_timestamps else None
        rules = ScoreRules(settings, len(prompt), self._context_length, extra)
        if not self._has_timestamps:
            sequence.tokens.extend(prompt[len(sequence.tokens) :])
            return (yield from self._writer.generate(sequence, rules, self._drafter()))

        frame = 0
        while True:
            sequence.tokens.extend(prompt[len(sequence.tokens) :])
            best = yield from self._writer.propose(sequence, rules, self._drafter())
            tokens, frame = self._take_segments(best.tokens, frame)
            is_stopped = any(self._writer.write(token) for token in tokens)
            if is_stopped or frame >= self._mels.shape[1]:
                self._writer.flush()
                return "stop" if is_stopped else best.reason
            sequence = self._window(frame)

    def _drafter(self) -> Drafter | None:
        return Drafter(()) if self._calls.can_check_guesses else None

    def _window(self, frame: int) -> TokenSequence:
        size = self._spectrogram.window_frames
        mels = self._mels[None, :, frame : frame + size]
        source = {"input_features": np.pad(mels, ((0, 0), (0, 0), (0, size - mels.shape[2])))}
        return TokenSequence(self._calls.session.stream(), (), source)

    def _prompt_with_language(self, sequence: TokenSequence) -> Calling[list[int]]:
        """The language is the likeliest to follow the first token. The sequence keeps that call's work."""
        prompt = list(self._prompt)
        languages = {token: name for name, token in (self._settings.lang_to_id or {}).items()}
        if None in prompt:
            sequence.tokens.append(prompt[0] or 0)
            ((scores,),) = yield [sequence.call()]
            prompt[1] = max(languages, key=scores.__getitem__)
        tokens = [token for token in prompt if token is not None]
        self.completion.language = next((languages[x].strip("<|>") for x in tokens if x in languages), None)
        return tokens

    def _rule_of_timestamps(self, scores: Array, tokens: Sequence[int]) -> None:
        """Timestamps begin the text, never go back, and come in pairs: one ends a segment, and one begins the next."""
        first = self._first_timestamp
        settings = self._settings
        scores[first - 1] = -np.inf
        stamps = [token for token in tokens if token >= first]
        is_after_stamp = bool(tokens) and tokens[-1] >= first
        has_ended_segment = is_after_stamp and len(tokens) > 1 and tokens[-2] < first
        if has_ended_segment:
            scores[: min(settings.eos_token_id, default=first)] = -np.inf
        elif is_after_stamp:
            scores[first:] = -np.inf
        if stamps:
            scores[first : stamps[-1] if has_ended_segment else stamps[-1] + 1] = -np.inf
        if not tokens:
            scores[:first] = -np.inf
            if settings.max_initial_timestamp_index is not None:
                scores[first + settings.max_initial_timestamp_index + 1 :] = -np.inf
        if log_sum_exp(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf

    def _take_segments(self, tokens: list[int], frame: int) -> tuple[list[int], int]:
        """Records a window's whole segments. Returns their tokens, and the frame at which the next window begins."""
        first = self._first_timestamp
        window_end = min(frame + self._spectrogram.window_frames, self._mels.shape[1])

        def frame_of(stamp: int) -> int:
            return frame + (stamp - first) * _FRAMES_PER_TIMESTAMP

        is_stamp = [token >= first for token in tokens]
        cuts = [place + 1 for place, pair in enumerate(pairwise(is_stamp)) if all(pair)]
        if not cuts:
            last = max(tokens, default=first)
            self._record(frame, frame_of(last) if last > first else window_end, tokens)
            return tokens, window_end
        is_complete = is_stamp[-2:] == [False, True]
        for start, end in pairwise([0, *cuts, len(tokens)] if is_complete else [0, *cuts]):
            self._record(frame_of(tokens[start]), frame_of(tokens[end - 1]), tokens[start:end])
        if is_complete:
            return tokens, window_end
        # The window's end has cut the last segment, so the next window hears it again.
        resume = frame_of(tokens[cuts[-1] - 1])
        return tokens[: cuts[-1] + 1], resume if resume > frame else window_end

    def _record(self, start: int, end: int, tokens: Sequence[int]) -> None:
        seconds = self._spectrogram.frame_seconds
        self.completion.segments.append(
            TimedText(round(start * seconds, 6), round(end * seconds, 6), self._writer.text_of(tokens))
        )


def _prompt(settings: GenerationSettings, has_timestamps: bool) -> list[int | None]:
    """The decoder's first tokens, with None for a language that must be detected."""
    languages = settings.lang_to_id or {}
    tasks = settings.task_to_id or {}
    forced: list[int | None] = list(settings.forced_decoder_ids)
    if settings.language or settings.task:
        forced = [None]
        if settings.language:
            code = settings.language.strip().lower().strip("<|>")
            forced = [_token_for("language", code, {name.strip("<|>"): x for name, x in languages.items()})]
        if settings.task or tasks:
            forced.append(_token_for("task", settings.task or "transcribe", tasks))
    prompt = [settings.decoder_start_token_id]
    if languages and (not forced or forced[0] is None):
        prompt.append(None)
    prompt += [token for token in forced if token not in (None, settings.no_timestamps_token_id)]
    if not has_timestamps and settings.no_timestamps_token_id is not None:
        prompt.append(settings.no_timestamps_token_id)
    return prompt


def _token_for(setting: str, name: str, tokens: Any) -> int:
    if name not in tokens:
        known = f"expected one of {' '.join(tokens)}" if tokens else "the model has no choice of it"
        raise ArgumentError(f"{setting}: {known}, got {name!r}")
    return int(tokens[name])
