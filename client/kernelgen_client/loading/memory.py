"""Executable memory."""

import weakref

from kernelgen_client import system
from kernelgen_client.errors import LoadError


class Code:
    """A flat image, mapped for as long as this object lives."""

    def __init__(self, image: bytes) -> None:
        try:
            self.address = system.map_code(image)
        except OSError as error:
            raise LoadError(f"this host does not let the process map code: {error}") from error
        # Not at exit, when a daemon thread may still be running it.
        weakref.finalize(self, system.unmap, self.address, len(image)).atexit = False
