"""What a request has produced so far."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Hypothesis(NamedTuple):
    """A finished beam. Its score is its log probability over its length to the power of `length_penalty`."""

    text: str
    tokens: list[int]
    score: float


class TimedText(NamedTuple):
    """A stretch of a transcript, with its times in seconds."""

    start: float
    end: float
    text: str


@dataclass(eq=False)
class Completion:
    """A request, and its result. The steps of its batch fill it in."""

    text: str = ""
    tokens: list[int] = field(default_factory=list, repr=False)
    finish_reason: FinishReason | None = None
    error: Exception | None = field(default=None, repr=False)
    prompt_length: int = 0
    beams: list[Hypothesis] = field(default_factory=list, repr=False)
    language: str | None = field(default=None, repr=False)
    segments: list[TimedText] = field(default_factory=list, repr=False)
    is_cancelled: bool = field(default=False, repr=False)

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    def cancel(self) -> None:
        """Makes the request leave its batch at the next step. Any thread may call this."""
        self.is_cancelled = True
