"""A deadline for a whole HTTP exchange, and a check of each new connection.

httpx's timeouts hold for each read, so a server that drips outlasts them.
"""

import socket
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import httpx

Vet = Callable[[socket.socket, float], None]  # raises unless a new connection may be used; gets the deadline
CONNECT_TIMEOUT = 5.0
_WRITE_BYTES = 16 << 10

# A connection is reused by later requests and other threads, so it looks up the deadline of whoever uses it now.
_deadline: ContextVar[float] = ContextVar("deadline")


def request_by(
    deadline: float, session: httpx.Client, method: str, path: str, vet: Vet | None = None, **options: Any
) -> httpx.Response:
    """Call `session.request`, and raise httpx.TimeoutException once `time.monotonic()` passes the deadline."""

    def on_event(name: str, details: Mapping[str, Any]) -> None:
        if name.endswith((".connect_tcp.complete", ".connect_unix_socket.complete")):
            stream = _limit(details["return_value"])
            if vet:
                _vet_first(stream, vet)

    token = _deadline.set(deadline)
    try:
        timeout = httpx.Timeout(_seconds_left(), connect=min(_seconds_left(), CONNECT_TIMEOUT))
        return session.request(method, path, timeout=timeout, extensions={"trace": on_event}, **options)
    finally:
        _deadline.reset(token)


def _seconds_left() -> float:
    left = _deadline.get() - time.monotonic()
    if left <= 0:
        raise httpx.TimeoutException("timed out")
    return left


def _vet_first(stream: Any, vet: Vet) -> None:
    """Nothing is read from the stream until it has passed, and only the first letter of the request is sent.

    That letter is for servers which accept a connection only once data has come.
    """
    read = stream.read
    write = stream.write

    def write_first(buffer: bytes, timeout: float | None = None) -> None:
        write(buffer[:1])
        try:
            vet(stream.get_extra_info("socket"), _deadline.get())
        except OSError as error:
            raise httpx.ConnectError(str(error)) from None
        stream.read = read
        stream.write = write
        write(buffer[1:])

    def refuse_reading(max_bytes: int, timeout: float | None = None) -> bytes:
        raise httpx.ConnectError("it closed the connection")  # httpcore looks for an answer even if the write fails

    stream.read = refuse_reading
    stream.write = write_first


def _limit(stream: Any) -> Any:
    """Make each operation of an httpcore.NetworkStream wait only for the time that is left."""
    read, write, start_tls = stream.read, stream.write, stream.start_tls

    def write_in_pieces(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), _WRITE_BYTES):
            write(buffer[start : start + _WRITE_BYTES], _seconds_left())

    def start_limited_tls(ssl_context: Any, server_hostname: str | None = None, timeout: float | None = None) -> Any:
        return _limit(start_tls(ssl_context, server_hostname, min(_seconds_left(), CONNECT_TIMEOUT)))

    stream.read = lambda max_bytes, timeout=None: read(max_bytes, _seconds_left())
    stream.write = write_in_pieces
    stream.start_tls = start_limited_tls
    return stream
