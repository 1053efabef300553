"""The service as a client starts it: on an inherited socket, unsigned, and for no longer than it is wanted."""

import os
import shutil
import socket
import sys
import threading
import time
from pathlib import Path

import uvicorn

from . import logs
from .app import create_app
from .server import uvicorn_server
from .settings import Settings

IDLE_SECONDS = 120  # then it gives its memory back; the client starts another if it must


def _watch(server: uvicorn.Server, parent: int) -> None:
    """By pid: a death signal would fire when the thread that started us ends, and forks would keep a pipe open."""
    requests, last_used = 0, time.monotonic()
    while os.getppid() == parent and time.monotonic() - last_used < IDLE_SECONDS:
        time.sleep(0.2)
        if server.server_state.tasks or server.server_state.total_requests != requests:
            requests, last_used = server.server_state.total_requests, time.monotonic()
    server.should_exit = True


def main(descriptor: int, parent: int, cache_dir: str) -> None:
    # The limits may come from the environment; what makes a service public must not.
    public = {"host": "127.0.0.1", "port": 0, "tls_cert": None, "tls_key": None, "redis_url": None}
    access = {"tokens": [], "write_tokens": [], "allow_anonymous": False}
    settings = Settings(cache_dir=Path(cache_dir), **public, **access)  # type: ignore[arg-type]
    logs.configure("error")
    server = uvicorn_server(create_app(settings, None), settings)
    threading.Thread(target=_watch, args=(server, parent), daemon=True).start()
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    folder = os.path.dirname(listener.getsockname())
    server.run([listener])
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
