"""The option `cache`, and the keys that a decoder's attention does not read."""

import functools

import numpy as np
import pytest

from kernelgen_client import ArgumentError, ConfigError
from kernelgen_client.models.cache_types import as_own, as_stored
from support import streamed
from support.compiled import compiled, opened
from support.graphs import MICROSOFT, Net, floats, plan, session, thorough
from support.streamed import CACHES, HEADS, TEXT, WIDTH, concatenating, counting, expected, merged, standard

ERRORS = {"f32": 1e-5, "f16": 1e-3, "s8": 2e-2}


@functools.cache
def built(model, cache):
    return session(model(), cache=cache)


def error(got, right):
    return np.linalg.norm(got - right) / np.linalg.norm(right)


def step(model, stream, end, names=("logits",)):
    return stream.run(list(names), streamed.feed(model, stream.length, TEXT[:, stream.length : end]))


def stored(model, cache):
    """The type and the last size of each cache, and the types that attention reads."""
    planned = plan(model, cache=cache)
    pasts = [planned["model"]["inputs"][x["input"]] for x in planned["model"]["caches"]]
    reads = {(x["keys"]["dtype"], x["values"]["dtype"]) for x in planned["kernels"] if x["op"] == "attention"}
    return [(x["dtype"], x["shape"][-1]) for x in pasts], reads


@pytest.mark.parametrize("model", [counting, merged, standard, concatenating])
@pytest.mark.parametrize(("cache", "size"), [("f16", WIDTH), ("s8", WIDTH + 4)])
def test_attention_reads_the_cache_as_it_is(model, cache, size):
    pasts, reads = stored(model(), cache)
    assert pasts == [(cache, size)] * 2
    assert reads == (
        {(cache, cache), ("f32", "f32")} if model is merged else {(cache, cache)}
    )  # its first call has no past


@pytest.mark.parametrize(
    ("model", "cache"),
    [(counting, "s8"), thorough(counting, "f16")]
    + [thorough(model, cache) for model in (merged, standard, concatenating) for cache in ("f16", "s8")],
)
def test_a_stream_stays_near_f32_and_a_token_keeps_its_bits(model, cache):
    stream = built(model, cache).stream()
    step(model, stream, 3)
    prompt = stream.fork()
    for end in (4, 600, 603, 604):
        (logits,) = step(model, stream, end)
        assert 0 < error(logits, expected(model, TEXT[:, :end])) < ERRORS[cache]
    assert step(model, prompt, 604)[0].tobytes() == logits.tobytes()


@pytest.mark.parametrize("cache", ["s8", thorough("f16")])
def test_callers_give_and_get_the_models_own_type(cache):
    own = built(counting, cache)
    assert [x.type for x in own.get_outputs()] == ["tensor(float)"] * 3
    empty = dict.fromkeys(CACHES, np.zeros((1, HEADS, 0, WIDTH), np.float32))
    _, *presents = own.run(None, streamed.feed(counting, 0, TEXT[:, :70]) | empty)
    assert [(x.dtype, x.shape) for x in presents] == [(np.float32, (1, HEADS, 70, WIDTH))] * 2
    np.testing.assert_array_equal(step(counting, own.stream(), 70, CACHES.values()), presents)
    feed = streamed.feed(counting, 70, TEXT[:, 70:71]) | dict(zip(CACHES, presents, strict=True))
    logits, *later = own.run(None, feed)
    assert error(logits, expected(counting, TEXT[:, :71])) < ERRORS[cache]
    assert error(later[0][:, :, :70], presents[0]) < 1e-6  # rounding again changes no code
    np.testing.assert_array_equal(own.stream().run(["logits"], feed)[0], logits)
    with pytest.raises(ArgumentError, match="old_keys"):
        own.run(None, feed | {"old_keys": presents[0][..., :8]})


def test_a_compiled_file_keeps_the_type(tmp_path):
    path = compiled(counting(), tmp_path / "m.kgm", cache="s8")
    right = step(counting, built(counting, "s8").stream(), 40)
    np.testing.assert_array_equal(step(counting, opened(path).stream(), 40), right)
    with pytest.raises(ConfigError, match="compiled with s8"):
        opened(path, cache="f16")


@pytest.mark.parametrize("size", [64, 80, 128])
def test_an_outlier_channel_does_not_drown_the_others(size):
    keys = floats(200, size)
    keys[:, 5] = 100
    past = {"name": "past", "dtype": "s8", "own": {"dtype": "f32", "size": size}}
    one_scale = np.rint(keys * 1.27) / 1.27
    assert np.std(as_own(as_stored(keys, past), past) - keys) < np.std(one_scale - keys) / 3


def grouped(dtype=np.float32, size=WIDTH, **attributes):
    net = Net(24)
    x = net.input("x", [1, "new", 4 * WIDTH], dtype)
    pasts = [net.input(name, [1, 1, "past", size], dtype) for name in CACHES]
    total = net.Add(net.Shape(pasts[0], start=2, end=3), net.Shape(x, start=1, end=2))
    lengths = net.Cast(net.Sub(total, [1]), to=6), net.Cast(total, to=6)
    attributes |= {"domain": MICROSOFT, "num_heads": 2, "kv_num_heads": 1, "outputs": ["y", *CACHES.values()]}
    return net.model(*net.GroupQueryAttention(x, None, None, *pasts, *lengths, **attributes))


@pytest.mark.parametrize(("cache", "size"), [("f32", WIDTH), ("f16", WIDTH), ("s8", WIDTH + 4)])
def test_a_model_of_halves_takes_each_type(cache, size):
    assert stored(grouped(np.float16), cache) == ([(cache, size)] * 2, {(cache, cache)})


@pytest.mark.thorough
@pytest.mark.parametrize("cache", ["f32", "s8"])
def test_and_gives_halves(cache):
    x = floats(1, 90, 4 * WIDTH).astype(np.float16)
    results = []
    for own in (session(grouped(np.float16), cache=cache), session(grouped(np.float16))):
        stream = own.stream()
        stream.run(["y"], {"x": x[:, :89]})
        results.append(stream.run(["y", "keys"], {"x": x[:, 89:]}))
    for got, right in zip(*results, strict=True):
        assert got.dtype == np.float16 and error(got.astype(float), right) < 2e-2


def test_a_past_may_leave_its_heads_size_free():
    assert stored(grouped(size="size"), "s8") == ([("s8", WIDTH + 4)] * 2, {("s8", "s8")})


def spelled_out(is_summed=False):
    """As PyTorch exports attention: repeated heads, and a scale on the queries and on the keys."""
    net = Net(24)
    q = net.input("q", [1, 4, "new", WIDTH])
    k, v = (
        net.Concat(
            net.input(past, [1, 2, "past", WIDTH]), net.input(past[4], [1, 2, "new", WIDTH]), axis=2, outputs=[x]
        )[0]
        for past, x in CACHES.items()
    )
    keys, values = (net.Reshape(net.Expand(net.Unsqueeze(x, [2]), [1, 1, 2, 1, 1]), [1, 4, -1, WIDTH]) for x in (k, v))
    scores = net.MatMul(net.Mul(q, 0.5), net.Mul(net.Transpose(keys, perm=[0, 1, 3, 2]), 0.5))
    y = net.MatMul(net.Softmax(scores, axis=-1), values)
    return net.model(net.Add(y, net.ReduceMean(v)) if is_summed else y, k, v)


def test_repeated_and_scaled_heads_are_read_in_place():
    assert stored(spelled_out(), "s8") == ([("s8", WIDTH + 4)] * 2, {("s8", "s8")})


def test_a_cache_that_more_than_attention_reads_is_held_in_f16():
    model = spelled_out(is_summed=True)
    assert stored(model, "s8") == ([("s8", WIDTH + 4), ("f16", WIDTH)], {("s8", "f16")})
    assert "f16" in plan(model, cache="s8")["model"]["remarks"][0]["text"]
    q, k, v = floats(1, 4, 1, WIDTH), floats(1, 2, 90, WIDTH, seed=1), floats(1, 2, 90, WIDTH, seed=2)
    feed = {"q": q, "k": k[:, :, 89:], "v": v[:, :, 89:], "old_keys": k[:, :, :89], "old_values": v[:, :, :89]}
    weights = np.exp(q @ k.repeat(2, 1).swapaxes(2, 3) / 4)
    right = weights / weights.sum(-1, keepdims=True) @ v.repeat(2, 1) + v.mean()
    assert error(session(model, cache="s8").run(None, feed)[0], right) < ERRORS["s8"]


def test_a_model_with_no_cache_is_refused():
    net = Net(24)
    model = net.model(net.Relu(net.input("x", ["n"])))
    with pytest.raises(ConfigError, match='cache="f16" is for a KV cache of floats, and this model has none'):
        session(model, cache="f16")
    with pytest.raises(ConfigError, match='cache: expected "f32", "f16" or "s8"'):
        session(model, cache="q8")


def test_attention_skips_the_keys_before_a_window():
    for window, skips in ((50, True), (-1, False)):
        (config,) = (x for x in plan(grouped(local_window_size=window))["kernels"] if x["op"] == "attention")
        assert ("first_key" in config) == skips
