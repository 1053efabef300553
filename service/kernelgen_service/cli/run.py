"""Run a kernel on .npy files: kernelgen run linear.json src=x.npy weights=w.npy -o y.npy"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array, Parameter

from .inputs import CONFIG_HELP, UsageError, add_running_options, client_of, pair, read_json


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("config", help=CONFIG_HELP)
    parser.add_argument(
        "inputs", type=pair, nargs="*", metavar="NAME=FILE", help="an argument; a number will do for shape ()"
    )
    parser.add_argument(
        "-o", "--output", action="append", required=True, metavar="[NAME=]FILE", help="repeatable; NAME defaults to dst"
    )
    add_running_options(parser, sizes=False)


def main(options: Namespace) -> None:
    kernel = client_of(options).kernel(read_json(options.config), options.target)
    parameters = {description["name"]: Parameter(description) for description in kernel.manifest["arguments"]}
    written = [name for name, parameter in parameters.items() if parameter.written]
    files = [_destination(text, written) for text in options.output]
    arguments = {}
    for name, value in options.inputs:
        if name not in parameters:
            raise UsageError(f"{name}: no such argument; the kernel has {', '.join(parameters)}")
        if name in arguments:
            raise UsageError(f"{name}: given twice")
        arguments[name] = _read(parameters[name], value)
    result = kernel(**arguments)
    results = dict(zip(written, result if isinstance(result, tuple) else [result], strict=True))
    for name, path in files:
        with path.open("wb") as file:
            np.save(file, _storable(results[name]))
        print(f"{path}: {name}, {results[name].dtype} {results[name].shape}")


def _destination(text: str, written: list[str]) -> tuple[str, Path]:
    name, equals, path = text.partition("=")
    if not (equals and name.isidentifier()):
        name, path = written[0], text
    if name not in written:
        raise UsageError(f"{name}: no such output; the kernel has {', '.join(written)}")
    if not Path(path).parent.is_dir():
        raise UsageError(f"{path}: its folder does not exist")
    return name, Path(path)


def _read(parameter: Parameter, text: str) -> Any:
    if not parameter.shape and not Path(text).exists():
        try:
            return int(text) if parameter.dtype.kind in "iu" else float(text)
        except ValueError:
            raise UsageError(f"{parameter.name}: {text!r} is neither a file nor a {parameter.dtype} number") from None
    try:
        with open(text, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, TypeError, SyntaxError) as error:
        raise UsageError(f"{parameter.name}: {text} is not a readable .npy file: {error}") from None
    if array.dtype == _storable(np.empty(0, parameter.dtype)).dtype:
        array = array.view(parameter.dtype)
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return list(array) if parameter.is_list and array.ndim else array


def _storable(array: Array) -> Array:
    """.npy has no names for bf16 and fp8, so it holds them as raw bytes."""
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"V{array.itemsize}")
