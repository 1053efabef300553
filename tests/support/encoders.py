"""Small text encoders, with the masks and the heads that exporters write."""

import functools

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


def behind(net):
    """How far each key lies before each query."""
    places = net.Range(np.int64(0), net.Squeeze(length_of(net), [0]), np.int64(1))
    return net.Sub(net.Unsqueeze(places, [1]), places)


def window(net, scores):
    return net.Where(net.And(by_key(net, 9), net.Less(net.Abs(behind(net)), np.int64(2))), scores, LOWEST)


def only_earlier(net, scores):
    """A table of floats hides a query's own key too, so the first query of a text gives weight to padding."""
    table = np.where(np.tri(LONGEST, k=-1), 0, -1e9).astype(np.float32)
    return net.Add(net.Add(scores, square(net, table)), net.Where(by_key(net, 9), 0.0, -1e9))


def one_head(net, scores):
    """The other sees the padding."""
    return net.Where(net.Or(by_key(net, 9), np.array([False, True]).reshape(HEADS, 1, 1)), scores, LOWEST)


def flat_gather(net, scores):
    """As TorchScript exports `mask[entries[:, None, None, None], keys]`."""
    entries, keys = (net.Range(np.int64(0), net.Gather(net.Shape("ids"), np.int64(i)), np.int64(1)) for i in (0, 1))
    starts = net.Mul(net.Unsqueeze(entries, [1, 2, 3]), net.Shape("mask", start=1))
    seen = net.Gather(net.Reshape(net.Cast("mask", to=9), [-1]), net.Add(keys, starts))
    return net.Where(seen, scores, LOWEST)


MASKS = {
    "additive": additive(-10000.0),
    "lowest": additive(LOWEST),
    "boolean": lambda net, scores: net.Where(by_key(net, 9), scores, -np.inf),
    "filled": lambda net, scores: net.Where(net.Equal(net.Unsqueeze("mask", [1, 2]), np.int64(0)), -1e9, scores),
    "from ids": lambda net, scores: net.Where(net.Equal(net.Unsqueeze("ids", [1, 2]), np.int64(0)), -1e9, scores),
    "both ways": both_ways,
    "causal": causal,
    "relative": relative,
    "window": window,
    "only earlier": only_earlier,
    "one head": one_head,
    "flat gather": flat_gather,
    "weak": additive(-3.0),  # it hides nothing
}


def as_heads(net, x, order=(0, 2, 1, 3)):
    return net.Transpose(net.Reshape(x, [0, 0, HEADS, WIDTH // HEADS]), perm=order)


def side_by_side(net, heads):
    return net.Reshape(net.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def spelled_out(net, q, k, v, mask, normalised=None):
    logits = mask(net, net.Mul(net.MatMul(as_heads(net, q), as_heads(net, k, [0, 2, 3, 1])), 0.35))
    return side_by_side(
        net, net.MatMul(normalised(net, logits) if normalised else net.Softmax(logits), as_heads(net, v))
    )


def without_nan(net, logits):
    """As PyTorch exports `scaled_dot_product_attention`. A constant with an axis is a weight."""
    weights = net.Softmax(logits)
    return net.Where(net.IsNaN(weights), np.zeros(1, np.float32), weights)


def merged(net, q, k, v):
    """The length comes first, and the heads are merged with the batch, as in `nn.MultiheadAttention`."""
    length, size = length_of(net), WIDTH // HEADS
    shape = net.Concat(length, [-1, size], axis=0)
    q, k, v = (
        net.Transpose(net.Reshape(net.Transpose(x, perm=[1, 0, 2]), shape), perm=order)
        for x, order in ((q, [1, 0, 2]), (k, [1, 2, 0]), (v, [1, 0, 2]))
    )
    scores = net.Reshape(net.MatMul(q, k), net.Concat([-1, HEADS], length, length, axis=0))
    weights = net.Reshape(net.Softmax(MASKS["lowest"](net, scores)), net.Concat([-1], length, length, axis=0))
    return side_by_side(net, net.Reshape(net.MatMul(weights, v), net.Concat([-1, HEADS], length, [size], axis=0)))


def relative_by_content(net, q, k, v):
    """As in DeBERTa, each query and each key is multiplied with a table of distances."""
    entries, length = net.Shape("ids", end=1), length_of(net)
    table = net.Expand(floats(1, HEADS, WIDTH // HEADS, 5) / 4, net.Concat(entries, [1, 1, 1], axis=0))
    distances = net.Clip(net.Add(behind(net), np.int64(2)), np.int64(0), np.int64(4))
    distances = net.Expand(distances, net.Concat(entries, [HEADS], length, length, axis=0))
    of_queries, of_keys = (net.GatherElements(net.MatMul(as_heads(net, x), table), distances, axis=3) for x in (q, k))
    bias = net.Add(of_queries, net.Transpose(of_keys, perm=[0, 1, 3, 2]))
    return spelled_out(net, q, k, v, lambda net, scores: both_ways(net, net.Add(scores, bias)))


def standard(shared_heads, to=1, **attributes):
    """ONNX's own operator."""

    def build(net, q, k, v):
        k, v = (net.Slice(x, [0], [WIDTH // HEADS * shared_heads], [2]) for x in (k, v))
        seen = net.Expand(by_key(net, 9), net.Concat([1, 1], length_of(net), [1], axis=0))
        q, k, v = (net.Cast(x, to=to) for x in (q, k, v))
        return net.Cast(net.Attention(q, k, v, seen, q_num_heads=HEADS, kv_num_heads=shared_heads, **attributes), to=1)

    return build


def microsoft(net, q, k, v):
    return net.MultiHeadAttention(q, k, v, None, net.Cast("mask", to=6), num_heads=HEADS, domain=MICROSOFT)


ATTENTIONS = {name: functools.partial(spelled_out, mask=mask) for name, mask in MASKS.items()} | {
    "no nan": functools.partial(spelled_out, mask=MASKS["boolean"], normalised=without_nan),
    "merged": merged,
    "by content": relative_by_content,
    "grouped": standard(1),
    "grouped and causal": standard(1, is_causal=1),
    "halves": standard(HEADS, to=10),
    "microsoft": microsoft,
}


def attention(net, x, form, seed):
    return ATTENTIONS[form](net, *(linear(net, x, seed + i) for i in range(3)))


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
    """`mask` names one of the `ATTENTIONS`, or is a list with one for each layer."""
    net = Net(23)
    net.input("ids", shape, np.int64)
    net.input("mask", shape, np.int64)
    positions = net.Slice(floats(LONGEST, WIDTH), [0], length_of(net), [0])
    x = net.Add(net.Gather(floats(VOCABULARY, WIDTH), "ids"), positions)
    for layer, form in enumerate([mask] * layers if isinstance(mask, str) else mask):
        x = net.LayerNormalization(net.Add(linear(net, attention(net, x, form, 10 * layer), layer), x), floats(WIDTH))
        x = net.Add(net.Relu(linear(net, x, 10 * layer + 5)), x)
        x = between(net, x) if between and layer == 0 else x
    return net.model(*(HEADS_OF_MODELS[head](net, x) for head in heads))


def texts(*rows):
    """Each row is a string in which x is a real token."""
    mask = np.array([[c == "x" for c in row] for row in rows], np.int64).reshape(len(rows), -1)
    return {"ids": np.random.default_rng(0).integers(1, VOCABULARY, mask.shape) * mask, "mask": mask}
