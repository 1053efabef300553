"""The operators of `com.microsoft` that ONNX Runtime's optimisers and quantisers leave in published files.

ONNX Runtime defines them. The table names every input and attribute of its schemas, and any other is refused.
"""

from kernelgen.graph.operators import quantised
from kernelgen.graph.operators.call import OPERATORS
from kernelgen.graph.operators.declaring import ANY_NUMBER, Schema
from kernelgen.graph.operators.microsoft import attention, blocks, fused, grouped, qlinear
from kernelgen.graph.operators.reductions import layer_norm, rms_norm

DOMAIN = "com.microsoft"
IN_ONNX_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization")  # the first in opsets before ONNX had it

_EPSILON = "epsilon:float?"
_NORM = f"{_EPSILON} axis? stash_type?"
_MASKED = "num_heads scale:float? mask_filter_value:float? unidirectional?"
_MATMUL = "alpha:float? transA? transB?"
_WINDOW = "pads:ints? strides:ints? auto_pad:string?"
_CONV = f"{_WINDOW} kernel_shape:ints? dilations:ints? group?"
_UNARY = "X X_scale X_zero_point? Y_scale Y_zero_point?"
_BINARY = "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?"

SCHEMAS = {
    "Attention": Schema(
        attention.attention,
        "input:3 weights:2 bias:1? mask_index:1234? past:5? attention_bias:4? past_sequence_length?",
        f"{_MASKED} qkv_hidden_sizes:ints? past_present_share_buffer? do_rotary? rotary_embedding_dim?",
    ),
    "MultiHeadAttention": Schema(
        attention.multi_head_attention,
        "query:35 key:345? value:34? bias:1? key_padding_mask:123? attention_bias:4? past_key:4? past_value:4?"
        " past_sequence_length? cache_indirection:3?",
        _MASKED,
    ),
    "GroupQueryAttention": Schema(
        grouped.group_query_attention,
        "query:3 key:3? value:3? past_key:4? past_value:4? seqlens_k total_sequence_length cos_cache:2? sin_cache:2?"
        " position_ids:2? attention_bias:4? head_sink:1? k_scale? v_scale? q_norm_weight:1? k_norm_weight:1?"
        " query_seqlens?",
        "num_heads kv_num_heads scale:float? softcap:float? causal? local_window_size? sliding_window_cache? do_rotary?"
        " rotary_interleaved? smooth_softmax? qk_output? k_quant_type:string? v_quant_type:string? kv_cache_bit_width?"
        " qk_norm_epsilon:float? q_norm_epsilon:float? k_norm_epsilon:float?",
    ),
    "RotaryEmbedding": Schema(
        attention.rotary_embedding,
        "input:34 position_ids:012 cos_cache:2 sin_cache:2",
        "num_heads? rotary_embedding_dim? interleaved? scale:float? is_packed_batching?",
    ),
    "LayerNormalization": Schema(layer_norm, "X Scale B?", _NORM),
    "SimplifiedLayerNormalization": Schema(rms_norm, "X scale", _NORM),
    "SkipLayerNormalization": Schema(fused.skip_layer_norm, "input skip gamma beta? bias?", _EPSILON),
    "SkipSimplifiedLayerNormalization": Schema(fused.skip_rms_norm, "input skip gamma bias?", _EPSILON),
    "EmbedLayerNormalization": Schema(
        fused.embed_layer_norm,
        "input_ids:2 segment_ids:2? word_embedding:2 position_embedding:2 segment_embedding:2? gamma beta mask:2?"
        " position_ids:2?",
        f"{_EPSILON} mask_index_type?",
    ),
    "Gelu": Schema(fused.bias_gelu, "X"),
    "BiasGelu": Schema(fused.bias_gelu, "A B"),
    "FastGelu": Schema(fused.fast_gelu, "X bias?"),
    "QuickGelu": Schema(fused.quick_gelu, "X", "alpha:float?"),
    "FusedMatMul": Schema(fused.matmul, "A B", f"{_MATMUL} transBatchA? transBatchB?"),
    "TransposeMatMul": Schema(fused.matmul, "A B", _MATMUL),
    "FusedGemm": Schema(
        fused.gemm,
        "A B C?",
        f"{_MATMUL} beta:float? activation:string? activation_alpha:float? activation_beta:float?"
        " activation_gamma:float?",
    ),
    "FusedConv": Schema(fused.conv, "X W B? Z?", f"{_CONV} activation:string? activation_params:floats?"),
    "CDist": Schema(fused.distances, "A:2 B:2", "metric:string?"),
    "QuantizeLinear": Schema(quantised.quantize, "x y_scale y_zero_point?", "axis?"),
    "DequantizeLinear": Schema(quantised.dequantize, "x x_scale x_zero_point?", "axis?"),
    "QLinearAdd": Schema(qlinear.on_real_values("Add"), _BINARY),
    "QLinearMul": Schema(qlinear.on_real_values("Mul"), _BINARY),
    "QLinearSigmoid": Schema(qlinear.on_real_values("Sigmoid"), _UNARY),
    "QLinearLeakyRelu": Schema(qlinear.on_real_values("LeakyRelu", alpha=0.01), _UNARY, "alpha:float?"),
    "QLinearSoftmax": Schema(qlinear.on_real_values("Softmax", axis=-1), _UNARY, "axis? opset"),
    "QLinearGlobalAveragePool": Schema(qlinear.on_real_values("GlobalAveragePool"), _UNARY, "channels_last?"),
    "QLinearAveragePool": Schema(
        qlinear.on_real_values("AveragePool", auto_pad="NOTSET"),
        _UNARY,
        f"{_WINDOW} kernel_shape:ints ceil_mode? count_include_pad? channels_last?",
    ),
    "QLinearConcat": Schema(qlinear.concatenate, f"Y_scale Y_zero_point {ANY_NUMBER}", "axis"),
    "QLinearWhere": Schema(
        qlinear.select, "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point"
    ),
    "QLinearConv": Schema(
        qlinear.conv, "x x_scale x_zero_point w w_scale w_zero_point y_scale y_zero_point B?", f"{_CONV} channels_last?"
    ),
    "NhwcMaxPool": Schema(qlinear.max_pool, "x", f"{_WINDOW} kernel_shape:ints dilations:ints? ceil_mode?"),
    "QGemm": Schema(
        qlinear.gemm, "A:2 a_scale a_zero_point B:2 b_scale b_zero_point? C? y_scale? y_zero_point?", _MATMUL
    ),
    "MatMulIntegerToFloat": Schema(qlinear.matmul, "A B a_scale b_scale a_zero_point? b_zero_point? bias?"),
    "DynamicQuantizeMatMul": Schema(qlinear.dynamic_matmul, "A B b_scale b_zero_point? bias?"),
    "DynamicQuantizeLSTM": Schema(
        qlinear.lstm,
        "X:3 W:3 R:3 B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale R_zero_point",
        "activations:strings? activation_alpha:floats? activation_beta:floats? clip:float? direction:string?"
        " hidden_size? input_forget?",
    ),
    "QAttention": Schema(
        qlinear.attention,
        "input:3 weight:2 bias:1 input_scale weight_scale mask_index:1234? input_zero_point? weight_zero_point?"
        " past:5?",
        f"{_MASKED} past_present_share_buffer? do_rotary?",
    ),
    "QEmbedLayerNormalization": Schema(
        qlinear.embed_layer_norm,
        "input_ids:2 segment_ids:2? word_embedding_quant:2 position_embedding_quant:2 segment_embedding:2? gamma_quant"
        " beta_quant mask:2? word_embedding_scale position_embedding_scale segment_embedding_scale? gamma_scale"
        " beta_scale word_embedding_zero_point position_embedding_zero_point segment_embedding_zero_point?"
        " gamma_zero_point beta_zero_point",
        _EPSILON,
    ),
    "MatMulNBits": Schema(
        blocks.matmul_n_bits,
        "A B scales zero_points? g_idx:1? bias?",
        "K N block_size bits? accuracy_level? weight_prepacked?",
    ),
    "MatMulBnb4": Schema(blocks.matmul_bnb4, "A B absmax", "K N block_size quant_type transB? training_mode?"),
    "GatherBlockQuantized": Schema(
        blocks.gather_block_quantized,
        "data indices scales zero_points?",
        "bits? block_size? gather_axis? quantize_axis?",
    ),
}
OPERATORS.update({f"{DOMAIN}.{name}": schema.translate for name, schema in SCHEMAS.items()})
