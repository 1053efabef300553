"""A graph that grows by random moves, and is evaluated node by node for several choices of its free sizes.

A move is undone if it is invalid for an ordinary choice. A choice with sizes of 0 or 1 is dropped if a move is invalid
only there.
"""

import contextlib
import math
import random
import warnings

import numpy as np
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from support.graphs import Net

FREE = ("a", "b", "c")
FIXED = (1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 16, 17, 33, 70)
ORDINARY = 2  # so many choices of sizes come first, and have no 0 or 1
MOST_ELEMENTS, LARGEST = 40_000, 1e3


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


def _with_a_loop(g, outputs):
    """The later nodes run twice in a loop, and the results are those of the second turn."""
    net, body, cut = Net(prefix="outer"), Net(prefix="body"), g.between(0, len(g.nodes))
    net.inputs, net.initializers, net.nodes, body.nodes = g.inputs, g.initializers, g.nodes[:cut], g.nodes[cut:]
    body.input("turn", [], np.int64)
    graph = body.graph(*map(body.Identity, [body.input("going", [], bool), *outputs]))
    stacks = net.Loop(np.int64(2), None, body=graph, outputs=len(outputs))
    return net.model(*(net.Gather(stack, np.int64(1)) for stack in stacks))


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
