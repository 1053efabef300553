"""Products, convolutions, pooling, attention and recurrent layers."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelgen_client.torch.builder import Builder, OnnxValue, Untranslatable
from kernelgen_client.torch.operators.pointwise import scaled
from kernelgen_client.torch.operators.reductions import reduced
from kernelgen_client.torch.operators.table import rule, rules

PRODUCT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# ONNX's operator and attributes for each of PyTorch's modes, and the order in which it wants PyTorch's gates.
_CELLS: dict[str, tuple[str, dict[str, Any], tuple[int, ...]]] = {
    "RNN_TANH": ("RNN", {}, (0,)),
    "RNN_RELU": ("RNN", {"activations": ["Relu"]}, (0,)),
    "GRU": ("GRU", {"linear_before_reset": 1}, (1, 0, 2)),
    "LSTM": ("LSTM", {}, (0, 3, 1, 2)),
}


def _require_kernel(g: Builder) -> None:
    if g.dtype not in PRODUCT_TYPES:
        raise Untranslatable(f"there is no such kernel for {g.dtype}")


@rule("mm bmm mv dot")
def _product(g: Builder, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    _require_kernel(g)
    return a.apply("MatMul", b)


@rule("addmm baddbmm addmv")
def _product_and_sum(g: Builder, bias: OnnxValue, a: OnnxValue, b: OnnxValue, beta: Any, alpha: Any) -> OnnxValue:
    product = scaled(_product(g, a, b), alpha)
    return product if beta == 0 else product + scaled(bias, beta)


def _each(setting: Sequence[int], rank: int) -> list[int]:
    """One number may stand for all axes."""
    return [int(number) for number in setting] * (rank // len(setting))


@rule("convolution")
def _convolution(g: Builder, x: OnnxValue, weight: OnnxValue, bias: OnnxValue | None, *settings: Any) -> OnnxValue:
    _require_kernel(g)
    stride, padding, dilation, transposed, extra, groups = settings
    rank = x.rank - 2
    if None in weight.shape or 0 in weight.shape:
        raise Untranslatable("the shape of its weights is free or empty")
    window = {"strides": _each(stride, rank), "pads": 2 * _each(padding, rank), "dilations": _each(dilation, rank)}
    if transposed:
        return x.apply("ConvTranspose", weight, bias, group=groups, output_padding=_each(extra, rank), **window)
    return x.apply("Conv", weight, bias, group=groups, **window)


def _pooled(op: str, rank: int, x: OnnxValue, kernel: Any, stride: Any, padding: Any, **more: Any) -> OnnxValue:
    """The batch's axis may be missing."""
    if not x.dtype.is_floating_point:
        raise Untranslatable(f"there is no such kernel for {x.dtype}")
    window = {"kernel_shape": _each(kernel, rank), "strides": _each(stride or kernel, rank)}
    is_batch = x.rank == rank + 2
    y = (x if is_batch else x.unsqueeze(0)).apply(op, pads=2 * _each(padding, rank), **window, **more)
    return y if is_batch else y.apply("Squeeze", [0])


def _max_pool(rank: int, _: Builder, x: OnnxValue, *settings: Any) -> tuple[OnnxValue]:
    *window, dilation, ceil = settings
    return (_pooled("pytorch.MaxPool", rank, x, *window, dilations=_each(dilation, rank), ceil_mode=ceil),)


def _average_pool(rank: int, _: Builder, x: OnnxValue, *settings: Any) -> OnnxValue:
    *window, ceil, counts_padding, divisor = settings
    counts_padding = counts_padding and any(window[2])
    if divisor or (ceil and counts_padding):
        raise Untranslatable("its divisor is none of ONNX's")
    return _pooled("AveragePool", rank, x, *window, ceil_mode=ceil, count_include_pad=counts_padding)


rules({f"max_pool{rank}d_with_indices": functools.partial(_max_pool, rank) for rank in (2, 3)})
rules({f"avg_pool{rank}d": functools.partial(_average_pool, rank) for rank in (2, 3)})


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(g: Builder, x: OnnxValue, counts: Sequence[Any]) -> OnnxValue:
    """Pool one axis at a time: each window sums the elements between its ends."""
    y = x.precise()
    for axis, count in enumerate(counts, x.rank - len(counts)):
        size = x.size(axis)
        later = range(2, x.rank - axis + 1)
        window = g.range(count).unsqueeze(1, *later)
        place = g.range(size).unsqueeze(0, *later)
        start = window * size / count
        end = ((window + 1) * size + count - 1) / count
        total = reduced("Sum", ((place >= start) & (place < end)).where(y.unsqueeze(axis), 0), [axis + 1])
        y = (total / (end - start)).apply("Squeeze", [axis + 1])
    return y


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(g: Builder, q: OnnxValue, k: OnnxValue, v: OnnxValue, *settings: Any) -> tuple[OnnxValue]:
    """In grouped-query attention, the query heads that share a key head become more rows of that head."""
    _require_kernel(g)
    _, is_causal, mask, scale = settings
    batch, heads, length, depth = q.sizes()
    keys = k.size(2)
    is_grouped = q.shape[1] != k.shape[1] or q.shape[1] is None

    def by_keys(x: OnnxValue, last: Any) -> OnnxValue:
        if not is_grouped:
            return x
        rows = g.cast(heads, torch.int64) / k.size(1) * length
        return x.expand([batch, heads, length, last]).reshape([batch, k.size(1), rows, last])

    scores = by_keys(q.precise(), depth).apply("MatMul", k.precise().permute([0, 1, 3, 2]))
    scores = scores * (1 / g.cast(depth, scores.dtype).apply("Sqrt") if scale is None else scale)
    if is_causal:
        scores = by_keys(g.range(keys) <= g.range(length).unsqueeze(1), keys).where(scores, -math.inf)
    weights = scores.apply("Softmax") if mask is None else (scores + by_keys(mask, keys)).apply("pytorch.Softmax")
    return (weights.apply("MatMul", v.precise()).reshape([batch, heads, length, v.size(3)]),)


@rule("kernelgen::recur")
def _recur(
    g: Builder, mode: str, x: OnnxValue, states: list[OnnxValue], weights: list[OnnxValue], reverse: bool
) -> list[OnnxValue]:
    op, attributes, order = _CELLS[mode]
    hidden = weights[1].size(1)
    w, r, *biases = (
        g.op("Concat", *(each.slice(0, gate * hidden, (gate + 1) * hidden) for gate in order), axis=0).unsqueeze(0)
        for each in weights
    )
    bias = g.op("Concat", *biases, axis=1) if biases else None
    inputs = x, w, r, bias, None, *(z.unsqueeze(0) for z in states)
    y, *last = g.results(1 + len(states), op, *inputs, direction="reverse" if reverse else "forward", **attributes)
    return [y.apply("Squeeze", [1]), *(z.apply("Squeeze", [0]) for z in last)]
