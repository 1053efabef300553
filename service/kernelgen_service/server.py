"""Running the application under uvicorn."""

import logging
import signal
import socket

import uvicorn

from . import logs
from .front import Front
from .settings import Settings

GRACE_SECONDS = 25  # within the 30 s that Kubernetes allows by default
HEADER_BYTES = 64 << 10


def uvicorn_server(app: Front, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        http="h11",  # httptools is faster, but puts no limit on a request's headers
        h11_max_incomplete_event_size=HEADER_BYTES,
        loop="asyncio",  # under load, uvloop leaves new connections waiting for seconds
        ws="none",
        lifespan="on",
        interface="asgi3",
        timeout_graceful_shutdown=GRACE_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    config.load()
    return uvicorn.Server(config)


def run_until_signal(server: uvicorn.Server, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT. Requests in progress are answered first."""

    def stop(*_: object) -> None:
        server.should_exit = True

    signal.signal(signal.SIGTERM, stop)  # uvicorn raises the signal again at the end, which would kill the process
    server.run([listener])


def serve(settings: Settings) -> None:
    from .signing import Signer  # the embedded service does not sign, and starts sooner without cryptography

    logs.configure(settings.log_level)
    signer = Signer.load(settings)
    front = Front(settings, signer)
    front.api  # noqa: B018  (made now, so that no request waits for it)
    server = uvicorn_server(front, settings)
    ipv6 = ":" in settings.host
    address = (settings.host, settings.port)
    with socket.create_server(address, family=socket.AF_INET6 if ipv6 else socket.AF_INET, backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host = f"[{settings.host}]" if ipv6 else settings.host
        url = f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
        logs.event(logging.INFO, "listening", url=url, public_key=signer.public_key, cache_dir=settings.cache_dir)
        run_until_signal(server, listener)
    logs.event(logging.INFO, "stopped")
