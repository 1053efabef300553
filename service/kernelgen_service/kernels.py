"""The service's work, apart from HTTP: choose a recipe, find its code, or build it once."""

import asyncio
import contextlib
import json
import logging
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kernelgen import config
from kernelgen.building.recipe import Built, Recipe
from kernelgen.config.errors import Unsupported
from kernelgen.planning import linking, tuning
from kernelgen.schedules import GraphSchedule, decisions
from kernelgen_client.fetching.artifact import Artifact

from .disk import DiskTier
from .logs import event
from .models import Progress
from .pool import WorkerPool
from .records import FORMAT, TuningRecord, TuningRecords
from .refusal import Refusal
from .settings import Settings
from .store import ArtifactStore, StoreEntry

if TYPE_CHECKING:
    from .shared import SharedTier

ARTIFACT = "artifact"
PREFIX = "kernel"


class Kernels:
    def __init__(self, settings: Settings, secret: bytes | None) -> None:
        """An embedded service has no `secret`, and a store of its own."""
        self._settings = settings
        self._shared = _connect(settings.redis_url.get_secret_value()) if settings.redis_url else None
        disk = DiskTier(settings.cache_dir / ("service" if secret else "embedded"), settings.cache_size)
        self.store = ArtifactStore(disk, settings.cache_size, secret or b"", self._shared)
        self.pool = WorkerPool(settings, traces=secret is None)
        self._records = TuningRecords(settings.cache_dir / "tuning", self._shared)
        self._building: dict[str, asyncio.Task[tuple[StoreEntry, bool]]] = {}
        self.progress: dict[str, Progress] = {}  # of the models being built, by key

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
            with _scheduling():
                await asyncio.to_thread(tuning.check, recipe.schedule, plan, recipe.target)
        return recipe

    async def kernel_candidates(self, graph: Recipe) -> dict[str, list[dict[str, Any]]]:
        plan = await self._kept_plan(graph, GraphSchedule())
        with _scheduling():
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
            self.progress.pop(name, None)

    async def _build_model(self, recipe: Recipe) -> bytes:
        """Plan a model, obtain its kernels and link them. Only a few are asked for at once, to spare the queue."""
        assert isinstance(recipe.schedule, GraphSchedule)
        if recipe.schedule.kernels:
            plan = await self._kept_plan(recipe, recipe.schedule.for_planning)
        else:
            plan = json.loads(await self.pool.run(recipe, "plan", PREFIX))
        with _scheduling():
            recipes = await asyncio.to_thread(linking.recipes, recipe, plan)
        turns = asyncio.Semaphore(self._settings.workers)
        progress = Progress(done=0, total=len(recipes))
        self.progress[recipe.key] = progress

        async def build(wanted: Recipe) -> Built:
            async with turns:
                entry, _ = await self.obtain(wanted)
            progress.done += 1
            return Built(*Artifact.decode(entry.data))

        tasks = [asyncio.create_task(build(wanted)) for wanted in recipes]
        try:
            kernels = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return await asyncio.to_thread(lambda: Artifact(*linking.link(recipe, plan, kernels)).encode())


def candidates(wanted: config.Config, target: str) -> list[Recipe]:
    with _scheduling():
        return Recipe.candidates(wanted, target)


def recipe_of(wanted: config.Config, target: str, schedule: dict[str, Any] | None = None) -> Recipe:
    with _scheduling():
        return Recipe.of(wanted, target, schedule)


@contextlib.contextmanager
def _scheduling() -> Iterator[None]:
    """Schedules are chosen in this process. A failure there is reported as one in a worker is."""
    try:
        yield
    except Unsupported as error:
        raise Refusal.of(422, "unsupported", error.msg, ["body", *error.loc]) from None
    except Exception as error:
        event(logging.ERROR, "compiler failed", trace=traceback.format_exc())
        raise Refusal.of(422, "build_failed", f"the compiler failed: {type(error).__name__}: {error}") from None


def _unknown_key() -> Refusal:
    return Refusal.of(404, "not_found", "no such kernel here; POST its config to build it again", ["path", "key"])


def _connect(url: str) -> "SharedTier":
    try:
        from .shared import SharedTier
    except ImportError:
        raise ValueError("a Redis URL needs the redis package: install kernelgen's `redis` extra") from None
    return SharedTier(url)
