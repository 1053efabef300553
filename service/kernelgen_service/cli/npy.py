"""Arrays in .npy files, which have no names for bf16 and fp8, and hold them as raw bytes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array

from .inputs import UsageError
from .outputs import check_output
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


def destinations(texts: Sequence[str], outputs: Sequence[str], source: str) -> list[tuple[str, Path]]:
    """Parse each [NAME=]FILE, where NAME defaults to the first output."""
    files = [_destination(text, outputs) for text in texts]
    taken: dict[str, str] = {}
    for name, path in files:
        check_output(path, [source])
        other = taken.setdefault(os.path.realpath(path), name)
        if other != name and not path.is_char_device():
            raise UsageError(f"{path} cannot hold both {printable(other)} and {printable(name)}")
    return files


def _destination(text: str, outputs: Sequence[str]) -> tuple[str, Path]:
    name, equals, path = text.partition("=")
    if not (equals and (name.isidentifier() or name in outputs)):
        name, path = outputs[0], text
    if name not in outputs:
        raise UsageError(f"{name}: no such output; the outputs are {printable(', '.join(outputs))}")
    return name, Path(path)


def as_array(result: Any) -> Array:
    """A model's output as an array of a plain type. Maps become rows, with their keys in rising order."""
    if isinstance(result, list):
        return np.array([list(row.values()) for row in result], np.float32)
    array = np.asarray(result)
    return array.astype(str) if array.dtype == object else array


def write(name: str, path: Path, result: Any) -> None:
    array = as_array(result)
    with path.open("wb") as file:
        np.save(file, _storable(array))
    keys = f", for the labels {printable(list(result[0]))}" if isinstance(result, list) and result else ""
    print(f"{path}: {printable(name)}, {array.dtype} {array.shape}{keys}")


def _storable(array: Array) -> Array:
    return array if array.dtype.type.__module__ == "numpy" else array.view(f"V{array.itemsize}")
