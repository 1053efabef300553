"""Seeded random graphs with free sizes, together with feeds and what ONNX's reference evaluator makes of those.

A graph grows by random moves. Each node is evaluated at once for several choices of the free sizes. A move is undone
if it is invalid for an ordinary choice, and a choice with sizes of 0 or 1 is dropped if a move is invalid only there.
"""

import contextlib
import math
import random
import warnings

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

from support.graphs import Net

FREE = ("a", "b", "c")
FIXED = (1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 16, 17, 33, 70)
ORDINARY = 2  # so many choices of sizes come first, and have no 0 or 1
MOST_ELEMENTS, LARGEST = 40_000, 1e3
END = 2**63 - 1


class Invalid(Exception):
    """The move does not apply."""


def require(condition):
    if not condition:
        raise Invalid


class Grower(Net):
    def __init__(self, seed):
        super().__init__()
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.between = self.random.choice, self.random.randint
        pools = [(2, 3, 4, 5, 7), (6, 8, 9, 19, 35), (1, 1, 2, 5), (0, 0, 1, 3, 6)]
        self.choices = [dict(zip(FREE, self.random.sample(pool, 3), strict=True)) for pool in pools]
        self.values = {number: {} for number in range(len(pools))}  # for each choice that is still valid
        self.tensors = []  # the floats that a move may start from
        self._largest = LARGEST

    @contextlib.contextmanager
    def any_magnitude(self):
        self._largest = math.inf
        try:
            yield
        finally:
            self._largest = LARGEST

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def shape(self, x):
        """A size is a number, a name, or None for another that is free."""
        shapes = [self.values[number][x].shape for number in range(ORDINARY)]
        names = {tuple(choice[name] for choice in self.choices[:ORDINARY]): name for name in FREE}
        return [sizes[0] if len(set(sizes)) == 1 else names.get(sizes) for sizes in zip(*shapes, strict=True)]

    def rank(self, x):
        return self.values[0][x].ndim

    def axis(self, x):
        require(self.rank(x))
        return self.between(-self.rank(x), self.rank(x) - 1)

    def some_axes(self, x):
        require(rank := self.rank(x))
        return [axis - rank * self.chance() for axis in self.random.sample(range(rank), self.between(1, min(rank, 3)))]

    def size(self):
        return self.pick(FREE) if self.chance(0.4) else self.pick(FIXED)

    def fresh(self, shape, constant=None, make=None):
        """An input or, for a fixed shape, perhaps a weight."""
        require(None not in shape)
        make = make or (lambda sizes: self.numbers.standard_normal(sizes).astype(np.float32))
        sizes = {number: [self.choices[number].get(size, size) for size in shape] for number in self.values}
        require(math.prod(sizes[1]) <= MOST_ELEMENTS)
        if all(isinstance(size, int) for size in shape) and (self.chance() if constant is None else constant):
            return self.constant(make(shape))
        name = f"x{len(self.inputs)}"
        for number, values in self.values.items():
            values[name] = np.asarray(make(sizes[number]))
        declared = [None if size in FREE and self.chance(0.1) else size for size in shape]
        return self.input(name, declared, self.values[0][name].dtype)

    def partner(self, x):
        """Something that broadcasts with x, and may be larger."""
        if self.chance(0.4):
            return self.pick(self.tensors)
        shape = [
            self.size() if size == 1 and self.chance(0.3) else 1 if size is None or self.chance(0.3) else size
            for size in self.shape(x)
        ]
        return self.fresh(shape[self.between(0, len(shape)) * self.chance(0.4) :])

    def constant(self, value, name=None):
        name = super().constant(value, name)
        for values in self.values.values():
            values[name] = numpy_helper.to_array(self.initializers[-1])
        return name

    def node(self, op, *inputs, **more):
        result = super().node(op, *inputs, **more)
        node = self.nodes[-1]
        for number, values in list(self.values.items()):
            try:
                values.update(zip(node.output, self._evaluate(node, values), strict=True))
            except Exception as error:
                if number < ORDINARY:
                    raise Invalid from error
                del self.values[number]
        require(len({self.values[number][node.output[0]].ndim for number in self.values}) == 1)
        return result

    def _evaluate(self, node, values):
        given = {name: values[name] for name in node.input if name}
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            oracle = ORACLES.get(node.op_type)
            results = oracle(node, *given.values()) if oracle else None
            results = results or ReferenceEvaluator(node, opsets={"": self.opset}).run(None, given)
        results = list(map(np.asarray, results))
        for x in results:
            require(x.size <= MOST_ELEMENTS and x.ndim <= 6)
            require(x.dtype.kind != "f" or (abs(x) < self._largest).all())
        return [x.astype(np.float32) if x.dtype.kind == "f" else x for x in results]

    def sizes(self, x, axes):
        return self.Gather(self.Shape(x), np.array(axes, np.int64))

    def grow(self, move):
        before = len(self.nodes), len(self.inputs), len(self.initializers), dict(self.values), [*self.tensors]
        x = self.tensors[-1] if self.chance(0.75) else self.pick(self.tensors)
        try:
            self.tensors.append(move(self, x))
        except Invalid:
            del self.nodes[before[0] :], self.inputs[before[1] :], self.initializers[before[2] :]
            self.values, self.tensors = before[3:]

    def finished(self, outputs):
        """The model, its feeds, and the outputs for each."""
        feeds = [{x.name: values[x.name] for x in self.inputs} for values in self.values.values()]
        expected = [[values[name] for name in outputs] for values in self.values.values()]
        return _with_a_loop(self, outputs) if self.chance(0.15) else self.model(*outputs), feeds, expected


def _attributes(node):
    return {x.name: list(x.ints) or x.i for x in node.attribute}


def _pooled(node, x):
    """By the specification's formulas: the reference evaluator's pooling is slow."""
    given, rank = _attributes(node), x.ndim - 2
    averages = node.op_type == "AveragePool"
    y, counts = x.astype(float), np.ones(x.shape[2:])[None, None]
    for axis in range(rank):
        taps, stride, step = (given[name][axis] for name in ("kernel_shape", "strides", "dilations"))
        (before, after), size = given["pads"][axis::rank], x.shape[2 + axis]
        room = size + before + after - (taps - 1) * step - 1
        require(room >= 0 and size > 0)
        count = (room + (stride - 1) * given["ceil_mode"]) // stride + 1
        count -= given["ceil_mode"] and (count - 1) * stride >= size + before
        places = np.arange(count)[:, None] * stride + np.arange(taps) * step - before
        inside = (places >= 0) & (places < size)
        require(inside.any(1).all())
        windows = np.moveaxis(y, 2 + axis, -1)[..., places.clip(0, size - 1)]
        windows = np.where(inside, windows, 0).sum(-1) if averages else np.where(inside, windows, -np.inf).max(-1)
        y = np.moveaxis(windows, -1, 2 + axis)
        padded = (places < size + after) | (max(given["dilations"]) > 1)
        counted = padded if given.get("count_include_pad") else inside
        counts = np.moveaxis(np.moveaxis(counts, 2 + axis, -1)[..., :1] * counted.sum(1), -1, 2 + axis)
    return [y / counts if averages else y]


def _fitting(node, x, weights, *_):
    """The reference evaluator gives an empty result for a window that does not fit."""
    given, rank = _attributes(node), x.ndim - 2
    for axis, (size, taps) in enumerate(zip(x.shape[2:], weights.shape[2:], strict=True)):
        require(size > 0 and size + sum(given["pads"][axis::rank]) > (taps - 1) * given["dilations"][axis])


def _sliced(node, x, *bounds):
    """A backward slice clamps its start to the first element, where NumPy gives nothing."""
    for start, end, axis, step in zip(*bounds, strict=True):
        start = max(start, -x.shape[axis]) if step < 0 else start
        x = np.take(x, np.arange(x.shape[axis])[start:end:step], axis)
    return [x]


def _gathered(node, x, indices):
    """NumPy lets any index of an empty array pass."""
    require(not indices.size or x.shape[_attributes(node).get("axis", 0)])


def _defined(node, *operands):
    require(operands[-1].all())


ORACLES = {
    "Div": _defined,
    "MaxPool": _pooled,
    "AveragePool": _pooled,
    "Conv": _fitting,
    "Slice": _sliced,
    "Gather": _gathered,
}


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


VIEWS = [transpose, transpose, merge_axes, merge_axes, cut_axis, cut_axis, reshape_like, unit_axes, slice_, slice_]
MOVES = [
    *VIEWS, split, expand, unary, binary, binary, binary, where, positions, reduce, reduce, centre, centre, row, row,
    running, gather, gather, scatter, concat, concat, pad, matmul, matmul, convolve, pool, pool, attend,
]  # fmt: skip


def _with_a_loop(g, outputs):
    """The later nodes run twice in a loop, and the results are those of the second turn."""
    net, body, cut = Net(prefix="outer"), Net(prefix="body"), g.between(0, len(g.nodes))
    net.inputs, net.initializers, net.nodes, body.nodes = g.inputs, g.initializers, g.nodes[:cut], g.nodes[cut:]
    body.input("turn", [], np.int64)
    graph = body.graph(*map(body.Identity, [body.input("going", [], bool), *outputs]))
    stacks = net.Loop(np.int64(2), None, body=graph, outputs=len(outputs))
    return net.model(*(net.Gather(stack, np.int64(1)) for stack in stacks))


def random_graph(seed):
    """A model, its feeds, and the outputs for each."""
    g = Grower(seed)
    while not g.tensors:
        with contextlib.suppress(Invalid):
            g.tensors.append(g.fresh([g.size() for _ in range(g.pick([1, 2, 2, 3, 3, 3, 4, 4]))], constant=False))
    # Half of the graphs have only a few kinds of move, which then meet in many ways.
    length, moves = (
        g.between(3, 9),
        MOVES if g.chance() else [*g.random.sample(MOVES, 3), binary, g.pick([centre, row, reduce])],
    )
    while len(g.tensors) < length:
        g.grow(g.pick(moves))
    return g.finished(list(dict.fromkeys([g.tensors[-1], *(x for x in g.tensors[1:] if g.chance(0.15))])))
