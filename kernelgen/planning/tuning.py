"""What a graph's schedule may say of each kernel in its plan."""

from collections.abc import Mapping
from typing import Any

from kernelgen import schedules
from kernelgen.config import Config
from kernelgen.config.errors import Unsupported
from kernelgen.config.steps import AttentionConfig, Fused
from kernelgen.hardware.targets import Target
from kernelgen.planning.linking import configs
from kernelgen.schedules.graph import UNFUSED, GraphSchedule, kernel_name

Plan = Mapping[str, Any]  # of the default schedule


def _running(plan: Plan) -> dict[str, Config]:
    """The kernels of a call, by their names. Those that only prepare weights are not worth tuning."""
    every = configs(plan)
    numbers = dict.fromkeys(step["kernel"] for step in plan["model"]["steps"]) if every else {}
    return {kernel_name(every[number]): every[number] for number in numbers}


def _offered(config: Config, target: Target) -> list[dict[str, Any]]:
    is_fused = isinstance(config, Fused) and len(config.formula.terms) > 1
    if isinstance(config, AttentionConfig):
        is_fused = config.key_rows is None and "s8" not in (config.keys.dtype, config.values.dtype)  # see the pass
    return [*map(schedules.decisions, schedules.candidates(config, target)), *[UNFUSED] * is_fused]


def candidates(plan: Plan, target: Target) -> dict[str, list[dict[str, Any]]]:
    """For each kernel, by its name: the default first."""
    return {name: _offered(config, target) for name, config in _running(plan).items()}


def check(schedule: GraphSchedule, plan: Plan, target: Target) -> None:
    known = _running(plan)
    for name, decisions in schedule.kernels.items():
        if name not in known:
            raise Unsupported(("schedule", "kernels"), f"this graph has no kernel {name[:40]!r}")
        if decisions not in _offered(known[name], target):
            raise Unsupported(("schedule", "kernels", name), "not one of this kernel's candidates for this target")


def unfused_nodes(schedule: GraphSchedule, plan: Plan) -> set[int]:
    """Those whose products the schedule wants on their own."""
    names = list(map(kernel_name, configs(plan)))
    steps = plan["model"]["steps"] if names else ()
    return {node for step in steps if schedule.kernels.get(names[step["kernel"]]) == UNFUSED for node in step["nodes"]}
