"""The programs of one model, and which of them serves a call. `dialogue` says when there is more than one."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from kernelgen_client.base_client import BaseClient
from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError, ConfigError, ServiceError, TrustError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.models.dialogue import PLAIN, USUAL, Dialogue, Feeds, Findings, ModelInputs, Variant, other_cases
from kernelgen_client.models.frames import RankDiffers
from kernelgen_client.models.keeping import keep_weights
from kernelgen_client.models.program import Program, SizesDiffer, Timing
from kernelgen_client.models.source import Source

MOST_PROGRAMS = 8  # a built one has its own copy of the weights


class NoProgram(ArgumentError):
    """No program can be had for such a call."""


class Variants(ABC):
    def __init__(self, inputs: ModelInputs) -> None:
        self._inputs = inputs
        self.inputs = inputs.declared
        self.required = inputs.required
        self.programs: dict[Variant, Program] = {}
        self._usual: Program | None = None  # the one that may repeat a call, as it never gives way to another
        self._preparations: list[Callable[[Program], None]] = []
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may copy one that is held

    @abstractmethod
    def _make(self, feeds: Feeds, findings: Findings) -> Program: ...

    def run(self, feeds: Feeds, timings: list[Timing] | None = None, unwanted: int = 0) -> list[Array]:
        usual = self._usual
        if usual and timings is None and type(feeds) is dict and (results := usual.repeat(feeds, unwanted)):
            return results
        if feeds.keys() != self.required:
            self.check_names(feeds)
        return self._run(feeds, timings, unwanted, USUAL)[1]

    def run_timed(self, feeds: Feeds, timings: list[Timing], unwanted: int) -> tuple[Program, list[Array]]:
        """Returns the outputs, with the program whose steps the timings describe."""
        self.check_names(feeds)
        return self._run(feeds, timings, unwanted, USUAL)

    def check_names(self, feeds: Feeds) -> None:
        self._inputs.check_names(feeds, self.required)

    def prepare_each(self, prepare: Callable[[Program], None]) -> None:
        """Applies it to the programs that there are, and to each later one."""
        self._preparations.append(prepare)
        for program in self.programs.values():
            prepare(program)

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot be pickled; pass the model's path, and make another from the cache")

    def serving(self, feeds: Feeds) -> Program:
        """The program that serves this call. The call is run, since only that shows which one it needs."""
        return self._run(feeds, None, 0, USUAL)[0]

    def _run(
        self, feeds: Feeds, timings: list[Timing] | None, unwanted: int, findings: Findings
    ) -> tuple[Program, list[Array]]:
        """A program for sizes that differ is kept only once it has run, since most such feeds are mistakes."""
        is_new = bool(findings.apart) and self._inputs.variant(feeds, findings) not in self.programs
        try:
            return self._run_or_find_more(feeds, timings, unwanted, findings)
        except ArgumentError:
            if is_new:
                mistaken = self._inputs.variant(feeds, findings)
                self.programs = {variant: x for variant, x in self.programs.items() if variant != mistaken}
            raise

    def _run_or_find_more(
        self, feeds: Feeds, timings: list[Timing] | None, unwanted: int, findings: Findings
    ) -> tuple[Program, list[Array]]:
        try:
            program = self.program(feeds, findings)
            return program, program.run(feeds, timings, unwanted)
        except RankDiffers as error:
            if error.case[0] in dict(findings.cases):  # only a faulty service offers a condition twice
                raise
            return self._run(feeds, timings, unwanted, findings.with_case(*error.case))
        except SizesDiffer as error:
            try:
                return self._run(feeds, timings, unwanted, findings.with_apart(error.name))
            except (NoProgram, ServiceError, TrustError) as cause:
                raise error from cause

    def program(self, feeds: Feeds, findings: Findings = USUAL) -> Program:
        if program := self.programs.get(self._inputs.variant(feeds, findings)):
            return program
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if program := self.programs.get(self._inputs.variant(feeds, findings)):
                return program
            program = self._make(feeds, findings)  # which may show that more inputs decide the variant
            self._keep(self._inputs.variant(feeds, findings), program)
            return program

    def _keep(self, variant: Variant, program: Program) -> None:
        for prepare in self._preparations:
            prepare(program)
        self.programs = dict([*self.programs.items(), (variant, program)][-MOST_PROGRAMS:])
        plain = self.programs.get(PLAIN)
        self._usual = plain if plain and plain.can_repeat and not other_cases(plain.manifest) else None


class _Service:
    """Asks for graphs. It is no part of the variants, so that no cycle keeps a dropped session's weights alive."""

    def __init__(self, client: BaseClient, target: str | None) -> None:
        self._client = client
        self._target = target

    def ask(self, config: Mapping[str, Any]) -> Artifact:
        artifact, self.runtime = self._client.graph(config, self._target)
        return artifact


class BuiltVariants(Variants):
    """Programs from a service. One is built at once if it can be, and any other when a call first needs it."""

    def __init__(self, source: Source, client: BaseClient, target: str | None, threads: int | None) -> None:
        self._source = source
        self._threads = threads
        self._service = _Service(client, target)
        self._dialogue = Dialogue(source, self._service.ask)
        super().__init__(self._dialogue.inputs)
        artifact = self._dialogue.artifact({})
        is_only = artifact is not None and self.required == self.inputs.keys() and not other_cases(artifact.manifest)
        keep_weights(source, getattr(client, "cache_dir", None), is_expected=not is_only)
        if artifact:
            self._keep(self._inputs.variant({}, USUAL), self._loaded(artifact))

    def _make(self, feeds: Feeds, findings: Findings) -> Program:
        apart = findings.apart
        if apart and not self._dialogue.may_differ(apart[-1]):
            raise NoProgram(f"`sizes` names {apart[-1]}, so it is one size")
        try:
            artifact = self._dialogue.artifact(feeds, findings)
        except ConfigError as error:
            if not self.programs and any(x["shape"] is None for x in self.inputs.values()):
                raise  # the service had not seen the model before
            raise ArgumentError(f"the model cannot run on these inputs: {error}") from None
        assert artifact
        return self._loaded(artifact)

    def _loaded(self, artifact: Artifact) -> Program:
        places = {name: weight.place for name, weight in self._source.weights.items() if weight.place}
        return Program(artifact, self._service.runtime, self._source.supply, self._threads, places=places)
