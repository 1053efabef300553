"""A model on the command line: an ONNX or .kgm file or a graph config, with the arrays that were given for it."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen_client import Client
from kernelgen_client.calling.arguments import Array
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.kgm.index import Index
from kernelgen_client.kgm.layout import Reader, is_compiled
from kernelgen_client.models import made_up
from kernelgen_client.models.dialogue import Ask, Dialogue, NeedsSample
from kernelgen_client.models.source import Source
from kernelgen_client.models.tensors import as_feed, dtype_of
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.onnx.sources import BuildOptions, source_of
from kernelgen_client.tolerance.choice import PrecisionChoice

from . import npy
from .inputs import UsageError, parse_config
from .text import printable


class GivenModel:
    """Nothing is built before `open`, so that a mistake in the command shows at once."""

    def __init__(self, source: Path | dict[str, Any], given: Sequence[tuple[str, str]] = ()) -> None:
        self.source = source
        self.name = printable(source) if isinstance(source, Path) else "the graph"
        self._wanted_weights: dict[str, Any] = {}  # a file has its own
        if isinstance(source, Path) and is_compiled(source):
            index = Index.decode(Reader(source))
            self.config: dict[str, Any] = {"inputs": list(index.inputs.declared.values()), "outputs": index.outputs}
            self._tables: dict[str, Any] = dict.fromkeys(index.inputs.declared.keys() - index.inputs.required)
        elif isinstance(source, Path):
            from kernelgen_client.onnx.translate import read_model

            read = read_model(source)
            self.config = read.config
            self._tables = {name: x.shape for name, x in read.weights.items()}
        else:
            self.config = parse_config(source).canonical()
            self._wanted_weights = {x["name"]: {"dtype": "f32", **x} for x in self.config.get("weights", ())}
            self._tables = {name: x["shape"] for name, x in self._wanted_weights.items()}
        self.outputs: list[str] = list(dict.fromkeys(self.config["outputs"]))
        inputs = {x["name"]: {"dtype": "f32", **x} for x in self.config.get("inputs", ())}
        self._inputs = {name: x for name, x in inputs.items() if name not in self._tables}
        self.feeds: dict[str, Array] = {}
        self.weights: dict[str, Array] = {}
        self._made_up: set[str] = set()
        for name, text in given:
            if not (declared := inputs.get(name) or self._wanted_weights.get(name)):
                known = printable(", ".join([*self._inputs, *self._wanted_weights])) or "none"
                raise UsageError(f"{name}: no such input; the model has {known}")
            if name in self.feeds or name in self.weights:
                raise UsageError(f"{name}: given twice")
            arrays = self.feeds if name in inputs else self.weights
            arrays[name] = _read(declared, text)

    @property
    def free_sizes(self) -> list[str]:
        return [name for names in made_up.free_sizes(self._inputs).values() for name in names]

    def require_all(self) -> None:
        given = self.feeds | self.weights
        if missing := [name for name in (*self._inputs, *self._wanted_weights) if name not in given]:
            raise UsageError(f"give NAME=FILE for {printable(', '.join(missing))}")

    def require_weights(self) -> None:
        if missing := [name for name in self._wanted_weights if name not in self.weights]:
            raise UsageError(f"give --input NAME=FILE for the weights {printable(', '.join(missing))}")

    def make_up_weights(self) -> None:
        missing = {name: x for name, x in self._wanted_weights.items() if name not in self.weights}
        self._made_up |= missing.keys()
        self.weights |= {name: made_up.weight(x) for name, x in missing.items()}

    def make_up_rest(self, sizes: Mapping[str, int]) -> None:
        self.feeds = made_up.feeds(self._inputs, self.feeds, sizes, self.config, self._tables)
        self.make_up_weights()

    def prepared(self, ask: Ask, settings: BuildOptions, client: Client, targets: Sequence[str]) -> Source:
        """Prepare for building code alone. Weights that were not given are made up, and must not decide the code.

        For a tolerance, `client` builds and runs the model.
        """
        if settings.tolerance is not None:
            self.require_weights()
        self.make_up_weights()
        source = settings.applied_to(source_of(self.source, ask, self.weights), client, targets)
        report_choice(source.choice)
        return source

    def artifact(self, source: Source, ask: Ask) -> Artifact:
        """Build the code for the given inputs. `ask` gets every config that a session of the model would send."""
        with self.explained():
            artifact = list(Dialogue(source, ask).artifacts([self.feeds] if self.feeds else []).values())[-1]
        if sent := [x["name"] for x in artifact.manifest["config"].get("constants", ()) if x["name"] in self._made_up]:
            raise UsageError(
                f"the code depends on these weights: give --input NAME=FILE for {printable(', '.join(sent))}"
            )
        return artifact

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Say in the command line's terms that a sample is needed."""
        try:
            yield
        except NeedsSample as error:
            raise UsageError(
                f"the code of {self.name} depends on the rank or the value of an input: "
                f"give --input NAME=FILE for {printable(', '.join(error.names))}"
            ) from None

    def open(self, client: Client, target: str | None, **options: Any) -> InferenceSession:
        session = InferenceSession(self.source, client=client, target=target, initializers=self.weights, **options)
        if options.get("samples"):
            report_choice(session.choice)
        return session


def report_choice(choice: PrecisionChoice | None) -> None:
    """Standard output may be taken by a file's contents, or by JSON."""
    if choice:
        mix = f" --mix '{json.dumps(choice.mix, separators=(',', ':'))}'" if choice.mix else ""
        print(f"{choice}\nthe same code, with no search: --precision {choice.precision}{mix}", file=sys.stderr)


def _read(declared: Mapping[str, Any], text: str) -> Array:
    """Read a file, or else a JSON number or list. A number also serves for a shape such as [1] or [batch]."""
    name = declared["name"]
    dtype = dtype_of(declared["dtype"])
    if not os.path.exists(text):
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise UsageError(f"{name}: {text!r} is neither a file, a number nor a list of numbers") from None
        array = as_feed(name, value, dtype)
        return array if np.ndim(value) else array.reshape([1] * len(declared["shape"] or ()))
    return as_feed(name, npy.read(name, text, dtype), dtype)
