"""The client's cache: a file for each answered request. It needs no lock, no database and no right to write."""

import contextlib
import math
import os
from collections.abc import Container, Iterator
from typing import Any

from kernelgen_client.errors import TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.files import make_private, write_whole
from kernelgen_client.fetching.protocol import Answer, Request, sha256

DEFAULT_LIMIT = 256 << 20
# Measuring a full folder takes most of a second, so this file's length keeps an upper bound of its size, in units.
# Processes add to a length without a lock, by appending.
_TALLY = "tally"
_UNIT = 1024


class AnswerCache:
    def __init__(self, cache_dir: str, service: str = "", limit: int = DEFAULT_LIMIT, *, signed: bool = False) -> None:
        """`signed` says that the caller checks signatures, so it does not matter who could have written a file."""
        self.folder = os.path.join(cache_dir, "client")
        self._service = service
        self._limit = limit
        self._signed = signed
        self._tally = os.path.join(self.folder, _TALLY)

    def _name(self, request: Request) -> str:
        # Without the CPU model: an entry made on another model still serves while the service cannot be asked.
        return sha256(self._service.encode() + b"\n" + request._replace(cpu=None).body())

    def get(self, request: Request) -> Answer | None:
        """Raises TrustError for an entry that is there but must not be used."""
        name = self._name(request)
        path = os.path.join(self.folder, name)
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                entry = file.read()
        except OSError:
            return None
        if not self._signed and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
            raise TrustError(f"another user can write {path}; without a public_key it is not used")
        try:
            answer = Answer.decode(name, entry)
        except (ValueError, TypeError) as error:
            raise TrustError(f"{path} is unusable: {error}") from None
        with contextlib.suppress(OSError):
            os.utime(path)
        return answer

    def put(self, request: Request, answer: Answer) -> None:
        """Store the answer, unless the disk is full or read-only."""
        name = self._name(request)
        entry = answer.encode(name)
        with contextlib.suppress(OSError):
            make_private(self.folder)
            write_whole(os.path.join(self.folder, name), entry)
            if not self._still_fits(len(entry)):
                self.trim(self._limit * 15 / 16)  # with room for many entries before the next time

    def _still_fits(self, size: int) -> bool:
        """Add `size` bytes to the tally. False if the folder may now be over its limit."""
        try:
            with open(os.open(self._tally, os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as tally:
                tally.write(bytes(math.ceil(size / _UNIT)))
                return tally.tell() * _UNIT <= self._limit
        except OSError:
            return False

    def discard(self, keys: Container[str]) -> None:
        """Drop the entries that hold these kernels, however their requests were spelled."""
        for path, manifest in self.manifests():
            if manifest.get("key") in keys:
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def manifests(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each sound entry's path and manifest, most recently used first."""
        for path, _ in reversed(self.entries()):
            try:
                with open(path, "rb") as file:
                    artifact = Artifact.decode(Answer.decode(os.path.basename(path), file.read()).artifact)
            except (OSError, ValueError, TypeError):
                continue
            yield path, artifact.manifest

    def entries(self) -> list[tuple[str, int]]:
        """Each file's path and size, least recently used first."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat()
                    if file.name != _TALLY:
                        found.append((status.st_mtime_ns, file.path, status.st_size))
        return [(path, size) for _, path, size in sorted(found)]

    def trim(self, limit: float) -> int:
        """Evict down to `limit` bytes, and return the bytes left. A limit of 0 removes empty files too."""
        entries = self.entries()
        total = sum(size for _, size in entries)
        for path, size in entries:
            if limit > 0 and total <= limit:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            total -= size
        with contextlib.suppress(OSError):
            write_whole(self._tally, bytes(math.ceil(total / _UNIT)))
        return total
