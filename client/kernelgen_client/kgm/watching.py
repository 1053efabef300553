"""Checking a compiled file's weights as it opens, and again whenever the file may have changed."""

from collections.abc import Callable, Iterable

from kernelgen_client.errors import ConfigError
from kernelgen_client.fetching.files import is_recent
from kernelgen_client.kgm.index import StoredProgram
from kernelgen_client.kgm.layout import Reader
from kernelgen_client.loading.runtime import Runtime


class FileWatch:
    """Watches over the weights of some of a file's programs."""

    def __init__(self, reader: Reader, entries: Iterable[StoredProgram], runtime: Runtime) -> None:
        self._reader = reader
        self._runtime = runtime
        self._checksums: dict[int, str | None] = {}  # by blob
        for entry in entries:
            self._checksums |= dict.fromkeys(entry.buffers) | dict(zip(entry.buffers, entry.checksums, strict=False))
        self._sound_times = reader.file.first_times if reader.file else None

    def check_weights(self) -> None:
        """Check each blob by the runtime's quick checksum. Where there is none, or it differs, SHA-256 decides."""
        times = self._reader.file.times() if self._reader.file else None
        if times and is_recent(times[1]):  # they would not show a write that follows, so the next call checks again
            times = None
        for number, expected in sorted(self._checksums.items()):
            if expected is None or self._runtime.checksum(self._reader.view(number)) != expected:
                self._reader.check(number, "weights")
        self._sound_times = times

    def around(self, call: Callable[[], None]) -> None:
        """Makes a call that reads the weights. If the file is overwritten before or during it, raises ConfigError."""
        if not self._reader.file:
            call()
            return
        written = self._check_unchanged()
        try:
            call()
        finally:
            if self._check_unchanged() != written:  # the call may have read other bytes than are there now
                raise self._reader.file.overwritten()

    def _check_unchanged(self) -> int:
        """Raise if the weights have changed, and return the file's mtime.

        Renaming, `chmod` and `touch` change its times too, so new times only lead to a check of the bytes.
        """
        assert self._reader.file
        times = self._reader.file.times()
        if times != self._sound_times:
            try:
                self.check_weights()
            except ConfigError:
                raise self._reader.file.overwritten() from None
        return times[0]
