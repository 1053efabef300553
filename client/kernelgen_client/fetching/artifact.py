"""The artifact format: a header, the JSON manifest and a flat, position-independent image."""

import json
import struct
from typing import Any, NamedTuple

MAGIC = b"KGEN"
VERSION = 1
MEDIA_TYPE = "application/octet-stream"
_HEADER = struct.Struct("<4sIII")  # magic, version, the manifest's length, the image's length


class Artifact(NamedTuple):
    manifest: dict[str, Any]
    image: bytes

    def encode(self) -> bytes:
        manifest = json.dumps(self.manifest, separators=(",", ":")).encode()
        return _HEADER.pack(MAGIC, VERSION, len(manifest), len(self.image)) + manifest + self.image

    @staticmethod
    def lacks_image(data: bytes) -> bool:
        """Whether the header gives the image no bytes, as in an answer that only asks for values."""
        return len(data) >= _HEADER.size and _HEADER.unpack_from(data)[-1] == 0

    @classmethod
    def decode(cls, data: bytes) -> "Artifact":
        """Raises ValueError unless `data` is one whole artifact of this version."""
        if len(data) < _HEADER.size or not data.startswith(MAGIC):
            raise ValueError("it is not a kernelgen artifact")
        _, version, manifest_size, image_size = _HEADER.unpack_from(data)
        if version != VERSION:
            raise ValueError(f"it has format {version} and this client reads format {VERSION}")
        image_start = _HEADER.size + manifest_size
        if len(data) != image_start + image_size:
            raise ValueError(f"it has {len(data)} bytes instead of {image_start + image_size}")
        manifest = json.loads(data[_HEADER.size : image_start])
        if not isinstance(manifest, dict):
            raise ValueError("its manifest is not an object")
        return cls(manifest, data[image_start:])
