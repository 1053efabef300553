"""Generators of the fused and quantised nodes of com.microsoft, over their attributes and optional inputs."""

import ml_dtypes
import numpy as np

from support.draws import Node, Weight

EXTREMES = np.float32([0, -0.0, 1e-40, 1e-20, 20, -20, 1e4, -1e4, 1e12, -1e12, np.nan])
CONV_ACTIVATIONS = {
    None: 0, "Relu": 0, "Tanh": 0, "Sigmoid": 0, "HardSwish": 0, "LeakyRelu": 1, "Clip": 2, "HardSigmoid": 2,
}  # fmt: skip
GEMM_ACTIVATIONS = {
    "Relu": "", "Tanh": "", "Sigmoid": "", "Softplus": "", "Softsign": "", "Elu": "alpha", "Celu": "alpha",
    "LeakyRelu": "alpha", "ThresholdedRelu": "alpha", "Selu": "alpha gamma", "HardSigmoid": "alpha beta",
    "ScaledTanh": "alpha beta", "ParametricSoftplus": "alpha beta",
}  # fmt: skip


def layer_norm(d):
    shape, axis, is_rms = (d.size(1, 3), d.choice(2, 5), d.choice(7, 40)), d.choice(None, -1, 1, -2), d.chance()
    scale, shift = (Weight(d.weights.floats(*shape[axis or -1 :])) for _ in range(2))
    inputs = [d.data.floats(*shape, scales=(1, 1e-4, 1e12)), scale, *([] if is_rms else [d.maybe(shift)])]
    attributes = {"axis": axis, "epsilon": d.maybe(0.1), "stash_type": d.maybe(1)}
    op = "SimplifiedLayerNormalization" if is_rms else "LayerNormalization"
    return Node(op, inputs, attributes, d.choice(1, 2 if is_rms else 3), "", 14)


def skip_norm(d):
    shape, is_rms = (d.size(1, 3), d.size(1, 5), d.choice(7, 40))[d.choice(0, 0, 1) :], d.chance()
    skip = d.choice(shape, shape, shape[-2:], (1, *shape[-2:])[-len(shape) :])
    scale, shift, bias = (Weight(d.weights.floats(shape[-1])) for _ in range(3))
    inputs = [d.data.floats(*shape, scales=(1, 1e-4, 1e12)), d.data.floats(*skip), scale]
    inputs += [d.maybe(bias)] if is_rms else [d.maybe(shift), d.maybe(bias)]
    outputs = d.choice(1, ["y", "", "", "sum"], *([4] if len(shape) == 3 else [1]))
    return Node(f"Skip{'Simplified' * is_rms}LayerNormalization", inputs, {"epsilon": d.maybe(0.1)}, outputs)


def _tokens(d):
    shape, has_segments = (d.size(1, 3), d.size(1, 5, 12)), d.chance()
    segments = d.data.integers(0, 1, *shape) if has_segments else None
    return d.data.integers(0, 8, *shape), segments, d.maybe(d.data.integers(0, 2, *shape))


def embed_norm(d):
    (ids, segments, mask), width = _tokens(d), d.choice(7, 32)
    words, places, kinds = (Weight(d.weights.floats(rows, width)) for rows in (9, 12, 2))
    scale, shift = (Weight(d.weights.floats(width)) for _ in range(2))
    positions = d.maybe(d.data.integers(0, 11, d.choice(1, len(ids)), ids.shape[1]))
    inputs = [ids, segments, words, places, None if segments is None else kinds, scale, shift, mask, positions]
    attributes = {"epsilon": d.maybe(0.1), "mask_index_type": d.choice(None, 0, 1)}
    return Node("EmbedLayerNormalization", inputs, attributes, d.choice(2, 3))


def quantised_embed_norm(d):
    (ids, segments, mask), dtype = _tokens(d), d.choice(np.uint8, np.int8)
    codes = [Weight(d.weights.codes(dtype, *rows, 16)) for rows in ((9,), (12,), (2,), (), ())]
    scales, zeros = [Weight(d.weights.scales()) for _ in codes], [Weight(d.weights.codes(dtype)) for _ in codes]
    if segments is None:
        codes[2] = scales[2] = zeros[2] = None
    inputs = [ids, segments, *codes, mask, *scales, *zeros]
    return Node("QEmbedLayerNormalization", inputs, {"epsilon": d.maybe(0.1)}, 2)


def gelu(d):
    op, x = d.choice("Gelu", "BiasGelu", "FastGelu", "QuickGelu"), d.data.floats(d.size(1, 3), 20)
    x[0, : len(EXTREMES)] = EXTREMES
    bias = d.maybe(Weight(d.weights.floats(20)), {"BiasGelu": 1, "FastGelu": 0.5}.get(op, 0))
    attributes = {"alpha": d.choice(None, 1.0, -0.5) if op == "QuickGelu" else None}
    return Node(op, [x, bias] if bias else [x], attributes, defined=lambda outputs: [np.arcsinh(outputs[0])])


def fused_matmul(d):
    op, (m, k, n) = d.choice("FusedMatMul", "FusedMatMul", "TransposeMatMul"), (d.size(1, 3, 20) for _ in range(3))
    batch, attributes, inputs = d.choice((), (2,), (2, 3)), {"alpha": d.choice(None, 0.5, -3.0)}, []
    for side, matrix in (("A", (m, k)), ("B", (k, n))):
        turns, moves = d.chance(), d.chance(0.4) and bool(batch) and op == "FusedMatMul"
        rows, columns = matrix[::-1] if turns else matrix
        inputs.append(d.data.floats(*((rows, *batch, columns) if moves else (*batch, rows, columns))))
        attributes |= {f"trans{side}": int(turns), f"transBatch{side}": 1 if moves else None}
    return Node(op, inputs, attributes)


def distances(d):
    width = d.size(1, 3, 20)
    inputs = [d.data.floats(d.size(1, 3, 20), width) for _ in range(2)]
    return Node("CDist", inputs, {"metric": d.choice("euclidean", "sqeuclidean")})


def fused_gemm(d):
    m, k, n, turns_a, turns_b = d.size(1, 3, 20), d.choice(1, 9), d.choice(1, 20), d.chance(), d.chance()
    a = d.data.floats(*((k, m) if turns_a else (m, k)), scales=(1, 1, 30))
    b = Weight(d.weights.floats(*((n, k) if turns_b else (k, n))))
    activation = d.choice(*GEMM_ACTIVATIONS)
    attributes = {f"activation_{name}": d.choice(0.2, 0.7, 1.5) for name in GEMM_ACTIVATIONS[activation].split()}
    attributes |= {"activation": activation, "transA": int(turns_a), "transB": int(turns_b)}
    attributes |= {"alpha": d.maybe(0.5), "beta": d.choice(None, 0.0, -2.0)}
    return Node("FusedGemm", [a, b, d.maybe(d.data.floats(*d.choice((), (n,), (m, 1), (m, n))))], attributes)


def _window(d, rank, dilates=True):
    kernel, padding = (
        [d.choice(1, 2, 3) for _ in range(rank)],
        d.choice(None, None, "VALID", "SAME_UPPER", "SAME_LOWER"),
    )
    attributes = {
        "kernel_shape": kernel,
        "auto_pad": padding,
        "pads": d.maybe([d.choice(*range(taps)) for taps in kernel * 2], 0 if padding else 0.7),
        "strides": d.maybe([d.choice(1, min(2, taps)) for taps in kernel]),
        "dilations": d.maybe([d.choice(1, 2) for _ in kernel], 0.4 if dilates and not padding else 0),
    }
    return attributes, [d.size(5, 6, 9) for _ in kernel]


def fused_conv(d):
    (attributes, image), groups, activation = _window(d, d.choice(1, 2, 2)), d.choice(1, 2), d.choice(*CONV_ACTIVATIONS)
    x = d.data.floats(d.size(1, 2), 2 * groups, *image)
    weights, bias = Weight(d.weights.floats(2 * groups, 2, *attributes["kernel_shape"])), d.weights.floats(2 * groups)
    inputs = [x, weights, d.maybe(Weight(bias))]
    if d.chance(0.3):
        attributes |= {"auto_pad": "SAME_UPPER", "pads": None, "strides": None, "dilations": None}
        inputs.append(d.data.floats(*x.shape))
    parameters = [0.2, 0.6][: CONV_ACTIVATIONS[activation]] or None
    attributes |= {"group": groups, "activation": activation, "activation_params": parameters}
    return Node("FusedConv", inputs, attributes)


def _coding(d, dtype):
    """A scale and a zero point."""
    return [Weight(d.weights.scales()), Weight(d.weights.codes(dtype) * d.chance(0.7))]


def _coded(d, dtype, *shape):
    return [d.data.codes(dtype, *shape), *_coding(d, dtype)]


def _without_zeros(node):
    """Zero points of 0 are optional by the schema, although ONNX Runtime's inference of types needs them."""
    inputs = [None if isinstance(x, Weight) and x.array == 0 else x for x in node.inputs]
    return node._replace(inputs=inputs, peer=node)


def conversion(d):
    dtype, shape, axis = (
        d.choice(np.uint8, np.int8, np.uint16, np.int16),
        (3, 4, d.size(1, 20)),
        d.choice(None, 0, 1, -2),
    )
    along = () if axis is None else (shape[axis],)
    coding = [Weight(d.weights.scales(*along)), d.maybe(Weight(d.weights.codes(dtype, *along)), 0.8)]
    if d.chance():
        return Node("QuantizeLinear", [d.data.floats(*shape, scales=(1, 1e4)), *coding], {"axis": axis})
    return Node("DequantizeLinear", [d.data.codes(dtype, *shape), *coding], {"axis": axis})


def qlinear_elementwise(d):
    op = d.choice("Add", "Mul", "Sigmoid", "LeakyRelu", "Where", "Concat")
    dtype, shape = d.choice(np.uint8, np.int8), (d.size(1, 3), 20)
    inputs, result = _coded(d, dtype, *shape), _coding(d, dtype)
    if op in ("Add", "Mul", "Where"):
        inputs += _coded(d, dtype, *d.choice(shape, shape[1:], (shape[0], 1), ()))
    if op == "Where":
        return Node("QLinearWhere", [d.data.floats(*shape) > 0, *inputs, *result])
    if op == "Concat":
        inputs += _coded(d, dtype, *shape)
        return Node("QLinearConcat", result + inputs, {"axis": d.choice(0, 1, -1)})
    return _without_zeros(Node(f"QLinear{op}", inputs + result, {"alpha": d.maybe(0.3, 0.5 * (op == "LeakyRelu"))}))


def qlinear_softmax(d):
    dtype = d.choice(np.uint8, np.int8)
    inputs = _coded(d, dtype, d.size(1, 3), 4, 5)
    inputs += [Weight(np.float32(1 / 256)), Weight(dtype(np.iinfo(dtype).min))]
    return Node("QLinearSoftmax", inputs, {"opset": d.choice(11, 13), "axis": d.choice(None, 1, -1, 2)})


def qlinear_pool(d):
    op, dtype = d.choice("QLinearAveragePool", "QLinearGlobalAveragePool", "NhwcMaxPool"), d.choice(np.uint8, np.int8)
    attributes, image = _window(d, d.choice(1, 2, 2, 3), dilates=op == "NhwcMaxPool")
    is_last = op == "NhwcMaxPool" or d.chance()
    shape = (d.size(1, 2), *image, 3) if is_last else (d.size(1, 2), 3, *image)
    attributes["ceil_mode"] = None if attributes["auto_pad"] else d.choice(0, 1)
    if op == "NhwcMaxPool":
        return Node(op, [d.data.codes(dtype, *shape)], attributes)
    attributes = attributes | {"count_include_pad": d.choice(0, 1)} if op == "QLinearAveragePool" else {}
    inputs = _coded(d, dtype, *shape) + _coding(d, dtype)
    node = Node(op, inputs, attributes | {"channels_last": int(is_last)})
    return _without_zeros(node) if attributes else node


def _byte_weights(d, dtype, *shape):
    """Of 7 bits, since ONNX Runtime's products saturate on CPUs without VNNI."""
    return Weight(d.weights.codes(dtype, *shape) // 2)


def qlinear_conv(d):
    (attributes, image), groups, is_last = _window(d, d.choice(1, 2, 2)), d.choice(1, 2), d.chance()
    dtype, kind = d.choice((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    shape, channels = (
        (d.size(1, 2), *image, 2 * groups) if is_last else (d.size(1, 2), 2 * groups, *image),
        d.choice((), (4,)),
    )
    inputs = [*_coded(d, dtype, *shape), _byte_weights(d, kind, 4, 2, *attributes["kernel_shape"])]
    inputs += [Weight(d.weights.scales(*channels) / 30), Weight(np.full(channels, d.choice(0, 9), kind))]
    inputs += [*_coding(d, dtype), d.maybe(Weight(d.weights.integers(-999, 999, 4)))]
    return Node("QLinearConv", inputs, attributes | {"group": groups, "channels_last": int(is_last)})


def quantised_gemm(d):
    m, k, n, turns_a, turns_b = d.size(1, 3, 20), d.choice(1, 9), d.choice(1, 20), d.chance(), d.chance()
    (dtype, kind), columns = d.choice((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)), d.choice((), (n,))
    inputs = _coded(d, dtype, *((k, m) if turns_a else (m, k)))
    inputs += [_byte_weights(d, kind, *((n, k) if turns_b else (k, n))), Weight(d.weights.scales(*columns) / 30)]
    inputs += [_byte_weights(d, kind, *columns), d.maybe(d.data.integers(-999, 999, *d.choice((), (n,), (m, n))))]
    inputs += d.maybe(_coding(d, dtype)) or []
    return Node("QGemm", inputs, {"transA": int(turns_a), "transB": int(turns_b), "alpha": d.maybe(0.5)})


def integer_matmul(d):
    k, n, rows, kind = d.choice(1, 9), d.choice(1, 20), (d.size(1, 2), d.size(1, 20)), d.choice(np.uint8, np.int8)
    batch = d.choice((), (), (1,))
    columns = d.choice((), (1,), (*batch, 1, n) if batch else (n,))
    b, scale = _byte_weights(d, kind, *batch, k, n), Weight(d.weights.scales(*columns))
    zero, bias = d.maybe(_byte_weights(d, kind, *columns)), d.maybe(Weight(d.weights.floats(n)))
    if d.chance():
        a = d.data.floats(*rows, k, scales=(1, 1e-10, 1e10, 0))
        return Node("DynamicQuantizeMatMul", [a, b, scale, zero, bias])
    dtype = d.choice(np.uint8, kind)
    a, a_zero = d.data.codes(dtype, *rows, k), d.maybe(d.data.codes(dtype))
    return Node("MatMulIntegerToFloat", [a, b, d.data.scales(*d.choice((), (1,))), scale, a_zero, zero, bias])


def quantised_lstm(d):
    direction, steps, batch = d.choice(None, "reverse", "bidirectional"), d.size(1, 4), d.size(1, 3)
    count, columns = 2 if direction == "bidirectional" else 1, d.choice((), (16,))
    w, r = (_byte_weights(d, np.int8, count, rows, 16) for rows in (3, 4))
    inputs = [d.data.floats(steps, batch, 3), w, r, d.maybe(Weight(d.weights.floats(count, 32)))]
    inputs += [d.maybe(d.data.integers(1, steps, batch)), *(d.maybe(d.data.floats(count, batch, 4)) for _ in range(2))]
    inputs += [d.maybe(Weight(d.weights.floats(count, 12)), 0.3)]
    for _ in range(2):
        inputs += [Weight(d.weights.scales(count, *columns) / 8), Weight(np.zeros((count, *columns), np.int8))]
    attributes = {"direction": direction, "hidden_size": 4, "clip": d.maybe(0.8, 0.3), "input_forget": d.maybe(1, 0.3)}
    if d.chance(0.3):
        attributes["activations"] = ["HardSigmoid", "Tanh", "Softsign"] * count
        attributes |= {"activation_alpha": [0.3] * count, "activation_beta": [0.4] * count}
    return Node("DynamicQuantizeLSTM", inputs, attributes, 3, tolerance=1e-2)


def n_bits(d):
    bits, block, k, n = d.choice(2, 4, 4, 8), d.choice(16, 32, 128), d.choice(16, 40, 256), d.choice(1, 19)
    blocks, form = -(-k // block), d.choice("symmetric", "packed", "packed", "floats", "ordered", "empty")
    bits = 4 if form in ("floats", "ordered") else bits
    zero = d.weights.codes(np.uint8, n, -(-blocks * bits // 8))
    zero = {"symmetric": None, "floats": Weight(d.weights.floats(n, blocks) + 8)}.get(form, Weight(zero))
    inputs = [
        d.data.floats(*d.choice((), (2,)), d.size(1, 3, 40), k, scales=(1, 1e-20, 1e20)),
        Weight(d.weights.codes(np.uint8, 0 if form == "empty" else n, blocks, block * bits // 8)),
        Weight(d.weights.scales(*d.choice((n, blocks), (n * blocks,)))),
        zero,
        Weight(d.weights.integers(0, blocks - 1, k)) if form == "ordered" else None,
        d.maybe(Weight(d.weights.floats(n))),
    ]
    level = d.choice(None, 0, 1, 4)
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block, "accuracy_level": level}
    attributes["weight_prepacked"] = d.maybe(0)
    node = Node("MatMulNBits", inputs, attributes, tolerance=3e-2 if level == 4 else 1e-4)
    if form != "ordered":
        return node
    # With g_idx, ONNX Runtime's CPU kernel ignores zero points unless they are floats.
    as_floats = np.stack([zero.array & 15, zero.array >> 4], 2).reshape(n, -1)[:, :blocks].astype(np.float32)
    return node._replace(peer=node._replace(inputs=[*inputs[:3], Weight(as_floats), *inputs[4:]]))


def bnb4(d):
    k, n, block = d.choice(9, 32), d.choice(1, 7, 32), d.choice(16, 64)
    a = d.data.floats(d.size(1, 20), k)
    inputs = [a, Weight(d.weights.codes(np.uint8, -(-k * n // 2))), Weight(d.weights.scales(-(-k * n // block)))]
    attributes = {"K": k, "N": n, "block_size": block, "quant_type": d.choice(0, 1), "transB": d.maybe(1)}
    return Node("MatMulBnb4", inputs, attributes | {"training_mode": d.choice(None, 0, 1)})


def gather_blocks(d):
    dtype, shape = d.choice(np.uint8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4), d.choice([20, 48], [20, 3, 48])
    is_packed, bits, block = dtype == np.uint8, d.choice(2, 4, 8), d.choice(16, 32)
    gathered, blocked = (0, -1) if is_packed else (d.choice(0, 1, -1), d.choice(0, 1, -1))
    tables = list(shape)
    tables[blocked] = -(-shape[blocked] // block)
    scales = Weight(d.weights.scales(*tables).astype(d.choice(np.float32, np.float16)))
    if is_packed:
        data, zero = (d.weights.codes(dtype, *each[:-1], -(-each[-1] * bits // 8)) for each in (shape, tables))
    else:
        low = int(ml_dtypes.iinfo(dtype).min)
        data, zero = (d.weights.integers(low, low + 15, *each).astype(dtype) for each in (shape, tables))
    size, indices = shape[gathered], (d.size(1, 5), 2)[d.choice(0, 1, 2) :]
    index = d.data.integers(-size - 1, size, *indices, dtype=d.choice(np.int32, np.int64))
    attributes = {"block_size": block, "gather_axis": gathered, "quantize_axis": blocked % len(shape)}
    inputs = [Weight(data), index, scales, d.maybe(Weight(zero))]
    return Node("GatherBlockQuantized", inputs, attributes | {"bits": bits if is_packed else None}, tolerance=1e-3)


GENERATORS = [
    layer_norm, skip_norm, embed_norm, quantised_embed_norm, gelu, fused_matmul, fused_gemm, fused_conv, conversion,
    qlinear_elementwise, qlinear_softmax, qlinear_pool, qlinear_conv, quantised_gemm, integer_matmul, quantised_lstm,
    n_bits, bnb4, gather_blocks, distances,
]  # fmt: skip
