"""Worker processes, with limits on the queue and on each build's time and memory."""

import asyncio
import contextlib
import json
import logging
import os
import sys
import time
from asyncio.subprocess import PIPE, Process
from dataclasses import asdict
from typing import Any

from kernelgen.building.recipe import Recipe, compiler_digest
from kernelgen.config.graph import GraphConfig, all_nodes

from . import metrics
from .logs import event
from .refusal import Refusal
from .settings import Settings, how_to_raise
from .worker import FRAME

_START_SECONDS = 60
NODES_A_BUILD = 2000  # planning gets `build_seconds` per this many nodes; the slowest nodes take 6 ms each
_SECRETS = ("KERNELGEN_SIGNING_KEY", "KERNELGEN_TOKEN", "KERNELGEN_WRITE_TOKEN", "KERNELGEN_REDIS_URL")


class _Worker:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.stderr_tail = b""
        self._has_started = False
        self._listening = asyncio.create_task(self._listen())

    @classmethod
    async def start(cls, memory: int) -> "_Worker":
        env = {name: value for name, value in os.environ.items() if not name.upper().startswith(_SECRETS)}
        env["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's idle threads would take most of the address space
        command = [sys.executable, "-P", "-m", "kernelgen_service.worker", str(memory)]
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=env, start_new_session=True
        )
        return cls(process)

    async def _listen(self) -> None:
        assert self.process.stderr
        while chunk := await self.process.stderr.read(4096):
            self.stderr_tail = (self.stderr_tail + chunk)[-1500:]

    async def started(self) -> None:
        if not self._has_started:
            await self.run(b"")
            self._has_started = True

    async def run(self, job: bytes) -> tuple[bool, bytes]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(job + b"\n")
        succeeded, size = FRAME.unpack(await self.process.stdout.readexactly(FRAME.size))
        return succeeded, await self.process.stdout.readexactly(size)

    async def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()
        await self._listening


class WorkerPool:
    """Workers start on demand. `traces` puts the compiler's tracebacks into refusals, as well as the log."""

    def __init__(self, settings: Settings, *, traces: bool = False) -> None:
        self._settings = settings
        self._traces = traces
        self._turns = asyncio.Semaphore(settings.workers)
        self._idle: list[_Worker] = []
        self._compiler = compiler_digest()
        self.pending = 0
        self.outdated = False

    async def warm(self) -> None:
        self._idle.append(await _Worker.start(self._settings.build_memory))

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().stop()

    async def run(self, recipe: Recipe, form: str, prefix: str) -> bytes:
        if self.pending >= self._settings.workers + self._settings.max_queue:
            raise Refusal.of(429, "queue_full", f"{self.pending} builds are running or waiting; try again")
        job = {
            "compiler": self._compiler,
            "config": recipe.config.canonical(),
            "target": recipe.target.name,
            "schedule": asdict(recipe.schedule),
            "form": form,
            "prefix": prefix,
        }
        about = {"key": recipe.key, "op": recipe.config.op, "target": recipe.target.name, "form": form}
        self.pending += 1
        try:
            with metrics.PENDING.track_inprogress():
                async with self._turns:
                    result, seconds = await self._attempt(job, self._seconds_for(recipe))
        except Refusal as refusal:
            metrics.BUILDS.labels(refusal.detail[0]["type"]).inc()
            event(logging.WARNING, "build refused", **about, cause=str(refusal))
            raise
        finally:
            self.pending -= 1
        metrics.BUILDS.labels("built").inc()
        metrics.BUILD_SECONDS.observe(seconds)
        event(logging.INFO, "built", **about, seconds=round(seconds, 3), bytes=len(result))
        return result

    def _seconds_for(self, recipe: Recipe) -> float:
        nodes = sum(1 for _ in all_nodes(recipe.config.nodes)) if isinstance(recipe.config, GraphConfig) else 0
        return self._settings.build_seconds * max(1, nodes / NODES_A_BUILD)

    async def _attempt(self, job: dict[str, Any], limit: float, *, again: bool = True) -> tuple[bytes, float]:
        """The result, and the seconds that it took. Neither those nor their limit include the worker's start."""
        worker = await self._take()
        start = None
        try:
            async with asyncio.timeout(_START_SECONDS):
                await worker.started()
            start = time.monotonic()
            async with asyncio.timeout(limit):
                succeeded, payload = await worker.run(json.dumps(job).encode())
        except TimeoutError:
            await worker.stop()
            if start is None:
                raise Refusal.of(503, "no_worker", f"a worker did not start within {_START_SECONDS} s") from None
            message = f"the build took over {limit:g} s; {how_to_raise('build_seconds')}"
            raise Refusal.of(503, "build_timeout", message) from None
        except (asyncio.IncompleteReadError, OSError):
            await worker.stop()
            if again:  # it may have died of something else than this job
                return await self._attempt(job, limit, again=False)
            cause = worker.stderr_tail.decode(errors="replace").strip()
            event(logging.ERROR, "worker died", status=worker.process.returncode, stderr=cause)
            said = cause if self._traces else cause.rpartition("\n")[2]
            memory = f"ran out of memory ({how_to_raise('build_memory')})"
            message = f"the build crashed or {memory}, with the status {worker.process.returncode}: {said}"
            raise Refusal.of(503, "build_crashed", message) from None
        except asyncio.CancelledError:
            await worker.stop()
            raise
        self._idle.append(worker)
        if not succeeded:
            raise self._refusal(payload, job["form"])
        return payload, time.monotonic() - start

    async def _take(self) -> _Worker:
        while self._idle:
            worker = self._idle.pop()
            if worker.process.returncode is None:
                return worker
        try:
            return await _Worker.start(self._settings.build_memory)
        except OSError as error:
            raise Refusal.of(503, "no_worker", f"cannot start a worker: {error}") from None

    def _refusal(self, payload: bytes, form: str) -> Refusal:
        problem = json.loads(payload)
        if problem["type"] == "compiler_changed":
            self.outdated = True
            return Refusal.of(503, problem["type"], problem["msg"])
        if problem["type"] == "unsupported":
            # A form is asked for by key, in a request that has no body.
            loc = ["body", *problem["loc"]] if form in ("artifact", "plan") else ["path", "key"]
            return Refusal.of(422, problem["type"], problem["msg"], loc)
        event(logging.ERROR, "compiler failed", trace=problem["trace"])
        cause = problem["trace"] if self._traces else problem["msg"]
        return Refusal.of(422, problem["type"], f"the compiler failed: {cause}")
