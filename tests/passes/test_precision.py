"""Which level each product gets, and which products stay in f32."""

import pytest

from kernelgen.hardware.targets import TARGETS
from kernelgen.ir.products import Product
from kernelgen.passes.set_precision import set_precision
from kernelgen.planning.plan import plan
from support.passes import around, leaves_alone, lowered

LAYERS = "(float[n, 32] x, float[32, 32] w, float[32, 32] w2) => (y)"
FIRST = "a = MatMul(x, w)  r = Relu(a)  b = MatMul(r, w2)"
NUMBER = "Constant<value = int64[1] {1}>()"


def levels(signature, nodes, precision="low", **fields):
    graph = around(set_precision, signature, nodes, precision=precision, **fields)[1]
    return [x.precision for x in graph.all_tensors() if isinstance(x, Product)]


def planned(signature, nodes, **fields):
    return plan(lowered(signature, nodes, **fields)[1], TARGETS["avx2"])


def test_the_default_changes_nothing():
    assert leaves_alone(set_precision, LAYERS, f"{FIRST}  y = Relu(b)")


def test_a_mix_overrides_the_level():
    nodes = f"{FIRST}  y = Relu(b)"
    assert levels(LAYERS, nodes, "high", mix={"low": [2]}) == ["high", "low"]
    assert levels(LAYERS, nodes, "highest", mix={"medium": [0]}) == ["medium", "highest"]
    assert levels(LAYERS, nodes, "low", mix={"highest": [0]}) == ["highest", "low"]


def test_products_in_branches_and_loops_get_it():
    body = "(int64 i, bool c, float[n, 32] h) => (bool d, float[n, 32] g) { d = Identity(c)  g = MatMul(h, w2) }"
    sides = "then_branch = t () => (float[n, 32] p) { p = MatMul(x, w) }, "
    sides += "else_branch = e () => (float[n, 32] q) { q = Relu(x) }"
    nodes = f'a = If<{sides}>(flag)  y = Loop<body = turn {body}>(turns, "", a)'
    signature = LAYERS.replace("(float", "(bool flag, int64 turns, float", 1)
    assert levels(signature, nodes) == ["low", "low"]
    assert levels(signature, nodes, mix={"high": [0, 1], "low": [5]}) == ["high", "low"]  # 5 is the loop's product


@pytest.mark.parametrize(
    "rest",
    [
        "y = ArgMax<axis = 1>(b)",
        f"k = {NUMBER}  y, i = TopK(b, k)",
        "s = Softmax(b)  y = Log(s)",
        "y = LogSoftmax(b)",
        "s = Softmax(b)  c = IsNaN(s)  y = Where(c, b, s)",
        "c = Greater(b, a)  y = NonZero(c)",
        "y = Cast<to = 2>(b)",
        "y, s, z = DynamicQuantizeLinear(b)",
    ],
)
def test_an_ordinary_end_keeps_the_level(rest):
    assert levels(LAYERS, f"{FIRST}  {rest}") == ["low", "low"]


@pytest.mark.parametrize(
    ("rest", "expected", "reason"),
    [
        ("y = Sin(b)", ["low", "highest"], "an angle"),
        ("y = Cast<to = 7>(b)", ["low", "highest"], "whole numbers"),
        ("y = Floor(b)", ["low", "highest"], "whole numbers"),
        ("m = Abs(b)  y = Log(m)", ["highest", "highest"], "spectrum"),
        ("c = MatMul(r, w)  p = Mul(b, b)  q = Mul(c, c)  y = Add(p, q)", ["low", "highest", "highest"], "spectrum"),
        (
            "i = ArgMax<axis = 1, keepdims = 0>(b)  g = Gather(w, i)  y = MatMul(g, w2)",
            ["low", "highest", "low"],
            "which elements",
        ),
        (
            "d = Ceil(b)  t = ReduceSum(d)  c = Cast<to = 7>(t)  s = Squeeze(c)  u = Constant<value_ints = [1]>() "
            "e = Reshape(s, u)  y = ConstantOfShape(e)",
            ["highest", "highest"],
            "a size",
        ),
    ],
)
def test_a_delicate_product_stays_in_f32_and_says_why(rest, expected, reason):
    nodes = f"{FIRST}  {rest}"
    assert levels(LAYERS, nodes) == expected
    remarks = planned(LAYERS, nodes, precision="low")["model"]["remarks"]
    assert [reason in x["text"] for x in remarks if x["field"] == "precision"] == [True] * expected.count("highest")


@pytest.mark.parametrize("comparison", ["Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
@pytest.mark.parametrize(("thresholds", "first"), [(32, "highest"), (1, "low")])
def test_features_that_are_selected_for_their_thresholds_stay_in_f32(comparison, thresholds, first):
    signature = f"(float[n, 32] x, float[32, 32] w, float[32, 32] w2, float[{thresholds}] w3) => (y)"
    nodes = f"a = MatMul(x, w)  c = {comparison}(a, w3)  r = Cast<to = 1>(c)  y = MatMul(r, w2)"
    assert levels(signature, nodes) == [first, "low"]


def test_tables_stay_in_f32():
    assert levels("(int64[n, 1] i, float[1, 32] w) => (y)", "p = Cast<to = 1>(i)  y = MatMul(p, w)") == ["highest"]
    assert set(levels("(float[n, 256, 1] x) => (y)", "y = DFT(x)")) == {"highest"}


def test_pixels_are_no_table():
    assert levels("(uint8[n, 32] x, float[32, 32] w) => (y)", "p = Cast<to = 1>(x)  y = MatMul(p, w)") == ["low"]


@pytest.mark.parametrize(
    ("op", "signature", "nodes"),
    [
        ("matmul", LAYERS, "y = MatMul(x, w)"),
        ("conv2d", "(float[1, 8, 9, 9] x, float[8, 8, 3, 3] w) => (y)", "y = Conv(x, w)"),
        ("rnn", "(float[5, 1, 8] x, float[1, 8, 8] w, float[1, 8, 8] w2) => (y)", "y = RNN<hidden_size = 8>(x, w, w2)"),
        ("attention", "(float[1, 2, n, 8] q, float[1, 2, n, 8] k) => (y)", "y = Attention(q, k, k)"),
    ],
)
def test_the_kernel_gets_the_level(op, signature, nodes):
    def asked(**fields):
        return [x.get("precision") for x in planned(signature, nodes, **fields)["kernels"] if x["op"] == op]

    assert asked(precision="high") == ["high"]
    assert asked() == [None]


def test_a_patch_embedding_stays_in_f32_and_another_first_layer_does_not():
    signature = "(float[n, 3, 32, 32] x, float[64, 3, 4, 4] w, float[8] w2, float[64, 64, 1, 1] w3) => (y)"
    first = "a = Conv<strides = [4, 4]>(x, w)"
    assert levels(signature, f"{first}  b = LayerNormalization(a, w2)  y = Conv(b, w3)") == ["highest", "low"]
    assert levels(signature, f"{first}  b = MaxPool<kernel_shape = [2, 2]>(a)  y = Conv(b, w3)") == ["low", "low"]


@pytest.mark.parametrize(("stride", "first"), [(8, "highest"), (2, "low")])
def test_the_layers_before_a_vocoder_stay_in_f32(stride, first):
    signature = "(float[1, 16, t] x, float[16, 16, 3] w, float[16, 16, 16] w2, float[1, 16, 7] w3) => (y)"
    larger = f"ConvTranspose<strides = [{stride}], pads = [{8 - stride // 2}, {8 - stride // 2}]>"
    nodes = f"a = Conv<pads = [1, 1]>(x, w)  b = {larger}(a, w2)  c = {larger}(b, w2)  y = Conv<pads = [3, 3]>(c, w3)"
    found = levels(signature, nodes)
    assert found == [first, first, "low", "low"]
