"""A bundle: a ZIP file of signed answers, each named by its request's digest."""

import contextlib
import io
import os
import zipfile
import zlib
from collections.abc import Iterable

from kernelgen_client.errors import ServiceError, TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.files import StrPath, write_whole
from kernelgen_client.fetching.protocol import Answer, Request

# The archive's comment. Both formats are laid out alike, but a client of version 0.1 cannot run what is in the second.
_FORMATS = (b"kernelgen bundle 1", b"kernelgen bundle 2")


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
                if not archive.comment.startswith(b"kernelgen bundle "):
                    raise ValueError("it is not marked as a kernelgen bundle")
                if archive.comment not in _FORMATS:
                    raise ValueError("it has a later format than this client reads; upgrade kernelgen-client")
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

    def describe_miss(self, request: Request) -> str:
        """Say what the bundle holds in place of an answer to this request."""
        manifests = []
        for name, entry in self._entries.items():
            with contextlib.suppress(ValueError, TypeError):
                manifests.append(Artifact.decode(Answer.decode(name, entry).artifact).manifest)
        targets = sorted({str(manifest.get("target")) for manifest in manifests})
        if others := [target for target in targets if self.get(request._replace(target=target))]:
            return f"{self.origin} has this config only for {', '.join(others)}"
        # The runtime, which has no arguments, is there for each architecture's base target.
        targets = sorted({str(manifest.get("target")) for manifest in manifests if manifest.get("arguments")})
        return f"{self.origin} has only other configs, or other spellings, for {', '.join(targets) or 'no target'}"


def write_bundle(path: StrPath, answers: Iterable[tuple[Request, Answer]]) -> None:
    """Write a bundle. The same answers always give the same bytes."""
    entries = {request.digest(): answer._replace(expires=0.0, compiler=None) for request, answer in answers}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = _FORMATS[-1]
        for name, answer in sorted(entries.items()):
            archive.writestr(zipfile.ZipInfo(name), answer.encode(name), zipfile.ZIP_DEFLATED)
    write_whole(path, content.getvalue(), 0o644)
