"""Attention operators at their edges: free head sizes, stale cache slots, lengths out of range and GPU-only forms."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from kernelgen_client import ArgumentError, ConfigError
from support.graphs import (
    MICROSOFT,
    Net,
    assert_close,
    by_onnxruntime,
    by_reference,
    floats,
    plan,
    run_guarded,
    session,
    step_kinds,
    thorough,
)
from support.guard import fence

ONE_HEAD, GROUPED = {"num_heads": 1}, {"num_heads": 2, "kv_num_heads": 1}
TABLE = floats(9, 8)


def fed_node(op, *inputs, outputs=1, domain=MICROSOFT, is_free=False, **attributes):
    """A node whose inputs are all fed. Gives the model and the feeds."""
    net, feeds = Net(24), {f"x{place}": np.asarray(x) for place, x in enumerate(inputs) if x is not None}
    for name, x in feeds.items():
        net.input(name, [*x.shape[:-1], "width"] if is_free and x.ndim == 3 else x.shape, x.dtype)
    names = [None if x is None else f"x{place}" for place, x in enumerate(inputs)]
    return net.model(*net.node(op, *names, outputs=outputs, domain=domain, name="culprit", **attributes)), feeds


def run(*arguments, **options):
    model, feeds = fed_node(*arguments, **options)
    return run_guarded(model, [feeds])[0]


def column(*values):
    return np.float32(values).reshape(1, -1, 1)


@pytest.mark.parametrize("op", ["MultiHeadAttention", thorough("GroupQueryAttention")])
@pytest.mark.parametrize("width", [2, 8])
def test_a_free_head_size_scales_by_its_real_value(op, width):
    x = np.eye(2, width, dtype=np.float32)[None]
    if op == "MultiHeadAttention":
        (y,) = run(op, x, x, x, is_free=True, **ONE_HEAD)
    else:
        (y,) = run(op, x, x, x, None, None, np.int32([1]), np.int32(2), kv_num_heads=1, is_free=True, **ONE_HEAD)
    assert y[0, 1, 1] == pytest.approx(1 / (1 + np.exp(-(width**-0.5))))


@pytest.mark.parametrize(("values", "expected"), [([1, 2], [1, 1.5, 1.5]), ([1, 2, 4, 9], [1, 4]), ([1, 2], [1.5])])
def test_unidirectional_attention_without_a_past_begins_at_the_first_key(values, expected):
    v = column(*values)
    (y,) = run("MultiHeadAttention", column(*expected) * 0, v * 0, v, unidirectional=1, **ONE_HEAD)
    assert y.ravel().tolist() == expected


def test_keys_and_values_that_a_causal_mask_hides_are_skipped():
    """A skipped value's NaN stays out of the result, though 0 × NaN is NaN. A skipped key may lie on a guard page."""
    net = Net(24)
    shapes = {"q": [1, 1, "queries", 8], "k": [1, 1, "keys", 8], "v": [1, 1, "keys", 8]}
    model = net.model(net.Attention(*(net.input(name, shape) for name, shape in shapes.items()), is_causal=1))
    own = session(model)
    q, k, v = (floats(1, 1, 200, 8, seed=seed) for seed in range(3))
    (expected,) = by_reference(model, {"q": q, "k": k, "v": v})

    v[:, :, -1] = np.nan
    (y,) = own.run(None, {"q": q, "k": k, "v": v})
    assert_close([y[:, :, :100]], [expected[:, :, :100]])  # these queries are not in the last block

    k, v = (as_strided(fence(x[:, :, :3], at_end=True).array, (1, 1, 100, 8), x.strides) for x in (k, v))
    assert_close(own.run(None, {"q": q[:, :, :3], "k": k, "v": v}), [expected[:, :, :3]])


def spelled_out(weigh, feeds):
    net = Net(20)
    q, k, v, bias = net.inputs_like(feeds)
    model = net.model(net.MatMul(weigh(net, net.MatMul(q, k), bias), v))
    assert step_kinds(model) == ["attention"]
    assert_close(run_guarded(model, [feeds])[0], by_reference(model, feeds))


def test_rows_of_nan_that_the_model_clears_give_zeros():
    def weigh(net, scores, bias):
        weights = net.Softmax(net.Add(scores, bias))
        return net.Where(net.IsNaN(weights), 0.0, weights)

    bias = floats(7, 19)
    bias[1] = -np.inf
    bias[2, 18], bias[6, 0], bias[4, 3] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        spelled_out(weigh, {"q": floats(7, 4), "k": floats(4, 19), "v": floats(19, 5), "bias": bias})


def test_the_last_reduction_may_read_the_scores_that_the_weights_replace():
    def weigh(net, scores, bias):
        logits = net.Add(scores, bias)
        terms = net.Exp(net.Sub(logits, net.ReduceMax(logits, [-1])))
        return net.Mul(terms, net.ReduceSum(net.Mul(terms, scores), [-1]))

    spelled_out(weigh, {"q": floats(7, 4), "k": floats(4, 19), "v": floats(19, 5), "bias": floats(7, 19)})


def stale_caches(lengths, capacity, filler, dtype=np.float32):
    caches = [floats(len(lengths), 1, capacity, 8, seed=seed).astype(dtype) for seed in range(2)]
    for cache in caches:
        for entry, length in enumerate(lengths):
            cache[entry, :, length:] = filler
    return caches


@pytest.mark.parametrize("dtype", [np.float32, thorough(np.float16)])
@pytest.mark.parametrize("capacity", [6, thorough(200)])
@pytest.mark.parametrize("is_causal", [0, thorough(1)])
def test_slots_past_nonpad_kv_seqlen_are_not_read(dtype, capacity, is_causal):
    lengths, q, net = np.int64([0, 2, 5]), floats(3, 2, 3, 8, dtype=dtype), Net(24)
    clean, *stale = (
        dict(zip("qkvn", (q, *stale_caches(lengths, capacity, filler, dtype), lengths), strict=True))
        for filler in (0, np.nan, np.inf)
    )
    *heads, given = net.inputs_like(clean)
    model = net.model(net.Attention(*heads, None, None, None, given, is_causal=is_causal))
    for results in run_guarded(model, stale):
        assert_close(results, by_onnxruntime(model, clean), 1e-5 if dtype == np.float32 else 4e-3)


def decoder(dtype=np.float32):
    net = Net()
    x, lengths = net.input("x", ["batch", "new", 32], dtype), net.input("lengths", ["batch"], np.int32)
    pasts = [net.input(f"past.{part}", ["batch", 1, "past", 8], dtype) for part in ("key", "value")]
    total = net.Cast(net.Shape(net.input("mask", ["total"])), to=6)
    outputs = ["y", "present.key", "present.value"]
    net.GroupQueryAttention(x, None, None, *pasts, lengths, total, outputs=outputs, domain=MICROSOFT, **GROUPED)
    return net.model(*outputs)


@pytest.mark.parametrize("dtype", [np.float32, thorough(np.float16)])
def test_slots_past_seqlens_k_are_not_read_in_a_call_or_a_stream(dtype):
    model, tolerance = decoder(dtype), 1e-5 if dtype == np.float32 else 4e-3
    assert len(plan(model)["model"]["caches"]) == 2
    own = session(model)
    stream, pasts = own.stream(), stale_caches([0, 2, 5], 6, np.nan, dtype)
    for step in range(2):
        feeds = {"x": floats(3, 1, 32, seed=step, dtype=dtype), "mask": floats(6 + step)}
        feeds["lengths"] = np.int32([0, 2, 5]) + step
        state = dict(zip(("past.key", "past.value"), pasts, strict=True))
        y, *pasts = expected = by_onnxruntime(model, feeds | state)
        assert np.isfinite(y).all()
        assert_close(own.run(None, feeds | state), expected, tolerance)
        assert_close(stream.run(None, feeds | state if step == 0 else feeds), [y], tolerance)


def test_the_padding_of_a_prompt_may_be_nan():
    x, empty = floats(2, 4, 32), np.zeros((2, 1, 0, 8), np.float32)
    feeds = {"x": x, "lengths": np.int32([1, 3]), "mask": floats(4), "past.key": empty, "past.value": empty}
    expected = by_onnxruntime(decoder(), feeds)[0]
    x[0, 2:] = np.nan
    y = session(decoder()).run(None, feeds)[0]
    assert_close([y[0, :2], y[1]], [expected[0, :2], expected[1]])


def test_a_wrong_length_leaves_a_streams_cache_as_it_was():
    first, second = (session(decoder()).stream() for _ in range(2))
    prompt = {"x": floats(1, 3, 32), "lengths": np.int32([2]), "mask": floats(3)}
    token = {"x": floats(1, 1, 32), "lengths": np.int32([3]), "mask": floats(4)}
    for stream in (first, second):
        stream.run(None, prompt)
    for wrong in (-1, 4, 2**31 - 1):
        with pytest.raises(ArgumentError, match=f"seqlens_k {wrong} is out of range: it must be from 0 to 3"):
            first.run(None, token | {"lengths": np.int32([wrong])})
    with pytest.raises(ArgumentError, match="total_sequence_length is 9, past the end of 3 cached and 1 new tokens"):
        first.run(None, token | {"mask": floats(9)})
    assert_close(first.run(None, token), second.run(None, token), 0)


X, HEADS, IDS = floats(1, 3, 16), floats(1, 1, 3, 16), np.int32([[0, 1, 2]])
EMBEDS = "EmbedLayerNormalization"
ROTATES = {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1}
STANDARD = {"domain": ""}
OUT_OF_RANGE = [
    ("MultiHeadAttention", (X, X, X, None, np.int32([4])), ONE_HEAD, "the mask's end 4 .* from 0 to 3"),
    ("Attention", (HEADS, HEADS, HEADS, None, None, None, np.int64([4])), STANDARD, "nonpad_kv_seqlen 4 .* 0 to 3"),
    ("RotaryEmbedding", (HEADS, TABLE, TABLE, np.int64([[0, -1, 2]])), STANDARD, "the position -1 .* 0 to 8"),
    thorough("MultiHeadAttention", (X, X, X, None, np.int32([-1])), ONE_HEAD, "the mask's end -1 "),
    thorough("MultiHeadAttention", (X, X, X, None, np.int32([1, 1, 1])), ONE_HEAD, "a mask of 3 numbers"),
    thorough("Attention", (X, floats(16, 48), None, np.int32([3, 4])), ONE_HEAD, "the mask's start 4 "),
    thorough("Attention", (HEADS, HEADS, HEADS, None, None, None, np.int64([-1])), STANDARD, "nonpad_kv_seqlen -1 "),
    thorough("Attention", (HEADS, HEADS, HEADS, floats(3, 4)), STANDARD, "a mask of 4 keys is longer than the 3"),
    thorough("RotaryEmbedding", (X, np.int64([7]), TABLE, TABLE), {}, "the first position 7 .* 0 to 6"),
    thorough("RotaryEmbedding", (X, np.int64([[0, 9, 1]]), TABLE, TABLE), {}, "the position 9 "),
    thorough(
        "GroupQueryAttention", (X, X, X, None, None, np.int32([3]), np.int32(3), TABLE, TABLE), ROTATES, "seqlens_k 3 ",
    ),
    thorough(
        "GroupQueryAttention", (X, X, X, HEADS, HEADS, np.int32([5]), np.int32(6), TABLE, TABLE, np.int64([[3, 4, 9]])),
        ROTATES, "the position 9 ",
    ),
    thorough(EMBEDS, (IDS - 1, None, TABLE, TABLE, None, TABLE[0], TABLE[1]), {}, "the token -1 "),
    thorough(EMBEDS, (IDS, None, TABLE, TABLE[:2], None, TABLE[0], TABLE[1]), {}, "the position 2 "),
    thorough(EMBEDS, (IDS, -2 * (IDS % 2), TABLE, TABLE, TABLE, TABLE[0], TABLE[1]), {}, "the segment -2 "),
]  # fmt: skip


@pytest.mark.parametrize(("op", "inputs", "options", "message"), OUT_OF_RANGE)
def test_a_length_or_a_position_out_of_range_is_an_error(op, inputs, options, message):
    """What fixed shapes alone decide is refused when the session is made."""
    with pytest.raises((ArgumentError, ConfigError), match=f"culprit.*{message}"):
        run(op, *inputs, **options)


@pytest.mark.thorough
def test_attention_with_a_shared_buffer_and_a_mask_for_the_longest_sequence():
    """ONNX Runtime has both only on GPUs, so it runs the same tokens with a plain past and mask."""
    weights, buffer, mask = floats(16, 48) / 4, floats(2, 1, 1, 8, 16), (floats(1, 1, 8, 8) > -1).astype(np.int32)
    buffer[..., 2:, :] = np.nan
    plain = fed_node("Attention", X, weights, None, mask[:, 0, 2:5, :5], buffer[..., :2, :], outputs=2, **ONE_HEAD)
    inputs, options = (X, weights, None, mask, buffer, None), {"past_present_share_buffer": 1, "outputs": 2} | ONE_HEAD
    y, present = run("Attention", *inputs, np.int32(2), **options)
    assert present.shape == buffer.shape
    assert_close([y, present[..., :5, :]], by_onnxruntime(*plain))
    with pytest.raises(ArgumentError, match="9 tokens pass the end of a cache of 8"):
        run("Attention", *inputs, np.int32(6), **options)


@pytest.mark.thorough
def test_grouped_attention_normalises_its_queries_and_keys():
    """ONNX Runtime does so only on GPUs, so it gets them normalised."""

    def normalised(x, weight, epsilon):
        heads = x.reshape(1, 3, -1, 8)
        return (heads / np.sqrt((heads**2).mean(3, keepdims=True) + epsilon) * weight).reshape(x.shape)

    k, v, lengths = floats(1, 3, 8), floats(1, 3, 8, seed=1), (None, None, np.int32([2]), np.int32(3))
    inputs = normalised(X, TABLE[0], 0.5), normalised(k, TABLE[1], 0.25), v, *lengths
    expected = by_onnxruntime(*fed_node("GroupQueryAttention", *inputs, outputs=3, **GROUPED))
    options = GROUPED | {"qk_norm_epsilon": 0.25, "q_norm_epsilon": 0.5, "outputs": 3}
    assert_close(run("GroupQueryAttention", X, k, v, *lengths, *[None] * 7, *TABLE[:2], **options), expected)


def test_every_query_of_a_fixed_number_meets_keys_of_f16():
    """The last 2 of 20 rows decode the keys for themselves, in tiles of another height than the rest."""
    model, feeds = fed_node("Attention", *(floats(1, 1, 20, 16, seed=seed, dtype="f2") for seed in range(3)), domain="")
    assert_close(run_guarded(model, [feeds])[0], by_reference(model, feeds), 1e-2)
