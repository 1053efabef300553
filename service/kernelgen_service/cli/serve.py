"""Run the HTTP service. Each flag defaults to its environment variable: --cache-dir to KERNELGEN_CACHE_DIR.
Give secrets that way, since other users can read a command line."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from pydantic import ByteSize, ValidationError

from ..settings import Settings
from .inputs import UsageError


def _flag(name: object) -> str:
    return f"--{name}".replace("_", "-")


def configure(parser: ArgumentParser) -> None:
    for name, field in Settings.model_fields.items():
        default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
        shown = f" (default: {default})" if default and not field.default_factory else ""
        kind: dict[str, Any] = {"action": "store_true"} if field.annotation is bool else {}
        parser.add_argument(_flag(name), default=SUPPRESS, help=f"{field.description}{shown}", **kind)


def settings_of(**flags: Any) -> Settings:
    try:
        return Settings(**flags)
    except ValidationError as error:
        causes = [
            "".join(f"{_flag(name)}: " for name in problem["loc"][:1]) + problem["msg"].removeprefix("Value error, ")
            for problem in error.errors()
        ]
        raise UsageError("; ".join(causes)) from None


def main(options: Namespace) -> None:
    settings = settings_of(**vars(options))
    from ..server import serve

    try:
        serve(settings)
    except ValueError as error:
        raise UsageError(error) from None
