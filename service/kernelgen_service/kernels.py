"""The service's work, apart from HTTP: choose a recipe, find its code, or build it once."""

import asyncio
import contextlib
import json
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kernelgen import config
from kernelgen.building.recipe import Recipe
from kernelgen.config.errors import Unsupported
from kernelgen.planning import tuning
from kernelgen.schedules import GraphSchedule, decisions
from kernelgen_client import LoadError, host
from kernelgen_client.loading import runtime

from .disk import DiskTier
from .fork_server import ForkServer
from .forking import OnKernel
from .model_builds import ModelBuild
from .models import Progress
from .pool import WorkerPool
from .records import FORMAT, TuningRecord, TuningRecords
from .refusal import Refusal, compiler_faults
from .settings import Settings
from .store import ArtifactStore, StoreEntry

if TYPE_CHECKING:
    from .shared import SharedTier

ARTIFACT = "artifact"
PREFIX = "kernel"


class Kernels:
    def __init__(self, settings: Settings, secret: bytes | None, forked: ForkServer | None) -> None:
        """An embedded service has no `secret`, and a store of its own."""
        self._settings = settings
        self._shared = _connect(settings.redis_url.get_secret_value()) if settings.redis_url else None
        disk = DiskTier(settings.cache_dir / ("service" if secret else "embedded"), settings.cache_size)
        self.store = ArtifactStore(disk, settings.cache_size, secret or b"", self._shared)
        self.pool = WorkerPool(settings, forked, traces=secret is None)
        self._records = TuningRecords(settings.cache_dir / "tuning", self._shared)
        self._building: dict[str, asyncio.Task[tuple[StoreEntry, bool]]] = {}
        self._models: dict[str, ModelBuild] = {}  # those being built, by key
        self._is_embedded = secret is None
        self._warming: asyncio.Task[None] | None = None  # the loop itself holds a task only weakly

    async def warm(self) -> None:
        """Starts a worker. An embedded service also builds the runtime, which its client is about to ask for."""
        await self.pool.warm()
        if self._is_embedded:
            self._warming = asyncio.create_task(self._build_runtime())

    async def _build_runtime(self) -> None:
        with contextlib.suppress(Refusal, LoadError):  # the client's own request reports that
            await self.obtain(recipe_of(config.parse(runtime.CONFIG), host.base_target()))

    def progress(self, key: str) -> Progress:
        return self._models[key].progress if key in self._models else Progress(done=0, total=0)

    async def close(self) -> None:
        for task in self._building.values():
            task.cancel()
        await asyncio.gather(*self._building.values(), return_exceptions=True)
        await self.pool.close()
        await self.store.close()
        if self._shared:
            await self._shared.close()

    async def choose(self, wanted: config.Config, target: str, cpu: str | None) -> Recipe:
        """The recipe tuned for this CPU model, or else the best guess."""
        default = recipe_of(wanted, target)
        record = await self._records.get(default, cpu) if cpu else None
        if record and record.schedule:
            with contextlib.suppress(Unsupported):  # an upgrade has dropped that candidate
                return Recipe.of(wanted, target, record.decisions())
        return default

    async def named(self, wanted: config.Config, target: str, schedule: dict[str, Any] | None) -> Recipe:
        """The recipe with this schedule. It must be a candidate or, for a graph, name a candidate for each kernel."""
        recipe = recipe_of(wanted, target, schedule)
        if isinstance(recipe.schedule, GraphSchedule) and recipe.schedule.kernels:
            plan = await self._kept_plan(recipe, GraphSchedule())
            with compiler_faults():
                await asyncio.to_thread(tuning.check, recipe.schedule, plan, recipe.target)
        return recipe

    async def kernel_candidates(self, graph: Recipe) -> dict[str, list[dict[str, Any]]]:
        plan = await self._kept_plan(graph, GraphSchedule())
        with compiler_faults():
            return await asyncio.to_thread(tuning.candidates, plan, graph.target)

    async def _kept_plan(self, graph: Recipe, schedule: GraphSchedule) -> Any:
        """The graph's plan, cached in the store because tuning links one plan many times."""
        entry, _ = await self.obtain(replace(graph, schedule=schedule), "plan")
        return json.loads(entry.data)

    async def report(self, winner: Recipe, cpu: str, speedup: float | None) -> TuningRecord:
        is_default = winner == Recipe.of(winner.config, winner.target)
        record = TuningRecord(
            config=winner.config.canonical(),
            target=winner.target.name,
            cpu=cpu,
            schedule=None if is_default else decisions(winner.schedule),
            speedup=speedup,
            reported=time.time(),
            format=FORMAT,
        )
        await self._records.put(record)
        return record

    async def find(self, key: str) -> StoreEntry:
        if entry := await self.store.get(key):
            return entry
        raise _unknown_key()

    async def render(self, key: str, form: str, prefix: str) -> StoreEntry:
        manifest: dict[str, Any] = (await self.find(key)).manifest
        with contextlib.suppress(ValueError, Unsupported):
            recipe = Recipe.of(config.parse_step(manifest["config"]), manifest["target"], manifest["schedule"])
            if recipe.key == key:  # else an earlier compiler built it
                entry, _ = await self.obtain(recipe, form, prefix)
                return entry
        raise _unknown_key()

    async def obtain(self, recipe: Recipe, form: str = ARTIFACT, prefix: str = PREFIX) -> tuple[StoreEntry, bool]:
        """The code, and whether it was built for this very call."""
        name = recipe.key if form == ARTIFACT else f"{recipe.key}/{form}/{prefix}"
        entry = None if name in self._building else await self.store.get(name)
        if entry:
            return entry, False
        first = name not in self._building  # another request may have begun the build meanwhile
        if first:
            self._building[name] = asyncio.create_task(self._build(name, recipe, form, prefix))
        entry, built = await asyncio.shield(self._building[name])  # a caller that disconnects cancels no build
        return entry, built and first

    async def _build(self, name: str, recipe: Recipe, form: str, prefix: str) -> tuple[StoreEntry, bool]:
        lock = self._shared.lock(name, self._settings.build_seconds) if self._shared else contextlib.nullcontext()
        try:
            async with lock:
                if entry := await self.store.get(name):
                    return entry, False
                if form == ARTIFACT and recipe.config.op == "graph":
                    data = await self._build_model(recipe)
                else:
                    data = await self.pool.run(recipe, form, prefix)
                return await self.store.put(name, data), True
        finally:
            del self._building[name]
            self._models.pop(name, None)

    async def _build_model(self, recipe: Recipe) -> bytes:
        """Only a few kernels are asked for at once, to spare the queue: one for each worker, and one to wait."""

        async def make_plan(on_kernel: OnKernel) -> Any:
            assert isinstance(recipe.schedule, GraphSchedule)
            if recipe.schedule.kernels:
                return await self._kept_plan(recipe, recipe.schedule.for_planning)
            return json.loads(await self.pool.run(recipe, "plan", PREFIX, on_kernel))

        async def obtain(part: Recipe) -> bytes:
            entry, _ = await self.obtain(part)
            return entry.data

        has_long_queue = self._settings.max_queue > self._settings.workers
        build = self._models[recipe.key] = ModelBuild(recipe, obtain)
        return await build.run(make_plan, self._settings.workers + has_long_queue)


def candidates(wanted: config.Config, target: str) -> list[Recipe]:
    with compiler_faults():
        return Recipe.candidates(wanted, target)


def recipe_of(wanted: config.Config, target: str, schedule: dict[str, Any] | None = None) -> Recipe:
    with compiler_faults():
        return Recipe.of(wanted, target, schedule)


def _unknown_key() -> Refusal:
    return Refusal.of(404, "not_found", "no such kernel here; POST its config to build it again", ["path", "key"])


def _connect(url: str) -> "SharedTier":
    try:
        from .shared import SharedTier
    except ImportError:
        raise ValueError("a Redis URL needs the redis package: install kernelgen's `redis` extra") from None
    return SharedTier(url)
