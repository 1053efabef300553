"""The service as a client starts it: on an inherited socket, unsigned, and for no longer than it is wanted.

It forks as soon as it has imported what it shares with the workers. The compiler and the HTTP server then load side by
side.
"""

import fcntl
import gc
import os
import shutil
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING

from kernelgen_client.fetching.local_service import USERS, try_lock

if TYPE_CHECKING:
    import uvicorn

IDLE_SECONDS = 120  # then it gives its memory back; the client starts another if it must
# The limits may come from the environment; what makes a service public must not.
_LIMITS = ("cache_size", "workers", "max_queue", "max_body", "max_graph_body", "build_seconds", "build_memory")
_OBJECTS_A_COLLECTION = 200_000  # imports and graphs make many objects, and little garbage


def _watch(server: "uvicorn.Server", folder: str) -> None:
    """Stop the server when it is idle, or when no process holds a lock on its file of users."""
    try:
        users = os.open(os.path.join(folder, USERS), os.O_RDWR)
        requests = 0
        last_used = time.monotonic()
        while not try_lock(users, fcntl.LOCK_EX) and time.monotonic() - last_used < IDLE_SECONDS:
            time.sleep(0.2)
            if server.server_state.tasks or server.server_state.total_requests != requests:
                requests = server.server_state.total_requests
                last_used = time.monotonic()
    finally:
        server.should_exit = True


def main(descriptor: int, cache_dir: str) -> None:
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the client's program ignores it, no child can be waited for
    listener = socket.socket(fileno=descriptor)
    listener.set_inheritable(False)
    os.register_at_fork(after_in_child=listener.close)

    from kernelgen.building.recipe import compiler_digest

    from . import fork_server

    compiler_digest()  # once, for both processes
    forked = fork_server.fork()

    from . import logs
    from .front import Front
    from .server import run_until_signal, uvicorn_server
    from .settings import read_settings

    try:
        settings = read_settings({"cache_dir": cache_dir}, variables=_LIMITS)
    except ValueError as error:
        sys.exit(str(error))
    logs.configure("error")
    server = uvicorn_server(Front(settings, None, forked), settings)
    folder = os.path.dirname(listener.getsockname())
    threading.Thread(target=_watch, args=(server, folder), daemon=True).start()
    run_until_signal(server, listener)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
