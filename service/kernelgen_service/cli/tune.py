"""Time each config's candidate schedules on this CPU, and report the winner, which the service then gives to every
client on this CPU model."""

import json
from argparse import ArgumentParser, Namespace

from .inputs import (
    CONFIG_HELP,
    UsageError,
    add_running_options,
    client_of,
    describe,
    is_model,
    parse_config,
    read_configs,
    seconds,
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", help=f"{CONFIG_HELP}; each a config or a list of them")
    parser.add_argument("--budget", type=seconds, default=10, metavar="SECONDS", help="for each config (default: 10)")
    parser.add_argument("--dry-run", action="store_true", help="only print the winner")
    add_running_options(parser, sizes=True)


def main(options: Namespace) -> None:
    configs = read_configs(options.configs)
    if any(map(is_model, configs)):
        raise UsageError("a model or a graph cannot be tuned: its kernels always have their default schedules")
    free = [parse_config(config).free_sizes for config in configs]
    sizes: dict[str, list[int]] = {}
    for name, value in options.size:
        if not any(name in names for names in free):
            raise UsageError(f"--size {name}: no config has that runtime size")
        sizes.setdefault(name, []).append(value)
    client = client_of(options)
    for config, names in zip(configs, free, strict=True):
        own = {name: values for name, values in sizes.items() if name in names}
        tuning = client.tune(config, options.target, sizes=own, budget=options.budget, report=not options.dry_run)
        verdict = f"{tuning.speedup:.2f}x the default" if tuning.improved else "the default stays"
        print(f"{describe(config)} for {tuning.target} on {tuning.cpu}: {verdict}")
        print(f"  tried {tuning.tried} of {tuning.candidates} candidates")
        print(f"  schedule {json.dumps(tuning.schedule)}")
        for schedule, cause in tuning.rejected:
            print(f"  rejected {json.dumps(schedule)}: {cause}")
