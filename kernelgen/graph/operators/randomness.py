"""Random numbers: a hash of the seed, the node, the number of the call, the loops' counters and the element's place.

A node without a seed takes one that the walker draws from the system at each call.
"""

import math
import struct

from kernelgen.graph.operators.call import Call, operator
from kernelgen.graph.operators.reductions import precise, softmax
from kernelgen.graph.primitives import full, iota, is_zero, reduce, scan, where
from kernelgen.graph.values import require_all
from kernelgen.ir import algebra
from kernelgen.ir.algebra import Shape
from kernelgen.ir.checks import ENTROPY
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import reshape, squeeze, unsqueeze

_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64's


def _mixed(x: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        x = x.apply("xor", x.apply("shift_right", shift)) * factor
    return x


def uniform(n: Call, shape: Shape, stream: int = 0) -> Tensor:
    """Draws f32 numbers strictly between 0 and 1."""
    (seed,) = struct.unpack("<Q", struct.pack("<d", n.get("seed", 0.0)))
    counters = n.builder.counters
    if n["seed"] is None:
        seed = 2 * n.builder.serial()
        counters = [ENTROPY.size, *counters]
    key = n.builder.scalar((seed + stream) % 2**64, "u64")
    for counter in counters:
        key = _mixed(key + n.builder.scalar(counter + 1, "s64").to("u64") * _GOLDEN)
    bits = _mixed(iota(n.builder, algebra.product(shape)).to("u64") * _GOLDEN + key).apply("shift_right", 41)
    return reshape((bits.to("s32").to("f32") + 0.5) * 2.0**-23, shape)


@operator("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(n: Call, like: Tensor | None = None) -> Tensor:
    shape = like.shape if like else n["shape"]
    dtype = n.dtype("dtype", like.dtype if like else "f32")
    if "Uniform" in n.node.op:
        return (uniform(n, shape) * float(n["high"] - n["low"]) + float(n["low"])).to(dtype)
    radius = (uniform(n, shape).apply("log") * -2).apply("sqrt")  # by Box and Muller
    angle = uniform(n, shape, 1) * (2 * math.pi)
    return (radius * angle.apply("cos") * float(n["scale"]) + float(n["mean"])).to(dtype)


@operator("Bernoulli")
def _bernoulli(n: Call, x: Tensor) -> Tensor:
    return (uniform(n, x.shape) < x.to("f32")).to(n.dtype("dtype", x.dtype))


@operator("Multinomial")
def _multinomial(n: Call, x: Tensor) -> Tensor:
    batch, classes = x.shape
    limits = scan("add", softmax(precise(x), [1]), 1).to("f32")
    passed = unsqueeze(limits, 1) < uniform(n, (batch, n["sample_size"], 1))
    return squeeze(reduce("add", passed.to("s64"), [2]), 2).apply("min", classes - 1).to(n.dtype("dtype"))


@operator("Dropout")
def _dropout(n: Call, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Some models leave it on for inference."""
    share = reshape(ratio, ()).to("f32") if ratio else n.builder.scalar(0.5, "f32")
    if training:
        share = where(reshape(training, ()), share, 0)
    if not training or is_zero(share):
        return x, full(n.builder, x.shape, 1, "bool" if n.opset >= 10 else x.dtype)
    require_all((share >= 0) & (share < 1), "its ratio must be at least 0, and less than 1")
    kept = uniform(n, x.shape) >= share
    y = precise(x)
    return (y * kept.to(y.dtype) * (1 / (1 - share.to(y.dtype)))).to(x.dtype), kept
