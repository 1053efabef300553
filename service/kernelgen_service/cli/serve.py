"""Run the HTTP service. Each flag defaults to its environment variable: --cache-dir to KERNELGEN_CACHE_DIR.
Give secrets that way, since other users can read a command line."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from pydantic import ByteSize

from ..settings import Settings, flag_of, read_settings
from .inputs import UsageError


def configure(parser: ArgumentParser) -> None:
    for name, field in Settings.model_fields.items():
        default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
        shown = f" (default: {default})" if default and not field.default_factory else ""
        kind: dict[str, Any] = {"action": "store_true"} if field.annotation is bool else {}
        parser.add_argument(flag_of(name), default=SUPPRESS, help=f"{field.description}{shown}", **kind)


def main(options: Namespace) -> None:
    try:
        settings = read_settings(vars(options))
        from ..server import serve

        serve(settings)
    except ValueError as error:
        raise UsageError(error) from None
