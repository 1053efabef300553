"""A bundle: a ZIP file of signed answers, each named by its request's digest."""

import io
import os
import zipfile
import zlib
from collections.abc import Iterable

from kernelgen_client.errors import ServiceError, TrustError
from kernelgen_client.fetching.files import StrPath, write_whole
from kernelgen_client.fetching.protocol import Answer, Request

_FORMAT = b"kernelgen bundle 1"


class Bundle:
    def __init__(self, path: StrPath) -> None:
        self.origin = f"the bundle {os.fspath(path)}"
        try:
            with open(path, "rb") as file:
                content = io.BytesIO(file.read())
        except OSError as error:
            raise ServiceError(f"cannot read {self.origin}: {error.strerror}") from None
        try:
            with zipfile.ZipFile(content) as archive:
                if archive.comment != _FORMAT:
                    raise ValueError(f"it is not marked {_FORMAT.decode()!r}")
                self._entries = {name: archive.read(name) for name in archive.namelist()}
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, OSError) as error:
            raise TrustError(f"{self.origin} is unusable: {error}") from None

    def get(self, request: Request) -> Answer | None:
        """The answer for the request's CPU model, or else the one for any model."""
        for name in (request.digest(), request._replace(cpu=None).digest()):
            if name in self._entries:
                try:
                    return Answer.decode(name, self._entries[name])
                except (ValueError, TypeError) as error:
                    raise TrustError(f"an entry of {self.origin} is unusable: {error}") from None
        return None


def write_bundle(path: StrPath, answers: Iterable[tuple[Request, Answer]]) -> None:
    """Equal answers give equal bytes."""
    entries = {request.digest(): answer._replace(expires=0.0, compiler=None) for request, answer in answers}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = _FORMAT
        for name, answer in sorted(entries.items()):
            archive.writestr(zipfile.ZipInfo(name), answer.encode(name), zipfile.ZIP_DEFLATED)
    write_whole(path, content.getvalue(), 0o644)
