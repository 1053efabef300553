"""The tier that replicas share: Redis or Valkey. While it is down, each replica works alone."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.lock import Lock
from redis.exceptions import LockError, RedisError

from . import metrics
from .logs import event

_PREFIX = "kernelgen:"
_TIMEOUT = 0.5
_OUTAGE_PAUSE = 2.0
_ENTRY_SECONDS = 30 * 24 * 3600  # only entries expire, so a volatile-* eviction policy spares tuning records
_LEASE_SECONDS = 3.0  # renewed while its holder lives


class SharedTier:
    def __init__(self, url: str) -> None:
        pool = BlockingConnectionPool.from_url(url, max_connections=32)
        self._redis = Redis.from_pool(pool)
        self._outage_ends = 0.0

    async def get(self, name: str) -> bytes | None:
        value: bytes | None = await self._guarded(lambda: self._redis.getex(_PREFIX + name, ex=_ENTRY_SECONDS))
        return value

    async def put(self, name: str, value: bytes) -> None:
        await self._guarded(lambda: self._redis.set(_PREFIX + name, value, ex=_ENTRY_SECONDS))

    async def keep(self, name: str, value: bytes) -> None:
        """Renew the entry, or restore it if the server has lost it."""
        if await self._guarded(lambda: self._redis.expire(_PREFIX + name, _ENTRY_SECONDS)) is False:
            await self.put(name, value)

    async def get_record(self, name: str) -> bytes | None:
        value: bytes | None = await self._guarded(lambda: self._redis.hget(_PREFIX + "tuning", name))
        return value

    async def put_record(self, name: str, value: bytes) -> None:
        await self._guarded(lambda: self._redis.hset(_PREFIX + "tuning", name, value))

    @contextlib.asynccontextmanager
    async def lock(self, name: str, patience: float) -> AsyncIterator[None]:
        """Keeps other replicas from building `name`. It only saves work, so in any doubt the caller goes ahead."""
        lock = self._redis.lock(f"{_PREFIX}lock:{name}", _LEASE_SECONDS, blocking=False, thread_local=False)
        deadline = time.monotonic() + patience
        while (held := await self._guarded(lock.acquire)) is False and time.monotonic() < deadline:
            await asyncio.sleep(0.03)
        renewal = asyncio.create_task(self._renew(lock)) if held else None
        try:
            yield
        finally:
            if renewal:
                renewal.cancel()
                await self._guarded(lock.release)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _renew(self, lock: Lock) -> None:
        while True:
            await asyncio.sleep(_LEASE_SECONDS / 3)
            await self._guarded(lock.reacquire)

    async def _guarded(self, operation: Callable[[], Awaitable[Any] | Any]) -> Any:
        if time.monotonic() < self._outage_ends:
            return None
        try:
            async with asyncio.timeout(_TIMEOUT):
                return await operation()
        except LockError:  # the lease ran out
            return None
        except (RedisError, OSError) as error:
            self._outage_ends = time.monotonic() + _OUTAGE_PAUSE
            metrics.FAULTS.labels("redis").inc()
            event(logging.WARNING, "redis failed", cause=repr(error))
            return None
