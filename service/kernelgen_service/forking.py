"""The service's ends of the fork server and of its workers."""

import asyncio
import contextlib
import itertools
import json
import os
import pickle
import signal
import socket
from collections.abc import Callable

from .fork_server import ORDER_BYTES, ForkServer
from .worker import FRAME, BuildJob, Said

OnKernel = Callable[[str], object]
_STOP_SECONDS = 5
_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Forker:
    """Gives orders to one fork server."""

    def __init__(self, server: ForkServer) -> None:
        self._server: ForkServer | None = server
        self._numbers = itertools.count()
        server.channel.setblocking(False)

    @property
    def is_alive(self) -> bool:
        if self._server and os.waitpid(self._server.pid, os.WNOHANG)[0]:
            self._server.channel.close()
            self._server = None
        return self._server is not None

    async def start(self, memory: int) -> "Worker":
        number = next(self._numbers)
        jobs, errors = await self._order(["start", number, memory], streams=2)
        return Worker(self, number, jobs, errors)

    async def stop(self, number: int) -> int:
        """Kills a worker, and gives its exit status. A fork server that does not answer is killed with all of them."""
        with contextlib.suppress(OSError, ValueError):
            [(reader, writer)] = await self._order(["stop", number], streams=1)
            with contextlib.closing(writer):
                async with asyncio.timeout(_STOP_SECONDS):
                    return int(await reader.read())
        self.close()
        return -signal.SIGKILL

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.channel.close()
            os.kill(server.pid, signal.SIGKILL)
            os.waitpid(server.pid, 0)

    async def _order(self, order: list[str | int], streams: int) -> list[_Streams]:
        """Sends the order with one end of each of so many new connections, and gives the other ends."""
        if not self._server:
            raise BrokenPipeError("the fork server has ended")
        ours, theirs = zip(*(socket.socketpair() for _ in range(streams)), strict=True)
        message = json.dumps(order).encode().ljust(ORDER_BYTES)
        try:
            socket.send_fds(self._server.channel, [message], [end.fileno() for end in theirs])
        finally:
            for end in theirs:
                end.close()
        return [await asyncio.open_connection(sock=end) for end in ours]


class Worker:
    def __init__(self, forker: Forker, number: int, jobs: _Streams, errors: _Streams) -> None:
        self._forker = forker
        self._number = number
        self._reader, self._writer = jobs
        self._is_ready = False
        self._listening = asyncio.create_task(self._listen(*errors))
        self.stderr_tail = b""

    @property
    def is_alive(self) -> bool:
        return self._forker.is_alive and not self._listening.done()

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            while chunk := await reader.read(4096):
                self.stderr_tail = (self.stderr_tail + chunk)[-1500:]

    async def ready(self) -> None:
        if not self._is_ready:
            await self._message()
            self._is_ready = True

    async def run(self, job: BuildJob, on_kernel: OnKernel | None) -> tuple[bool, bytes]:
        """Whether the job succeeded, and its result or its problem."""
        self._writer.write(pickle.dumps(job))
        while True:
            kind, content = await self._message()
            if kind != Said.KERNEL:
                return kind == Said.RESULT, content
            if on_kernel:
                on_kernel(content.decode())

    async def _message(self) -> tuple[int, bytes]:
        kind, size = FRAME.unpack(await self._reader.readexactly(FRAME.size))
        return kind, await self._reader.readexactly(size)

    async def stop(self) -> int:
        """Gives its exit status."""
        self._writer.close()
        status = await self._forker.stop(self._number)
        await self._listening
        return status
