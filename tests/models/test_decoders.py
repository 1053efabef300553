"""A stream's KV cache, in decoders as exporters write them."""

import itertools

import numpy as np
import pytest

from kernelgen_client import ArgumentError
from kernelgen_client.models.frames import Frame
from support.graphs import MICROSOFT, Net, assert_close, floats, plan, session, thorough

HEADS, SHARED, WIDTH, LIMIT = 4, 2, 16, 552
TEXT = floats(2, LIMIT, (HEADS + 2 * SHARED) * WIDTH)  # the queries, keys and values of two rows
PASTS, PRESENTS = ([f"{side}.0.{part}" for part in ("key", "value")] for side in ("past_key_values", "present"))


def begun(opset=23):
    net = Net(opset)
    x = net.input("x", ["batch", "new", TEXT.shape[2]])
    return net, x, [net.input(name, ["batch", SHARED, "past", WIDTH]) for name in PASTS]


def heads_of(net, x):
    parts = net.Split(x, [count * WIDTH for count in (HEADS, SHARED, SHARED)], axis=2, outputs=3)
    return [net.Transpose(net.Reshape(part, [0, 0, -1, WIDTH]), perm=[0, 2, 1, 3]) for part in parts]


def side_by_side(net, y):
    return net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])


def grouped(**attributes):
    """Its rotary tables turn nothing, but they end."""
    net, x, pasts = begun()
    total = net.Add(net.Shape(pasts[0], start=2, end=3), net.Shape(x, start=1, end=2))
    lengths = net.Cast(net.Expand(net.Sub(total, [1]), net.Shape(x, end=1)), to=6), net.Cast(total, to=6)
    tables = [np.full((LIMIT, WIDTH // 2), value, np.float32) for value in (1, 0)]
    attributes |= {"domain": MICROSOFT, "num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1}
    outputs = net.GroupQueryAttention(x, None, None, *pasts, *lengths, *tables, outputs=["y", *PRESENTS], **attributes)
    return net.model(*outputs)


def plain():
    net, x, pasts = begun()
    q, *new = heads_of(net, x)
    k, v = (net.Concat(a, b, axis=2, outputs=[name])[0] for a, b, name in zip(pasts, new, PRESENTS, strict=True))
    before, total = (net.Squeeze(net.Shape(each, start=2, end=3)) for each in (pasts[0], k))
    seen = net.LessOrEqual(net.Range(0, total, 1), net.Unsqueeze(net.Range(before, total, 1), [1]))

    def repeated(each):
        wide = net.Expand(net.Unsqueeze(each, [2]), [1, 1, HEADS // SHARED, 1, 1])
        return net.Reshape(wide, [0, HEADS, -1, WIDTH])

    scores = net.Mul(net.MatMul(q, net.Transpose(repeated(k), perm=[0, 1, 3, 2])), WIDTH**-0.5)
    weights = net.Softmax(net.Add(scores, net.Where(seen, 0.0, float(np.finfo(np.float32).min))), axis=-1)
    return net.model(side_by_side(net, net.MatMul(weights, repeated(v))), k, v)


def standard():
    net, x, pasts = begun(24)
    y, *presents = net.Attention(*heads_of(net, x), None, *pasts, is_causal=1, outputs=["heads", *PRESENTS])
    return net.model(side_by_side(net, y), *presents)


def attended(text, window=LIMIT):
    """The result for all tokens, with the keys and the values."""
    heads = text.astype(float).reshape(*text.shape[:2], -1, WIDTH).swapaxes(1, 2)
    q, k, v = np.split(heads, [HEADS, HEADS + SHARED], 1)
    scores = q @ k.repeat(HEADS // SHARED, 1).swapaxes(2, 3) / np.sqrt(WIDTH)
    back = np.subtract.outer(*[np.arange(text.shape[1])] * 2)
    weights = np.where((back >= 0) & (back < window), np.exp(scores), 0)
    y = (weights / weights.sum(3, keepdims=True)) @ v.repeat(HEADS // SHARED, 1)
    return [x.astype(np.float32) for x in (y.swapaxes(1, 2).reshape(*text.shape[:2], -1), k, v)]


def fed(stream, text, *ends):
    parts = [stream.run(None, {"x": text[:, a:b]})[0] for a, b in itertools.pairwise([stream.length, *ends])]
    return np.concatenate(parts, 1)


@pytest.mark.parametrize(
    ("model", "window"),
    [(grouped, LIMIT), (plain, LIMIT), thorough(standard, LIMIT), (lambda: grouped(local_window_size=70), 70)],
)
def test_the_cache_grows_in_place(model, window):
    assert len(plan(model())["model"]["caches"]) == 2
    stream, (y, k, v) = session(model()).stream(), attended(TEXT, window)
    ends = 200, 201, 256, 257, LIMIT - 2, LIMIT - 1
    assert_close([fed(stream, TEXT, *ends)], [y[:, :-1]])
    assert_close(stream.run(PRESENTS, {"x": TEXT[:, -1:]}), [k, v])


def test_a_token_copies_nothing_of_the_cache(monkeypatch):
    own = session(grouped())
    stream, (program,) = own.stream(), own.variants.programs.values()
    fed(stream, TEXT, 100)
    timings = []
    monkeypatch.setattr(Frame, "run_with", lambda frame, *_: timings.extend(program._timed(frame)))
    fed(stream, TEXT, 101)
    steps = zip(program.model["steps"], timings, strict=True)
    assert sum(x.bytes for step, x in steps if step["kind"] != "attention") < 20 * TEXT[:, :1].nbytes


@pytest.mark.parametrize("model", [grouped, plain])
def test_a_plain_call_takes_the_callers_past(model):
    (y, k, v), own = attended(TEXT[:, :9]), session(model())
    pasts = dict(zip(PASTS, (k[:, :, :6].copy(), v[:, :, :6].copy()), strict=True))
    assert_close(own.run(None, {"x": TEXT[:, 6:9], **pasts}), [y[:, 6:], k, v])
    stream = own.stream()
    assert_close(stream.run(None, {"x": TEXT[:, 6:8], **pasts}), [y[:, 6:8]])
    assert stream.length == 8
    stream.truncate(7)
    assert_close([fed(stream, TEXT, 9)], [y[:, 7:]])
    assert_close(stream.run(None, {"x": TEXT[:, 6:7], **pasts}), [y[:, 6:7]])
    assert stream.length == 7 and np.array_equal(pasts[PASTS[0]], k[:, :, :6])


def test_streams_are_independent_and_can_be_cut_back():
    own, other = session(grouped()), np.concatenate([TEXT[:, :5], TEXT[:, 50:60]], 1)
    first, second = own.stream(), own.stream()
    fed(first, TEXT, 8)
    fed(second, other[:1], 12)
    first.truncate(5)
    assert (first.length, second.length) == (5, 12)
    assert_close([fed(first, other, 6, 15), fed(second, other[:1], 15)], [(y := attended(other)[0])[:, 5:], y[:1, 12:]])
    for wrong in (-1, 16, 2.0):
        with pytest.raises(ArgumentError, match="from 0 to 15"):
            first.truncate(wrong)
    first.reset()
    assert_close([fed(first, other[:1], 3)], [y[:1, :3]])


def test_a_context_past_the_limit_is_refused_and_the_stream_goes_on():
    stream = session(grouped()).stream()
    fed(stream, TEXT, LIMIT - 1)
    with pytest.raises(ArgumentError, match=f"a context of {LIMIT + 1} tokens passes the limit of {LIMIT}"):
        stream.run(None, {"x": TEXT[:, :2]})
    with pytest.raises(ArgumentError, match="batch"):
        stream.run(None, {"x": TEXT[:1, :1]})
    assert_close([fed(stream, TEXT, LIMIT)], [attended(TEXT)[0][:, -1:]])


def test_a_merged_decoder_streams():
    """Its first call takes a branch that ignores the past, and only that gives what is kept of the encoder."""
    net, branches = Net(), {}
    x, sound = net.input("x", [1, "new", 4]), net.input("sound", [1, "frames", 4])
    past, heard = (net.input(f"past_key_values.0.{side}.key", [1, side, 4]) for side in ("decoder", "encoder"))
    for name, is_first in (("then_branch", False), ("else_branch", True)):
        inner = Net(prefix=name)
        own = inner.Relu(x) if is_first else inner.Concat(past, inner.Relu(x), axis=1)
        cross = inner.Neg(sound) if is_first else inner.Identity(np.zeros((0, 1, 4), np.float32))
        y = inner.Add(inner.ReduceSum(own, [1]), inner.ReduceSum(cross if is_first else heard, [1]))
        branches[name] = inner.graph(y, own, cross)
    names = ["y", "present.0.decoder.key", "present.0.encoder.key"]
    stream = session(net.model(*net.If(net.input("use_cache_branch", [1], bool), outputs=names, **branches))).stream()
    text, frames = floats(1, 6, 4), floats(1, 9, 4)
    for start, end in ((0, 3), (3, 4), (4, 5), (2, 6)):
        stream.truncate(start)
        (y,) = stream.run(None, {"x": text[:, start:end], "sound": frames * (start == 0)})
        assert_close([y[0]], [text[:, :end].clip(0).sum(1) - frames.sum(1)])
        assert stream.length == end
