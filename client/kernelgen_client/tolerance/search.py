"""Finds the fastest mix of two neighbouring levels that keeps a tolerance. Nothing is timed, so it is repeatable.

1. Build the model at each level, the fastest first, until one is within the budget.
2. Build a *probe* of the level before that one. A call of it rounds one layer, which an extra input names.
3. Give that level to the layers that save the most work for their share of the error, taking squares to add up.
4. Build the mix, and measure it. Correct the estimates by that, and try again with more layers or fewer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from kernelgen_client.base_client import BaseClient
from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.program import Timing
from kernelgen_client.models.source import Source
from kernelgen_client.models.variants import BuiltVariants
from kernelgen_client.tolerance.choice import PrecisionChoice
from kernelgen_client.tolerance.measures import Outputs, beyond_tolerance, check_measurable, margin, output_errors
from kernelgen_client.tolerance.samples import Sample, naming

_PROBED = "kernelgen.probed_node"  # the name of the probe's extra input
_MOST_PROBING = 1e12  # work: no further sample is probed once so much is done
_WORK_OF_A_BYTE = 8  # in floating-point operations, so that a layer that waits for its weights counts too
_ATTEMPTS = 4  # the most mixes that are built
_AIM = 0.9  # of the budget's square, so that the next mix does not miss it narrowly
_AFTER_A_FAILURE = 0.25  # of the last mix's squares, if that gave other shapes or NaNs


class _Layer(NamedTuple):
    nodes: tuple[int, ...]
    work: float
    squares: Array  # of its share of each output's error, on the sample where that is largest


class _Trial:
    """The model with some fields of its config changed."""

    def __init__(self, source: Source, fields: Mapping[str, Any], client: BaseClient, target: str) -> None:
        """A field that is None is left out."""
        config = {name: x for name, x in {**source.config, **fields}.items() if x is not None}
        self._variants = BuiltVariants(replace(source, config=config), client, target, None)

    def run(self, feed: Mapping[str, Any], timings: list[Timing] | None = None) -> list[Array]:
        """Every call draws the same random numbers."""
        programs = list(self._variants.programs.values())
        for program in programs:
            program.fix_seeds()
        steps: list[Timing] = []
        results = self._variants.run(feed, None if timings is None else steps)
        if list(self._variants.programs.values()) != programs:  # this call needed a program of its own
            return self.run(feed, timings)
        if timings is not None:
            timings += steps
        return results

    @property
    def layers(self) -> set[tuple[int, ...]]:
        """The nodes of each layer of a probe."""
        return {tuple(nodes) for program in self._variants.programs.values() for nodes in program.model["layers"]}


class MixSearch:
    def __init__(
        self, source: Source, samples: Sequence[Sample], tolerance: float, client: BaseClient, target: str
    ) -> None:
        self._source = source
        self._samples = samples
        self._tolerance = tolerance
        self._client = client
        self._target = target
        self._budget = tolerance / margin(len(samples))
        self._expected = self._reference()
        check_measurable(self._expected, tolerance)

    def choose(self, levels: Sequence[str]) -> PrecisionChoice:
        """`levels` begins with "highest", and each is faster than the one before."""
        faster: tuple[str, Array] | None = None  # the last level that was over the budget, with its errors
        for level in reversed(levels):
            errors = self._errors(level, {})
            if errors.max() <= self._budget:
                error = float(errors.max())
                whole = PrecisionChoice(level, {}, self._tolerance, error, len(self._samples), self._target)
                return self._mixed(whole, errors, *faster) if faster else whole
            faster = level, errors
        raise beyond_tolerance(errors.max(), len(self._samples))

    def _build(self, **fields: Any) -> _Trial:
        return _Trial(self._source, fields, self._client, self._target)

    def _reference(self) -> Outputs:
        build = self._build(compress=None)
        results = []
        for index, sample in enumerate(self._samples):
            with naming(index):
                results.append(build.run(sample))
        return results

    def _errors(self, level: str, mix: Mapping[str, Sequence[int]]) -> Array:
        count = len(self._expected[0])
        if level == "highest" and not mix and not self._source.config.get("compress"):
            return np.zeros(count)
        build = self._build(precision=None if level == "highest" else level, mix=mix or None)
        try:
            return output_errors([build.run(sample) for sample in self._samples], self._expected)
        except ArgumentError:  # the rounding has led to an index or a size that the model refuses
            return np.full(count, math.inf)

    def _mixed(self, whole: PrecisionChoice, errors: Array, faster: str, faster_errors: Array) -> PrecisionChoice:
        """Gives the faster level to as much work as the budget allows. Each of the errors is that of a whole level."""
        layers = _scaled(self._layers(faster), faster_errors**2 - errors**2)
        allowed = self._budget**2 - errors**2
        room = allowed
        best = whole
        tried: set[tuple[int, ...]] = set()
        for _ in range(_ATTEMPTS):
            chosen = _fitting(layers, room)
            nodes = tuple(sorted({node for layer in chosen for node in layer.nodes}))
            work = sum(layer.work for layer in chosen) / max(sum(layer.work for layer in layers), 1)
            if nodes in tried or work <= best.work:
                break
            tried.add(nodes)
            mix = {faster: list(nodes)}
            measured = self._errors(whole.precision, mix)
            if measured.max() <= self._budget:
                best = whole._replace(mix=mix, error=float(measured.max()), layers=len(chosen), work=work)
            room = _corrected(sum(layer.squares for layer in chosen), measured**2 - errors**2, allowed)
        return best

    def _layers(self, level: str) -> list[_Layer]:
        """Measures each layer alone at that level, on the first samples. Their number depends on the model's work."""
        inputs = [*self._source.config["inputs"], {"name": _PROBED, "dtype": "s64", "shape": []}]
        probe = self._build(inputs=inputs, probe=_PROBED, precision=level, padding=None)
        work: dict[tuple[int, ...], float] = {}
        squares: dict[tuple[int, ...], Array] = {}
        done = 0.0
        for sample in _spread(self._samples):
            exact_steps: list[Timing] = []
            exact = probe.run({**sample, _PROBED: -1}, exact_steps)
            for nodes in tqdm(sorted(probe.layers), "measuring layers", leave=False, unit="layer", disable=None):
                steps: list[Timing] = []
                try:
                    errors = output_errors([probe.run({**sample, _PROBED: nodes[-1]}, steps)], [exact])
                except ArgumentError:
                    errors = np.full(len(exact), math.inf)
                own = [step for step, other in zip(steps, exact_steps, strict=False) if not other.turns]
                work[nodes] = work.get(nodes, 0) + _work(own)
                squares[nodes] = np.maximum(squares.get(nodes, 0), errors**2)
                done += _work(exact_steps)
            if done > _MOST_PROBING:
                break
        return [_Layer(nodes, work[nodes], squares[nodes]) for nodes in work if work[nodes]]


def _work(steps: Sequence[Timing]) -> float:
    return sum((step.flops or 0) + _WORK_OF_A_BYTE * (step.bytes or 0) for step in steps)


def _spread(samples: Sequence[Sample]) -> list[Sample]:
    """The samples in an order whose first few come from all over the list, which may be sorted."""
    golden = (math.sqrt(5) - 1) / 2
    return [samples[index] for index in sorted(range(len(samples)), key=lambda index: (index * golden + 0.5) % 1)]


def _scaled(layers: Sequence[_Layer], total: Array) -> list[_Layer]:
    """Scales the layers' squares so that they add up to what all layers gave together, on the worst sample."""
    found = sum((np.nan_to_num(layer.squares, posinf=0) for layer in layers), np.zeros_like(total))
    is_known = np.isfinite(total) & (total > 0) & (found > 0)
    factor = np.divide(total, found, out=np.ones_like(total), where=is_known)
    return [layer._replace(squares=layer.squares * factor) for layer in layers]


def _fitting(layers: Sequence[_Layer], room: Array) -> list[_Layer]:
    """Takes the layers with the least error for their work, as long as the squares of each output fit."""
    chosen = []
    used = np.zeros_like(room)
    for layer in sorted(layers, key=lambda layer: layer.squares.max() / layer.work):
        if layer.squares.any() and (used + layer.squares <= room).all():
            chosen.append(layer)
            used = used + layer.squares
    return chosen


def _corrected(predicted: Any, measured: Array, allowed: Array) -> Array:
    """The room for predicted squares at which the measured ones would just stay within those that are allowed."""
    ratio = np.divide(predicted, measured, out=np.ones_like(measured), where=(measured > 0) & (predicted > 0))
    ratio[np.isinf(measured)] = _AFTER_A_FAILURE * (predicted / allowed).max()
    return np.asarray(_AIM * allowed * ratio)
