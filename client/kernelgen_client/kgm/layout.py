"""The container: a header, aligned blobs with their checksums, and an index in JSON. It knows nothing of models."""

import hashlib
import os
import struct
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ConfigError
from kernelgen_client.fetching.files import StrPath
from kernelgen_client.fetching.protocol import parse_json, serialise
from kernelgen_client.kgm.mapping import MappedFile
from kernelgen_client.kgm.shapes import Whole, check_shape
from kernelgen_client.loading.memory import aligned_buffer

SUFFIX = ".kgm"
MAGIC = b"\x89KGM\r\n\x1a\n"  # a transfer as text alters it
VERSION = 2
ALIGNMENT = 64
_HEADER = struct.Struct("<8sQQQ32s")  # magic, version, and the index's offset, length and SHA-256
_LFS_POINTER = b"version https://git-lfs"


class Blob(NamedTuple):
    offset: int
    size: int
    sha256: str


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        """`file` must be empty."""
        self._file = file
        self._numbers: dict[str, int] = {}  # of the blobs, by their digests
        self.blobs: list[Blob] = []
        file.write(bytes(_HEADER.size))

    def add(self, data: bytes | Array) -> int:
        """Write a blob, unless an equal one is there already, and return its number."""
        view = memoryview(data)  # type: ignore[arg-type]
        digest = hashlib.sha256(view).hexdigest()
        if digest not in self._numbers:
            self._file.write(bytes(-self._file.tell() % ALIGNMENT))
            self._numbers[digest] = len(self.blobs)
            self.blobs.append(Blob(self._file.tell(), view.nbytes, digest))
            self._file.write(view)
        return self._numbers[digest]

    def finish(self, index: dict[str, Any]) -> None:
        text = serialise(index | {"blobs": self.blobs})
        offset = self._file.tell()
        self._file.write(text)
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, VERSION, offset, len(text), hashlib.sha256(text).digest()))


def has_magic(model: object) -> bool:
    """Whether these bytes, or the file at this path, begin as a compiled model does."""
    if isinstance(model, str | os.PathLike) and os.path.isfile(model):
        with suppress(OSError), open(model, "rb") as file:
            model = file.read(len(MAGIC))
    return isinstance(model, bytes | bytearray | memoryview) and model[: len(MAGIC)] == MAGIC


def has_suffix(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and os.fsdecode(model).lower().endswith(SUFFIX)


def is_compiled(model: object) -> bool:
    return has_suffix(model) or has_magic(model)


class Reader:
    """Reads the header and the index, and checks that every blob is aligned and lies inside `data`."""

    def __init__(self, given: StrPath | bytes | bytearray | memoryview) -> None:
        self.file: MappedFile | None = None  # bytes are copied instead
        if isinstance(given, str | os.PathLike):
            self.file = MappedFile(given)
            self.name = self.file.name
            self.data = self.file.data
        else:
            own = np.frombuffer(given, np.uint8)
            self.name = "the compiled model"
            self.data = aligned_buffer(own.size)[: own.size]
            self.data[:] = own
        self._end, text = self._index_text()
        try:
            self.index: dict[str, Any] = parse_json(text)
            check_shape(self.index, {"blobs": [(Whole, Whole, str)]}, "index")
        except ValueError as error:
            raise self.damaged(str(error)) from None
        self.blobs = [Blob(*each) for each in self.index["blobs"]]
        end = _HEADER.size
        for number, (offset, size, _) in enumerate(self.blobs):
            if offset != end + -end % ALIGNMENT:
                raise self.damaged(f"blob {number} is not in its place")
            end = offset + size
        if end != self._end:
            raise self.damaged("its blobs do not end where its index begins")

    def damaged(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.name} is damaged: {cause}")

    def _index_text(self) -> tuple[int, bytes]:
        """Check the header, and return the index's offset and bytes."""
        header = self.data[: _HEADER.size].tobytes()
        size = self.data.size
        if header.startswith(_LFS_POINTER):
            raise ConfigError(f"{self.name} is a Git LFS pointer, and not the model itself; run `git lfs pull`")
        if not MAGIC.startswith(header[: len(MAGIC)]):
            raise ConfigError(f"{self.name} is not a compiled model, as `kernelgen compile` writes them")
        if size < _HEADER.size:
            raise ConfigError(f"{self.name} is cut short: it has {size} bytes")
        _, self.version, offset, length, digest = _HEADER.unpack(header)
        if not 1 <= self.version <= VERSION:
            raise ConfigError(
                f"{self.name} has format {self.version}, and this client reads formats 1 to {VERSION}; "
                "upgrade kernelgen-client"
            )
        if size != offset + length:
            fault = "is cut short" if size < offset + length else "is damaged"
            raise ConfigError(f"{self.name} {fault}: it has {size:,} bytes, and its header says {offset + length:,}")
        text = self.data[offset:].tobytes()
        if hashlib.sha256(text).digest() != digest:
            raise self.damaged("its index does not match its checksum")
        return offset, text

    def view(self, number: int) -> Array:
        offset, size, _ = self.blobs[number]
        return self.data[offset : offset + size]

    def read(self, number: int, what: str) -> bytes:
        """Copy a blob and check the copy, so that what was checked is what is used."""
        content = self.view(number).tobytes()
        if hashlib.sha256(content).hexdigest() != self.blobs[number].sha256:
            raise self.damaged(f"{what} does not match its checksum")
        return content

    def check(self, number: int, what: str) -> None:
        """Check a blob where it lies, and that the padding after it is zeros."""
        offset, size, digest = self.blobs[number]
        padding = self.data[offset + size : min(offset + size + -size % ALIGNMENT, self._end)]
        if hashlib.sha256(self.view(number).data).hexdigest() != digest or padding.any():
            raise self.damaged(f"the {size:,} bytes of {what} at offset {offset:,} do not match their checksum")
