"""A model on the command line: an ONNX file or a graph config, with the arrays that were given for it."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen_client import Client
from kernelgen_client.calling.arguments import Array
from kernelgen_client.models import made_up
from kernelgen_client.models.tensors import as_feed, dtype_of
from kernelgen_client.onnx import InferenceSession

from . import npy
from .inputs import UsageError, parse_config
from .text import printable


class Model:
    """Nothing is built before `open`, so that a mistake in the command shows at once."""

    def __init__(self, source: Path | dict[str, Any], given: Sequence[tuple[str, str]] = ()) -> None:
        self.source, self.name = source, printable(source) if isinstance(source, Path) else "the graph"
        self._wanted_weights: dict[str, Any] = {}  # a file has its own
        if isinstance(source, Path):
            from kernelgen_client.onnx.translate import read_model

            read = read_model(source)
            self.config, self._tables = read.config, {name: x.shape for name, x in read.weights.items()}
        else:
            self.config = parse_config(source).canonical()
            self._wanted_weights = {x["name"]: {"dtype": "f32", **x} for x in self.config.get("weights", ())}
            self._tables = {name: x["shape"] for name, x in self._wanted_weights.items()}
        self.outputs: list[str] = list(dict.fromkeys(self.config["outputs"]))
        inputs = {x["name"]: {"dtype": "f32", **x} for x in self.config.get("inputs", ())}
        self._inputs = {name: x for name, x in inputs.items() if name not in self._tables}
        self.feeds: dict[str, Array] = {}
        self.weights: dict[str, Array] = {}
        for name, text in given:
            if not (declared := inputs.get(name) or self._wanted_weights.get(name)):
                known = printable(", ".join([*self._inputs, *self._wanted_weights])) or "none"
                raise UsageError(f"{name}: no such input; the model has {known}")
            if name in self.feeds or name in self.weights:
                raise UsageError(f"{name}: given twice")
            (self.feeds if name in inputs else self.weights)[name] = _read(declared, text)

    @property
    def free_sizes(self) -> list[str]:
        return [name for names in made_up.free_sizes(self._inputs).values() for name in names]

    def require_all(self) -> None:
        given = self.feeds | self.weights
        if missing := [name for name in (*self._inputs, *self._wanted_weights) if name not in given]:
            raise UsageError(f"give NAME=FILE for {printable(', '.join(missing))}")

    def make_up_weights(self) -> None:
        self.weights |= {
            name: made_up.weight(x) for name, x in self._wanted_weights.items() if name not in self.weights
        }

    def make_up_rest(self, sizes: Mapping[str, int]) -> None:
        self.feeds = made_up.feeds(self._inputs, self.feeds, sizes, self.config, self._tables)
        self.make_up_weights()

    def open(self, client: Client, target: str | None, sizes: Mapping[str, int] | None = None) -> InferenceSession:
        return InferenceSession(self.source, client=client, target=target, sizes=sizes, initializers=self.weights)


def _read(declared: Mapping[str, Any], text: str) -> Array:
    """A file, or else a JSON number or list. A number also serves for a shape such as [1] or [batch]."""
    name, dtype = declared["name"], dtype_of(declared["dtype"])
    if not os.path.exists(text):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise UsageError(f"{name}: {text!r} is neither a file, a number nor a list of numbers") from None
        array = as_feed(name, value, dtype)
        return array if np.ndim(value) else array.reshape([1] * len(declared["shape"] or ()))
    return as_feed(name, npy.read(name, text, dtype), dtype)
