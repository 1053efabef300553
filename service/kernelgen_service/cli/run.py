"""Run a kernel or a model on .npy files: kernelgen run linear.json src=x.npy weights=w.npy -o y.npy"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from kernelgen_client.calling.arguments import Parameter
from kernelgen_client.kgm.layout import is_compiled

from . import npy
from .inputs import (
    MODEL_HELP,
    UsageError,
    add_arithmetic_options,
    add_running_options,
    arithmetic_of,
    client_of,
    is_model,
    pair,
    read_source,
    refuse_model_flags,
)
from .model import GivenModel


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("config", help=f"a .kgm file, {MODEL_HELP}")
    parser.add_argument(
        "inputs", type=pair, nargs="*", metavar="NAME=FILE", help="an argument; a number will do for shape ()"
    )
    parser.add_argument(
        "-o",
        "--output",
        action="append",
        required=True,
        metavar="[NAME=]FILE",
        help="repeatable; NAME defaults to the first output",
    )
    add_arithmetic_options(parser.add_argument_group("for a model"))
    add_running_options(parser, sizes=False)


def main(options: Namespace) -> None:
    source = Path(options.config) if is_compiled(options.config) else read_source(options.config)
    if is_model(source):
        _run_model(source, options)
    else:
        refuse_model_flags(options)
        _run_kernel(source, options)


def _run_model(source: Any, options: Namespace) -> None:
    model = GivenModel(source, options.inputs)
    files = npy.destinations(options.output, model.outputs, options.config)
    model.require_all()
    session = model.open(client_of(options), options.target, **arithmetic_of(options))
    results = session.run([name for name, _ in files], model.feeds)
    for (name, path), result in zip(files, results, strict=True):
        npy.write(name, path, result)


def _run_kernel(config: Any, options: Namespace) -> None:
    kernel = client_of(options).kernel(config, options.target)
    parameters = {description["name"]: Parameter(description) for description in kernel.manifest["arguments"]}
    written = [name for name, parameter in parameters.items() if parameter.written]
    files = npy.destinations(options.output, written, options.config)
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
        npy.write(name, path, results[name])


def _read(parameter: Parameter, text: str) -> Any:
    if not parameter.shape and not Path(text).exists():
        try:
            return int(text) if parameter.dtype.kind in "iu" else float(text)
        except ValueError:
            raise UsageError(f"{parameter.name}: {text!r} is neither a file nor a {parameter.dtype} number") from None
    array = npy.read(parameter.name, text, parameter.dtype)
    return list(array) if parameter.is_list and array.ndim else array
