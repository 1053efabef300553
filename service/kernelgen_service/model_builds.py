"""One model's build. Its kernels are built while it is still being planned, the longest first."""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from kernelgen.building.recipe import Built, Recipe
from kernelgen.hardware.targets import Target
from kernelgen.planning import linking
from kernelgen_client.fetching.artifact import Artifact

from .forking import OnKernel
from .models import Progress
from .refusal import compiler_faults

MakePlan = Callable[[OnKernel], Awaitable[Any]]  # may tell of kernels before it has the plan
Part = tuple[str, Target]  # a kernel's config as JSON, and its target
# The ops by the time that their kernels take to build. The others take a tenth of that, and fill the gaps at the end.
_SLOWEST_FIRST = ("attention", "rnn", "conv2d", "matmul")


class ModelBuild:
    def __init__(self, recipe: Recipe, obtain: Callable[[Recipe], Awaitable[bytes]]) -> None:
        self._recipe = recipe
        self._obtain = obtain
        self._waiting = asyncio.PriorityQueue[tuple[int, int, Part]]()
        self._serials = itertools.count()
        self._wanted: set[Part] = set()
        self._built: dict[Part, Built] = {}
        self._planned = asyncio.Event()

    @property
    def progress(self) -> Progress:
        if not self._planned.is_set():
            return Progress(done=0, total=0)
        return Progress(done=len(self._built), total=len(self._wanted))

    async def run(self, make_plan: MakePlan, turns: int) -> bytes:
        """Gives the model's artifact. It asks for at most `turns` things at once, of which the plan is one."""
        try:
            async with asyncio.TaskGroup() as group:
                builders = [group.create_task(self._build_parts(waits=turn == 0)) for turn in range(turns)]
                plan = await make_plan(self._foresee)
                parts = [(json.dumps(config), target) for config, target in linking.parts(self._recipe, plan)]
                for part in parts:
                    self._want(part)
                self._planned.set()
                await self._waiting.join()
                for builder in builders:
                    builder.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        kernels = [self._built[part] for part in parts]
        return await asyncio.to_thread(lambda: Artifact(*linking.link(self._recipe, plan, kernels)).encode())

    def _foresee(self, config: str) -> None:
        if not self._recipe.target.packs_on:  # a loader has only some of its plan's kernels
            self._want((config, self._recipe.target))

    def _want(self, part: Part) -> None:
        if part not in self._wanted:
            self._wanted.add(part)
            op = json.loads(part[0])["op"]
            rank = _SLOWEST_FIRST.index(op) if op in _SLOWEST_FIRST else len(_SLOWEST_FIRST)
            self._waiting.put_nowait((rank, next(self._serials), part))

    async def _build_parts(self, *, waits: bool) -> None:
        """The one that `waits` leaves its turn to the plan."""
        if waits:
            await self._planned.wait()
        while True:
            _, _, part = await self._waiting.get()
            config, target = part
            with compiler_faults():
                recipe = await asyncio.to_thread(linking.part_recipe, self._recipe, json.loads(config), target)
            self._built[part] = Built(*Artifact.decode(await self._obtain(recipe)))
            self._waiting.task_done()
