"""New random numbers from stored code that draws no seed of its own.

Such code hashes the number of the call, so it gets a random number in place of that.
"""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

_RANDOM = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli", "Multinomial")


def needs_random_calls(manifest: Mapping[str, Any]) -> bool:
    """Whether the model has random operators without a seed, and no register for one.

    Operators with a seed hash the same number, and must repeat. So a model with both kinds gets a warning instead.
    """
    if "seed" in manifest["model"]["host"]:
        return False
    seeds = [node.get("attributes", {}).get("seed") for node in _random_nodes(manifest["config"])]
    if None not in seeds:
        return False
    if any(seed is not None for seed in seeds):
        warnings.warn(
            "an older kernelgen built this model, so its random operators without a seed give the same numbers in "
            "every process; build it again",
            stacklevel=2,
        )
        return False
    return True


def random_call() -> int:
    return int.from_bytes(os.urandom(7))


def _random_nodes(graph: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for node in graph["nodes"]:
        if node["op"] in _RANDOM:
            yield node
        for value in node.get("attributes", {}).values():
            if isinstance(value, dict) and "nodes" in value:
                yield from _random_nodes(value)
