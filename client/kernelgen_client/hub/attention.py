"""An implementation for Transformers' attention interface, in the form that the graph compiler fuses best.

Keys are not repeated for grouped queries, and a mask stays a comparison of indices, so hidden keys can be skipped.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from kernelgen_client.torch.builder import Builder, OnnxValue
from kernelgen_client.torch.operators.table import rule

IMPLEMENTATION = "kernelgen"


class _Visible(NamedTuple):
    """The keys that each query sees, or None for all. It is no tensor, so no model can take it for a bias."""

    keys: Tensor | None


def _mask(mask_function: Callable[..., Any] = causal_mask_function, **sizes: Any) -> _Visible:
    if mask_function is bidirectional_mask_function and sizes.get("attention_mask") is None:
        return _Visible(None)
    never_none = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return _Visible(sdpa_mask(mask_function=mask_function, **sizes | never_none))


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Visible | Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The arguments mean what they do in Transformers' own implementations."""
    if s_aux is not None:
        raise NotImplementedError("its attention has sinks")
    biases = [] if position_bias is None else [position_bias]
    visible = None
    if isinstance(attention_mask, _Visible):
        visible = attention_mask.keys
    elif attention_mask is None:
        if getattr(module, "is_causal", True) if is_causal is None else is_causal:
            past = key.shape[2] - query.shape[2]
            visible = torch.arange(key.shape[2]) <= torch.arange(query.shape[2])[:, None] + past
    elif attention_mask.dtype == torch.bool:
        visible = attention_mask
    else:
        biases.append(attention_mask)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    return attend(query, key, value, visible, biases, float(scale), float(softcap or 0)), None


@torch.library.custom_op("kernelgen::attend", mutates_args=())
def attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, biases: list[Tensor], scale: float, cap: float
) -> Tensor:
    """From `[batch, heads, length, size]` to `[batch, length, heads, size]`. The op is only ever traced."""
    raise NotImplementedError


@attend.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))


@rule("kernelgen::attend")
def _translate(
    _: Builder,
    q: OnnxValue,
    k: OnnxValue,
    v: OnnxValue,
    visible: OnnxValue | None,
    biases: list[OnnxValue],
    scale: float,
    cap: float,
) -> OnnxValue:
    """The query heads that share a key head become more rows of that head."""
    batch, heads, length, depth = q.sizes()
    shared = k.size(1)
    keys = k.size(2)
    rows = heads // shared * length

    def as_rows(x: OnnxValue, columns: Any) -> OnnxValue:
        return x.expand([batch, heads, length, columns]).reshape([batch, shared, rows, columns])

    scores = as_rows(q, depth).apply("MatMul", k.permute([0, 1, 3, 2])) * scale
    if cap:
        scores = (scores / cap).apply("Tanh") * cap
    for bias in biases:
        scores = scores + as_rows(bias, keys)
    if visible is not None:
        scores = as_rows(visible, keys).where(scores, -math.inf)
    mixed = scores.apply("Softmax").apply("MatMul", v)
    return mixed.reshape([batch, heads, length, v.size(3)]).permute([0, 2, 1, 3])


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
