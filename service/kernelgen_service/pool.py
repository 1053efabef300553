"""Worker processes, with limits on the queue and on each build's time and memory."""

import asyncio
import json
import logging
import time

from kernelgen.building.recipe import Recipe, compiler_digest
from kernelgen.config.graph import GraphConfig, all_nodes

from . import fork_server, metrics
from .fork_server import ForkServer
from .forking import Forker, OnKernel, Worker
from .logs import event
from .refusal import Refusal
from .settings import Settings, how_to_raise
from .worker import BuildJob

_START_SECONDS = 60
NODES_A_BUILD = 2000  # planning gets `build_seconds` per this many nodes; the slowest nodes take 6 ms each


class WorkerPool:
    """Workers start on demand. `traces` puts the compiler's tracebacks into refusals, as well as the log."""

    def __init__(self, settings: Settings, forked: ForkServer | None = None, *, traces: bool = False) -> None:
        self._settings = settings
        self._traces = traces
        self._turns = asyncio.Semaphore(settings.workers)
        self._idle: list[Worker] = []
        self._forker = Forker(forked) if forked else None
        self._compiler = compiler_digest()
        self.pending = 0
        self.outdated = False

    async def warm(self) -> None:
        self._idle.append(await self._start())

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().stop()
        if self._forker:
            self._forker.close()

    async def run(self, recipe: Recipe, form: str, prefix: str, on_kernel: OnKernel | None = None) -> bytes:
        """For a plan, `on_kernel` gets each kernel's config as soon as it is known."""
        if self.pending >= self._settings.workers + self._settings.max_queue:
            raise Refusal.of(429, "queue_full", f"{self.pending} builds are running or waiting; try again")
        job = BuildJob(self._compiler, recipe.config.canonical(), recipe.target, recipe.schedule, form, prefix)
        about = {"key": recipe.key, "op": recipe.config.op, "target": recipe.target.name, "form": form}
        self.pending += 1
        try:
            with metrics.PENDING.track_inprogress():
                async with self._turns:
                    result, seconds = await self._attempt(job, self._seconds_for(recipe), on_kernel)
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

    async def _attempt(
        self, job: BuildJob, limit: float, on_kernel: OnKernel | None, *, again: bool = True
    ) -> tuple[bytes, float]:
        """The result, and the seconds that it took. Neither those nor their limit include the worker's start."""
        worker = await self._take()
        start = None
        try:
            async with asyncio.timeout(_START_SECONDS):
                await worker.ready()
            start = time.monotonic()
            async with asyncio.timeout(limit):
                succeeded, payload = await worker.run(job, on_kernel)
        except TimeoutError:
            await worker.stop()
            if start is None:
                raise Refusal.of(503, "no_worker", f"a worker did not start within {_START_SECONDS} s") from None
            message = f"the build took over {limit:g} s; {how_to_raise('build_seconds')}"
            raise Refusal.of(503, "build_timeout", message) from None
        except (asyncio.IncompleteReadError, OSError):
            status = await worker.stop()
            if again:  # it may have died of something else than this job
                return await self._attempt(job, limit, on_kernel, again=False)
            cause = worker.stderr_tail.decode(errors="replace").strip()
            event(logging.ERROR, "worker died", status=status, stderr=cause)
            said = cause if self._traces else cause.rpartition("\n")[2]
            memory = f"ran out of memory ({how_to_raise('build_memory')})"
            message = f"the build crashed or {memory}, with the status {status}: {said}"
            raise Refusal.of(503, "build_crashed", message) from None
        except asyncio.CancelledError:
            await worker.stop()
            raise
        self._idle.append(worker)
        if not succeeded:
            raise self._refusal(payload, job.form)
        return payload, time.monotonic() - start

    async def _take(self) -> Worker:
        while self._idle:
            worker = self._idle.pop()
            if worker.is_alive:
                return worker
            await worker.stop()
        try:
            return await self._start()
        except OSError as error:
            raise Refusal.of(503, "no_worker", f"cannot start a worker: {error}") from None

    async def _start(self) -> Worker:
        if not (self._forker and self._forker.is_alive):
            self._forker = Forker(fork_server.spawn())
        return await self._forker.start(self._settings.build_memory)

    def _refusal(self, payload: bytes, form: str) -> Refusal:
        problem = json.loads(payload)
        if problem["type"] == "compiler_changed":
            self.outdated = True
            return Refusal.of(503, problem["type"], problem["msg"])
        if problem["type"] == "unsupported":
            # A form is asked for by key, in a request that has no body.
            loc = ["body", *problem["loc"]] if form in ("artifact", "plan") else ["path", "key"]
            refusal = Refusal.of(422, problem["type"], problem["msg"], loc)
            if problem["places"]:
                refusal.detail[0]["places"] = [["body", *place] for place in problem["places"]]
            return refusal
        event(logging.ERROR, "compiler failed", trace=problem["trace"])
        cause = problem["trace"] if self._traces else problem["msg"]
        return Refusal.of(422, problem["type"], f"the compiler failed: {cause}")
