"""A deadline for a whole HTTP exchange. httpx's timeouts hold for each read, so a server that drips outlasts them."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import httpx

CONNECT_TIMEOUT = 5.0
_WRITE_BYTES = 16 << 10

# A connection is reused by later requests and other threads, so it looks up the deadline of whoever uses it now.
_deadline: ContextVar[float] = ContextVar("deadline")


def request_by(deadline: float, session: httpx.Client, method: str, path: str, **options: Any) -> httpx.Response:
    """`session.request`, which raises httpx.TimeoutException once `time.monotonic()` passes the deadline."""
    token = _deadline.set(deadline)
    try:
        timeout = httpx.Timeout(_seconds_left(), connect=min(_seconds_left(), CONNECT_TIMEOUT))
        return session.request(method, path, timeout=timeout, extensions={"trace": _on_event}, **options)
    finally:
        _deadline.reset(token)


def _seconds_left() -> float:
    if (left := _deadline.get() - time.monotonic()) <= 0:
        raise httpx.TimeoutException("timed out")
    return left


def _on_event(name: str, details: Mapping[str, Any]) -> None:
    if name.endswith((".connect_tcp.complete", ".connect_unix_socket.complete")):
        _limit(details["return_value"])


def _limit(stream: Any) -> Any:
    """Make each operation of an httpcore.NetworkStream wait only for the time that is left."""
    read, write, start_tls = stream.read, stream.write, stream.start_tls

    def write_in_pieces(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), _WRITE_BYTES):
            write(buffer[start : start + _WRITE_BYTES], _seconds_left())

    def start_limited_tls(ssl_context: Any, server_hostname: str | None = None, timeout: float | None = None) -> Any:
        return _limit(start_tls(ssl_context, server_hostname, min(_seconds_left(), CONNECT_TIMEOUT)))

    stream.read = lambda max_bytes, timeout=None: read(max_bytes, _seconds_left())
    stream.write, stream.start_tls = write_in_pieces, start_limited_tls
    return stream
