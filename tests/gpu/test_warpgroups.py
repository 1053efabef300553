"""The kernels of `sm_90a`, assembled by ptxas and run on the CPU."""

import ctypes

import pytest

from support import gpu
from support.gpu import assemble, check, operand

pytestmark = pytest.mark.usefixtures("mock_driver")

ANY = {"op": "matmul", "m": None, "n": None, "k": None}


def boxes_copied(config, tilings, **options):
    boxes = gpu.variable("ptx_boxes", ctypes.c_long)
    boxes.value = 0
    check(config, "sm_90a", tilings, **options)
    return boxes.value


@pytest.mark.parametrize(
    ("src", "weights", "orientations", "name", "m", "n", "k"),
    [
        ("bf16", "bf16", "NTN", "wide", 300, 260, 200),
        ("f16", "f16", "TNT", "square", 131, 300, 300),
        ("u8", "s8", "NTN", "short", 130, 131, 700),
        ("bf16", "bf16", "NNN", "narrow", 70, 129, 900),
    ],
)
def test_each_tiling(src, weights, orientations, name, m, n, k, tmp_path):
    """The sizes give a block several tiles, and take it round its ring of stages."""
    config = ANY | {"src": operand(src, orientations[0]), "weights": operand(weights, orientations[1])}
    config["dst"] = operand("s32" if src == "u8" else src, orientations[2])
    tilings = f"{name}+medium"
    assert "wgmma.mma_async" in assemble(gpu.recipe(config, "sm_90a", tilings), tmp_path)
    assert boxes_copied(config, tilings, m=m, n=n, k=k)
    assert boxes_copied(config, tilings, m=1, n=1, k=1)
    assert not boxes_copied(config, tilings, m=3, n=9, k=0)
    assert not boxes_copied(config, tilings, multiple=1, m=2, n=6, k=70)  # the copy engine needs aligned rows


@pytest.mark.parametrize("weights", [{"const": True}, {}])
def test_a_batch_with_an_epilogue(weights, tmp_path):
    config = {
        "op": "matmul", "batch": None, "m": 20, "n": 72, "k": 24, "bias": "f32", "dst": "bf16",
        "src": {"dtype": "bf16", "scale": "row"}, "weights": {"dtype": "bf16", **weights},
        "post_ops": [{"op": "gelu_erf"}, {"op": "add", "arg": "residual", "dtype": "bf16"}],
    }  # fmt: skip
    assemble(gpu.recipe(config, "sm_90a", "wide+medium"), tmp_path)
    assert boxes_copied(config, "wide+medium", batch=3)


@pytest.mark.parametrize(
    ("fields", "tilings"),
    [
        ({"m": 4096}, "wide+medium"),
        ({"m": 64}, "narrow+medium"),
        ({"m": 1}, "small"),
        ({"m": None}, "wide+square+short+narrow+medium+small"),
        ({"m": 4096, "k": 70}, "large"),  # no row but the first is aligned
        ({"m": 4096, "src": "f32"}, "large"),
        ({"m": 4096, "src": "s8", "weights": "s8"}, "large"),  # the weights do not lie along k
    ],
)
def test_which_tilings_are_built(fields, tilings):
    config = {"op": "matmul", "n": 4096, "k": 64, "src": "bf16", "weights": "bf16"} | fields
    assert gpu.recipe(config, "sm_90a").schedule.tilings == tilings


def test_a_call_takes_the_tiling_for_its_size():
    config = {"op": "matmul", "m": None, "n": 40, "k": 16, "src": "bf16", "weights": "bf16"}
    assert not boxes_copied(config, None, m=16)
    assert boxes_copied(config, None, m=17) == 4  # one of each operand, in each of two runs
