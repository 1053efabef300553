"""Lanes picked by runtime indices."""

import itertools
import re

import numpy as np
import pytest

from kernelgen.hardware.dtypes import F32, S32
from kernelgen.lang import look_up, permute
from support.functions import assembly, execute, unbuilt
from support.guard import blank
from support.machines import WIDTHS

SHAPES = list(itertools.product((4, 8, 16), repeat=2))


@pytest.mark.parametrize("on", WIDTHS)
def test_any_index_picks_a_lane_bit_for_bit(on):
    rng = np.random.default_rng(0)
    x, index = (rng.integers(-(2**31), 2**31, shape, np.int32) for shape in (16, (20, 16)))
    table = rng.standard_normal(16, np.float32)

    def body(f, x, index, picked, found):
        for row in f.loop(20):
            for i, (sources, lanes) in enumerate(SHAPES):
                picked[i, row].store(permute(x.load(sources).bitcast(F32), index[row].load(lanes)).bitcast(S32))
            found[row].store(look_up(table.tolist(), index[row].load(f.target.lanes)))

    got = execute(body, on, x=x, index=index, picked=blank((9, 20, 16), "i4"), found=np.zeros((20, 16), "f4"))
    for picked, (sources, lanes) in zip(got["picked"], SHAPES, strict=True):
        assert np.array_equal(picked[:, :lanes], x[index[:, :lanes] % sources])
    lanes = np.count_nonzero(got["found"][0])
    assert lanes >= 4 and np.array_equal(got["found"][:, :lanes], table[index[:, :lanes] % 16])


@pytest.mark.parametrize(
    ("target", "instruction"), [("sse41", "pshufb"), ("avx2", "vpermps"), ("avx512", "vpermps"), ("neon", "tbl")]
)
def test_a_whole_register_takes_one_shuffle(target, instruction):
    def body(f, x, index):
        x.store(permute(x.load(f.target.lanes), index.load(f.target.lanes)))

    assert len(re.findall(rf"\b{instruction}\b", assembly(body, target, x=blank(16, "f4"), index=blank(16, "i4")))) == 1


def test_other_types_are_refused():
    f = unbuilt()
    with pytest.raises(TypeError, match="not 8 s32 by 8 s32"):
        permute(f.const(0, S32, 8), f.const(0, S32, 8))
