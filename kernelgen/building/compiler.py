"""From a recipe to code: the image that the client maps, and the forms that people and linkers read."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from kernelgen import ops
from kernelgen.backend import emit
from kernelgen.backend.header import header
from kernelgen.backend.link import Linked, link
from kernelgen.backend.model_header import OutputLabels, model_header
from kernelgen.building.recipe import Built, Recipe
from kernelgen.config import OPS, GraphConfig
from kernelgen.config.errors import Unsupported
from kernelgen.ops import gpu
from kernelgen.planning import linking, tuning
from kernelgen.runtime import layout
from kernelgen.schedules import GraphSchedule
from kernelgen.standalone import kernel, model
from kernelgen.standalone.records import TargetCode, WeightsFile

Form = Literal["object", "header", "asm", "ir"]
PREFIX = "kernel"


def build(recipe: Recipe) -> Built:
    target = recipe.target
    if isinstance(recipe.config, GraphConfig):
        planned = plan(recipe)
        kernels = list(map(build, linking.recipes(recipe, planned)))
        return linking.link(recipe, planned, kernels)
    image, symbols = (render(recipe, "asm"), {}) if target.is_gpu else _linked(recipe)
    manifest = recipe.manifest(image, {name.removeprefix(f"{PREFIX}_"): offset for name, offset in symbols.items()})
    manifest |= ops.formats(recipe.config, target, recipe.schedule)
    if recipe.config.op == "runtime":
        manifest["layout"] = layout.describe()
    if target.is_gpu:
        manifest["launches"] = gpu.launches(recipe.config, target, recipe.schedule, PREFIX)
    return Built(manifest, image)


def _linked(recipe: Recipe) -> Linked:
    if recipe.target.packs_on and recipe.config.op == "runtime":
        raise _only_packs(recipe)
    in_model = type(recipe.config) not in OPS.values()
    source = ops.generate(recipe.config, recipe.target, recipe.schedule, PREFIX, in_model)
    return link(emit.to_object(source, recipe.target.machine))


def plan(recipe: Recipe, on_kernel: Callable[[str], None] | None = None) -> dict[str, Any]:
    """Plans a graph. The passes are imported only here. `on_kernel` gets each config of the default plan, as JSON."""
    from kernelgen.planning.plan import plan as plan_graph

    config, schedule = recipe.config, recipe.schedule
    assert isinstance(config, GraphConfig) and isinstance(schedule, GraphSchedule)
    default = plan_graph(config, recipe.target, on_kernel=on_kernel)
    unfused = tuning.unfused_nodes(schedule, default) if schedule.for_planning.kernels else None
    return plan_graph(config, recipe.target, unfused) if unfused else default


def render(recipe: Recipe, form: Form, prefix: str = PREFIX) -> bytes:
    """The kernel as an ELF object, its C header, assembly or optimised IR, with its symbols named `{prefix}_…`."""
    check_prefix(prefix)
    if isinstance(recipe.config, GraphConfig):
        raise Unsupported(("config",), f"a graph has no {form} of its own; its manifest has the key of each kernel")
    if recipe.target.is_gpu and form in ("object", "header"):
        raise Unsupported(("target",), f"a GPU kernel has no {form}; its assembly is the PTX that the driver loads")
    if recipe.target.packs_on and (form == "header" or recipe.config.op == "runtime"):
        raise _only_packs(recipe)
    if form == "header":
        return header([recipe], prefix).encode()
    source = ops.generate(recipe.config, recipe.target, recipe.schedule, prefix)
    if form == "object":
        return emit.to_object(source, recipe.target.machine)
    to_text = emit.to_assembly if form == "asm" else emit.to_ir
    return to_text(source, recipe.target.machine).encode()


def _only_packs(recipe: Recipe) -> Unsupported:
    return Unsupported(("target",), f"{recipe.target.name} only packs weights")


def render_several(recipes: Sequence[Recipe], form: str, prefix: str) -> bytes:
    """The object or the header of one kernel for several targets, of which the best comes first."""
    check_prefix(prefix)
    declarations = header(recipes, prefix)  # which refuses a config that is no kernel
    if form == "header":
        return declarations.encode()
    module = kernel.generate({recipe.target: build(recipe) for recipe in recipes}, prefix)
    return emit.to_object(module.text(), module.target)


def render_model(
    codes: Sequence[TargetCode], file: WeightsFile, fixed: Sequence[str], labels: OutputLabels, form: str, prefix: str
) -> bytes:
    """The object or the header of a model that is built already."""
    check_prefix(prefix)
    if form == "header":
        return model_header(codes, file, fixed, labels, prefix).encode()
    module = model.generate(codes, file, prefix)
    return emit.to_object(module.text(), module.target)


def check_prefix(prefix: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", prefix):
        raise Unsupported(("prefix",), "must be a letter followed by at most 63 letters, digits and underscores")
