import numpy as np
import pytest

from kernelgen.config import parse
from kernelgen.reference import example
from support.kernels import check, load
from support.machines import BEST, DISTINCT

BRGEMM = {"op": "brgemm", "m": 15, "n": 35, "k": 9}
INT8 = {"src": {"dtype": "s8", "zero_point": "tensor"}, "weights": {"dtype": "u8", "zero_point": "channel"}}


@pytest.mark.parametrize("addressing", ["stride", "offset", "address"])
def test_no_blocks_leave_the_epilogue_alone(addressing):
    config = BRGEMM | {"addressing": addressing, "beta": -2, "post_ops": ["relu"]}
    arguments = example(parse(config), count=0)
    assert np.array_equal(check(config, arguments=arguments)["dst"], np.maximum(-2 * arguments["acc"], 0))


@pytest.mark.covering
@pytest.mark.parametrize("on", DISTINCT)
@pytest.mark.parametrize("types", [{}, {"src": "bf16", "weights": "bf16"}, INT8], ids=["f32", "bf16", "int8"])
def test_padded_rows_outside_the_array_are_never_read(types, on):
    """A convolution over rows: each block is the whole of src, shifted. The shifted-out rows lie in a guard page."""
    config = BRGEMM | types | {"addressing": "offset", "virtual_padding": True}
    shifts = np.array([-15, -7, -1, 0, 2, 14, 15])
    arguments = example(parse(config), count=len(shifts))
    arguments["src"] = example(parse(BRGEMM | types), count=1)["src"].ravel()
    arguments |= {"src_offsets": shifts * 9, "pad_top": np.maximum(-shifts, 0), "pad_bottom": np.maximum(shifts, 0)}
    check(config, on, arguments=arguments)


def test_padded_rows_ignore_even_infinite_weights():
    config = BRGEMM | {"virtual_padding": True}
    arguments = example(parse(config), count=2) | {"src": np.ones((2, 15, 9)), "pad_top": [4, 0], "pad_bottom": [3, 0]}
    arguments["weights"][0] = np.inf
    dst = check(config, arguments=arguments)["dst"]
    assert np.isfinite(dst[:4]).all() and np.isinf(dst[4:-3]).all() and np.isfinite(dst[-3:]).all()


@pytest.mark.parametrize("types", [{}, INT8 | {"dst": "s32"}], ids=["f32", "int8"])
def test_the_accumulator_may_be_dst(types):
    config = BRGEMM | types | {"beta": 1}
    arguments = example(parse(config), count=40)
    expected = check(config, BEST, arguments=arguments)["dst"]
    assert np.array_equal(load(config)(**arguments, dst=arguments["acc"]), expected)
