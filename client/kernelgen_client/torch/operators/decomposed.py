"""Ops with no rule of their own, written with ops that have one. PyTorch has done that for most of them."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.nn import functional

_BY_PYTORCH = """
    _fused_rms_norm eye frac hardshrink heaviside im2col index_add index_copy index_fill lerp linspace logaddexp logit
    softshrink std_mean upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d xlogy
"""


def _multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weight: Tensor, bias: Tensor,
    out_weight: Tensor, out_bias: Tensor, mask: Tensor | None = None, need_weights: bool = True,
    average_attn_weights: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`nn.MultiheadAttention` calls this in evaluation mode. Any element of its mask but 0 hides a key."""
    projected = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(2, (heads, width // heads)).transpose(1, 2) for x in projected)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, (weights.mean(1) if average_attn_weights else weights)


def _encoder_layer(
    x: Tensor, width: int, heads: int, weight: Tensor, bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    use_gelu: bool, norm_first: bool, eps: float, scale_1: Tensor, shift_1: Tensor, scale_2: Tensor, shift_2: Tensor,
    up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor, mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    """`nn.TransformerEncoderLayer` calls this in evaluation mode."""

    def attend(x: Tensor) -> Tensor:
        parameters = weight, bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *parameters, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), down_weight, down_bias)

    for block, scale, shift in ((attend, scale_1, shift_1), (feed_forward, scale_2, shift_2)):
        if norm_first:
            x = block(functional.layer_norm(x, [width], scale, shift, eps)) + x
        else:
            x = functional.layer_norm(block(x) + x, [width], scale, shift, eps)
    return x


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    return {
        **get_decompositions([getattr(aten, name) for name in _BY_PYTORCH.split()]),
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
