"""Turns tokens into text as they come, in pieces that split no character and show no part of a stop string."""

from collections.abc import Sequence
from typing import Any

from kernelgen_client.generation.settings import GenerationSettings

_INCOMPLETE = "\ufffd"  # what a decoder makes of a character's first bytes


class TextWriter:
    """A token's text depends on those before it, so each is decoded after the tokens of the last piece.

    `continued` is the prompt, if the text goes on from it. Without it, many tokenizers drop a leading space.
    """

    def __init__(self, tokenizer: Any, settings: GenerationSettings, continued: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        self._stops = settings.stop_strings
        self._context = next(([x] for x in reversed(continued) if self._decode([x]).strip(_INCOMPLETE)), [])
        self._window = list(self._context)
        self._settled = len(self._window)  # the window's tokens whose characters have all been taken
        self._taken = len(self._decode(self._window))
        self._held = ""  # the end of the text, which may be the start of a stop string
        self.is_stopped = False

    def _decode(self, tokens: Sequence[int]) -> str:
        if not self._tokenizer:
            return ""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=self._settings.skip_special_tokens))

    def write(self, token: int) -> str:
        """Returns the text that has become certain."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)
        new = complete[self._taken :]
        self._taken += len(new)
        if new and complete == decoded:
            del self._window[: self._settled]
            self._settled = len(self._window)
            self._taken = len(self._decode(self._window))
        return self._release(new)

    def flush(self) -> str:
        """Returns what was held back, now that no token follows."""
        if self.is_stopped:
            return ""
        return self._release(self._decode(self._window)[self._taken :]) + self._held

    def whole(self, tokens: Sequence[int]) -> tuple[str, bool]:
        """The text of these tokens alone, and whether a stop string has cut it. This changes nothing."""
        text = self._decode([*self._context, *tokens])[len(self._decode(self._context)) :]
        end = self._first_stop(text)
        return text[:end], end is not None

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)

    def _release(self, new: str) -> str:
        text = self._held + new
        end = self._first_stop(text)
        if end is not None:
            self.is_stopped = True
            self._held = ""
            return text[:end]
        starts = range(len(text) if self._stops else 0)
        end = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[end:]
        return text[:end]
