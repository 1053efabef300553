"""Guesses the next tokens from an earlier place that ends as the text does now. This is known as prompt lookup."""

from collections.abc import Iterable

_KEY = 3  # the fewest tokens that must match


class Drafter:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._ends: dict[tuple[int, ...], int] = {}  # where each run of tokens last ended
        self._source: int | None = None  # the place of the token that should come next
        self._matched = 0  # how many tokens before that place are the text's last
        for token in tokens:
            self.append(token)

    def append(self, token: int) -> None:
        tokens = self._tokens
        tokens.append(token)
        key = tuple(tokens[-_KEY:])
        if self._source is not None and tokens[self._source] == token:
            self._source += 1
            self._matched += 1
        else:
            self._source = self._ends.get(key)
            self._matched = _KEY
        self._ends[key] = len(tokens)

    def guess(self, most: int) -> list[int]:
        """Each guess costs a row in the call, so a short match gets few."""
        if self._source is None:
            return []
        count = max(0, min(most, self._matched // 2))
        following = self._tokens[self._source : self._source + count]
        return (following * count)[:count]  # a match that reaches the end of the text is a cycle
