"""The list of cached kernels: which of them this service can serve, and which match a search."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

Manifest = dict[str, Any]

_BATCH = 32  # entries that are read at once; requests for kernels get the disk between batches
_SHORTEST_KEY = 4


class Listing(NamedTuple):
    manifests: list[Manifest]
    matches: int
    usable: int
    unusable: int


class Catalogue:
    """Each entry is read once, since its key fixes its content."""

    def __init__(self, read: Callable[[Sequence[str]], Awaitable[list[Manifest | None]]]) -> None:
        """`read` gives None for an entry that is damaged, or sealed with another signing key."""
        self._read = read
        self._texts: dict[str, str | None] = {}
        self._reading = asyncio.Lock()  # or each search of a user who types would read the whole disk

    def forget(self, key: str) -> None:
        """An unusable entry may have been replaced."""
        self._texts.pop(key, None)

    async def search(self, keys: Sequence[str], search: str, offset: int, limit: int) -> Listing:
        """`keys` is all that the disk holds. Each word of `search` must start the key or occur in the description."""
        async with self._reading:
            texts = self._texts = {key: self._texts[key] for key in keys if key in self._texts}
            unread = [key for key in keys if key not in texts]
            for start in range(0, len(unread), _BATCH):
                batch = unread[start : start + _BATCH]
                for key, manifest in zip(batch, await self._read(batch), strict=True):
                    texts[key] = _description(manifest) if manifest else None
        usable, words = [(key, text) for key in keys if (text := texts.get(key))], search.lower().split()
        found = [
            key
            for key, text in usable
            if all(word in text or (len(word) >= _SHORTEST_KEY and key.startswith(word)) for word in words)
        ]
        manifests = [manifest for manifest in await self._read(found[offset : offset + limit]) if manifest]
        return Listing(manifests, len(found), len(usable), len(keys) - len(usable))


def _description(manifest: Manifest) -> str:
    """As the page shows it: `avx2 op=matmul m=null bias=f32`."""
    fields = (f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in manifest["config"].items())
    return " ".join([manifest["target"], *fields]).replace('"', "").lower()
