"""Who may read, and who may write."""

import hashlib
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.requests import Request

from kernelgen_client.fetching.trust import is_loopback

from .refusal import Refusal
from .settings import Settings


def _fingerprint(token: str) -> bytes:
    """Tokens are compared by hash, so the time of a comparison says nothing about them."""
    return hashlib.sha256(token.encode()).digest()


def _fingerprints(tokens: list[SecretStr]) -> set[bytes]:
    return {_fingerprint(token.get_secret_value()) for token in tokens}


class Access:
    def __init__(self, settings: Settings) -> None:
        self._writers = _fingerprints(settings.write_tokens)
        self._readers = _fingerprints(settings.tokens) | self._writers
        self._anyone_reads = settings.allow_anonymous or not self._readers
        self._anyone_writes = is_loopback(settings.host) and not (self._readers or settings.allow_anonymous)

    def may_write(self, request: Request) -> bool:
        return (self._anyone_writes and _is_local(request)) or _bearer(request) in self._writers

    def require_read(self, request: Request) -> None:
        if not (self._anyone_reads or _bearer(request) in self._readers):
            raise _unauthorized("a valid token")

    def require_write(self, request: Request) -> None:
        if not self.may_write(request):
            raise _unauthorized("a token with write access")


def _bearer(request: Request) -> bytes | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return _fingerprint(token.strip()) if scheme.lower() == "bearer" else None


def _unauthorized(what: str) -> Refusal:
    return Refusal.of(401, "unauthorized", f"this needs {what} in `Authorization: Bearer`", ["header", "authorization"])


def _is_local(request: Request) -> bool:
    """False for a cross-site request: any web page can make a browser post to loopback, but `Origin` names it."""
    try:
        return is_loopback(urlsplit(request.headers.get("origin", "//localhost")).hostname or "")
    except ValueError:
        return False
