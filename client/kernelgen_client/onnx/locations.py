"""Where a model's external data may lie. A model is untrusted, and must not be able to read other files."""

import os
from pathlib import Path

from kernelgen_client.errors import ConfigError

_HUB_MARKER = ".huggingface-shared-blobs"


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _folders(model: Path) -> list[Path]:
    """The model's folder, and the folder of the file that it links to.

    The Hugging Face cache may spread a model's files over two more: its repository's `blobs`, and a store that all
    repositories share. Links are not resolved in these paths, so a link cannot put another folder in their place.
    """
    own = _real(model.parent)
    folders = [own, _real(model).parent]
    for snapshots in own.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith(("models--", "datasets--", "spaces--")):
            folders.append(repository / "blobs")
            if os.path.isfile(repository.parent / "blobs" / _HUB_MARKER):
                folders.append(repository.parent / "blobs")
    return folders


def locate(model_path: str | None, location: str | bytes, what: str) -> Path:
    """The real path of the regular file at that location. `what` names the data in an error."""
    if (
        not isinstance(location, str)
        or "\0" in location
        or os.path.isabs(location)
        or ".." in Path(os.path.normpath(location)).parts
    ):
        raise ConfigError(f"{what} is at {location!r}, outside the model's folder")
    if not model_path:
        raise ConfigError(f"{what} is in {location!r}, so the model must be given by its path")
    model = Path(model_path)
    path = _real(model.parent / location)
    if not any(map(path.is_relative_to, _folders(model))):
        raise ConfigError(
            f"{what} is at {location!r}, which links to a place outside the model's folder; "
            "if that file is the model's, move it or make a hard link"
        )
    # `realpath` gives up at a loop of links, and may then leave later links in the path.
    if not os.path.isfile(model.parent / location) or not os.path.isfile(path):
        raise ConfigError(f"{what} is in {location!r}, and there is no such file beside the model")
    return path
