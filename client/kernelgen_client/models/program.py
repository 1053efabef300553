"""A compiled graph with its weights in place."""

import ctypes
import itertools
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kernelgen_client import system
from kernelgen_client.calling.arguments import Array, address_of
from kernelgen_client.contract.frames import BoundSizes, Described, WalkStatus, shape_faults
from kernelgen_client.errors import ArgumentError, ConfigError, LoadError
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.kernel import ABI
from kernelgen_client.loading.memory import Code, aligned_buffer
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.models.cache_types import as_own, as_stored, retyped_caches
from kernelgen_client.models.frames import Frame
from kernelgen_client.models.mapped_weights import MappedWeights
from kernelgen_client.models.repeating import binder, can_repeat, made_dense
from kernelgen_client.models.tensors import as_feed, dtype_of
from kernelgen_client.models.weight_files import FilePlace
from kernelgen_client.old_formats.seeds import needs_random_calls, random_call

Tensors = Sequence[Described]
Supply = Callable[[str, int], object]  # writes the weight of that name to that address


class SizesDiffer(ArgumentError):
    """Two sizes that the graph declares with one name, and was built to take as one, are not equal."""

    name = ""


class Timing(NamedTuple):
    """The time and the work of one step in one call, summed over its turns. Work that is not known is None."""

    seconds: float
    turns: int
    flops: int | None
    bytes: int | None


class Mapped(NamedTuple):
    """Weights that are packed already."""

    origin: str
    memory: Array
    places: Sequence[tuple[int, int]]  # each buffer's offset in that memory, which is aligned, and its size
    around: Callable[[Callable[[], None]], None] = operator.call  # makes a call, and raises if that memory has changed


class Program:
    """It takes and gives NumPy arrays. A subclass for other tensors replaces `set_addresses` and `new_output`."""

    def __init__(
        self,
        artifact: Artifact,
        runtime: Runtime,
        weights: Supply | Mapped,
        threads: int | None,
        team: int = 0,
        places: Mapping[str, FilePlace] | None = None,
    ) -> None:
        """`team` is from `Runtime.team`, for a program that runs on OpenMP's threads.

        A weight that is among the `places`, and that calls read as it is, stays in its file.
        """
        self.manifest = artifact.manifest
        self.model = artifact.manifest["model"]
        if self.manifest["abi"] != ABI:
            raise LoadError(f"the model has ABI {self.manifest['abi']} and this client ABI {ABI}; upgrade the client")
        self._code = Code(artifact.image)
        self._next_call = random_call if needs_random_calls(self.manifest) else itertools.count().__next__
        self._registers = {"execute": runtime.entries["execute"], "state": runtime.state_for(threads)}
        if team:
            self._registers["team"] = team
        self._offsets: dict[int, int] = {}  # by their registers, where they are not those that `start` sets
        self._in_files = MappedWeights(runtime)
        self._arena = self._adopt(weights) if isinstance(weights, Mapped) else self._load(weights, places or {})
        self._around = weights.around if isinstance(weights, Mapped) else operator.call
        if self._in_files.may_change:
            self._around = self._in_files.around
        self._idle: list[Frame] = []
        self._idle_for_streams: list[list[Frame]] = []
        self._binder = partial(binder, self.model, runtime)
        self._retyped = retyped_caches(self.model)
        self.can_repeat = can_repeat(self.model, runtime) and not self._retyped

    def _adopt(self, weights: Mapped) -> Array:
        """Uses the weights where they lie, if each buffer has the size that the signed code computes."""
        words = self.new_frame().words
        for (register, size), (offset, found) in zip(self.model["arena"], weights.places, strict=True):
            if found != words[size]:
                raise ConfigError(
                    f"{weights.origin} is damaged: it has {found:,} bytes of weights in place of {words[size]:,}"
                )
            self._offsets[register] = offset
        self._registers["arena"] = address_of(weights.memory)
        return weights.memory

    def buffers(self) -> list[Array]:
        """Returns the bytes of each buffer of packed weights."""
        words = self.new_frame().words
        return [self._arena[words[offset] : words[offset] + words[size]] for offset, size in self.model["arena"]]

    def _load(self, supply: Supply, places: Mapping[str, FilePlace]) -> Array:
        frame = self.new_frame()
        memory = self.model["memory"]
        arena = aligned_buffer(frame.words[memory["arena"]])
        self._registers["arena"] = address_of(arena)
        frame.words[frame.host["arena"]] = address_of(arena)
        frame.reserve(frame.words[memory["load"]])

        def on_pause(status: int) -> None:
            if status == WalkStatus.WANTS_WEIGHT:
                number = frame.words[frame.host["detail"]]
                if number == memory.get("load_is_empty_at"):
                    system.discard_pages(frame.words[frame.host["workspace"]], frame.words[memory["load"]])
                name = self.model["weights"][number]
                address = frame.words[frame.host["address"]]
                if not (name in places and self._leave_in_file(frame, address, places[name])):
                    supply(name, address)

        try:
            frame.walk("load", on_pause)
        finally:
            for place in places.values():  # what was computed from a mapping may be of other bytes
                place.file.check_unchanged()
        return arena

    def _leave_in_file(self, frame: Frame, address: int, place: FilePlace) -> bool:
        """If the weight that is wanted at this address is one of the arena's buffers, moves that to the mapped file."""
        words = frame.words
        arena = self._registers["arena"]
        for offset, size in self.model["arena"]:
            if arena + words[offset] == address and words[size] and (mapped := self._in_files.add(place, words[size])):
                words[offset] = self._offsets[offset] = mapped - arena
                return True
        return False

    def new_frame(self) -> Frame:
        frame = Frame(self.manifest, self._code, self._registers)
        for register, offset in self._offsets.items():
            frame.words[register] = offset
        return frame

    def release(self) -> None:
        """Frees the frames that no call is using, with their workspaces."""
        self._idle.clear()
        self._idle_for_streams.clear()

    def flush_subnormals(self) -> None:
        """From the next call on, subnormal operands and results are zero."""
        around = self._around
        self._around = lambda call: around(partial(system.call_without_subnormals, call))

    def fix_seeds(self, seed: int = 1) -> None:
        """From the next call on, random operators without a seed repeat as if they had this one, which is not 0."""
        self._next_call = itertools.count().__next__
        if "seed" in self.model["host"]:
            self._registers["seed"] = seed
            self.release()

    def run(self, feeds: Mapping[str, Any], timings: list[Timing] | None = None, unwanted: int = 0) -> list[Any]:
        """Returns all outputs. With `timings` to fill, the call stops after each step.

        `unwanted` has a bit for each output that the caller will not read, which may then hold anything.
        """
        if not self._retyped:
            return self._run(feeds, timings, unwanted)
        results = self._run(self.with_stored_pasts(feeds), timings, unwanted)
        for output, past in self._retyped.items():
            results[output] = as_own(results[output], past)
        return results

    def with_stored_pasts(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The feeds, with each past in the type that the option `cache` has given it."""
        return {**feeds, **{past["name"]: as_stored(feeds[past["name"]], past) for past in self._retyped.values()}}

    def _run(self, feeds: Mapping[str, Any], timings: list[Timing] | None, unwanted: int) -> list[Any]:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self.new_frame()
        try:
            arrays = self.set_addresses(frame, self.model["inputs"], feeds)
            shapes = [array.shape for array in arrays]
            if shapes != frame.shapes:
                frame.shapes = None
                self.set_sizes(frame, self.model["inputs"], shapes, {})
                self.resize(frame)
                frame.shapes = shapes
            if "unwanted" in frame.host:  # a stored model may lack it
                frame.words[frame.host["unwanted"]] = unwanted
            return self.finish(frame, self.model["outputs"], timings)
        finally:
            self._idle.append(frame)

    def repeat(self, feeds: dict[str, Any], unwanted: int) -> list[Array] | None:
        """As `run`, with less overhead. Gives None in a frame's first call, or if the feeds are no arrays that fit."""
        try:
            frame = self._idle.pop()
        except IndexError:
            return None
        try:
            if frame.shapes is None:
                return None
            if not frame.bind:
                frame.bind = self._binder(frame.address)
            feeds = feeds.copy()  # so that no other thread frees an array during the call
            results = frame.bind(feeds)
            if results is None:
                feeds = made_dense(feeds)
                results = frame.bind(feeds)
            if type(results) is bool:
                frame.shapes = None
                if not results:
                    return None
                self.resize(frame)
                frame.shapes = ()  # its sizes are worked out, but equal no list of `run`'s
                results = frame.bind(feeds)
            if type(results) is not list:
                return None
            frame.words[frame.host["unwanted"]] = unwanted
            frame.words[frame.host["calls"]] = self._next_call()
            if self._around is operator.call:
                frame.walk("run")
            else:
                self._around(partial(frame.walk, "run"))
            return results
        except BaseException:
            frame.shapes = None  # Ctrl-C may come just after `bind` has written other sizes
            raise
        finally:
            self._idle.append(frame)

    def set_addresses(self, frame: Frame, inputs: Tensors, feeds: Mapping[str, Any]) -> list[Any]:
        """Points the frame at the feeds. Returns their arrays, which must live until the call is over."""
        arrays = []
        for given in inputs:
            array = feeds[given["name"]]
            dtype = dtype_of(given["dtype"])
            is_array = type(array) is np.ndarray and array.dtype == dtype
            if not (is_array and array.flags.c_contiguous and array.flags.aligned):
                array = as_feed(given["name"], array, dtype)
            arrays.append(array)
            frame.words[given["address"]] = address_of(array)
        return arrays

    def finish(self, frame: Frame, outputs: Tensors, timings: list[Timing] | None) -> list[Array]:
        """Makes the call. A `given` output is written where it lies, and any other is copied afterwards."""
        results = self._give_outputs(frame, outputs)

        def call() -> None:
            if timings is None:
                frame.walk("run")
            else:
                timings[:] = self._timed(frame)
            self._copy_outputs(frame, outputs, results)  # one may be a weight, in a file that `_around` watches

        self._around(call)
        return results

    @contextmanager
    def stream_frames(self, count: int) -> Iterator[list[Frame]]:
        """Lends frames for `finish_together`. No plain call gets them, since a stream sets their capacity."""
        try:
            frames = self._idle_for_streams.pop()
        except IndexError:
            frames = []
        try:
            frames += [self.new_frame() for _ in range(count - len(frames))]
            yield frames[:count]
        finally:
            self._idle_for_streams.append(frames)

    def finish_together(
        self, frames: Sequence[Frame], outputs: Sequence[Tensors], labels: Sequence[str]
    ) -> list[list[Array]]:
        """As `finish`, for frames that have worked out their sizes. All use parts of the first one's workspace."""
        first = frames[0]
        workspace = first.host["workspace"]
        sizes = [frame.words[self.model["memory"]["workspace"]] for frame in frames]
        first.reserve(sum(sizes))
        for frame, offset in zip(frames[1:], itertools.accumulate(sizes), strict=False):
            frame.words[workspace] = first.words[workspace] + offset
        results = list(map(self._give_outputs, frames, outputs))

        def call() -> None:
            first.run_with(frames, labels)
            for frame, own_outputs, own_results in zip(frames, outputs, results, strict=True):
                self._copy_outputs(frame, own_outputs, own_results)

        self._around(call)
        return results

    def _give_outputs(self, frame: Frame, outputs: Tensors) -> list[Any]:
        """Numbers the call, and allocates its `given` outputs. None stands for each of the others."""
        results: list[Any] = [None] * len(outputs)
        for index, output in enumerate(outputs):
            if output["given"]:
                results[index], frame.words[output["address"]] = self.new_output(frame, output)
        frame.words[frame.host["calls"]] = self._next_call()
        return results

    def _copy_outputs(self, frame: Frame, outputs: Tensors, results: list[Any]) -> None:
        for index, output in enumerate(outputs):
            if not output["given"]:
                results[index], address = self.new_output(frame, output)
                ctypes.memmove(address, frame.words[output["address"]], results[index].nbytes)

    def new_output(self, frame: Frame, output: Described) -> tuple[Any, int]:
        """Allocates an output, and returns it with its address."""
        array = empty(frame.shape(output), dtype_of(output["dtype"]))
        return array, address_of(array)

    def set_sizes(self, frame: Frame, inputs: Tensors, shapes: Sequence[tuple[int, ...]], bound: BoundSizes) -> None:
        """Adds these inputs' free sizes to `bound`, and writes all of that to the frame."""
        match_sizes(inputs, shapes, bound)
        for register, (_, size) in bound.items():
            frame.words[register] = size

    def resize(self, frame: Frame) -> None:
        frame.walk("sizes")
        frame.reserve(frame.words[self.model["memory"]["workspace"]])

    def _timed(self, frame: Frame) -> list[Timing]:
        steps = self.model["steps"]
        words = frame.words
        seconds = [0.0] * len(steps)
        turns = [0] * len(steps)
        work = [{name: 0 for name in ("flops", "bytes") if name in step} for step in steps]
        start = time.perf_counter()

        def on_pause(_: int) -> None:
            nonlocal start
            took = time.perf_counter() - start
            step = words[frame.host["detail"]]
            if step >= 0:
                seconds[step] += took
                turns[step] += 1
                for name in work[step]:
                    work[step][name] += words[steps[step][name]]
            start = time.perf_counter()

        words[frame.host["stepping"]] = 1
        try:
            frame.walk("run", on_pause)
        finally:
            words[frame.host["stepping"]] = 0
        return [
            Timing(took, count, done.get("flops"), done.get("bytes"))
            for took, count, done in zip(seconds, turns, work, strict=True)
        ]


def match_sizes(inputs: Tensors, shapes: Sequence[tuple[int, ...]], bound: BoundSizes) -> None:
    """Checks the inputs' shapes, and adds their free sizes to `bound`."""
    for parts, unequal in shape_faults(inputs, shapes, bound):
        message = "".join(str(list(part) if isinstance(part, tuple) else part) for part in parts)
        if unequal is None:
            raise ArgumentError(message)
        error = SizesDiffer(message)
        error.name = unequal
        raise error


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except ValueError:
        raise MemoryError(f"no memory can hold an output of the shape {list(shape)}") from None
