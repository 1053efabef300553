"""What a model asks the service for. Nothing here runs code, so it serves any target.

Most models have one program. Another is needed for an input whose rank is not declared or whose value decides a rank or
an axis, for a weight that is fed, for sizes that differ although they have one name, and for each outcome of a
condition that decides a rank.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, ConfigError, TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.models.program import SizesDiffer, match_sizes
from kernelgen_client.models.source import TRAVELLING_ELEMENTS, Initializer, Source
from kernelgen_client.models.tensors import as_feed, dtype_of

Ask = Callable[[Mapping[str, Any]], Artifact]  # the answer to a config
Feeds = Mapping[str, Any]
Apart = tuple[str, ...]  # the names that stand for several sizes in a call
Cases = tuple[tuple[str, bool], ...]  # the outcomes of conditions that decide a rank, by the manifest's names for them
MOST_STORED_CASES = 16  # the programs that are built ahead for one sample


class Findings(NamedTuple):
    """How a call differs from what a model's first program takes for granted. Only running a program shows it."""

    apart: Apart = ()
    cases: Cases = ()

    def with_apart(self, name: str) -> "Findings":
        return self._replace(apart=(*self.apart, name))

    def with_case(self, name: str, outcome: bool) -> "Findings":
        return self._replace(cases=tuple(sorted([*self.cases, (name, outcome)])))


USUAL = Findings()
Built = tuple[Feeds, Findings, Artifact]


class Variant(NamedTuple):
    """All that a program depends on in a call."""

    apart: Apart = ()
    fed: tuple[str, ...] = ()  # the initializers that the call overrides
    ranks: tuple[tuple[str, int], ...] = ()
    values: tuple[tuple[str, tuple[int, ...], str], ...] = ()  # an input's name, shape, and bytes in hexadecimal
    cases: Cases = ()


PLAIN = Variant()


@dataclass
class ModelInputs:
    """A model's inputs, and which of them choose the program."""

    declared: Mapping[str, Mapping[str, Any]]
    required: frozenset[str]  # the others are initializers
    by_rank: frozenset[str]
    by_value: frozenset[str] = frozenset()

    def check_names(self, feeds: Feeds, needed: frozenset[str]) -> None:
        unknown, absent = feeds.keys() - self.declared.keys(), needed - feeds.keys()
        for fault, names in (("the model has no input", unknown), ("the feed lacks", absent)):
            if names:
                listed, inputs = ", ".join(sorted(map(repr, names))), ", ".join(map(repr, self.declared))
                raise ArgumentError(f"{fault} {listed}; the inputs are {inputs or 'none'}")

    def array(self, name: str, feeds: Feeds) -> Array:
        return as_feed(name, feeds[name], dtype_of(self.declared[name]["dtype"]))

    def variant(self, feeds: Feeds, findings: Findings) -> Variant:
        if findings == USUAL and not (self.by_rank or self.by_value) and feeds.keys() <= self.required:
            return PLAIN
        arrays = {name: self.array(name, feeds) for name in sorted((self.by_rank | self.by_value) & feeds.keys())}
        return Variant(
            findings.apart,
            tuple(sorted(feeds.keys() - self.required)),
            tuple((name, x.ndim) for name, x in arrays.items() if name not in self.by_value),
            tuple((name, x.shape, x.tobytes().hex()) for name, x in arrays.items() if name in self.by_value),
            findings.cases,
        )


class Dialogue:
    """The service may answer that it needs the values of some small tensors, and is then asked again."""

    def __init__(self, source: Source, ask: Ask) -> None:
        self._source, self._ask = source, ask
        declared = {x["name"]: x for x in source.config["inputs"]}
        required = frozenset(declared.keys() - source.weights.keys())
        self.inputs = ModelInputs(declared, required, frozenset(x for x in required if declared[x]["shape"] is None))
        self._known: set[str] = set()  # the weights and inputs whose values the service has asked for
        if source.problems:
            self._refuse()

    def _refuse(self) -> None:
        """With the nodes that the service would refuse, so that everything is named at once."""
        source, weights = self._source, self._source.weights.items()
        typed = [{"name": name, "dtype": x.dtype, "shape": x.shape} for name, x in weights]
        problems = list(source.problems)
        try:
            self._ask(source.config | {"inputs": self._shaped_inputs({}, ()), "weights": typed})
        except ConfigError as error:
            problems.append(str(error))
        raise ConfigError(f"the model is not supported: {'; '.join(problems)}")

    def artifact(self, feeds: Feeds, findings: Findings = USUAL) -> Artifact | None:
        """None if the code depends on an input that is not among the feeds."""
        source, inputs = self._source, self.inputs
        while (inputs.by_rank | inputs.by_value) & inputs.required <= feeds.keys():
            given = {name: self._constant(name, feeds) for name in sorted(self._known & feeds.keys())}
            config = source.completed(self._shaped_inputs(feeds, findings.apart), self._known, given)
            artifact = self._ask(config | {"cases": dict(findings.cases)} if findings.cases else config)
            if not (needs := set(artifact.manifest.get("needs", ()))):
                return artifact
            small = {name for name, x in source.weights.items() if math.prod(x.shape) <= TRAVELLING_ELEMENTS}
            if needs <= self._known or not needs <= small | inputs.declared.keys():
                raise TrustError(f"the service asks for values that never leave the caller: {sorted(needs)[:5]}")
            self._known |= needs
            inputs.by_value |= needs & inputs.declared.keys()
        return None

    def artifacts(self, samples: Iterable[Feeds] = (), *, all_ranks: bool = False) -> dict[Variant, Artifact]:
        """Those that a session gets as it opens, and then as it runs on the samples. The last is the last sample's.

        A sample may leave out the inputs on which the code does not depend. Since nothing runs here, a sample cannot
        show the outcome of a condition that decides a rank. With `all_ranks`, the other outcomes are built too.
        """
        samples, found = list(samples), list[Built]()
        if opening := self.artifact({}):
            found.append(({}, USUAL, opening))
        for feeds in samples or [{}] * (not opening):
            self.inputs.check_names(feeds, frozenset())
            findings: Findings | None = USUAL
            while findings is not None:
                if not (artifact := self.artifact(feeds, findings)):
                    raise NeedsSample(sorted((self.inputs.by_rank | self.inputs.by_value) & self.inputs.required))
                found.append((feeds, findings, artifact))
                findings = self._more_apart(artifact, feeds, findings)
        if all_ranks:
            distinct = {self.inputs.variant(*each[:2]): each for each in found}
            found = [other for each in distinct.values() for other in self._other_cases(*each)] + found
        return {self.inputs.variant(feeds, findings): artifact for feeds, findings, artifact in found}

    def _other_cases(self, feeds: Feeds, findings: Findings, artifact: Artifact) -> list[Built]:
        """The programs to which this one's failed checks lead, the nearest first."""
        found = [(feeds, findings, artifact)]
        for _, before, parent in found:  # which grows meanwhile
            for check in parent.manifest["model"]["checks"]:
                if "other_case" in check and len(found) < MOST_STORED_CASES:
                    after = before.with_case(*check["other_case"])
                    with suppress(ConfigError):  # the model cannot run on such inputs
                        if other := self.artifact(feeds, after):
                            found.append((feeds, after, other))
        return found[1:]

    def _more_apart(self, artifact: Artifact, feeds: Feeds, findings: Findings) -> Findings | None:
        """None if the feeds' shapes fit the artifact."""
        fed = [x for x in artifact.manifest["model"]["inputs"] if x["name"] in feeds]
        try:
            match_sizes(fed, [self.inputs.array(x["name"], feeds).shape for x in fed], {})
        except SizesDiffer as error:
            if not self.may_differ(error.name):
                raise
            return findings.with_apart(error.name)
        return None

    def may_differ(self, size: str) -> bool:
        return size not in self._source.config.get("sizes", ())

    def _shaped_inputs(self, feeds: Feeds, apart: Apart) -> list[dict[str, Any]]:
        def shape(given: Mapping[str, Any]) -> list[Any]:
            sizes = [None] * np.ndim(feeds.get(given["name"], 0)) if given["shape"] is None else given["shape"]
            return [None if size in apart else size for size in sizes]

        fed = (x for name, x in self.inputs.declared.items() if name in self.inputs.required or name in feeds)
        return [{**x, "shape": shape(x)} for x in fed]

    def _constant(self, name: str, feeds: Feeds) -> Initializer:
        array, declared = self.inputs.array(name, feeds), self.inputs.declared[name]
        if array.size > TRAVELLING_ELEMENTS or not _fits(array.shape, declared["shape"]):
            raise ArgumentError(f"input {name!r}: expected the shape {declared['shape']}, got {list(array.shape)}")
        return Initializer.of(array, declared["dtype"])


class NeedsSample(ArgumentError):
    """The code cannot be built ahead without these inputs."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        listed = ", ".join(map(repr, self.names))
        return f"the model's code depends on the rank or the value of {listed}: pass `feeds` with a sample of each case"


def _fits(shape: tuple[int, ...], declared: list[Any] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        a == b for a, b in zip(shape, declared, strict=True) if isinstance(b, int)
    )
