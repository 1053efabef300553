"""One case with its arguments, and the checks that a result must pass before it is timed."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from benchmarks.suites import Case
from kernelgen import reference
from kernelgen.config import Conv2d, Matmul, parse
from kernelgen.reference.formats import Array
from kernelgen_client import Kernel

# What a peer may be off by, against the value plus the output's RMS. Its GELU or its rounding may be coarser than ours.
_PEER_TOLERANCE = {"f32": 1e-3, "bf16": 2**-6, "quantized": 2**-4}


class Contender(NamedTuple):
    """`run` may hold bare addresses, so it is valid only while this and its problem live."""

    run: Callable[[], object]
    result: Callable[[], Array]  # dst after a run, in the layout that the config gives it


class WrongResult(Exception):
    """kernelgen broke its documented numerics."""


def aligned(array: Array) -> Array:
    """Make a copy that starts at a cache line, as a framework's tensors do."""
    room = np.empty(array.nbytes + 64, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % 64)
    copy[...] = array
    return copy


class Problem:
    def __init__(self, case: Case) -> None:
        self.name = case.name
        self.config = parse(case.config)
        self.arguments = {name: aligned(x) for name, x in reference.example(self.config, **case.sizes).items()}
        if isinstance(self.config, Conv2d) and self.config.weights.dtype == "s8":
            self.arguments["weights"] //= 2  # without VNNI, oneDNN's sums saturate unless the weights have 7 bits

    @cached_property
    def expected(self) -> dict[str, Array]:
        return reference.evaluate(self.config, self.arguments)

    def output(self, name: str = "dst") -> Array:
        return aligned(np.zeros_like(self.expected[name]))

    def bind(self, kernel: Kernel, **outputs: Array) -> Kernel:
        """Bind every argument of the kernel, and check its result."""
        outputs = {name: self.output(name) for name in self.expected} | outputs
        bound = kernel.bind(**self.arguments, **outputs)
        bound()
        if fault := reference.mismatch(self.config, self.arguments, outputs):
            raise WrongResult(f"kernelgen is wrong on {self.name}: {fault}")
        return bound

    def accepts(self, peer: Contender) -> bool:
        peer.run()
        got = peer.result()
        expected = self.expected["dst"]
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return False
        values: Any = expected.astype(np.float64)
        if expected.dtype.kind in "iu":
            return bool(np.allclose(got, values, rtol=0, atol=1))
        tolerance = _PEER_TOLERANCE["f32" if expected.itemsize == 4 else "bf16"]
        if isinstance(self.config, Matmul) and self.config.src.quantize:
            tolerance = _PEER_TOLERANCE["quantized"]
        return bool(np.allclose(got.astype(np.float64), values, tolerance, tolerance * np.sqrt(np.mean(values**2))))
