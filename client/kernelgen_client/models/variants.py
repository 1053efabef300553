"""The programs of one model. Most have one, which is built at once.

Another is built when a call first needs it: for an input whose rank is not declared or whose value decides a rank or
an axis, for a weight that is fed, and for sizes that differ although they have one name.
"""

import math
import os
import threading
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.client import Client
from kernelgen_client.errors import ArgumentError, ConfigError, ServiceError, TrustError
from kernelgen_client.models.program import Program, SizesDiffer, Timing
from kernelgen_client.models.source import TRAVELLING_ELEMENTS, Source, Weight
from kernelgen_client.models.tensors import as_feed, dtype_of

MOST_PROGRAMS = 8  # each has its own copy of the weights
Apart = tuple[str, ...]  # the names that stand for several sizes in a call


class Variants:
    def __init__(self, source: Source, client: Client, target: str | None, threads: int | None) -> None:
        self._source, self._client, self._target, self._threads = source, client, target, threads
        self.inputs = {x["name"]: x for x in source.config["inputs"]}
        self.required = self.inputs.keys() - source.weights.keys()
        self._deciding = {name for name in self.required if self.inputs[name]["shape"] is None}  # by their rank
        self._known: set[str] = set()  # the weights and inputs whose values the service has asked for
        self.programs: dict[Hashable, Program] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held
        if source.problems:
            self._refuse()
        if not self._deciding:
            self._build({})

    def _refuse(self) -> None:
        """With the nodes that the service would refuse, so that everything is named at once."""
        source, weights = self._source, self._source.weights.items()
        typed = [{"name": name, "dtype": x.dtype, "shape": x.shape} for name, x in weights]
        problems = list(source.problems)
        try:
            self._client.graph(source.config | {"inputs": self._inputs({}), "weights": typed}, self._target)
        except ConfigError as error:
            problems.append(str(error))
        raise ConfigError(f"the model is not supported: {'; '.join(problems)}")

    def run(self, feeds: Mapping[str, Any], timings: list[Timing] | None = None) -> list[Array]:
        if feeds.keys() != self.required:
            self._check_names(feeds)
        return self._run(feeds, timings, ())

    def _run(self, feeds: Mapping[str, Any], timings: list[Timing] | None, apart: Apart) -> list[Array]:
        """A program for sizes that differ is kept only once it has run, since most such feeds are mistakes."""
        is_new = bool(apart) and self._key(feeds, apart) not in self.programs
        try:
            return self.program(feeds, apart).run(feeds, timings)
        except SizesDiffer as error:
            if error.name in self._source.config.get("sizes", ()):
                raise
            try:
                return self._run(feeds, timings, (*apart, error.name))
            except (ServiceError, TrustError) as cause:
                raise error from cause
        except ArgumentError:
            if is_new:
                self.programs = {key: x for key, x in self.programs.items() if key != self._key(feeds, apart)}
            raise

    def _check_names(self, feeds: Mapping[str, Any]) -> None:
        unknown, absent = feeds.keys() - self.inputs.keys(), self.required - feeds.keys()
        for fault, names in (("the model has no input", unknown), ("the feed lacks", absent)):
            if names:
                listed, inputs = ", ".join(sorted(map(repr, names))), ", ".join(map(repr, self.inputs))
                raise ArgumentError(f"{fault} {listed}; the inputs are {inputs or 'none'}")

    def _key(self, feeds: Mapping[str, Any], apart: Apart) -> Hashable:
        key: list[Any] = [] if len(feeds) <= len(self.required) else sorted(feeds.keys() - self.required)
        for name in sorted(self._deciding & feeds.keys()):
            array = self._array(name, feeds)
            key.append((array.shape, array.tobytes()) if name in self._known else array.ndim)
        return apart, *key

    def _array(self, name: str, feeds: Mapping[str, Any]) -> Array:
        return as_feed(name, feeds[name], dtype_of(self.inputs[name]["dtype"]))

    def program(self, feeds: Mapping[str, Any], apart: Apart = ()) -> Program:
        if not (program := self.programs.get(self._key(feeds, apart))):
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                try:
                    program = self.programs.get(self._key(feeds, apart)) or self._build(feeds, apart)
                except ConfigError as error:
                    if not self.programs and any(x["shape"] is None for x in self.inputs.values()):
                        raise  # the service had not seen the model before
                    raise ArgumentError(f"the model cannot run on these inputs: {error}") from None
        assert program
        return program

    def _inputs(self, feeds: Mapping[str, Any], apart: Apart = ()) -> list[dict[str, Any]]:
        def shape(given: Mapping[str, Any]) -> list[Any]:
            sizes = [None] * np.ndim(feeds.get(given["name"], 0)) if given["shape"] is None else given["shape"]
            return [None if size in apart else size for size in sizes]

        return [{**x, "shape": shape(x)} for name, x in self.inputs.items() if name in self.required or name in feeds]

    def _build(self, feeds: Mapping[str, Any], apart: Apart = ()) -> Program | None:
        """None if the model needs the value of an input, and there is no feed yet."""
        source = self._source
        while True:
            given = {name: self._constant(name, feeds) for name in sorted(self._known & feeds.keys())}
            artifact, runtime = self._client.graph(
                source.completed(self._inputs(feeds, apart), self._known, given), self._target
            )
            if not (needs := set(artifact.manifest.get("needs", ()))):
                break
            small = {name for name, x in source.weights.items() if math.prod(x.shape) <= TRAVELLING_ELEMENTS}
            if needs <= self._known or not needs <= small | self.inputs.keys():
                raise TrustError(f"the service asks for values that never leave the caller: {sorted(needs)[:5]}")
            self._known |= needs
            self._deciding = self._deciding | (needs & self.inputs.keys())
            if not needs & self.required <= feeds.keys():
                return None
        program = Program(artifact, runtime, lambda name, address: source.weights[name].write(address), self._threads)
        self.programs = dict([*self.programs.items(), (self._key(feeds, apart), program)][-MOST_PROGRAMS:])
        return program

    def _constant(self, name: str, feeds: Mapping[str, Any]) -> Weight:
        array, declared = self._array(name, feeds), self.inputs[name]["shape"]
        if array.size > TRAVELLING_ELEMENTS or not _fits(array.shape, declared):
            raise ArgumentError(f"input {name!r}: expected the shape {declared}, got {list(array.shape)}")
        return Weight.of(array, self.inputs[name]["dtype"])


def _fits(shape: tuple[int, ...], declared: list[Any] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        a == b for a, b in zip(shape, declared, strict=True) if isinstance(b, int)
    )
