"""A file that is mapped into memory, and the signs that something has written to it since."""

import os

import numpy as np

from kernelgen_client import system
from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.errors import ConfigError
from kernelgen_client.fetching.files import StrPath, open_for

_HEADER_BYTES = 64  # they hold a hash of all that follows


class MappedFile:
    """Read-only, so all processes share the page cache's copy. The mapping outlives the file's name."""

    def __init__(self, path: StrPath) -> None:
        self.name = os.fsdecode(path)
        self.data: Array = np.empty(0, np.uint8)
        self._pages: system.Pages | bytes = b""
        self._descriptor, status = open_for(self, path)
        try:
            if status.st_size:
                self._pages = system.map_file(self._descriptor, status.st_size)
                self.data = np.frombuffer(self._pages, np.uint8)
                system.survive_truncation(self._pages, address_of(self.data))
        except OSError as error:
            raise ConfigError(f"{self.name}: {error.strerror}") from None
        except ValueError:  # it has become shorter
            raise self.overwritten() from None
        self._header = self._pages[:_HEADER_BYTES]
        self.first_times = status.st_mtime_ns, status.st_ctime_ns

    def times(self) -> tuple[int, int]:
        """The file's mtime and ctime. Raises ConfigError if its size or its header is no longer the same."""
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise ConfigError(f"{self.name} can no longer be read: {error.strerror}") from None
        if status.st_size != self.data.size or self._pages[:_HEADER_BYTES] != self._header:
            raise self.overwritten()
        return status.st_mtime_ns, status.st_ctime_ns

    def overwritten(self) -> ConfigError:
        return ConfigError(
            f"{self.name} was overwritten while it was open: open it again, and replace a file in use only by renaming"
        )
