"""The package's version."""

from importlib import metadata


def version() -> str:
    """The installed version, or "unknown" for a source tree that is only on the import path."""
    try:
        return metadata.version("kernelgen")
    except metadata.PackageNotFoundError:
        return "unknown"
