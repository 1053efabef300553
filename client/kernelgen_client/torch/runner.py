"""A program that reads and writes PyTorch's tensors where they lie, on PyTorch's threads."""

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from kernelgen_client import LoadError, get_num_threads
from kernelgen_client.contract.frames import BoundSizes, Described
from kernelgen_client.fetching.artifact import Artifact
from kernelgen_client.loading.runtime import Runtime
from kernelgen_client.models.frames import Frame
from kernelgen_client.models.program import Program, Tensors
from kernelgen_client.torch import changes, weights
from kernelgen_client.torch.builder import TYPES

_DTYPES = {name: dtype for dtype, (name, _) in TYPES.items()}
_CPU = torch.device("cpu")


class Runner(Program):
    """Its feeds are contiguous tensors."""

    def __init__(
        self, artifact: Artifact, runtime: Runtime, tensors: Mapping[str, Tensor], orders: Sequence[list[int]]
    ) -> None:
        """Each output is stored with its axes in one of the `orders`."""
        team = 0
        with suppress(LoadError):  # a PyTorch without OpenMP has no spinning threads to share
            team = runtime.team(ctypes.CDLL(torch._C.__file__))  # with the symbols of all that it links to

        def supply(name: str, address: int) -> None:
            weights.write(tensors[name], address)

        places, self._packed = weights.shared(Program(artifact, runtime, supply, _threads(), team).buffers())
        super().__init__(artifact, runtime, places, None, team)
        self._runtime = runtime
        declared = [x["shape"] for x in self.model["inputs"]]
        self._likes = list(map(declared.index, declared))  # a decoder's caches have one shape, which is checked once
        self._forms = {}  # of each output: its shape as PyTorch sees it, its order and its type
        for output, order in zip(self.model["outputs"], orders, strict=True):
            shape = [output["shape"][order.index(axis)] for axis in range(len(order))]
            self._forms[output["name"]] = shape, order, _DTYPES[output["dtype"]]

    def set_addresses(self, frame: Frame, inputs: Tensors, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        words = frame.words
        words[frame.host["state"]] = self._runtime.state_for(_threads())
        tensors = [feeds[given["name"]] for given in inputs]
        for given, tensor in zip(inputs, tensors, strict=True):
            words[given["address"]] = changes.address(tensor)
        return tensors

    def set_sizes(self, frame: Frame, inputs: Tensors, shapes: Sequence[tuple[int, ...]], bound: BoundSizes) -> None:
        distinct = dict.fromkeys(zip(self._likes, shapes, strict=True))
        super().set_sizes(frame, [inputs[index] for index, _ in distinct], [shape for _, shape in distinct], bound)

    def new_output(self, frame: Frame, output: Described) -> tuple[Tensor, int]:
        shape, order, dtype = self._forms[output["name"]]
        sizes = [size if type(size) is int else frame.words[size["register"]] for size in shape]
        tensor = torch.empty_permuted(sizes, order, dtype=dtype, device=_CPU)
        return tensor, tensor.data_ptr()


def _threads() -> int:
    """Asking also gives a new thread's OpenMP team the size that `torch.set_num_threads` has set."""
    return min(torch.get_num_threads(), get_num_threads())
