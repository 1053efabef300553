"""A plan and its kernels' code as one image: the table, its data, the walker and the kernels.

For a target such as `neon@avx2` the result is the model's *loader*, with which an avx2 host packs weights for neon. It
has the sections `start` and `load` alone: the host's own kernels fold the weights, and of the others only the packers
are built.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kernelgen.building.recipe import Built, Recipe
from kernelgen.config import Config, parse_step
from kernelgen.config.errors import Unsupported
from kernelgen.hardware.targets import Target
from kernelgen.schedules.graph import GraphSchedule, kernel_name, name_of_canonical


def configs(plan: Mapping[str, Any]) -> list[Config]:
    """Of the plan's kernels and its walker."""
    return [] if "needs" in plan else [*map(parse_step, plan["kernels"]), parse_step(plan["walker"])]


def parts(recipe: Recipe, plan: Mapping[str, Any]) -> list[tuple[dict[str, Any], Target]]:
    """The config and the target of each piece of code that `link` takes."""
    wanted = [*plan.get("kernels", ()), plan.get("walker", {})]
    return [(wanted[number], target) for number, target in _targets(recipe.target, plan).items()]


def part_recipe(recipe: Recipe, given: dict[str, Any], target: Target) -> Recipe:
    """It has the schedule that the graph's gives it, if that is a candidate."""
    assert isinstance(recipe.schedule, GraphSchedule)
    config = parse_step(given)
    if recipe.schedule.kernels:
        with suppress(Unsupported):
            return Recipe.of(config, target, recipe.schedule.kernels.get(kernel_name(config)))
    return Recipe.of(config, target)


def recipes(recipe: Recipe, plan: Mapping[str, Any]) -> list[Recipe]:
    return [part_recipe(recipe, config, target) for config, target in parts(recipe, plan)]


def _targets(target: Target, plan: Mapping[str, Any]) -> dict[int, Target]:
    """By the number of each kernel that the image has. The last is the walker."""
    if "needs" in plan:
        return {}
    walker = len(plan["kernels"])
    if not target.packs_on:
        return dict.fromkeys(range(walker + 1), target)
    packers = {kernel: target for _, kernel, entry in plan["relocations"] if entry == "packed_size"}
    return packers | dict.fromkeys([*plan["at_load"], walker], target.packs_on)


def _about(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What a model's manifest says of one of its kernels."""
    config = manifest["config"]
    about = {"key": manifest["key"], "schedule": manifest["schedule"], "name": name_of_canonical(config)}
    if "multiplies" in manifest:
        about["multiplies"] = manifest["multiplies"]
    elif config["op"] in ("matmul", "conv2d", "columns"):
        src = config.get("src", {})
        about["multiplies"] = "s8" if src.get("quantize") else src.get("dtype", "f32")
    return about


def link(recipe: Recipe, plan: Mapping[str, Any], kernels: Sequence[Built]) -> Built:
    if "needs" in plan:
        return Built(recipe.manifest(b"", {}) | {"needs": plan["needs"]}, b"")
    words = np.array(plan["words"], "<i4")
    alignment = 4096 if recipe.target.machine.arch == "aarch64" else 64  # Arm's code finds its data by page
    data = words.nbytes + -words.nbytes % 64
    image, entries, about = bytearray(data) + bytes.fromhex(plan["data"]), dict[tuple[int, str], int](), {}
    for number, (manifest, code) in zip(_targets(recipe.target, plan), kernels, strict=True):
        image += bytes(-len(image) % alignment)
        entries |= {(number, name): len(image) + offset for name, offset in manifest["entries"].items()}
        about[number] = _about(manifest)
        image += code
    if recipe.target.packs_on:
        entries = defaultdict(int, entries)  # `start` also notes the addresses of kernels that only `run` calls
    for word, kernel, what in plan["relocations"]:
        words[word] = data + what if kernel is None else entries[kernel, what]
    image[: words.nbytes] = words.tobytes()
    count = len(plan["kernels"])
    model = {**plan["model"], "kernels": list(map(about.get, range(count)))}
    if recipe.target.packs_on:
        model["sections"] = {name: model["sections"][name] for name in ("start", "load")}
        model["packers"] = [number for number in about if number < count and number not in plan["at_load"]]
    walks = {name: offset for (number, name), offset in entries.items() if number == count}
    return Built(recipe.manifest(bytes(image), walks) | {"model": model}, bytes(image))
