"""Samples as people pass them: feeds, or files that hold one each."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.dialogue import ModelInputs

Sample = dict[str, Array]


@contextmanager
def naming(index: int) -> Iterator[None]:
    """Says which sample an error is about."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"samples[{index}]: {error}") from None


def read_samples(given: Any) -> list[Mapping[str, Any]]:
    """Read a feed, the path of an .npz file whose arrays have the inputs' names, or any number of either."""
    if isinstance(given, Mapping | str | os.PathLike):
        given = [given]
    if not isinstance(given, Iterable) or isinstance(given, np.ndarray | bytes):
        raise ArgumentError(f"samples: expected a list of feeds, each a dict of names and arrays, got {_kind(given)}")
    samples = []
    for index, sample in enumerate(given):
        with naming(index):
            if isinstance(sample, str | os.PathLike):
                sample = _from_file(sample)
            if not isinstance(sample, Mapping):
                raise ArgumentError(f"expected a dict of names and arrays, got {_kind(sample)}")
        samples.append(sample)
    if not samples:
        raise ArgumentError("samples: the list is empty, and `tolerance` needs at least one feed")
    return samples


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"


def _from_file(path: str | os.PathLike[str]) -> Mapping[str, Array]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return dict(arrays)
    except OSError as error:
        raise ArgumentError(f"{path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ArgumentError(f"{path} is not an .npz file of plain arrays, as numpy.savez writes: {error}") from None


def as_arrays(samples: Iterable[Mapping[str, Any]], inputs: ModelInputs) -> list[Sample]:
    """Check the samples' names and types, before anything is built."""
    checked = []
    for index, sample in enumerate(samples):
        with naming(index):
            inputs.check_names(sample, inputs.required)
            checked.append({name: inputs.array(name, sample) for name in sorted(sample)})
    return checked
