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
from kernelgen_client.contract.frames import PEERS_ARE_EQUAL
from kernelgen_client.errors import ArgumentError, ConfigError, MissingInputError, TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.protocol import NamedConfig
from kernelgen_client.models.cache_types import stored_shape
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


class BuiltCall(NamedTuple):
    """A program's code, and the call that it was built for."""

    feeds: Feeds
    findings: Findings
    artifact: Artifact


class Variant(NamedTuple):
    """All that a program depends on in a call."""

    apart: Apart = ()
    fed: tuple[str, ...] = ()  # the initializers that the call overrides
    ranks: tuple[tuple[str, int], ...] = ()
    values: tuple[tuple[str, tuple[int, ...], str], ...] = ()  # an input's name, shape, and bytes in hexadecimal
    cases: Cases = ()


PLAIN = Variant()


def other_cases(manifest: Mapping[str, Any]) -> list[tuple[str, bool]]:
    """The outcomes of conditions for which this program gives way to another, because they change a rank."""
    return [tuple(check["other_case"]) for check in manifest["model"]["checks"] if "other_case" in check]


@dataclass
class ModelInputs:
    """A model's inputs, and which of them choose the program."""

    declared: Mapping[str, Mapping[str, Any]]
    required: frozenset[str]  # the others are initializers
    by_rank: frozenset[str]
    by_value: frozenset[str] = frozenset()

    @classmethod
    def of(cls, source: Source) -> "ModelInputs":
        declared = {x["name"]: x for x in source.config["inputs"]}
        required = frozenset(declared.keys() - source.weights.keys())
        return cls(declared, required, frozenset(x for x in required if declared[x]["shape"] is None))

    def check_names(self, feeds: Feeds, needed: frozenset[str]) -> None:
        if unknown := feeds.keys() - self.declared.keys():
            error = MissingInputError if needed - feeds.keys() else ArgumentError
            raise error(self._misnamed("the model has no input", unknown))
        if absent := needed - feeds.keys():
            raise MissingInputError(self._misnamed("the feed lacks", absent))

    def _misnamed(self, fault: str, names: Iterable[str]) -> str:
        inputs = ", ".join(map(repr, self.declared)) or "none"
        return f"{fault} {', '.join(sorted(map(repr, names)))}; the inputs are {inputs}"

    @property
    def needed_to_build(self) -> frozenset[str]:
        """The inputs without which no program can be chosen."""
        return (self.by_rank | self.by_value) & self.required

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
    """Asks for a model's programs, and asks again whenever the service needs the values of some small tensors."""

    def __init__(self, source: Source, ask: Ask) -> None:
        self._source = source
        self._ask = ask
        self.inputs = ModelInputs.of(source)
        self._known: set[str] = set()  # the weights and inputs whose values the service has asked for
        if source.problems:
            self._refuse()

    def _refuse(self) -> None:
        """Raise the client's problems together with the service's, so that everything is named at once."""
        source = self._source
        typed = [{"name": name, "dtype": x.dtype, "shape": x.shape} for name, x in source.weights.items()]
        problems = list(source.problems)
        try:
            self._ask(source.config | {"inputs": self._shaped_inputs({}, ()), "weights": typed})
        except ConfigError as error:
            problems.append(str(error))
        raise ConfigError(f"the model is not supported: {'; '.join(problems)}")

    def artifact(self, feeds: Feeds, findings: Findings = USUAL) -> Artifact | None:
        """The code for this call, or None if it depends on an input that is not among the feeds."""
        source = self._source
        inputs = self.inputs
        while inputs.needed_to_build <= feeds.keys():
            given = {name: self._constant(name, feeds) for name in sorted(self._known & feeds.keys())}
            config = source.completed(self._shaped_inputs(feeds, findings.apart), self._known, given)
            if findings.cases:
                config["cases"] = dict(findings.cases)
            if not all(map(self._names_several, findings.apart)):
                config["cases"] = config.get("cases", {}) | {PEERS_ARE_EQUAL: False}
            artifact = self._ask(NamedConfig(config, source.name))
            needs = set(artifact.manifest.get("needs", ()))
            if not needs:
                return artifact
            small = {name for name, x in source.weights.items() if math.prod(x.shape) <= TRAVELLING_ELEMENTS}
            small.difference_update(source.private)
            if needs <= self._known or not needs <= small | inputs.required:  # a file may list its weights as inputs
                raise TrustError(f"the service asks for values that never leave the caller: {sorted(needs)[:5]}")
            self._known |= needs
            inputs.by_value |= needs & inputs.declared.keys()
        return None

    def artifacts(self, samples: Iterable[Feeds] = (), *, all_ranks: bool = False) -> dict[Variant, Artifact]:
        """The code that a session gets as it opens and then runs on the samples. The last is the last sample's.

        A sample may leave out the inputs on which the code does not depend. Since nothing runs here, a sample cannot
        show the outcome of a condition that decides a rank. With `all_ranks`, the other outcomes are built too.
        """
        samples = list(samples)
        found: list[BuiltCall] = []
        if opening := self.artifact({}):
            found.append(BuiltCall({}, USUAL, opening))
        elif not samples:
            raise NeedsSample(sorted(self.inputs.needed_to_build))
        for feeds in samples:
            self.inputs.check_names(feeds, frozenset())
            findings: Findings | None = USUAL
            while findings is not None:
                artifact = self.artifact(feeds, findings)
                if artifact is None:
                    raise NeedsSample(sorted(self.inputs.needed_to_build))
                found.append(BuiltCall(feeds, findings, artifact))
                findings = self._more_apart(artifact, feeds, findings)
        if all_ranks:
            distinct = {self.inputs.variant(each.feeds, each.findings): each for each in found}
            found = [other for each in distinct.values() for other in self._for_other_cases(each)] + found
        return {self.inputs.variant(feeds, findings): artifact for feeds, findings, artifact in found}

    def _for_other_cases(self, first: BuiltCall) -> list[BuiltCall]:
        """The programs to which this one's failed checks lead, the nearest first."""
        found = [first]
        for parent in found:  # which grows meanwhile
            for case in other_cases(parent.artifact.manifest):
                if len(found) < MOST_STORED_CASES:
                    findings = parent.findings.with_case(*case)
                    with suppress(ConfigError):  # the model cannot run on such inputs
                        if artifact := self.artifact(first.feeds, findings):
                            found.append(BuiltCall(first.feeds, findings, artifact))
        return found[1:]

    def _more_apart(self, artifact: Artifact, feeds: Feeds, findings: Findings) -> Findings | None:
        """The findings with one more name that stands for several sizes, or None if the feeds fit the artifact."""
        fed = [x for x in artifact.manifest["model"]["inputs"] if x["name"] in feeds]
        try:
            match_sizes(fed, [stored_shape(self.inputs.array(x["name"], feeds).shape, x) for x in fed], {})
        except SizesDiffer as error:
            if not self.may_differ(error.name):
                raise
            return findings.with_apart(error.name)
        return None

    def may_differ(self, size: str) -> bool:
        return size not in self._source.config.get("sizes", ())

    def _names_several(self, size: str) -> bool:
        return sum(list(x["shape"] or ()).count(size) for x in self.inputs.declared.values()) > 1

    def _shaped_inputs(self, feeds: Feeds, apart: Apart) -> list[dict[str, Any]]:
        def shape(given: Mapping[str, Any]) -> list[Any]:
            if given["shape"] is None:
                return [None] * np.ndim(feeds.get(given["name"], 0))
            return [None if size in apart else size for size in given["shape"]]

        fed = (x for name, x in self.inputs.declared.items() if name in self.inputs.required or name in feeds)
        return [{**x, "shape": shape(x)} for x in fed]

    def _constant(self, name: str, feeds: Feeds) -> Initializer:
        array = self.inputs.array(name, feeds)
        declared = self.inputs.declared[name]
        if array.size > TRAVELLING_ELEMENTS or not fits(array.shape, declared["shape"]):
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


def fits(shape: tuple[int, ...], declared: list[Any] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        a == b for a, b in zip(shape, declared, strict=True) if isinstance(b, int)
    )
