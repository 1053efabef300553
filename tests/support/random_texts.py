"""Seeded random graphs over a padded batch: masked attention, other moves between, and heads that read few rows."""

import numpy as np
from onnx import TensorProto

from support.grower import FREE, ORDINARY, Grower, require
from support.random_graphs import END, MOVES, binary, positions, unary, where

HIDING = [-1e9, -1e4, -3.0]


class TextGrower(Grower):
    """Its tensors begin as `[entries, length, width]`."""

    def __init__(self, seed):
        super().__init__(seed)
        sizes = [(5, 7, 2), (3, 19, 6), (1, 2, 1), (self.between(0, 2), self.between(0, 1), 3)]
        self.choices = [dict(zip(FREE, each, strict=True)) for each in sizes]
        self.sequence = [self.pick(["a", "a", "a", 1, 4]), self.pick(["b", "b", "b", 12])]
        self.tensors.append(self.fresh([*self.sequence, self.pick([4, 8])], constant=False))
        self.mask = self.fresh(self.sequence, constant=False, make=self._padding)

    def _padding(self, sizes):
        """On the right, on both sides, with holes, or everywhere."""
        mask = np.zeros(sizes, np.int64)
        for entry in mask:
            start = self.between(0, len(entry) // 2) if self.chance(0.3) else 0
            entry[start : start + self.between(0, len(entry))] = 1
            if self.chance(0.2):
                entry &= self.numbers.integers(0, 2, len(entry))
        return mask

    def is_real(self, *new_axes):
        return self.Cast(self.Unsqueeze(self.mask, list(new_axes)), to=TensorProto.BOOL)

    def width(self, x):
        shape = self.shape(x)
        require(len(shape) == 3 and shape[:2] == self.sequence and isinstance(shape[2], int) and shape[2])
        return shape[2]


def linear(g, x, columns=None):
    width = g.width(x)
    weights = g.numbers.standard_normal((width, columns or g.pick([width, 4, 6]))) / width**0.5
    return g.MatMul(x, weights.astype(np.float32))


def norm(g, x):
    return g.LayerNormalization(x, g.fresh([g.width(x)], constant=True), epsilon=0.1)


def _seen(g, x):
    """Which keys each query sees: the real ones, perhaps only for real queries, or only in a band."""
    seen = g.is_real(1, 2)
    if g.chance(0.2):
        seen = g.And(seen, g.is_real(1, 3))
    if g.chance(0.4):
        places = g.Range(np.int64(0), g.sizes(x, 1), np.int64(1))
        behind = g.Sub(g.Unsqueeze(places, [1]), places)
        seen = g.And(seen, g.GreaterOrEqual(behind, np.int64(g.pick([0, 0, 1, -2]))))
        seen = g.And(seen, g.Less(behind, np.int64(g.pick([3, 99]))))
    return seen


def attend(g, x):
    heads, width = g.pick([1, 2]), g.width(x)
    shape = g.Concat(g.Shape(x, end=2), [heads, 4 // heads], axis=0)
    q, k, v = (
        g.Transpose(g.Reshape(linear(g, g.Tanh(x), 4), shape, allowzero=1), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = g.MatMul(q, k)
    for move in g.random.sample([unary, positions, where], g.pick([0, 0, 0, 1])):
        scores = move(g, scores)
    with g.any_magnitude():
        hiding, seen = g.pick(HIDING), _seen(g, x)
        # Adding -1e4 would keep a few bits of each score, so two right results could differ by much.
        scores = g.Where(seen, scores, hiding) if hiding == -1e4 else g.Add(scores, g.Where(seen, 0.0, hiding))
    mixed = g.Transpose(g.MatMul(g.Softmax(scores), v), perm=[0, 2, 1, 3])
    y = linear(g, g.Reshape(mixed, g.Concat(g.Shape(x, end=2), [4], axis=0), allowzero=1), width)
    return g.Add(x, y) if g.chance(0.8) else y


def anything(g, x):
    g.width(y := g.pick(MOVES)(g, x))
    return y


# Heads


def some_rows(g, x):
    start, end, step = g.pick([(0, 1, 1), (-1, END, 1), (1, 4, 2), (-1, -3, -1)])
    return g.Slice(x, [start], [end], [g.pick([1, 1, 1, 0, 2])], [step])


def _places(g, shape):
    return g.fresh(shape, make=lambda sizes: g.numbers.integers(-2, 2, sizes))


def listed_rows(g, x):
    """NumPy lets any index of an empty array pass, so the choices of sizes with too few rows are dropped here."""
    axis = g.pick([1, 1, 1, 0, 2])
    fitting = {number: values for number, values in g.values.items() if values[x].shape[axis] > 1}
    require(fitting.keys() >= set(range(ORDINARY)))
    g.values = fitting
    return g.Gather(x, _places(g, g.pick([[], [1], [2], [2, 1]])), axis=axis)


def own_rows(g, x):
    """The indices differ from entry to entry, or from column to column."""
    entries, width = g.sequence[0], g.width(x)
    if g.chance(0.3):
        return g.GatherND(x, _places(g, [entries, 1]), batch_dims=1)
    index = _places(g, g.pick([[entries, 2, 1], [entries, 1, 1], [1, 1, width], [1, 2, 1]]))
    return g.GatherElements(x, g.Expand(index, g.Concat(g.Shape(x, end=1), [1, width], axis=0)), axis=1)


def pooled(g, x):
    weights = g.Cast(g.is_real(2), to=TensorProto.FLOAT)
    if g.chance(0.3):
        return g.MatMul(g.Transpose(weights, perm=[0, 2, 1]), x)
    if g.chance():
        return g.ReduceSum(g.Mul(x, weights), [1])
    return g.ReduceMax(g.Where(g.is_real(2), x, -9.0), [1])


def random_text_graph(seed):
    """A model, its feeds, and the outputs for each."""
    g = TextGrower(seed)
    length = g.between(2, 6)
    while len(g.tensors) < length:
        g.grow(g.pick([attend, attend, attend, attend, linear, norm, unary, binary, anything]))
    body, heads = g.tensors[:], g.pick([1, 1, 2])

    def head(g, _):
        x = body[-1] if g.chance(0.8) else g.pick(body)
        return g.pick([some_rows, listed_rows, own_rows, pooled, pooled])(g, x)

    while len(g.tensors) < length + heads:
        g.grow(head)
    outputs = [*g.tensors[length:], *(x for x in body[1:] if g.chance(0.1))]
    return g.finished(list(dict.fromkeys(outputs)))
