"""Built code by name: in memory, on disk and, for replicas, in Redis."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import LRUCache

from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.protocol import sha256

from . import metrics
from .catalogue import Catalogue, Listing
from .disk import DiskTier
from .logs import event
from .summaries import Summarised, summarise

if TYPE_CHECKING:
    from .shared import SharedTier

T = TypeVar("T")

SEAL_BYTES = 32
_MEMORY_BYTES = 64 << 20
_MOST_MODEL_NAMES = 8  # models that differ only in their weights have one key
_TOUCH_SECONDS = 1.0  # how often a hit in memory also counts as a use on disk and in Redis


def is_kernel(name: str) -> bool:
    """An artifact's name is its key; other forms are named key/form/prefix, and a model's names key/names."""
    return "/" not in name


@dataclass
class StoreEntry:
    data: bytes
    touched: float = field(default_factory=time.monotonic)

    @cached_property
    def digest(self) -> str:
        return sha256(self.data)

    @property
    def manifest(self) -> dict[str, Any]:
        return Artifact.decode(self.data).manifest


def _model_names(entry: StoreEntry | None) -> list[str]:
    return list(json.loads(entry.data)) if entry else []


class ArtifactStore:
    """On disk and in Redis an entry has an HMAC of its name and data, so a damaged or planted one is a miss."""

    def __init__(self, disk: DiskTier, limit: int, secret: bytes, shared: "SharedTier | None") -> None:
        self._disk = disk
        self._secret = secret
        self._shared = shared
        self._memory = LRUCache[str, StoreEntry](min(_MEMORY_BYTES, limit // 4), lambda entry: len(entry.data))
        self._disk_thread = ThreadPoolExecutor(1, "disk")
        self._catalogue = Catalogue(self._summaries)
        self._chores: set[asyncio.Task[None]] = set()

    async def get(self, name: str) -> StoreEntry | None:
        if entry := self._memory.get(name):
            if time.monotonic() - entry.touched > _TOUCH_SECONDS:
                entry.touched = time.monotonic()
                self._in_background(self._keep(name, entry))
            return entry
        if entry := self._unseal(name, await self._on_disk(self._disk.get, name), "disk"):
            if self._shared:
                self._in_background(self._shared.keep(name, self._seal(name, entry.data)))
            return self._remember(name, entry)
        if not self._shared:
            return None
        if entry := self._unseal(name, await self._shared.get(name), "redis"):
            await self._on_disk(self._disk.put, name, self._seal(name, entry.data))
            return self._remember(name, entry)
        return None

    async def put(self, name: str, data: bytes) -> StoreEntry:
        sealed = self._seal(name, data)
        await self._on_disk(self._disk.put, name, sealed)
        if self._shared:
            await self._shared.put(name, sealed)
        return self._remember(name, StoreEntry(data))

    async def add_model_name(self, key: str, name: str) -> None:
        """Names lie beside the artifact, so that they change neither its key nor its bytes."""
        names = _model_names(await self.get(f"{key}/names"))
        if name not in names:
            await self.put(f"{key}/names", json.dumps([name, *names][:_MOST_MODEL_NAMES]).encode())

    async def listing(self, search: str, kinds: Collection[str], offset: int, limit: int) -> Listing:
        """A page of the kernels on disk that match, newest first."""
        keys = list(filter(is_kernel, await self._on_disk(self._disk.names)))
        return await self._catalogue.search(keys, search, kinds, offset, limit)

    async def size(self) -> int:
        """The bytes on disk."""
        return await self._on_disk(self._disk.size)

    async def close(self) -> None:
        await asyncio.gather(*self._chores)
        await self._on_disk(self._disk.close)
        self._disk_thread.shutdown()

    async def _keep(self, name: str, entry: StoreEntry) -> None:
        """Mark the entry as recently used on disk and in Redis, and restore it where it was lost."""
        sealed = self._seal(name, entry.data)
        if await self._on_disk(self._disk.get, name) != sealed:
            await self._on_disk(self._disk.put, name, sealed)
            self._catalogue.forget(name.removesuffix("/names"))
        if self._shared:
            await self._shared.keep(name, sealed)

    async def _summaries(self, keys: Sequence[str]) -> list[Summarised | None]:
        def peek(name: str) -> StoreEntry | None:
            return self._unseal(name, self._disk.peek(name), None)

        def read(key: str) -> Summarised | None:
            entry = peek(key)
            return summarise(entry.manifest, _model_names(peek(f"{key}/names"))) if entry else None

        return await self._on_disk(lambda: list(map(read, keys)))

    def _remember(self, name: str, entry: StoreEntry) -> StoreEntry:
        self._catalogue.forget(name.removesuffix("/names"))
        if len(entry.data) <= self._memory.maxsize:
            self._memory[name] = entry
        return entry

    def _seal(self, name: str, data: bytes) -> bytes:
        return hmac.digest(self._secret, name.encode() + b"\0" + data, "sha256") + data

    def _unseal(self, name: str, sealed: bytes | None, tier: str | None) -> StoreEntry | None:
        if sealed is None:
            return None
        if hmac.compare_digest(sealed, self._seal(name, sealed[SEAL_BYTES:])):
            return StoreEntry(sealed[SEAL_BYTES:])
        if tier:
            metrics.FAULTS.labels(tier).inc()
            event(logging.WARNING, "entry is damaged, or sealed with another key", name=name, tier=tier)
        return None

    async def _on_disk(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._disk_thread, function, *arguments)

    def _in_background(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
