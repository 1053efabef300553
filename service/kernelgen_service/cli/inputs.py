"""What several subcommands read: configs, NAME=VALUE pairs, and the client's options."""

import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelgen_client import Client, ConfigError, set_num_threads
from kernelgen_client.fetching.protocol import parse_json
from kernelgen_client.fetching.transport import place_of

if TYPE_CHECKING:
    from kernelgen.config import Config

CONFIG_HELP = "a JSON file, JSON text, or - for standard input"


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


def read_configs(sources: list[str]) -> list[Any]:
    """Each source holds a config or a list of them. All are checked before any work starts."""
    configs = []
    for source in sources:
        value = read_json(source)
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
    """A config's op and sizes, for a line of a table."""
    shown = ("batch", "m", "n", "k", "shape", "out_channels", "groups", "cell", "steps", "input", "hidden")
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


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise ArgumentTypeError(f"{text!r} is not a positive number of seconds")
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
            "--size", type=size, action="append", default=[], metavar="NAME=N", help="a size that is null in the config"
        )
    add_service_options(parser)


def client_of(options: Namespace) -> Client:
    if threads := getattr(options, "threads", None):
        set_num_threads(threads)
    return Client(options.url, cache_dir=options.cache_dir, public_key=options.public_key, token=options.token)
