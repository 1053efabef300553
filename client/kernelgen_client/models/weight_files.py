"""The files that a model's weights are read from, or used in."""

import ctypes
import os
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernelgen_client import system
from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.errors import ConfigError, LoadError
from kernelgen_client.fetching.files import StrPath, open_for

_METADATA = ("st_nlink", "st_mode", "st_uid", "st_gid")


class WeightFile:
    """A file that nothing else can write."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.name = name

    def check_unchanged(self) -> None:
        """Raises LoadError if what was read may not be the weights of the model that was opened."""

    def read(self, offset: int, size: int, address: int) -> None:
        room = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
        while room and (count := os.preadv(self.descriptor, [room], offset)):
            room = room[count:]
            offset += count
        self.check_unchanged()
        if room:
            raise ConfigError(f"{self.name} is cut short")

    @cached_property
    def mapped(self) -> Array | None:
        """Its bytes, which turn into zeros if it is truncated. None if it cannot be mapped, and must be read."""
        try:
            pages = system.map_file(self.descriptor, 0, huge_pages=False)  # which would bring in a table's unread rows
        except (OSError, ValueError):
            return None
        data = np.frombuffer(pages, np.uint8)
        system.survive_truncation(pages, address_of(data))
        return data


class UsersFile(WeightFile):
    """A file that stays open, so that it may be replaced or deleted. Once it is written, reading it is an error."""

    def __init__(self, path: StrPath) -> None:
        descriptor, self._sound = open_for(self, path)
        super().__init__(descriptor, os.fsdecode(path))
        self.size = self._sound.st_size

    def _was_written(self) -> bool:
        """A writer can set the time of modification back. The time of change then shows it, if nothing else changed."""
        then, now = self._sound, os.fstat(self.descriptor)
        if now.st_mtime_ns != then.st_mtime_ns or now.st_size != then.st_size:
            return True
        if now.st_ctime_ns == then.st_ctime_ns:
            return False
        is_written = all(getattr(now, x) == getattr(then, x) for x in _METADATA) and self._has_its_name(now)
        if not is_written:
            self._sound = now
        return is_written

    def _has_its_name(self, status: os.stat_result) -> bool:
        try:
            return os.path.samestat(status, os.stat(self.name))
        except OSError:
            return False

    def check_unchanged(self) -> None:
        if self._was_written():
            raise self.changed()

    def changed(self) -> LoadError:
        return LoadError(
            f"{self.name} has changed since the model was opened: open it again, "
            "and replace a file in use only by renaming"
        )


class FilePlace(NamedTuple):
    """Where a weight lies that is large enough to be used there."""

    file: WeightFile
    offset: int
