"""The package's version."""

from importlib import metadata


def version() -> str:
    """A source tree that was put on the import path has no metadata."""
    try:
        return metadata.version("kernelgen")
    except metadata.PackageNotFoundError:
        return "unknown"
