"""At `low`, no range of a dynamically quantised file spans the batch."""

import numpy as np
import pytest

from kernelgen.passes.multiply_bytes import multiply_bytes
from kernelgen.passes.replace_dynamic_ranges import replace_dynamic_ranges
from support.encoders import WIDTH, encoder
from support.graphs import Net, by_reference, floats, plan, session
from support.passes import leaves_alone, result

ROWS = "(float[n, 64] x, int8[64, 32] w, float[32] ws, int8[32] wz, float[32] wb) => (y)"
IMAGES = "(float[n, 8, h, v] x, uint8[4, 8, 3, 3] w, float ws, uint8 wz) => (y)"
ROUND = "q, s, z = DynamicQuantizeLinear(x)"
SCALE = "f = Cast<to = 1>(i)  t = Mul(s, ws)  y = Mul(f, t)"
FORMS = {
    "matmul": (ROWS, f"{ROUND}  i = MatMulInteger(q, w, z, wz)  {SCALE}"),
    "scales in turn": (
        ROWS,
        f"{ROUND}  i = MatMulInteger(q, w, z)  f = Cast<to = 1>(i)  g = Mul(f, ws)  y = Mul(s, g)",
    ),
    "fused": (ROWS, "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, wb)"),
    "half fused": (ROWS, f"{ROUND}  y = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, z, wz, wb)"),
    "dequantised": (
        ROWS,
        f"{ROUND}  a = DequantizeLinear(q, s, z)  b = DequantizeLinear(w, ws, wz)  y = MatMul(a, b)",
    ),
    "convolution": (IMAGES, f"{ROUND}  i = ConvInteger<pads = [1, 1, 1, 1]>(q, w, z, wz)  {SCALE}"),
    "free padding": (
        IMAGES,
        f'{ROUND}  i = ConvInteger<auto_pad = "SAME_UPPER", strides = [2, 2]>(q, w, z, wz)  {SCALE}',
    ),
    "1-D": (
        "(float[n, 8, v] x, uint8[4, 8, 3] w, float ws, uint8 wz) => (y)",
        f"{ROUND}  i = ConvInteger(q, w, z, wz)  {SCALE}",
    ),
    "3-D": (
        "(float[n, 8, 4, 4, 4] x, uint8[4, 8, 2, 2, 2] w, float ws, uint8 wz) => (y)",
        f"{ROUND}  i = ConvInteger(q, w, z, wz)  {SCALE}",
    ),
    "attention": (
        "(float[n, m, 32] x, int8[32, 96] w, float ws, float[96] wb) => (y)",
        f"{ROUND}  y = com.microsoft.QAttention<num_heads = 2>(q, w, wb, s, ws, , z)",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_range_goes_and_the_weights_stay_bytes(form):
    text = result(multiply_bytes, *FORMS[form], precision="low")
    products = [line for line in text.split("\n") if "MatMul(" in line or "Conv(" in line]
    assert "larger" not in text and "saturate" not in text
    assert all("f32 =" in line and "low" in line for line in products)
    assert "cast(w)" not in text


def test_both_operands_may_be_activations():
    nodes = f"{ROUND}  p, r, o = DynamicQuantizeLinear(u)  i = MatMulInteger(q, p, z, o)"
    nodes += "  f = Cast<to = 1>(i)  t = Mul(s, r)  y = Mul(f, t)"
    text = result(replace_dynamic_ranges, "(float[n, 8] x, float[8, m] u) => (y)", nodes, precision="low")
    assert text.startswith("%1: f32 = MatMul(x, u)\n") and "%2" not in text


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_finer_levels_compute_what_the_file_says(precision):
    assert leaves_alone(replace_dynamic_ranges, *FORMS["matmul"], precision=precision)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{ROUND}  i = MatMulInteger(q, w)  {SCALE}",
        f"{ROUND}  j = MatMulInteger(q, w, z)  i = Abs(j)  {SCALE}",
        f"{ROUND}  a = Abs(x)  p, r, o = DynamicQuantizeLinear(a)  i = MatMulInteger(p, w, o)  {SCALE}",
    ],
    ids=["no zero point", "not linear", "another scale"],
)
def test_other_uses_of_a_range_stay(nodes):
    assert leaves_alone(replace_dynamic_ranges, ROWS, nodes, precision="low")


def layer(net, x, columns):
    codes, scale, zero = net.DynamicQuantizeLinear(x, outputs=3)
    sums = net.MatMulInteger(codes, (floats(columns, columns) * 25 + 120).astype(np.uint8), zero, np.uint8(120))
    return net.Mul(net.Cast(sums, to=1), net.Mul(scale, 0.01))


def test_a_row_does_not_depend_on_its_neighbours():
    net = Net()
    model = net.model(layer(net, net.input("x", ["n", 64]), 64))
    x = floats(2, 64) * np.float32([[1], [1e4]])
    run = session(model, precision="low").run
    (together,), (alone,) = run(None, {"x": x}), run(None, {"x": x[:1]})
    (right,) = by_reference(model, {"x": x[:1]})
    assert np.array_equal(together[:1], alone)
    assert np.linalg.norm(alone - right) < 0.02 * np.linalg.norm(right)


def test_padding_is_then_skipped():
    model = encoder("lowest", "mean", between=lambda net, x: layer(net, x, WIDTH))
    for precision, is_mixed in (("highest", True), ("low", False)):
        remarks = plan(model, precision=precision)["model"]["remarks"]
        assert any("mix padded positions" in remark["text"] for remark in remarks) == is_mixed
