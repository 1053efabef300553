"""The operators of `com.microsoft` that ONNX Runtime's optimisers and quantisers leave in published files."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen.config.base import quoted
from kernelgen.graph.compression import linear
from kernelgen.graph.errors import Refused
from kernelgen.graph.operators import heads, quantised
from kernelgen.graph.operators.call import OPERATORS, Call, Item
from kernelgen.graph.operators.elementwise import gelu, leaky
from kernelgen.graph.operators.images import biased, convolution
from kernelgen.graph.operators.indexing import gather
from kernelgen.graph.operators.linear import gemm, transposed
from kernelgen.graph.operators.reductions import layer_norm, rms_norm
from kernelgen.graph.operators.schemas import typed
from kernelgen.graph.operators.shapes import split
from kernelgen.graph.primitives import clip, concat, full, iota, reduce, where
from kernelgen.graph.tensors import Tensor
from kernelgen.graph.views import move_axis, reshape, squeeze

DOMAIN = "com.microsoft"
IN_ONNX_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization")  # the first in opsets before ONNX had it
_TYPES = {  # of the attributes that are no int
    **dict.fromkeys(["alpha", "beta", "epsilon", "scale", "softcap", "mask_filter_value"], "FLOAT"),
    **dict.fromkeys(["activation_alpha", "activation_beta", "clip"], "FLOAT"),
    **dict.fromkeys(["pads", "strides", "dilations", "kernel_shape", "qkv_hidden_sizes"], "INTS"),
    **{"activation": "STRING", "auto_pad": "STRING", "activation_params": "FLOATS"},
    **{"direction": "STRING", "activations": "STRINGS"},
}
_NEUTRAL = {
    "qk_output": (0, -1),
    "smooth_softmax": (0, -1),
    "causal": (1,),
    "k_quant_type": ("NONE",),
    "v_quant_type": ("NONE",),
}
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x, *_: x,
    "Relu": lambda x, *_: x.apply("max", 0),
    "Tanh": lambda x, *_: x.apply("tanh"),
    "Sigmoid": lambda x, *_: x.apply("logistic"),
    "LeakyRelu": lambda x, *more: leaky(x, more[0]),
    "Clip": clip,
    "HardSigmoid": lambda x, *more: clip(x * more[0] + more[1], 0, 1),
}


def _skip_norm(n: Call, x: Tensor, skip: Tensor, scale: Tensor, *more: Tensor | None) -> tuple[Tensor, ...]:
    simplified, n = "Simplified" in n.node.op, _with(n, epsilon=n.get("epsilon", 1e-12))
    shift, bias = (*[None] * simplified, *more, None, None)[:2]
    total = (x + bias if bias else x) + skip
    y, *statistics = rms_norm(n, total, scale) if simplified else layer_norm(n, total, scale, shift)
    return y, statistics[0], statistics[-1], total


def _embed_norm(n: Call, ids: Tensor, segments: Tensor | None, *more: Any) -> tuple[Tensor, ...]:
    (words, places, kinds, scale, shift), (mask, positions) = more[:5], (*more[5:], None, None)[:2]
    total = gather(words, 0, ids) + gather(places, 0, positions or iota(n.graph, ids.shape[1]))
    total = total + gather(kinds, 0, segments) if segments else total
    lengths = (
        squeeze(reduce("add", mask.to("bool").to("s32"), [1]), 1) if mask else full(n.graph, ids.shape[:1], 0, "s32")
    )
    return layer_norm(_with(n, epsilon=n.get("epsilon", 1e-12)), total, scale, shift)[0], lengths, total


def _with(n: Call, **attributes: Any) -> Call:
    return dataclasses.replace(n, attributes=n.attributes | attributes)


def _as(n: Call, op: str, *inputs: Tensor | None, **defaults: Any) -> Any:
    """One of ONNX's operators, with this node's attributes."""
    node, opsets = n.node.model_copy(update={"op": op}), {"": n.get("opset", 13)}
    return OPERATORS[op](dataclasses.replace(n, node=node, opsets=opsets, attributes=defaults | n.attributes), *inputs)


def _fused_matmul(n: Call, *factors: Tensor) -> Tensor:
    a, b = (
        transposed(move_axis(x, 0, -2) if n[f"transBatch{side}"] else x, n[f"trans{side}"] and x.rank > 1)
        for x, side in zip(factors, "AB", strict=True)
    )
    return linear(a, b) * float(n.get("alpha", 1))


def _fused_conv(n: Call, x: Tensor, weights: Tensor, bias: Tensor | None = None, added: Tensor | None = None) -> Any:
    y = biased(convolution(n, x, weights), bias)
    return n.choice("activation", _ACTIVATIONS, "")(y + added if added else y, *n.get("activation_params", ()))


def _fused_gemm(n: Call, *inputs: Any) -> Any:
    return n.choice("activation", _ACTIVATIONS, "")(gemm(n, *inputs), n["activation_alpha"], n["activation_beta"])


def _on_real_values(op: str, **defaults: Any) -> Callable[..., Tensor]:
    """One of ONNX's operators, between each input's scale and zero point and then the result's."""

    def translate(n: Call, *inputs: Any) -> Tensor:
        count = (len(inputs) - 1) // 3
        real = [quantised.dequantize(n, *inputs[3 * i : 3 * i + 3]) for i in range(count)]
        y = _as(n, op, *(move_axis(x, -1, 1) if n["channels_last"] else x for x in real), **defaults)
        return quantised.requantised(
            move_axis(y, 1, -1) if n["channels_last"] else y, *inputs[3 * count :], like=inputs[0]
        )

    return translate


def _qlinear_concat(n: Call, scale: Tensor, zero: Tensor, *inputs: Tensor) -> Tensor:
    real = (quantised.dequantize(n, *inputs[i : i + 3]) for i in range(0, len(inputs), 3))
    return concat([quantised.requantised(x, scale, zero, like=zero) for x in real], n["axis"])


def _qgemm(n: Call, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, *more: Any) -> Tensor:
    b_scale, b_zero, bias, scale, zero = (*more, None, None, None)[:5]
    y = quantised.matmul_integer(n, transposed(a, n["transA"]), transposed(b, n["transB"]), a_zero, b_zero).to("f32")
    y = (y + bias.to("f32") if bias else y) * (a_scale * b_scale * n.get("alpha", 1))
    return quantised.requantised(y, scale, zero, like=a) if scale else y


def _integer_to_float(n: Call, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *more: Tensor | None) -> Tensor:
    a_zero, b_zero, bias = (*more, None, None, None)[:3]
    y = quantised.matmul_integer(n, a, b, a_zero, b_zero).to(a_scale.dtype) * (a_scale * b_scale)
    return y + bias if bias else y


def _dynamic_matmul(n: Call, x: Tensor, b: Tensor, b_scale: Tensor, *more: Tensor | None) -> Tensor:
    a, a_scale, a_zero = quantised.dynamic_quantize(n, x)
    return _integer_to_float(n, a, b, a_scale, b_scale, a_zero, *more)


def _dynamic_lstm(n: Call, x: Tensor, w: Tensor, r: Tensor, *more: Any) -> tuple[Tensor, ...]:
    """On the dequantised weights. Each direction has one scale and zero point, or one for each column."""

    def real(codes: Tensor, *tables: Tensor) -> Tensor:
        scale, zero = (reshape(each, (codes.shape[0], 1, each.count // codes.shape[0])) for each in tables)
        return transposed((codes.to("f32") - zero.to("f32")) * scale)

    return tuple(_as(n, "LSTM", x, real(w, *more[5:7]), real(r, *more[7:9]), *more[:5], direction="forward"))


def _quantised_attention(n: Call, x: Tensor, weights: Tensor, bias: Tensor, *more: Any) -> tuple[Tensor, ...]:
    (x_scale, scale), (mask, x_zero, zero, past) = more[:2], (*more[2:], None, None, None, None)[:4]
    joint = _integer_to_float(n, x, weights, x_scale, scale, x_zero, zero, bias)
    return heads.projected_attention(n, split(joint, 2, [joint.shape[2] // 3] * 3), mask, past, None)


def _quantised_embed_norm(n: Call, ids: Tensor, segments: Tensor | None, *more: Any) -> tuple[Tensor, ...]:
    tables = zip(more[:5], more[6:11], more[11:], strict=True)
    real = (codes and quantised.dequantize(n, codes, scale, zero) for codes, scale, zero in tables)
    return _embed_norm(n, ids, segments, *real, more[5])[:2]


def _qlinear_where(n: Call, condition: Tensor, *inputs: Tensor) -> Tensor:
    real = where(condition, quantised.dequantize(n, *inputs[:3]), quantised.dequantize(n, *inputs[3:6]))
    return quantised.requantised(real, *inputs[6:], like=inputs[0])


def _qlinear_conv(n: Call, x: Tensor, *more: Tensor | None) -> Tensor:
    y = _as(n, "QLinearConv", move_axis(x, -1, 1) if n["channels_last"] else x, *more)
    return move_axis(y, 1, -1 if n["channels_last"] else 1)


def _channels_last_max_pool(n: Call, x: Tensor) -> Tensor:
    return move_axis(_as(n, "MaxPool", move_axis(x, -1, 1), auto_pad="NOTSET")[0], 1, -1)


_WINDOW = "pads strides kernel_shape auto_pad"
_MASKED = "num_heads scale mask_filter_value unidirectional"
# name: the translation, the most inputs, and the attributes that it honours
_OPERATORS: dict[str, tuple[Callable[..., Any], int, str]] = {
    "Attention": (heads.attention, 6, f"{_MASKED} qkv_hidden_sizes"),
    "MultiHeadAttention": (heads.multi_head_attention, 8, _MASKED),
    "GroupQueryAttention": (
        heads.group_query_attention, 11,
        "num_heads kv_num_heads scale softcap do_rotary rotary_interleaved local_window_size",
    ),
    "RotaryEmbedding": (heads.rotary_embedding, 4, "num_heads rotary_embedding_dim interleaved scale"),
    "LayerNormalization": (layer_norm, 3, "axis epsilon stash_type"),
    "SimplifiedLayerNormalization": (rms_norm, 2, "axis epsilon stash_type"),
    "SkipLayerNormalization": (_skip_norm, 5, "epsilon"),
    "SkipSimplifiedLayerNormalization": (_skip_norm, 4, "epsilon"),
    "EmbedLayerNormalization": (_embed_norm, 9, "epsilon mask_index_type"),
    "Gelu": (lambda n, x: gelu(x), 1, ""),
    "BiasGelu": (lambda n, x, bias: gelu(x + bias), 2, ""),
    "FastGelu": (lambda n, x, bias=None: gelu(x + bias if bias else x, True), 2, ""),
    "QuickGelu": (lambda n, x: x * (x * n.get("alpha", 1.702)).apply("logistic"), 1, "alpha"),
    "FusedMatMul": (_fused_matmul, 2, "alpha transA transB transBatchA transBatchB"),
    "FusedGemm": (_fused_gemm, 3, "alpha beta transA transB activation activation_alpha activation_beta"),
    "FusedConv": (_fused_conv, 4, f"{_WINDOW} dilations group activation activation_params"),
    "QuantizeLinear": (quantised.quantize, 3, "axis"),
    "DequantizeLinear": (quantised.dequantize, 3, "axis"),
    "QLinearAdd": (_on_real_values("Add"), 8, ""),
    "QLinearMul": (_on_real_values("Mul"), 8, ""),
    "QLinearSigmoid": (_on_real_values("Sigmoid"), 5, ""),
    "QLinearLeakyRelu": (_on_real_values("LeakyRelu", alpha=0.01), 5, "alpha"),
    "QLinearSoftmax": (_on_real_values("Softmax", axis=-1), 5, "axis opset"),
    "QLinearGlobalAveragePool": (_on_real_values("GlobalAveragePool"), 5, "channels_last"),
    "QLinearAveragePool": (
        _on_real_values("AveragePool", auto_pad="NOTSET"), 5, f"{_WINDOW} ceil_mode count_include_pad channels_last",
    ),
    "QLinearConcat": (_qlinear_concat, 2**31, "axis"),
    "MatMulNBits": (quantised.matmul_n_bits, 6, "K N bits block_size accuracy_level"),
    "GatherBlockQuantized": (quantised.gather_block_quantized, 4, "bits block_size gather_axis quantize_axis"),
    "QGemm": (_qgemm, 9, "alpha transA transB"),
    "MatMulIntegerToFloat": (_integer_to_float, 7, ""),
    "DynamicQuantizeMatMul": (_dynamic_matmul, 5, ""),
    "DynamicQuantizeLSTM": (
        _dynamic_lstm, 12, "activations activation_alpha activation_beta clip direction hidden_size input_forget",
    ),
    "QAttention": (_quantised_attention, 9, _MASKED),
    "QEmbedLayerNormalization": (_quantised_embed_norm, 18, "epsilon"),
    "QLinearWhere": (_qlinear_where, 9, ""),
    "QLinearConv": (_qlinear_conv, 9, f"{_WINDOW} dilations group channels_last"),
    "NhwcMaxPool": (_channels_last_max_pool, 1, f"{_WINDOW} dilations ceil_mode"),
    "MatMulBnb4": (quantised.matmul_bnb4, 3, "K N block_size quant_type transB"),
}  # fmt: skip
OPERATORS.update({f"{DOMAIN}.{name}": function for name, (function, _, _) in _OPERATORS.items()})


def prepare(call: Call, inputs: Sequence[Item]) -> Sequence[Item]:
    """Checks the node, fills in its attributes, and gives the inputs up to the last that is there."""
    _, most, honoured = _OPERATORS[call.node.op]
    if any(inputs[most:]) or not all(x is None or isinstance(x, Tensor) for x in inputs):
        raise Refused(f"only tensors, and only its first {most} inputs, are supported")
    for name, value in call.node.attributes.items():
        if name in honoured.split():
            is_list = name in ("activation_alpha", "activation_beta") and "activations" in honoured
            call.attributes[name] = typed(name, value, _TYPES.get(name, "INT") + "S" * is_list)
        elif value not in _NEUTRAL.get(name, (0,)):
            raise Refused(f"its attribute {quoted(name)} is not supported")
    return inputs[:most]
