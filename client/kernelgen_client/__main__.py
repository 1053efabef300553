"""Runs a Python program as `python` would, and gives it kernelgen's sessions in place of ONNX Runtime's."""

import json
import os
import re
import sys
from argparse import ArgumentParser, BooleanOptionalAction

from kernelgen_client import system
from kernelgen_client.errors import KernelgenError
from kernelgen_client.onnx.switching.defaults import OF_FILES, TEXT_OPTIONS, checked_defaults, truth, variable_of
from kernelgen_client.onnx.switching.installing import hand_down

_USAGE = "python -m kernelgen_client [options] (script.py | -m module | -c code) [arguments]"
_FLAGS = {f"--{name.replace('_', '-')}": name for name in TEXT_OPTIONS}


def _parser() -> ArgumentParser:
    epilog = "Each option can also be a variable: --precision is KERNELGEN_PRECISION."
    parser = ArgumentParser("python -m kernelgen_client", _USAGE, __doc__, epilog, allow_abbrev=False)
    for flag, name in _FLAGS.items():
        if TEXT_OPTIONS[name].read is truth:
            parser.add_argument(flag, action=BooleanOptionalAction, help=TEXT_OPTIONS[name].meaning)
        else:
            parser.add_argument(flag, help=TEXT_OPTIONS[name].meaning)
    return parser


def _count_own(arguments: list[str]) -> int:
    """How many of the arguments are our options. Python gets the rest as they are."""
    count = 0
    while count < len(arguments) and re.match(r"--\w|-h$", arguments[count]):
        name = _FLAGS.get(arguments[count])
        count += 2 if name and TEXT_OPTIONS[name].read is not truth else 1
    return count


def _interpreter_flags() -> list[str]:
    """Those that stood before `-m kernelgen_client`, which may have been written as `-um kernelgen_client`."""
    *flags, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if not last.startswith("-"):
        last = flags.pop() + last
    joined = last.removesuffix("mkernelgen_client")
    return flags if joined == "-" else [*flags, joined]


def main() -> None:
    parser = _parser()
    count = _count_own(sys.argv[1:])
    options = parser.parse_args(sys.argv[1 : 1 + count])
    command = sys.argv[1 + count :]
    if not command:
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site or re.fullmatch("-[bBdOPqsuv]*[EIS].*", command[0]):
        parser.error("-E, -I and -S would keep the program from being switched; call install() in it instead")
    for name, value in vars(options).items():
        if value is not None:
            os.environ[variable_of(name)] = str(value)  # so that they also hold if the program calls `install` itself
    try:
        defaults = checked_defaults({})
    except KernelgenError as error:
        parser.error(str(error))
    for name in defaults.keys() & OF_FILES:
        os.environ[variable_of(name)] = json.dumps(defaults[name])
    hand_down({})
    # A new interpreter, since this one has imported NumPy, which would miss the variables that the program sets.
    system.replace_process([sys.executable, *_interpreter_flags(), *command])


if __name__ == "__main__":
    main()
