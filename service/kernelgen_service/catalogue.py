"""The list of cached kernels: which of them this service can serve, and which models each belongs to."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import NamedTuple

from .models import ModelLink, Summary
from .searching import Query, searched_text
from .summaries import Summarised

_BATCH = 32  # entries that are read at once; requests for kernels get the disk between batches
_MOST_MODELS = 100  # that one kernel links to


class Listing(NamedTuple):
    summaries: list[Summary]
    matches: int
    usable: int
    unusable: int


class Catalogue:
    """Each entry is read once, since its key fixes its content."""

    def __init__(self, read: Callable[[Sequence[str]], Awaitable[list[Summarised | None]]]) -> None:
        """`read` gives None for an entry that is damaged, or sealed with another signing key."""
        self._read = read
        self._known: dict[str, tuple[Summarised, str] | None] = {}  # each with the text that is searched
        self._stale: set[str] = set()
        self._reading = asyncio.Lock()  # so that searches in quick succession do not each read the whole disk

    def forget(self, key: str) -> None:
        """Read this entry again at the next search: it may have a new name, or have been unusable and replaced."""
        if key in self._known or self._reading.locked():
            self._stale.add(key)

    async def search(
        self, keys: Sequence[str], search: str, kinds: Collection[str], offset: int, limit: int
    ) -> Listing:
        """`keys` is all that the disk holds. With no `kinds`, entries of every kind match."""
        usable = await self._usable(keys)
        models = _models_by_key([entry for entry, _ in usable])
        query = Query(search)
        found = []
        for (summary, *_), text in usable:
            names = summary.names + [name for model in models[summary.key] for name in model.names]
            if (not kinds or summary.kind in kinds) and query.matches(summary.key, text, names):
                found.append(summary)
        page = [x.model_copy(update={"models": models[x.key][:_MOST_MODELS]}) for x in found[offset : offset + limit]]
        return Listing(page, len(found), len(usable), len(keys) - len(usable))

    async def _usable(self, keys: Sequence[str]) -> list[tuple[Summarised, str]]:
        async with self._reading:
            known = {key: self._known[key] for key in keys if key in self._known and key not in self._stale}
            self._known = known
            self._stale.clear()
            unread = [key for key in keys if key not in known]
            for start in range(0, len(unread), _BATCH):
                batch = unread[start : start + _BATCH]
                for key, entry in zip(batch, await self._read(batch), strict=True):
                    known[key] = (entry, searched_text(entry.summary)) if entry else None
        return list(filter(None, map(known.get, keys)))


def _models_by_key(entries: Sequence[Summarised]) -> defaultdict[str, list[ModelLink]]:
    """The models that each kernel or loader serves. A loader's kernels serve its model."""
    by_program = {
        program: ModelLink(key=summary.key, target=summary.target, names=summary.names)
        for summary, _, program in entries
        if summary.kind == "model"
    }
    models = defaultdict[str, list[ModelLink]](list)
    served: set[tuple[str, str]] = set()
    for summary, kernels, program in entries:
        model = by_program.get(program)
        own = [summary.key] if summary.kind == "loader" else []
        for key in (*own, *kernels):
            if model and (key, model.key) not in served:
                served.add((key, model.key))
                models[key].append(model)
    return models
