"""A program that reads and writes PyTorch's tensors where they lie, on PyTorch's threads."""

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kernelgen_client import LoadError, get_num_threads
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.models.frames import Frame
from kernelgen_client.models.program import Program
from kernelgen_client.torch import changes, weights
from kernelgen_client.torch.builder import TYPES

_DTYPES = {name: dtype for dtype, (name, _) in TYPES.items()}
_CPU = torch.device("cpu")


class Runner:
    def __init__(
        self, artifact: Artifact, runtime: Runtime, tensors: Mapping[str, Tensor], orders: Sequence[list[int]]
    ) -> None:
        """Each output is stored with its axes in one of the `orders`."""
        team, threads = 0, min(torch.get_num_threads(), get_num_threads())
        with suppress(LoadError):  # a PyTorch without OpenMP has no spinning threads to share
            team = runtime.team(ctypes.CDLL(torch._C.__file__))  # with the symbols of all that it links to
        loaded = Program(artifact, runtime, lambda name, address: weights.write(tensors[name], address), threads, team)
        places, self._packed = weights.shared(loaded.buffers())
        self._program, self._runtime = Program(artifact, runtime, places, None, team), runtime
        model = self._program.model
        self._inputs, self._addresses = model["inputs"], [x["address"] for x in model["inputs"]]
        declared = [x["shape"] for x in model["inputs"]]
        self._likes = list(map(declared.index, declared))  # a decoder's caches have one shape, which is checked once
        self._outputs = [
            (
                output,
                order,
                [output["shape"][order.index(axis)] for axis in range(len(order))],
                _DTYPES[output["dtype"]],
            )
            for output, order in zip(model["outputs"], orders, strict=True)
        ]
        self._idle: list[Frame] = []

    def release(self) -> None:
        self._idle.clear()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs are contiguous."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._program.new_frame()
        try:
            return self._run(frame, inputs)
        finally:
            self._idle.append(frame)

    def _run(self, frame: Frame, inputs: Sequence[Tensor]) -> list[Tensor]:
        words = frame.words
        # Asking also gives a new thread's OpenMP team the size that `torch.set_num_threads` has set.
        words[frame.host["state"]] = self._runtime.state_for(min(torch.get_num_threads(), get_num_threads()))
        for register, tensor in zip(self._addresses, inputs, strict=True):
            words[register] = changes.address(tensor)
        if (shapes := [tensor.shape for tensor in inputs]) != frame.shapes:
            frame.shapes = None
            distinct = dict.fromkeys(zip(self._likes, shapes, strict=True))
            self._program.set_sizes(frame, [self._inputs[i] for i, _ in distinct], [x for _, x in distinct], {})
            self._program.resize(frame)
            frame.shapes = shapes
        results: list[Any] = [_empty(words, *each) if each[0]["given"] else None for each in self._outputs]
        for (output, *_), result in zip(self._outputs, results, strict=True):
            if result is not None:
                words[output["address"]] = result.data_ptr()
        frame.walk("run")
        for index, each in enumerate(self._outputs):
            if results[index] is None:
                results[index] = result = _empty(words, *each)
                ctypes.memmove(result.data_ptr(), words[each[0]["address"]], result.nbytes)
        return results


def _empty(words: Any, _: object, order: list[int], shape: Sequence[Any], dtype: torch.dtype) -> Tensor:
    sizes = [size if type(size) is int else words[size["register"]] for size in shape]
    return torch.empty_permuted(sizes, order, dtype=dtype, device=_CPU)
