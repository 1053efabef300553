"""The rewrites that change how a result is rounded. All other arithmetic is rounded step by step, as the model has it.

41 * (1 / 41) is less than 1, which a floor makes 0. So each of these applies only on the way into a function that is
itself approximate, or where ONNX Runtime does the same.
"""

import numpy as np

from kernelgen.graph.codes import viewed
from kernelgen.graph.tensors import Tensor

DEEPEST = 6  # of the masks, biases and views between a product and its softmax


def _operands(x: Tensor, function: str) -> tuple[Tensor, ...]:
    return x.operands if x.op == "map" and x.data[0] == function else ()


def is_moderate(x: Tensor) -> bool:
    """Whether it is a number whose reciprocal, and whose product with another such, are normal in f32."""
    return x.number is not None and x.dtype == "f32" and 2**-60 < abs(x.number) < 2**60


def close_reciprocal(x: Tensor) -> float | None:
    """The reciprocal of a number such as 6, which f32 holds so closely that a product with it keeps exact quotients."""
    if not is_moderate(x):
        return None
    reciprocal = float(np.float32(1 / x.number))
    return reciprocal if abs(reciprocal * x.number - 1) <= 2**-25 else None


def by_reciprocal(x: Tensor) -> Tensor:
    """A quotient by a moderate number or a broadcast square root, as a product. Any other tensor stays as it is."""
    match _operands(x, "div"):
        case (dividend, divisor) if divisor.op == "expand" and x.is_float:
            if is_moderate(divisor) or _operands(divisor.core, "sqrt"):
                return dividend * (1 / divisor.core)
    return x


def as_logits(x: Tensor, depth: int = DEEPEST) -> Tensor:
    """The input of a softmax, in which a matrix product's scales and the bias after them are one multiply-add."""
    if depth == 0:
        return x
    if x.op in ("reshape", "permute"):
        return viewed(x, as_logits(x.operands[0], depth - 1))
    if parts := _operands(x, "where"):
        return parts[0].apply("where", *(as_logits(part, depth - 1) for part in parts[1:]))
    if parts := _operands(x, "add"):
        left, right = (as_logits(part, depth - 1) for part in parts)
        for scores, bias in ((left, right), (right, left)):
            if _operands(scores, "mul") and _is_scaled_product(scores):
                return scores.operands[0].apply("fma", scores.operands[1], bias)
        return left + right
    if not _is_scaled_product(x):
        return x
    x = by_reciprocal(x)
    if (outer := _operands(x, "mul")) and (inner := _operands(outer[0], "mul")):
        return inner[0] * (inner[1] * outer[1]) if is_moderate(inner[1]) and is_moderate(outer[1]) else x
    return x


def _is_scaled_product(x: Tensor) -> bool:
    while parts := _operands(x, "mul") or _operands(x, "div"):
        x = parts[0]
    return x.base.op == "matmul"


def _by_constant(x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Of a sum or a product with a broadcast constant: the other operand, and that constant."""
    parts = () if x.constant else _operands(x, "add") or _operands(x, "mul")
    for other, constant in (parts, parts[::-1]) if parts else ():
        if constant.op == "expand" and constant.core.constant:
            return other, constant.core
    return None


def _affine(x: Tensor) -> tuple[Tensor, list[tuple[str, Tensor]]]:
    """The tensor that `x` scales and shifts by constants, and those operations in order."""
    chain = []
    while parts := _by_constant(x):
        chain.append((x.data[0], parts[1]))
        x = parts[0]
    return x, chain[::-1]


def is_affine_in_sums(x: Tensor) -> bool:
    """Whether it is a product or a convolution of integers, scaled and shifted by constants."""
    start, _ = _affine(x.operands[0] if _operands(x, "fma") else x)
    return any(sums.op in ("conv", "matmul") and sums.dtype == "s32" for sums in _operands(start, "cast"))


def in_steps(x: Tensor, step: Tensor) -> Tensor:
    """x / step, for quantising. For integer sums, all constant scales and shifts become one of each.

    That is how QLinearConv computes, into which ONNX Runtime fuses such a graph.
    """
    if not (is_affine_in_sums(x) and step.constant):
        return x / step
    sums, chain = _affine(x)
    scale, shift = x.graph.scalar(1, x.dtype), None
    for function, constant in chain:
        if function == "mul":
            scale, shift = scale * constant, shift and shift * constant
        else:
            shift = shift + constant if shift else constant
    return sums.apply("fma", scale / step, shift / step) if shift else sums * (scale / step)
