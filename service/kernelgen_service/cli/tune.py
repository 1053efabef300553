"""Time the candidate schedules of each kernel or model on this CPU, and report the winner, which the service then
gives to every client on this CPU model."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from kernelgen_client import Client

from .inputs import (
    MODEL_HELP,
    UsageError,
    add_running_options,
    add_settings_options,
    client_of,
    describe,
    is_model,
    pair,
    parse_config,
    read_configs,
    refuse_model_flags,
    seconds,
    settings_of,
)
from .model import GivenModel
from .text import printable, table

KERNEL_SECONDS = 10
MODEL_SECONDS = 60


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", help=f"{MODEL_HELP}; each a config or a list of them")
    parser.add_argument(
        "--budget",
        type=seconds,
        metavar="SECONDS",
        help=f"for each config (default: {KERNEL_SECONDS}, and {MODEL_SECONDS} for a model)",
    )
    parser.add_argument("--dry-run", action="store_true", help="only print the winner")
    group = parser.add_argument_group("for a model", "Tuning holds for sessions and files with the same options.")
    group.add_argument(
        "--input", type=pair, action="append", default=[], metavar="NAME=FILE", help="the others are made up"
    )
    add_settings_options(group, "--fix")
    add_running_options(parser, sizes=True)


def main(options: Namespace) -> None:
    configs = read_configs(options.configs)
    jobs = [GivenModel(config, options.input) if is_model(config) else config for config in configs]
    if not any(isinstance(job, GivenModel) for job in jobs):
        refuse_model_flags(options, "--fix")
    free = [job.free_sizes if isinstance(job, GivenModel) else parse_config(job).free_sizes for job in jobs]
    sizes: dict[str, list[int]] = {}
    for name, value in options.size:
        if not any(name in names for names in free):
            known = printable(", ".join(dict.fromkeys(x for names in free for x in names if "[" not in x))) or "none"
            raise UsageError(f"--size {name}: no config has that runtime size; they have {known}")
        sizes.setdefault(name, []).append(value)
    client = client_of(options)
    for job, names in zip(jobs, free, strict=True):
        own = {name: values for name, values in sizes.items() if name in names}
        if isinstance(job, GivenModel):
            _tune_model(client, job, own, options)
        else:
            _tune_kernel(client, job, own, options)


def _tune_kernel(client: Client, config: Any, sizes: Mapping[str, Sequence[int]], options: Namespace) -> None:
    budget = options.budget or KERNEL_SECONDS
    tuning = client.tune(
        config, options.target, sizes=sizes, budget=budget, report=not options.dry_run, progress=sys.stderr.isatty()
    )
    verdict = f"{tuning.speedup:.2f}x the default" if tuning.improved else "the default stays"
    print(f"{describe(config)} for {tuning.target} on {tuning.cpu}: {verdict}")
    print(f"  tried {tuning.tried} of {tuning.candidates} candidates")
    _print_schedules(tuning.schedule, tuning.rejected)


def _tune_model(client: Client, model: GivenModel, sizes: Mapping[str, Sequence[int]], options: Namespace) -> None:
    settings = settings_of(options)
    if settings.tolerance is not None:
        model.require_weights()
        choice = model.open(client, options.target, **asdict(settings)).choice
        assert choice
        settings = settings.with_choice(choice)
    model.make_up_weights()
    tuning = client.tune_model(
        model.source,
        options.target,
        sizes=sizes,
        feeds=model.feeds,
        session=asdict(settings) | {"initializers": model.weights},
        budget=options.budget or MODEL_SECONDS,
        report=not options.dry_run,
        progress=sys.stderr.isatty(),
    )
    verdict = f"{tuning.speedup:.2f}x the default" if tuning.improved else "the default stays"
    print(f"{model.name} for {tuning.target} on {tuning.cpu}: {verdict}")
    for shapes, speedup in zip(tuning.shapes, tuning.speedups, strict=True):
        print(f"  {speedup:.2f}x at", printable(", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())))
    print(f"  tried {tuning.tried} of {tuning.candidates} candidates")
    rows = [
        [x.name, x.kind, str(x.steps), f"{x.share:.1%}", f"{x.speedup:.2f}x", _changes(x.default, x.schedule)]
        for x in tuning.kernels
    ]
    if rows:
        lines = table([["kernel", "kind", "steps", "share", "speedup", "change"], *rows], "<<>>><").split("\n")
        print(*(f"  {line}" for line in lines), sep="\n")
    _print_schedules(tuning.schedule, tuning.rejected)


def _changes(default: Mapping[str, Any], schedule: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={json.dumps(x)}" for name, x in schedule.items() if default.get(name) != x)


def _print_schedules(winner: Mapping[str, Any], rejected: Sequence[tuple[Mapping[str, Any], str]]) -> None:
    print(f"  schedule {json.dumps(winner)}")
    for schedule, cause in rejected:
        print(f"  rejected {json.dumps(schedule)}: {cause}")
