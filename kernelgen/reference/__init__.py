"""Every op in plain NumPy: example arguments, the expected outputs, and whether a kernel's are close enough."""

import numpy as np
from numpy.typing import DTypeLike

from kernelgen.config import Brgemm, Config, Conv2d, Matmul, Rnn, RnnPostgemm, Shuffle
from kernelgen.reference import images, products, recurrent
from kernelgen.reference.bounds import Expected
from kernelgen.reference.formats import NUMPY_TYPES, Arguments, Array, from_layout, to_layout
from kernelgen.reference.inputs import example

__all__ = ["NUMPY_TYPES", "evaluate", "example", "mismatch"]


def evaluate(config: Config, arguments: Arguments, dtype: DTypeLike = np.float64) -> dict[str, Array]:
    """The outputs, in their stored types and layouts. `dtype` is the precision of the arithmetic."""
    if isinstance(config, Shuffle):
        return {"dst": images.shuffle(config, arguments)}
    with np.errstate(all="ignore"):
        return {name: output.evaluate() for name, output in _outputs(config, arguments, dtype).items()}


def mismatch(config: Config, arguments: Arguments, outputs: Arguments) -> str | None:
    """The first way in which `outputs` break the documented numerics. `arguments` are as they were before the call."""
    if isinstance(config, Shuffle):
        return _other_bits(images.shuffle(config, arguments), outputs["dst"])
    with np.errstate(all="ignore"):
        for name, output in _outputs(config, arguments, np.float64).items():
            if fault := output.mismatch(outputs[name]):
                return f"{name}: {fault}"
    if isinstance(config, Conv2d):  # lanes past the channels must be zero bits, which -0.0 is not
        logical = from_layout(outputs["dst"], config.layout, config.out_channels)
        return _other_bits(to_layout(logical, config.layout), outputs["dst"])
    return None


def _outputs(config: Config, arguments: Arguments, dtype: DTypeLike) -> dict[str, Expected]:
    if isinstance(config, Matmul | Brgemm):
        return products.product(config, arguments, dtype)
    if isinstance(config, Conv2d):
        return images.conv2d(config, arguments, dtype)
    if isinstance(config, RnnPostgemm):
        return recurrent.rnn_postgemm(config, arguments, dtype)
    if isinstance(config, Rnn):
        return recurrent.rnn(config, arguments, dtype)
    raise ValueError(f"op {config.op} computes nothing")


def _other_bits(expected: Array, got: Array) -> str | None:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"dst: got {got.dtype}{got.shape}, expected {expected.dtype}{expected.shape}"
    bits = f"u{got.itemsize}"
    wrong = np.argwhere(got.view(bits) != expected.view(bits))
    if not len(wrong):
        return None
    at = tuple(map(int, wrong[0]))
    return f"dst: {len(wrong)} of {got.size} wrong; at {at} got {got[at]}, expected {expected[at]}"
