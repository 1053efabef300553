"""Products, windows, recurrent layers and quantisation."""

import math

import numpy as np

from support.graphs import tensor_type
from support.operators.draw import generator


def factor_shapes(d, vectors=True):
    batch, m, k, n = d.shape(0, 2), d.size(1, 20), d.size(d.pick(0, 1, 1, 1), 40), d.size(1, 40)
    a, b = [*d.broadcasting(batch), m, k], [*d.broadcasting(batch), k, n]
    return ([k] if vectors and d.chance(0.15) else a), ([k] if vectors and d.chance(0.15) else d.pick(b, [k, n]))


@generator("MatMul")
def matmul(d):
    (a, b), dtype = factor_shapes(d), d.dtype()
    return d.apply(d.tensor(a, dtype), d.weight(b, dtype))


@generator("Gemm")
def gemm(d):
    m, k, n, dtype, first, second = d.size(1, 20), d.size(1, 40), d.size(1, 40), d.dtype(), d.flag(), d.flag()
    a = d.tensor([k, m] if first else [m, k], dtype, extreme=np.dtype(dtype).kind == "f")
    b = d.weight([n, k] if second else [k, n], dtype)
    c = d.maybe(d.weight(d.broadcasting([m, n]), dtype), 0.7 if d.opset >= 11 else 1)
    factors = (None, 1.0, 2.0, 0.0, -0.5) if a.dtype.kind == "f" else (None, 1.0)
    return d.apply(a, b, c, transA=first, transB=second, alpha=d.pick(*factors), beta=d.pick(*factors))


@generator("Einsum")
def einsum(d):
    equation = d.pick(
        "ij,jk->ik", "ij,kj", "bij,bjk->bik", "ii->i", "ii", "ij->", "ij->ji", "i,j", "i,i->", "ij,ij->j", "Ba,aC",
        "...ij,...jk->...ik", "...ii->...i", "i...,j...", "bhid, bhjd -> bhij", "ij,jk,kl->li", "iij,jk->k", "ijk,->ki",
    )  # fmt: skip
    sizes, batch, dtype = {label: [d.size()] for label in "bdhijklaBC"}, d.shape(1, 2), d.dtype()
    terms = equation.replace(" ", "").replace("...", ".").partition("->")[0].split(",")
    shapes = ([size for label in term for size in sizes.get(label, batch)] for term in terms)
    return d.apply(*(d.tensor(shape, dtype, extreme=False) for shape in shapes), equation=equation)


@generator("GroupedMatMul")
def grouped_matmul(d):
    (m, k, n, groups), dtype, transposed = d.shape(4, 4), d.dtype(), d.flag()
    weights = d.weight([groups, n, k] if transposed else [groups, k, n], dtype)
    chosen, bias = d.integers([m, d.size(0, 3)], 0, groups - 1, d.dtype(2)), d.maybe(d.weight([groups, n], dtype))
    return d.apply(d.tensor([m, k], dtype), weights, chosen, bias, transB=transposed)


def window(d):
    """The sizes of an image, and the attributes of a window that fits it."""
    rank = d.pick(1, 2, 2, 2, 3)
    kernel, strides = d.pick([3] * rank, d.numbers(rank, 1, 4), d.numbers(rank, 1, 4)), d.maybe(d.numbers(rank, 1, 3))
    auto_pad = d.pick(None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    dilations = d.maybe(d.numbers(rank, 1, 3), 0.4) if "dilations" in d.schema.attributes else None
    pads = d.maybe([d.number(0, taps - 1) for taps in kernel * 2]) if auto_pad in (None, "NOTSET") else None
    reaches = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilations or [1] * rank, strict=True)]
    sizes = [d.size(reach, reach + 18 // rank) for reach in reaches]
    return sizes, {
        "kernel_shape": kernel,
        "strides": strides,
        "auto_pad": auto_pad,
        "dilations": dilations,
        "pads": pads,
    }


def convolution(d):
    """The shapes of the image and of the weights, and the attributes."""
    (sizes, attributes), group = window(d), d.pick(None, 1, 2, 3)
    inputs, outputs, groups = d.pick(1, 2, 5, 17), d.pick(1, 2, 5, 17), group or 1
    kernel = attributes["kernel_shape"]
    weights = [groups * inputs, outputs, *kernel] if d.op == "ConvTranspose" else [groups * outputs, inputs, *kernel]
    return (
        [d.size(1, 3), groups * inputs, *sizes],
        weights,
        attributes | {"group": group, "kernel_shape": d.maybe(kernel)},
    )


@generator("Conv", "ConvTranspose")
def conv(d):
    (image, weights, attributes), dtype = convolution(d), d.pick(np.float32, np.float32, np.float16)
    channels = weights[0]
    if d.op == "ConvTranspose":
        channels, strides = weights[1] * (attributes["group"] or 1), attributes["strides"] or [1] * len(image[2:])
        attributes["output_padding"] = d.maybe([d.number(0, stride - 1) for stride in strides], 0.4)
        if d.chance(0.25):
            image[2:] = d.numbers(len(strides), 2, 5)
            parts = zip(image[2:], strides, weights[2:], attributes["dilations"] or [1] * len(strides), strict=True)
            wanted = [max((size - 1) * a + (taps - 1) * b + 1 - d.number(0, 3), 1) for size, a, taps, b in parts]
            attributes |= {"output_shape": wanted, "pads": None}
    return d.apply(d.tensor(image, dtype), d.weight(weights, dtype), d.maybe(d.weight([channels], dtype)), **attributes)


@generator("DeformConv")
def deform_conv(d):
    kernel, strides, dilations = (d.numbers(2, 1, most) for most in (3, 2, 2))
    pads, group, shifts, batch = d.numbers(4, 0, 2), d.number(1, 2), d.number(1, 2), d.size(1, 2)
    reaches = [(taps - 1) * step + 1 for taps, step in zip(kernel, dilations, strict=True)]
    sizes, channels, outputs = (
        [d.size(reach, reach + 5) for reach in reaches],
        2 * d.number(1, 3),
        group * d.number(1, 3),
    )
    counts = [(sizes[i] + pads[i] + pads[2 + i] - reaches[i]) // strides[i] + 1 for i in range(2)]
    x, weights = d.tensor([batch, channels, *sizes], extreme=False), d.weight([outputs, channels // group, *kernel])
    offsets = d.tensor([batch, 2 * shifts * math.prod(kernel), *counts], extreme=False)
    mask = d.maybe(d.uniform([batch, shifts * math.prod(kernel), *counts], 0, 1))
    options = {"strides": strides, "dilations": dilations, "pads": pads, "group": group, "offset_group": shifts}
    return d.apply(x, weights, offsets, d.maybe(d.weight([outputs])), mask, kernel_shape=d.maybe(kernel), **options)


@generator("CausalConvWithState")
def causal_conv(d):
    batch, channels, taps, dtype = d.size(), d.number(1, 5), d.number(1, 4), d.dtype()
    dilation = d.pick(None, 2) if d.opset >= 29 else None
    x, weights = d.tensor([batch, channels, d.size(1, 9)], dtype), d.weight([channels, 1, taps], dtype)
    bias, past = d.weight([channels], dtype), d.tensor([batch, channels, (taps - 1) * (dilation or 1)], dtype)
    activation = d.pick(None, "none", "silu", "swish")
    return d.apply(x, weights, d.maybe(bias), d.maybe(past), activation=activation, dilation=dilation, outputs=2)


@generator("AveragePool", "LpPool", "MaxPool")
def pool(d):
    sizes, attributes = window(d)
    attributes |= {name: d.flag() for name in ("ceil_mode", "count_include_pad", "storage_order")}
    x = d.tensor([d.size(1, 2), d.size(1, 20), *sizes], d.dtype())
    return d.apply(x, **attributes, p=d.pick(None, 1, 2, 3), outputs=d.number(1, 2))


@generator("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(d):
    return d.apply(d.tensor(d.shape(3, 5), d.dtype()), p=d.pick(None, 1, 2, 3))


@generator("MaxUnpool")
def unpool(d):
    shape = d.shape(3, 5)
    rank = len(shape) - 2
    kernel, strides, pads = d.numbers(rank, 3, 4), d.maybe(d.numbers(rank, 1, 3)), d.maybe(d.numbers(2 * rank, 0, 1))
    steps, margins = strides or [1] * rank, pads or [0] * 2 * rank
    sizes = [(shape[2 + i] - 1) * steps[i] + kernel[i] - margins[i] - margins[rank + i] for i in range(rank)]
    whole = [*shape[:2], *sizes]
    index = d.random(1).permutation(math.prod(whole))[: math.prod(shape)].reshape(shape)
    given = d.pick(None, whole, [*whole[:-1], whole[-1] + 1])
    return d.apply(d.tensor(shape, d.dtype()), index, given, kernel_shape=kernel, strides=strides, pads=pads)


@generator("Col2Im")
def col2im(d):
    sizes, attributes = window(d)
    rank, kernel = len(sizes), attributes["kernel_shape"]
    steps, dilations = (attributes[name] or [1] * rank for name in ("strides", "dilations"))
    pads = attributes["pads"] or [0] * 2 * rank
    counts = (
        (sizes[i] + pads[i] + pads[rank + i] - (kernel[i] - 1) * dilations[i] - 1) // steps[i] + 1 for i in range(rank)
    )
    x = d.tensor([d.size(1, 2), d.size(1, 3) * math.prod(kernel), math.prod(counts)], d.dtype(kinds="f"))
    return d.apply(x, sizes, kernel, **attributes)


ACTIVATIONS = {  # with the number of their parameters
    "Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1,
    "Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2,
}  # fmt: skip


@generator("GRU", "LSTM", "RNN")
def recurrent(d):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[d.op]
    direction, hidden, width = d.pick(None, "forward", "reverse", "bidirectional"), d.pick(1, 5, 18), d.number(1, 9)
    sides, steps, batch = 2 if direction == "bidirectional" else 1, d.size(), d.size()
    layout = d.pick(None, None, 0, 1) if d.opset >= 14 else None
    x = d.tensor([batch, steps, width] if layout else [steps, batch, width], extreme=False)
    w, r = (d.weight([sides, gates * hidden, size]) / size for size in (width, hidden))
    state = [batch, sides, hidden] if layout else [sides, batch, hidden]
    inputs = {name: d.maybe(d.uniform(state, -1, 1)) for name in ("initial_h", "initial_c")}
    inputs["B"] = d.maybe(d.weight([sides, 2 * gates * hidden]))
    options = {"direction": direction, "hidden_size": hidden, "layout": layout, "linear_before_reset": d.flag()}
    if not layout:
        inputs["P"] = d.maybe(d.weight([sides, 3 * hidden]), 0.3)
        inputs["sequence_lens"] = d.maybe(d.integers([batch], 0, steps, np.int32), 0.4)
        options |= {"clip": d.maybe(0.7, 0.3), "input_forget": d.maybe(1, 0.2)}
    if not layout and d.chance(0.4):
        names = [d.pick(*ACTIVATIONS) for _ in range(sides * functions)]
        alphas, betas = ([d.pick(0.3, 0.6) for name in names if ACTIVATIONS[name] > i] for i in range(2))
        options |= {"activations": names, "activation_alpha": alphas, "activation_beta": betas}
    return d.apply(x, w, r, **inputs, **options, outputs=d.number(1, 3))


@generator("LinearAttention")
def linear_attention(d):
    batch, length, heads, depth, width = d.size(1, 2), d.size(), d.number(1, 2), d.number(1, 5), d.number(1, 5)
    queries, values = d.pick((heads, heads), (2 * heads, heads), *[(heads, 2 * heads)] * (d.opset >= 29))
    rule = d.pick(None, "linear", "gated", "delta", "gated_delta")
    q, k, v = (d.uniform([batch, length, size], -0.5, 0.5) for size in (queries * depth, heads * depth, values * width))
    decay = d.uniform([batch, length, values * d.pick(1, depth)], -1, 0) if rule not in ("linear", "delta") else None
    beta = d.uniform([batch, length, d.pick(1, values)], 0, 1) if rule not in ("linear", "gated") else None
    past = d.maybe(d.uniform([batch, values, depth, width], -1, 1))
    options = {"q_num_heads": queries, "kv_num_heads": heads, "v_num_heads": values if values > heads else None}
    options |= {"update_rule": rule, "scale": d.maybe(0.3), "chunk_size": d.maybe(2)}
    return d.apply(q, k, v, past, decay, beta, **options, outputs=d.number(2, 3))


def codes(d, shape, dtype, varies=0.7):
    """Bytes stay within 7 bits, where ONNX Runtime's sums of pairs cannot saturate."""
    info = np.iinfo(dtype)
    return d.integers(shape, info.min // 2, info.max // 2, dtype, varies)


def scales(d, shape, low=0.01, high=0.1):
    return d.uniform(shape, low, high, varies=0.2)


@generator("QuantizeLinear", "DequantizeLinear")
def quantise(d):
    d.is_elementwise, shape = True, d.shape(2)
    axis, block = d.maybe(d.axis(len(shape))), d.pick(None, 2, 4) if d.opset >= 21 else None
    place = 1 if axis is None else axis
    sizes = d.pick([], [shape[place]]) if d.opset >= 13 else []
    if block:
        sizes = list(shape)
        sizes[place] = -(-shape[place] // block)
    dtype = d.dtype(0 if d.op == "DequantizeLinear" else 2, "iu")
    real = d.pick(np.float32, np.float32, np.float16) if d.opset >= 19 else np.float32
    scale = d.pick(scales(d, sizes), np.ones(sizes)).astype(real)
    zero = d.maybe(codes(d, sizes, dtype, 0.2)) if dtype is not np.int32 else None
    if d.op == "DequantizeLinear":
        output_dtype = d.maybe(tensor_type(real), 0.3)
        return d.apply(d.tensor(shape, dtype), scale, zero, axis=axis, block_size=block, output_dtype=output_dtype)
    options = {"output_dtype": d.maybe(tensor_type(dtype)), "saturate": d.flag(), "precision": d.maybe(1)}
    return d.apply(np.nan_to_num(d.tensor(shape, real)), scale, zero, axis=axis, block_size=block, **options)


@generator("DynamicQuantizeLinear")
def dynamic_quantise(d):
    return d.apply(d.tensor(d.shape(), extreme=False) * np.float32(d.pick(1, 0, 1e-20, 1e20)), outputs=3)


@generator("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
def quantised_product(d):
    left, right, attributes = convolution(d) if "Conv" in d.op else (*factor_shapes(d, vectors=False), {})
    first, second = d.pick((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    channels = d.pick([], [1], right[:1] if "Conv" in d.op else right[-1:] if len(right) == 2 else [])
    a, b = codes(d, left, first, 1), codes(d, right, second, 0.2)
    a_zero, b_zero = codes(d, [], first, 0.2), d.pick(codes(d, channels, second, 0.2), np.zeros(channels, second))
    if "Integer" in d.op:
        return d.apply(a, b, d.maybe(a_zero), d.maybe(b_zero), **attributes)
    inputs = a, scales(d, []), a_zero, b, scales(d, channels), b_zero, scales(d, [], 0.5, 2), codes(d, [], first, 0.2)
    return d.apply(*inputs, B=d.maybe(d.integers(right[:1], -999, 999, np.int32, 0.2)), **attributes)
