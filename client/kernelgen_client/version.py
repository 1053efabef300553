"""The version of both packages, and which clients and services work together."""

import re

__version__ = "0.2.0"
VERSION_HEADER = "Kernelgen-Version"  # in each of the client's requests, and each of the service's responses


def mismatch(client: str | None, service: str | None) -> str | None:
    """Why these versions cannot work together, or None if their first two numbers agree."""
    ours, theirs = _series(client), _series(service)
    if ours == theirs:
        return None
    older = "client" if ours < theirs else "service"
    return (
        f"the client is kernelgen {ours[0]}.{ours[1]} and the service is {theirs[0]}.{theirs[1]}; upgrade the {older}"
    )


def _series(version: str | None) -> tuple[int, int]:
    """The major and the minor number. Version 0.1 sent no header."""
    found = re.match(r"([0-9]{1,9})\.([0-9]{1,9})", version or "")
    return (int(found[1]), int(found[2])) if found else (0, 1)
