"""The process that imports the compiler once, and forks the workers. It runs no job, so LLVM cannot abort it.

Each order on its channel is a JSON list, padded to one length, with descriptors:

- `["start", number, memory]` forks a worker, which gets the socket for its jobs and its standard error;
- `["stop", number]` kills that worker, and writes its exit status to the descriptor.
"""

import contextlib
import ctypes
import gc
import json
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kernelgen_client.fetching.local_service import service_environment

from . import worker

_PR_SET_PDEATHSIG = 1
ORDER_BYTES = 64


class ForkServer(NamedTuple):
    """As its parent holds it."""

    pid: int
    channel: socket.socket


def spawn() -> ForkServer:
    """Starts one as a new program, which has none of this process's secrets."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", __name__]
        as_input = (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)
        return ForkServer(os.posix_spawn(sys.executable, command, service_environment(), file_actions=[as_input]), ours)


def fork() -> ForkServer:
    """Starts one that shares this process's imports. This process must have no other thread, and no secret."""
    ours, theirs = socket.socketpair()

    def in_child() -> None:
        ours.close()
        _serve(theirs)

    with theirs:
        return ForkServer(_forked(in_child), ours)


def _forked(function: Callable[[], None]) -> int:
    """Runs the function in a child, and gives its pid."""
    if pid := os.fork():
        return pid
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _leave_with_parent() -> None:
    """Even from the middle of a build."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _serve(channel: socket.socket) -> None:
    _leave_with_parent()
    os.setsid()  # Ctrl-C is for the service, which finishes its builds first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(os.devnull, "wb") as nowhere:
        _write_output_to(nowhere.fileno())
    gc.disable()
    with contextlib.suppress(Exception):  # each worker then fails in the same way, and the service reports that
        worker.load_compiler()
    gc.freeze()  # so that a worker's collections neither visit nor copy these objects
    workers: dict[int, int] = {}
    while True:
        order, descriptors, _, _ = socket.recv_fds(channel, ORDER_BYTES, 2)
        match json.loads(order or "null"):
            case ["start", number, memory]:
                try:
                    workers[number] = _forked(partial(_work, channel, memory, *descriptors))
                except OSError as error:
                    with contextlib.suppress(BrokenPipeError):
                        os.write(descriptors[1], f"cannot start a worker: {error}".encode())
            case ["stop", number]:
                status = _kill(workers.pop(number)) if number in workers else 1
                with contextlib.suppress(BrokenPipeError):
                    os.write(descriptors[0], str(status).encode())
            case _:
                return
        for descriptor in descriptors:
            os.close(descriptor)


def _kill(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(channel: socket.socket, memory: int, jobs: int, errors: int) -> None:
    _leave_with_parent()
    channel.close()
    _write_output_to(errors)
    with contextlib.suppress(ValueError):  # the inherited limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    os.nice(5)  # hits are served first
    worker.work(socket.socket(fileno=jobs))


def _write_output_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


if __name__ == "__main__":
    _serve(socket.socket(fileno=0))
