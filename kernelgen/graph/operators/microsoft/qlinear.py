"""Operators on 8-bit tensors, each of which comes with a scale and a zero point."""

from collections.abc import Callable
from typing import Any

from kernelgen.graph.operators import quantised
from kernelgen.graph.operators.call import Call
from kernelgen.graph.operators.linear import transposed_if
from kernelgen.graph.operators.microsoft import fused
from kernelgen.graph.operators.microsoft.attention import projected_attention
from kernelgen.graph.operators.microsoft.fused import as_standard
from kernelgen.graph.operators.shapes import split
from kernelgen.graph.primitives import concat, where
from kernelgen.ir.errors import Refused
from kernelgen.ir.tensors import Tensor
from kernelgen.ir.views import expand_to, move_axis, reshape, transposed


def _real(n: Call, triples: tuple[Any, ...]) -> list[Tensor]:
    """Dequantises each three of these inputs: the codes, the scale and the zero point."""
    return [quantised.dequantize(n, *triples[start : start + 3]) for start in range(0, len(triples), 3)]


def _moved_channels(x: Tensor, source: int, destination: int, when: object = True) -> Tensor:
    if not when:
        return x
    if x.rank < 3:
        raise Refused(f"{x!r} is not a batch of images")
    return move_axis(x, source, destination)


def on_real_values(op: str, **defaults: Any) -> Callable[..., Tensor]:
    """Makes a translation that dequantises the inputs, applies one of ONNX's operators, and quantises the result."""

    def translate(n: Call, *inputs: Any) -> Tensor:
        real = (_moved_channels(x, -1, 1, n["channels_last"]) for x in _real(n, inputs[:-2]))
        y = _moved_channels(as_standard(n, op, *real, **defaults), 1, -1, n["channels_last"])
        return quantised.requantised(y, *inputs[-2:], like=inputs[0])

    return translate


def concatenate(n: Call, scale: Tensor, zero: Tensor, *inputs: Tensor) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise Refused("each tensor to join needs a scale and a zero point")
    return concat([quantised.requantised(x, scale, zero, like=zero) for x in _real(n, inputs)], n["axis"])


def select(n: Call, condition: Tensor, *inputs: Tensor) -> Tensor:
    return quantised.requantised(where(condition, *_real(n, inputs[:-2])), *inputs[-2:], like=inputs[0])


def conv(n: Call, x: Tensor, *parameters: Tensor | None) -> Tensor:
    y = as_standard(n, "QLinearConv", _moved_channels(x, -1, 1, n["channels_last"]), *parameters)
    return _moved_channels(y, 1, -1, n["channels_last"])


def max_pool(n: Call, x: Tensor) -> Tensor:
    return _moved_channels(as_standard(n, "MaxPool", _moved_channels(x, -1, 1), auto_pad="NOTSET")[0], 1, -1)


def gemm(
    n: Call,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    zero: Tensor | None,
) -> Tensor:
    y = quantised.matmul_real(transposed_if(n["transA"], a), transposed_if(n["transB"], b), a_zero, b_zero)
    if bias:
        y += expand_to(bias.to("f32"), y.shape)
    y *= a_scale * b_scale * n.get("alpha", 1)
    return quantised.requantised(y, scale, zero, like=a) if scale else y


def matmul(
    n: Call,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The result has the scales' type. The sums meet their scales in f32, since they would overflow f16."""
    factor = a_scale.to("f32") * b_scale.to("f32")
    y = quantised.matmul_real(a, b, a_zero, b_zero) * (reshape(factor, ()) if factor.count == 1 else factor)
    if bias:
        y += bias.to("f32")
    return y.to(a_scale.dtype)


def dynamic_matmul(n: Call, x: Tensor, b: Tensor, scale: Tensor, zero: Tensor | None, bias: Tensor | None) -> Tensor:
    a, a_scale, a_zero = quantised.dynamically_quantised(x)
    return matmul(n, a, b, a_scale, scale, a_zero, zero, bias)


def _lstm_weights(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Each direction has one scale and zero point, or one for each column."""
    directions = codes.shape[0]
    codes.builder.require_natural(directions - 1, "the weights have no direction")
    scale, zero = (reshape(each, (directions, 1, each.count // directions)) for each in (scale, zero))
    return transposed((codes.to("f32") - zero.to("f32")) * scale)


def lstm(n: Call, x: Tensor, w: Tensor, r: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    """The LSTM of the dequantised weights. The activations stay f32."""
    *optional, w_scale, w_zero, r_scale, r_zero = inputs
    weights = _lstm_weights(w, w_scale, w_zero), _lstm_weights(r, r_scale, r_zero)
    return tuple(as_standard(n, "LSTM", x, *weights, *optional, direction="forward"))


def attention(
    n: Call,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    scale: Tensor,
    mask: Tensor | None,
    x_zero: Tensor | None,
    zero: Tensor | None,
    past: Tensor | None,
) -> tuple[Tensor, ...]:
    joint = matmul(n, x, weights, x_scale, scale, x_zero, zero, bias)
    return projected_attention(n, split(joint, 2, [joint.shape[2] // 3] * 3), mask, past)


def embed_layer_norm(n: Call, ids: Tensor, segment_ids: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
    """The three tables, gamma and beta come first, then the mask, their five scales and their five zero points."""
    codes, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    real: list[Any] = []
    for table, scale, zero in zip(codes, scales, zeros, strict=True):
        if table and not scale:
            raise Refused("it lacks the input segment_embedding_scale")
        real.append(quantised.dequantize(n, table, scale, zero) if table else None)
    words, positions, segments, gamma, beta = real
    return fused.embed_layer_norm(n, ids, segment_ids, words, positions, segments, gamma, beta, mask)[:2]
