"""A decoder of one layer, as several exporters would write it. All take `ids` and give `logits`."""

import numpy as np

from support.graphs import MICROSOFT, Net, floats

WORDS, HEADS, WIDTH = 40, 2, 16
HIDDEN = HEADS * WIDTH
CACHES = {"old_keys": "keys", "old_values": "values"}  # no name says what they are
TEXT = np.random.default_rng(0).integers(0, WORDS, (1, 2000))


def _linear(net, x, columns, seed):
    return net.MatMul(x, floats(HIDDEN, columns, seed=seed) / 6)


def _heads(net, x):
    return net.Transpose(net.Reshape(x, [0, 0, HEADS, WIDTH]), perm=[0, 2, 1, 3])


def _side_by_side(net, x):
    return net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, HIDDEN])


def _begun(batch):
    net = Net(24)
    ids = net.input("ids", [batch, "new"], np.int64)
    pasts = [net.input(name, [batch, HEADS, "past", WIDTH]) for name in CACHES]
    x = net.Gather(floats(WORDS, HIDDEN), ids)
    return net, x, pasts


def _logits(net, x, mixed):
    """Those of the last token."""
    x = net.Add(x, net.Add(_linear(net, mixed, HIDDEN, 4), floats(HIDDEN)))
    return net.MatMul(net.Slice(x, [-1], [2**31], [1]), floats(HIDDEN, WORDS, seed=5), outputs=["logits"])[0]


def counting():
    """As ONNX Runtime GenAI's, it counts the ones of its `mask`."""
    net, x, pasts = _begun("batch")
    mask = net.input("mask", ["batch", "total"], np.int64)
    lengths = net.Cast(net.Sub(net.ReduceSum(mask, [1]), [1]), to=6), net.Cast(net.Gather(net.Shape(mask), 1), to=6)
    attributes = {"domain": MICROSOFT, "num_heads": HEADS, "kv_num_heads": HEADS, "outputs": ["y", *CACHES.values()]}
    q, k, v = (_linear(net, x, HIDDEN, seed) for seed in (1, 2, 3))
    mixed, *presents = net.GroupQueryAttention(q, k, v, *pasts, *lengths, **attributes)
    return net.model(_logits(net, x, mixed), *presents)


def standard():
    """With the Attention operator, and a batch of 1."""
    net, x, pasts = _begun(1)
    heads = (_heads(net, _linear(net, x, HIDDEN, seed)) for seed in (1, 2, 3))
    mixed, *presents = net.Attention(*heads, None, *pasts, is_causal=1, outputs=["y", *CACHES.values()])
    return net.model(_logits(net, x, _side_by_side(net, mixed)), *presents)


def _attended(net, x, pasts):
    """Causal attention that is spelled out. Gives its result, the keys and the values."""
    q, k, v = (_heads(net, _linear(net, x, HIDDEN, seed)) for seed in (1, 2, 3))
    if pasts:
        k, v = (net.Concat(past, new, axis=2) for past, new in zip(pasts, (k, v), strict=True))
    new, total = (net.Squeeze(net.Shape(each, start=2, end=3)) for each in (q, k))
    seen = net.LessOrEqual(net.Range(0, total, 1), net.Unsqueeze(net.Range(net.Sub(total, new), total, 1), [1]))
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), WIDTH**-0.5)
    weights = net.Softmax(net.Where(seen, scores, float("-inf")), axis=-1)
    return _side_by_side(net, net.MatMul(weights, v)), k, v


def concatenating():
    """As optimum's."""
    net, x, pasts = _begun("batch")
    mixed, *presents = _attended(net, x, pasts)
    named = [net.Identity(each, outputs=[name])[0] for each, name in zip(presents, CACHES.values(), strict=True)]
    return net.model(_logits(net, x, mixed), *named)


def merged():
    """As optimum's merged decoders. It adds the mean of what its first call makes of `sound`."""
    net, x, pasts = _begun("batch")
    sound = net.input("sound", ["batch", "frames", HIDDEN])
    heard = net.input("old_sound", ["batch", HEADS, "frames", WIDTH])
    branches = {}
    for name, has_past in (("then_branch", True), ("else_branch", False)):
        inner = Net(24, name)
        mixed, k, v = _attended(inner, x, pasts if has_past else None)
        cross = heard if has_past else _heads(inner, _linear(inner, sound, HIDDEN, 6))
        mixed = inner.Add(mixed, _side_by_side(inner, inner.ReduceMean(cross, [2])))
        given = inner.Identity(np.zeros((0, HEADS, 1, WIDTH), np.float32)) if has_past else cross
        branches[name] = inner.graph(mixed, k, v, given)
    names = ["y", *CACHES.values(), "new_sound"]
    mixed, *presents = net.If(net.input("goes_on", [1], bool), outputs=names, **branches)
    return net.model(_logits(net, x, mixed), *presents)


def feed(model, length, ids):
    """For a stream that has so many tokens."""
    more = {
        counting: {"mask": np.ones((len(ids), length + ids.shape[1]), np.int64)},
        merged: {"sound": floats(len(ids), 5, HIDDEN) * (length == 0)},
    }
    return {"ids": ids, **more.get(model, {})}


def expected(model, ids):
    """The logits after one text."""
    x = floats(WORDS, HIDDEN).astype(float)[ids[0]]
    q, k, v = ((x @ (floats(HIDDEN, HIDDEN, seed=seed) / 6)).reshape(-1, HEADS, WIDTH) for seed in (1, 2, 3))
    weights = np.exp(np.einsum("hd,khd->hk", q[-1], k) / np.sqrt(WIDTH))
    mixed = np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v).ravel()
    if model is merged:
        mixed += floats(1, 5, HIDDEN)[0].mean(0) @ (floats(HIDDEN, HIDDEN, seed=6) / 6)
    last = x[-1] + mixed @ (floats(HIDDEN, HIDDEN, seed=4) / 6) + floats(HIDDEN)
    return (last @ floats(HIDDEN, WORDS, seed=5)).astype(np.float32)[None, None]
