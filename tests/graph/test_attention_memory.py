"""Attention's memory is linear in the length: no array of queries by keys is stored."""

import numpy as np
import pytest

from support.graphs import MICROSOFT, Net, by_onnxruntime, check, config_of, floats, plan_config, step_kinds

LENGTH = 8192
TYPICAL = {"length": LENGTH, "keys": LENGTH, "size": 64, "width": 256, "heads": 4, "shared": 2}
HEADS, FREE = ["batch", 4, "length", 64], ["batch", "heads", "length", "size"]


def inputs(net, queries, keys=None, dtype=np.float32):
    return [net.input(name, queries if name == "q" else keys or queries, dtype) for name in "qkv"]


def standard(queries, keys=None, dtype=np.float32, mask=None, **attributes):
    def build(net):
        given = mask and net.input("mask", ["batch", 1, 1, "keys"], mask)
        return net.Attention(*inputs(net, queries, keys, dtype), given, is_causal=1, **attributes)

    return build


def static_cache(net):
    lengths = net.input("lengths", ["batch"], np.int64)
    return net.Attention(*inputs(net, HEADS, ["batch", 2, "keys", 64]), None, None, None, lengths, is_causal=1)


def multi_head(net):
    q, k, v = inputs(net, ["batch", "length", "width"], ["batch", "keys", "width"])
    mask = net.input("mask", ["batch"], np.int32)
    return net.MultiHeadAttention(q, k, v, None, mask, num_heads=4, unidirectional=1, domain=MICROSOFT)


def grouped(net):
    lengths = net.input("lengths", ["batch"], np.int32), net.input("total", [], np.int32)
    x, sinks = net.input("x", ["batch", "length", "width"]), floats(4)
    attributes = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 9, "domain": MICROSOFT}
    return net.GroupQueryAttention(x, None, None, None, None, *lengths, None, None, None, None, sinks, **attributes)


def spelled_out(shape, bias=None, dtype=np.float32):
    def build(net):
        q, k, v = inputs(net, shape, dtype=dtype)
        scores, length = net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), net.Shape(q, start=2, end=3)
        scores = net.Add(scores, bias(net, net.Concat(length, length, axis=0))) if bias else scores
        return net.MatMul(net.Softmax(scores), v)

    return build


def upper_triangle(net, square):
    return net.Trilu(net.Expand(-np.inf, square), 1)


def as_pytorch_exports_it(net, square):
    return net.Where(net.Equal(net.Trilu(net.Expand(1.0, square), upper=0), 0.0), -np.inf, 0.0)


def heads_first(net):
    q, k, v = inputs(net, HEADS)
    weights = net.Softmax(net.Einsum(q, k, equation="bhid,bhjd->hbij"))
    return net.Einsum(weights, v, equation="hbij,bhjd->bhid")


MODELS = {
    "causal": standard(HEADS),
    "fixed": standard([1, 4, LENGTH, 64]),
    "free heads": standard(FREE, ["batch", "shared", "keys", "size"]),
    "side by side": standard(["batch", "length", 256], ["batch", "keys", 128], q_num_heads=4, kv_num_heads=2),
    "wide": standard([1, 1, "length", 1100]),
    "halves": standard(HEADS, dtype=np.float16),
    "window": standard(HEADS, left_window_size=9, softcap=2.0),
    "padding": standard(HEADS, mask=bool),
    "bias": standard(HEADS, mask=np.float32),
    "static cache": static_cache,
    "multi-head": multi_head,
    "grouped": grouped,
    "spelled out": spelled_out(FREE),
    "spelled out in halves": spelled_out(HEADS, dtype=np.float16),
    "heads first": heads_first,
    "a triangle": spelled_out(HEADS, upper_triangle),
    "a fixed triangle": spelled_out([1, 4, LENGTH, 64], upper_triangle),
    "exported": spelled_out(HEADS, as_pytorch_exports_it),
}


def model_of(name):
    net = Net(25)
    return net.model(MODELS[name](net))


@pytest.mark.parametrize("name", MODELS)
def test_no_buffer_grows_with_the_square_of_the_length(name):
    config = config_of(model_of(name))
    named = {size for x in config["inputs"] for size in x["shape"]}
    config["sizes"] = {size: {"typical": value} for size, value in TYPICAL.items() if size in named}
    planned = plan_config(config)
    assert [step["kind"] for step in planned["model"]["steps"]].count("attention") == 1
    assert sum(size for *_, size in planned["model"]["memory"]["buffers"]) < LENGTH**2
    assert not planned["at_load"]


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "shape"), [("wide", (1, 1, 150, 1100)), ("exported", (2, 4, 150, 64))])
def test_the_result_is_right(name, shape):
    check(model_of(name), {x: floats(*shape, seed=seed) / 2 for seed, x in enumerate("qkv")})


@pytest.mark.thorough
@pytest.mark.parametrize("is_free", [False, True])
def test_halves_are_read_where_they_lie(is_free):
    net = Net(24)
    model = net.model(standard(["batch", 2, "length", "size" if is_free else 136], dtype=np.float16)(net))
    assert step_kinds(model).count("map") <= 2 + is_free  # the queries, the result and the scale
    feeds = [{x: floats(2, 2, n, 136, seed=seed, dtype=np.float16) for seed, x in enumerate("qkv")} for n in (1, 301)]
    check(model, *feeds, oracle=by_onnxruntime, tolerance=4e-3)


@pytest.mark.thorough
def test_a_fixed_length_skips_hidden_keys_and_is_right():
    net, feeds = Net(25), {x: floats(1, 2, 301, 24, seed=seed) for seed, x in enumerate("qkv")}
    check(net.model(net.Attention(*net.inputs_like(feeds), is_causal=1)), feeds)


def test_a_batch_that_is_reordered_between_the_products():
    net, feeds = Net(), {"q": floats(6, 5, 8), "k": floats(6, 8, 7), "v": floats(3, 2, 7, 8)}
    q, k, v = net.inputs_like(feeds)
    scores = net.Transpose(net.Reshape(net.MatMul(q, k), [2, 3, 5, 7]), perm=[1, 0, 2, 3])
    model = net.model(net.MatMul(net.Softmax(scores), v))
    assert step_kinds(model).count("attention") == 1
    check(model, feeds)


def test_a_reduction_of_another_tensor_along_the_keys_sees_the_skipped_ones_too():
    net = Net()
    q, k, v = net.input("q", [300, 8]), net.input("k", [8, 300]), net.input("v", [300, 8])
    scores = net.Mul(net.MatMul(q, k), net.ReduceMax(net.input("scales", [300, 300]), [-1]))
    keys = net.Range(0, 300, 1)
    logits = net.Where(net.LessOrEqual(keys, net.Unsqueeze(keys, [1])), scores, -np.inf)
    assert step_kinds(net.model(net.MatMul(net.Softmax(logits), v))) == ["reduce", "attention"]
