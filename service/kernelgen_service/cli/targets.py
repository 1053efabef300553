"""List the targets. Any of them can be built here; those marked can also run here."""

import json
from argparse import ArgumentParser, Namespace

from kernelgen.hardware.targets import TARGETS
from kernelgen_client import LoadError, host, host_targets


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="for scripts")


def main(options: Namespace) -> None:
    try:
        here, cpu = host_targets(), host.cpu_model()
    except LoadError:  # a system that can build kernels but not run them
        here, cpu = [], None
    if options.json:
        print(json.dumps({"targets": list(TARGETS), "host": here, "cpu": cpu}))
        return
    print(f"{'target':13}{'arch':9}{'here':6}features")
    for name, target in TARGETS.items():
        mark = "best" if here[:1] == [name] else "yes" if name in here else ""
        print(f"{name:13}{target.arch:9}{mark:6}{' '.join(target.features)}")
    print(f"\nThis CPU's model: {cpu or 'unknown'}")
