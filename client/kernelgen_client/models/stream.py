"""Calls of one model that hand state on from each to the next."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.cache import Cache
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
        self._state: dict[str, Array] = {}  # that passes through arrays, by the names of the inputs
        self._cache: Cache | None = None

    def reset(self) -> None:
        self._state, self._cache = {}, None

    @property
    def length(self) -> int:
        """Of the cache."""
        return max(self._cache.lengths) if self._cache else 0

    def truncate(self, length: int) -> None:
        """Cuts the cache back to its first tokens."""
        if self._state:
            raise ArgumentError("this stream has state that is no cache, and can only be reset")
        if not (isinstance(length, int | np.integer) and 0 <= length <= self.length):
            raise ArgumentError(f"length: expected a number from 0 to {self.length}, got {length!r}")
        if self._cache:
            self._cache.lengths = [min(each, int(length)) for each in self._cache.lengths]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """By default, the outputs that are not state. A state that is fed replaces the stream's."""
        names = output_names or [name for name in self._outputs if name not in self._pairs]
        if isinstance(names, str) or not all(name in self._outputs for name in names):
            raise ArgumentError(f"output_names: expected a list of some of {self._outputs}, got {names!r}")
        cache, state = (self._cache, self._state) if self._cache or self._state else self._begin(input_feed)
        feeds = {**state, **input_feed}
        if cache:
            if feeds.keys() != cache.takes:
                raise ArgumentError(
                    f"the stream takes {sorted(cache.takes - state.keys())}, and got {list(input_feed)}"
                )
            results = cache.run(feeds)
        else:
            results = dict(zip(self._outputs, self._variants.run(feeds), strict=True))
        self._cache, self._state = cache, {name: results[x] for x, name in self._pairs.items() if x in results}
        given = {
            name: results[name].copy() if name in self._pairs else results[name] for name in names if name in results
        }
        return [cache.copy_of(name) if cache and name not in given else given[name] for name in names]

    def _begin(self, feeds: Mapping[str, Any]) -> tuple[Cache | None, dict[str, Array]]:
        """The model's caches stay inside, if all are state that starts empty."""
        state = self._zeros(feeds)
        if not self._variants.required <= {*state, *feeds}:
            return None, state
        program, shapes = self._variants.program({**state, **feeds}, ()), {}
        for each in program.model["caches"]:
            past, present = program.model["inputs"][each["input"]], program.model["outputs"][each["output"]]
            if self._pairs.get(present["name"]) != past["name"] or past["name"] not in state:
                return None, state
            sizes = [
                a if isinstance(a, int) else b
                for a, b in zip(present["shape"], self._guess(past["name"], feeds), strict=True)
            ]
            shapes[past["name"]] = [0 if axis == each["axis"] else size for axis, size in enumerate(sizes)]
        return Cache(program, shapes) if shapes else None, {k: x for k, x in state.items() if k not in shapes}

    def _guess(self, name: str, feeds: Mapping[str, Any]) -> list[int]:
        """A free size is that of the same name in the feed, or else the batch."""
        inputs, named = self._variants.inputs, dict[Any, int]()
        if (declared := inputs[name]["shape"]) is None:
            raise ArgumentError(f"the model does not declare the shape of {name!r}, so the first call must feed it")
        shapes = {each: np.shape(value) for each, value in feeds.items() if each in inputs}
        for each, shape in shapes.items():
            named |= {a: b for a, b in zip(inputs[each]["shape"] or (), shape, strict=False) if isinstance(a, str)}
        batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
        return [size if isinstance(size, int) else named.get(size, batch) for size in declared]

    def _zeros(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """A past starts empty along its last free axis."""
        state = {}
        for name in set(self._pairs.values()) - feeds.keys():
            sizes, declared = self._guess(name, feeds), self._variants.inputs[name]
            free = [axis for axis, size in enumerate(declared["shape"]) if not isinstance(size, int)]
            if self._grows and free and free[-1]:
                sizes[free[-1]] = 0
            state[name] = np.zeros(sizes, dtype_of(declared["dtype"]))
        return state
