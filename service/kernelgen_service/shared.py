"""The tier that replicas share: Redis or Valkey. While it is down, each replica works alone."""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import redis
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.lock import Lock
from redis.exceptions import LockError, RedisError

from . import metrics
from .logs import event

OLDEST_SERVER = "6.2"  # for GETEX
OLDEST_LIBRARY = "5.0.1"

_PREFIX = "kernelgen:"
_TIMEOUTS = (0.5, 1.0)  # of an operation's two tries
_OUTAGE_PAUSE = 2.0
_ENTRY_SECONDS = 30 * 24 * 3600  # only entries expire, so a volatile-* eviction policy spares tuning records
_LEASE_SECONDS = 3.0  # renewed while its holder lives


class SharedTier:
    def __init__(self, url: str) -> None:
        _check_versions(url)
        pool = BlockingConnectionPool.from_url(url, max_connections=32)
        self._redis = Redis.from_pool(pool)
        self._outage_ends = 0.0  # 0 while the server answers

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
        token = os.urandom(16).hex().encode()
        lock.local.token = token

        async def acquire() -> bool:  # a try that timed out may have taken the lock all the same
            return await lock.acquire(token=token) or await lock.owned()

        deadline = time.monotonic() + patience
        held = await self._guarded(acquire)  # None during an outage
        while held is False and time.monotonic() < deadline:
            await asyncio.sleep(0.03)
            held = await self._guarded(acquire)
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
        """Run the operation, or return None during an outage. Two failures in a row begin an outage."""
        if time.monotonic() < self._outage_ends:
            return None
        timeouts = _TIMEOUTS[:1] if self._outage_ends else _TIMEOUTS  # one try shows whether an outage has ended
        for timeout in timeouts:
            try:
                async with asyncio.timeout(timeout):
                    result = await operation()
            except LockError:  # the lease ran out
                return None
            except (RedisError, OSError) as error:
                metrics.FAULTS.labels("redis").inc()
                event(logging.WARNING, "redis failed", cause=repr(error))
            else:
                self._outage_ends = 0.0
                return result
        self._outage_ends = time.monotonic() + _OUTAGE_PAUSE
        return None


def _check_versions(url: str) -> None:
    """Raises ValueError for too old a library or server. A server that is down, or hides its version, passes."""
    _require("the redis package", redis.__version__, OLDEST_LIBRARY)
    patience = {"socket_timeout": _TIMEOUTS[0], "socket_connect_timeout": _TIMEOUTS[0]}
    with contextlib.suppress(RedisError, OSError), redis.Redis.from_url(url, **patience) as connection:
        about: Any = connection.info("server")
        _require("the Redis server", str(about.get("redis_version", OLDEST_SERVER)), OLDEST_SERVER)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def _require(what: str, found: str, oldest: str) -> None:
    if _numbers(found) < _numbers(oldest):
        raise ValueError(f"{what} has version {found}, and replicas need {oldest} or later")
