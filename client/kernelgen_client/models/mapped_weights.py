"""The weights that a program reads where they lie in the user's files.

A file's times cannot tell a write from a `touch`. So new times only lead to a check of the weights' checksums.
"""

import os
from collections.abc import Callable

from kernelgen_client import system
from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.fetching.files import is_recent
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.models.weight_files import FilePlace, UsersFile

_PIECE = 4 << 20  # the bytes that a check keeps resident
_TAIL = 64  # the runtime's checksum leaves out a last cache line that is not whole
_Stamp = tuple[int, int, int]  # a file's size, mtime and ctime


def _stamp(file: UsersFile) -> _Stamp:
    status = os.fstat(file.descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class MappedWeights:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._mappings: list[Array] = []
        self._pieces: dict[UsersFile, list[tuple[Array, object]]] = {}  # each with its checksum
        self._sound: dict[UsersFile, _Stamp | None] = {}  # when the checksums were last right

    @property
    def may_change(self) -> bool:
        return bool(self._pieces)

    def add(self, place: FilePlace, size: int) -> int | None:
        """Returns the weight's address, or None if it must be read instead."""
        file = place.file
        if "checksum" not in self._runtime.entries or file.mapped is None:
            return None
        weight = file.mapped[place.offset : place.offset + size]
        if isinstance(file, UsersFile):
            self._sound.setdefault(file, self._lasting(_stamp(file)))
            pieces = (weight[start : start + _PIECE] for start in range(0, size, _PIECE))
            self._pieces.setdefault(file, []).extend((piece, self._checksum(piece)) for piece in pieces)
            file.check_unchanged()  # so those are the bytes of the model that was opened
        self._mappings.append(weight)
        return address_of(weight)

    def around(self, call: Callable[[], None]) -> None:
        """Makes a call that reads the weights. Raises LoadError if they have changed.

        If a file's times change during the call, it may have read other bytes than are there now, and is repeated.
        """
        for _ in range(3):
            before = self.check()
            try:
                call()
            finally:
                after = self.check()
            if before == after:
                return
        raise next(file for file in before if before[file] != after[file]).changed()

    def check(self) -> dict[UsersFile, _Stamp]:
        stamps = {file: _stamp(file) for file in self._pieces}
        for file, stamp in stamps.items():
            if stamp != self._sound[file]:
                lasting = self._lasting(stamp)
                if stamp[0] < file.size or any(self._checksum(piece) != right for piece, right in self._pieces[file]):
                    raise file.changed()
                self._sound[file] = lasting
        return stamps

    @staticmethod
    def _lasting(stamp: _Stamp) -> _Stamp | None:
        """None for times so recent that they would not show a write that follows."""
        return None if is_recent(stamp[2]) else stamp

    def _checksum(self, piece: Array) -> object:
        checksum = self._runtime.checksum(piece), piece[-_TAIL:].tobytes()
        system.discard_pages(address_of(piece), piece.size)
        return checksum
