"""The passes that find attention and caches, and those that prepare a graph for planning."""

import pytest

from kernelgen.passes import (
    expand_composites,
    find_attention,
    find_caches,
    join_sizes,
    require_layouts,
    unfuse_attention,
)
from support.passes import around, changes, leaves_alone, result

HEADS = "float[2, 3, n, 8] q, float[2, 3, 8, n] k, float[2, 3, n, 8] v"
CAUSAL = (
    "(float[2, 3, n, 8] q, float[2, 3, n, 8] k, float[2, 3, n, 8] v) => (y)",
    "y = Attention<is_causal = 1, scale = 1.0>(q, k, v)",
)
SHAPES = "flat = Constant<value_ints = [6, -1, 5]>()  heads = Constant<value_ints = [2, 3, -1, 5]>()"


def test_attention_is_found():
    changes(
        find_attention,
        f"({HEADS}) => (y)",
        "s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)",
        before="""
        %1: f32 = MatMul(q, k)
        %2: f32 = Softmax(%1, axes=[3])
        %3: f32 = MatMul(%2, v)
        return %3
        """,
        after="""
        %1: f32 = Scores(q, k)
        %2: f32 = Softmax(%1, axes=[3])
        %3: f32 = Attention(%2, v)
        return %3
        """,
    )


def test_causal_attention_knows_its_last_key():
    changes(
        find_attention,
        *CAUSAL,
        before="""
        %1: s64 = Iota()
        %2: s64 = Reshape(%1)
        %3: f32 = Permute(k, axes=[0, 1, 3, 2])
        %4: f32 = MatMul(q, %3)
        %5: s64 = Reshape(%1)
        %6: bool = at_most(%5, %2)
        %7: f32 = where(%6, %4, -inf)
        %8: f32 = Softmax(%7, axes=[3], empty_rows_are_zero=True)
        %9: f32 = MatMul(%8, v)
        return %9
        """,
        after="""
        %1: s64 = Iota()
        %2: s64 = Reshape(%1)
        %3: f32 = Permute(k, axes=[0, 1, 3, 2])
        %4: f32 = Scores(q, %3)
        %5: s64 = Reshape(%1)
        %6: bool = at_most(%5, %2)
        %7: f32 = where(%6, %4, -inf)
        %8: f32 = Softmax(%7, axes=[3], empty_rows_are_zero=True)
        %9: f32 = Attention(%8, v, last_key=%2)
        return %9
        """,
    )


@pytest.mark.parametrize(
    "masked",
    [
        "t = ReduceL2(s, last)  u = Div(s, t)  seen = Less(keys, limit)",
        "u = Softmax(s)  seen = Less(keys, limit)",
        "u = Neg(s)  t = ReduceMax(s, last)  own = Cast<to = 7>(t)  seen = Less(keys, own)",
    ],
)
def test_no_key_is_skipped_that_another_reduction_needs(masked):
    signature = "(float[5, 8] q, float[8, 300] k, float[300, 8] v, int64[5, 1] limit) => (y)"
    nodes = """
        last = Constant<value_ints = [-1]>()  zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()
        count = Constant<value_int = 300>()  keys = Range(zero, count, one)
        minus = Constant<value_float = -1.0>()  nought = Constant<value_float = 0.0>()  hidden = Div(minus, nought)
        s = MatMul(q, k)  MASKED  logits = Where(seen, u, hidden)  p = Softmax(logits)  y = MatMul(p, v)"""
    plain = "u = Neg(s)  seen = Less(keys, limit)"
    assert "last_key=" in result(find_attention, signature, nodes.replace("MASKED", plain))
    attention = result(find_attention, signature, nodes.replace("MASKED", masked))
    assert "= Attention(" in attention and "last_key=" not in attention


def test_attention_stops_at_the_end_of_a_cache():
    signature = "(float[1, 3, 1, 8] q, float[1, 3, n, 8] k, float[1, 3, n, 8] v, int64[1] lengths) => (y)"
    attention = result(find_attention, signature, 'y = Attention(q, k, v, "", "", "", lengths)')
    assert "last_key=" in attention and "live_values=" in attention and "Cleared" not in attention


@pytest.mark.parametrize(
    "weights",
    [
        "e = Exp(s)  t = ReduceSum(e, last)  p = Div(e, t)",
        "e = Relu(s)  t = ReduceMax<keepdims = 0>(e, last)  u = Unsqueeze(t, last)  p = Sub(e, u)",
        f"{SHAPES}  f = Reshape(s, flat)  g = Softmax(f)  p = Reshape(g, heads)",
    ],
)
def test_any_function_of_a_row_will_do(weights):
    nodes = f"last = Constant<value_ints = [-1]>()  s = MatMul(q, k)  {weights}  y = MatMul(p, v)"
    assert "= Attention(" in result(find_attention, f"({HEADS}) => (y)".replace("n", "5"), nodes)


@pytest.mark.parametrize(
    ("outputs", "weights"),
    [
        ("y", "p = Softmax<axis = 2>(s)"),
        ("y", "p = Relu(s)"),
        ("y", "t = Transpose<perm = [0, 1, 3, 2]>(s)  p = Softmax(t)"),
        ("y", "t = Transpose<perm = [1, 0, 2, 3]>(s)  z = Shape(s)  u = Reshape(t, z)  l = Add(s, u)  p = Softmax(l)"),
        ("y, p", "p = Softmax(s)"),
        ("y, s", "p = Softmax(s)"),
    ],
)
def test_what_is_no_function_of_a_row_or_is_needed_elsewhere_stays(outputs, weights):
    assert leaves_alone(find_attention, f"({HEADS}) => ({outputs})", f"s = MatMul(q, k)  {weights}  y = MatMul(p, v)")


def test_tuning_can_unfuse_attention():
    assert leaves_alone(unfuse_attention, *CAUSAL)
    assert result(unfuse_attention, *CAUSAL, unfused={0}) == result(join_sizes, *CAUSAL)


def test_a_cache_is_found():
    changes(
        find_caches,
        "(float[n, 8] past, float[1, 8] new) => (y)",
        "y = Concat<axis = 0>(past, new)",
        before="""
        %1: f32 = Concat(past, new, axis=0)
        return %1
        """,
        after="""
        %1: f32 = KVCache(past, new, axis=0, past=past)
        streams write from slot n, keep [], flag None
        return %1
        """,
    )


def test_a_past_that_is_read_elsewhere_is_no_cache():
    assert leaves_alone(
        find_caches, "(float[n, 8] past, float[1, 8] new) => (y, z)", "y = Concat<axis = 0>(past, new)  z = Neg(past)"
    )


@pytest.mark.parametrize(("outputs", "in_place"), [("y", True), ("y, joined", False)])
def test_a_scatter_overwrites_a_cache_only_if_that_is_no_output(outputs, in_place):
    signature = f"(float[n] past, float[1] new, int64[1] i) => ({outputs})"
    nodes = "joined = Concat<axis = 0>(past, new)  y = ScatterElements(joined, i, new)"
    assert ("in_place=True" in result(find_caches, signature, nodes)) == in_place


def test_softmax_is_spelled_out():
    changes(
        expand_composites,
        "(float[n, 8] x) => (y)",
        "y = Softmax(x)",
        before="""
        %1: f32 = Softmax(x, axes=[1])
        return %1
        """,
        after="""
        %1: f32 = Reduce<larger>(x, axes=[1])
        %2: f32 = sub(x, %1)
        %3: f32 = exp_of_negative(%2)
        %4: f32 = Reduce<add>(%3, axes=[1])
        %5: f32 = div(1.0, %4)
        %6: f32 = mul(%3, %5)
        return %6
        """,
    )


def test_a_convolution_needs_its_image_channels_last():
    changes(
        require_layouts,
        "(float[1, 2, 5, 5] x, float[2, 2, 3, 3] w) => (y)",
        "y = Conv(x, w)",
        before="""
        %1: f32 = Conv(x, w, strides=[1, 1], dilations=[1, 1], before=[0, 0], after=[0, 0], groups=1)
        return %1
        """,
        after="""
        %1: f32 = Permute(x, axes=[0, 2, 3, 1])
        %2: f32 = Dense(%1)
        %3: f32 = Permute(%2, axes=[0, 3, 1, 2])
        %4: f32 = Dense(w)
        %5: f32 = Conv(%3, %4, strides=[1, 1], dilations=[1, 1], before=[0, 0], after=[0, 0], groups=1)
        %6: f32 = Dense(%5)
        return %6
        """,
    )


def test_a_matmul_has_one_axis_of_rows():
    changes(
        require_layouts,
        "(float[2, n, 8] x, float[8, 4] w) => (y)",
        "y = MatMul(x, w)",
        before="""
        %1: f32 = MatMul(x, w, is_layer=True)
        return %1
        """,
        after="""
        %1: f32 = Reshape(x)
        %2: f32 = MatrixOperand(%1)
        %3: f32 = MatrixOperand(w)
        %4: f32 = MatMul(%2, %3, is_layer=True)
        %5: f32 = Reshape(%4)
        %6: f32 = Dense(%5)
        return %6
        """,
    )


def test_a_size_is_read_only_from_the_dense_copy():
    nodes = "two = Constant<value_ints = [2]>()  sizes = Expand(s, two)  y = ConstantOfShape(sizes)"
    reads = [line for line in result(require_layouts, "(int64[1] s) => (y)", nodes).split("\n") if "size" in line]
    assert reads == ["size ?1 = %1[0]", "size ?2 = %1[1]"]


def test_sizes_of_one_name_are_joined_once_they_meet():
    signature, nodes = "(float[n] a, float[n] b) => (y, z)", "z = Neg(b)  y = Add(a, b)"
    before, after = around(join_sizes, signature, nodes)
    assert before.inputs[0].shape != before.inputs[1].shape
    assert len({x.shape for x in after.tensors}) == 1
    assert result(join_sizes, signature, nodes) == "%1: f32 = neg(b)\n%2: f32 = add(a, b)\nreturn %2, %1"


def test_sizes_of_one_name_that_never_meet_may_differ():
    assert leaves_alone(join_sizes, "(float[n] a, float[n] b) => (y, z)", "y = Neg(a)  z = Neg(b)")
