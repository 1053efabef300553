"""The embedded service's refusals are kept, so that a program does not start it each time only to be refused again."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from kernelgen_client.errors import ConfigError
from kernelgen_client.fetching.embedded import installed_compiler
from kernelgen_client.fetching.files import make_private, write_whole
from kernelgen_client.fetching.protocol import serialise, sha256

_FOLDER = "refused"  # in the cache folder
_MOST_KEPT = 1000
Result = TypeVar("Result")


def _circumstances() -> bytes:
    """A digest of what else decides a refusal: the compiler, and the service's limits."""
    limits = {
        name: value for name, value in os.environ.items() if name.startswith(("KERNELGEN_MAX_", "KERNELGEN_BUILD_"))
    }
    return sha256(serialise([installed_compiler(), limits])).encode()


def forget_refusals(cache_dir: str) -> None:
    with suppress(FileNotFoundError):
        for entry in os.scandir(os.path.join(cache_dir, _FOLDER)):
            os.unlink(entry)


def remembering_refusals(client: Any, question: object, ask: Callable[[], Result]) -> Result:
    """`question` is all that is asked, as JSON can hold it."""
    if getattr(client, "url", "") is not None:  # a service that is running already refuses quickly
        return ask()
    folder = os.path.join(client.cache_dir, _FOLDER)
    if os.path.isdir(folder):
        with suppress(OSError), open(os.path.join(folder, sha256(serialise(question))), "rb") as file:
            circumstances, _, reason = file.read().partition(b" ")
            if circumstances == _circumstances():
                raise ConfigError(reason.decode(errors="replace"))
    try:
        return ask()
    except ConfigError as error:
        with suppress(OSError):
            make_private(folder)
            if len(os.listdir(folder)) >= _MOST_KEPT:
                forget_refusals(client.cache_dir)
            entry = _circumstances() + b" " + str(error).encode(errors="replace")
            write_whole(os.path.join(folder, sha256(serialise(question))), entry)
        raise
