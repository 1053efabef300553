"""Tunes a whole model: opens sessions with other schedules, makes their feeds, and reports to the service."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from kernelgen_client import host
from kernelgen_client.base_client import BaseClient
from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.fetching.protocol import Request
from kernelgen_client.kgm.layout import is_compiled
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.models import made_up
from kernelgen_client.models.program import Timing
from kernelgen_client.models.source import Source
from kernelgen_client.models.tensors import as_feed, dtype_of
from kernelgen_client.onnx import InferenceSession
from kernelgen_client.timing import medians, time_call
from kernelgen_client.tuning.contest import Round, Schedule
from kernelgen_client.tuning.search import Choice, KernelTuning, ModelStep, Search
from kernelgen_client.tuning.workload import Sizes, in_step

Feed = Mapping[str, Any]

_SAMPLE_SECONDS = 0.01
_WARM_SECONDS = 0.05  # a shorter call finds some of its weights in the caches, if the one before was of its own build


@dataclass(frozen=True)
class ModelTuning:
    """The result of `Client.tune_model`."""

    key: str
    target: str
    cpu: str
    schedule: Schedule  # the model's, which names only the kernels that leave their default
    improved: bool
    speedup: float  # of a whole call: the geometric mean of `speedups`
    speedups: list[float]  # for each of `shapes`
    shapes: list[dict[str, tuple[int, ...]]]  # of the inputs
    kernels: list[KernelTuning]  # the one that saves most comes first
    tried: int
    candidates: int  # beside the defaults, over all kernels
    rejected: list[tuple[Schedule, str]]  # those that could not be built, or changed the model's results


class Scheduling:
    """Stands in for a session's client. The model's last config gets a schedule; earlier ones only learn its needs."""

    def __init__(
        self, client: BaseClient, config: Mapping[str, Any] | None = None, choice: Choice | None = None
    ) -> None:
        self._client = client
        self.config = config
        self._choice = choice

    def graph(self, config: Mapping[str, Any], target: str | None = None) -> tuple[Artifact, Runtime]:
        if self._choice is None:
            self.config = config
        is_chosen = self._choice is not None and config == self.config
        return self._client.graph(config, target, {"kernels": self._choice} if is_chosen else None)


class _Build:
    def __init__(self, session: InferenceSession, feeds: Sequence[Feed]) -> None:
        self._session = session
        self._feeds = feeds
        session.run(None, feeds[0])
        programs = list(session.variants.programs.values())
        programs[-1].fix_seeds()  # so that the builds' results can be compared
        self.outputs: Sequence[Sequence[Array]] = [session.run(None, feed) for feed in feeds]
        if list(session.variants.programs.values()) != programs:
            raise ArgumentError("these feeds need different builds of the model; tune one at a time")
        program = programs[-1]
        self.key: str = program.manifest["key"]
        names = [kernel["name"] for kernel in program.model["kernels"]]
        self.steps: Sequence[ModelStep] = [
            ModelStep(names[step["kernel"]], step["kind"], step["nodes"]) for step in program.model["steps"]
        ]

    def time_calls(self) -> Round:
        return [time_call(partial(self._session.run, None, feed)) for feed in self._feeds]

    def time_steps(self) -> Sequence[Sequence[float]]:
        return [self._median_steps(feed) for feed in self._feeds]

    def _median_steps(self, feed: Feed) -> list[float]:
        def once() -> list[float]:
            return [timing.seconds for timing in step_timings(self._session, feed)]

        first = once()
        if sum(first) > _WARM_SECONDS:
            return first
        count = math.ceil(_SAMPLE_SECONDS / max(sum(first), _SAMPLE_SECONDS / 100))
        return medians(once() for _ in range(count))


def step_timings(session: InferenceSession, feed: Feed) -> list[Timing]:
    """Run the model once, and time each of its steps."""
    timings: list[Timing] = []
    session.variants.run(feed, timings)
    return timings


def _feeds(source: Source, given: Sequence[Feed], sizes: Sizes) -> list[Feed]:
    """`given` and the lists in `sizes` are read in step, and the inputs that are not given are made up."""
    sets = in_step(sizes)
    inputs = {x["name"]: x for x in source.config["inputs"]}
    tables = {name: weight.shape for name, weight in source.weights.items()}
    required = {name: x for name, x in inputs.items() if name not in tables}
    feeds: list[Feed] = []
    for index in range(max(len(given), len(sets))):
        feed = given[min(index, len(given) - 1)]
        if unknown := feed.keys() - inputs.keys():
            raise ArgumentError(f"feeds: the model has no input {unknown.pop()!r}")
        arrays = {name: as_feed(name, x, dtype_of(inputs[name]["dtype"])) for name, x in feed.items()}
        feeds.append(made_up.feeds(required, arrays, sets[min(index, len(sets) - 1)], source.config, tables))
    return feeds


def tune(
    client: BaseClient, model: Any, target: str | None, sizes: Sizes, given: Sequence[Feed], options: Mapping[str, Any],
    budget: float, report: bool, progress: bool,
) -> ModelTuning:  # fmt: skip
    def open_with(own: BaseClient | Scheduling) -> InferenceSession:
        return InferenceSession(model, client=cast(BaseClient, own), target=target, **options)

    if is_compiled(model):
        raise ArgumentError("a compiled model cannot be tuned: tune its ONNX file, and compile that again")
    if options.get("tolerance") is not None and (choice := open_with(client).choice):
        options = {**options, "tolerance": None, "samples": None, **choice.options}
    listener = Scheduling(client)
    session = open_with(listener)
    assert session.source
    feeds = _feeds(session.source, given, sizes)
    session.run(None, feeds[0])
    manifest = [*session.variants.programs.values()][-1].manifest
    del session
    request = Request(listener.config, manifest["target"], host.cpu_model())
    offer = client.tuning_candidates(request, report)

    def build(choice: Choice) -> _Build:
        return _Build(open_with(Scheduling(client, request.config, choice)), feeds)

    outcome = Search(build, budget, progress).run(offer["kernels"], offer["tuned"])
    tuning = ModelTuning(
        key=outcome.key,
        target=request.target,
        cpu=host.cpu_model(),
        schedule={"kernels": {winner.name: winner.schedule for winner in outcome.winners}},
        improved=bool(outcome.winners),
        speedup=statistics.geometric_mean(outcome.speedups),
        speedups=outcome.speedups,
        shapes=[{name: np.shape(array) for name, array in feed.items()} for feed in feeds],
        kernels=outcome.winners,
        tried=outcome.tried,
        candidates=sum(len(each) - 1 for each in offer["kernels"].values()),
        rejected=outcome.rejected,
    )
    if report:
        client.report_winner(
            request, tuning.schedule, tuning.speedup, {manifest["key"], offer["current"]} - {tuning.key}
        )
    return tuning
