"""Small text encoders, with the masks and the heads that exporters write."""

import numpy as np

from support.graphs import MICROSOFT, Net, floats

WIDTH, HEADS, VOCABULARY, LONGEST = 16, 2, 11, 40
LOWEST = float(np.finfo(np.float32).min)


def linear(net, x, seed, columns=WIDTH):
    return net.Add(net.MatMul(x, floats(WIDTH, columns, seed=seed) / 4), floats(columns, seed=seed))


def length_of(net):
    return net.Shape("ids", start=1, end=2)


def square(net, table):
    """The first rows and columns of a table by query and key."""
    length = length_of(net)
    return net.Slice(table, [0, 0], net.Concat(length, length, axis=0), [-2, -1])


def by_key(net, to=1):
    return net.Cast(net.Unsqueeze("mask", [1, 2]), to=to)


def additive(value):
    return lambda net, scores: net.Add(scores, net.Mul(net.Sub(1.0, by_key(net)), value))


def both_ways(net, scores):
    """Padded queries see no key."""
    pairs = net.And(by_key(net, 9), net.Cast(net.Unsqueeze("mask", [1, 3]), to=9))
    return net.Where(pairs, scores, LOWEST)


def causal(net, scores):
    seen = net.And(by_key(net, 9), square(net, np.tri(LONGEST, dtype=bool)))
    return net.Add(scores, net.Where(seen, 0.0, LOWEST))


def relative(net, scores):
    return net.Add(
        scores, net.Add(square(net, floats(1, HEADS, LONGEST, LONGEST)), net.Where(by_key(net, 9), 0.0, -1e9))
    )


MASKS = {
    "additive": additive(-10000.0),
    "lowest": additive(LOWEST),
    "boolean": lambda net, scores: net.Where(by_key(net, 9), scores, -np.inf),
    "filled": lambda net, scores: net.Where(net.Equal(net.Unsqueeze("mask", [1, 2]), np.int64(0)), -1e9, scores),
    "from ids": lambda net, scores: net.Where(net.Equal(net.Unsqueeze("ids", [1, 2]), np.int64(0)), -1e9, scores),
    "both ways": both_ways,
    "causal": causal,
    "relative": relative,
    "weak": additive(-3.0),  # it hides nothing
}


def attention(net, x, mask, seed):
    if mask == "microsoft":
        q, k, v = (linear(net, x, seed + i) for i in range(3))
        return net.MultiHeadAttention(q, k, v, None, net.Cast("mask", to=6), num_heads=HEADS, domain=MICROSOFT)
    q, k, v = (
        net.Transpose(net.Reshape(linear(net, x, seed + i), [0, 0, HEADS, WIDTH // HEADS]), perm=perm)
        for i, perm in enumerate(([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
    )
    mixed = net.MatMul(net.Softmax(MASKS[mask](net, net.Mul(net.MatMul(q, k), 0.35))), v)
    return net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def weights(net):
    return net.Cast(net.Unsqueeze("mask", [2]), to=1)


def last_token(net, x):
    last = net.Sub(net.ReduceSum("mask", [1]), np.int64(1))
    return net.GatherND(x, net.Max(last, np.int64(0)), batch_dims=1)


HEADS_OF_MODELS = {
    "first": lambda net, x: net.Tanh(linear(net, net.Gather(x, np.int64(0), axis=1), 90, 3)),
    "last": last_token,
    "mean": lambda net, x: net.ReduceSum(net.Mul(x, weights(net)), [1]),
    "max": lambda net, x: net.ReduceMax(net.Where(net.Cast(weights(net), to=9), x, -1e9), [1]),
    "product": lambda net, x: net.MatMul(net.Transpose(weights(net), perm=[0, 2, 1]), x),
    "tokens": lambda net, x: x,
    "plain mean": lambda net, x: net.ReduceMean(x, [1]),  # it reads the padding
}


def encoder(mask, *heads, layers=2, between=None, shape=("batch", "length")):
    net = Net()
    net.input("ids", shape, np.int64)
    net.input("mask", shape, np.int64)
    positions = net.Slice(floats(LONGEST, WIDTH), [0], length_of(net), [0])
    x = net.Add(net.Gather(floats(VOCABULARY, WIDTH), "ids"), positions)
    for layer in range(layers):
        x = net.LayerNormalization(net.Add(linear(net, attention(net, x, mask, 10 * layer), layer), x), floats(WIDTH))
        x = net.Add(net.Relu(linear(net, x, 10 * layer + 5)), x)
        x = between(net, x) if between and layer == 0 else x
    return net.model(*(HEADS_OF_MODELS[head](net, x) for head in heads))


def texts(*rows):
    """Each row is a string in which x is a real token."""
    mask = np.array([[c == "x" for c in row] for row in rows], np.int64).reshape(len(rows), -1)
    return {"ids": np.random.default_rng(0).integers(1, VOCABULARY, mask.shape) * mask, "mask": mask}
