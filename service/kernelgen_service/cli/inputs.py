"""Reads what several subcommands take: configs, NAME=VALUE pairs, and the client's options."""

import logging
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelgen_client import Client, ConfigError, set_num_threads
from kernelgen_client.fetching.protocol import NamedConfig, parse_json
from kernelgen_client.fetching.transport import place_of
from kernelgen_client.kgm.layout import is_compiled
from kernelgen_client.onnx.formats import HEAD, other_format
from kernelgen_client.onnx.sources import CACHE_TYPES, PADDINGS, PRECISIONS, BuildOptions

if TYPE_CHECKING:
    from kernelgen.config import Config

CONFIG_HELP = "a JSON file, JSON text, or - for standard input"
MODEL_HELP = f"an ONNX file, or a config: {CONFIG_HELP}"
_TOLERANCE_HELP = "choose the fastest mix of levels whose error on --samples is within this, such as 0.01"


class UsageError(Exception):
    """The command cannot go on; the message says why."""


def read_json(source: str) -> Any:
    if source == "-":
        name, text = "standard input", sys.stdin.buffer.read()
    elif source.lstrip().startswith(("{", "[")) and not os.path.exists(source):
        name, text = "config", os.fsencode(source)
    else:
        name, text = source, Path(source).read_bytes()
    try:
        return parse_json(text)
    except ValueError as error:
        raise ConfigError(f"{name}: not valid JSON: {error}") from None


def read_source(source: str) -> Any:
    """Return the path of an ONNX file, or else JSON. Such a file starts with its version: field 1, a number."""
    if is_compiled(source):
        raise UsageError(f"{source} is compiled already, and this command needs the ONNX file")
    if source.lower().endswith(".onnx"):
        return Path(source)
    if os.path.isfile(source):
        with open(source, "rb") as file:
            head = file.read(HEAD)
        if head.startswith(b"\x08"):
            return Path(source)
        if message := other_format(source, head, takes_json=True):
            raise ConfigError(message)
        config = read_json(source)
        return NamedConfig(config, os.path.basename(source)) if is_model(config) else config
    return read_json(source)


def is_model(source: Any) -> bool:
    return isinstance(source, Path) or (isinstance(source, dict) and str(source.get("op")).lower() == "graph")


def read_configs(sources: list[str]) -> list[Any]:
    """Each source is an ONNX file, a config or a list of configs. All configs are checked before any work starts."""
    configs = []
    for source in sources:
        value = read_source(source)
        if isinstance(value, Path):
            configs.append(value)
            continue
        for index, config in enumerate(value if isinstance(value, list) else [value]):
            try:
                parse_config(config)
            except ConfigError as error:
                place = f"{source[:60]}[{index}]" if isinstance(value, list) else source[:60]
                raise ConfigError(f"{place}: {error}") from None
            configs.append(config)
    if not configs:
        raise UsageError("the list of configs is empty")
    return configs


def parse_config(value: Any) -> "Config":
    from pydantic import ValidationError

    from kernelgen.config import parse

    try:
        return parse(value)
    except ValidationError as error:
        causes = [f"{place_of(['config', *problem['loc']])}: {problem['msg']}" for problem in error.errors()]
        raise ConfigError("; ".join(causes)) from None


def describe(config: dict[str, Any]) -> str:
    """Summarise a config's op and sizes, for a line of a table."""
    if config.get("op") == "graph":
        return f"graph nodes={len(config['nodes'])}"
    shown = ("extents", "batch", "m", "n", "k", "shape", "out_channels", "groups", "cell", "steps", "input", "hidden")
    sizes = [f"{name}={'*' if config[name] is None else config[name]}" for name in shown if name in config]
    return " ".join([str(config.get("op")), *sizes])


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals and value):
        raise ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip(), value


def size(text: str) -> tuple[str, int]:
    name, value = pair(text)
    if not value.strip().isdecimal():
        raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}")
    return name, int(value)


def _word_or_object(text: str | None) -> Any:
    """Read a JSON object, and leave any other text as it is."""
    return read_json(text) if text and text.lstrip().startswith("{") else text


def bounded_size(text: str) -> tuple[str, Any]:
    """Read a size as a number, or as JSON with its bounds and its typical value."""
    name, value = pair(text)
    try:
        return (name, parse_json(value)) if value.lstrip().startswith("{") else size(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{name}: not valid JSON: {error}") from None


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise ArgumentTypeError(f"{text!r} is not a number of at least 0")
    return float(text)


def add_service_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("the service", "Each defaults to its KERNELGEN_* environment variable.")
    group.add_argument("--url", help="default: an embedded service")
    group.add_argument("--token")
    group.add_argument("--public-key", metavar="KEY", help="accept only code that this key has signed")
    group.add_argument("--cache-dir", metavar="DIR")


def add_running_options(parser: ArgumentParser, *, sizes: bool) -> None:
    parser.add_argument("--target", help="default: the best that this host runs")
    parser.add_argument("--threads", type=positive, metavar="N", help="default: every CPU that the process may use")
    if sizes:
        parser.add_argument(
            "--size", type=size, action="append", default=[], metavar="NAME=N", help="a size that is left free"
        )
    add_service_options(parser)


def add_arithmetic_options(group: _ActionsContainer, tolerance_help: str = _TOLERANCE_HELP) -> None:
    """Add the options that trade a model's exactness for speed."""
    levels = "how far products may round: f32, about TF32, bf16, or 8 bits (default: highest)"
    group.add_argument("--precision", type=str.lower, choices=PRECISIONS, help=levels)
    group.add_argument("--mix", metavar="JSON", help="the nodes that have other levels, as in '{\"low\": [3, 7]}'")
    group.add_argument("--tolerance", type=tolerance, help=tolerance_help)
    samples = "typical inputs: each file holds one call's arrays, under the inputs' names"
    group.add_argument("--samples", nargs="+", action="extend", metavar="FILE.npz", help=samples)
    group.add_argument("--weights", metavar="TYPE", help="compress the linear layers: s8, u4 and so on, or JSON")
    padding = "with skip, positions that the attention mask hides are not computed, and are 0 (default: keep)"
    group.add_argument("--padding", type=str.lower, choices=PADDINGS, help=padding)
    cache = "the type of a decoder's KV cache (default: the model's own)"
    group.add_argument("--cache", type=str.lower, choices=CACHE_TYPES, help=cache)


def arithmetic_of(options: Namespace) -> dict[str, Any]:
    """The arguments of a session that those options give. Those that are not given are left out."""
    given = {name: getattr(options, name) for name in ("precision", "tolerance", "samples", "padding", "cache")}
    given |= {"weights": _word_or_object(options.weights), "mix": _word_or_object(options.mix)}
    return {name: value for name, value in given.items() if value is not None}


def add_settings_options(group: _ActionsContainer, sizes_flag: str) -> None:
    """Add the options that decide a model's code."""
    repeated: dict[str, Any] = {"action": "append", "default": []}
    bounds = 'repeatable: fix it, or give JSON such as \'length={"max": 512, "typical": 64}\''
    group.add_argument(sizes_flag, dest="fixed", type=bounded_size, metavar="NAME=N", help=bounds, **repeated)
    group.add_argument("--expose", metavar="TENSOR", help="repeatable: add it to the outputs", **repeated)
    group.add_argument("--no-winograd", action="store_true", help="keep convolutions to the direct algorithm")
    add_arithmetic_options(group)


def settings_of(options: Namespace) -> BuildOptions:
    shape = {"sizes": dict(options.fixed), "outputs": options.expose, "winograd": not options.no_winograd}
    return BuildOptions(**shape, **arithmetic_of(options))


def add_session_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("for a model", "The code is that of a session with the same options.")
    add_settings_options(group, "--size")
    group.add_argument(
        "--input", type=pair, action="append", default=[], metavar="NAME=FILE", help="where the code depends on one"
    )


def model_flags(options: Namespace, sizes_flag: str = "--size") -> list[str]:
    """Which of the options that only a model takes were given."""
    flags = {"fixed": sizes_flag, "input": "--input", "expose": "--expose", "no_winograd": "--no-winograd"}
    given = [flag for name, flag in flags.items() if getattr(options, name, None)]
    return given + [f"--{name}" for name in arithmetic_of(options)]


def refuse_model_flags(options: Namespace, sizes_flag: str = "--size") -> None:
    if flags := model_flags(options, sizes_flag):
        raise UsageError(f"{flags[0]} is for a model; a kernel's sizes, types and precision are in its config")


def client_of(options: Namespace) -> Client:
    logging.getLogger("kernelgen.tolerance").setLevel(logging.ERROR)  # the commands print the choice themselves
    if threads := getattr(options, "threads", None):
        set_num_threads(threads)
    return Client(options.url, cache_dir=options.cache_dir, public_key=options.public_key, token=options.token)
