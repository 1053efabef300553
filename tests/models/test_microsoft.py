"""The operators of com.microsoft, against ONNX Runtime, which defines them."""

import numpy as np
import pytest

from kernelgen.graph.operators import declaring, microsoft
from kernelgen_client import ConfigError
from support import needs
from support.graphs import MICROSOFT, Net, assert_close, by_onnxruntime, floats, run_guarded, session, single, thorough

BATCH, LENGTH, PAST, HEADS, SIZE = 2, 5, 3, 2, 16
WIDTH = HEADS * SIZE
X, K, V = (floats(BATCH, LENGTH, WIDTH, seed=seed) for seed in range(3))
SCALE, SHIFT, BIAS = (floats(WIDTH, seed=seed) for seed in range(3))
QKV, QKV_BIAS = floats(WIDTH, 3 * WIDTH) / 6, floats(3 * WIDTH)
PAST_K, PAST_V = (floats(BATCH, HEADS, PAST, SIZE, seed=seed) for seed in range(2))
ADDED, IMAGE = floats(BATCH, HEADS, LENGTH, LENGTH), floats(1, 4, 6, 6)
PADDED = np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
IDS = np.int32([[1, 5, 0, 8, 8], [3, 2, 7, 7, 4]])
COS, SIN = np.cos(floats(20, SIZE // 2)), np.sin(floats(20, SIZE // 2))
ONE_HEAD = K[..., :SIZE], V[..., :SIZE]
ATTENDS, GROUPS = {"num_heads": HEADS}, {"num_heads": HEADS, "kv_num_heads": 1}


def codes(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(dtype)


A, B, CODES = codes(5, 12), codes(12, 7, dtype=np.int8) // 2, codes(1, 4, 6, 6)
IN, OTHER, OUT = (0.02, np.uint8(120)), (0.03, np.uint8(100)), (0.05, np.uint8(128))
PROJECTED = codes(BATCH, LENGTH, WIDTH), codes(WIDTH, 3 * WIDTH, dtype=np.int8) // 2, QKV_BIAS, 0.02
_seen = set()


def case(op, *inputs, outputs=1, **attributes):
    """An operator's first case always runs."""
    marks = [pytest.mark.thorough] * (op in _seen)
    _seen.add(op)
    return pytest.param(op, inputs, outputs, attributes, id=op, marks=marks)


CASES = [
    case("Attention", X, QKV, QKV_BIAS, PADDED, None, ADDED, **ATTENDS),
    case("Attention", X, QKV, QKV_BIAS, np.int32([3, 5]), scale=0.1, **ATTENDS),
    case("Attention", X, QKV, QKV_BIAS, np.int32([4, 5, 1, 2]), **ATTENDS),
    case("Attention", X, QKV, QKV_BIAS, np.tril(np.ones((BATCH, LENGTH, LENGTH), np.int32)), **ATTENDS),
    case("Attention", X, QKV, QKV_BIAS, None, np.stack([PAST_K, PAST_V]), unidirectional=1, outputs=2, **ATTENDS),
    case("Attention", X, QKV[:, :80], QKV_BIAS[:80], qkv_hidden_sizes=[32, 32, 16], **ATTENDS),
    case("CDist", X[0], K[1], metric="euclidean"),
    case("MultiHeadAttention", X, K, V, QKV_BIAS, PADDED, ADDED[:1], **ATTENDS),
    case("MultiHeadAttention", X, K, V, None, None, None, PAST_K, PAST_V, unidirectional=1, outputs=3, **ATTENDS),
    case("MultiHeadAttention", X, PAST_K, PAST_V, **ATTENDS),
    case("MultiHeadAttention", X, K, V, None, np.int32([2, 4]), **ATTENDS),
    case("GroupQueryAttention", X, *ONE_HEAD, None, None, np.int32([4, 4]), np.int32(5), outputs=3, **GROUPS),
    case(
        "GroupQueryAttention", X[:, :1], *(x[:, :1] for x in ONE_HEAD), PAST_K[:, :1], PAST_V[:, :1], np.int32([3, 3]),
        np.int32(4), COS, SIN, do_rotary=1, softcap=2.0, outputs=3, **GROUPS,
    ),
    case(
        "GroupQueryAttention", np.concatenate([X, *ONE_HEAD], 2)[:1], None, None, PAST_K[:1, :1], PAST_V[:1, :1],
        np.int32([7]), np.int32(8), COS, SIN, do_rotary=1, rotary_interleaved=1, local_window_size=3, outputs=3,
        **GROUPS,
    ),
    case("RotaryEmbedding", X, IDS.astype(np.int64), COS, SIN),
    case("RotaryEmbedding", PAST_K, np.int64([4]), COS, SIN, interleaved=1),
    case("RotaryEmbedding", X, IDS.astype(np.int64), COS[:, :4], SIN[:, :4], rotary_embedding_dim=8, **ATTENDS),
    case("LayerNormalization", X, SCALE, SHIFT, epsilon=0.1, axis=-1),
    case("SimplifiedLayerNormalization", X, SCALE, epsilon=0.1, axis=-1),
    case("SkipLayerNormalization", X, K, SCALE, SHIFT, BIAS, outputs=["y", "", "", "sum"]),
    case("SkipLayerNormalization", X, K[0], SCALE, epsilon=0.1),
    case("SkipSimplifiedLayerNormalization", X, K, SCALE, BIAS, epsilon=0.1, outputs=["y", "", "", "sum"]),
    case(
        "EmbedLayerNormalization", IDS, IDS % 2, floats(9, WIDTH), floats(8, WIDTH), floats(2, WIDTH), SCALE, SHIFT,
        PADDED, outputs=3,
    ),
    case(
        "EmbedLayerNormalization", IDS, None, floats(9, WIDTH), floats(8, WIDTH), None, SCALE, SHIFT, None, IDS[:1] % 7,
        outputs=2,
    ),
    case("Gelu", X),
    case("BiasGelu", X, BIAS),
    case("FastGelu", X, BIAS),
    case("QuickGelu", X, alpha=1.3),
    case("FusedMatMul", X, K, transB=1, alpha=0.5),
    case("FusedMatMul", floats(4, 2, 3), floats(4, 2, 5), transA=1, transBatchA=1, transBatchB=1),
    case("TransposeMatMul", X, K, transA=1),
    case("FusedGemm", X[0], QKV, QKV_BIAS, beta=0.5, activation="LeakyRelu", activation_alpha=0.2),
    case("FusedGemm", X[0], K[0], transB=1, activation="HardSigmoid", activation_alpha=0.2, activation_beta=0.4),
    case("FusedConv", IMAGE, floats(4, 2, 3, 3), floats(4), IMAGE * 2, group=2, pads=[1] * 4, activation="Relu"),
    case("FusedConv", IMAGE, floats(3, 4, 1, 1), activation="Clip", activation_params=[-1.0, 2.0]),
    case("QuantizeLinear", X, *IN),
    case("DequantizeLinear", A, abs(floats(12)), codes(12), axis=1),
    case("QLinearAdd", A, *IN, codes(12), *OTHER, *OUT),
    case("QLinearMul", A, *IN, codes(5, 12, seed=1), *OTHER, *OUT),
    case("QLinearSigmoid", A, *IN, 1 / 256, np.uint8(0)),
    case("QLinearLeakyRelu", A, *IN, *OUT, alpha=0.3),
    case("QLinearSoftmax", A, *IN, 1 / 256, np.uint8(0), axis=-1, opset=13),
    case("QLinearGlobalAveragePool", CODES, *IN, *OTHER, channels_last=1),
    case("QLinearAveragePool", CODES, *IN, *OTHER, kernel_shape=[2, 1], strides=[2, 1], pads=[1, 0, 0, 0]),
    case("QLinearConcat", *OUT, A, *IN, codes(5, 3), *OTHER, axis=1),
    case("QGemm", A, *IN, B.T, abs(floats(7)) / 99, np.zeros(7, np.int8), np.arange(7, dtype=np.int32), transB=1),
    case("QGemm", A, *IN, B, 0.01, np.int8(0), None, *OUT, alpha=0.5),
    case("MatMulIntegerToFloat", A, B, 0.02, abs(floats(7)), np.uint8(9), codes(7, dtype=np.int8) // 9, floats(7)),
    case("MatMulNBits", X, codes(19, 2, 8), abs(floats(19, 2)) / 9, K=WIDTH, N=19, bits=4, block_size=16),
    case(
        "MatMulNBits", floats(1, 40), codes(7, 3, 8), abs(floats(21)), codes(14), None, floats(7),
        K=40, N=7, bits=4, block_size=16,
    ),
    case("MatMulNBits", X, codes(5, 1, 32), abs(floats(5, 1)) / 99, codes(5, 1), K=WIDTH, N=5, bits=8, block_size=32),
    case("GatherBlockQuantized", codes(9, 16), IDS - 4, abs(floats(9, 2)), bits=4, block_size=16),
    case("GatherBlockQuantized", codes(9, 32), IDS, abs(floats(9, 2)), codes(9, 2), bits=8, block_size=16),
    case("DynamicQuantizeMatMul", floats(2, 5, 12), B, abs(floats(7)), None, floats(7)),
    case("QAttention", *PROJECTED, 0.002, PADDED, np.uint8(120), np.int8(3), **ATTENDS),
    case(
        "QAttention", *PROJECTED, abs(QKV_BIAS) / 500, None, np.uint8(120), codes(3 * WIDTH, dtype=np.int8) // 9,
        np.stack([PAST_K, PAST_V]), unidirectional=1, outputs=2, **ATTENDS,
    ),
    case(
        "QEmbedLayerNormalization", IDS, IDS % 2, *(codes(rows, WIDTH) for rows in (9, 8, 2)), codes(WIDTH),
        codes(WIDTH, seed=1), PADDED, 0.01, 0.02, 0.03, 0.04, 0.05, *np.uint8([120, 130, 100, 3, 128]), outputs=2,
    ),
    case("QLinearWhere", A > 99, A, *IN, codes(12), *OTHER, *OUT),
    case("QLinearConv", CODES, *IN, codes(3, 6, 2, 2), 0.001, np.uint8(128), *OUT, channels_last=1, pads=[1] * 4),
    case("NhwcMaxPool", CODES, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 0, 0], ceil_mode=1),
    case("MatMulBnb4", X, codes(7 * WIDTH // 2), abs(floats(4)), K=WIDTH, N=7, block_size=64, quant_type=1),
    case("MatMulBnb4", floats(2, 9), codes(32), abs(floats(4)), K=9, N=7, block_size=16, quant_type=0),
]  # fmt: skip


def one_node(op, inputs, outputs, attributes):
    """The first input is fed, and so are those of three axes and more that are not codes. The others are weights."""
    net, first = Net(14), next(i for i, x in enumerate(inputs) if np.ndim(x))
    feeds = {f"x{i}": x for i, x in enumerate(inputs) if i == first or (np.ndim(x) > 2 and x.dtype.itemsize > 1)}
    net.inputs_like(feeds)
    given = (f"x{i}" if f"x{i}" in feeds else x for i, x in enumerate(inputs))
    domain = "" if op in microsoft.IN_ONNX_DOMAIN else MICROSOFT
    return net.model(*filter(None, net.node(op, *given, outputs=outputs, domain=domain, **attributes))), feeds


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), CASES)
def test_an_operator(op, inputs, outputs, attributes):
    model, feeds = one_node(op, inputs, outputs, attributes)
    (results,), expected = run_guarded(model, [feeds]), by_onnxruntime(model, feeds)
    if op.startswith(("QLinear", "QGemm")) and expected[0].dtype == np.uint8:  # a value near a half rounds either way
        assert results[0].dtype == np.uint8
        np.testing.assert_allclose(results[0].astype(int), expected[0], rtol=0, atol=1)
        assert np.mean(results[0] != expected[0]) < 0.1
    else:
        assert_close(results, expected)


@pytest.mark.parametrize("columns", [(), thorough((16,))], ids=["tensor", "columns"])
def test_a_quantised_lstm_is_the_lstm_of_its_real_weights(columns):
    """ONNX Runtime rounds the activations too, so it only shows that the weights are read the right way round."""
    x, bias, scale = floats(5, 2, 3), floats(2, 32), abs(floats(2, *columns)) / 400
    w, r = (codes(2, rows, 16, dtype=np.int8) // 2 for rows in (3, 4))
    zero, attributes = np.zeros(scale.shape, np.int8), {"direction": "bidirectional", "hidden_size": 4}
    model, feeds = one_node("DynamicQuantizeLSTM", (x, w, r, bias, *[None] * 4, *(scale, zero) * 2), 3, attributes)
    real = ((each * scale.reshape(2, 1, -1)).swapaxes(1, 2) for each in (w, r))
    (results,) = run_guarded(model, [feeds])
    assert_close(results, by_onnxruntime(single("LSTM", {"x": x}, *real, bias, outputs=3, **attributes), {"x": x}))
    assert_close(results, by_onnxruntime(model, feeds), 1e-2)


def test_every_operator_has_a_case():
    assert {each.id for each in CASES} | {"DynamicQuantizeLSTM"} == microsoft.SCHEMAS.keys()


def test_the_table_has_every_input_and_attribute_of_the_schemas():
    every = needs.module("onnxruntime").capi._pybind_state.get_all_operator_schema()
    theirs = {x.name: x for x in every if x.domain == ("" if x.name in microsoft.IN_ONNX_DOMAIN else MICROSOFT)}
    for op, ours in microsoft.SCHEMAS.items():
        assert len(declaring.fields(ours.inputs)) == len(theirs[op].inputs), op
        kinds = {name: (x.type.name.lower(), x.required) for name, x in theirs[op].attributes.items()}
        assert {x.name: (x.detail or "int", x.is_required) for x in declaring.fields(ours.attributes)} == kinds, op


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "reason"),
    [
        ("Attention", (X, QKV), ATTENDS | {"do_rotary": 1}, "do_rotary is not supported"),
        ("Attention", (X, QKV), ATTENDS | {"window": 0}, "it has no attribute 'window'"),
        ("Attention", (X, QKV), {}, "it lacks the attribute num_heads"),
        ("Attention", (X,), ATTENDS, "it lacks the input weights"),
        ("Attention", (X[0], QKV), ATTENDS, "its input input must have 3 axes"),
        ("Attention", (X, QKV), {"num_heads": 5}, "a width of 32 is not divisible by 5 heads"),
        ("Gelu", (X, X), {}, "it has 2 inputs, and takes: X"),
        ("MultiHeadAttention", (X, K, V, None, None, None, PAST_K), ATTENDS, "both past_key and past_value"),
        (
            "GroupQueryAttention",
            (X, *ONE_HEAD, None, None, IDS[:, 4] // 2, np.int32(5)),
            GROUPS | {"do_rotary": 1},
            "cos_",
        ),
        ("MatMulNBits", (X, A, X), {"K": 32, "N": 1, "block_size": 16, "weight_prepacked": 1}, "packed for a GPU"),
    ],
)
def test_what_cannot_be_honoured_is_refused(op, inputs, attributes, reason):
    with pytest.raises(ConfigError, match=reason):
        session(one_node(op, inputs, 1, attributes)[0])
