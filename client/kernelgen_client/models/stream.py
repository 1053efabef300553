"""Calls of one model that hand state on from each to the next."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.cache import StreamCache, cached_tensors
from kernelgen_client.models.dialogue import other_cases
from kernelgen_client.models.tensors import as_feed, dtype_of
from kernelgen_client.models.variants import Variants

_CACHE = re.compile(r"^(?:past|present)(?:_key_values)?")
_OF_THE_ENCODER = re.compile("encoder|cross")
_MERGED = "use_cache_branch"  # the input with which a merged decoder asks whether there is a past


def _pairs_by_name(outputs: Iterable[str], inputs: Iterable[str]) -> dict[str, str]:
    """Pair each output `present*` with the input `past*` whose name ends in the same way."""
    pasts = {_CACHE.sub("", name): name for name in inputs if name.startswith("past")}
    presents = {name: _CACHE.sub("", name) for name in outputs if name.startswith("present")}
    return {name: pasts[ending] for name, ending in presents.items() if ending in pasts}


class Stream:
    """A model's state between calls, for one thread at a time. A call that fails leaves the state as it was."""

    def __init__(self, variants: Variants, outputs: Sequence[str], state: Mapping[str, str] | None) -> None:
        self._variants = variants
        self._outputs = outputs
        self._pairs = _pairs_by_name(outputs, variants.inputs) if state is None else dict(state)
        is_known = all(output in outputs and name in variants.inputs for output, name in self._pairs.items())
        if not (self._pairs and is_known):
            raise ArgumentError(
                f"state: expected a dict from some of the outputs {outputs} to inputs among {list(variants.inputs)}"
            )
        self._grows = state is None
        self._state: dict[str, Array] = {}  # the state that is not in the cache, by the names of its inputs
        self._cache: StreamCache | None = None

    def reset(self) -> None:
        self._state = {}
        self._cache = None

    def _axes(self) -> dict[str, int]:
        """The axis along which each state grows with the tokens. What a decoder keeps of its encoder has none."""
        axes = {name: self._growing_axis(name) for name in self._state if not _OF_THE_ENCODER.search(name)}
        return {name: axis for name, axis in axes.items() if axis}

    def _growing_axis(self, name: str) -> int:
        """A past's last free axis, or 0 if the state does not grow."""
        shape = self._variants.inputs[name]["shape"] if self._grows else None
        return max((axis for axis, size in enumerate(shape or ()) if not isinstance(size, int)), default=0)

    @property
    def length(self) -> int:
        """The number of tokens in the cache."""
        lengths = [self._state[name].shape[axis] for name, axis in self._axes().items()]
        if self._cache:
            lengths += self._cache.lengths
        return max(lengths, default=0)

    def truncate(self, length: int) -> None:
        """Cuts the cache back to its first tokens."""
        axes = self._axes()
        if any(name not in axes and not _OF_THE_ENCODER.search(name) for name in self._state):
            raise ArgumentError("this stream has state that is no cache, and can only be reset")
        if not (isinstance(length, int | np.integer) and 0 <= length <= self.length):
            raise ArgumentError(f"length: expected a number from 0 to {self.length}, got {length!r}")
        if self._cache:
            self._cache.lengths = [min(each, int(length)) for each in self._cache.lengths]
        self._state |= {name: np.split(self._state[name], [length], axis)[0] for name, axis in axes.items()}

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """Return the named outputs, by default all that are not state. A state that is fed replaces the stream's."""
        names = output_names or [name for name in self._outputs if name not in self._pairs]
        if isinstance(names, str) or not all(name in self._outputs for name in names):
            raise ArgumentError(f"output_names: expected a list of some of {self._outputs}, got {names!r}")
        if not isinstance(input_feed, Mapping):
            raise ArgumentError(f"input_feed: expected a dict of names and arrays, got a {type(input_feed).__name__}")
        cache = self._cache
        feeds = {**self._state, **input_feed}
        if _MERGED in self._variants.inputs and _MERGED not in feeds:
            feeds[_MERGED] = np.full([1] * len(self._variants.inputs[_MERGED]["shape"] or ()), self.length > 0)
        if cache and not feeds.keys().isdisjoint(cache.pasts):
            cache, feeds = self._begin({past: cache.copy_of(x) for past, x in cache.pasts.items()} | feeds)
        elif not (cache or self._state):
            cache, feeds = self._begin(feeds)
        results = cache.run(feeds) if cache else dict(zip(self._outputs, self._variants.run(feeds), strict=True))
        state = {name: results[output] for output, name in self._pairs.items() if output in results}
        # A merged decoder gives its encoder's keys and values once, and empty tensors from then on.
        kept = {name: x for name, x in self._state.items() if self._grows and not state[name].size}
        self._cache = cache
        self._state = state | kept
        given = {x: results[x].copy() if x in self._pairs else results[x] for x in names if x in results}
        return [cache.copy_of(name) if cache and name not in given else given[name] for name in names]

    def _begin(self, given: Mapping[str, Any]) -> tuple[StreamCache | None, dict[str, Any]]:
        """Make the first state. Returns a cache if all of the model's caches are state, and the feeds outside it."""
        guessed = self._zeros(given)
        feeds = {**guessed, **given}
        if not self._variants.required <= feeds.keys() <= self._variants.inputs.keys():
            return None, feeds
        program = self._variants.program(feeds)
        if len(program.model["inputs"]) < len(feeds):  # it is built for an input's value, which may change
            return None, feeds
        if other_cases(program.manifest):  # a later call may need another program
            return None, feeds
        pasts = {}
        for past, present, axis in cached_tensors(program):
            name = past["name"]
            if self._pairs.get(present["name"]) != name:
                return None, feeds
            pasts[name] = as_feed(name, feeds[name], dtype_of(past["dtype"]))
            if name in guessed:  # its present may fix a size that it leaves free
                guess = self._guess(name, given)
                sizes = [a if isinstance(a, int) else b for a, b in zip(present["shape"], guess, strict=True)]
                sizes[axis] = 0
                pasts[name] = np.zeros(sizes, pasts[name].dtype)
        if not pasts:
            return None, feeds
        return StreamCache(program, pasts), {name: x for name, x in feeds.items() if name not in pasts}

    def _guess(self, name: str, feeds: Mapping[str, Any]) -> list[int]:
        """Guess a state's shape. A free size is the one of the same name in the feeds, or else the batch."""
        inputs = self._variants.inputs
        declared = inputs[name]["shape"]
        if declared is None:
            raise ArgumentError(f"the model does not declare the shape of {name!r}, so the first call must feed it")
        shapes = {each: np.shape(value) for each, value in feeds.items() if each in inputs}
        named: dict[str, int] = {}
        for each, shape in shapes.items():
            named |= {a: b for a, b in zip(inputs[each]["shape"] or (), shape, strict=False) if isinstance(a, str)}
        batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
        return [size if isinstance(size, int) else named.get(size, batch) for size in declared]

    def _zeros(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Zeros for each state that is not fed. A past starts empty along its last free axis."""
        state = {}
        for name in set(self._pairs.values()) - feeds.keys():
            sizes = self._guess(name, feeds)
            if axis := self._growing_axis(name):
                sizes[axis] = 0
            state[name] = np.zeros(sizes, dtype_of(self._variants.inputs[name]["dtype"]))
        return state
