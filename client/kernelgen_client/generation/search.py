"""Greedy decoding and sampling, as a coroutine of calls."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence

from kernelgen_client.calling.arguments import Array
from kernelgen_client.generation.calls import Calling, TokenCall
from kernelgen_client.generation.completion import FinishReason
from kernelgen_client.generation.drafts import Drafter
from kernelgen_client.generation.rules import ScoreRules
from kernelgen_client.generation.sampling import Sampler
from kernelgen_client.models.stream import Stream


class TokenSequence:
    """Tokens, and a stream that has had the first `fed` of them."""

    def __init__(self, stream: Stream, tokens: Iterable[int], source: Mapping[str, Array], fed: int = 0) -> None:
        self.stream = stream
        self.tokens = array("q", tokens)
        self.source = source
        self.fed = fed

    def fork(self) -> "TokenSequence":
        return TokenSequence(self.stream.fork(), self.tokens, self.source, self.fed)

    def call(self, guesses: Sequence[int] = ()) -> TokenCall:
        """The call that feeds the remaining tokens, and then the guesses. The caller must make it."""
        past = self.fed
        self.fed = len(self.tokens)
        tokens = [*self.tokens[past:], *guesses]
        return TokenCall(self.stream, past, tokens, 1 + len(guesses), self.source, len(guesses))

    def feed_chunks(self, size: int) -> Calling[None]:
        """Feeds all but a long prompt's last chunk. The batch's other requests go on between the chunks."""
        while len(self.tokens) - self.fed > size:
            yield [TokenCall(self.stream, self.fed, self.tokens[self.fed : self.fed + size], 0, self.source)]
            self.fed += size


def decode(
    sequence: TokenSequence, rules: ScoreRules, sampler: Sampler, drafter: Drafter | None, stops: Callable[[int], bool]
) -> Calling[FinishReason]:
    """Extends the sequence. `stops` is told each new token, and says whether that is the last.

    A guess only saves a call: each token is chosen from its own logits, as it would have been without one.
    """
    tokens = sequence.tokens
    yield from sequence.feed_chunks(rules.settings.prefill_chunk_size)
    while len(tokens) < rules.end:
        room = min(rules.settings.prompt_lookup_num_tokens, rules.end - len(tokens) - 1)
        guesses = drafter.guess(room) if drafter else []
        (rows,) = yield [sequence.call(guesses)]
        cached = sequence.fed + len(rows) - 1
        for scores, guess in zip(rows, [*guesses, None], strict=False):
            rules.apply(scores, tokens)
            token = sampler.choose(scores)
            tokens.append(token)
            if drafter:
                drafter.append(token)
            is_last = stops(token)
            if is_last or token != guess:
                break
        sequence.fed = len(tokens) - 1
        if cached > sequence.fed:
            sequence.stream.truncate(sequence.fed)
        if is_last:
            return "stop"
    return "length"
