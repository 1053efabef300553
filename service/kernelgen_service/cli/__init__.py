"""The `kernelgen` command. Each subcommand is a module with `configure(parser)` and `main(options)`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from kernelgen.config.errors import Unsupported
from kernelgen_client import KernelgenError, __version__

from .inputs import UsageError
from .text import printable

COMMANDS = {
    "serve": "run the HTTP service",
    "targets": "list the targets, and which of them this host runs",
    "build": "write a kernel as an object, header, assembly, IR or artifact, or a model as an artifact",
    "run": "run a kernel or a model on .npy files",
    "bench": "check a kernel or a model, then time it beside NumPy or other runtimes",
    "explain": "time each step of a model, beside this machine's limits",
    "tune": "time a kernel's candidate schedules here, and report the winner to the service",
    "bundle": "build configs and models for several targets into one signed file",
    "compile": "write a model's code and packed weights as one signed .kgm file",
    "verify": "check a .kgm file's checksums and signatures",
    "cache": "show or clear the caches",
    "key": "print the public half of the signing key",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    name = arguments[0] if arguments else None
    if name not in COMMANDS:
        overview = _overview()
        overview.parse_args(arguments)  # exits with the help, the version or the mistake
        overview.print_help()
        return 2
    command = import_module(f"{__name__}.{name}")  # only this one, as some load LLVM or FastAPI
    parser = argparse.ArgumentParser(f"kernelgen {name}", description=command.__doc__)
    command.configure(parser)
    try:
        command.main(parser.parse_intermixed_args(arguments[1:]))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, KernelgenError, Unsupported, OSError, MemoryError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        lines = f"kernelgen {name}: {cause}".split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("kernelgen", description="Small, fast machine-learning kernels.")
    parser.add_argument("--version", action="version", version=f"kernelgen {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
