"""Seeded random graphs with free sizes, together with feeds and what ONNX's reference evaluator makes of those."""

import contextlib

import numpy as np
from onnx import TensorProto

from support.grower import FIXED, Grower, Invalid, require

END = 2**63 - 1


# Views


def transpose(g, x):
    require(g.rank(x) > 1)
    return g.Transpose(x, perm=g.random.sample(range(g.rank(x)), g.rank(x)))


def merge_axes(g, x):
    require((rank := g.rank(x)) > 1)
    if g.chance(0.2):
        return g.Flatten(x, axis=g.between(0, rank))
    axis = g.between(0, rank - 2)
    if axis == rank - 2 and g.chance():
        return g.Reshape(x, [0] * axis + [-1])
    merged = g.Mul(g.sizes(x, [axis]), g.sizes(x, [axis + 1]))
    shape = g.Concat(g.Shape(x, end=axis), merged, g.Shape(x, start=axis + 2), axis=0)
    return g.Reshape(x, shape, allowzero=1)


def cut_axis(g, x):
    axis = g.axis(x) % g.rank(x)
    factor = g.pick([2, 2, 3, 4]) if g.chance(0.7) else None
    part = [factor] if factor else g.sizes(g.tensors[0], [g.axis(g.tensors[0])])
    parts = g.random.sample([part, g.Div(g.sizes(x, [axis]), part)], 2)
    return g.Reshape(x, g.Concat(g.Shape(x, end=axis), *parts, g.Shape(x, start=axis + 1), axis=0), allowzero=1)


def reshape_like(g, x):
    return g.Reshape(x, g.Shape(g.pick(g.tensors)), allowzero=1)


def unit_axes(g, x):
    ones = [axis for axis, size in enumerate(g.shape(x)) if size == 1]
    return g.Squeeze(x, [g.pick(ones)]) if ones and g.chance() else g.Unsqueeze(x, [g.between(-1, g.rank(x))])


def slice_(g, x):
    axes = g.some_axes(x)[:2]
    steps = [g.pick([1, 1, 1, 2, 3, -1, -1, -2]) for _ in axes]
    ranges = [
        (g.pick([0, 0, 1, 2, -3, -50]), g.pick([END, END, -1, 3, 50]))[:: 1 if step > 0 else -1] for step in steps
    ]
    starts, ends = zip(*ranges, strict=True)
    ends = [-END if step < 0 and g.chance() else end for step, end in zip(steps, ends, strict=True)]
    if len(axes) == 1 and steps[0] > 0 and g.chance(0.3):
        ends = g.sizes(other := g.pick(g.tensors), [g.axis(other)])
    y = g.Slice(x, list(starts), ends, axes, steps)
    require(g.values[1][y].size)
    return y


def split(g, x):
    axis = g.axis(x)
    parts = g.Split(x, axis=axis, num_outputs=2, outputs=2)
    return g.pick(parts) if g.chance() else g.Mul(parts[0], g.Sigmoid(parts[1]))


def expand(g, x):
    if g.chance(0.3):
        require(g.rank(x))
        return g.Tile(x, [g.pick([1, 1, 2, 3]) for _ in g.shape(x)])
    return g.Expand(x, g.Shape(g.partner(x)))


# Maps


def unary(g, x):
    return g.node(g.pick(["Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Erf", "HardSigmoid", "LeakyRelu", "Softsign"]), x)


def binary(g, x):
    op, other = g.pick(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div"]), g.partner(x)
    return g.Div(x, g.Add(g.Abs(other), 1.0)) if op == "Div" else g.node(op, *g.random.sample([x, other], 2))


def where(g, x):
    if g.chance(0.3):
        require(g.rank(x) > 1)
        return g.Trilu(x, np.int64(g.between(-1, 1)), upper=g.between(0, 1))
    return g.Where(g.Less(g.partner(x), 0.123), *g.random.sample([x, g.partner(x) if g.chance() else 2.0], 2))


def positions(g, x):
    axis = g.axis(x) % g.rank(x)
    steps = g.Cast(g.Range(np.int64(0), g.sizes(x, axis), np.int64(1)), to=TensorProto.FLOAT)
    return g.Add(x, g.Reshape(g.Mul(steps, 0.125), [-1] + [1] * (g.rank(x) - 1 - axis)))


# Reductions


def reduce(g, x):
    op = g.pick(["Sum", "Sum", "Mean", "Mean", "Max", "Min", "L1", "SumSquare"])
    return g.node(f"Reduce{op}", x, g.some_axes(x), keepdims=g.between(0, 1))


def centre(g, x):
    """A reduction that meets its own source, or another tensor, again."""
    total = g.node(g.pick(["ReduceMean", "ReduceMax", "ReduceSum"]), x, g.some_axes(x), keepdims=int(g.chance(0.8)))
    return g.node(g.pick(["Sub", "Sub", "Mul", "Add"]), x if g.chance(0.8) else g.pick(g.tensors), total)


def row(g, x):
    axis = g.axis(x)
    if g.chance(0.6):
        return g.node(g.pick(["Softmax", "Softmax", "LogSoftmax"]), x, axis=axis)
    return g.LayerNormalization(x, g.fresh(g.shape(x)[axis:]), axis=axis, epsilon=0.1)


def running(g, x):
    return g.CumSum(x, np.int64(g.axis(x)), exclusive=g.between(0, 1), reverse=g.between(0, 1))


# Gathers and joins


def _indices(g, x, axis, shape):
    reach = min(values[x].shape[axis] or 1 for values in g.values.values())
    return g.fresh(shape, make=lambda sizes: g.numbers.integers(-reach, reach, sizes))


def gather(g, x):
    axis = g.axis(x)
    if g.chance(0.7):
        return g.Gather(x, _indices(g, x, axis, [g.size() for _ in range(g.between(0, 2))]), axis=axis)
    shape = g.shape(x)
    shape[axis] = g.size()
    return g.GatherElements(x, _indices(g, x, axis, shape), axis=axis)


def scatter(g, x):
    axis, shape = g.axis(x), g.shape(x)
    shape[axis] = g.size()
    require(len(shape) <= 3 and g.values[1][x].size < 2000)
    return g.ScatterElements(
        x, _indices(g, x, axis, shape), g.fresh(shape), axis=axis, reduction=g.pick(["add", "max"])
    )


def concat(g, x):
    axis, shape = g.axis(x), g.shape(x)
    shape[axis] = g.size()
    others = [g.pick([x, g.pick(g.tensors)]) if g.chance() else g.fresh(shape) for _ in range(g.between(1, 2))]
    return g.Concat(*g.random.sample([x, *others], len(others) + 1), axis=axis)


def pad(g, x):
    axes, mode = g.some_axes(x)[:2], g.pick(["constant", "constant", "edge", "reflect", "wrap"])
    return g.Pad(x, [g.pick([0, 1, 1, 2, 3]) for _ in axes * 2], g.pick([0.0, 1.5]), axes, mode=mode)


# Products and windows


def matmul(g, x):
    require(shape := g.shape(x))
    batch = [size if size and g.chance(0.7) else 1 for size in shape[:-2]] * g.chance(0.4)
    if g.chance(0.2):
        return g.MatMul(x, g.pick([*g.tensors, _swapped(g, x)]))
    if len(shape) > 1 and g.chance(0.2):
        return g.MatMul(g.fresh([*batch, g.size(), shape[-2]]), x)
    if g.chance(0.3):
        return g.MatMul(x, _swapped(g, g.fresh([*batch, g.size(), shape[-1]])))
    return g.MatMul(x, g.fresh([*batch, shape[-1], g.size()]))


def _swapped(g, x):
    require((rank := g.rank(x)) > 1)
    return g.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _window(g, x):
    require((rank := g.rank(x) - 2) in (1, 2))
    kernel = [g.pick([1, 2, 3, 3]) for _ in range(rank)]
    return {
        "kernel_shape": kernel,
        "strides": [g.pick([1, 1, 2, 3]) for _ in kernel],
        "dilations": [g.pick([1, 1, 1, 2]) for _ in kernel],
        "pads": [g.between(0, taps - 1) for taps in kernel * 2],
    }


def convolve(g, x):
    window = _window(g, x)
    require(isinstance(channels := g.shape(x)[1], int) and channels)
    groups = g.pick([1, 1, channels])
    outputs = groups * g.pick([1, 2] if groups > 1 else FIXED)
    weights = g.fresh([outputs, channels // groups, *window["kernel_shape"]], constant=g.chance(0.9))
    return g.Conv(x, weights, *[g.fresh([outputs])] * g.chance(), group=groups, **window)


def pool(g, x):
    window = _window(g, x) | {"ceil_mode": g.between(0, 1)}
    return g.MaxPool(x, **window) if g.chance() else g.AveragePool(x, count_include_pad=g.between(0, 1), **window)


def attend(g, x):
    require(len(shape := g.shape(x)) > 1)
    batch, length = [size if size and g.chance(0.85) else 1 for size in shape[:-2]], g.size()
    keys = x if g.chance(0.3) else g.fresh([*batch, length, shape[-1]])
    scores = g.Mul(g.MatMul(x, _swapped(g, keys)), 0.25)
    for move in g.random.sample([binary, where, unary, positions], g.between(0, 2)):
        scores = move(g, scores)
    weights = g.Softmax(scores, axis=-1) if g.chance(0.7) else g.pick([row, centre])(g, scores)
    g.tensors += [g.pick([scores, weights])] * g.chance(0.15)
    values = keys if g.chance(0.3) else g.fresh([*batch, g.shape(keys)[-2], g.size()])
    return g.MatMul(weights, values)


def _layer_weights(g, *shape, terms):
    return (g.numbers.standard_normal(shape) / terms**0.5).astype(np.float32)


def wide_layers(g, x):
    """Only products of about this size round their operands at a lower precision."""
    require((shape := g.shape(x)) and isinstance(k := shape[-1], int) and k)
    hidden, columns = g.pick([128, 130, 264, 520]), g.pick([128, 129, 144])
    x = g.Tanh(g.MatMul(x, _layer_weights(g, k, hidden, terms=k)))
    return g.MatMul(x, _layer_weights(g, hidden, columns, terms=hidden))


def wide_convolutions(g, x):
    window = _window(g, x)
    require(isinstance(channels := g.shape(x)[1], int) and channels)
    hidden, kernel = g.pick([64, 70, 128]), window["kernel_shape"]
    x = g.Tanh(g.Conv(x, _layer_weights(g, hidden, channels, *[1] * len(kernel), terms=channels)))
    return g.Conv(x, _layer_weights(g, g.pick([64, 128]), hidden, *kernel, terms=hidden * np.prod(kernel)), **window)


VIEWS = [transpose, transpose, merge_axes, merge_axes, cut_axis, cut_axis, reshape_like, unit_axes, slice_, slice_]
MOVES = [
    *VIEWS, split, expand, unary, binary, binary, binary, where, positions, reduce, reduce, centre, centre, row, row,
    running, gather, gather, scatter, concat, concat, pad, matmul, matmul, convolve, pool, pool, attend,
]  # fmt: skip


def random_graph(seed, is_wide=False):
    """A model, its feeds, and the outputs for each. In a wide one, a third of the moves add large products."""
    g = Grower(seed)
    while not g.tensors:
        with contextlib.suppress(Invalid):
            g.tensors.append(g.fresh([g.size() for _ in range(g.pick([1, 2, 2, 3, 3, 3, 4, 4]))], constant=False))
    # Half of the graphs have only a few kinds of move, which then meet in many ways.
    length, moves = (
        g.between(3, 9),
        MOVES if g.chance() else [*g.random.sample(MOVES, 3), binary, g.pick([centre, row, reduce])],
    )
    if is_wide:
        moves = [*moves, *[wide_layers, wide_convolutions] * (len(moves) // 4)]
    while len(g.tensors) < length:
        g.grow(g.pick(moves))
    return g.finished(list(dict.fromkeys([g.tensors[-1], *(x for x in g.tensors[1:] if g.chance(0.15))])))
