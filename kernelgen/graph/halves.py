"""Tensors of f16 are computed in f32, and stay so until something needs their 16 bits, as in ONNX Runtime.

The result of an f16 operation is a cast of an f32 tensor, and the next operation uses that tensor in place of the cast.
So an intermediate beyond 65504 does not overflow, whether it is fused or stored. Outputs, caches, the state of loops
and the model's own casts do round.
"""

from kernelgen.graph.codes import viewed
from kernelgen.graph.tensors import VIEWS, Tensor

LOOSE_CAST = ("cast", 0, 0)  # the data of a cast that operations look through
_ROUNDS = 1  # the alpha of any other


def unrounded(x: Tensor) -> Tensor | None:
    """The wider tensor that an f16 result stands for. None for any other tensor."""
    if x.dtype != "f16":
        return None
    if x.op in VIEWS:
        wider = unrounded(x.operands[0])
        return wider and viewed(x, wider)
    return x.operands[0] if x.op == "map" and x.data == LOOSE_CAST else None


def converted(x: Tensor, dtype: str) -> Tensor:
    """As `x.to(dtype)`, but a result of f16 is rounded to that type for all its users."""
    if dtype != "f16":
        return x.to(dtype)
    x = unrounded(x) or x
    return x if x.dtype == dtype else x.apply("cast", dtype=dtype, alpha=_ROUNDS)


def as_factor(x: Tensor) -> Tensor:
    """An f16 operand of a product, as f32. A constant one is rounded first, so that it is stored in 16 bits."""
    return (converted(x, "f16") if x.constant else x).to("f32")
