"""The outer loops of matmul and brgemm, which only large problems reach unless their limits are lowered."""

import numpy as np
import pytest

from kernelgen import reference
from kernelgen.config import parse
from kernelgen.ops import brgemm, gemm, matmul
from support import kernels
from support.kernels import check
from support.machines import BEST, DISTINCT

U4 = {"dtype": "u4", "const": True, "scale": "group", "zero_point": "group"}


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(matmul, "SLAB_BYTES", 20_000)
    monkeypatch.setattr(matmul, "SLAB_ROWS", 32)
    monkeypatch.setattr(gemm, "SUMS_BYTES", 4_000)
    monkeypatch.setattr(brgemm, "STAGED_BYTES", 5_000)
    kernels.build.cache_clear()
    yield
    kernels.build.cache_clear()


@pytest.mark.parametrize(
    "fields",
    [
        {"batch": 3},
        {"batch": 3, "src": "f16"},
        {"src": {"dtype": "bf16", "transposed": True}, "weights": "bf16"},
        {"src": {"quantize": 32}, "weights": U4 | {"group": 64}},
        {"op": "brgemm", "src": {"dtype": "s8", "zero_point": "tensor"}, "weights": "s8", "virtual_padding": True},
    ],
    ids=["in place", "converted", "transposed", "quantised", "brgemm"],
)
def test_several_slabs_and_batches_of_partial_sums(small_limits, fields):
    check({"op": "matmul", "m": 77, "n": 70, "k": 4501} | fields, f"{BEST}:driver")


@pytest.mark.covering
@pytest.mark.parametrize("src", [{}, {"quantize": 16}, {"dtype": "u8", "zero_point": "tensor"}], ids=str)
@pytest.mark.parametrize("group", [16 * 67, 8192, 1 << 20])
def test_groups_longer_than_a_block(src, group):
    check({"op": "matmul", "m": 19, "n": 21, "k": 9001, "src": src, "weights": U4 | {"group": group}})


@pytest.mark.parametrize("const", [False, True])
def test_no_k_has_no_group_to_read(const):
    check({"op": "matmul", "m": 8, "n": 4, "k": 0, "weights": U4 | {"group": 16, "const": const}}, f"{BEST}:driver")


@pytest.mark.covering
@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize("weights", [{"const": True}, U4 | {"group": 32}], ids=["f32", "u4"])
def test_few_rows_across_several_panels(on, weights):
    for m in (1, 2, 7):
        check({"op": "matmul", "m": None, "n": 64 + 37, "k": 700, "weights": weights}, on, m=m)


def test_rows_have_the_same_bits_in_lone_even_and_joined_tiles():
    config = {"op": "matmul", "m": None, "n": 300, "k": 900, "weights": {"const": True}, "post_ops": ["gelu"]}
    arguments = reference.example(parse(config), m=16)
    whole = check(config, arguments=arguments)["dst"]
    for m in (1, 4, 7, 11):
        np.testing.assert_array_equal(
            check(config, arguments=arguments | {"src": arguments["src"][:m]})["dst"], whole[:m]
        )
