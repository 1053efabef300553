"""Tensors of f16 are computed in f32, and stay so until something needs their 16 bits, as in ONNX Runtime.

The result of an f16 operation is a cast of an f32 tensor, and the next operation uses that tensor in place of the cast.
So an intermediate beyond 65504 does not overflow, whether it is fused or stored. Outputs, caches, the state of loops
and the model's own casts do round.
"""

from kernelgen.ir.patterns import Cast
from kernelgen.ir.products import PRODUCT_TYPES
from kernelgen.ir.tensors import Tensor, TensorView
from kernelgen.ir.views import viewed


def unrounded(x: Tensor) -> Tensor | None:
    """The wider tensor that an f16 result stands for. None for any other tensor."""
    match x:
        case TensorView(source, dtype="f16") if wider := unrounded(source):
            return viewed(x, wider)
        case Cast(wider, dtype="f16", rounds=False):
            return wider
    return None


def before_widening(x: Tensor) -> Tensor | None:
    """The tensor of halves that this one is a cast of, with the same views."""
    match x:
        case TensorView(source) if narrower := before_widening(source):
            return viewed(x, narrower)
        case Cast(narrower, dtype="f32") if narrower.dtype in PRODUCT_TYPES:
            return narrower
    return None


def converted(x: Tensor, dtype: str) -> Tensor:
    """As `x.to(dtype)`, but a result of f16 is rounded to that type for all its users."""
    if dtype != "f16":
        return x.to(dtype)
    x = unrounded(x) or x
    return x if x.dtype == dtype else x.apply("cast", dtype=dtype, rounds=True)


def as_factor(x: Tensor) -> Tensor:
    """An f16 operand of a product, as f32. A constant one is rounded first, so that it is stored in 16 bits."""
    return (converted(x, "f16") if x.constant else x).to("f32")
