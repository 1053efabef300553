"""Weights that are set aside for a later build, where nothing that the caller does can change them."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.models.source import Initializer, Source
from kernelgen_client.models.weight_files import FilePlace, WeightFile

SMALLEST_ON_DISK = 1024  # bytes
MOST_AS_A_PRECAUTION = 32 << 20  # bytes of a file's weights that are copied for a build that is unlikely
_PIECE = 1 << 20
_ALIGNMENT = 64


class _Copies(WeightFile):
    """A file with no name, which goes with the last of its weights."""

    def __init__(self, folder: str | None) -> None:
        import tempfile  # which is slow to import, and of no use to a compiled model

        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close).atexit = False
        super().__init__(self._file.fileno(), "the session's copy of its weights")

    def add(self, weight: Initializer) -> Initializer:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        for piece in _pieces(weight):
            self._file.write(piece.data)
        self._file.flush()
        place = FilePlace(self, offset) if weight.place else None
        return Initializer(weight.dtype, weight.shape, partial(self.read, offset, weight.size), place)


def _pieces(weight: Initializer) -> Iterator[Array]:
    """Its bytes. One that may be mapped is never in memory as a whole."""
    if not weight.place:
        yield weight.array().reshape(-1).view(np.uint8)
        return
    room = np.empty(_PIECE, np.uint8)
    for start in range(0, weight.size, _PIECE):
        piece = room[: weight.size - start]
        weight.place.file.read(weight.place.offset + start, piece.size, address_of(piece))
        yield piece


def _in_memory(weight: Initializer) -> Initializer:
    return Initializer.of(weight.array(), weight.dtype)


def _on_disk(weights: Mapping[str, Initializer], folder: str | None) -> dict[str, Initializer] | None:
    """Copy the weights to that folder, or else to the system's temporary one. None if neither has room."""
    if all(x.size < SMALLEST_ON_DISK for x in weights.values()):
        return {name: _in_memory(x) for name, x in weights.items()}
    for each in dict.fromkeys([folder, None]):
        with suppress(OSError):
            copies = _Copies(each)
            return {name: _in_memory(x) if x.size < SMALLEST_ON_DISK else copies.add(x) for name, x in weights.items()}
    return None


def keep_weights(source: Source, folder: str | None, *, is_expected: bool) -> None:
    """Replaces the source's weights with copies, if the model may be built again.

    Unless that `is_expected`, it happens only when sizes of one name differ, which is usually a mistake. A large file
    is not copied for that: its reader raises an error if it has changed.
    """
    names = [size for given in source.config["inputs"] for size in given["shape"] or () if isinstance(size, str)]
    is_possible = len(set(names)) < len(names)
    is_large_file = not source.is_borrowed and sum(x.size for x in source.weights.values()) > MOST_AS_A_PRECAUTION
    if not is_expected and (is_large_file or not is_possible):
        return
    if copies := _on_disk(source.weights, folder):
        source.weights.update(copies)
    elif source.is_borrowed:
        source.weights.update({name: _in_memory(x) for name, x in source.weights.items()})
