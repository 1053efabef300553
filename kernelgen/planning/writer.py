"""The steps so far, with the kernels that they call and the buffers that they write."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape, Size
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import inverse, permute, reshape_unchecked
from kernelgen.planning.steps import Buffer, Grow, Pack, RunKernel, Step
from kernelgen.planning.storage import bytes_of, in_memory


class StepWriter:
    def __init__(self, on_kernel: Callable[[str], None] | None = None) -> None:
        """`on_kernel` gets each new config as JSON, so that it can be built while planning goes on."""
        self._on_kernel = on_kernel
        self.load_steps: list[Step] = []
        self.steps: list[Step] = []  # of the call, or of the body that is being planned
        self.is_in_body = False
        self.kernels: dict[tuple[str, bool], int] = {}  # the number of each distinct config, by its JSON

    def kernel(self, config: Mapping[str, Any], at_load: bool = False) -> int:
        """A product that runs at load is a kernel of its own, since a loader packs for it in another format."""
        text = json.dumps(config)
        if self._on_kernel and (text, at_load) not in self.kernels:
            self._on_kernel(text)
        return self.kernels.setdefault((text, at_load), len(self.kernels))

    def add(self, step: Step) -> None:
        """What writes a constant runs at load."""
        if isinstance(step, RunKernel | Pack) and step.dst.kind == "constant":
            self.load_steps.append(step)
        else:
            self.steps.append(step)

    @contextmanager
    def inside(self, body: list[Step]) -> Iterator[None]:
        outer_steps, was_in_body = self.steps, self.is_in_body
        self.steps, self.is_in_body = body, True
        yield
        self.steps, self.is_in_body = outer_steps, was_in_body

    def allocate_bytes(self, size: Size, constant: bool) -> Buffer:
        if constant:
            return Buffer("constant", size)
        if not self.is_in_body and "read" not in algebra.kinds(size):
            return Buffer("work", size)
        buffer = Buffer("growing", size)
        self.add(Grow(buffer, size))
        return buffer

    def allocate(self, x: Tensor, sizes: Shape | None = None, order: Sequence[int] | None = None) -> Tensor:
        """A new place for a tensor. Reshaped to those sizes, its axes lie in that order, the outermost first."""
        sizes = x.shape if sizes is None else sizes
        order = range(len(sizes)) if order is None else order
        array = in_memory(self.allocate_bytes(bytes_of(x), x.constant), x, tuple(sizes[axis] for axis in order))
        return reshape_unchecked(permute(array, inverse(order)), x.shape)
