"""What the settings do to the next token's scores, in the order in which Transformers does it."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.generation.settings import GenerationSettings

_USUAL_NEW_TOKENS = 512  # where neither the settings nor the model limit the length
ExtraRule = Callable[[Array, Sequence[int]], None]  # changes the scores, given the new tokens so far


class ScoreRules:
    """The rules for one text. `start` is the length of the decoder's prompt, and `end` the text's greatest length."""

    def __init__(
        self, settings: GenerationSettings, start: int, context_length: int | None, extra: ExtraRule | None = None
    ) -> None:
        self.settings = settings
        self.start = start
        if settings.max_new_tokens is not None:
            self.end = start + settings.max_new_tokens
        else:
            self.end = settings.max_length or context_length or start + _USUAL_NEW_TOKENS
        self.end = min(self.end, context_length or self.end)
        self._extra = extra
        self._shortest = settings.min_length if settings.min_new_tokens is None else start + settings.min_new_tokens
        self._first_free = start + 1 if start == 1 and settings.forced_bos_token_id is not None else start
        self._suppressed = np.array(settings.suppress_tokens, np.int64)
        self._bad_words = [
            word for word in settings.bad_words_ids if len(word) > 1 or (word and word[0] not in settings.eos_token_id)
        ]

    def apply(self, scores: Array, tokens: Sequence[int]) -> None:
        """Changes the scores of the token that follows `tokens`, which begin with the prompt."""
        settings = self.settings
        if settings.repetition_penalty != 1:
            seen = np.array(tokens)
            penalty = np.float32(settings.repetition_penalty)
            own = scores[seen]
            scores[seen] = np.where(own < 0, own * penalty, own / penalty)
        if settings.no_repeat_ngram_size:
            scores[_repeats(np.array(tokens), settings.no_repeat_ngram_size)] = -np.inf
        for *before, last in self._bad_words:
            if not before or list(tokens[-len(before) :]) == before:
                scores[last] = -np.inf
        if len(tokens) < self._shortest:
            _forbid(scores, settings.eos_token_id)
        if len(tokens) == 1 and settings.forced_bos_token_id is not None:
            _force(scores, [settings.forced_bos_token_id])
        if len(tokens) == self.end - 1 and settings.forced_eos_token_id:
            _force(scores, settings.forced_eos_token_id)
        if len(self._suppressed):
            _forbid(scores, self._suppressed)
        if len(tokens) == self._first_free:
            _forbid(scores, settings.begin_suppress_tokens)
        if self._extra:
            self._extra(scores, tokens[self.start :])


def _forbid(scores: Array, tokens: Sequence[int] | Array) -> None:
    """As in Transformers, a token beyond the vocabulary is no error here."""
    places = np.asarray(tokens, np.int64)
    scores[places[places < len(scores)]] = -np.inf


def _force(scores: Array, tokens: Sequence[int]) -> None:
    scores[:] = -np.inf
    scores[list(tokens)] = 0


def _repeats(tokens: Array, size: int) -> Array:
    """The tokens that would complete an n-gram of that size for the second time."""
    count = len(tokens) - size + 1
    if count <= 0:
        return tokens[:0]
    matches = np.ones(count, bool)
    for offset in range(size - 1):
        matches &= tokens[offset : offset + count] == tokens[count + offset]
    repeats: Array = tokens[size - 1 :][matches]
    return repeats
