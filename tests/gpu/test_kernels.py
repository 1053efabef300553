"""GPU kernels, assembled by ptxas and run on the CPU. KERNELGEN_GPU_CASES sets the number of random configs."""

import ctypes
import os
import re
from random import Random

import numpy as np
import pytest

from kernelgen.building import compiler
from kernelgen.building.recipe import Recipe
from kernelgen.config import parse
from kernelgen.config.errors import Unsupported
from support import configs, gpu
from support.gpu import assemble, check, operand

pytestmark = pytest.mark.usefixtures("mock_driver")

ANY = {"op": "matmul", "m": None, "n": None, "k": None}
RANDOM_CASES = int(os.environ.get("KERNELGEN_GPU_CASES", "3"))


@pytest.mark.parametrize(
    ("src", "weights", "orientations", "tilings", "target", "instruction"),
    [
        ("bf16", "bf16", "NN", "large", "sm_90", "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("f16", "f16", "TT", "large", "sm_80", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        ("bf16", "bf16", "NT", "small", "sm_80", "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
        ("f16", "f16", "TN", "medium", "sm_90", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        ("u8", "s8", "NN", "large", "sm_80", "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32"),
        ("s8", "u8", "TN", "small", "sm_90", "mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32"),
        ("s8", "s8", "TT", "medium", "sm_80", "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"),
        ("f32", "f32", "NN", "large", "sm_80", "fma.rn.f32"),
        ("f32", "f32", "TT", "small", "sm_90", "fma.rn.f32"),
    ],
)
def test_each_unit_in_each_orientation(src, weights, orientations, tilings, target, instruction, tmp_path):
    config = ANY | {"src": operand(src, orientations[0]), "weights": operand(weights, orientations[1])}
    config["dst"] = operand("s32" if src in ("s8", "u8") else "f32", "N")
    ptx = assemble(gpu.recipe(config, target, tilings), tmp_path)
    assert instruction in ptx
    assert "cp.async.cg.shared.global" in ptx
    assert not re.search(r"\b(ld|st)\.(?!global|shared|param)|\bcall\b", ptx)

    conflicts, wide_copies = (gpu.variable(name, ctypes.c_long) for name in ("ptx_bank_conflicts", "ptx_wide_copies"))
    conflicts.value = wide_copies.value = 0
    tile_m, tile_n, deep = {"large": (128, 128, 300), "medium": (64, 64, 450), "small": (16, 32, 1700)}[tilings]
    check(config, target, tilings, m=tile_m + 3, n=tile_n - 1, k=deep + 1)
    assert wide_copies.value
    assert not conflicts.value
    check(config, target, tilings, m=tile_m, n=tile_n + 4, k=0)
    check(config, target, tilings, multiple=4, m=3, n=9, k=129)  # rows that start at words
    check(config, target, tilings, multiple=1, m=2, n=6, k=70)  # and at odd elements


@pytest.mark.parametrize("tilings", ["large", "small"])
def test_zero_points_are_exact(tilings, tmp_path):
    src, weights = {"dtype": "u8", "zero_point": "tensor"}, {"dtype": "u8", "zero_point": "channel"}
    config = {"op": "matmul", "m": 19, "n": 37, "k": 600, "src": src, "weights": weights, "dst": "s32"}
    assemble(gpu.recipe(config, "sm_90", tilings), tmp_path)
    check(config, "sm_90", tilings)


@pytest.mark.parametrize("fixed", [False, True])
def test_a_sum_beyond_s32_reaches_a_float_dst(fixed, tmp_path):
    k, src = 40_000, {"dtype": "u8", "zero_point": "tensor"}
    config = {"op": "matmul", "m": 2, "n": 16, "k": k if fixed else None, "src": src, "weights": "u8", "dst": "f32"}
    assemble(gpu.recipe(config), tmp_path)
    weights = np.tile(np.arange(240, 256, dtype=np.uint8), (k, 1))
    dst = gpu.load(config)(np.full((2, k), 255, np.uint8), weights, src_zero_point=3)
    np.testing.assert_allclose(dst, np.tile(252 * k * np.arange(240, 256), (2, 1)), rtol=2**-22)


def test_blocks_cover_a_batch_of_tall_matrices():
    config = ANY | {"batch": None, "src": {"dtype": "bf16", "scale": "row"}, "weights": "bf16"}
    check(config | {"dst": {"transposed": True}}, "sm_80", "small", batch=2, m=16 * 9 + 1, n=70, k=8)


def test_the_longest_chain_of_post_ops(tmp_path):
    random, broadcasts = Random(0), ["full", "row", "channel", "tensor", "full"]
    steps = [configs.activation(random, name) for name in ("gelu_erf", "tanh", "relu", "swish", "linear")]
    steps += [
        {"op": ("add", "max", "sub")[i % 3], "arg": f"x{i}", "broadcast": broadcasts[i % 5], "dtype": dtype}
        | ({"strided": True} if i % 5 == 0 else {})
        for i, dtype in enumerate((configs.BYTE_TYPES * 4)[:30])
    ]
    random.shuffle(steps)
    config = {
        "op": "matmul", "m": None, "n": 36, "k": 48, "bias": "f16", "post_ops": [{"op": "sum", "scale": 0.5}, *steps],
        "src": {"dtype": "s8", "scale": "row"}, "weights": {"dtype": "s8", "scale": "channel", "transposed": True},
        "dst": {"dtype": "s8", "scale": "tensor", "zero_point": "channel"},
    }  # fmt: skip
    assemble(gpu.recipe(config, "sm_90", "medium"), tmp_path)
    check(config, "sm_90", "medium", m=21)


@pytest.mark.parametrize("seed", range(RANDOM_CASES))
def test_random_configs(seed, tmp_path):
    random = Random(f"gpu{seed}")
    config = (configs.f32, configs.floats, configs.int8)[seed % 3](random)
    if seed % 12 == 1:
        config["weights"] |= {"dtype": "u8", "zero_point": "channel"}
    target, tilings = random.choice(["sm_80", "sm_90"]), random.choice(["large", "medium", "small"])
    assemble(gpu.recipe(config, target, tilings), tmp_path)
    check(config, target, tilings, random.choice([1, 4, 16]), **configs.runtime_sizes(random, config))


@pytest.mark.parametrize(
    ("sizes", "tilings"),
    [
        ({"m": 4096, "n": 4096}, "large"),
        ({"m": 256, "n": 256}, "medium"),
        ({"m": 1, "n": 100_000}, "small"),
        ({"m": 1, "n": None}, "small"),
        ({"m": 256, "n": 256, "batch": None}, "large+medium"),
        ({"m": None, "n": 256}, "large+medium+small"),
        ({"m": None, "n": 256, "weights": {"const": True}, "batch_invariant": True}, "medium"),
    ],
)
def test_only_the_tilings_that_a_call_can_need_are_built(sizes, tilings):
    assert gpu.recipe({"op": "matmul", "k": 64, **sizes}).schedule.tilings == tilings


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"weights": "u4"}, "dtype"),
        ({"weights": {"dtype": "s8", "scale": "group", "group": 16}}, "group"),
        ({"src": {"quantize": 16}, "weights": "s8"}, "quantize"),
        ({"op": "brgemm"}, "op"),
    ],
)
def test_what_needs_a_cpu(change, field):
    with pytest.raises(Unsupported, match="a CPU target") as caught:
        Recipe.of(parse({"op": "matmul", "m": 8, "n": 8, "k": 32} | change), "sm_90")
    assert caught.value.loc[-1] == field


def test_there_is_no_object_file():
    with pytest.raises(Unsupported, match="PTX"):
        compiler.render(gpu.recipe(ANY), "object")
