"""The list of cached kernels: which of them this service can serve, and which match a search."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from .models import Summary

_BATCH = 32  # entries that are read at once; requests for kernels get the disk between batches
_SHORTEST_KEY = 4


class Listing(NamedTuple):
    summaries: list[Summary]
    matches: int
    usable: int
    unusable: int


class Catalogue:
    """Each entry is read once, since its key fixes its content."""

    def __init__(self, read: Callable[[Sequence[str]], Awaitable[list[Summary | None]]]) -> None:
        """`read` gives None for an entry that is damaged, or sealed with another signing key."""
        self._read = read
        self._known: dict[str, tuple[str, Summary] | None] = {}  # each with its description
        self._reading = asyncio.Lock()  # so that searches in quick succession do not each read the whole disk

    def forget(self, key: str) -> None:
        """Read this entry again at the next search: it may have been unusable, and replaced since."""
        self._known.pop(key, None)

    async def search(self, keys: Sequence[str], search: str, offset: int, limit: int) -> Listing:
        """`keys` is all that the disk holds. Each word of `search` must start the key or occur in the description."""
        async with self._reading:
            known = self._known = {key: self._known[key] for key in keys if key in self._known}
            unread = [key for key in keys if key not in known]
            for start in range(0, len(unread), _BATCH):
                batch = unread[start : start + _BATCH]
                for key, summary in zip(batch, await self._read(batch), strict=True):
                    known[key] = (_description(summary), summary) if summary else None
        usable = list(filter(None, map(known.get, keys)))
        words = search.lower().split()
        found = [summary for text, summary in usable if all(_matches(word, text, summary.key) for word in words)]
        return Listing(found[offset : offset + limit], len(found), len(usable), len(keys) - len(usable))


def _matches(word: str, description: str, key: str) -> bool:
    return word in description or (len(word) >= _SHORTEST_KEY and key.startswith(word))


def _description(summary: Summary) -> str:
    """The text that is searched, spelled as the page shows it: `avx2 op=matmul m=null bias=f32`."""
    fields = (f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in summary.config.items())
    return " ".join([summary.target, *fields]).replace('"', "").lower()
