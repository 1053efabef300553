"""Each target multiplies with its own instructions."""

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
    ],
)
def test_the_instruction_is_in_the_assembly(target, config, instruction):
    assert re.search(instruction, assembly(CONFIGS[config], target))
