"""Each target multiplies with its own instructions, and keeps its sums in registers."""

import re

import pytest

from support.kernels import assembly

LAYER = {"op": "matmul", "m": 128, "n": 256, "k": 256}
CONFIGS = {
    "f32": LAYER,
    "int8": LAYER | {"src": "u8", "weights": {"dtype": "s8", "const": True}},
    "bf16": LAYER | {"src": "bf16", "weights": {"dtype": "bf16", "const": True}},
    "u4": LAYER | {"m": 1, "src": {"quantize": 32}, "weights": {"dtype": "u4", "const": True, "scale": "channel"}},
    "brgemm": {"op": "brgemm", "m": 32, "n": 32, "k": 64, "src": "u8", "weights": "s8"},
    **{level: LAYER | {"weights": {"const": True}, "precision": level} for level in ("high", "medium", "low")},
}


@pytest.mark.parametrize(
    ("target", "config", "instruction"),
    [
        ("sse41", "f32", r"\bmulps\b"),
        ("avx", "f32", r"vmulps.*ymm"),
        ("avx2", "f32", r"vfmadd\d+ps.*ymm"),
        ("avx512", "f32", r"vfmadd\d+ps.*zmm"),
        ("neon", "f32", r"fmla.*\.4s"),
        ("avx2", "int8", r"vpmaddwd.*ymm"),
        ("avx2_vnni", "int8", r"vpdpbusd.*ymm"),
        ("avx2_vnni", "u4", r"vpdpbusd.*ymm"),
        ("avx512_vnni", "int8", r"vpdpbusd.*zmm"),
        ("avx512_vnni", "u4", r"vpdpbusd.*zmm"),
        ("avx512_vnni", "brgemm", r"vpdpbusd.*zmm"),
        ("avx512_bf16", "bf16", r"vdpbf16ps.*zmm"),
        ("amx", "int8", r"(?s)ldtilecfg.*tdpb[su][su]d.*tilerelease"),
        ("amx", "bf16", r"tdpbf16ps"),
        ("neon_dot", "int8", r"\b[su]dot\b"),
        ("neon_dot", "u4", r"\b[su]dot\b"),
        ("neon_i8mm", "int8", r"\b(u|s|us)mmla\b"),
        ("neon_i8mm", "bf16", r"\bbf(mmla|dot)\b"),
        ("avx2", "high", r"vpmaddwd.*ymm"),
        ("avx2", "low", r"vpmaddubsw.*ymm"),
        ("avx512_vnni", "low", r"vpdpbusd.*zmm"),
        ("amx", "high", r"(?s)tdpbuud.*tdpbusd.*tdpbsud.*tdpbssd"),
        ("amx", "medium", r"tdpbf16ps"),
        ("amx", "low", r"tdpbssd"),
        ("neon_i8mm", "medium", r"\bbfmmla\b"),
        ("neon_i8mm", "low", r"\bsmmla\b"),
    ],
)
def test_the_instruction_is_in_the_assembly(target, config, instruction):
    assert re.search(instruction, assembly(CONFIGS[config], target))


@pytest.mark.parametrize("target", ["avx2_vnni", "avx512_vnni"])
def test_a_16_bit_product_stays_one_instruction(target):
    text = assembly(CONFIGS["high"], target)
    assert "vpdpwssd" in text
    assert "vpmaddwd" not in text


@pytest.mark.covering
@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize(
    "config",
    [
        LAYER | {"m": None, "weights": {"const": True}, "bias": "f32", "post_ops": ["gelu"]},
        {"op": "brgemm", "m": 28, "n": 64, "k": 64},
        {"op": "conv2d", "shape": [1, 64, 56, 56], "out_channels": 128, "kernel": 3, "stride": 2, "layout": "nhwc"},
        {"op": "rnn", "cell": "gru", "steps": 50, "batch": 8, "input": 128, "hidden": 384},
        {"op": "rnn", "cell": "lstm", "steps": None, "batch": None, "input": 200, "hidden": 200},
    ],
)
def test_the_loop_of_a_tile_spills_no_vector(config, target):
    loops = re.findall(r"(?m)^(\.LBB\w+):\n((?:\t[^j].*\n)+)\tj\w+\t\1$", assembly(config, target))
    tiles = [body for _, body in loops if body.count("vfmadd231ps") >= 8 and "vdivps" not in body]
    assert tiles
    assert not [body for body in tiles if re.search(r"mm\d+, -?\d*\(%rsp\)", body)]
