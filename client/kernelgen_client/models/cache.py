"""A stream's KV cache. The model appends to it where it lies, and it moves only when its capacity doubles."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.program import Program, Timing, empty
from kernelgen_client.models.tensors import dtype_of

FIRST_CAPACITY = 256


class CachedTensor(NamedTuple):
    """An input and an output, as the manifest describes them, that share their memory and grow along an axis."""

    past: Mapping[str, Any]
    present: Mapping[str, Any]
    axis: int

    def with_length(self, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        return (*shape[: self.axis], length, *shape[self.axis + 1 :])


def cached_tensors(program: Program) -> list[CachedTensor]:
    model = program.model
    return [
        CachedTensor(model["inputs"][x["input"]], model["outputs"][x["output"]], x["axis"]) for x in model["caches"]
    ]


class StreamCache:
    def __init__(self, program: Program, pasts: Mapping[str, Array]) -> None:
        """Hold all of the program's caches, which begin as these arrays. The first call copies them."""
        self.program = program
        self._frame = program.new_frame()
        self._tensors = cached_tensors(program)
        self.pasts = {x.past["name"]: x.present["name"] for x in self._tensors}
        self._arrays = [pasts[name] for name in self.pasts]
        self._shapes = [array.shape for array in self._arrays]
        self._inputs = [x for x in program.model["inputs"] if x["name"] not in pasts]
        self._input_names = {x["name"] for x in self._inputs}
        self._outputs = [x for x in program.model["outputs"] if all(x is not each.present for each in self._tensors)]
        self._sizes: dict[int, tuple[str, int]] = {}  # by register: the input that gave the size, and its value
        program.set_sizes(self._frame, [x.past for x in self._tensors], self._shapes, self._sizes)
        self._past_lengths = [(x.past["name"], x.past["shape"][x.axis]) for x in self._tensors]
        self._present_registers = [x.present["shape"][x.axis]["register"] for x in self._tensors]
        self._capacity = -1
        self.lengths = [shape[x.axis] for shape, x in zip(self._shapes, self._tensors, strict=True)]

    def run(self, feeds: Mapping[str, Any], timings: list[Timing] | None = None) -> dict[str, Array]:
        """Run the model, and return the outputs that are no cache. The lengths change only if the call succeeds."""
        if feeds.keys() != self._input_names:
            raise ArgumentError(f"the stream takes {sorted(self._input_names)}, and got {list(feeds)}")
        program = self.program
        frame = self._frame
        arrays = program.set_addresses(frame, self._inputs, feeds)
        sizes = dict(self._sizes)
        for (name, free), length in zip(self._past_lengths, self.lengths, strict=True):
            if not free["bounds"][0] <= length <= free["bounds"][1]:
                raise ArgumentError(
                    f"the cache holds {length} tokens, and {free['name']} must be within {free['bounds']}"
                )
            sizes[free["register"]] = name, length  # `set_sizes` writes it to the frame
        program.set_sizes(frame, self._inputs, [array.shape for array in arrays], sizes)
        program.resize(frame)
        lengths = [frame.words[register] for register in self._present_registers]
        if max(lengths) > self._capacity:
            self._grow(max(*lengths, 2 * self._capacity, FIRST_CAPACITY))
        results = program.finish(frame, self._outputs, timings)
        self.lengths = lengths
        return {output["name"]: result for output, result in zip(self._outputs, results, strict=True)}

    def _grow(self, capacity: int) -> None:
        """Move to larger arrays. All are made before any old one goes, so that a want of memory loses nothing."""
        frame = self._frame
        arrays = []
        for tensor, shape in zip(self._tensors, self._shapes, strict=True):
            past, present, axis = tensor
            roomy = tensor.with_length(shape, capacity)
            if roomy != tensor.with_length(frame.shape(present), capacity):
                raise ArgumentError(f"{present['name']!r} differs from {past['name']!r} along another axis than {axis}")
            arrays.append(empty(roomy, dtype_of(past["dtype"])))
        for array, old, length, tensor in zip(arrays, self._arrays, self.lengths, self._tensors, strict=True):
            np.moveaxis(array, tensor.axis, 0)[:length] = np.moveaxis(old, tensor.axis, 0)[:length]
            frame.words[tensor.past["address"]] = frame.words[tensor.present["address"]] = address_of(array)
        self._arrays = arrays
        self._capacity = capacity
        frame.words[self.program.model["capacity"]] = capacity
        self.program.resize(frame)

    def copy_of(self, name: str) -> Array:
        """A copy of the cache that is the output of this name."""
        index = [x.present["name"] for x in self._tensors].index(name)
        return self._arrays[index].take(range(self.lengths[index]), self._tensors[index].axis)
