"""Elementwise functions, casts, reductions, norms and random numbers."""

import numpy as np
from onnx import numpy_helper

from support.graphs import tensor_type
from support.operators.draw import TYPES, generator


@generator(
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Ceil", "Celu", "Cos", "Cosh", "Elu", "Erf",
    "Exp", "Expm1", "Floor", "Gelu", "HardSigmoid", "HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Log",
    "Log1p", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh",
    "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh", "ThresholdedRelu",
)  # fmt: skip
def unary(d):
    d.is_elementwise = True
    numbers = {name: d.pick(None, 0.3, 1.5, 5.0, -0.5) for name in ("alpha", "beta", "gamma", "bias")}
    flags = {name: d.flag() for name in ("detect_negative", "detect_positive")}
    x = d.tensor(d.pick([d.size(90, 120)], d.shape(0, empty=True)), d.dtype(kinds="f" if d.op == "Erf" else "biuf"))
    return d.apply(x, **numbers, **flags, lambd=d.pick(None, 0.0, 1.5, 5.0), approximate=d.pick(None, "none", "tanh"))


def operands(d, *dtypes):
    d.is_elementwise = True
    shape = d.pick([d.size(90, 120)], d.shape(0, empty=True), d.shape(0))
    return [d.tensor(d.broadcasting(shape), dtype) for dtype in dtypes]


@generator(
    "Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
    "Mul", "Or", "Sub", "Xor",
)  # fmt: skip
def binary(d):
    return d.apply(*operands(d, *[d.dtype()] * 2))


@generator("GeGLU", "SwiGLU")
def gated(d):
    d.is_elementwise, shape, dtype = True, d.shape(), d.dtype()
    inputs = d.tensor(shape, dtype), d.tensor(shape, dtype, extreme=False)
    return d.apply(*inputs, alpha=d.maybe(1.7), approximate=d.pick(None, "none", "tanh"))


@generator("Div", "Mod")
def division(d):
    """An integer is never divided by 0, which is an error, nor by -1, on which the processor may trap."""
    a, b = operands(d, *[d.dtype()] * 2)
    if a.dtype.kind == "f":
        return d.apply(a, b, fmod=d.flag() if d.opset >= 28 else 1)
    return d.apply(a, np.where((b == 0) | (b == -1), b.dtype.type(3), b), fmod=d.flag())


@generator("BitShift")
def shift(d):
    a, b = operands(d, *[d.dtype()] * 2)
    most = 8 * a.itemsize + (3 if d.opset >= 28 else -1)
    return d.apply(a, d.integers(b.shape, 0, most, a.dtype), direction=d.pick("LEFT", "RIGHT"))


@generator("Pow")
def power(d):
    dtype = d.dtype()
    a, b = operands(d, dtype, d.dtype(1) if d.opset >= 12 and d.chance() else dtype)
    if a.dtype.kind != "f":  # the result must fit
        return d.apply(d.integers(a.shape, -9, 9, a.dtype), d.integers(b.shape, 0, 9).astype(b.dtype))
    simple = d.pick(0, 1, 2, 3, 4, 7, *((0.5, -0.5, 1.5, -1, -2) if b.dtype.kind == "f" else ()))
    return d.apply(a, np.array(simple, b.dtype) if d.chance() else b)


@generator("Max", "Mean", "Min", "Sum")
def variadic(d):
    inputs = operands(d, *[d.dtype()] * d.number(1, 3))
    return d.apply(*(inputs if d.opset >= 8 else np.broadcast_arrays(*inputs)))


@generator("Where")
def where(d):
    return d.apply(*operands(d, np.bool_, *[d.dtype(1)] * 2))


@generator("PRelu")
def prelu(d):
    d.is_elementwise, shape, dtype = True, d.shape(), d.dtype()
    return d.apply(d.tensor(shape, dtype), d.tensor(d.broadcasting(shape), dtype))


@generator("Clip")
def clip(d):
    (x,) = operands(d, d.dtype())
    if d.opset < 11:
        return d.apply(x, min=d.maybe(-1.5), max=d.maybe(0.5))
    return d.apply(x, *(d.maybe(d.tensor([], x.dtype, extreme=False)) for _ in range(2)))


@generator("Cast", "CastLike")
def cast(d):
    """A float that the integer type cannot hold has no defined result."""
    (x,), to = operands(d, d.dtype()), d.pick(*TYPES.values())
    if x.dtype.kind == "f" and np.dtype(to).kind in "iu":
        x = np.where((x.astype(float) >= np.iinfo(to).min) & (x.astype(float) < np.iinfo(to).max), x, x.dtype.type(1))
    inputs = [x] if d.op == "Cast" else [x, np.zeros(1, to)]
    return d.apply(*inputs, to=tensor_type(to), saturate=d.flag(), round_mode=d.maybe("down"))


@generator("BitCast")
def bit_cast(d):
    (x,) = operands(d, d.dtype(kinds="iuf"))
    types = [each for each in TYPES.values() if np.dtype(each).itemsize == x.itemsize and each is not np.bool_]
    return d.apply(x, to=tensor_type(d.pick(*types)))


@generator("Dropout")
def dropout(d):
    (x,) = operands(d, d.dtype())
    outputs = d.number(1, 2) if d.opset >= 12 else 1  # before that, the mask of an inference is not defined
    return d.apply(
        x, ratio=d.maybe(np.float32(0.3)), training_mode=d.maybe(np.array(False)), seed=d.maybe(3), outputs=outputs
    )


@generator("Constant")
def constant(d):
    tensor = numpy_helper.from_array(
        np.arange(-3, 3).reshape(2, 3).astype(d.pick(*TYPES.values()) if d.opset >= 9 else "f")
    )
    forms = {
        "value": tensor,
        "value_int": -(2**63),
        "value_ints": [3, 2**62],
        "value_float": 1e-40,
        "value_floats": [-0.0, 3e38],
    }
    name = d.pick(*(name for name in forms if name in d.schema.attributes))
    return d.apply(**{name: forms[name]})


@generator("Range")
def range_(d):
    dtype = d.dtype()
    count = d.between(-2, 30, 0.5)
    if np.dtype(dtype).kind == "i":
        unit = d.pick(1, 1, np.iinfo(dtype).max // 130)
        step, start, more = d.pick(1, 1, 3, -1, -2) * unit, d.between(-20, 20) * unit, d.between(-1, 1)
        if d.chance(0.3):
            start, step = start + d.pick(-1, 1) * (np.iinfo(dtype).max // 4), step * d.between(1, 1, 1)
        return d.apply(*(np.array(x, dtype) for x in (start, start + count * step + more, step)))
    info = np.finfo(dtype)
    unit = d.pick(1, 1, 0.1, 0.3, float(info.max) / 64, float(info.smallest_subnormal) * 4)
    step, start = d.pick(1, 0.5, 2, -1) * unit, d.between(-20, 0) * unit
    return d.apply(*(np.array(x, dtype) for x in (start, start + count * step, step)), stash_type=d.maybe(1))


@generator(
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
    "ReduceSum", "ReduceSumSquare",
)  # fmt: skip
def reduction(d):
    shape, dtype = d.shape(0, empty=True), d.dtype(kinds="f" if "Log" in d.op else "if" if "Square" in d.op else "biuf")
    x = d.tensor(shape, dtype, extreme=np.dtype(dtype).kind == "f" or d.op in ("ReduceMax", "ReduceMin"))
    x = np.clip(x, -1.25, 1.25).astype(dtype) if d.op == "ReduceProd" else abs(x) if d.op == "ReduceLogSum" else x
    axes = d.pick(None, [], *[d.axes(len(shape))] * 4) if shape else None
    return d.apply(x, axes=axes, keepdims=d.flag(), noop_with_empty_axes=d.flag())


@generator("ArgMax", "ArgMin", "Hardmax", "LogCumSumExp", "LogSoftmax", "LpNormalization", "Softmax")
def along_an_axis(d):
    """Before opset 13, `Hardmax` has a judge only for f32."""
    x = d.tensor(d.shape(2), d.dtype())
    if d.op == "Hardmax" and d.opset < 13:
        x = x.astype(np.float32)
    return d.apply(x, axis=d.maybe(d.axis(x.ndim)), keepdims=d.flag(), select_last_index=d.flag(), p=d.pick(None, 1, 2))


@generator("CumProd", "CumSum")
def cumulative(d):
    x = d.tensor(d.shape(empty=True), d.dtype())
    x = np.clip(x, -2, 2).astype(x.dtype) if d.op == "CumProd" and x.dtype.kind == "f" else x
    return d.apply(x, np.array(d.axis(x.ndim), d.dtype(1)), reverse=d.flag(), exclusive=d.flag())


def epsilon(d):
    return d.pick(None, 1e-3, 0.5)


@generator("LayerNormalization", "RMSNormalization")
def layer_norm(d):
    x = d.tensor(d.shape(), d.dtype())
    axis = d.maybe(d.axis(x.ndim))
    sizes = list(x.shape[-1 if axis is None else axis :])
    scale, bias = (d.weight(d.pick(sizes, d.broadcasting(sizes)), x.dtype) for _ in range(2))
    return d.apply(
        x, scale, B=d.maybe(bias), axis=axis, epsilon=epsilon(d), stash_type=d.maybe(1), outputs=d.number(1, 3)
    )


@generator("InstanceNormalization", "GroupNormalization")
def instance_norm(d):
    groups, dtype = d.number(1, 3), d.dtype()
    channels = groups * d.size(1, 3)
    x = d.tensor([d.size(), channels, *d.shape(1, 3)], dtype)
    scale, bias = (d.weight([channels], dtype) for _ in range(2))
    return d.apply(x, scale, bias, num_groups=groups, epsilon=epsilon(d), stash_type=d.maybe(1))


@generator("BatchNormalization")
def batch_norm(d):
    x, spatial = d.tensor(d.shape(2), d.dtype()), d.flag() if d.opset < 9 else None
    sizes, training = x.shape[1:] if spatial == 0 else x.shape[1:2], d.flag() if d.opset >= 14 else None
    parameters = [*(d.weight(sizes, x.dtype) for _ in range(3)), abs(d.weight(sizes, x.dtype))]
    options = {"epsilon": epsilon(d), "momentum": d.maybe(0.3), "spatial": spatial, "training_mode": training}
    return d.apply(x, *parameters, **options, outputs=3 if training else 1)


@generator("MeanVarianceNormalization")
def mean_variance_norm(d):
    x = d.uniform([d.size(4, 6) for _ in range(4)], -3, 3, d.dtype())
    return d.apply(x, axes=d.pick(None, [2, 3], [1, 2, 3], [0, 1, 2, 3]), epsilon=epsilon(d))


@generator("LRN")
def local_response_norm(d):
    x = d.tensor(d.shape(4, 4), d.dtype())
    return d.apply(x, size=d.pick(1, 3, 5), alpha=d.maybe(0.2), beta=d.pick(None, 0.5, 1.0, 2.5), bias=d.maybe(2.0))


@generator("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(d):
    batch, classes, *rest = d.shape(2)
    x = d.tensor([batch, classes, *rest], d.dtype(), extreme=False)
    labels, weights = d.integers([batch, *rest], 0, classes - 1, d.dtype(1)), d.uniform([classes], 0.1, 2, x.dtype)
    reduction = d.pick(None, "none", "sum", "mean")
    return d.apply(
        x, labels, d.maybe(weights), ignore_index=d.pick(None, 0, 1, -1), reduction=reduction, outputs=d.number(1, 2)
    )


@generator("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random_numbers(d):
    d.is_random, count, seed = True, 20_000, d.maybe(3.0)
    if d.op == "Multinomial":
        return d.apply(d.uniform([d.size(), d.size()], -2, 2), sample_size=count, dtype=d.pick(None, 6, 7), seed=seed)
    inputs = [d.uniform([d.size(), count], 0, 0.6, d.pick(np.float32, np.float64))][: d.schema.min_input]
    numbers = {"low": d.maybe(-2.0), "high": d.maybe(3.0), "mean": d.maybe(1.5), "scale": d.maybe(0.5)}
    return d.apply(*inputs, shape=[2, count], dtype=d.pick(None, 1, 11), seed=seed, **numbers)
