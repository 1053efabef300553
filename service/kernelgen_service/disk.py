"""The disk tier: diskcache, holding only bytes. Whatever goes wrong with it is a miss, and it repairs itself."""

import contextlib
import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import diskcache
from diskcache.core import DBNAME, MODE_RAW

from kernelgen_client.fetching.files import make_private

from . import metrics
from .logs import event

T = TypeVar("T")

# The database is read, not mapped: touching a mapped page that was truncated away kills the process with SIGBUS.
_SETTINGS = {"eviction_policy": "least-recently-used", "cull_limit": 1, "sqlite_mmap_size": 0}
_INDEX = f"{DBNAME}-shm"
_REOPEN_PAUSE = 1.0
_CORRUPT = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CONSTRAINT)


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    """Never unpickles (CVE-2025-69872), and keeps values inside the database, so that a write is one transaction."""

    def store(self, value: bytes, read: bool, key: object = None) -> tuple[int, int, None, bytes]:
        return 0, MODE_RAW, None, value

    def fetch(self, mode: int, filename: object, value: object, read: bool) -> bytes:
        return value if mode == MODE_RAW and isinstance(value, bytes) else b""

    def get(self, key: object, raw: bool) -> str:
        return key if isinstance(key, str) else ""

    def remove(self, file_path: str) -> None:
        """No entry has a file, so a name found in the database is not ours to delete."""


class DiskTier:
    """A size-limited LRU store of bytes by name. It is not thread-safe."""

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        """With no `limit`, the one that the cache was last given stays."""
        self.folder = folder
        self._limit = {} if limit is None else {"size_limit": int(limit)}
        self._cache: Any = None
        self._inode = 0
        self._next_open = 0.0
        self._index: os.stat_result | None = None  # the write-ahead log's index, as it was after the last operation

    def get(self, name: str) -> bytes | None:
        return self._guarded(lambda cache: cache.get(name))

    def put(self, name: str, value: bytes) -> None:
        def write(cache: Any) -> None:
            cache.set(name, value)
            cache.cull()  # `set` evicts one entry at most, which is too few only after a large one
            metrics.CACHE_BYTES.set(cache.volume())

        self._guarded(write)

    def peek(self, name: str) -> bytes | None:
        """Read an entry without marking it as recently used."""

        def read(cache: Any) -> Any:
            cache.eviction_policy = "none"
            try:
                return cache.get(name)
            finally:
                cache.eviction_policy = "least-recently-used"

        return self._guarded(read)

    def names(self) -> list[str]:
        """The names of all entries, newest first."""
        return self._guarded(lambda cache: list(reversed(cache))) or []

    def size(self) -> int:
        return self._guarded(lambda cache: cache.volume()) or 0

    def clear(self) -> None:
        self._guarded(lambda cache: cache.clear(retry=True))

    def close(self) -> None:
        cache, self._cache = self._cache, None
        if cache is not None:
            self._restore_index()
            with contextlib.suppress(sqlite3.Error):
                cache.close()
        self._index = None

    def _guarded(self, operation: Callable[[Any], T]) -> T | None:
        """Run the operation, once more on a new database if this one is corrupt. Returns None if it fails."""
        if time.monotonic() < self._next_open:
            return None
        for _ in range(2):
            try:
                self._restore_index()
                result = operation(self._open())
                self._index = self._index_status()
                return result
            except Exception as error:  # a damaged row can make diskcache raise anything
                metrics.FAULTS.labels("disk").inc()
                event(logging.WARNING, "disk cache failed", folder=self.folder, cause=repr(error))
                self.close()
                if not _is_corruption(error):
                    break
                with contextlib.suppress(OSError):
                    self._discard()
        self._next_open = time.monotonic() + _REOPEN_PAUSE
        return None

    def _open(self) -> Any:
        if self._cache is not None and self._inode == self._current_inode():
            return self._cache
        self.close()
        if os.path.expandvars(self.folder) != str(self.folder):
            raise OSError("diskcache would expand the $NAME in this path, and write somewhere else")
        make_private(self.folder)
        with open(self.folder / "lock", "wb") as lock:  # diskcache cannot create one folder from several processes
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                self._cache = diskcache.Cache(self.folder, 1, _BytesOnly, **_SETTINGS, **self._limit)
            finally:
                self._inode = self._current_inode()
        metrics.CACHE_BYTES.set(self._cache.volume())
        return self._cache

    def _index_status(self) -> os.stat_result | None:
        with contextlib.suppress(OSError):
            return os.stat(self.folder / _INDEX)
        return None

    def _restore_index(self) -> None:
        """SQLite always maps the index. A truncated one gets its length back as zeros, and SQLite rebuilds it."""
        old = self._index
        new = self._index_status()
        if old and new and os.path.samestat(old, new) and new.st_size < old.st_size:
            with contextlib.suppress(OSError):
                os.truncate(self.folder / _INDEX, 0)
                os.truncate(self.folder / _INDEX, old.st_size)

    def _current_inode(self) -> int:
        try:
            return os.stat(self.folder / DBNAME).st_ino
        except FileNotFoundError:
            return 0

    def _discard(self) -> None:
        with open(self.folder / "lock", "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._inode == self._current_inode():  # else another process has replaced it already
                for file in self.folder.glob(f"{DBNAME}*"):
                    file.unlink(missing_ok=True)


def _is_corruption(error: Exception) -> bool:
    """True if the database must be discarded. It survives a full, read-only or busy disk."""
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in _CORRUPT
    return not isinstance(error, OSError | diskcache.Timeout)
