"""A plan and its kernels' code as one image: the table, its data, the walker and the kernels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kernelgen.config import Config, parse_step
from kernelgen.errors import Unsupported
from kernelgen.recipe import Built, Recipe
from kernelgen.schedules.graph import GraphSchedule, kernel_name


def configs(plan: Mapping[str, Any]) -> list[Config]:
    """Of all the code that `link` needs."""
    return [] if "needs" in plan else [*map(parse_step, plan["kernels"]), parse_step({"op": "walker"})]


def recipes(recipe: Recipe, plan: Mapping[str, Any]) -> list[Recipe]:
    """The same, each with the schedule that the graph's gives it, or with the default if that is no candidate."""

    def scheduled(config: Config) -> Recipe:
        assert isinstance(recipe.schedule, GraphSchedule)
        with suppress(Unsupported):
            return Recipe.of(config, recipe.target, recipe.schedule.kernels.get(kernel_name(config)))
        return Recipe.of(config, recipe.target)

    return list(map(scheduled, configs(plan)))


def link(recipe: Recipe, plan: Mapping[str, Any], kernels: Sequence[Built]) -> Built:
    if "needs" in plan:
        return Built(recipe.manifest(b"", {}) | {"needs": plan["needs"]}, b"")
    words = np.array(plan["words"], "<i4")
    alignment = 4096 if recipe.target.arch == "aarch64" else 64  # Arm's code finds its data by page
    data = words.nbytes + -words.nbytes % 64
    image, starts = bytearray(data) + bytes.fromhex(plan["data"]), []
    for _, code in kernels:
        image += bytes(-len(image) % alignment)
        starts.append(len(image))
        image += code
    for word, kernel, what in plan["relocations"]:
        words[word] = data + what if kernel is None else starts[kernel] + kernels[kernel].manifest["entries"][what]
    image[: words.nbytes] = words.tobytes()
    about = [
        {"key": manifest["key"], "schedule": manifest["schedule"], "name": kernel_name(config)}
        for (manifest, _), config in zip(kernels[:-1], configs(plan), strict=False)
    ]
    manifest = recipe.manifest(bytes(image), {"walk": starts[-1] + kernels[-1].manifest["entries"]["walk"]})
    return Built(manifest | {"model": {**plan["model"], "kernels": about}}, bytes(image))
