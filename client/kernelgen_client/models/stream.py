"""Calls of one model that hand state on from each to the next."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.tensors import dtype_of
from kernelgen_client.models.variants import Variants

_CACHE = re.compile(r"^(?:past|present)(?:_key_values)?")


class Stream:
    """One thread at a time may use it. A call that fails leaves the state as it was."""

    def __init__(self, variants: Variants, outputs: Sequence[str], state: Mapping[str, str] | None) -> None:
        self._variants, self._outputs = variants, outputs
        pasts = {_CACHE.sub("", name): name for name in variants.inputs if name.startswith("past")}
        presents = {name: _CACHE.sub("", name) for name in outputs if name.startswith("present")}
        self._pairs = (
            {name: pasts[rest] for name, rest in presents.items() if rest in pasts} if state is None else dict(state)
        )
        if not self._pairs or not (
            self._pairs.keys() <= set(outputs) and set(self._pairs.values()) <= variants.inputs.keys()
        ):
            raise ArgumentError(
                f"state: expected a dict from some of the outputs {outputs} to inputs among {list(variants.inputs)}"
            )
        self._grows = state is None
        self.state: dict[str, Array] = {}  # by the names of the inputs

    def reset(self) -> None:
        self.state = {}

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """By default, the outputs that are not state. A state that is fed replaces the stream's."""
        names = output_names or [name for name in self._outputs if name not in self._pairs]
        if isinstance(names, str) or not all(name in self._outputs for name in names):
            raise ArgumentError(f"output_names: expected a list of some of {self._outputs}, got {names!r}")
        feeds = {**(self.state or self._initial(input_feed)), **input_feed}
        results = dict(zip(self._outputs, self._variants.run(feeds), strict=True))
        self.state = {name: results[output] for output, name in self._pairs.items()}
        return [results[name].copy() if name in self._pairs else results[name] for name in names]

    def _initial(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Zeros. A free size is that of the same name in the feed, or else the batch; a cache's length is 0."""
        inputs, named, state = self._variants.inputs, dict[Any, int](), {}
        shapes = {name: np.shape(value) for name, value in feeds.items() if name in inputs}
        for name, shape in shapes.items():
            named |= {a: b for a, b in zip(inputs[name]["shape"] or (), shape, strict=False) if isinstance(a, str)}
        batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
        for name in set(self._pairs.values()) - feeds.keys():
            if (declared := inputs[name]["shape"]) is None:
                raise ArgumentError(f"the model does not declare the shape of {name!r}, so the first call must feed it")
            free = [axis for axis, size in enumerate(declared) if not isinstance(size, int)]
            sizes = [size if isinstance(size, int) else named.get(size, batch) for size in declared]
            if self._grows and free and free[-1]:
                sizes[free[-1]] = 0
            state[name] = np.zeros(sizes, dtype_of(inputs[name]["dtype"]))
        return state
