"""Arrays in .npy files, which have no names for bf16 and fp8, and hold them as raw bytes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array

from .inputs import UsageError
from .text import printable


def read(name: str, path: str, dtype: np.dtype[Any]) -> Array:
    """Raw bytes are taken to be of `dtype`. No other type is converted."""
    try:
        with open(path, "rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, TypeError, SyntaxError) as error:
        raise UsageError(f"{name}: {path} is not a readable .npy file: {error}") from None
    if array.dtype == _storable(np.empty(0, dtype)).dtype:
        array = array.view(dtype)
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def destination(text: str, outputs: Sequence[str]) -> tuple[str, Path]:
    """From [NAME=]FILE, where NAME defaults to the first output."""
    name, equals, path = text.partition("=")
    if not (equals and (name.isidentifier() or name in outputs)):
        name, path = outputs[0], text
    if name not in outputs:
        raise UsageError(f"{name}: no such output; the outputs are {printable(', '.join(outputs))}")
    if not Path(path).parent.is_dir():
        raise UsageError(f"{path}: its folder does not exist")
    return name, Path(path)


def write(name: str, path: Path, array: Array) -> None:
    with path.open("wb") as file:
        np.save(file, _storable(array))
    print(f"{path}: {printable(name)}, {array.dtype} {array.shape}")


def _storable(array: Array) -> Array:
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"V{array.itemsize}")
