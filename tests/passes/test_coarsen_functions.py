"""Functions are as coarse as the product before them."""

import pytest

from kernelgen.passes import centre_exactly, coarsen_functions
from support.passes import changes, leaves_alone, result

LAYER = "(float[n, 64] a, float[64, 64] w) => (y)"
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "root": 1.41421, "slope": 0.7978846, "bend": 0.044715}
START = "".join(f"{name} = Constant<value_float = {x:f}>()  " for name, x in NUMBERS.items()) + "x = MatMul(a, w)"
ERF = "d = Div(x, root)  e = Erf(d)  gate = Add(e, one)"
CUBE = "c = Pow(x, three)  b = Mul(c, bend)  s = Add(x, b)  p = Mul(s, slope)  t = Tanh(p)  gate = Add(one, t)"
NESTED = "b = Mul(x, bend)  q = Mul(b, x)  s = Add(one, q)  l = Mul(x, slope)  p = Mul(l, s)  t = Tanh(p)"
ORDERS = [
    "m = Mul(x, gate)  y = Mul(m, half)",
    "m = Mul(half, x)  y = Mul(m, gate)",
    "m = Div(gate, two)  y = Mul(x, m)",
]


def test_softmax_logistic_and_a_norms_quotient():
    changes(
        coarsen_functions,
        LAYER,
        "x = MatMul(a, w)  s = Sigmoid(x)  p = Softmax(s)  m = ReduceMax(p)  r = Sqrt(m)  y = Div(p, r)",
        before="""
        %1: f32 = MatMul(a, w, is_layer=True, precision=high)
        %2: f32 = logistic(%1)
        %3: f32 = Softmax(%2, axes=[1])
        %4: f32 = Reduce<max>(%3, axes=[0, 1])
        %5: f32 = sqrt(%4)
        %6: f32 = div(%3, %5)
        return %6
        """,
        after="""
        %1: f32 = MatMul(a, w, is_layer=True, precision=high)
        %2: f32 = near_logistic(%1)
        %3: f32 = Softmax(%2, axes=[1], exp=near_exp_of_negative)
        %4: f32 = Reduce<max>(%3, axes=[0, 1])
        %5: f32 = sqrt(%4)
        %6: f32 = div(1.0, %5)
        %7: f32 = mul(%3, %6)
        return %7
        """,
        precision="high",
    )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("gate", "name"), [(ERF, "erf"), (CUBE, "tanh"), (f"{NESTED}  gate = Add(t, one)", "tanh")])
def test_gelu_in_every_spelling_is_one_function(gate, name, order):
    lines = result(coarsen_functions, LAYER, f"{START}  {gate}  {order}", precision="low").split("\n")
    assert lines[1:] == [f"%2: f32 = rough_gelu_{name}(%1)", "return %2"]


@pytest.mark.parametrize(
    "nodes",
    [
        f"e = Erf(x)  gate = Add(e, one)  {ORDERS[0]}",
        f"d = Div(x, root)  e = Erf(d)  gate = Add(e, two)  {ORDERS[0]}",
        f"{ERF}  m = Mul(a, gate)  y = Mul(m, half)",
        f"{ERF}  m = Mul(x, gate)  y = Mul(m, bend)",
    ],
)
def test_what_only_looks_like_gelu_stays(nodes):
    assert "gelu" not in result(coarsen_functions, LAYER, f"{START}  {nodes}", precision="low")


def test_a_function_that_no_rounded_product_leads_to_stays():
    assert leaves_alone(coarsen_functions, LAYER, "s = Sigmoid(a)  y = MatMul(s, w)", precision="low")
    assert leaves_alone(coarsen_functions, LAYER, "x = MatMul(a, w)  y = Sigmoid(x)")


def test_a_mean_after_a_rounded_product_is_plain():
    nodes = "x = MatMul(a, w)  m = ReduceMean(x)  y = Sub(x, m)"
    assert leaves_alone(centre_exactly, LAYER, nodes, precision="high")
    assert not leaves_alone(centre_exactly, LAYER, nodes)
