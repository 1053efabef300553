"""A search runs once for a model, its weights, its samples and a tolerance. The client's cache has the result."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kernelgen_client import host
from kernelgen_client.base_client import BaseClient
from kernelgen_client.calling.arguments import Array
from kernelgen_client.fetching.protocol import serialise
from kernelgen_client.models.dialogue import ModelInputs
from kernelgen_client.models.source import Source
from kernelgen_client.tolerance.choice import PrecisionChoice
from kernelgen_client.tolerance.levels import is_coarser_elsewhere
from kernelgen_client.tolerance.samples import Sample, as_arrays
from kernelgen_client.tolerance.search import MixSearch
from kernelgen_client.version import __version__

_log = logging.getLogger("kernelgen.tolerance")


def chosen(
    source: Source,
    given: Sequence[Mapping[str, Any]],
    tolerance: float,
    levels: Sequence[str],
    client: BaseClient,
    targets: Sequence[str],
) -> PrecisionChoice:
    """The search runs on the best of the targets that this host has, or else on this host's best."""
    here = host.host_targets() or [host.base_target()]
    target = next((name for name in here if name in targets), here[0])
    samples = as_arrays(given, ModelInputs.of(source))
    name = _digest(source, samples, [__version__, tolerance, levels, target, sorted({target, *targets})])
    with suppress(ValueError):
        choice = PrecisionChoice.decode(json.loads(client.recall(name) or b""))
        _log.info("kernelgen: %s", choice)
        return choice
    untried = [level for level in levels if is_coarser_elsewhere(level, target, targets, client)]
    search = MixSearch(source, samples, tolerance, client, target)
    choice = search.choose([level for level in levels if level not in untried])._replace(untried=untried)
    client.remember(name, serialise(choice._asdict()))
    _log.warning("kernelgen: %s", choice)  # which is shown by default, as a first build is
    return choice


def _digest(source: Source, samples: Sequence[Sample], settings: Sequence[Any]) -> str:
    digest = hashlib.sha256(serialise([source.config, settings, len(samples)]))

    def add(name: str, array: Array) -> None:
        digest.update(serialise([name, array.dtype.name, array.shape]))
        digest.update(array.reshape(-1).view("u1").data)

    for name, weight in source.weights.items():
        add(name, weight.array())
    for index, sample in enumerate(samples):
        for name, array in sample.items():
            add(f"{index} {name}", array)
    return digest.hexdigest()
