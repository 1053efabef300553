"""A stream's KV cache. The model appends to it where it lies, and it moves only when its capacity doubles."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.errors import ArgumentError
from kernelgen_client.models.program import Program, Timing, empty
from kernelgen_client.models.tensors import dtype_of

FIRST_CAPACITY = 256


class KvCache:
    def __init__(self, program: Program, pasts: Mapping[str, Array]) -> None:
        """For all of the program's caches, which begin as these arrays. The first call copies them."""
        self.program, self._frame, model = program, program.new_frame(), program.model
        self._parts = [(model["inputs"][x["input"]], model["outputs"][x["output"]], x["axis"]) for x in model["caches"]]
        self.pasts = {past["name"]: present["name"] for past, present, _ in self._parts}
        self._arrays = [pasts[name] for name in self.pasts]
        self._shapes = [array.shape for array in self._arrays]
        self._inputs = [x for x in model["inputs"] if x["name"] not in pasts]
        self._takes = {x["name"] for x in self._inputs}
        self._outputs = [x for x in model["outputs"] if all(x is not present for _, present, _ in self._parts)]
        self._sizes: dict[int, tuple[str, int]] = {}  # as the frame has them, with the names of their inputs
        program.set_sizes(self._frame, [past for past, _, _ in self._parts], self._shapes, self._sizes)
        self._before = [(past["name"], past["shape"][axis]) for past, _, axis in self._parts]
        self._after = [present["shape"][axis]["register"] for _, present, axis in self._parts]
        self._capacity = -1
        self.lengths = [shape[axis] for shape, (_, _, axis) in zip(self._shapes, self._parts, strict=True)]

    def run(self, feeds: Mapping[str, Any], timings: list[Timing] | None = None) -> dict[str, Array]:
        """The other outputs. The lengths change only if the call succeeds."""
        program, frame, words = self.program, self._frame, self._frame.words
        if feeds.keys() != self._takes:
            raise ArgumentError(f"the stream takes {sorted(self._takes)}, and got {list(feeds)}")
        arrays, sizes = program.set_addresses(frame, self._inputs, feeds), dict(self._sizes)
        for (name, free), length in zip(self._before, self.lengths, strict=True):
            if not free["bounds"][0] <= length <= free["bounds"][1]:
                raise ArgumentError(
                    f"the cache holds {length} tokens, and {free['name']} must be within {free['bounds']}"
                )
            sizes[free["register"]], words[free["register"]] = (name, length), length
        program.set_sizes(frame, self._inputs, [array.shape for array in arrays], sizes)
        program.resize(frame)
        if max(lengths := [words[register] for register in self._after]) > self._capacity:
            self._grow(max(*lengths, 2 * self._capacity, FIRST_CAPACITY))
        results = program.finish(frame, self._outputs, timings)
        self.lengths = lengths
        return {output["name"]: result for output, result in zip(self._outputs, results, strict=True)}

    def _grow(self, capacity: int) -> None:
        """All new arrays are made before any old one goes, so a want of memory loses nothing."""
        frame, arrays = self._frame, []
        for (past, present, axis), shape in zip(self._parts, self._shapes, strict=True):
            roomy = [(*each[:axis], capacity, *each[axis + 1 :]) for each in (shape, frame.shape(present))]
            if roomy[0] != roomy[1]:
                raise ArgumentError(f"{present['name']!r} differs from {past['name']!r} along another axis than {axis}")
            arrays.append(empty(roomy[0], dtype_of(past["dtype"])))
        for array, old, length, (past, present, axis) in zip(
            arrays, self._arrays, self.lengths, self._parts, strict=True
        ):
            np.moveaxis(array, axis, 0)[:length] = np.moveaxis(old, axis, 0)[:length]
            frame.words[past["address"]] = frame.words[present["address"]] = address_of(array)
        self._arrays, self._capacity = arrays, capacity
        frame.words[self.program.model["capacity"]] = capacity
        self.program.resize(frame)

    def copy_of(self, name: str) -> Array:
        """Of the output of that name."""
        index = [present["name"] for _, present, _ in self._parts].index(name)
        return self._arrays[index].take(range(self.lengths[index]), self._parts[index][2])
