"""List the targets. Any of them can be built here; those marked can also run here."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from kernelgen.hardware.targets import TARGETS
from kernelgen_client import LoadError, host, host_targets


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="for scripts")


def main(options: Namespace) -> None:
    here: list[str] = []
    cpu = None
    with suppress(LoadError):  # a system may build kernels but not run them
        here = host_targets()
        cpu = host.cpu_model()
    if options.json:
        print(json.dumps({"targets": list(TARGETS), "host": here, "cpu": cpu}))
        return
    print(f"{'target':13}{'arch':9}{'here':6}features")
    marks = dict.fromkeys(here, "yes") | dict.fromkeys(here[:1], "best")
    for name, target in TARGETS.items():
        print(f"{name:13}{target.arch:9}{marks.get(name, ''):6}{' '.join(target.features)}")
    print(f"\nThis CPU's model: {cpu or 'unknown'}")
