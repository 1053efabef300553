"""Runs the search that the settings ask for, and writes its tokens and text into a completion."""

from collections.abc import Sequence
from typing import Any

from kernelgen_client.generation.beams import FinishedBeam, search_beams
from kernelgen_client.generation.calls import Calling
from kernelgen_client.generation.completion import Completion, FinishReason, Hypothesis
from kernelgen_client.generation.drafts import Drafter
from kernelgen_client.generation.rules import ScoreRules
from kernelgen_client.generation.sampling import Sampler
from kernelgen_client.generation.search import TokenSequence, decode
from kernelgen_client.generation.settings import GenerationSettings
from kernelgen_client.generation.text import TextWriter


class CompletionWriter:
    """`continued` is the prompt, if the text goes on from it. Tokens from `first_hidden` up have no text."""

    def __init__(
        self, tokenizer: Any, settings: GenerationSettings, continued: Sequence[int] = (), first_hidden: int = 2**63
    ) -> None:
        self.completion = Completion()
        self._text = TextWriter(tokenizer, settings, continued)
        self._sampler = Sampler(settings)
        self._settings = settings
        self._first_hidden = first_hidden
        self._ends = set(settings.eos_token_id)
        for stop in settings.stop_strings:  # the text does not show a special token, so it must stop as a token
            token = tokenizer.token_to_id(stop)
            if token is not None and not tokenizer.decode([token], skip_special_tokens=True):
                self._ends.add(token)

    def write(self, token: int) -> bool:
        """Returns whether the completion ends with this token."""
        self.completion.tokens.append(token)
        if token in self._ends:
            return True
        if token < self._first_hidden:
            self.completion.text += self._text.write(token)
        return self._text.is_stopped

    def flush(self) -> None:
        self.completion.text += self._text.flush()

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._text.whole(self._shown(tokens))[0]

    def _shown(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if token not in self._ends and token < self._first_hidden]

    def _stops(self, tokens: Sequence[int]) -> bool:
        return tokens[-1] in self._ends or (
            bool(self._settings.stop_strings) and self._text.whole(self._shown(tokens))[1]
        )

    def generate(self, sequence: TokenSequence, rules: ScoreRules, drafter: Drafter | None) -> Calling[FinishReason]:
        """Writes each token as soon as it is certain, which for beams is at the end."""
        if self._settings.num_beams == 1:
            reason = yield from decode(sequence, rules, self._sampler, drafter, self.write)
        else:
            beams = yield from search_beams(sequence, rules, self._stops)
            self.completion.beams = [Hypothesis(self.text_of(x.tokens), x.tokens, x.score) for x in beams]
            for token in beams[0].tokens:
                self.write(token)
            reason = beams[0].reason
        self.flush()
        return reason

    def propose(self, sequence: TokenSequence, rules: ScoreRules, drafter: Drafter | None) -> Calling[FinishedBeam]:
        """Writes nothing. Returns the best tokens, without the one that ends them."""
        if self._settings.num_beams == 1:
            reason = yield from decode(sequence, rules, self._sampler, drafter, self._ends.__contains__)
            best = FinishedBeam(0.0, list(sequence.tokens[rules.start :]), reason)
        else:
            best = (yield from search_beams(sequence, rules, lambda tokens: tokens[-1] in self._ends))[0]
        return best._replace(tokens=best.tokens[:-1]) if best.reason == "stop" else best
