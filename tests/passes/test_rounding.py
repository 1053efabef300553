"""The passes that change how a result is rounded, and where they must not."""

import pytest

from kernelgen.passes import (
    centre_exactly,
    fold_logits,
    fold_requantisation,
    mark_exact_convolutions,
    scale_after_products,
    use_reciprocals,
)
from support.passes import changes, leaves_alone, result

IMAGE = "(float[1, 2, 5, 5] x, float[2, 2, 3, 3] w) => (y)"
SIX = "six = Constant<value_float = 6.0>()"


def test_a_mean_that_is_subtracted_has_twice_the_precision():
    changes(
        centre_exactly,
        "(float[n, 8] x) => (y)",
        "axes = Constant<value_ints = [1]>()  m = ReduceMean(x, axes)  y = Sub(x, m)",
        before="""
        %1: f32 = Reduce<add>(x, axes=[1])
        %2: f32 = mean(%1, 8.0)
        %3: f32 = sub(x, %2)
        return %3
        """,
        after="""
        %1: f32 = Stored(x)
        %2: f64 = cast(%1)
        %3: f64 = Reduce<add>(%2, axes=[1])
        %4: f64 = mean(%3, 8.0)
        %5: f32 = cast(%4)
        %6: f32 = sub(x, %5)
        %7: f64 = cast(%5)
        %8: f64 = sub(%4, %7)
        %9: f32 = cast(%8)
        %10: f32 = abs(%9)
        %11: bool = less(%10, inf)
        %12: f32 = where(%11, %9, 0.0)
        %13: f32 = sub(%6, %12)
        return %13
        """,
    )


def test_the_mean_of_another_tensor_stays():
    assert leaves_alone(centre_exactly, "(float[8] x, float[8] z) => (y)", "m = ReduceMean(z)  y = Sub(x, m)")


def test_the_factor_of_a_slice_follows_the_product():
    changes(
        scale_after_products,
        "(float[4, 8] x) => (y)",
        f"{SIX}  q, k = Split<axis = 1, num_outputs = 2>(x)  s = Mul(q, six)  y = MatMul(s, k)",
        before="""
        %1: f32 = Slice(x, starts=[0, 0], steps=[1, 1])
        %2: f32 = Slice(x, starts=[0, 4], steps=[1, 1])
        %3: f32 = mul(%1, 6.0)
        %4: f32 = MatMul(%3, %2)
        return %4
        """,
        after="""
        %1: f32 = Slice(x, starts=[0, 0], steps=[1, 1])
        %2: f32 = Slice(x, starts=[0, 4], steps=[1, 1])
        %3: f32 = MatMul(%1, %2)
        %4: f32 = mul(%3, 6.0)
        return %4
        """,
    )


def test_a_large_factor_stays_before_the_product():
    split = "q, k = Split<axis = 1, num_outputs = 2>(x)"
    nodes = f"c = Constant<value_float = 1e-20>()  {split}  s = Mul(q, c)  y = MatMul(s, k)"
    assert leaves_alone(scale_after_products, "(float[4, 8] x) => (y)", nodes)


@pytest.mark.parametrize(
    ("after", "is_exact"),
    [
        ("y = Round(c)", True),
        ("r = Relu(c)  t = Transpose(r)  y = Sqrt(t)", True),
        ("y = Relu(c)", False),
        ("s = ReduceSum(c)  y = Sqrt(s)", False),
    ],
)
def test_a_convolution_is_exact_before_a_pole_or_a_jump(after, is_exact):
    assert ("is_exact=True" in result(mark_exact_convolutions, IMAGE, f"c = Conv(x, w)  {after}")) == is_exact


def test_a_quotient_before_tanh_is_a_product():
    changes(
        use_reciprocals,
        "(float[n] x) => (y)",
        f"{SIX}  q = Div(x, six)  y = Tanh(q)",
        before="""
        %1: f32 = div(x, 6.0)
        %2: f32 = tanh(%1)
        return %2
        """,
        after="""
        %1: f32 = mul(x, 0.16666667)
        %2: f32 = tanh(%1)
        return %2
        """,
    )


def test_a_quotient_after_a_convolution_is_a_product_unless_it_is_rounded():
    assert "div" not in result(use_reciprocals, IMAGE, f"{SIX}  c = Conv(x, w)  y = Div(c, six)")
    assert leaves_alone(use_reciprocals, IMAGE, f"{SIX}  c = Conv(x, w)  q = Div(c, six)  y = Floor(q)")
    assert leaves_alone(use_reciprocals, "(float[n] x) => (y)", f"{SIX}  y = Div(x, six)")


def test_requantisation_is_one_multiply_add():
    changes(
        fold_requantisation,
        "(uint8[2, 8] x, int8[8, 4] w) => (y)",
        f"{SIX}  z = Constant<value = uint8 {{3}}>()  p = MatMulInteger(x, w)  f = Cast<to = 1>(p) "
        "b = Add(f, six)  s = Constant<value_float = 1.5>()  y = QuantizeLinear(b, s, z)",
        before="""
        %1: s32 = MatMul(x, w)
        %2: f32 = cast(%1)
        %3: f32 = add(%2, 6.0)
        %4: f32 = div(%3, 1.5)
        %5: f32 = round(%4)
        %6: f32 = add(%5, 3.0)
        %7: u8 = saturate(%6)
        return %7
        """,
        after="""
        %1: s32 = MatMul(x, w)
        %2: f32 = cast(%1)
        %3: f32 = fma(%2, 0.6666667, 4.0)
        %4: u8 = Requantize(%3, zero_point=3)
        return %4
        """,
    )


def test_quantising_floats_stays_a_division():
    assert leaves_alone(fold_requantisation, "(float[n] x) => (y)", f"{SIX}  y = QuantizeLinear(x, six)")


def test_logits_are_one_multiply_add():
    changes(
        fold_logits,
        "(float[4, 4] q, float[4, 4] mask) => (y)",
        f"{SIX}  p = MatMul(q, q)  s = Div(p, six)  m = Add(s, mask)  y = Softmax(m)",
        before="""
        %1: f32 = MatMul(q, q)
        %2: f32 = div(%1, 6.0)
        %3: f32 = add(%2, mask)
        %4: f32 = Softmax(%3, axes=[1])
        return %4
        """,
        after="""
        %1: f32 = MatMul(q, q)
        %2: f32 = fma(%1, 0.16666667, mask)
        %3: f32 = Softmax(%2, axes=[1])
        return %3
        """,
    )
