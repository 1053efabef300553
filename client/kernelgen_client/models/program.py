"""A compiled graph with its weights in place."""

import ctypes
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.errors import ArgumentError, LoadError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.kernel import ABI
from kernelgen_client.loading.buffers import aligned_buffer
from kernelgen_client.loading.memory import Code
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.models.frames import WANTS_WEIGHT, Frame
from kernelgen_client.models.tensors import as_feed, dtype_of

Supply = Callable[[str, int], object]  # writes the weight of that name to that address


class SizesDiffer(ArgumentError):
    """Two sizes that the graph declares with one name, and was built to take as one, are not equal."""

    name = ""


class Timing(NamedTuple):
    """Of one step in one call. Its work is None where that depends on the data."""

    seconds: float
    turns: int
    flops: int | None
    bytes: int | None


class Program:
    def __init__(self, artifact: Artifact, runtime: Runtime, supply: Supply, threads: int | None) -> None:
        self.manifest, self.model = artifact.manifest, artifact.manifest["model"]
        if self.manifest["abi"] != ABI:
            raise LoadError(
                f"the model has ABI {self.manifest['abi']} and this client ABI {ABI}; upgrade the older side"
            )
        self._code, self._calls = Code(artifact.image), itertools.count()
        self._registers = {"execute": runtime.entries["execute"], "state": runtime.state_for(threads)}
        self._inputs = [(x["name"], dtype_of(x["dtype"]), x["address"]) for x in self.model["inputs"]]
        self._outputs = [(x, dtype_of(x["dtype"])) for x in self.model["outputs"]]
        self._arena = self._load(supply)
        self._idle: list[Frame] = []

    def _load(self, supply: Supply) -> Array:
        frame, memory = self._frame(), self.model["memory"]
        arena = aligned_buffer(frame.words[memory["arena"]])
        self._registers["arena"] = frame.words[frame.host["arena"]] = address_of(arena)
        frame.reserve(frame.words[memory["load"]])

        def on_pause(status: int) -> None:
            if status == WANTS_WEIGHT:
                supply(self.model["weights"][frame.words[frame.host["detail"]]], frame.words[frame.host["address"]])

        frame.walk("load", on_pause)
        return arena

    def _frame(self) -> Frame:
        return Frame(self.manifest, self._code, self._registers)

    def release(self) -> None:
        self._idle.clear()

    def run(self, feeds: Mapping[str, Any], timings: list[Timing] | None = None) -> list[Array]:
        """All outputs. With `timings` to fill, the call stops after each step."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._frame()
        try:
            return self._run(frame, feeds, timings)
        finally:
            self._idle.append(frame)

    def _run(self, frame: Frame, feeds: Mapping[str, Any], timings: list[Timing] | None) -> list[Array]:
        words, arrays = frame.words, []
        for name, dtype, register in self._inputs:
            array = feeds[name]
            if not (
                type(array) is np.ndarray and array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned
            ):
                array = as_feed(name, array, dtype)
            arrays.append(array)
            words[register] = address_of(array)
        if (shapes := [array.shape for array in arrays]) != frame.shapes:
            self._resize(frame, shapes)
        results: list[Any] = [_empty(frame.shape(x), dtype) if x["given"] else None for x, dtype in self._outputs]
        for (output, _), result in zip(self._outputs, results, strict=True):
            if result is not None:
                words[output["address"]] = address_of(result)
        words[frame.host["calls"]] = next(self._calls)
        frame.walk("run") if timings is None else timings.extend(self._timed(frame))
        for index, (output, dtype) in enumerate(self._outputs):
            if results[index] is None:
                result = results[index] = _empty(frame.shape(output), dtype)
                ctypes.memmove(address_of(result), words[output["address"]], result.nbytes)
        return results

    def _resize(self, frame: Frame, shapes: Sequence[tuple[int, ...]]) -> None:
        frame.shapes, seen = None, dict[int, tuple[str, int]]()
        for given, shape in zip(self.model["inputs"], shapes, strict=True):
            name, declared = given["name"], given["shape"]
            if len(shape) != len(declared) or any(
                isinstance(a, int) and a != b for a, b in zip(declared, shape, strict=True)
            ):
                expected = ", ".join(str(size) if isinstance(size, int) else size["name"] for size in declared)
                raise ArgumentError(f"input {name!r}: expected the shape [{expected}], got {list(shape)}")
            for free, size in ((a, b) for a, b in zip(declared, shape, strict=True) if not isinstance(a, int)):
                (low, high), (other, before) = free["bounds"], seen.setdefault(free["register"], (name, size))
                if not low <= size <= high:
                    raise ArgumentError(f"input {name!r}: {free['name']} is {size}, and must be from {low} to {high}")
                if size != before:
                    error = SizesDiffer(f"input {name!r}: {free['name']} is {size} here, and {before} in {other!r}")
                    error.name = free["name"]
                    raise error
                frame.words[free["register"]] = size
        frame.walk("sizes")
        frame.reserve(frame.words[self.model["memory"]["workspace"]])
        frame.shapes = shapes

    def _timed(self, frame: Frame) -> list[Timing]:
        steps, words = self.model["steps"], frame.words
        seconds, turns, start = [0.0] * len(steps), [0] * len(steps), time.perf_counter()

        def on_pause(_: int) -> None:
            nonlocal start
            took, step = time.perf_counter() - start, words[frame.host["detail"]]
            if step >= 0:
                seconds[step] += took
                turns[step] += 1
            start = time.perf_counter()

        words[frame.host["stepping"]] = 1
        try:
            frame.walk("run", on_pause)
        finally:
            words[frame.host["stepping"]] = 0
        work = ([words[step[name]] if name in step else None for name in ("flops", "bytes")] for step in steps)
        return [Timing(took, count, *each) for took, count, each in zip(seconds, turns, work, strict=True)]


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except ValueError:
        raise MemoryError(f"no memory can hold an output of the shape {list(shape)}") from None
